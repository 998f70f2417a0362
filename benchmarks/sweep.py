"""Jobs that nobody tuned for: families of models, with sizes drawn from a seed."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxflux as jf

from . import blocks
from .structure import Shape
from .workloads import Workload

_CLASSES = 10
# A draw whose step costs more than this is drawn again, and a job takes about as long as the second.
_STEP_FLOPS, _JOB_FLOPS = 6e9, 1e10
_STEP_NUMBERS = 2**22
# A deep model may be so many times as large.
_DEEP_ALLOWANCE = 3


class Draw:
    def __init__(self, seed: list[int]) -> None:
        self._rng = np.random.default_rng(seed)

    def size(self, low: int, high: int) -> int:
        """Uniform in its logarithm, so that small sizes are as likely as large ones."""
        return min(high, int(math.exp(self._rng.uniform(math.log(low), math.log(high + 1)))))

    def choice(self, *options: Any) -> Any:
        return options[self._rng.integers(len(options))]


Design = tuple[list[Any], Shape, int]


def _mlp(draw: Draw) -> Design:
    inputs, width, activation = draw.size(8, 1024), draw.size(8, 2048), draw.choice(jf.relu, jf.tanh)
    sizes = [inputs] + [width] * (draw.size(2, 20) - 1)
    return [jf.Dense(a, b, activation) for a, b in zip(sizes, sizes[1:])], (inputs,), draw.size(1, 4096)


def _convolutions(draw: Draw, rank: int, groups: int = 1) -> Design:
    channels = [groups * draw.size(1, max(1, most // groups)) for most in (32, 128, 256)]
    layers = []
    for a, b in zip(channels, channels[1:]):
        k = draw.choice(1, 2, 3, 3, 3, 4, 5, 7)
        options = {"stride": draw.choice(1, 1, 2), "pad": draw.choice(0, k // 2), "groups": groups}
        layers.append(jf.Conv((k,) * rank, a, b, jf.relu, **options))
    side = draw.size(32, 512) if rank == 1 else draw.size(20, 48)
    return layers, (*(side,) * rank, channels[0]), draw.size(1, 256)


def _transposed(draw: Draw) -> Design:
    channels = [draw.size(4, 128), draw.size(4, 64), draw.size(1, 16)]
    k, side = draw.choice(2, 3, 4), draw.size(4, 10)
    layers = [jf.ConvTranspose((k, k), a, b, jf.relu, stride=2) for a, b in zip(channels, channels[1:])]
    return layers, (side, side, channels[0]), draw.size(8, 128)


def _blocks(draw: Draw, after: Callable[[int], list[Any]], activation: Any) -> Design:
    channels, side = [draw.choice(1, 3), draw.size(4, 64), draw.size(8, 128)], draw.size(16, 40)
    pairs = zip(channels, channels[1:])
    layers = [layer for a, b in pairs for layer in (jf.Conv((3, 3), a, b, activation, pad=1), *after(b))]
    return layers, (side, side, channels[0]), draw.size(8, 128)


def _recurrent(draw: Draw, kind: Any) -> Design:
    inputs = draw.size(1, 128)
    return [kind(inputs, draw.size(8, 256)), jf.last_step], (draw.size(8, 100), inputs), draw.size(1, 256)


def _attention(draw: Draw) -> Design:
    heads = draw.choice(1, 2, 4, 8)
    width = heads * draw.size(4, 48)
    layers = [jf.MultiHeadAttention(width, nheads=heads, return_weights=False), jf.mean_over_time]
    return layers, (draw.size(8, 128), width), draw.size(4, 128)


def _embedding(draw: Draw) -> Design:
    table = jf.Embedding(draw.size(100, 30_000), draw.size(8, 128))
    return [table, jf.mean_over_time], (draw.size(4, 100),), draw.size(8, 512)


def _residual(draw: Draw) -> Design:
    width, side = draw.size(6, 48), draw.size(12, 48)
    stages = blocks.residual_stages([width << stage for stage in range(draw.size(2, 4))], draw.size(1, 3))
    return [*blocks.normalised(3, 3, width), *stages, *blocks.pooled()], (side, side, 3), draw.size(8, 64)


def _unet(draw: Draw) -> Design:
    width, levels, colours = draw.size(4, 32), draw.size(1, 3), draw.choice(1, 3)
    layers = [jf.Conv((3, 3), colours, width, jf.relu, pad=1), *blocks.u_level(width, levels)]
    side = draw.size(2, 12) << levels
    return [*layers, *blocks.pooled()], (side, side, colours), draw.size(2, 32)


def _depthwise(draw: Draw) -> Design:
    width, side = draw.size(6, 48), draw.size(16, 64)
    block = blocks.inverted_residual(width, draw.choice(3, 3, 5), draw.size(2, 6))
    layers = [*blocks.normalised(3, 3, width, stride=2), *[block] * draw.size(2, 6), *blocks.pooled()]
    return layers, (side, side, 3), draw.size(8, 64)


def _dilated(draw: Draw) -> Design:
    inputs, width = draw.size(1, 16), draw.size(8, 128)
    conv = lambda gap: jf.Conv((3,), width, width, jf.relu, pad=gap, dilation=gap)
    layers = [blocks.residual([conv(2**level)]) for level in range(draw.size(3, 8))]
    sample = draw.size(64, 1024), inputs
    return [jf.Conv((1,), inputs, width), *layers, *blocks.pooled()], sample, draw.size(4, 64)


def _transformer(draw: Draw) -> Design:
    heads = draw.choice(2, 3, 4, 6)
    width = heads * draw.size(8, 48)
    layers = blocks.transformer_block(width, heads, 0.1) * draw.size(2, 6)
    return [*layers, jf.LayerNorm(width), jf.mean_over_time], (draw.size(16, 128), width), draw.size(4, 64)


def _stacked(draw: Draw) -> Design:
    kind, sizes = draw.choice(jf.LSTM, jf.GRU), [draw.size(1, 64), *[draw.size(16, 256)] * draw.size(2, 4)]
    layers = [kind(a, b) for a, b in zip(sizes, sizes[1:])]
    return [*layers, jf.last_step], (draw.size(8, 100), sizes[0]), draw.size(4, 128)


_DEEP = {
    "residual": _residual,
    "unet": _unet,
    "depthwise": _depthwise,
    "dilated": _dilated,
    "transformer": _transformer,
    "stacked": _stacked,
}
FAMILIES: dict[str, Callable[[Draw], Design]] = {
    "mlp": _mlp,
    "conv1d": lambda draw: _convolutions(draw, 1),
    "conv2d": lambda draw: _convolutions(draw, 2),
    "grouped": lambda draw: _convolutions(draw, 2, draw.choice(2, 4, 16, 32)),
    "transposed": _transposed,
    "pool": lambda draw: _blocks(draw, lambda _: [jf.MaxPool((3, 3), stride=2)], jf.relu),
    "batchnorm": lambda draw: _blocks(
        draw, lambda c: [jf.BatchNorm(c, jf.relu), jf.MaxPool((2, 2))], jf.identity
    ),
    "lstm": lambda draw: _recurrent(draw, jf.LSTM),
    "gru": lambda draw: _recurrent(draw, jf.GRU),
    "attention": _attention,
    "embedding": _embedding,
    **_DEEP,
}
# MLPs are what people train most, and their sizes range the widest.
_DRAWS = {"mlp": 3}


def names(seed: int, draws: int) -> list[str]:
    """The names of a sweep's jobs, each of the form family-seed-number."""
    return [f"{f}-{seed}-{number}" for f in FAMILIES for number in range(draws * _DRAWS.get(f, 1))]


