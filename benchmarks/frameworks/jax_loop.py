"""What the three JAX peers share: a Python loop over a jitted step, with optax."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxflux as jf

from ..workloads import Workload
from . import Trainer, cut, epochs_of

GLOROT = jax.nn.initializers.glorot_uniform()


def loss_of(job: Workload, output: jax.Array, y: jax.Array) -> jax.Array:
    if job.loss == "crossentropy":
        return optax.softmax_cross_entropy_with_integer_labels(output, y).mean()
    return (jnp.mean if job.loss == "mse" else jnp.sum)((output - y) ** 2)


def optimizer_of(job: Workload) -> Any:
    return (optax.adam if job.optimizer == "adam" else optax.sgd)(job.rate)


def flax_options(conv: Any) -> dict[str, Any]:
    options = {"padding": conv.pad, "kernel_dilation": conv.dilation, "feature_group_count": conv.groups}
    return options | {"use_bias": conv.bias, "kernel_init": GLOROT}


def causal_mask(layer: Any, steps: int) -> Any:
    return np.tri(steps, dtype=bool) if layer.causal else None


def scores(job: Workload, output: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    return loss_of(job, output, y), (output.argmax(-1) == y).mean()


def trainer(
    job: Workload,
    x: np.ndarray,
    y: np.ndarray,
    start: Callable[[], Any],
    step: Callable[..., Any],
    infer: Callable[..., Any],
) -> Trainer:
    """`start()` gives a state, `step(state, x, y, key)` the next, and `infer(state, x)` the outputs."""
    # float32 must mean float32 on a GPU for every library, as it does in jaxflux and PyTorch.
    jax.config.update("jax_default_matmul_precision", "highest")
    batches = jax.block_until_ready(jax.device_put(cut(job, x, y)))
    whole = jax.device_put((x, y)) if job.validates else None
    drops = any(isinstance(part.layer, jf.Dropout) for part in job.parts)

    @functools.partial(jax.jit, donate_argnums=0)
    def advance(carried: Any, x: jax.Array, y: jax.Array) -> Any:
        state, count = carried
        if count is None:
            return step(state, x, y, None), None
        return step(state, x, y, jax.random.fold_in(jax.random.key(0), count)), count + 1

    validate = jax.jit(lambda state, x, y: scores(job, infer(state, x), y))
    state: Any = None

    def reset() -> None:
        nonlocal state
        state = jax.block_until_ready(start())

    def fit(epochs: int) -> None:
        nonlocal state
        history, count = [], jnp.zeros((), jnp.int32) if drops else None
        for epoch in epochs_of(job, batches, epochs):
            for batch in epoch:
                state, count = advance((state, count), *batch)
            if whole:
                history.append(validate(state, *whole))
        jax.block_until_ready((state, history))

    return Trainer(reset, fit, lambda x: jax.jit(infer)(state, x))
