"""The figures of each row: of each epoch, or of every so many steps."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...results import Run, row_steps

# The column of the steps at which rows end. It is always kept, and shown once a call has counted in steps.
_ENDS = None


class History:
    """Grows by doubling, so that showing it to a callback after each row copies nothing."""

    def __init__(self, no_losses: np.ndarray, earlier: Run | None, rows: int, shows_steps: bool) -> None:
        """It starts with so many `rows` of the earlier run."""
        columns: dict[Any, Any] = {"loss": no_losses, _ENDS: np.empty(0, np.int64)}
        if earlier is not None:
            columns |= earlier.history | {_ENDS: row_steps(earlier)}
            if "by_steps" in earlier.cursor:
                shows_steps = columns.pop("step", None) is not None or shows_steps
        self.shows_steps = shows_steps
        self._columns = {name: np.array(values[:rows]) for name, values in columns.items()}
        self._recorded = {"step"}

    def write(self, row: int, records: dict[str, np.ndarray], steps: np.ndarray) -> None:
        """Stores the records of the rows from `row` on, which end at these steps."""
        if self.shows_steps and "step" in records:
            raise ValueError('with steps= or every=, the history has a "step" of its own: rename that figure')
        self._recorded.update(records)
        self._store(row, {**records, _ENDS: steps})

    def add(self, row: int, figures: Mapping[str, Any]) -> None:
        """Stores what a callback has returned."""
        arrays = {name: np.asarray(value) for name, value in figures.items()}
        for name, array in arrays.items():
            if not isinstance(name, str) or array.dtype.kind not in "biuf" and array.dtype != "bfloat16":
                raise TypeError(
                    f"a dict that a callback returns joins the history, so it must hold numbers by name, but "
                    f"has {name!r}: {figures[name]!r}"
                )
            if name in self._recorded:
                raise ValueError(f"a callback returned {name!r}, which training records itself: rename it")
        self._store(row, {name: array.astype(float)[None] for name, array in arrays.items()})

    def until(self, rows: int) -> dict[str, np.ndarray]:
        """One value a row for each figure: NaN for rows that didn't record it."""
        names = sorted(
            self._columns.keys() - {_ENDS},
            key=lambda name: (name.startswith("val_"), not name.endswith("loss"), name),
        )
        steps = {"step": self.steps(rows)} if self.shows_steps else {}
        return {name: self._reserve(name, rows)[:rows] for name in names} | steps

    def steps(self, rows: int) -> np.ndarray:
        return self._reserve(_ENDS, rows)[:rows]

    def _store(self, row: int, records: dict[Any, np.ndarray]) -> None:
        for name, values in records.items():
            column = self._columns.get(name, values[:0])
            if len(column) and column.shape[1:] != values.shape[1:]:
                raise ValueError(
                    f"the history's {name!r} has the shape {column.shape[1:]} in earlier rows, but now "
                    f"{values.shape[1:]}: give the new figure another name"
                )
            # A run that goes on in float64 has figures to match.
            self._columns[name] = (
                column.astype(np.promote_types(column.dtype, values.dtype), copy=False)
                if len(column)
                else values[:0].copy()
            )
            self._reserve(name, row + len(values))[row : row + len(values)] = values

    def _reserve(self, name: Any, rows: int) -> np.ndarray:
        column = self._columns[name]
        if len(column) < rows:
            blank = 0 if name is _ENDS else np.nan
            grown = np.full((max(rows, 2 * len(column)), *column.shape[1:]), blank, column.dtype)
            grown[: len(column)] = column
            column = self._columns[name] = grown
        return column
