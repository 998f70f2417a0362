"""Layers that are fitted to a table and never train. Their numbers are part of the model's description."""

from dataclasses import KW_ONLY
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from ..arrays import Tree, as_array, is_float, widened
from ..columns.describing import describe
from ..columns.matching import as_numbers, is_frame, refuse_unseen
from ..columns.records import Column, title
from .base import Layer
from .containers import Chain
from .fit import check_params
from .padded import aligned
from .sizes import check_input

__all__ = ["Column", "Encode", "Impute", "Standardise", "preprocessing"]

# Where the mean is so many times the spread, float32 rounds a value by a thousandth of the spread.
_TOO_FINE = 2**14


class _Fixed(Layer):
    """A subclass writes `_compute`, for NumPy and JAX alike."""

    _computes = False
    stepwise = True
    keeps_integers = False

    @property
    def _columns(self) -> tuple[Column, ...]:
        return vars(self)["columns"]

    @property
    def _width(self) -> int:
        raise NotImplementedError

    def _compute(self, xp: Any, x: Any) -> Any:
        raise NotImplementedError

    def forward(self, params: Tree, x: Any) -> jax.Array:
        check_params(self, params)
        check_input(self, x, self._width)
        y = self._compute(jnp, widened(x) if is_float(x) else x.astype(float))
        # Raw outputs, with their large means, need more digits than 16 bits have.
        return y if vars(self).get("inverted") or not is_float(x) else y.astype(x.dtype)

    def transform(self, x: Any) -> np.ndarray:
        """The layer's output as NumPy computes it, in float64, and with nothing to compile."""
        x = np.asarray(as_array(self._by_name(x)), float)
        check_input(self, x, self._width)
        self.check_values(x)
        return self._compute(np, x)


def _rows(x: Any, weights: Any) -> tuple[np.ndarray, np.ndarray, tuple[Column, ...]]:
    """The values with a column a feature, the weight of each, which is 0 for a gap, and any named columns."""
    columns = describe(x) if is_frame(x) else ()
    x = np.asarray(as_numbers(x, columns) if columns else as_array(x), float)
    x = x[:, None] if x.ndim == 1 else x
    weights = np.ones(len(x)) if weights is None else np.asarray(weights, float)
    if x.ndim < 2 or not len(x) or weights.shape != x.shape[: weights.ndim] or not (weights >= 0).all():
        raise ValueError(
            f"fit takes rows, and perhaps a weight of 0 or more for each, but got the shapes {x.shape} and "
            f"{weights.shape}"
        )
    weights = np.where(np.isnan(x), 0, aligned(weights, x))
    x, weights = (a.reshape(np.prod(x.shape[:-1]), -1) for a in (x, weights))
    if (is_infinite := (np.isinf(x) & (weights > 0)).any(0)).any():
        raise ValueError(f"{title(columns, int(is_infinite.argmax()))} holds an infinity")
    return x, weights, columns if all(column.name for column in columns) else ()


