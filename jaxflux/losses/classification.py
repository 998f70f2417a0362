"""The cross-entropies and their relatives.

Those with an `axis` sum over it, and take a distribution of the prediction's shape or integer classes of that
shape without the axis. The binary ones have a term for each element.
"""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..arrays import as_array
from .terms import (
    Aggregate,
    Axis,
    aggregate,
    as_floats,
    class_terms,
    epsilon,
    paired,
    probabilities,
    require,
    times,
    times_log,
)
from .traits import BINARY, CHANCE, CHANCES, CLASSES, LOGIT, LOGITS, declares

__all__ = [
    "binary_focal_loss",
    "binarycrossentropy",
    "crossentropy",
    "focal_loss",
    "kldivergence",
    "label_smoothing",
    "logitbinarycrossentropy",
    "logitcrossentropy",
]


@declares(CHANCES, CLASSES)
def crossentropy(
    prediction: Any,
    target: Any,
    *,
    weights: Any = None,
    agg: Aggregate = jnp.mean,
    axis: Axis = -1,
    eps: float | None = None,
) -> jax.Array:
    """`agg(-sum(target * log(prediction + eps), axis))`, for probabilities `(..., classes)`.

    The target is `(..., classes)`, or integer classes `(...)`. `eps` is the machine epsilon by default.

    >>> print(f"{jf.crossentropy([[0.5, 0.5], [0.25, 0.75]], [0, 1]):.4f}")
    0.4904
    """

    def term(p: jax.Array, y: jax.Array, axis: Axis) -> jax.Array:
        return -times_log(y, p + epsilon(eps, p))

    return aggregate(*class_terms(term, probabilities(prediction, weights), target, weights, axis), agg)


@declares(LOGITS, CLASSES)
def logitcrossentropy(
    prediction: Any, target: Any, *, weights: Any = None, agg: Aggregate = jnp.mean, axis: Axis = -1
) -> jax.Array:
    """`agg(-sum(target * logsoftmax(prediction), axis))`, for logits `(..., classes)`.

    The target is `(..., classes)`, or integer classes `(...)`. It is `crossentropy` after `softmax`, but
    keeps its value and gradient however wrong the prediction is.

    >>> float(jf.logitcrossentropy([[-431, 279, 427]], [0]))
    858.0
    """

    def term(logits: jax.Array, y: jax.Array, axis: Axis) -> jax.Array:
        # Of integer classes only the chosen term is kept, so a masked class does no harm there.
        product = times if np.ndim(target) == logits.ndim else operator.mul
        return -product(y, jax.nn.log_softmax(logits, axis))

    return aggregate(*class_terms(term, prediction, target, weights, axis), agg)


@declares(CHANCE, BINARY)
def binarycrossentropy(
    prediction: Any, target: Any, *, weights: Any = None, agg: Aggregate = jnp.mean, eps: float | None = None
) -> jax.Array:
    """`agg(-y * log(p + eps) - (1 - y) * log(1 - p + eps))`, for probabilities and targets of one shape.

    >>> print(f"{jf.binarycrossentropy([0.5, 0.75], [False, True]):.4f}")
    0.4904
    """
    p, y, weights = paired(probabilities(prediction, weights, binary=True), target, weights, BINARY)
    eps = epsilon(eps, p)
    return aggregate(-times_log(y, p + eps) - times_log(1 - y, 1 - p + eps), weights, agg)


@declares(LOGIT, BINARY)
def logitbinarycrossentropy(
    prediction: Any, target: Any, *, weights: Any = None, agg: Aggregate = jnp.mean
) -> jax.Array:
    """`agg((1 - target) * prediction - logsigmoid(prediction))`, for logits and targets of one shape.

    It is `binarycrossentropy` after `sigmoid`, but keeps its value and gradient however wrong the logit is.

    >>> float(jf.logitbinarycrossentropy([-1000, 1000], [1, 1]))
    500.0
    """
    logits, y, weights = paired(prediction, target, weights, BINARY)
    # Seen from the side of 0 that the logit is on, nothing cancels and nothing overflows.
    size, against = jnp.where(logits > 0, logits, -logits), jnp.where(logits > 0, 1 - y, y)
    return aggregate(times(against, size) + jnp.log1p(jnp.exp(-size)), weights, agg)


