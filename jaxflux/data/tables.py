"""A table in a file, as arrays or as a frame."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..columns.text import decimal_marks, key, loose_key
from ..paths import PathLike, resolve
from . import cells, sheets
from .cells import TableError
from .dataset import Dataset
from .table_files import is_workbook, text_of

Columns = str | int | Iterable[str | int]
_SUMMARY = re.compile(r"\b(totals?|sum|summe|gesamt|mean|average|итого|всего|合计|合計)\b", re.IGNORECASE)


def table(
    path: PathLike,
    *,
    features: Columns | None = None,
    target: Columns | None = None,
    classes: bool | Sequence[Any] | None = None,
    missing: Any = None,
    dtype: Any = np.float32,
    sheet: str | int | None = None,
    header: bool | int | None = None,
    skip: Iterable[int] = (),
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
) -> Any:
    """A table as `(x, y)` or, without a `target`, as a pandas frame with any text and gaps.

    The file is text, perhaps compressed, or a workbook, of which `sheet` chooses a part.
    Columns are chosen by name, in any letter case, or by position from 0. `x` is `(N, features)` in `dtype`,
    by default from all the other columns. A text target gives int32 `(N,)`, with the names in `.classes`;
    numeric targets give `(N, targets)`. `classes=True` makes classes of numbers too, and a list of classes
    also fixes their order.

    The separator, the decimal mark, the encoding and the header's line are found unless given;
    `header=False` says that there is none. `skip` lists lines to leave out. Lines count from 1. `missing` is
    a marker of a gap, such as "?" or -200, or a list of them. `x` may have gaps, as NaN, only if it is given;
    `missing=""` allows empty cells. A cell that is no number raises a ValueError with its line and column.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "fruit.csv")
    ...     _ = path.write_text("Fruit;Red;Green\\nbanana;0,53;0,5\\napple;0,45;0,25\\n")
    ...     data = jf.datasets.table(path, features=["green"], target="fruit")
    >>> data
    (array([[0.5 ], [0.25]], dtype=float32), array([1, 0], dtype=int32))
    >>> data.classes
    ('apple', 'banana')
    """
    separator = sheets.SPACES if separator == r"\s+" else separator
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float32 or float64, not {np.dtype(dtype)}")
    if decimal not in (None, ".", ",") or (separator is not None and len(separator) != 1):
        raise ValueError(
            f"decimal must be '.' or ',' and separator one character, not {decimal!r} and {separator!r}"
        )
    if header is not None and header is not False and header < 1:
        raise ValueError(f"header is a line's number, counted from 1, or False for none, but is {header}")
    chosen, targets = _listed(features), _listed(target)
    if isinstance(classes, str) or (not isinstance(classes, bool | None) and len(targets) != 1):
        raise ValueError("classes must be True, or a list of the classes of one target column")
    if not isinstance(skip, Iterable):
        raise ValueError(f"skip is a list of line numbers, such as [2] or range(1, 4), but is {skip!r}")
    if isinstance(missing, Mapping):
        raise ValueError("missing is a marker or a list of them, for all columns; a dict isn't taken")
    try:
        text, decimal = text_of(resolve(path), encoding, sheet, set(skip), decimal)
        wanted = [name for name in chosen + targets if isinstance(name, str)]
        layout = sheets.read(text, "," if is_workbook(resolve(path)) else separator, header, wanted)
        markers = None if missing is None else _listed(missing)
        return _convert(
            layout, None if features is None else chosen, targets, classes, decimal, markers, dtype
        )
    except TableError as error:
        raise ValueError(f"{path}: {error}") from None


def _convert(
    sheet: sheets.Sheet,
    features: list[str | int] | None,
    targets: list[str | int],
    classes: bool | Sequence[Any] | None,
    decimal: str | None,
    markers: list[Any] | None,
    dtype: Any,
) -> Dataset | pd.DataFrame:
    # Positions count the header's cells.
    shifted = lambda columns: [c if isinstance(c, str) or c < 0 else c + sheet.unheaded for c in columns]
    y_places, x_places = (_places(sheet.names, shifted(columns)) for columns in (targets, features or []))
    if both := set(x_places) & set(y_places):
        raise TableError(f"column {sheet.names[both.pop()]!r} is both a feature and the target")
    if features is None:
        x_places = [place for place in range(len(sheet.names)) if place not in y_places]
    decimal = decimal or _decimal_mark(sheet, x_places + y_places)
    grid = sheet.grid(decimal)
    if features is None:
        x_places = [
            place
            for place in x_places
            if sheet.names[place]
            or not ((sheet.has_row_names and place == 0) or _is_filler(grid[place], place))
        ]
        _places(sheet.names, [sheet.names[place] for place in x_places])  # Refuses a name that is repeated.
    if not x_places:
        raise TableError(f"there is no column for the features; the columns are {sheet.names}")

    columns = {
        place: cells.without_markers(grid[place], markers or (), decimal).rename(sheet.names[place])
        for place in x_places + y_places
    }
    # Text is allowed in a single target, and anywhere in a frame of the whole table.
    may_be_text = y_places if len(targets) == 1 else x_places if not targets and features is None else []
    if classes is None:
        text_places = [place for place in may_be_text if cells.is_text(columns[place], may_mix=not targets)]
    elif classes is False:
        text_places = []
    else:
        text_places = [place for place in may_be_text if targets or not cells.is_numeric(columns[place])]
    numbers = {}
    for place, column in columns.items():
        if place not in text_places:
            remedy = (
                "or pass classes=True if it holds text"
                if place in may_be_text
                else "or choose features=, or leave out target= for a frame with text"
            )
            numbers[place] = cells.numbers(
                column,
                decimal,
                remedy,
                dtype if targets else float,
                gaps=not targets or (markers is not None and place in x_places),
            )
    _refuse_totals(grid, list(numbers.values()))

    if not targets:
        values = numbers | {
            place: cells.texts(cells.without_na(columns[place]), classes is None) for place in text_places
        }
        frame = pd.DataFrame({sheet.names[place]: values[place] for place in x_places})
        if units := {name: unit for name, unit in zip(sheet.names, sheet.units) if unit.strip("-")}:
            frame.attrs["units"] = units
        return frame
    x = np.stack([numbers[place] for place in x_places], axis=1, dtype=dtype)
    if text_places:
        y, names = cells.class_numbers(columns[y_places[0]], classes)
    else:
        y, names = np.stack([numbers[place] for place in y_places], axis=1, dtype=dtype), []
    of_x, of_y = ([sheet.names[place] for place in places] for places in (x_places, y_places))
    return Dataset((x, y), names, of_x, () if text_places else of_y)


def _listed(columns: Columns | None) -> list[str | int]:
    if columns is None:
        return []
    return [columns] if isinstance(columns, str) or not isinstance(columns, Iterable) else list(columns)


def _places(names: list[str], columns: Sequence[str | int]) -> list[int]:
    """Each column's position. Letter case counts only among names that differ in nothing else."""
    alike, loosely = defaultdict(list), defaultdict(list)
    for place, name in enumerate(names):
        alike[key(name)].append(place)
        loosely[loose_key(name)].append(place)
    places = []
    for column in columns:
        if isinstance(column, str):
            matches = alike[key(column)] or loosely[key(column)]
            matches = [place for place in matches if names[place] == column] or matches
        else:
            matches = [column % len(names)] if -len(names) <= column < len(names) else []
        if not matches:
            raise TableError(f"there is no column {column!r}; the columns are {names[:50]}")
        if len(matches) > 1:
            raise TableError(
                f"{len(matches)} columns are named {column!r}; choose one by position, from {matches}"
            )
        places += matches
    return places


