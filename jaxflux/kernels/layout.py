"""Putting the batch innermost, so that loops over few features still run over long vectors.

Each layer takes and gives the batch first. Where two neighbours both turn it, XLA cancels the transposes.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from ..activation_functions import identity, is_elementwise, logsoftmax, softmax
from .choice import is_tuned
from .hints import stored, transposed

Activation = Callable[[jax.Array], jax.Array]

# From this many rows on, runs along the batch are long enough to copy and to vectorise.
_ENOUGH_ROWS = 4


def batch_goes_inward(shape: tuple[int, ...]) -> bool:
    """For `(N, ..., C)`: whether the batch is long enough, or at least as long as the channels."""
    return shape[0] >= min(_ENOUGH_ROWS, shape[-1])


def turn(x: jax.Array) -> jax.Array:
    """Swaps the first and last axes: `(N, *space, C)` and `(C, *space, N)`."""
    return jnp.swapaxes(x, 0, -1)


def add_bias(x: jax.Array, bias: jax.Array | None, axis: int = -1) -> jax.Array:
    """`x + bias`, for a vector along `axis`."""
    return x if bias is None else x + jax.lax.broadcast_in_dim(jnp.asarray(bias), x.shape, (axis % x.ndim,))


def activate(y: jax.Array, activation: Activation, restore: Activation = identity) -> jax.Array:
    """`activation(restore(y))`. An element-wise activation goes first, so that the transposes can meet."""
    if is_elementwise(activation):
        return restore(activation(y))
    y = restore(y)
    if activation is softmax or activation is logsoftmax:
        arrange, axes = classes_outward(y, (y.ndim - 1,))
        return arrange(activation(arrange(y), axes[0]))  # type: ignore[call-arg]
    return activation(y)


def classes_outward(scores: jax.Array, axes: tuple[int, ...]) -> tuple[Activation, tuple[int, ...]]:
    """How to arrange scores for work along their class `axes`, and where those then are."""
    if axes == (1,) and scores.ndim == 2 and is_tuned(scores) and len(scores) > scores.shape[1]:
        return turn, (0,)
    return identity, axes


def first_largest(scores: jax.Array) -> jax.Array:
    """`scores.argmax(-1)`, or -1 for a row with a NaN. XLA's own is a scalar loop."""
    arrange, (axis,) = classes_outward(scores := jnp.asarray(scores), (scores.ndim - 1,))
    scores = arrange(scores)
    places, count = jax.lax.broadcasted_iota(jnp.int32, scores.shape, axis), scores.shape[axis]
    ranks = jnp.where(scores == scores.max(axis, keepdims=True), places, count)
    return jnp.where(jnp.isnan(scores), -1, ranks).min(axis)


def all_finite(x: jax.Array) -> jax.Array:
    """`isfinite(x).all()`, as a sum, which XLA does several times as fast."""
    return jnp.sum(x - x) == 0 if jnp.issubdtype(x.dtype, jnp.inexact) else jnp.array(True)


def flatten(x: jax.Array) -> jax.Array:
    """`x.reshape(len(x), -1)`. Feature maps keep their batch innermost; a picture never had it there."""
    if x.ndim > 2 and x.shape[-1] > 3 and is_tuned(x) and batch_goes_inward(x.shape):
        return stored(transposed(turn(x), (*range(1, x.ndim - 1), 0, x.ndim - 1)).reshape(-1, len(x))).T
    return x.reshape(x.shape[0], math.prod(x.shape[1:]))


def split_heads(x: jax.Array, heads: int) -> jax.Array:
    """From `(..., time, heads * size)` to `(..., heads, time, size)`."""
    return _swap(x.reshape(*x.shape[:-1], heads, x.shape[-1] // heads))


def merge_heads(x: jax.Array) -> jax.Array:
    """From `(..., heads, time, size)` to `(..., time, heads * size)`."""
    *batch, heads, time, size = x.shape
    return _swap(x).reshape(*batch, time, heads * size)


def _swap(x: jax.Array) -> jax.Array:
    axes = (*range(x.ndim - 3), x.ndim - 2, x.ndim - 3, x.ndim - 1)
    return transposed(x, axes) if is_tuned(x) else x.transpose(axes)
