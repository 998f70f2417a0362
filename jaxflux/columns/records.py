"""The names, units, ranges and categories that travel with a model or a run."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax

from ..descriptions import Description
from .text import without_unit


def _slack(code: float) -> float:
    return abs(code) * 2**-22 if code % 1 else 0.0


class Column(Description):
    """A column's name and unit, its range in the training data, and a typical value to `start` from.

    A column of text has `categories`, and with `has_others` all other values count as one more. In an array,
    a category is its position in that list, unless all are numbers that float32 tells apart. A `time` is
    "zoned" or "local", and in an array is seconds since 1970; or it is a "duration".

    >>> jf.Column("flow (m3/h)", "m3/h").label
    'flow'
    """

    name: str | None = None
    unit: str | None = None
    low: float | None = None
    high: float | None = None
    start: float | None = None
    categories: tuple[Any, ...] | None = None
    has_others: bool = False
    time: str | None = None

    @property
    def label(self) -> str:
        """The name without its unit."""
        return without_unit(self.name or "")[0]

    @property
    def codes(self) -> tuple[float, ...]:
        """The number that stands for each category."""
        categories = self.categories or ()
        if all(isinstance(one, int | float) and abs(one) < 2**24 for one in categories):
            pairs = itertools.pairwise(sorted(categories))
            if all(b - a > 4 * max(_slack(a), _slack(b)) for a, b in pairs):
                return tuple(map(float, categories))
        return tuple(map(float, range(len(categories))))

    @property
    def slacks(self) -> tuple[float, ...]:
        """How far a value may be from each code, as 0.1 is another number in float32."""
        return tuple(map(_slack, self.codes))

    @property
    def other_code(self) -> float:
        return min((0.0, *self.codes)) - 1


class Names(Description, builtin=True):
    """What a `Run` knows of its data.

    For an input of tuples and dicts, `parts` has the same form, and counts each entry's columns.
    `is_flat` says that an estimator's single target came as a vector, and not as a column.
    """

    inputs: tuple[Column, ...] = ()
    outputs: tuple[Column, ...] = ()
    classes: tuple[Any, ...] = ()
    parts: Any = ()
    is_flat: bool = False

    @functools.cached_property
    def by_entry(self) -> dict[tuple[Any, ...], tuple[Column, ...]]:
        """The columns of each entry of the input, under its path. It is empty if none has names."""
        columns = iter(self.inputs)
        counts = jax.tree.leaves_with_path(self.parts or len(self.inputs)) if self.inputs else []
        return {path: tuple(itertools.islice(columns, count)) for path, count in counts}

    def keeping(self, *, inputs: bool = True, outputs: bool = True) -> Names | None:
        """Only the names of these ends of the model; None if that leaves none."""
        kept = self if inputs else self._with_fields(inputs=(), parts=())
        kept = kept if outputs else Names(kept.inputs, parts=kept.parts)
        return kept if kept.inputs or kept.outputs or kept.classes else None


def title(columns: Sequence[Column], place: Any) -> str:
    return f"column {columns[place].name!r}" if columns and columns[place].name else f"column {place}"
