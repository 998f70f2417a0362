"""Weights: by class, from the `class_weights` argument, and across batches, so that small ones keep them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..arrays import Tree, count_rows, is_float, wide_dtype
from ..data.checks import check_labels
from ..descriptions import Description
from ..layers.padded import aligned
from ..losses.traits import BINARY, CLASSES, SEQUENCES, SIGNS, LossTraits
from ..traces.graph import trace
from ..traces.work import work_of
from .feeds.sources import Feed

# Where batches' mean weights spread by less than this share, a batch's own weighted mean is biased by
# under a tenth or so. Past it, the weights would be lost more and more.
_UNEVEN = 1 / 3


class ClassWeights(Description, builtin=True):
    """The `form` of the stored targets is "index", "one_hot" along `axis`, or "binary" in each entry.

    Augmenting may turn indices into shares of the classes, which have the `rank` of the model's output.
    """

    table: tuple[float, ...]
    form: str
    rank: int
    axis: int = -1
    # Whether the weights of a single column of targets come as `(N,)`.
    is_flat: bool = False

    def __call__(self, y: Any) -> jax.Array:
        table = jnp.array(self.table, wide_dtype(y.dtype) if is_float(y) else float)
        # A target without weight may hold anything.
        y = jnp.nan_to_num(jnp.asarray(y))
        if self.form != "binary" and y.ndim < self.rank:
            return table.at[y.astype(jnp.int32)].get(mode="clip")
        if self.form != "binary":
            return jnp.tensordot(jnp.clip(y, 0, 1).astype(table.dtype), table, (self.axis, 0))
        return table[0] + (table[1] - table[0]) * jnp.clip(y[:, 0] if self.is_flat else y, 0, 1)


def in_the_shape_for(loss: Any, weights: ClassWeights, output: Any, y: Any) -> ClassWeights:
    """A user's loss on one column may be written for weights `(N,)` or `(N, 1)`. The other would broadcast
    to `(N, N)`, which its trace shows."""
    if weights.form != "binary" or y.shape[1:] != (1,):
        return weights

    def largest_array(weights: ClassWeights) -> float:
        try:
            return work_of(
                trace(lambda output, y: loss(output, y, weights=weights(y)), output, y)[0]
            ).largest_array
        except Exception:  # It takes only the other shape, or fails again in training.
            return np.inf

    return min(weights, weights._with_fields(is_flat=True), key=largest_array)


def weights_of(class_weights: ClassWeights | None, y: Any, weights: Any = None) -> Any:
    """Each sample's weight times that of its class; None if there are neither."""
    if class_weights is None:
        return weights
    by_class = class_weights(y)
    return by_class if weights is None else aligned(by_class, weights) * aligned(weights, by_class)


def class_weights_for(given: Any, loss: LossTraits, output: Any, feed: Feed) -> ClassWeights:
    """`output` has the shape of the model's."""
    y, labels = feed.example[1], [-1, 1] if loss.labels is SIGNS else [0, 1]
    if loss.labels is SEQUENCES or not (hasattr(y, "shape") and hasattr(output, "shape")):
        raise ValueError("class_weights needs one class for each prediction: give each row a weight instead")
    truths = [batch[1:] for batch in feed.preview()]
    is_single = output.ndim < 2 or output.shape[loss.axis] == 1
    if (
        loss.labels in (BINARY, SIGNS)
        or is_single
        or (loss.labels is not CLASSES and _are_separate(truths, output.ndim, loss.axis))
    ):
        form = "binary"
    else:
        form, labels = "one_hot" if y.ndim == output.ndim else "index", list(range(output.shape[loss.axis]))
    if loss.labels not in (BINARY, SIGNS, CLASSES):
        # The loss takes any numbers, or doesn't say.
        kind = loss._replace(labels=CLASSES if form == "index" else BINARY)
        for y, *weights in truths:
            check_labels(y, kind, output.shape, "with class_weights, the targets", (*weights, None)[0])
    if isinstance(given, str):
        if given != "balanced" or feed.known is None:
            raise ValueError(
                'class_weights is one number a class, or "balanced" for arrays and lists of batches that '
                "aren't per host"
            )
        sizes = sum(_class_sizes(form, len(labels), loss.axis, *truth) for truth in truths)
        given = np.sum(sizes) / (len(labels) * np.maximum(sizes, 1))
    elif hasattr(given, "items"):
        # A pandas Series goes by its index too.
        given = dict(given.items())
        if unknown := [label for label in given if label not in labels]:
            raise ValueError(
                f"class_weights names the class {unknown[0]!r}, but they go from {labels[0]} to {labels[-1]}"
            )
        given = [given.get(label, 1.0) for label in labels]
    table = np.asarray(given, float)
    if table.shape != (len(labels),) or not np.all(np.isfinite(table) & (table >= 0)):
        raise ValueError(
            f"class_weights must be {len(labels)} numbers, none negative, but is {table.tolist()}"
        )
    return ClassWeights(tuple(table.tolist()), form, output.ndim, loss.axis)


