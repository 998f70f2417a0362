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
_TRUTH = {"false": 0.0, "true": 1.0}


class TableError(ValueError):
    """A fault in a table; `table` adds the file's name."""


def fault(column: pd.Series, row: Any, problem: str) -> TableError:
    return TableError(f"line {column.index[row]}, column {column.name!r}: {problem}")


def key(name: str) -> str:
    """What is left of a name without its letter case, spacing and final full stop."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).removesuffix(".")


def decimal_marks(cell: str) -> str:
    """The decimal marks under which `cell` is a number: "1.5" gives ".", "1.234" ".," and "abc" ""."""
    return "".join(mark for mark, pattern in _NUMBER.items() if pattern.fullmatch(cell.strip()))


def proven_decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark of the first cell that is a number under one mark only."""
    return next((marks for marks in map(decimal_marks, cells) if len(marks) == 1), None)


def is_numeric(column: pd.Series) -> bool:
    return column.dtype.kind in "iuf" or all(decimal_marks(str(cell)) for cell in column.dropna().unique())


def is_text(column: pd.Series) -> bool:
    """Whether the column holds names, and not numbers of which some may be mistyped or carry a unit."""
    if column.dtype.kind in "iuf":
        return False
    names = [str(cell) for cell in column.dropna().unique()]
    are_quantities = all((match := _QUANTITY.fullmatch(name)) and decimal_marks(match[1]) for name in names)
    return not are_quantities and not any(map(decimal_marks, names))


def _check_filled(column: pd.Series) -> None:
    if column.hasnans:
        raise fault(
            column, column.isna().argmax(), "the cell is empty; fill it, or leave the line out with skip="
        )


def numbers(column: pd.Series, decimal: str, remedy: str) -> np.ndarray:
    """The column as float64. Every cell must hold a number that float32 can hold too."""
    _check_filled(column)
    if column.dtype.kind in "iufb":
        values = column.to_numpy(np.float64)
    else:
        codes, distinct = pd.factorize(column)
        values = np.array([_number(str(cell), decimal) for cell in distinct.tolist()])[codes]
    is_bad = ~(np.abs(values) <= np.finfo(np.float32).max)
    if is_bad.any():
        row = is_bad.argmax()
        cell = str(column.iloc[row])
        if not np.isnan(values[row]):
            raise fault(column, row, f"{cell!r} is too large for float32")
        if decimal_marks(cell):
            raise fault(
                column, row, f"{cell!r} is not a number where the decimal mark is {decimal!r} (decimal=)"
            )
        raise fault(
            column,
            row,
            f"{cell[:40]!r} is not a number; mend it, leave the line out with skip= or header=, {remedy}",
        )
    return values


def texts(column: pd.Series, one_spelling: bool) -> np.ndarray:
    """The column as strings. `one_spelling` refuses two that differ only as "Apple" and "apple" do."""
    _check_filled(column)
    codes, distinct = pd.factorize(column)
    names = [_tidy(cell) for cell in distinct.tolist()]
    spelling: dict[str, str] = {}
    for number, name in enumerate(names if one_spelling else []):
        if (other := spelling.setdefault(key(name), name)) != name:
            problem = f"{name!r} is spelt {other!r} above; mend one, or pass classes=True to keep them apart"
            raise fault(column, np.argmax(codes == number), problem)
    return np.array(names, object)[codes]


def class_numbers(column: pd.Series, classes: bool | Sequence[Any] | None) -> tuple[np.ndarray, list[str]]:
    """Each row's class as int32, and the classes' names: those given, or else those found, in order."""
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