def workload(name: str) -> Workload:
    family, seed, number = name.split("-")
    draw = Draw([int(seed), list(FAMILIES).index(family), int(number)])
    while True:
        layers, sample, batch = FAMILIES[family](draw)
        shape = jf.outputsize(jf.Chain(layers), (2, *sample))[1:]
        head = [jf.flatten] * (len(shape) > 1) + [jf.Dense(math.prod(shape), _CLASSES)]
        tokens = layers[0].in_size if family == "embedding" else 0
        job = Workload(name, jf.Chain(layers + head), sample, batch, batch, 1, tokens=tokens)
        numbers = batch * sum(math.prod(part.after) for part in job.parts)
        weights = sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(job.model.init, 0)))
        # Moving a number through memory costs about as much as 100 operations of a matrix product.
        cost = batch * job.flops_per_row + 100 * (numbers + weights)
        allowance = _DEEP_ALLOWANCE if family in _DEEP else 1
        if cost <= allowance * _STEP_FLOPS and numbers <= allowance * _STEP_NUMBERS:
            epochs, about = int(np.clip(_JOB_FLOPS / cost / 8, 1, 60)), _about(family, layers, job)
            return dataclasses.replace(job, rows=8 * batch, epochs=epochs, about=about)


def _about(family: str, layers: list[Any], job: Workload) -> str:
    if family in _DEEP:
        widths = sorted({part.after[-1] for part in job.parts[:-1]})
        shown = f"{len(job.parts)} layers, {' and '.join(map(str, widths))} wide,"
    else:
        shown = f"{len(layers)} x {layers[-1]}" if family == "mlp" else ", ".join(map(_show, layers))
    return f"{shown} on {(job.batch_size, *job.sample)}"


def _show(layer: Any) -> str:
    return getattr(layer, "__name__", None) or repr(layer)
