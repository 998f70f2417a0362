"""From labels of any kind to one-hot rows and back."""

import itertools
from collections import Counter
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .arrays import as_array, unmasked
from .losses.terms import is_traced, nan_unless, require

__all__ = ["onecold", "onehot", "onehotbatch"]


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
        return np.asarray(unmasked(values))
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
        known = hot.any(-1, keepdims=True)
        if default is ...:
            return nan_unless(known, hot.astype(jnp.float32))
        unknown = jax.nn.one_hot(jnp.full(values.shape, fallback), len(labels))
        return jnp.where(known, hot, unknown).astype(jnp.float32)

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
    if y.shape[-1] == 1 and labels is None:
        raise ValueError(
            f"scores of shape {y.shape} have one class, which would always win: for a single output, "
            "compare it with a threshold, as in y[..., 0] > 0.5"
        )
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