@declares(CHANCES, CLASSES)
def kldivergence(
    prediction: Any,
    target: Any,
    *,
    weights: Any = None,
    agg: Aggregate = jnp.mean,
    axis: Axis = -1,
    eps: float | None = None,
) -> jax.Array:
    """`agg(sum(target * (log(target) - log(prediction + eps)), axis))`, for probabilities `(..., classes)`.

    >>> print(f"{jf.kldivergence([[0.25, 0.75]], [[0.5, 0.5]]):.4f}")
    0.1438
    """

    def term(p: jax.Array, y: jax.Array, axis: Axis) -> jax.Array:
        return y * jnp.log(jnp.where(y == 0, 1, y)) - times_log(y, p + epsilon(eps, p))

    return aggregate(*class_terms(term, probabilities(prediction, weights), target, weights, axis), agg)


def _focal(p: jax.Array, gamma: float) -> jax.Array:
    """`-(1 - p) ** gamma * log(p)`. Adding `eps` can push `p` just past 0 or 1, which must not give NaN."""
    floor = epsilon(None, p)
    doubt = jnp.where(p == 1, floor, jnp.abs(1 - p))
    return -(doubt**gamma) * jnp.log(jnp.where(p <= 0, floor, p))


@declares(CHANCES, CLASSES)
def focal_loss(
    prediction: Any,
    target: Any,
    *,
    weights: Any = None,
    agg: Aggregate = jnp.mean,
    axis: Axis = -1,
    gamma: float = 2,
    eps: float | None = None,
) -> jax.Array:
    """`agg(-sum(target * (1 - p) ** gamma * log(p), axis))`, where `p = prediction + eps`.

    The shapes are those of `crossentropy`, which this is for `gamma=0`. Easy samples count for less.

    >>> print(f"{jf.focal_loss([[0.5, 0.5]], [1]):.4f}")
    0.1733
    """

    def term(p: jax.Array, y: jax.Array, axis: Axis) -> jax.Array:
        return y * _focal(p + epsilon(eps, p), gamma)

    return aggregate(*class_terms(term, probabilities(prediction, weights), target, weights, axis), agg)


@declares(CHANCE, BINARY)
def binary_focal_loss(
    prediction: Any,
    target: Any,
    *,
    weights: Any = None,
    agg: Aggregate = jnp.mean,
    gamma: float = 2,
    eps: float | None = None,
) -> jax.Array:
    """`agg(-(1 - q) ** gamma * log(q))`, for probabilities and targets of one shape.

    `q = target * p + (1 - target) * (1 - p)` is the chance given to the truth, and `p = prediction + eps`.

    >>> print(f"{jf.binary_focal_loss([0.5], [1]):.4f}")
    0.1733
    """
    p, y, weights = paired(probabilities(prediction, weights, binary=True), target, weights, BINARY)
    p = p + epsilon(eps, p)
    return aggregate(_focal(y * p + (1 - y) * (1 - p), gamma), weights, agg)


def label_smoothing(target: Any, alpha: float, *, axis: int | None = -1) -> jax.Array:
    """`target * (1 - alpha) + alpha / classes`, for one-hot targets with their classes on `axis`.

    With `axis=None` each element is a binary target, so there are two classes.

    >>> jf.label_smoothing([[0, 1]], 0.5).tolist()
    [[0.25, 0.75]]
    """
    if isinstance(alpha, int | float) and not 0 <= alpha <= 1:
        raise ValueError(f"label_smoothing: alpha must lie between 0 and 1, but is {alpha}")
    target = as_array(target)
    rule = "label_smoothing takes one-hot targets, but got {}: encode classes with jf.onehotbatch"
    require(BINARY.valid, target, None, rule)  # type: ignore[arg-type]
    if axis is not None:
        remedy = "For binary targets, pass axis=None"
        if target.shape[axis] == 1:
            raise ValueError(f"label_smoothing got one class on axis {axis} of {target.shape}. {remedy}")
        rule = f"label_smoothing takes one-hot rows, but one sums to {{}}. {remedy}"
        require(lambda total: total < 1.05, target.sum(axis, dtype="float32"), None, rule)
    return as_floats(target) * (1 - alpha) + alpha / (2 if axis is None else target.shape[axis])
