"""The names that a batch brings, and a batch put in the order of names that are known."""

from typing import Any

import numpy as np

from ..columns.describing import describe, with_ranges
from ..columns.matching import as_targets, is_frame, places_of
from ..columns.records import Column, Names
from ..columns.text import composed, key, without_unit
from ..layers import Layer
from ..layers.frames import entries_of, map_entries, readers_of
from .dataset import Dataset


def names_of(model: Layer, batch: Any, known: Names | None = None) -> Names | None:
    """Those of a batch `(x, y)` or of the model's own layers, without ranges, at each end that has none."""
    (x, y), data = batch[:2], batch if isinstance(batch, Dataset) else Dataset(batch[:2])

    def columns(part: Any, names: tuple[str, ...] = ()) -> tuple[Column, ...]:
        found = describe(part[:0]) if is_frame(part) else tuple(Column(n, without_unit(n)[1]) for n in names)
        return found if all(column.name for column in found) else ()

    names = known or Names()
    if not names.inputs:
        readers = readers_of(model, x)
        found = {
            route: readers[route]._columns
            if route in readers
            else columns(part, () if route else data.features)
            for route, part in entries_of(x).items()
        }
        inputs = sum(found.values(), ())
        parts = map_entries(lambda route, _: len(found[route]), x) if inputs and () not in found else ()
        names = names._with_fields(inputs=inputs, parts=parts)
    if not (names.outputs or names.classes):
        names = names._with_fields(
            outputs=model._output_columns or columns(y, data.targets), classes=data.classes
        )
    return names.keeping()


def with_ranges_of(names: Names, batch: Any) -> Names:
    """The names, with ranges that take in the inputs of a batch that is `in_order`."""
    x = batch[0]
    if names.parts or not hasattr(x, "shape") or x.shape[1:][-1:] != (len(names.inputs),):
        return names
    return names._with_fields(inputs=with_ranges(names.inputs, np.asarray(x)))


def in_order(model: Layer, names: Names | None, batch: Any) -> tuple[Any, ...]:
    """The batch with its columns and classes in the order of the names, wherever it has names itself."""
    (x, y, *rest), known = batch, names or Names()
    if isinstance(batch, Dataset):
        reader = readers_of(model, x).get(())
        x, y = (
            _picked(x, batch.features, known.inputs if reader is None else reader._columns),
            _picked(y, batch.targets, known.outputs),
        )
        if batch.classes and known.classes and batch.classes != known.classes:
            y = _renumbered(np.asarray(y), batch.classes, known.classes)
    return model._by_name(x, names), as_targets(y, known.outputs), *rest


def _picked(array: Any, labels: tuple[str, ...], columns: tuple[Column, ...]) -> Any:
    if not labels or not columns or len(labels) == len(columns) == 1:
        return array
    places = places_of(columns, labels)
    return array if places == list(range(len(labels))) else array[..., places]


def _renumbered(y: np.ndarray, own: tuple[str, ...], known: tuple[Any, ...]) -> np.ndarray:
    places = {key(str(name)): place for place, name in enumerate(known)}
    places |= {composed(name): place for place, name in enumerate(known)}
    numbers = np.array([places.get(name, places.get(key(name), -1)) for name in own], np.int32)
    if y.dtype.kind not in "iu" or y.size != len(y):
        raise ValueError(
            f"the data's classes are {own}, but the run's are {known}: read it with classes={list(known)}"
        )
    for number in y[numbers[y] < 0][:1]:
        raise ValueError(
            f"the data has a class {own[number.item()]!r}, but the run knows only {list(known)}. To train "
            "on other classes, pass run.params in place of the run"
        )
    return numbers[y]
