"""From a table to the numbers of columns that are known."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from .records import Column, title
from .text import DATE, TRUTH, composed, is_unit, key, without_unit


def is_frame(x: Any) -> bool:
    """Whether `x` is a frame or a series of pandas or Polars."""
    return hasattr(x, "to_numpy") and (hasattr(x, "to_frame") or hasattr(x, "dtypes"))


def as_frame(x: Any) -> Any:
    """A pandas frame. Where the data has no names, its columns are numbered."""
    import pandas as pd

    if not is_frame(x):
        array = np.asarray(x, object if isinstance(x, list) else None)
        return pd.DataFrame(array.reshape(-1, array.shape[-1] if array.ndim > 1 else 1)).infer_objects()
    frame = x.to_frame() if hasattr(x, "to_frame") else x
    return frame if hasattr(frame, "iloc") else pd.DataFrame({n: frame[n].to_numpy() for n in frame.columns})


def as_categories(series: Any) -> Any:
    """Values that a file can hold: numbers, or text with its accents stored in one way."""
    plain = lambda one: one if isinstance(one, int | float) else composed(one).strip()
    series = series.astype(object)
    return series.map({one: plain(one) for one in series.dropna().unique()})


def _all_text(series: Any, pattern: str) -> bool:
    cells = series.dropna()
    looks = lambda some: len(some) and some.astype(str).str.match(pattern).all()
    return bool(series.dtype.kind == "O" and looks(cells[:1]) and looks(cells))


def is_truths(series: Any) -> bool:
    return _all_text(series, "(?i)(true|false)$")


def kind_of_time(series: Any) -> str | None:
    """Text counts only in the form of ISO 8601, which alone can't be misread."""
    if series.dtype.kind == "m":
        return "duration"
    if series.dtype.kind != "M" and not _all_text(series, DATE):
        return None
    is_zoned = getattr(series.dtype, "tz", None) or _all_text(
        series, r".*:\d\d(\.\d+)? ?(Z|[-+]\d\d(:?\d\d)?)$"
    )
    return "zoned" if is_zoned else "local"


def by_name(x: Any, columns: Sequence[Column], unseen: str = "error") -> Any:
    """`as_numbers` of a frame, or of rows that may hold text. Other input stays as it is."""
    if not columns or (hasattr(x, "dtype") and not is_frame(x) and x.dtype.kind not in "OU"):
        return x
    if hasattr(x, "to_frame"):
        # A series is one row if it is labelled by the columns' names.
        is_row = hasattr(x, "index") and {column.name for column in columns} <= set(map(str, x.index))
        return as_numbers(x.to_frame().T.infer_objects(), columns, unseen)[0] if is_row else x
    if is_frame(x):
        return as_numbers(x, columns, unseen)
    if not isinstance(x, list | np.ndarray) or all(c.categories is None and not c.time for c in columns):
        return x
    rows = np.asarray(x, object)
    return as_numbers(np.atleast_2d(rows), columns, unseen).reshape(rows.shape) if rows.ndim else x


def as_numbers(table: Any, columns: Sequence[Column], unseen: str = "error") -> np.ndarray:
    """The table as an array of these columns, which are found by name where both have names."""
    frame = as_frame(table)
    frame = frame.iloc[:, places_of(columns, list(frame.columns))]
    _check_units(frame, columns)
    is_plain = all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in frame.dtypes)
    if is_plain and all(column.categories is None for column in columns):
        return values if (values := frame.to_numpy()).dtype != object else values.astype(float)

    def converted(place: int, column: Column) -> np.ndarray:
        series, where = frame.iloc[:, place], title(columns, place)
        # Numbers in an array are codes already.
        if column.categories is None or (series.dtype.kind in "iuf" and not is_frame(table)):
            return _numbers(series, column, where)
        return _codes(series, column, where, unseen)

    return np.stack([converted(*pair) for pair in enumerate(columns)], 1)


def _check_units(frame: Any, columns: Sequence[Column]) -> None:
    units = frame.attrs.get("units", {})
    for place, (column, name) in enumerate(zip(columns, frame.columns)):
        if not column.unit or column.time:
            continue
        unit = units.get(name, without_unit(str(name))[1])
        if not unit or unit == column.unit:
            continue
        # "M3/H" is only another spelling of "m3/h", but "MW" is a unit of its own beside "mW".
        if key(unit) != key(column.unit) or is_unit(unit):
            raise ValueError(
                f"{title(columns, place)} was in {column.unit} in training, but is now in {unit}"
            )


