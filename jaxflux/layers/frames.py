"""The data frames among a model's inputs, and the columns that a fitted layer or a run knows for each."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ..arrays import Tree
from ..columns.matching import by_name, is_frame
from ..columns.records import Names
from ..results import Run
from .padded import Padded

# The way to an entry of nested tuples and dicts, as JAX spells it.
Route = tuple[Any, ...]


def _is_entry(node: Any) -> bool:
    return isinstance(node, Padded) or not isinstance(node, tuple | dict)


def entries_of(x: Any) -> dict[Route, Any]:
    return dict(jax.tree.leaves_with_path(x, _is_entry))


def map_entries(function: Callable[[Route, Any], Any], x: Any) -> Tree:
    return jax.tree.map_with_path(function, x, is_leaf=_is_entry)


def holds_fitted(layer: Any) -> bool:
    return (
        any(map(holds_fitted, children.values())) if (children := layer.children()) else bool(layer._columns)
    )


def readers_of(model: Any, x: Any) -> dict[Route, Any]:
    """The fitted layer that gets each entry of `x` unchanged, where there is one."""
    found = {(): model} if model._columns else {}
    meaning = lambda layer: [(column.name, column.categories, column.time) for column in layer._columns]

    def stand_in(route: Route, entry: Any) -> Any:
        if route in found:
            return jax.ShapeDtypeStruct((*np.shape(entry)[:-1], len(found[route]._columns)), np.float32)
        if not hasattr(entry, "shape"):
            return entry
        dtype = getattr(entry, "dtype", None)
        is_numeric = isinstance(dtype, np.dtype) and dtype.kind in "biuf"
        return jax.ShapeDtypeStruct(tuple(entry.shape), dtype if is_numeric else np.float32)

    # The trace of a Composite stops at a frame with spare columns, so each round may find one more.
    for _ in entries_of(x) if holds_fitted(model) else ():
        shapes = map_entries(stand_in, x)
        routes = {id(entry): route for route, entry in entries_of(shapes).items()}
        for part, layer in model._fitted_layers(shapes):
            if (route := routes.get(id(part))) is None:
                continue
            if meaning(first := found.setdefault(route, layer)) == meaning(layer):
                continue
            if is_frame(entries_of(x)[route]):
                raise ValueError(
                    "one data frame goes to layers that were fitted to different columns, "
                    f"{[c.name for c in first._columns]} and {[c.name for c in layer._columns]}. Fit both to "
                    "the same frame, or pass it once for each of them, in a tuple or a dict"
                )
    return found


def in_known_order(model: Any, x: Any, names: Names | None) -> Any:
    """`x` with each table as the numbers of the columns that are known. Other input is left alone."""
    known = names.by_entry if names else {}
    if not is_frame(x) and _is_entry(x):
        return by_name(x, model._columns or known.get((), ()), model._unseen)
    readers = readers_of(model, x) if any(map(is_frame, entries_of(x).values())) else {}

    def ordered(route: Route, entry: Any) -> Any:
        if route in readers:
            return by_name(entry, readers[route]._columns, readers[route]._unseen)
        if known and route not in known and is_frame(entry) and hasattr(entry, "columns"):
            places = ", ".join(f"x{jax.tree_util.keystr(one)}" for one in known)
            raise ValueError(
                f"the run can't match the columns of the frame x{jax.tree_util.keystr(route)}, as it was "
                f"trained on {places}. Arrange the inputs as in training, or pass arrays to go by position"
            )
        return by_name(entry, known.get(route, ()))

    return map_entries(ordered, x) if readers or known else x


def carried_over(old: Tree, params: Tree, *, inputs: bool = True, outputs: bool = True) -> Tree:
    """`params`, or if `old` is a `Run`, a new one that holds them and the names of these ends."""
    if not isinstance(old, Run):
        return params
    return Run(params, None, names=old.names and old.names.keeping(inputs=inputs, outputs=outputs))
