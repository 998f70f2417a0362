"""Losses for segmentation, which are a ratio of sums over the whole batch and not a mean over samples."""

from typing import Any

import jax
import jax.numpy as jnp

from .terms import Aggregate, aggregate, paired, probabilities
from .traits import BINARY, CHANCE, declares

__all__ = ["dice_coeff_loss", "tversky_loss"]


@declares(CHANCE, BINARY, is_mean=False)
def dice_coeff_loss(
    prediction: Any, target: Any, *, weights: Any = None, agg: Aggregate = jnp.sum, smooth: float = 1.0
) -> jax.Array:
    """`1 - (2 * Σ(target * prediction) + smooth) / (Σ(target² + prediction²) + smooth)`, for one shape.

    `agg` is that Σ, so `partial(jnp.sum, axis=(1, 2, 3))` gives a loss for each image.

    >>> float(jf.dice_coeff_loss([1, 1], [1, 0]))
    0.25
    """
    prediction, target, weights = paired(
        probabilities(prediction, weights, binary=True), target, weights, BINARY
    )
    shared = aggregate(target * prediction, weights, agg)
    return 1 - (2 * shared + smooth) / (aggregate(target**2 + prediction**2, weights, agg) + smooth)


@declares(CHANCE, BINARY, is_mean=False)
def tversky_loss(
    prediction: Any, target: Any, *, weights: Any = None, agg: Aggregate = jnp.sum, beta: float = 0.7
) -> jax.Array:
    """`1 - (TP + 1) / (TP + beta * FP + (1 - beta) * FN + 1)`, for two arrays of one shape.

    `TP` is `agg(target * prediction)`, and the false positives and negatives are counted likewise.

    >>> print(f"{jf.tversky_loss([1, 1], [1, 0], beta=0.5):.2f}")
    0.20
    """
    prediction, target, weights = paired(
        probabilities(prediction, weights, binary=True), target, weights, BINARY
    )
    shared = aggregate(target * prediction, weights, agg)
    false = beta * (1 - target) * prediction + (1 - beta) * target * (1 - prediction)
    return 1 - (shared + 1) / (shared + aggregate(false, weights, agg) + 1)
