"""How near a model's numbers come to their targets."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..arrays import as_array
from ..columns.matching import in_order_of
from ..losses import mse
from ..losses.compiling import compiled_whole
from ..losses.terms import is_traced, paired


def _keeping_digits[Metric: Callable[..., jax.Array]](function: Metric) -> Metric:
    """Values in float64 are compared as they are. Rounded first, timestamps would all be equal."""

    @functools.wraps(function)
    def metric(prediction: Any, target: Any, *, weights: Any = None) -> jax.Array:
        arrays = as_array(in_order_of(prediction, target)), as_array(target)
        if jax.enable_x64.value or is_traced(*arrays, weights) or all(a.dtype.itemsize < 8 for a in arrays):
            return function(*arrays, weights=weights)
        with jax.enable_x64():
            return jax.device_put(
                np.float32(function(np.asarray(arrays[0], float), arrays[1], weights=weights))
            )

    return metric  # type: ignore[return-value]


@_keeping_digits
@compiled_whole
def rmse(prediction: Any, target: Any, *, weights: Any = None) -> jax.Array:
    """The root of `mse`: the typical error, in the targets' own unit.

    >>> float(jf.rmse([1, 1], [2, 8]))
    5.0
    """
    prediction, target, shares = _with_shares(prediction, target, weights)
    size = _size(prediction - target, shares)
    return size * jnp.sqrt(mse((prediction - target) / size, jnp.zeros_like(prediction), weights=weights))


@_keeping_digits
@compiled_whole
def r2(prediction: Any, target: Any, *, weights: Any = None) -> jax.Array:
    """The share of the targets' variance that is explained: 1 is perfect, and 0 no better than their mean.

    With several outputs on the last axis, it is the mean of theirs. A target that never varies gives 1 if it
    is met exactly, and else 0.

    >>> float(jf.r2([1, 2, 4], [1, 2, 3]))
    0.5
    """
    prediction, target, shares = _with_shares(prediction, target, weights)
    as_table = lambda a: a.reshape(-1, a.shape[-1] if a.ndim > 1 else 1)
    error, target, shares = map(as_table, (prediction - target, target, shares))
    mean = lambda a: (jnp.where(shares > 0, a, 0) * shares).sum(0) / jnp.maximum(shares.sum(0), 1e-30)
    along = lambda row: jnp.broadcast_to(row, target.shape)
    # From one of the targets, so that a large mean costs no digits, and a constant leaves exactly nothing.
    deviation = target - along(jnp.take_along_axis(target, (shares > 0).argmax(0)[None], 0))
    deviation -= along(mean(deviation))
    size = along(_size(deviation, shares, 0))
    unexplained, total = mean((error / size) ** 2), mean((deviation / size) ** 2)
    return jnp.where(
        total > 0, 1 - unexplained / jnp.where(total > 0, total, 1), (unexplained == 0) + 0 * unexplained
    ).mean()


def _with_shares(prediction: Any, target: Any, weights: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The pair, checked, and a weight for each of its elements."""
    prediction, target, weights = paired(prediction, target, weights)
    shares = jnp.asarray(1 if weights is None else weights, prediction.dtype)
    return prediction, target, jnp.broadcast_to(shares, prediction.shape)


def _size(values: jax.Array, weights: jax.Array, axis: int | None = None) -> jax.Array:
    """What to divide by, so that no square overflows or vanishes."""
    largest = jax.lax.stop_gradient(jnp.where(weights > 0, abs(values), 0).max(axis))
    return jnp.where((largest > 0) & (largest < jnp.inf), largest, 1)
