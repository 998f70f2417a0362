"""Checks on the values of data, made on the host before any step."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from ..arrays import Tree, checksum, count_rows, is_float, on_host, signature, widened
from ..columns.records import Column, title
from ..kernels import all_finite
from ..layers.padded import aligned
from ..losses.ctc import are_labels, frames_needed
from ..losses.traits import CLASSES, SEQUENCES, LossTraits
from ..runtime.hosts import is_split_over_hosts
from ..runtime.placement import Placement

# Big arrays are read in pieces of this many numbers, so that a check allocates next to nothing.
_PIECE = 2**18

_COMPARED_ROWS = 8
SAME_DATA = "Give every host the same data or, if each has a part of its own, pass jf.per_host(data)"

_all_finite = jax.jit(lambda array: all_finite(widened(array)))


def pieces(array: Any) -> Iterator[slice]:
    rows = max(1, _PIECE * len(array) // max(1, array.size))
    return (slice(first, first + rows) for first in range(0, len(array), rows))


def check_own_rows(check: Callable[[Tree, str], None], batch: Tree, name: str, placement: Placement) -> None:
    """`check(batch, name)`, of which each host does its share. All must have the same batch."""
    if placement.hosts.are_several:
        require_same_rows(batch, name, placement)
        own = placement.own_rows(count_rows(batch))
        with contextlib.suppress(ValueError):
            check(jax.tree.map(lambda a: a[own], batch), name)
            return
    # On several hosts this names the bad row by its number among all.
    check(batch, name)


def require_same_parameters(params: Tree, placement: Placement) -> None:
    if placement.hosts.are_several:
        at_hand = [array for array in jax.tree.leaves(params) if not is_split_over_hosts(array)]
        remedy = "Give model.init the same seed on each, or load the same file"
        placement.hosts.require_same("their parameters", checksum(at_hand), remedy)


def require_same_rows(batch: Tree, name: str, placement: Placement) -> None:
    if placement.hosts.are_several:
        start = jax.tree.map(lambda a: a[:_COMPARED_ROWS] if a.ndim else a, batch)
        placement.hosts.require_same(name, (signature(batch).arrays, checksum(start)), SAME_DATA)


def check_finite(
    tree: Tree, name: str, weights: Any = None, *, gaps: bool = False, columns: Sequence[Column] = ()
) -> None:
    """Refuses infinity, and NaN unless `gaps` are allowed, except in entries that `weights` masks out."""
    for array in _plain_arrays(tree):
        if not is_float(array) or (not on_host(array) and _all_finite(array)):
            continue
        array = np.atleast_1d(np.asarray(array))
        for rows in pieces(array):
            if not (finite := np.isfinite(array[rows])).all():
                bad = np.isinf(array[rows]) if gaps else ~finite
                refuse(array, bad, rows, weights, f"{name} must be finite", columns)


def _plain_arrays(tree: Tree) -> list[Any]:
    # Another container, such as `Padded`, may hold anything where its lengths say that nothing is.
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: type(node) not in (tuple, list, dict))
    return [node for node in nodes if hasattr(node, "dtype")]


def check_labels(y: Any, loss: LossTraits, output_shape: tuple[int, ...], name: str, weights: Any) -> None:
    """Refuses targets that aren't of the loss's kind, except in entries that `weights` masks out."""
    y = np.asarray(y)
    valid, rule = loss.labels.valid, f"{name} must {loss.labels.rule}"
    if loss.labels is CLASSES and y.ndim < len(output_shape):
        count = output_shape[loss.axis]
        valid = lambda y: (y >= 0) & (y < count) & (y % 1 == 0 if is_float(y) else True)
        rule = f"{name} must be classes from 0 to {count - 1}, as the model has {count} outputs"
    elif loss.labels is SEQUENCES and y.ndim == len(output_shape) - 1 > 1:
        frames, blank = output_shape[-2], output_shape[-1] - 1
        needed = frames_needed(y)
        too_long = f"{name} must fit the {frames} frames, counting one for each class and each repeat"
        refuse(needed, needed > frames, slice(0, None), weights, too_long)
        valid = lambda y: are_labels(y, blank)
        rule = f"{name} must be classes below the blank, {blank}, and then any -1s"
    for rows in pieces(y) if valid else ():
        refuse(y, ~valid(y[rows]), rows, weights, rule)  # type: ignore[misc]


def check_weights(weights: Any, name: str) -> None:
    check_finite(weights, name)
    if (weights := np.asarray(weights)).min() < 0:
        refuse(weights, weights < 0, slice(0, None), None, f"{name} must not be negative")


def refuse(
    array: np.ndarray, bad: np.ndarray, rows: slice, weights: Any, rule: str, columns: Sequence[Column] = ()
) -> None:
    """Names the first bad entry among `rows` that counts."""
    if weights is not None and weights.shape == array.shape[: weights.ndim]:
        bad = bad & aligned(np.asarray(weights[rows]) != 0, bad)
    if bad.any():
        row, *column = (int(i) for i in np.unravel_index(bad.argmax(), bad.shape))
        value = str(array[rows][(row, *column)]).replace("nan", "NaN")
        where = f" at index {column}" * bool(column)
        if array.shape[1:] == (len(columns),):
            where = f" in {title(columns, column[0])}" + ". To fill gaps, start the model with jf.Impute" * (
                value == "NaN"
            )
        raise ValueError(f"{rule}, but row {rows.start + row} has {value}{where}")
