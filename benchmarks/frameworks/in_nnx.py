"""Flax NNX, split once before the loop as its guide to performance advises."""

import functools
from typing import Any

import jax
import numpy as np
from flax import nnx

import jaxflux as jf

from ..structure import Part, Shape, forward
from ..workloads import Workload
from . import Trainer
from .jax_loop import GLOROT, causal_mask, flax_options, loss_of, optimizer_of, trainer


def _build(layer: Any, before: Shape, rngs: Any) -> Any:
    size, common = before[-1], {"kernel_init": GLOROT, "rngs": rngs}
    match layer:
        case jf.Dense():
            return nnx.Linear(size, layer.out_features, **common)
        case jf.Conv():
            return nnx.Conv(
                size, layer.out_channels, layer.kernel, layer.stride, **flax_options(layer), rngs=rngs
            )
        case jf.ConvTranspose():
            return nnx.ConvTranspose(
                size, layer.out_channels, layer.kernel, layer.stride, padding="VALID", **common
            )
        case jf.MaxPool():
            strides = (layer.stride,) * 2 if layer.stride else layer.window
            return functools.partial(nnx.max_pool, window_shape=layer.window, strides=strides)
        case jf.BatchNorm():
            return nnx.BatchNorm(size, momentum=0.9, rngs=rngs)
        case jf.LayerNorm():
            return nnx.LayerNorm(size, rngs=rngs)
        case jf.Dropout():
            return nnx.Dropout(layer.p, rngs=rngs)
        case jf.GlobalMeanPool():
            return _mean_over_space
        case jf.LSTM() | jf.GRU():
            cell = nnx.OptimizedLSTMCell if isinstance(layer, jf.LSTM) else nnx.GRUCell
            return nnx.RNN(cell(size, layer.out_features, **common))
        case jf.MultiHeadAttention():
            return nnx.MultiHeadAttention(
                layer.nheads, size, use_bias=False, decode=False, keep_rngs=False, **common
            )
        case jf.Embedding():
            return nnx.Embed(
                layer.in_size, layer.out_features, embedding_init=nnx.initializers.normal(1), rngs=rngs
            )
    return layer


def _mean_over_space(x: jax.Array) -> jax.Array:
    return x.mean(range(1, x.ndim - 1))


def _output(job: Workload, net: Any, x: jax.Array) -> jax.Array:
    def apply(part: Part, x: jax.Array) -> jax.Array:
        is_attention = isinstance(part.layer, jf.MultiHeadAttention)
        options = {"mask": causal_mask(part.layer, x.shape[1])} if is_attention else {}
        return getattr(part.layer, "activation", jf.identity)(net[part.number](x, **options))

    return forward(job.model, job.sample, apply, x, jf.vcat)


def prepare(job: Workload, x: np.ndarray, y: np.ndarray, device: str) -> Trainer:
    rule = optimizer_of(job)
    graph: Any = None

    def start() -> Any:
        nonlocal graph
        rngs = nnx.Rngs(0)
        net = nnx.List([_build(part.layer, part.before, rngs) for part in job.parts])
        for number, weight in job.first_weights().items():
            net[number].kernel = nnx.Param(jax.numpy.array(weight))
        graph, state = nnx.split((net, nnx.Optimizer(net, rule, wrt=nnx.Param)))
        return jax.tree.flatten(state)

    structure = start()[1]
    merged = lambda leaves: nnx.merge(graph, jax.tree.unflatten(structure, leaves))

    def step(leaves: Any, x: jax.Array, y: jax.Array, key: Any) -> Any:
        net, optimizer = merged(leaves)
        optimizer.update(net, nnx.grad(lambda net: loss_of(job, _output(job, net, x), y))(net))
        return jax.tree.leaves(nnx.state((net, optimizer)))

    def infer(leaves: Any, x: jax.Array) -> jax.Array:
        net = merged(leaves)[0]
        net.eval()
        return _output(job, net, x)

    return trainer(job, x, y, lambda: start()[0], step, infer)
