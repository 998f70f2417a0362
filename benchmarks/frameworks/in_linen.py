"""Flax Linen."""

from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax

import jaxflux as jf

from ..workloads import Workload
from . import Trainer
from .jax_loop import GLOROT, loss_of, optimizer_of, trainer


def _apply(layer: Any, x: jax.Array, training: bool) -> jax.Array:
    match layer:
        case jf.Dense():
            x = nn.Dense(layer.out_features, kernel_init=GLOROT)(x)
        case jf.Conv():
            options = {"padding": layer.pad, "feature_group_count": layer.groups, "kernel_init": GLOROT}
            x = nn.Conv(layer.out_channels, layer.kernel, layer.stride, **options)(x)
        case jf.ConvTranspose():
            x = nn.ConvTranspose(
                layer.out_channels, layer.kernel, (layer.stride,) * 2, "VALID", kernel_init=GLOROT
            )(x)
        case jf.MaxPool():
            x = nn.max_pool(x, layer.window, (layer.stride,) * 2 if layer.stride else layer.window)
        case jf.BatchNorm():
            x = nn.BatchNorm(not training, momentum=0.9)(x)
        case jf.LSTM() | jf.GRU():
            cell = nn.OptimizedLSTMCell if isinstance(layer, jf.LSTM) else nn.GRUCell
            x = nn.RNN(cell(layer.out_features, kernel_init=GLOROT))(x)
        case jf.MultiHeadAttention():
            x = nn.MultiHeadAttention(layer.nheads, use_bias=False, kernel_init=GLOROT)(x)
        case jf.Embedding():
            x = nn.Embed(layer.in_size, layer.out_features, embedding_init=nn.initializers.normal(1))(x)
        case _:
            return layer(x)
    return getattr(layer, "activation", jf.identity)(x)


class Net(nn.Module):
    model: Any

    @nn.compact
    def __call__(self, x: jax.Array, training: bool = False) -> jax.Array:
        for layer in self.model:
            x = _apply(layer, x, training)
        return x


def prepare(job: Workload, x: np.ndarray, y: np.ndarray, device: str) -> Trainer:
    net, optimizer = Net(job.model), optimizer_of(job)

    def start() -> Any:
        variables = net.init(jax.random.key(0), x[:2])
        params = variables.pop("params")
        for number, weight in enumerate(job.first_weights().values()):
            params[f"Dense_{number}"]["kernel"] = jax.numpy.array(weight)
        return params, variables, optimizer.init(params)

    def objective(params: Any, statistics: Any, x: jax.Array, y: jax.Array) -> Any:
        output, statistics = net.apply({"params": params, **statistics}, x, True, mutable=list(statistics))
        return loss_of(job, output, y), statistics

    def step(state: Any, x: jax.Array, y: jax.Array) -> Any:
        params, statistics, opt_state = state
        grads, statistics = jax.grad(objective, has_aux=True)(params, statistics, x, y)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), statistics, opt_state

    return trainer(job, x, y, start, step, lambda state, x: net.apply({"params": state[0], **state[1]}, x))
