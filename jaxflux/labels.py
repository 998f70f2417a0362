"""From labels of any kind to one-hot rows and back, and the share of them that a prediction gets right."""

import itertools
from collections import Counter
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .arrays import as_array
from .kernels import first_largest
from .losses.terms import aggregate, aligned_weights, as_floats, checked_classes, is_traced, mismatch, require

__all__ = ["accuracy", "onecold", "onehot", "onehotbatch"]


def _label_list(labels: Iterable[Any]) -> list[Any]:
    if isinstance(labels, set | frozenset):
        raise TypeError("a set has no fixed order, so it can't number the classes: pass sorted(labels)")
    if not isinstance(labels, Iterable):
        raise TypeError(f"labels must list every label, as range(10) does, but is {labels!r}")
    plain = [label.item() if hasattr(label, "dtype") else label for label in labels]
    if repeated := [label for label, count in Counter(plain).items() if count > 1]:
        raise ValueError(f"the label {repeated[0]!r} is listed more than once")
    return plain


def _as_values(values: Any, flat: bool) -> np.ndarray:
    """`values` as an array, with each value's type kept. With `flat`, a tuple in it is one value."""
    if hasattr(values, "__array__"):
        return np.asarray(values)
    if isinstance(values, Iterable):
        values = list(values)
        if flat:
            return np.fromiter(values, object, len(values))
    array = np.asarray(values)
    # NumPy would turn the 1 of [1, "a"] into text.
    return np.asarray(values, object) if array.dtype.kind in "US" else array


def onehotbatch(values: Any, labels: Iterable[Any], default: Any = ...) -> Any:
    """A float32 one-hot row for each value: `(...)` gives `(..., len(labels))`.

    Labels may be of any hashable kind, and a string of values is its characters. A value that isn't a label
    counts as `default`; without one it is an error, or a row of NaN under `jit`.

    >>> jf.onehotbatch(["b", "a", "?"], ["a", "b", "other"], default="other").tolist()
    [[0.0, 1.0, 0.0], [1.0, 0.0, 0.0], [0.0, 0.0, 1.0]]
    """
    labels = _label_list(labels)
    if default is not ... and default not in labels:
        raise ValueError(f"the default {default!r} is not one of the labels {_excerpt(labels)}")
    fallback = -1 if default is ... else labels.index(default)
    if is_traced(values):
        hot = values[..., None] == jnp.asarray(labels).reshape((1,) * values.ndim + (-1,))
        unknown = jnp.nan if default is ... else jax.nn.one_hot(jnp.full(values.shape, fallback), len(labels))
        return jnp.where(hot.any(-1, keepdims=True), hot, unknown).astype(jnp.float32)

    values = _as_values(values, any(isinstance(label, tuple) for label in labels))
    # The label 0.1 must match the value 0.1 after that was rounded to float32.
    rounded = values.dtype.type if values.dtype.kind == "f" else float
    positions = {float(rounded(x)) if isinstance(x, float) else x: i for i, x in enumerate(labels)}
    flat = values.ravel().tolist()
    classes = np.fromiter(map(positions.get, flat, itertools.repeat(fallback)), np.intp, len(flat))
    if (classes < 0).any():
        first = int(classes.argmin())
        raise ValueError(
            f"the value {flat[first]!r} at index {first} is not one of the labels {_excerpt(labels)}"
        )
    rows = np.zeros((len(flat), len(labels)), np.float32)
    rows[np.arange(len(flat)), classes] = 1
    return rows.reshape(*values.shape, len(labels))


def _excerpt(labels: list[Any]) -> str:
    return repr(labels) if len(labels) <= 20 else f"{repr(labels[:20])[:-1]}, ...]"


def onehot(value: Any, labels: Iterable[Any], default: Any = ...) -> Any:
    """The float32 one-hot vector `(len(labels),)` of a single value, as `onehotbatch` gives it.

    >>> jf.onehot("cat", ["dog", "cat"]).tolist()
    [0.0, 1.0]
    """
    if not isinstance(value, tuple) and np.ndim(value):
        raise ValueError(f"onehot takes one value, but got the shape {np.shape(value)}: use onehotbatch")
    return onehotbatch(value if hasattr(value, "__array__") else [value], labels, default).reshape(-1)


