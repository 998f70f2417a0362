"""Flax Linen."""

from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax

import jaxflux as jf

from ..structure import forward
from ..workloads import Workload
from . import Trainer
from .jax_loop import GLOROT, causal_mask, flax_options, loss_of, optimizer_of, trainer


def _apply(layer: Any, x: jax.Array, training: bool) -> jax.Array:
    match layer:
        case jf.Dense():
            x = nn.Dense(layer.out_features, kernel_init=GLOROT)(x)
        case jf.Conv():
            x = nn.Conv(layer.out_channels, layer.kernel, layer.stride, **flax_options(layer))(x)
        case jf.ConvTranspose():
            x = nn.ConvTranspose(
                layer.out_channels, layer.kernel, (layer.stride,) * 2, "VALID", kernel_init=GLOROT
            )(x)
        case jf.MaxPool():
            x = nn.max_pool(x, layer.window, (layer.stride,) * 2 if layer.stride else layer.window)
        case jf.BatchNorm():
            x = nn.BatchNorm(not training, momentum=0.9)(x)
        case jf.LayerNorm():
            x = nn.LayerNorm()(x)
        case jf.Dropout():
            x = nn.Dropout(layer.p, deterministic=not training)(x)
        case jf.GlobalMeanPool():
            x = x.mean(range(1, x.ndim - 1))
        case jf.LSTM() | jf.GRU():
            cell = nn.OptimizedLSTMCell if isinstance(layer, jf.LSTM) else nn.GRUCell
            x = nn.RNN(cell(layer.out_features, kernel_init=GLOROT))(x)
        case jf.MultiHeadAttention():
            attention = nn.MultiHeadAttention(layer.nheads, use_bias=False, kernel_init=GLOROT)
            x = attention(x, mask=causal_mask(layer, x.shape[1]))
        case jf.Embedding():
            x = nn.Embed(layer.in_size, layer.out_features, embedding_init=nn.initializers.normal(1))(x)
        case _:
            return layer(x)
    return getattr(layer, "activation", jf.identity)(x)


class Net(nn.Module):
    job: Workload

    @nn.compact
    def __call__(self, x: jax.Array, training: bool = False) -> jax.Array:
        apply = lambda part, x: _apply(part.layer, x, training)
        return forward(self.job.model, self.job.sample, apply, x, jf.vcat)


def prepare(job: Workload, x: np.ndarray, y: np.ndarray, device: str) -> Trainer:
    net, optimizer = Net(job), optimizer_of(job)

    def start() -> Any:
        variables = net.init(jax.random.key(0), x[:2])
        params = variables.pop("params")
        for number, weight in enumerate(job.first_weights().values()):
            params[f"Dense_{number}"]["kernel"] = jax.numpy.array(weight)
        return params, variables, optimizer.init(params)

    def objective(params: Any, statistics: Any, x: jax.Array, y: jax.Array, key: Any) -> Any:
        options = {"mutable": list(statistics), "rngs": None if key is None else {"dropout": key}}
        output, statistics = net.apply({"params": params, **statistics}, x, True, **options)
        return loss_of(job, output, y), statistics

    def step(state: Any, *batch: Any) -> Any:
        params, statistics, opt_state = state
        grads, statistics = jax.grad(objective, has_aux=True)(params, statistics, *batch)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), statistics, opt_state

    return trainer(job, x, y, start, step, lambda state, x: net.apply({"params": state[0], **state[1]}, x))