def _decimal_mark(sheet: sheets.Sheet, places: list[int]) -> str:
    """The mark that a cell of these columns proves. "1,234" and "1.234" alone prove nothing."""
    sampled = (row.cells[place] for row in sheet.sample for place in places if place < len(row.cells))
    if mark := cells.proven_decimal_mark(sampled):
        return mark
    # Spreadsheets that group thousands with a point separate cells with a semicolon or a tab.
    doubtful = [",", "."] if sheet.separator in ";\t" else [","]
    body = "".join(sheet.lines)
    if not any(mark in body for mark in doubtful) or (sheet.separator == "," and '"' not in body):
        return "."
    grid = sheet.grid(None)
    marked = [grid[place][grid[place].str.contains("[.,]", na=False)] for place in places]
    if mark := cells.proven_decimal_mark(cell for column in marked for cell in column.unique()):
        return mark
    for place, column in zip(places, marked):
        for row, cell in enumerate(column.tolist()):
            if decimal_marks(cell) and any(mark in cell for mark in doubtful):
                problem = (
                    f"{cell!r} may have a decimal mark or a thousands mark; pass decimal='.' or decimal=','"
                )
                raise cells.fault(column.rename(sheet.names[place]), row, problem)
    return "."


def _is_filler(column: pd.Series, place: int) -> bool:
    """Whether a column without a name is empty, or counts the rows as pandas and R do. Others are refused."""
    is_count = column.dtype.kind in "if" and column.iloc[0] % 1 == 0 and (column.diff().iloc[1:] == 1).all()
    if is_count or column.isna().all():
        return True
    raise TableError(
        f"the column at position {place} has no name; name it, or choose the columns with features="
    )


def _refuse_totals(grid: pd.DataFrame, columns: list[np.ndarray]) -> None:
    """A spreadsheet's closing row of sums or means would be a sample far from all the others."""
    if len(grid) < 3 or not columns:
        return
    last = np.array([column[-1] for column in columns])
    sums = np.array([np.nansum(column[:-1]) for column in columns])
    is_sum = np.isclose(last, sums, rtol=1e-3, atol=0)
    if any(
        _SUMMARY.search(str(cell)) and (grid[place] == cell).sum() == 1
        for place, cell in grid.iloc[-1].items()
    ):
        is_summary = (is_sum | np.isclose(last, sums / (len(grid) - 1), rtol=1e-2)).any()
    else:
        # Without a label it takes more than a few small whole numbers that happen to add up.
        is_summary = is_sum.all() and sum(len(np.unique(column[:-1])) > 3 for column in columns) > 1
    if is_summary:
        line = grid.index[-1]
        raise TableError(f"line {line} holds totals of the rows above it; leave it out with skip=[{line}]")
