"""Losses with a term for each element, for regression, counts and margins. Both inputs have one shape."""

from typing import Any

import jax
import jax.numpy as jnp

from .terms import Aggregate, aggregate, epsilon, paired, times, times_log
from .traits import AMOUNTS, ANY, BINARY, DISTANCE, LOGIT, SIGNS, VALUES, declares

__all__ = [
    "hinge_loss",
    "huber_loss",
    "mae",
    "mse",
    "msle",
    "poisson_loss",
    "siamese_contrastive_loss",
    "squared_hinge_loss",
]


@declares(VALUES, ANY)
def mae(prediction: Any, target: Any, *, weights: Any = None, agg: Aggregate = jnp.mean) -> jax.Array:
    """`agg(|prediction - target|)`, for two arrays of one shape.

    >>> float(jf.mae([1, 2], [2, 5]))
    2.0
    """
    prediction, target, weights = paired(prediction, target, weights)
    error = prediction - target
    # `abs` has slope 1 at 0, which would move a prediction that is exact.
    return aggregate(jnp.where(error == 0, 0, jnp.abs(error)), weights, agg)


@declares(VALUES, ANY)
def mse(prediction: Any, target: Any, *, weights: Any = None, agg: Aggregate = jnp.mean) -> jax.Array:
    """`agg(|prediction - target|²)`, for two arrays of one shape.

    >>> float(jf.mse([1, 2], [2, 5])), float(jf.mse([1, 2], [2, 5], weights=[3, 1]))
    (5.0, 3.0)
    """
    prediction, target, weights = paired(prediction, target, weights)
    error = prediction - target
    return aggregate((error * error.conj()).real if jnp.iscomplexobj(error) else error**2, weights, agg)


@declares(VALUES, AMOUNTS)
def msle(
    prediction: Any, target: Any, *, weights: Any = None, agg: Aggregate = jnp.mean, eps: float | None = None
) -> jax.Array:
    """`agg(log((prediction + eps) / (target + eps))²)`, for two arrays of one shape.

    >>> print(f"{jf.msle([np.e], [1]):.3f}")
    1.000
    """
    prediction, target, weights = paired(prediction, target, weights, AMOUNTS)
    eps = epsilon(eps, prediction)
    return aggregate(jnp.log((prediction + eps) / (target + eps)) ** 2, weights, agg)


@declares(VALUES, ANY)
def huber_loss(
    prediction: Any, target: Any, *, weights: Any = None, agg: Aggregate = jnp.mean, delta: float = 1.0
) -> jax.Array:
    """`agg` of `e² / 2` for each error `e` up to `delta`, and of `delta * (|e| - delta / 2)` beyond it.

    >>> jf.huber_loss([0.5, 3], [0, 0], agg=jf.identity).tolist()
    [0.125, 2.5]
    """
    if isinstance(delta, int | float) and not delta > 0:
        raise ValueError(f"huber_loss: delta must be positive, but is {delta}")
    prediction, target, weights = paired(prediction, target, weights)
    error = prediction - target
    within = jnp.clip(error, -delta, delta)
    return aggregate(within * (error - within / 2), weights, agg)


@declares(VALUES, AMOUNTS)
def poisson_loss(
    prediction: Any, target: Any, *, weights: Any = None, agg: Aggregate = jnp.mean
) -> jax.Array:
    """`agg(prediction - target * log(prediction))`, for rates and counts of one shape.

    >>> float(jf.poisson_loss([1, 3], [2, 0]))
    2.0
    """
    prediction, target, weights = paired(prediction, target, weights, AMOUNTS)
    return aggregate(prediction - times_log(target, prediction), weights, agg)


def _shortfall(value: jax.Array, margin: float) -> jax.Array:
    """`max(0, margin - value)`, with Flux's full slope on the margin itself."""
    return jnp.where(value > margin, 0, margin - value)


@declares(LOGIT, SIGNS)
def hinge_loss(prediction: Any, target: Any, *, weights: Any = None, agg: Aggregate = jnp.mean) -> jax.Array:
    """`agg(max(0, 1 - prediction * target))`, for scores and targets of ±1 of one shape.

    >>> float(jf.hinge_loss([2, 0.5], [1, -1]))
    0.75
    """
    prediction, target, weights = paired(prediction, target, weights, SIGNS)
    return aggregate(_shortfall(prediction * target, 1), weights, agg)


@declares(LOGIT, SIGNS)
def squared_hinge_loss(
    prediction: Any, target: Any, *, weights: Any = None, agg: Aggregate = jnp.mean
) -> jax.Array:
    """`agg(max(0, 1 - prediction * target)²)`, for scores and targets of ±1 of one shape.

    >>> float(jf.squared_hinge_loss([2, 0.5], [1, -1]))
    1.125
    """
    prediction, target, weights = paired(prediction, target, weights, SIGNS)
    return aggregate(_shortfall(prediction * target, 1) ** 2, weights, agg)


@declares(DISTANCE, BINARY)
def siamese_contrastive_loss(
    prediction: Any, target: Any, *, weights: Any = None, agg: Aggregate = jnp.mean, margin: float = 1.0
) -> jax.Array:
    """`agg((1 - target) * prediction² + target * max(0, margin - prediction)²)`, for one shape.

    The prediction is the distance within each pair, and the target is 1 where the pair should lie apart.

    >>> jf.siamese_contrastive_loss([0.25, 0.25], [0, 1], agg=jf.identity).tolist()
    [0.0625, 0.5625]
    """
    if isinstance(margin, int | float) and not margin >= 0:
        raise ValueError(f"siamese_contrastive_loss: margin must be at least 0, but is {margin}")
    prediction, target, weights = paired(prediction, target, weights, BINARY)
    return aggregate(
        times(1 - target, prediction**2) + target * _shortfall(prediction, margin) ** 2, weights, agg
    )
