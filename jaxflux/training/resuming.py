"""From a learner to a `Run` and back, so that training continues exactly."""

import zlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

from ..arrays import Tree, same_structure
from ..descriptions import Description, as_code
from .loop import Learner
from .run import Run

_MEAN = "mean_"
_SAMPLED_ROWS = 64


def describe(data: Tree, code: Any = None, *, values: bool) -> np.ndarray:
    """A checksum of the data's shapes and perhaps its first rows, and of a loss or an optimiser."""
    body = getattr(code, "__code__", None)
    numbers = [value for value in getattr(body, "co_consts", ()) if isinstance(value, int | float)]
    name = as_code(code, None) if isinstance(code, Description | partial) or body else type(code).__name__
    checksum = zlib.crc32(f"{name}{numbers}".encode() + getattr(body, "co_code", b""))
    for array in jax.tree.leaves(data):
        checksum = zlib.crc32(str(array.shape).encode(), checksum)
        if values and array.ndim:
            checksum = zlib.crc32(np.asarray(array[:_SAMPLED_ROWS]).tobytes(), checksum)
    return np.asarray(checksum, np.uint32)


def to_cursor(learner: Learner, position: int, marks: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """What a `Run` needs beside its parameters and its optimiser's state."""
    cursor = dict(learner.control)
    if position:
        cursor |= {"position": position, "weight": learner.weight}
        cursor |= {_MEAN + name: value for name, value in learner.means.items()}
    return marks | {name: np.asarray(value) for name, value in cursor.items()}


def resume(
    fresh: Learner, run: Run, marks: dict[str, np.ndarray], patience: int | None
) -> tuple[Learner, int]:
    """The learner that continues `run`, and its place within the epoch."""
    cursor = {name: np.asarray(value) for name, value in run.cursor.items()}
    same = lambda mark: mark in cursor and np.array_equal(cursor[mark], marks.get(mark, -1))
    learner = fresh._replace(opt_state=_carry_over(run.opt_state, fresh.opt_state))

    # Other data or another loss is another yardstick. A new optimiser starts at its own full rate.
    lasts = lambda name: same("watched") and (name in ("best_loss", "waited") or same("optimizer"))
    kept = {name: cursor[name] for name in fresh.control if name in cursor and lasts(name)}
    if patience is not None and kept.get("waited", 0) >= patience:
        del kept["waited"]
    control = fresh.control | {name: value.astype(fresh.control[name].dtype) for name, value in kept.items()}
    learner = learner._replace(control=control)
    if "best_loss" in kept:
        learner = learner._replace(best_params=run.best_params)

    if not (
        "position" in cursor and same("batching") and all(_MEAN + name in cursor for name in fresh.means)
    ):
        return learner, 0
    means = {name: cursor[_MEAN + name] for name in fresh.means}
    return learner._replace(means=means, weight=cursor["weight"]), int(cursor["position"])


def _carry_over(old: Tree, fresh: Tree) -> Tree:
    """Keeps each part of an optimiser's state that the new optimiser has too, such as Adam's moments."""
    # `optax.inject_hyperparams` keeps the rate in its state, and the new optimiser's is the one wanted.
    if same_structure(old, fresh) and not any(
        hasattr(state, "hyperparams") for state in _named_states(fresh)
    ):
        return jax.tree.map(_if_alike, old, fresh)
    unused = list(_named_states(old))

    def take(state: Any) -> Any:
        for number, candidate in enumerate(unused):
            if type(candidate).__name__ == type(state).__name__ and _shapes(candidate) == _shapes(state):
                leaves = map(_if_alike, jax.tree.leaves(unused.pop(number)), jax.tree.leaves(state))
                kept = jax.tree.unflatten(jax.tree.structure(state), list(leaves))
                return kept._replace(hyperparams=state.hyperparams) if hasattr(state, "hyperparams") else kept
        if not _is_named(state):
            return state
        return type(state)(*jax.tree.map(take, tuple(state), is_leaf=_is_named))

    return jax.tree.map(take, fresh, is_leaf=_is_named)


def _if_alike(old: Any, fresh: Any) -> Any:
    if np.shape(old) != fresh.shape:
        return fresh
    return old if getattr(old, "dtype", None) == fresh.dtype else np.asarray(old, fresh.dtype)


def _is_named(node: Any) -> bool:
    return isinstance(node, tuple) and hasattr(node, "_fields")


def _shapes(tree: Tree) -> list[tuple[int, ...]]:
    return [np.shape(leaf) for leaf in jax.tree.leaves(tree)]


def _named_states(tree: Tree) -> Iterator[Any]:
    for node in filter(_is_named, jax.tree.leaves(tree, is_leaf=_is_named)):
        yield node
        yield from _named_states(tuple(node))
