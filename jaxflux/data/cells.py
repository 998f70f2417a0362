"""What a column of CSV cells means: numbers, or the names of classes.

A column is a pandas Series under its name, indexed by line number, so that a fault can say where it is.
"""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..columns import key, without_unit
from .dataset import natural_order


def _number_pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{thousands} \u00a0\u202f'’]\d{{3}})+"
    return re.compile(rf"[-+−]?(?:(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?")


_NUMBER = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
_WITHOUT_THOUSANDS = {
    ".": str.maketrans("−", "-", ", \u00a0\u202f'’"),
    ",": str.maketrans("−,", "-.", ". \u00a0\u202f'’"),
}
_QUANTITY = re.compile(r"\W{0,3}(\d(?:[\d., ]*\d)?)[^\d.]{0,8}")  # Such as "12 kg", "$1,200" or "5%".
_MISSING = re.compile(r"na|#?n/a|nan|null|\?|#[a-z/0]+[!?]", re.IGNORECASE)
# What R, NumPy, MATLAB, spreadsheets and databases write for a number that is missing.
_NOT_AVAILABLE = "na", "n/a", "#n/a", "nan", "null"
_TRUTH = {"false": 0.0, "true": 1.0}


class TableError(ValueError):
    """A fault in a table; `table` adds the file's name."""


def fault(column: pd.Series, row: Any, problem: str) -> TableError:
    return TableError(f"line {column.index[row]}, column {column.name!r}: {problem}")


def loose_key(name: str) -> str:
    """`key`, and without a comment mark before the name or a unit after it."""
    return key(without_unit(name.lstrip("#% ") or name)[0])


def decimal_marks(cell: str) -> str:
    """The decimal marks under which `cell` is a number: "1.5" gives ".", "1.234" ".," and "abc" ""."""
    return "".join(mark for mark, pattern in _NUMBER.items() if pattern.fullmatch(cell.strip()))


def proven_decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark of the first cell that is a number under one mark only."""
    return next((marks for marks in map(decimal_marks, cells) if len(marks) == 1), None)


def is_numeric(column: pd.Series) -> bool:
    return column.dtype.kind in "iuf" or all(decimal_marks(str(cell)) for cell in column.dropna().unique())


def _is_quantity(cell: str) -> bool:
    return bool((match := _QUANTITY.fullmatch(cell)) and decimal_marks(match[1]))


def is_unit(cell: str) -> bool:
    is_value = decimal_marks(cell) or _MISSING.fullmatch(cell) or cell.lower() in _TRUTH or _is_quantity(cell)
    return len(cell) <= 20 and (cell.strip("[(").startswith("1/") or not is_value)


def is_mostly_numbers(distinct: Sequence[str], may_mix: bool = True) -> bool:
    """Whether these are numbers, of which some may be mistyped, missing or carry a unit, and not names.

    If they `may_mix`, as the numbers of tickets do, then a few names among numbers aren't mistakes.
    """
    sampled = distinct[:: 1 + len(distinct) // 10_000]
    names = [cell for cell in sampled if not (decimal_marks(cell) or _is_quantity(cell))]
    if not any(map(decimal_marks, sampled)):
        return not names
    return not may_mix or sum(not _MISSING.fullmatch(cell) for cell in names) < max(3, len(sampled) / 10)


def is_text(column: pd.Series, may_mix: bool) -> bool:
    distinct = [] if column.dtype.kind in "iuf" else [str(cell) for cell in column.dropna().unique()]
    return not is_mostly_numbers(distinct, may_mix)


def without_markers(column: pd.Series, markers: Sequence[Any], decimal: str) -> pd.Series:
    """The column with a gap wherever it holds one of the markers, as text or as the same number."""
    texts = {str(marker).strip() for marker in markers}
    values = {_number(text, mark) for text in texts for mark in {".", decimal} if decimal_marks(text)}
    if column.dtype.kind in "iuf":
        return column.mask(column.isin(values - {math.nan})) if values else column
    is_marker = lambda cell: (
        cell in texts or (values and decimal_marks(cell) and _number(cell, decimal) in values)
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
        column = column.mask(column.str.lower().isin(_NOT_AVAILABLE))
    if column.dtype.kind in "iufb":
        values = column.to_numpy(np.float64)
    else:
        codes, distinct = pd.factorize(column)
        values = np.array([*(_number(str(cell), decimal) for cell in distinct.tolist()), np.nan])[codes]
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
        raise fault(
            column,
            row,
            f"{cell[:40]!r} is not a number; mend it, name it in missing=, leave the line out with skip= or "
            f"header=, {remedy}",
        )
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
            if _MISSING.fullmatch(name):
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
    loose = {_tidy(_number(name, ".")): place for name, place in exact.items() if "." in decimal_marks(name)}
    loose |= {key(name): place for name, place in exact.items()}
    places = [exact.get(name, loose.get(key(name), -1)) for name in found]
    if -1 in places:
        raise at(places.index(-1), f"is not among the classes {names}")
    return np.array(places, np.int32)[codes], names


def _number(cell: str, decimal: str) -> float:
    if _NUMBER[decimal].fullmatch(cell):
        return float(cell.translate(_WITHOUT_THOUSANDS[decimal]))
    return _TRUTH.get(cell.lower(), math.nan)


def _tidy(cell: Any) -> str:
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell)
    return " ".join(unicodedata.normalize("NFC", str(cell)).split())
