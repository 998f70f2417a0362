"""Equinox, whose layers take one sample, channels first. The loop passes flat leaves, as it advises."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import jaxflux as jf

from ..structure import Part, Shape, forward
from ..workloads import Workload
from . import Trainer
from .jax_loop import causal_mask, loss_of, optimizer_of, trainer


def _build(layer: Any, before: Shape, key: jax.Array) -> Any:
    size = before[-1]
    match layer:
        case jf.Dense():
            return _glorot(eqx.nn.Linear(size, layer.out_features, key=key), key)
        case jf.Conv() | jf.ConvTranspose():
            kind = eqx.nn.Conv if isinstance(layer, jf.Conv) else eqx.nn.ConvTranspose
            sizes = len(layer.kernel), size, layer.out_channels, layer.kernel, layer.stride, layer.pad
            options = {"dilation": layer.dilation, "groups": layer.groups, "use_bias": layer.bias}
            return _glorot(kind(*sizes, **options, key=key), key)
        case jf.MaxPool():
            return eqx.nn.MaxPool2d(layer.window, layer.stride or layer.window)
        case jf.BatchNorm():
            return eqx.nn.BatchNorm(size, "batch", momentum=0.9, mode="batch")
        case jf.LayerNorm():
            return eqx.nn.LayerNorm(size)
        case jf.Dropout():
            return eqx.nn.Dropout(layer.p)
        case jf.LSTM() | jf.GRU():
            return (eqx.nn.LSTMCell if isinstance(layer, jf.LSTM) else eqx.nn.GRUCell)(
                size, layer.out_features, key=key
            )
        case jf.MultiHeadAttention():
            return eqx.nn.MultiheadAttention(layer.nheads, size, key=key)
        case jf.Embedding():
            return eqx.nn.Embedding(layer.in_size, layer.out_features, key=key)
    return None


def _glorot(module: Any, key: jax.Array) -> Any:
    weight = jax.nn.initializers.glorot_uniform(1, 0)(key, module.weight.shape)
    return eqx.tree_at(lambda m: m.weight, jax.tree.map(jnp.zeros_like, module), weight)


def _apply(layer: Any, module: Any, x: jax.Array, statistics: Any, key: Any) -> tuple[jax.Array, Any]:
    match layer:
        case jf.BatchNorm():
            x, statistics = module(x, statistics)
        case jf.LSTM():
            zeros = jnp.zeros(module.hidden_size)
            x = jax.lax.scan(lambda state, x: (new := module(x, state), new[0]), (zeros, zeros), x)[1]
        case jf.GRU():
            x = jax.lax.scan(lambda state, x: (module(x, state),) * 2, jnp.zeros(module.hidden_size), x)[1]
        case jf.MultiHeadAttention():
            x = module(x, x, x, causal_mask(layer, len(x)))
        case jf.Dropout():
            x = module(x, key=key)
        case jf.GlobalMeanPool():
            x = x.mean(range(1, x.ndim))
        case jf.Dense() | jf.LayerNorm() if x.ndim > 1:
            x = jax.vmap(module)(x)
        case jf.Embedding():
            x = jax.vmap(module)(x)
        case _:
            x = layer(x[None])[0] if module is None else module(x)
    return getattr(layer, "activation", jf.identity)(x), statistics


def prepare(job: Workload, x: np.ndarray, y: np.ndarray, device: str) -> Trainer:
    optimizer = optimizer_of(job)
    first = lambda x: np.moveaxis(x, -1, 1) if job.convolves else x
    keys = jax.random.split(jax.random.key(0), len(job.parts))
    build = lambda: [_build(part.layer, part.before, key) for part, key in zip(job.parts, keys)]
    net, statistics = eqx.nn.make_with_state(build)()
    for number, weight in job.first_weights().items():
        net[number] = eqx.tree_at(lambda dense: dense.weight, net[number], jnp.array(weight.T))
    params, static = eqx.partition(net, eqx.is_inexact_array)
    start, structure = jax.tree.flatten((params, statistics, optimizer.init(params)))

    def outputs(net: Any, statistics: Any, x: jax.Array, key: Any = None) -> tuple[jax.Array, Any]:
        def one(x: jax.Array, statistics: Any, key: Any) -> tuple[jax.Array, Any]:
            def apply(part: Part, x: jax.Array) -> jax.Array:
                nonlocal statistics
                own_key = None if key is None else jax.random.fold_in(key, part.number)
                x, statistics = _apply(part.layer, net[part.number], x, statistics, own_key)
                return x

            return forward(job.model, job.sample, apply, x, lambda *maps: jnp.concatenate(maps)), statistics

        keys = None if key is None else jax.random.split(key, len(x))
        return jax.vmap(one, (0, None, 0), (0, None), axis_name="batch")(x, statistics, keys)

    def objective(params: Any, statistics: Any, x: jax.Array, y: jax.Array, key: Any) -> Any:
        output, statistics = outputs(eqx.combine(params, static), statistics, x, key)
        return loss_of(job, output, y), statistics

    def step(leaves: Any, *batch: Any) -> Any:
        params, statistics, opt_state = jax.tree.unflatten(structure, leaves)
        grads, statistics = jax.grad(objective, has_aux=True)(params, statistics, *batch)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return jax.tree.leaves((eqx.apply_updates(params, updates), statistics, opt_state))

    def infer(leaves: Any, x: jax.Array) -> jax.Array:
        params, statistics, _ = jax.tree.unflatten(structure, leaves)
        return outputs(eqx.nn.inference_mode(eqx.combine(params, static)), statistics, x)[0]

    inner = trainer(job, first(x), y, lambda: [jnp.array(leaf) for leaf in start], step, infer)
    return Trainer(inner.reset, inner.fit, lambda x: inner.predict(first(x)))