def _mean(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Measured from a value of the column, so that a constant one gives just that value."""
    first = np.nan_to_num(x[(weights > 0).argmax(0), range(x.shape[1])])
    total = weights.sum(0)
    return first + (np.where(weights > 0, x - first, 0) * weights).sum(0) / np.where(total > 0, total, 1)


def _numbers(layer: Any, *names: str) -> None:
    for name in names:
        values = np.atleast_1d(np.asarray(getattr(layer, name), float))
        if (
            values.shape != np.shape(np.atleast_1d(getattr(layer, names[0])))[:1]
            or not np.isfinite(values).all()
        ):
            raise ValueError(f"{type(layer).__name__}: {name} must be a finite number for each column")
        vars(layer)[name] = tuple(values.tolist())


def _along(xp: Any, values: Any, x: Any) -> Any:
    return xp.broadcast_to(np.asarray(values, x.dtype), x.shape)


def _is_each(xp: Any, value: Any, column: Column) -> Any:
    """For values on a last axis of length 1, whether they are each of the column's codes."""
    value = xp.broadcast_to(value, (*value.shape[:-1], len(column.codes)))
    codes, slacks = (_along(xp, numbers, value) for numbers in (column.codes, column.slacks))
    return abs(value - codes) <= slacks if any(column.slacks) else value == codes


def _rounding(x: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """How far a constant column may vary, as 0.1 + 0.2 does from 0.3, in the precision that it came in."""
    with np.errstate(over="ignore"):
        is_single = (np.isnan(x) | (x == x.astype(np.float32))).all(0) & (abs(mean) < 2**16)
    return 2 * abs(mean) * np.where(is_single, np.finfo(np.float32).eps, np.finfo(float).eps)


class Standardise(_Fixed):
    """`(x - mean) / scale` on the last axis, or if `inverted`, `x * scale + mean`. It has no parameters.

    A column of scale 0 was constant, and gives 0 whatever it holds. A column that float32 can't resolve, as
    it can't an hour's timestamps, is refused by name unless the model computes in float64.

    >>> scaler = jf.Standardise.fit([[1e5, 5.0], [3e5, 5.0]])
    >>> scaler({}, [[4e5, 7.0]]).round(3).tolist(), scaler.inverse().transform([[0, 0]]).tolist()
    ([[2.0, 0.0]], [[200000.0, 5.0]])
    """

    mean: Any
    scale: Any
    _: KW_ONLY
    inverted: bool = False
    columns: tuple[Column, ...] = ()

    def __post_init__(self) -> None:
        _numbers(self, "mean", "scale")

    @classmethod
    def fit(cls, x: Any, weights: Any = None) -> Self:
        """With each column's mean and standard deviation. Gaps don't count, and a frame gives its names."""
        x, weights, columns = _rows(x, weights)
        deviations = np.where(weights > 0, x - (mean := _mean(x, weights)), 0)
        # Squares of raw values could overflow or vanish.
        size = np.abs(deviations).max(0, initial=0)
        scale = size * np.sqrt(abs(_mean((deviations / np.where(size > 0, size, 1)) ** 2, weights)))
        return cls(mean, np.where(size > _rounding(x, mean), scale, 0), columns=columns)

    def inverse(self) -> Self:
        """The layer that undoes this one, as the end of a model whose targets were standardised."""
        return self._with_fields(inverted=not self.inverted)

    def lost_in_float32(self, ratio: float = _TOO_FINE) -> list[int]:
        """The columns whose mean is over `ratio` times their scale, or whose size float32 can't hold."""
        mean, scale = np.abs(self.mean), np.abs(self.scale)
        is_lost = (scale > 0) & ((mean > ratio * scale) | (scale < 1e-30)) | (mean + scale > 1e30)
        return np.flatnonzero(is_lost).tolist()

    @property
    def _width(self) -> int:
        return len(self.mean)

    @property
    def _columns(self) -> tuple[Column, ...]:
        return () if self.inverted else self.columns

    @property
    def _output_columns(self) -> tuple[Column, ...]:
        return self.columns if self.inverted else ()

    _fills_gaps = None

    def _compute(self, xp: Any, x: Any) -> Any:
        for place in self.lost_in_float32() if x.dtype == np.float32 else ():
            raise ValueError(
                f"{title(self.columns, place)} varies by {self.scale[place]:.3g} round "
                f"{self.mean[place]:.9g}, which float32 can't resolve. Subtract an offset from it, change "
                "its unit, or compute in float64"
            )
        if self.inverted:
            return x * _along(xp, self.scale, x) + _along(xp, self.mean, x)
        return (x - _along(xp, self.mean, x)) * _along(xp, [s and 1 / s for s in self.scale], x)


class Impute(_Fixed):
    """Puts `values` in place of the NaNs of each column, and adds for each column in `marked` one more, which
    is 1 where it had a gap. It has no parameters. Training takes gaps in the inputs of a model that starts
    so.

    >>> filler = jf.Impute.fit([[1, 10], [np.nan, 20], [3, 30]])
    >>> filler({}, [[np.nan, np.nan], [7, 8]]).tolist()
    [[2.0, 20.0, 1.0], [7.0, 8.0, 0.0]]
    """

    values: Any
    marked: tuple[int, ...] = ()
    _: KW_ONLY
    columns: tuple[Column, ...] = ()

    _fills_gaps = True

    def __post_init__(self) -> None:
        _numbers(self, "values")
        if not set(self.marked) <= set(range(self._width)):
            raise ValueError(
                f"Impute: marked must list columns from 0 to {self._width - 1}, but is {self.marked}"
            )
        self.marked = tuple(map(int, self.marked))

    @classmethod
    def fit(cls, x: Any, weights: Any = None, *, mark: bool = True) -> Self:
        """With each column's mean. Columns with gaps are marked, once for those that have the same gaps."""
        x, weights, columns = _rows(x, weights)
        gaps = np.isnan(x)
        patterns = {gaps[:, i].tobytes(): i for i in np.flatnonzero(gaps.any(0) & ~gaps.all(0) & mark)[::-1]}
        return cls(_mean(x, weights), tuple(sorted(map(int, patterns.values()))), columns=columns)

    @property
    def _width(self) -> int:
        return len(self.values)

    def _compute(self, xp: Any, x: Any) -> Any:
        marks = [xp.isnan(x[..., place : place + 1]).astype(x.dtype) for place in self.marked]
        return xp.concatenate([xp.where(xp.isnan(x), _along(xp, self.values, x), x), *marks], -1)


class Encode(_Fixed):
    """From a table to numbers: a column of text becomes one column of 0 and 1 for each of its categories.

    Numbers pass as they are, times become seconds since 1970, and a gap gives NaN, for `Impute` to fill. A
    category that `fit` never saw is refused by name or, with `unseen="gap"`, counts as a gap, with a warning.
    Compiled and exported code can't refuse it, and gives NaN. The layer has no parameters.

    >>> import pandas as pd
    >>> table = pd.DataFrame({"bore": [40, 50], "metal": ["steel", "brass"]})
    >>> jf.Encode.fit(table)({}, table[["metal", "bore"]]).tolist()
    [[40.0, 0.0, 1.0], [50.0, 1.0, 0.0]]
    """

    columns: tuple[Column, ...]
    _: KW_ONLY
    unseen: str = "error"

    # So that `check_values` sees every input.
    keeps_integers = True
    _fills_gaps = None

    def __post_init__(self) -> None:
        if not self.columns or not all(isinstance(column, Column) for column in self.columns):
            raise TypeError("Encode takes a jf.Column for each column: build it with jf.Encode.fit(table)")
        if self.unseen not in ("error", "gap"):
            raise ValueError(f'Encode: unseen must be "error" or "gap", but is {self.unseen!r}')

    @classmethod
    def fit(cls, x: Any, *, unseen: str = "error") -> Self:
        """Text and pandas' `category` have categories. Of more than 12, only those with 5 rows get a column,
        and at most 100. All other values of such a column, seen or not, give zeros."""
        return cls(describe(x, with_text=True), unseen=unseen)

    @property
    def encoded(self) -> tuple[Column, ...]:
        """The column that each output comes from."""
        return tuple(c for c in self.columns for _ in ([c] if c.categories is None else c.categories))

    @property
    def _width(self) -> int:
        return len(self.columns)

    @property
    def _unseen(self) -> str:  # type: ignore[override]
        return self.unseen

    def check_values(self, x: Any) -> None:
        if not hasattr(x, "strides") or x.shape[-1:] != (self._width,) or not any(x.strides):
            return  # Not values on the host, or only an example's shape.
        for place, column in enumerate(self.columns):
            if column.categories and not column.has_others:
                values = x[..., place].astype(float)
                is_known = _is_each(np, values[..., None], column).any(-1) | np.isnan(values)
                for value in values[~is_known][:1].tolist():
                    refuse_unseen(title(self.columns, place), value, column, self.unseen)

    def _compute(self, xp: Any, x: Any) -> Any:
        parts, first = [], 0
        for place, column in enumerate(self.columns):
            if column.categories is not None:
                is_one = _is_each(xp, value := x[..., place : place + 1], column)
                is_gap = xp.isnan(value) if column.has_others else ~is_one.any(-1, keepdims=True)
                parts += [x[..., first:place], xp.where(is_gap, np.nan, is_one.astype(x.dtype))]
                first = place + 1
        return xp.concatenate([*parts, x[..., first:]], -1)


def preprocessing(x: Any, weights: Any = None, *, unseen: str = "error") -> Chain:
    """`Chain(Encode, Impute, Standardise)`, fitted to the table `x`: the start of a model for raw values.

    Columns that stand for a category or a gap are centred but not scaled, so that a rare one isn't magnified.

    >>> import pandas as pd
    >>> table = pd.DataFrame({"pressure": [1e5, 3e5, None, 2e5], "metal": ["steel", "brass"] * 2})
    >>> model = jf.Chain(jf.preprocessing(table), jf.Dense(jf.auto, 1))
    >>> model(model.init(0, table), table).shape
    (4, 1)
    """
    encode = Encode.fit(x, unseen=unseen)
    if not encode.encoded:
        raise ValueError("no column holds numbers, or categories that repeat")
    values = encode.transform(x)
    for place in np.flatnonzero(np.isinf(values).reshape(-1, values.shape[-1]).any(0)):
        raise ValueError(f"{title(encode.encoded, place)} holds an infinity")
    impute = Impute.fit(values, weights)
    scaler = Standardise.fit(impute.transform(values), weights)
    sources = *encode.encoded, *(encode.encoded[place]._with_fields(categories=()) for place in impute.marked)
    scales = [s if c.categories is None else float(s > 0) for s, c in zip(scaler.scale, sources)]
    return Chain(
        encode, impute, Standardise(scaler.mean, scales, columns=tuple(Column(c.name) for c in sources))
    )