def onecold(y: Any, labels: Iterable[Any] | None = None) -> Any:
    """The label of the largest entry of each row: `(..., classes)` gives `(...)`. The first wins a tie.

    Without `labels` it gives the position, counted from 0, and works under `jit`.

    >>> jf.onecold([[0.1, 0.9], [0.8, 0.2]], ["no", "yes"]).tolist()
    ['yes', 'no']
    """
    y = as_array(y)
    if not y.ndim:
        raise ValueError(f"onecold takes scores of shape (..., classes), but got the single number {y}")
    require(lambda scores: scores == scores, y, None, "onecold can't rank scores with NaN, but got {}")
    classes = y.argmax(-1) if is_traced(y) else np.asarray(y).argmax(-1)
    if labels is None:
        return classes
    labels = _label_list(labels)
    if len(labels) != y.shape[-1]:
        raise ValueError(
            f"got {len(labels)} labels for {y.shape[-1]} classes: the scores have the shape {y.shape}, "
            "and the classes are on the last axis"
        )
    kinds = set(map(type, labels))
    uniform = len(kinds) == 1 and kinds <= {bool, int, float, str}
    table = np.array(labels) if uniform else np.fromiter(labels, object, len(labels))
    if is_traced(y):
        return jnp.asarray(table)[classes]
    return table[classes] if classes.ndim else labels[classes]


def accuracy(prediction: Any, target: Any, *, threshold: float = 0.5, weights: Any = None) -> jax.Array:
    """The share of samples whose predicted class is the target's, weighted as a loss is.

    Scores `(..., classes)` predict their largest entry, and take one-hot rows or integer classes `(...)`.
    A single column `(..., 1)`, or a vector `(N,)`, predicts 1 above `threshold`: pass 0 for logits.
    A NaN score counts as wrong. A bad target is an error, or gives NaN under `jit`.

    >>> float(jf.accuracy([[0.1, 0.9], [0.8, 0.2]], [1, 1])), float(jf.accuracy([0.9, 0.2], [True, False]))
    (0.5, 1.0)
    """
    scores, target = as_floats(prediction), as_array(target)
    columns = scores if scores.ndim > 1 else scores[..., None]
    shape, count = columns.shape[:-1], columns.shape[-1]
    if target.shape not in (shape, columns.shape):
        raise mismatch(scores.shape, target.shape, shape)
    weights = aligned_weights(weights, shape)
    if count == 1:
        target = target.reshape(shape)
        rule = "one score a sample needs targets between 0 and 1, but got {}: pass a score for each class"
        require(_is_binary, target, weights, rule)
        right, valid = (columns[..., 0] > threshold) == (target > 0.5), _is_binary(target)
        right &= ~jnp.isnan(columns[..., 0])
    elif target.shape == shape:
        classes, valid = checked_classes(target, count, weights)
        right = first_largest(columns) == classes
    else:
        totals = target.sum(-1, dtype=np.float32)
        rule = "one-hot rows sum to 1, but one sums to {}: for separate yes-or-no outputs, ravel both arrays"
        require(_is_one, totals, weights, rule)
        right, valid = first_largest(columns) == first_largest(as_floats(target)), _is_one(totals)
    hits = jnp.where(valid, right.astype(scores.dtype), jnp.nan)
    if weights is None:
        # XLA turns division by a known count into a product, which would make 41 of 41 less than 1.
        return hits.sum() / jax.lax.optimization_barrier(jnp.asarray(hits.size, hits.dtype))
    return aggregate(hits, weights, jnp.mean)


def _is_binary(target: Any) -> Any:
    return (target >= 0) & (target <= 1)


def _is_one(total: Any) -> Any:
    return abs(total - 1) < 0.05
