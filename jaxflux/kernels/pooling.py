"""Pooling. On a CPU a window is a few shifted slices: `reduce_window` and its gradient are scalar loops."""

import functools
import math
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .choice import is_tuned
from .convolution import Padding, Sizes
from .hints import MOST_INDEXED, runs, stored
from .layout import batch_goes_inward, turn
from .origins import origin_of

# A larger window would take long to compile as slices.
_MOST_SLICES = 32


def max_pool(x: jax.Array, window: Sizes, stride: Sizes, pad: Padding) -> jax.Array:
    """`x` is `(N, *space, C)`. On a tie the gradient goes to the first maximum, first axis fastest."""
    if _is_tuned(x, window, stride):
        if any(map(any, pad)) or (origin := origin_of(x)) is None:
            return _in_layout(_maximum, x, window, stride, pad, -np.inf)
        read = tuple(
            length - (length - size) % step for length, size, step in zip(x.shape[1:], window, stride)
        )
        return origin.finish(_in_layout(_maximum, origin.raw(read), window, stride, pad, -np.inf))
    order = (0, *range(x.ndim - 2, 0, -1), x.ndim - 1)
    pads = ((0, 0), *pad[::-1], (0, 0))
    y = lax.reduce_window(
        x.transpose(order), -np.inf, lax.max, (1, *window[::-1], 1), (1, *stride[::-1], 1), pads
    )
    return y.transpose(order)


def mean_pool(x: jax.Array, window: Sizes, stride: Sizes, pad: Padding) -> jax.Array:
    """`x` is `(N, *space, C)`. The padding counts in the divisor."""
    if _is_tuned(x, window, stride):
        return _in_layout(_mean, x, window, stride, pad, 0)
    total = lax.reduce_window(x, 0.0, lax.add, (1, *window, 1), (1, *stride, 1), ((0, 0), *pad, (0, 0)))
    return total / math.prod(window)


def _is_tuned(x: jax.Array, window: Sizes, stride: Sizes) -> bool:
    return is_tuned(x) and x.size <= MOST_INDEXED and (window == stride or math.prod(window) <= _MOST_SLICES)


def _in_layout(
    pool: Callable[..., jax.Array], x: jax.Array, window: Sizes, stride: Sizes, pad: Padding, fill: float
) -> jax.Array:
    arrange = turn if batch_goes_inward(x.shape) else jnp.asarray
    x = lax.pad(arrange(x), np.array(fill, x.dtype), [(0, 0, 0), *[(*sides, 0) for sides in pad], (0, 0, 0)])
    return arrange(pool(x, window, stride))


def _slices(x: jax.Array, window: Sizes, stride: Sizes) -> list[jax.Array]:
    """For each place in the window, first axis fastest, what every window has there."""
    parts = [x]
    for axis in range(len(window), 0, -1):
        size, step = window[axis - 1], stride[axis - 1]
        span = (x.shape[axis] - size) // step * step + 1
        parts = [lax.slice_in_dim(part, i, i + span, step, axis) for part in parts for i in range(size)]
    return parts


def _blocks(x: jax.Array, window: Sizes) -> tuple[jax.Array, tuple[int, ...]]:
    """Windows that don't overlap, by a reshape, and the axes that run within one."""
    counts = [length // size for length, size in zip(x.shape[1:], window)]
    x = x[(slice(None), *(slice(count * size) for count, size in zip(counts, window)))]
    shape = (len(x), *(length for pair in zip(counts, window) for length in pair), x.shape[-1])
    return x.reshape(shape), tuple(range(2, len(shape) - 1, 2))


def _reduce(
    pair: Callable[..., jax.Array], many: Callable[..., jax.Array], x: jax.Array, window: Sizes, stride: Sizes
) -> jax.Array:
    if math.prod(window) > _MOST_SLICES:
        return many(*_blocks(x, window))
    return functools.reduce(pair, _slices(x, window, stride))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _mean(x: jax.Array, window: Sizes, stride: Sizes) -> jax.Array:
    return _reduce(operator.add, jnp.sum, x, window, stride) / math.prod(window)


@_mean.defjvp
def _mean_jvp(
    window: Sizes, stride: Sizes, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    # The transpose of a sum over blocks is one broadcast, where that of slices is a sum of paddings.
    total = (
        jnp.sum(*_blocks(*tangents, window))
        if window == stride
        else _reduce(operator.add, jnp.sum, *tangents, window, stride)
    )
    return _mean(*primals, window, stride), stored(total / math.prod(window))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _maximum(x: jax.Array, window: Sizes, stride: Sizes) -> jax.Array:
    return _reduce(jnp.maximum, jnp.max, x, window, stride)


@_maximum.defjvp
def _maximum_jvp(
    window: Sizes, stride: Sizes, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """Remembers each window's winner, so that the gradient is one pass."""
    (x,), (tangent,) = primals, tangents
    y, count = stored(_maximum(x, window, stride)), math.prod(window)
    if count > _MOST_SLICES:
        blocks, within = _blocks(x, window)
        is_maximum = blocks == jnp.expand_dims(y, within)
        winner = jnp.where(is_maximum, _places(window, within, blocks.shape), count - 1).min(within)
    elif window == stride and x.size == y.size * count:
        winner = _winner(x, y, window, stride, range(count))
    else:
        # With overlaps or leftover margins the gradient would be paddings, which are slow loops.
        steps = [math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim)]
        offsets = np.tensordot(steps[1:-1], np.indices(window), 1).ravel("F").tolist()
        jumps = [step * jump for step, jump in zip(steps, (1, *stride, 1))]
        corners = sum(lax.broadcasted_iota(jnp.int32, y.shape, axis) * n for axis, n in enumerate(jumps))
        places = stored(corners + _winner(x, y, window, stride, offsets))
        return y, stored(runs(tangent, places, 1).reshape(y.shape))
    blocks, within = _blocks(tangent, window)
    chosen = jnp.expand_dims(stored(winner), within) == _places(window, within, blocks.shape)
    return y, stored(jnp.where(chosen, blocks, 0).sum(within))


def _winner(x: jax.Array, y: jax.Array, window: Sizes, stride: Sizes, labels: Sequence[int]) -> jax.Array:
    """The label of the first place in each window that holds its maximum, `y`."""
    winner = jnp.full(y.shape, labels[-1], jnp.int32)
    for label, part in reversed(list(zip(labels[:-1], _slices(x, window, stride)))):
        winner = jnp.where(part == y, label, winner)
    return winner


def _places(window: Sizes, within: tuple[int, ...], shape: Sizes) -> jax.Array:
    return lax.broadcast_in_dim(
        np.arange(math.prod(window), dtype=np.int32).reshape(window, order="F"), shape, within
    )
