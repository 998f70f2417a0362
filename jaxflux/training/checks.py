"""Checks on the values of data, made on the host before any step."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from ..arrays import Tree, is_float, on_host
from ..kernels import all_finite
from ..layers.padded import aligned

# Big arrays are read in pieces of this many numbers, so that a check allocates next to nothing.
_PIECE = 2**18

_all_finite = jax.jit(all_finite)


def pieces(array: Any) -> Iterator[slice]:
    rows = max(1, _PIECE * len(array) // max(1, array.size))
    return (slice(first, first + rows) for first in range(0, len(array), rows))


def check_finite(tree: Tree, name: str, weights: Any = None) -> None:
    """Refuses NaN and infinity by their row, except in entries that `weights` masks out."""
    for array in _plain_arrays(tree):
        if not is_float(array) or (not on_host(array) and _all_finite(array)):
            continue
        array = np.atleast_1d(np.asarray(array))
        for rows in pieces(array):
            if not (finite := np.isfinite(array[rows])).all():
                refuse(array, ~finite, rows, weights, f"{name} must be finite")


def _plain_arrays(tree: Tree) -> list[Any]:
    # Another container, such as `Padded`, may hold anything where its lengths say that nothing is.
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: type(node) not in (tuple, list, dict))
    return [node for node in nodes if hasattr(node, "dtype")]


def check_classes(classes: Any, count: int, name: str, weights: Any = None) -> None:
    """Refuses a class outside `range(count)`, except in entries that `weights` masks out."""
    classes = np.asarray(classes)
    bad = (classes < 0) | (classes >= count) | (classes % 1 != 0 if is_float(classes) else False)
    rule = f"{name} must be classes from 0 to {count - 1}, as the model has {count} outputs"
    refuse(classes, bad, slice(0, None), weights, rule)


def check_chances(y: Any, name: str, weights: Any = None) -> None:
    """Refuses a binary target outside 0 to 1, such as the labels 1 and 2, or -1 and 1."""
    y = np.asarray(y)
    refuse(y, (y < -1e-6) | (y > 1 + 1e-6), slice(0, None), weights, f"{name} must lie between 0 and 1")


def check_weights(weights: Any, name: str) -> None:
    check_finite(weights, name)
    if (weights := np.asarray(weights)).min() < 0:
        refuse(weights, weights < 0, slice(0, None), None, f"{name} must not be negative")


def refuse(array: np.ndarray, bad: np.ndarray, rows: slice, weights: Any, rule: str) -> None:
    """Names the first bad entry among `rows` that counts."""
    if weights is not None and weights.shape == array.shape[: weights.ndim]:
        bad = bad & aligned(np.asarray(weights[rows]) != 0, bad)
    if bad.any():
        row, *column = (int(i) for i in np.unravel_index(bad.argmax(), bad.shape))
        value = str(array[rows][(row, *column)]).replace("nan", "NaN")
        raise ValueError(
            f"{rule}, but row {rows.start + row} has {value}" + f" at index {column}" * bool(column)
        )