def as_targets(y: Any, columns: Sequence[Column]) -> Any:
    """`as_numbers` of a frame. One column can't be out of order, whatever its name, and stays as it is."""
    if is_frame(y) and len(columns) == 1:
        _check_units(as_frame(y), columns)
    return as_numbers(y, columns) if is_frame(y) and len(columns) > 1 and hasattr(y, "columns") else y


def places_of(columns: Sequence[Column], labels: Sequence[Any]) -> list[int]:
    """Where each column is among the labels. Letter case counts only where names differ in nothing else."""
    if not all(column.name for column in columns) or list(labels) == list(range(len(labels))):
        if len(labels) != len(columns):
            raise ValueError(f"the model takes {len(columns)} columns, but the data has {len(labels)}")
        if list(labels) != list(range(len(labels))) and set(labels) == set(range(len(labels))):
            raise ValueError(
                f"the columns are numbered {list(labels)[:50]}, but the model's go by position. Sort them "
                "with .sort_index(axis=1), or pass an array if this order is meant"
            )
        if not all(
            column.name and column.name.isdecimal() and int(column.name) < len(labels) for column in columns
        ):
            return list(range(len(columns)))
    exact: dict[str, list[int]] = {}
    alike: dict[str, list[int]] = {}
    for place, name in enumerate(map(str, labels)):
        exact.setdefault(name, []).append(place)
        alike.setdefault(key(name), []).append(place)
    taken = {column.name for column in columns}
    places = []
    for name in (column.name or "" for column in columns):
        found = exact.get(name) or [i for i in alike.get(key(name), ()) if str(labels[i]) not in taken]
        if len(found) != 1:
            raise ValueError(
                f"the model takes a column {name!r}, but the data has {len(found) or 'none'} of that name "
                f"among {list(labels)[:50]}. To go by position, pass an array"
            )
        places += found
    return places


def _codes(series: Any, column: Column, where: str, unseen: str) -> np.ndarray:
    # One file's 20 is another's "20".
    spelt = lambda one: str(int(one) if isinstance(one, float) and one.is_integer() else one)
    known, series = dict(zip(map(spelt, column.categories or ()), column.codes)), as_categories(series)
    found = {one: known.get(spelt(one), np.nan) for one in series.dropna().unique().tolist()}
    codes = series.map(found).to_numpy(float, na_value=np.nan)
    is_new = np.isnan(codes) & series.notna().to_numpy()
    if is_new.any() and not column.has_others:
        refuse_unseen(where, series[is_new].tolist()[0], column, unseen)
    return np.where(is_new & column.has_others, column.other_code, codes)


def _numbers(series: Any, column: Column, where: str) -> np.ndarray:
    import pandas as pd

    if (time := kind_of_time(series)) and column.time:
        if time != column.time:
            raise ValueError(f"{where} held {column.time} times in training, but now holds {time} ones")
        if time != "duration":
            series = series.astype(str) if isinstance(series.dtype, pd.PeriodDtype) else series
            series = pd.to_datetime(series, format="ISO8601", utc=True) - pd.Timestamp(0, tz="UTC")
        return series.dt.total_seconds().to_numpy(float, na_value=np.nan)
    try:
        if time and series.notna().any():
            raise ValueError("it holds times")
        series = series.astype(str).str.lower().map(TRUTH) if is_truths(series) else series
        series = series.astype(object) if series.dtype == "category" else series
        return series.to_numpy(float, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"expected numbers in {where}, but {error}. Text and times need a model that was fitted to "
            "them, with jf.preprocessing"
        ) from None


def refuse_unseen(where: str, value: Any, column: Column, unseen: str) -> None:
    problem = f"{where} holds {value!r}, which is none of its categories {list(column.categories or ())[:20]}"
    if unseen == "error":
        raise ValueError(f'{problem}. With unseen="gap", such a value counts as missing')
    warnings.warn(f"{problem}, and counts as missing", stacklevel=2)


def in_order_of(frame: Any, other: Any) -> Any:
    """A frame with the same names as the other, in that one's order. Anything else stays as it is."""
    if not (hasattr(frame, "columns") and hasattr(other, "columns")):
        return frame
    names, wanted = list(frame.columns), list(other.columns)
    return (
        frame[wanted]
        if names != wanted and sorted(map(str, names)) == sorted(set(map(str, wanted)))
        else frame
    )
