"""What is known of a table's columns: names, units, ranges and categories. pandas loads only for a table."""

import re
import unicodedata
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from .descriptions import Description

_UNIT = re.compile(r"(.*\S)\s*(?:\[([^\[\]]+)\]|\(([^\s()]{1,12})\))")
_DATE = r"\d{4}-\d\d-\d\d"
# A column of text gets an output for so many categories at most. With more, each must have so many rows.
_MOST_CATEGORIES, _FEW_CATEGORIES, _FEWEST_ROWS = 100, 12, 5


class Column(Description):
    """A column's name and unit, its range in the training data, and a typical value to `start` from.

    A column of text has `categories`, and with `has_others` all other values count as one more. In an array,
    a category is its position in that list, unless the categories are numbers. A time is seconds since 1970.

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

    @property
    def label(self) -> str:
        """The name without its unit."""
        return without_unit(self.name or "")[0]

    @property
    def codes(self) -> tuple[float, ...]:
        """The number that stands for each category."""
        categories = self.categories or ()
        are_numbers = all(
            isinstance(one, int | float) and abs(one) < 2**24 and one % 1 == 0 for one in categories
        )
        return tuple(map(float, categories if are_numbers else range(len(categories))))

    @property
    def other_code(self) -> float:
        return min((0.0, *self.codes)) - 1


class Names(Description, builtin=True):
    """What a `Run` knows of its data. Of an input that is a tuple, `parts` counts each entry's columns.

    `is_flat` says that an estimator's single target came as a vector, and not as a column.
    """

    inputs: tuple[Column, ...] = ()
    outputs: tuple[Column, ...] = ()
    classes: tuple[Any, ...] = ()
    parts: tuple[int, ...] = ()
    is_flat: bool = False


def key(name: str) -> str:
    """What is left of a name without its letter case, spacing and final full stop."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).removesuffix(".")


def without_unit(name: str) -> tuple[str, str | None]:
    """`flow (m3/h)` and `flow [m3/h]` give `flow` and `m3/h`."""
    match = _UNIT.fullmatch(name := " ".join(name.split()))
    return (match[1], (match[2] or match[3]).strip() or None) if match else (name, None)


def title(columns: Sequence[Column], place: Any) -> str:
    return f"column {columns[place].name!r}" if columns and columns[place].name else f"column {place}"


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

    from .data.cells import is_mostly_numbers

    if series.dtype != "category":
        if _is_time(series):
            return column._with_fields(unit="s")
        kind = pd.api.types.infer_dtype(series)
        if kind in ("floating", "integer", "mixed-integer-float", "decimal", "boolean", "empty"):
            return column
        distinct = list(map(str, series.dropna().unique()))
        if len(distinct) > _FEW_CATEGORIES and is_mostly_numbers(distinct):
            stray = [cell for cell in distinct if not is_mostly_numbers([cell])][:1]
            raise ValueError(
                f"{where} holds numbers as text{f', beside {stray[0]!r}' if stray else ''}. Convert it with "
                'pandas.to_numeric, or with .astype("category") if these are names'
            )
    counts = _as_categories(series).value_counts()
    counts = (
        counts[counts > 0]
        .sort_index(key=lambda names: names.astype(str))
        .sort_values(ascending=False, kind="stable")
    )
    kept = counts if len(counts) <= _FEW_CATEGORIES else counts[counts >= _FEWEST_ROWS][:_MOST_CATEGORIES]
    if len(counts) and not len(kept):
        warnings.warn(f"{where} is left out, as none of its values fills {_FEWEST_ROWS} rows", stacklevel=2)
    categories = tuple(sorted(kept.index.tolist(), key=lambda one: (isinstance(one, str), one)))
    column = column._with_fields(categories=categories, has_others=len(kept) < len(counts) or not len(kept))
    return column._with_fields(
        start=column.codes[categories.index(kept.index[0])] if categories else column.other_code
    )


def _as_categories(series: Any) -> Any:
    """Values that a file can hold: numbers, or text with its accents stored in one way."""
    plain = lambda one: (
        one if isinstance(one, int | float) else unicodedata.normalize("NFC", str(one)).strip()
    )
    series = series.astype(object)
    return series.map({one: plain(one) for one in series.dropna().unique()})


def _is_time(series: Any) -> bool:
    """Whether it holds times, or text in the form of ISO 8601, which alone can't be misread."""
    cells = series.dropna()
    looks = lambda some: len(some) and some.astype(str).str.match(_DATE).all()
    return series.dtype.kind in "Mm" or bool(series.dtype.kind == "O" and looks(cells[:1]) and looks(cells))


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
    if not isinstance(x, list | np.ndarray) or all(c.categories is None and c.unit != "s" for c in columns):
        return x
    rows = np.asarray(x, object)
    return as_numbers(np.atleast_2d(rows), columns, unseen).reshape(rows.shape) if rows.ndim else x


def as_numbers(table: Any, columns: Sequence[Column], unseen: str = "error") -> np.ndarray:
    """The table as an array of these columns, which are found by name where both have names."""
    frame = as_frame(table)
    frame = frame.iloc[:, places_of(columns, list(frame.columns))]
    is_plain = all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in frame.dtypes)
    if is_plain and all(column.categories is None for column in columns):
        return values if (values := frame.to_numpy()).dtype != object else values.astype(float)
    is_named = is_frame(table)
    converted = [
        _numbers(series, column, title(columns, place), unseen, is_named)
        for place, (column, (_, series)) in enumerate(zip(columns, frame.items()))
    ]
    return np.stack(converted, 1)


def places_of(columns: Sequence[Column], labels: Sequence[Any]) -> list[int]:
    """Where each column is among the labels. Letter case counts only where names differ in nothing else."""
    if not all(column.name for column in columns) or list(labels) == list(range(len(labels))):
        if len(labels) != len(columns):
            raise ValueError(f"the model takes {len(columns)} columns, but the data has {len(labels)}")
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


def _numbers(series: Any, column: Column, where: str, unseen: str, is_raw: bool) -> np.ndarray:
    import pandas as pd

    if column.categories is not None:
        if series.dtype.kind in "iuf" and not is_raw:
            return series.to_numpy(float, na_value=np.nan)
        series = _as_categories(series)
        codes = series.map(dict(zip(column.categories, column.codes))).to_numpy(float, na_value=np.nan)
        is_new = np.isnan(codes) & series.notna().to_numpy()
        if is_new.any() and not column.has_others:
            refuse_unseen(where, series[is_new].iloc[0], column, unseen)
        return np.where(is_new & column.has_others, column.other_code, codes)
    try:
        if _is_time(series):
            since = (
                series
                if series.dtype.kind == "m"
                else pd.to_datetime(series, format="ISO8601", utc=True) - pd.Timestamp(0, tz="UTC")
            )
            if column.unit != "s":
                raise ValueError("it holds times")
            return since.dt.total_seconds().to_numpy(float, na_value=np.nan)
        return (series.astype(object) if series.dtype == "category" else series).to_numpy(
            float, na_value=np.nan
        )
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"expected numbers in {where}, but {error}. For text and times, start the model with "
            "jf.preprocessing(x)"
        ) from None


def refuse_unseen(where: str, value: Any, column: Column, unseen: str) -> None:
    problem = f"{where} holds {value!r}, which is none of its categories {list(column.categories or ())[:20]}"
    if unseen == "error":
        raise ValueError(f'{problem}. With unseen="gap", such a value counts as missing')
    warnings.warn(f"{problem}, and counts as missing", stacklevel=2)
