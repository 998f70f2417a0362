"""The share of samples that a prediction gets right."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..arrays import as_array
from ..kernels import first_largest
from ..losses.compiling import compiled_whole
from ..losses.terms import (
    aggregate,
    aligned_weights,
    as_floats,
    checked_classes,
    mismatch,
    nan_unless,
    require,
)
from .reading import AMBIGUOUS, current, threshold_for


def accuracy(
    prediction: Any, target: Any, *, threshold: float | None = None, weights: Any = None
) -> jax.Array:
    """The share of samples whose predicted class is the target's, weighted as a loss is.

    Scores `(..., classes)` predict their largest entry, and take one-hot rows or integer classes `(...)`.
    A single column `(..., 1)`, or a vector `(N,)`, takes targets of 0 and 1, or of -1 and 1, and predicts 1
    above `threshold`. `train` and `evaluate` take that from the model and its loss. Otherwise it is 0.5 for
    probabilities and 0 for targets of ±1, and logits need `threshold=0`.
    A NaN score counts as wrong. A bad target is an error, or gives NaN under `jit`.

    >>> float(jf.accuracy([[0.1, 0.9], [0.8, 0.2]], [1, 1])), float(jf.accuracy([0.9, 0.2], [True, False]))
    (0.5, 1.0)
    """
    output, reading = current.get() or (None, None)
    reading = reading if output is prediction else None
    return _accuracy(prediction, target, threshold=threshold, weights=weights, reading=reading)


@compiled_whole
def _accuracy(prediction: Any, target: Any, *, threshold: Any, weights: Any, reading: Any) -> jax.Array:
    scores, target = as_floats(prediction), as_array(target)
    columns = scores if scores.ndim > 1 else scores[..., None]
    shape, count = columns.shape[:-1], columns.shape[-1]
    if target.shape not in (shape, columns.shape):
        raise mismatch(scores.shape, target.shape, shape)
    weights = aligned_weights(weights, shape)
    if count == 1:
        right, valid = _binary(columns[..., 0], target.reshape(shape), weights, threshold, reading)
    elif target.shape == shape:
        classes, valid = checked_classes(target, count, weights)
        right = first_largest(columns) == classes
    else:
        totals = target.sum(-1, dtype=np.float32)
        # Targets for a hinge loss have -1 where one-hot rows have 0.
        is_one_hot = lambda total: (abs(total - 1) < 0.05) | ((target.min(-1) == -1) & (total == 2 - count))
        rule = "one-hot rows sum to 1, but one sums to {}: for separate yes-or-no outputs, ravel both arrays"
        require(is_one_hot, totals, weights, rule)
        right, valid = first_largest(columns) == first_largest(as_floats(target)), is_one_hot(totals)
    hits = nan_unless(valid, right.astype(scores.dtype), weights)
    if weights is None:
        # XLA turns division by a known count into a product, which would make 41 of 41 less than 1.
        return hits.sum() / jax.lax.optimization_barrier(jnp.asarray(hits.size, hits.dtype))
    return aggregate(hits, weights, jnp.mean)


def _binary(scores: jax.Array, target: Any, weights: Any, threshold: Any, reading: Any) -> tuple[Any, Any]:
    """Whether each score is on its target's side, and whether that can be told."""
    counts = True if weights is None else weights != 0
    has_signs = ((target == -1) & counts).any()
    is_label = lambda y: (has_signs & (abs(y) == 1)) | (~has_signs & (y >= 0) & (y <= 1))
    rule = (
        "one score a sample needs targets of 0 to 1, or of -1 and 1, but got {}: pass a score for each class"
    )
    require(is_label, target, weights, rule)
    is_certain = True
    if threshold is None:
        threshold, is_certain = threshold_for(reading, scores, as_floats(target), counts)
        require(lambda certain: certain, is_certain, None, AMBIGUOUS)
    return ((scores > threshold) == (target > 0.5)) & ~jnp.isnan(scores), is_label(target) & is_certain
