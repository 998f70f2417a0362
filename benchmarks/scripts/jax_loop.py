"""What the scripts of the JAX peers share: a Python loop over a jitted step, with optax."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from . import JUDGED_ROWS, epochs_of

GLOROT = jax.nn.initializers.glorot_uniform()


def activate(layer: Any, x: jax.Array) -> jax.Array:
    return getattr(jax.nn, layer.activation)(x)


def train(job: Any, x: Any, y: Any, init: Callable[..., Any], apply: Callable[..., Any]) -> None:
    """`init(key)` gives the parameters, and `apply(params, x)` the outputs."""
    if job.device != "cpu":
        jax.config.update("jax_default_matmul_precision", "highest")
    optimizer, has_classes = (
        (optax.adam if job.optimizer == "adam" else optax.sgd)(job.rate),
        job.loss == "crossentropy",
    )

    def loss_of(output: jax.Array, y: jax.Array) -> jax.Array:
        if has_classes:
            return optax.softmax_cross_entropy_with_integer_labels(output, y).mean()
        return (jnp.mean if job.loss == "mse" else jnp.sum)((output - y) ** 2)

    # One program is compiled sooner than one for each operation.
    @jax.jit
    def start() -> Any:
        return (params := init(jax.random.key(0))), optimizer.init(params)

    # Flat lists of arrays are the quickest to pass.
    state, structure = jax.tree.flatten(start())

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state: Any, x: jax.Array, y: jax.Array) -> Any:
        params, opt_state = jax.tree.unflatten(structure, state)
        updates, opt_state = optimizer.update(jax.grad(lambda p: loss_of(apply(p, x), y))(params), opt_state)
        return jax.tree.leaves((optax.apply_updates(params, updates), opt_state))

    @jax.jit
    def scores(state: Any, x: jax.Array, y: jax.Array) -> list[jax.Array]:
        output = apply(jax.tree.unflatten(structure, state)[0], x)
        return [loss_of(output, y), *([(output.argmax(-1) == y).mean()] if has_classes else [])]

    history, whole = [], jax.device_put((x, y)) if job.validates else None
    for epoch in epochs_of(job, x, y, jax.device_put):
        for batch in epoch:
            state = step(state, *batch)
        if whole:
            history.append(scores(state, *whole))
    print(*map(float, scores(state, x[:JUDGED_ROWS], y[:JUDGED_ROWS])))
