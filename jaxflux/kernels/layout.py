"""Small steps that XLA does fast only in a certain layout or form."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ..activation_functions import identity, is_elementwise, logsoftmax, softmax
from .choice import is_tuned

Activation = Callable[[jax.Array], jax.Array]


def stored(array: Any) -> Any:
    """Has XLA write the array out, and not compute it again within each of its users."""
    return jax.lax.optimization_barrier(array)


def add_bias(x: jax.Array, bias: jax.Array | None = None, axis: int = -1) -> jax.Array:
    """`x + bias`, for a vector along `axis`."""
    return x if bias is None else x + jax.lax.broadcast_in_dim(jnp.asarray(bias), x.shape, (axis % x.ndim,))


def spread_over(reduced: jax.Array, axes: tuple[int, ...], shape: tuple[int, ...]) -> jax.Array:
    """What was reduced over `axes`, in the whole shape again.

    JAX 0.12 can compile arithmetic on sums that were made with `keepdims` to a wrong gradient.
    """
    return jax.lax.broadcast_in_dim(reduced, shape, [axis for axis in range(len(shape)) if axis not in axes])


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
        return jnp.transpose, (0,)
    return identity, axes


def first_largest(scores: jax.Array) -> jax.Array:
    """`scores.argmax(-1)`, or -1 for a row with a NaN. XLA's own is a scalar loop."""
    arrange, (axis,) = classes_outward(scores := jnp.asarray(scores), (scores.ndim - 1,))
    scores = arrange(scores)
    places, count = jax.lax.broadcasted_iota(jnp.int32, scores.shape, axis), scores.shape[axis]
    ranks = jnp.where(scores == scores.max(axis, keepdims=True), places, count)
    return jnp.where(jnp.isnan(scores), -1, ranks).min(axis)
