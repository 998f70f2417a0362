"""Flax NNX, split once before the loop as its guide to performance advises."""

import functools
from typing import Any

import jax
import numpy as np
from flax import nnx

import jaxflux as jf

from ..workloads import Shape, Workload
from . import Trainer
from .jax_loop import GLOROT, loss_of, optimizer_of, trainer


def _build(layer: Any, before: Shape, rngs: Any) -> Any:
    size, common = before[-1], {"kernel_init": GLOROT, "rngs": rngs}
    match layer:
        case jf.Dense():
            return nnx.Linear(size, layer.out_features, **common)
        case jf.Conv():
            options = {"padding": layer.pad, "feature_group_count": layer.groups}
            return nnx.Conv(size, layer.out_channels, layer.kernel, layer.stride, **options, **common)
        case jf.ConvTranspose():
            return nnx.ConvTranspose(
                size, layer.out_channels, layer.kernel, layer.stride, padding="VALID", **common
            )
        case jf.MaxPool():
            strides = (layer.stride,) * 2 if layer.stride else layer.window
            return functools.partial(nnx.max_pool, window_shape=layer.window, strides=strides)
        case jf.BatchNorm():
            return nnx.BatchNorm(size, momentum=0.9, rngs=rngs)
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


def prepare(job: Workload, x: np.ndarray, y: np.ndarray, device: str) -> Trainer:
    layers, rule = list(job.layers()), optimizer_of(job)
    graph: Any = None

    def start() -> Any:
        nonlocal graph
        rngs = nnx.Rngs(0)
        pairs = [
            (_build(layer, before, rngs), getattr(layer, "activation", jf.identity))
            for layer, before, _ in layers
        ]
        for position, weight in job.first_weights().items():
            pairs[position][0].kernel = nnx.Param(jax.numpy.array(weight))
        net = nnx.Sequential(*(part for pair in pairs for part in pair))
        graph, state = nnx.split((net, nnx.Optimizer(net, rule, wrt=nnx.Param)))
        return jax.tree.flatten(state)

    structure = start()[1]
    merged = lambda leaves: nnx.merge(graph, jax.tree.unflatten(structure, leaves))

    def step(leaves: Any, x: jax.Array, y: jax.Array) -> Any:
        net, optimizer = merged(leaves)
        optimizer.update(net, nnx.grad(lambda net: loss_of(job, net(x), y))(net))
        return jax.tree.leaves(nnx.state((net, optimizer)))

    def infer(leaves: Any, x: jax.Array) -> jax.Array:
        net = merged(leaves)[0]
        net.eval()
        return net(x)

    return trainer(job, x, y, lambda: start()[0], step, infer)
