"""What a table tells of its columns."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from .matching import as_categories, as_frame, as_numbers, is_truths, kind_of_time
from .records import Column, title
from .text import is_mostly_numbers, key, without_unit

# A column of text gets an output for so many categories at most. With more, each must have so many rows.
_MOST_CATEGORIES, _FEW_CATEGORIES, _FEWEST_ROWS = 100, 12, 5


def describe(table: Any, *, with_text: bool = False) -> tuple[Column, ...]:
    """The columns of a frame or an array. Text is refused unless it is asked for."""
    frame = as_frame(table)
    names, units = list(map(str, frame.columns)), frame.attrs.get("units", {})
    is_named = len(set(names)) == len(names) and list(frame.columns) != list(range(len(names)))
    columns = [Column(n, units.get(n, without_unit(n)[1])) if is_named else Column() for n in names]
    for place in np.flatnonzero([dtype.kind not in "biuf" for dtype in frame.dtypes]) if with_text else ():
        columns[place] = _of_text(frame.iloc[:, place], columns[place], title(columns, place))
    return with_ranges(columns, as_numbers(frame, columns))


def with_ranges(columns: Sequence[Column], values: np.ndarray) -> tuple[Column, ...]:
    """The columns, with ranges that take these values in too."""
    values = values.reshape(-1, len(columns))
    known = np.isfinite(values)
    lows, highs = (
        f.reduce(values, 0, float, where=known, initial=i)
        for f, i in ((np.minimum, np.inf), (np.maximum, -np.inf))
    )
    means = values.sum(0, float, where=known) / np.maximum(1, known.sum(0))

    def widened(column: Column, low: float, high: float, mean: float) -> Column:
        if low > high:
            return column
        if column.low is not None and column.high is not None:
            low, high = min(low, column.low), max(high, column.high)
        start = min(max(mean, low), high) if column.start is None else column.start
        return column._with_fields(low=low, high=high, start=start)

    return tuple(map(widened, columns, lows.tolist(), highs.tolist(), means.tolist()))


def _of_text(series: Any, column: Column, where: str) -> Column:
    import pandas as pd

    if series.dtype != "category":
        if time := kind_of_time(series):
            return column._with_fields(unit="s", time=time)
        kind = pd.api.types.infer_dtype(series)
        if kind in ("floating", "integer", "mixed-integer-float", "decimal", "boolean", "empty") or is_truths(
            series
        ):
            return column
        distinct = list(map(str, series.dropna().unique()))
        if len(distinct) > _FEW_CATEGORIES and is_mostly_numbers(distinct):
            stray = [cell for cell in distinct if not is_mostly_numbers([cell])][:1]
            raise ValueError(
                f"{where} holds numbers as text{f', beside {stray[0]!r}' if stray else ''}. Convert it with "
                'pandas.to_numeric, or with .astype("category") if these are names'
            )
    counts = as_categories(series).value_counts()
    counts = (
        counts[counts > 0]
        .sort_index(key=lambda names: names.astype(str))
        .sort_values(ascending=False, kind="stable")
    )
    kept = counts if len(counts) <= _FEW_CATEGORIES else counts[counts >= _FEWEST_ROWS][:_MOST_CATEGORIES]
    if len(counts) and not len(kept):
        warnings.warn(
            f"{where} is left out, as none of its values fills {_FEWEST_ROWS} rows. If it holds times, "
            "convert it with pandas.to_datetime",
            stacklevel=2,
        )
    categories = tuple(
        sorted(
            kept.index.tolist(),
            key=lambda one: (isinstance(one, str), key(one) if isinstance(one, str) else 0, one),
        )
    )
    column = column._with_fields(categories=categories, has_others=len(kept) < len(counts) or not len(kept))
    return column._with_fields(
        start=column.codes[categories.index(kept.index[0])] if categories else column.other_code
    )
