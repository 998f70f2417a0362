"""What a column of CSV cells means: numbers, or the names of classes.

A column is a pandas Series under its name, indexed by line number, so that a fault can say where it is.
"""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..columns.text import (
    DATE,
    MISSING,
    NOT_AVAILABLE,
    TRUTH,
    as_number,
    composed,
    decimal_marks,
    is_mostly_numbers,
    key,
)
from .dataset import natural_order


class TableError(ValueError):
    """A fault in a table; `table` adds the file's name."""


def fault(column: pd.Series, row: Any, problem: str) -> TableError:
    return TableError(f"line {column.index[row]}, column {column.name!r}: {problem}")


def proven_decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark of the first cell that is a number under one mark only."""
    return next((marks for marks in map(decimal_marks, cells) if len(marks) == 1), None)


def is_numeric(column: pd.Series) -> bool:
    return column.dtype.kind in "iuf" or all(decimal_marks(str(cell)) for cell in column.dropna().unique())


def is_text(column: pd.Series, may_mix: bool) -> bool:
    distinct = [] if column.dtype.kind in "iuf" else [str(cell) for cell in column.dropna().unique()]
    return not is_mostly_numbers(distinct, may_mix)


def without_na(column: pd.Series) -> pd.Series:
    """Among truths or dates, R's NA is a gap. Among other text it may be a name, as that of Namibia."""
    if column.dtype.kind != "O":
        return column
    known = column.mask(column.isin(["NA"]))
    is_plain = lambda cell: cell.lower() in TRUTH or re.match(DATE, cell)
    return known if known.notna().any() and all(map(is_plain, known.dropna().unique())) else column


def without_markers(column: pd.Series, markers: Sequence[Any], decimal: str) -> pd.Series:
    """The column with a gap wherever it holds one of the markers, as text or as the same number."""
    texts = {str(marker).strip() for marker in markers}
    values = {as_number(text, mark) for text in texts for mark in {".", decimal} if decimal_marks(text)}
    if column.dtype.kind in "iuf":
        return column.mask(column.isin(values - {math.nan})) if values else column
    is_marker = lambda cell: (
        cell in texts or (values and decimal_marks(cell) and as_number(cell, decimal) in values)
    )
    return (
        column.mask(column.isin([cell for cell in column.dropna().unique() if is_marker(str(cell))]))
        if texts
        else column
    )


def _check_filled(column: pd.Series) -> None:
    if column.hasnans:
        raise fault(
            column,
            column.isna().argmax(),
            "the cell is empty or marked as missing; fill it, leave the line out with skip=, or for a "
            'feature pass missing=""',
        )


def numbers(column: pd.Series, decimal: str, remedy: str, dtype: Any, gaps: bool) -> np.ndarray:
    """The column as float64, of numbers that `dtype` can hold too. If `gaps` are allowed, they are NaN."""
    if not gaps:
        _check_filled(column)
    elif column.dtype.kind == "O":
        column = column.mask(column.str.lower().isin(NOT_AVAILABLE))
    if column.dtype.kind in "iufb":
        values = column.to_numpy(np.float64)
    else:
        codes, distinct = pd.factorize(column)
        values = np.array([*(as_number(str(cell), decimal) for cell in distinct.tolist()), np.nan])[codes]
    is_bad = ~(np.abs(values) <= np.finfo(dtype).max) & column.notna().to_numpy()
    if is_bad.any():
        row = is_bad.argmax()
        cell = str(column.iloc[row])
        if not np.isnan(values[row]):
            raise fault(column, row, f"{cell!r} is too large for {np.dtype(dtype)}")
        if decimal_marks(cell):
            raise fault(
                column, row, f"{cell!r} is not a number where the decimal mark is {decimal!r} (decimal=)"
            )
        problem = (
            f"{cell[:40]!r} is not a number; mend it, name it in missing=, leave the line out with skip=, "
        )
        title = f". If this line holds the names, below a title, pass header={column.index[0]}"
        raise fault(column, row, problem + remedy + title * int(row == 0))
    return values


def texts(column: pd.Series, one_spelling: bool) -> np.ndarray:
    """The column as strings. `one_spelling` refuses two that differ only as "Apple" and "apple" do."""
    codes, distinct = pd.factorize(column)
    names = [_tidy(cell) for cell in distinct.tolist()]
    spelling: dict[str, str] = {}
    for number, name in enumerate(names if one_spelling else []):
        if (other := spelling.setdefault(key(name), name)) != name:
            problem = f"{name!r} is spelt {other!r} above; mend one, or pass classes=True to keep them apart"
            raise fault(column, np.argmax(codes == number), problem)
    return np.array([*names, None], object)[codes]


def class_numbers(column: pd.Series, classes: bool | Sequence[Any] | None) -> tuple[np.ndarray, list[str]]:
    """Each row's class as int32, and the classes' names: those given, or else those found, in order."""
    _check_filled(column)
    codes, found = pd.factorize(texts(column, one_spelling=classes is None))

    def at(number: int, problem: str) -> TableError:
        return fault(column, np.argmax(codes == number), f"{found[number][:40]!r} {problem}")

    if classes is None or isinstance(classes, bool):
        for number, name in enumerate(found):
            if MISSING.fullmatch(name):
                raise at(
                    number, "marks a missing value; if it is a class, list all the classes in classes=[...]"
                )
        are_numbers = column.dtype.kind in "iuf"
        names = sorted(set(found), key=float if are_numbers else natural_order)
    else:
        names = [_tidy(name) for name in classes]

    exact = {name: place for place, name in enumerate(names)}
    if len(exact) < len(names):
        raise TableError(f"classes names a class twice: {names}")
    # In a column of numbers, the cell "01" has arrived as 1.
    loose = {
        _tidy(as_number(name, ".")): place for name, place in exact.items() if "." in decimal_marks(name)
    }
    loose |= {key(name): place for name, place in exact.items()}
    places = [exact.get(name, loose.get(key(name), -1)) for name in found]
    if -1 in places:
        raise at(places.index(-1), f"is not among the classes {names}")
    return np.array(places, np.int32)[codes], names


def _tidy(cell: Any) -> str:
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell)
    return " ".join(composed(cell).split())