def _are_separate(truths: list[Any], rank: int, axis: int) -> bool:
    """Whether each column is a yes or no of its own, as some row that counts is no choice of one class."""
    for y, *weights in truths if truths[0][0].ndim == rank else ():
        is_odd = abs(np.sum(np.asarray(y), axis) - 1) > 0.05
        if np.any(
            is_odd & aligned(np.asarray(weights[0]) != 0, is_odd)
            if weights and weights[0].ndim < rank
            else is_odd
        ):
            return True
    return False


def _class_sizes(form: str, count: int, axis: int, y: Any, weights: Any = None) -> np.ndarray:
    y = np.moveaxis(np.asarray(y), axis, -1) if form == "one_hot" else np.asarray(y)
    counted = y if weights is None else y[np.broadcast_to(aligned(np.asarray(weights) != 0, y), y.shape)]
    if form == "index":
        return np.bincount(counted.ravel().astype(int), minlength=count)[:count]
    if form == "one_hot":
        return counted.reshape(-1, count).sum(0, dtype=float)
    second = counted.clip(0, 1).sum(dtype=float)
    return np.array([counted.size - second, second])


def mean_weight_if_uneven(class_weights: ClassWeights | None, feed: Feed) -> float | None:
    """The mean of the data's weights but for zeros, if those of single batches stray far from it."""
    batches = []
    for batch in feed.preview():
        if class_weights is None and len(batch) < 3:
            continue
        weights = np.asarray(weights_of(class_weights, *batch[1:]), float)
        rows = weights.reshape(len(weights), -1)
        batches.append(np.stack([rows.sum(1), np.count_nonzero(rows, axis=1)], 1))
    if not batches:
        return None
    if feed.loader is None:
        totals, counts = np.array([rows.sum(0) for rows in batches]).T
    else:
        rows = np.random.default_rng(0).permutation(batches[0]) if feed.loader.shuffle else batches[0]
        totals, counts = np.add.reduceat(rows, np.arange(0, len(rows), feed.loader.batch_size)).T
    if not counts.any():
        return None
    mean = totals.sum() / counts.sum()
    spread = np.sqrt(np.average((totals / np.maximum(counts, 1) / mean - 1) ** 2, weights=counts))
    # In a batch of one row, weights cancel however little they differ.
    return float(mean) if spread > (1e-6 if count_rows(feed.example) == 1 else _UNEVEN) else None


class Reweighted(Description, builtin=True):
    """A gradient times its batch's mean weight over the data's, which undoes the division by the former."""

    gradient: Any
    class_weights: ClassWeights | None
    mean_weight: float

    def __call__(self, params: Any, batch: Tree, key: jax.Array) -> Any:
        outcome, weights = self.gradient(params, batch, key), weights_of(self.class_weights, *batch[1:])
        if weights is None:
            return outcome
        # An array becomes an argument of the program, where a number would be stored in the cache with it.
        mean_weight = jnp.array([self.mean_weight])[0]
        factor = weights.sum() / jnp.maximum(jnp.count_nonzero(weights), 1) / mean_weight
        return outcome._replace(grads=[grad * factor.astype(grad.dtype) for grad in outcome.grads])
