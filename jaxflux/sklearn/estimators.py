"""`Regressor` and `Classifier`: preprocessing, a net and its training, behind `fit` and `predict`."""

import contextlib
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
import pandas as pd
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

import jaxflux as jf

from ..columns.matching import as_frame, as_targets, is_frame
from ..columns.records import Names
from ..paths import PathLike
from ..results import params_of
from .fitting import distinct_rows, follow
from .recipes import recipe_for, rounded_up

# Past this ratio of a column's mean to its spread, the model computes in float64.
_FINE = 500
_BY_SUFFIX = {".fmu": "fmu", ".c": "c", ".jl": "julia", ".onnx": "onnx"}


class _Estimator(BaseEstimator):
    """`model_` is `Chain(preprocessing, net, ending)`."""

    model_: jf.Chain
    params_: Any

    def __init__(
        self,
        hidden: Any = None,
        *,
        model: Any = None,
        optimizer: Any = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        patience: int | None = None,
        tolerance: float | None = None,
        members: int = 1,
        random_state: Any = 0,
    ) -> None:
        self.hidden, self.model, self.optimizer, self.members = hidden, model, optimizer, members
        self.epochs, self.batch_size, self.patience, self.tolerance = epochs, batch_size, patience, tolerance
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """`X` is a frame or an array of raw values, and may hold text, times and gaps."""
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        if self.model is not None and self.hidden is not None:
            raise ValueError("hidden= gives the sizes of the default net, so it can't go with model=")
        table, targets = self._table(X, reset=True), self._targets(y)
        weights = _checked_weights(sample_weight, len(targets))
        check_consistent_length(table, targets, weights)
        ending = self._ending(y, targets, weights)
        if not weights.all():
            table, targets, weights = (a[weights > 0] for a in (table, targets, weights))
        start = jf.preprocessing(table, weights, unseen="gap")
        scalers = [layer for layer in (start[-1], ending) if isinstance(layer, jf.Standardise)]
        dtype = np.float64 if any(scaler.lost_in_float32(_FINE) for scaler in scalers) else np.float32
        if isinstance(ending, jf.Standardise):
            targets = ending.inverse().transform(targets).astype(dtype)
        with _allowing(dtype):
            net, params = self._train(
                *distinct_rows(_transform(start, table).astype(dtype), targets, weights)
            )
        self.model_, self.params_ = (
            jf.Chain(start, net, ending),
            (({}, {}, {}), jax.tree.map(np.array, params), {}),
        )
        return self

    def _train(self, x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> tuple[Any, Any]:
        is_regression = isinstance(self, Regressor)
        outputs = y.shape[1] if is_regression else len(self.classes_)  # type: ignore[attr-defined]
        recipe = recipe_for(len(x), x.shape[1], outputs, is_regression, self.get_params(deep=False))
        first_seed = int(check_random_state(self.random_state).randint(2**31))
        if not isinstance(self.members, int | np.integer) or self.members < 1:
            raise ValueError(f"members must be a whole number of at least 1, but is {self.members!r}")
        loss, data = jf.mse if is_regression else jf.logitcrossentropy, (x, y, weights / weights.mean())
        runs = [follow(recipe, loss, data, seed) for seed in range(first_seed, first_seed + self.members)]
        self.history_, self.n_iter_ = runs[0].history, runs[0].epoch
        params = tuple(map(params_of, runs))
        return (recipe.net, params[0]) if len(runs) == 1 else (jf.Ensemble(recipe.net, len(runs)), params)

    def _targets(self, y: Any) -> np.ndarray:
        raise NotImplementedError

    def _ending(self, y: Any, targets: np.ndarray, weights: np.ndarray) -> Any:
        raise NotImplementedError

    def _table(self, X: Any, reset: bool = False) -> Any:
        if not reset:
            check_is_fitted(self, "model_")
        X = pd.DataFrame(X) if type(X) is dict else X
        if is_frame(X) and X.ndim == 2 if hasattr(X, "ndim") else is_frame(X):
            if not len(X := as_frame(X)):
                raise ValueError("the table has no rows")
            # Later frames are matched by name, so their order is free.
            return (
                validate_data(
                    self,
                    X.rename(columns=str) if X.columns.inferred_type == "mixed-integer" else X,
                    skip_check_array=True,
                )
                if reset
                else X
            )
        cells = (
            np.asarray(X, object)
            if isinstance(X, list) or getattr(X, "dtype", np.dtype(float)).kind in "OU"
            else None
        )
        has_text = cells is not None and any(isinstance(cell, str) for cell in cells.flat)
        X = check_array(
            cells if has_text else X,
            dtype=None if has_text else float,
            ensure_all_finite=not has_text and "allow-nan",
            estimator=self,
        )
        if reset or not hasattr(self, "feature_names_in_"):
            validate_data(self, X, skip_check_array=True, reset=reset)
        return X

    def _outputs(self, X: Any, net: Any = None) -> Any:
        """The net's. Rows are padded to a few sizes, and the fitted numbers stay out, so little compiles."""
        table = self._table(X)
        x, dtype = _transform(self.model_[0], table), self._dtype
        for place in np.flatnonzero(~(np.abs(x) <= np.finfo(dtype).max).all(0)):
            raise ValueError(
                f"column {self.model_[0][-1].columns[place].name or place!r} holds an infinity, or a value "
                "near it"
            )
        padded = np.pad(x.astype(dtype), ((0, rounded_up(len(x), 1) - len(x)), (0, 0)))
        with _allowing(dtype):
            outputs = jf.predict(self.model_[1] if net is None else net, self.params_[1], padded)
        return jax.tree.map(lambda y: y[: len(x)].astype(float), outputs)

    @property
    def _dtype(self) -> Any:
        return np.result_type(
            np.float32, *(a.dtype for a in jax.tree.leaves(self.params_) if a.dtype.kind == "f")
        )

    def _as_run(self) -> jf.Run:
        check_is_fitted(self, "model_")
        return jf.Run(self.params_, None, names=self._names())

    def _names(self) -> Names:
        raise NotImplementedError

    def save(self, path: PathLike) -> None:
        """Writes the fitted model to a file, which `load` and `jf.load` read."""
        run = self._as_run()
        jf.save(path, self.model_, run)

    @classmethod
    def load(cls, path: PathLike, model: Any = None) -> Self:
        """The estimator that `save` wrote, fitted and with default settings. `model` is as for `jf.load`."""
        fit, (model, run) = cls(), jf.load(path, model)
        is_fitted = (
            isinstance(model, jf.Chain)
            and len(model) == 3
            and getattr(run, "names", None)
            and run.opt_state is None
        )
        if not is_fitted or bool(run.names.classes) != (issubclass(cls, Classifier)):
            raise ValueError(f"{path} holds no {cls.__name__}; read it with jf.load")
        fit.model_, fit.params_ = model, jax.tree.map(np.array, run.params)
        names = [column.name for column in run.names.inputs]
        fit.n_features_in_ = len(names)
        if all(names):
            fit.feature_names_in_ = np.array(names, object)
        fit._restore(run.names)
        return fit

    def _restore(self, names: Names) -> None:
        raise NotImplementedError

    def export(self, path: PathLike | None = None, target: str | None = None, **options: Any) -> Any:
        """Writes a `.fmu`, `.c`, `.jl` or `.onnx` file, by its name, which takes and gives raw values.

        `target` may also be "engee", or "sympy" with no path. `options` go to that function of `jf.export`.
        """
        run, targets = self._as_run(), (*_BY_SUFFIX.values(), "engee", "sympy")
        target = target or _BY_SUFFIX.get(Path(path or "").suffix.lower())
        if target not in targets or (path is None) != (target == "sympy"):
            raise ValueError(
                f"export takes a path that ends in one of {list(_BY_SUFFIX)}, or a target among {targets}"
            )
        example = np.array([[column.start or 0 for column in self.model_[0][0].columns]], self._dtype)
        with _allowing(self._dtype):
            return getattr(jf.export, f"to_{target}")(
                self.model_, run, example, *[path] * (path is not None), **options
            )


class Regressor(RegressorMixin, _Estimator):
    """A net that predicts one number or several from a table of raw values.

    A setting that is None is chosen from the data's size. After `fit`, `model_` and `params_` are a jaxflux
    model that takes and gives raw values, and `history_` holds the losses on the standardised targets.

    Args:
        hidden: the sizes of the hidden layers.
        model: a net of your own, from standardised inputs to standardised targets. Start it with `jf.auto`.
        optimizer, epochs, patience, tolerance: as for `jf.train`. `patience` sets a tenth of the rows aside.
        batch_size: the rows in a step.
        members: how many nets to train and average. Several also give `predict` a spread.
        random_state: drives the first weights and the shuffling.

    >>> x = np.linspace(0, 3, 40)[:, None]
    >>> fit = jf.sklearn.Regressor().fit(1e5 * x, np.sin(x[:, 0]))
    >>> fit.predict([[1e5 * np.pi / 6]]).round(2).tolist()
    [0.5]
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _targets(self, y: Any) -> np.ndarray:
        targets = check_array(y, dtype=float, ensure_2d=False, input_name="y", estimator=self)
        self._is_flat = targets.ndim == 1
        return targets.reshape(len(targets), -1)

    def _ending(self, y: Any, targets: np.ndarray, weights: np.ndarray) -> Any:
        return jf.Standardise.fit(y if is_frame(y) else targets, weights).inverse()

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The targets, in their own units. `return_std` also gives the standard deviation of the members."""
        check_is_fitted(self, "model_")
        _, net, ending = self.model_
        shaped = lambda y: y[:, 0] if self._is_flat else y
        if not return_std:
            return shaped(ending.transform(self._outputs(X)))
        if not isinstance(net, jf.Ensemble):
            raise ValueError("a spread needs several nets: fit with members=5, say")
        mean, spread = self._outputs(X, jf.Ensemble(net.model, net.members, spread=True))
        return shaped(ending.transform(mean)), shaped(spread * ending.scale)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R², with several targets matched by name."""
        check_is_fitted(self, "model_")
        return super().score(X, as_targets(y, self.model_[2].columns), sample_weight)

    def _names(self) -> Names:
        return Names(self.model_[0][0].columns, self.model_[2].columns, is_flat=self._is_flat)

    def _restore(self, names: Names) -> None:
        self._is_flat = names.is_flat


class Classifier(ClassifierMixin, _Estimator):
    """A net that predicts a class from a table of raw values. Its settings are those of `Regressor`.

    `model_` and the exports give the chance of each of `classes_`. A `model` of your own gives their logits.

    >>> fit = jf.sklearn.Classifier().fit([[1], [2], [8], [9]], ["low", "low", "high", "high"])
    >>> fit.predict([[1.5], [10]]).tolist()
    ['low', 'high']
    """

    def _targets(self, y: Any) -> np.ndarray:
        labels = column_or_1d(y, warn=True)
        if (gaps := pd.isna(labels)).any():
            raise ValueError(f"y contains NaN, or another gap, in row {gaps.argmax()}")
        check_classification_targets(labels)
        self.classes_, numbers = np.unique(labels, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError(f"y has only one class, {self.classes_.tolist()}, so there is nothing to learn")
        return numbers.astype(np.int32)

    def _ending(self, y: Any, targets: np.ndarray, weights: np.ndarray) -> Any:
        return jf.softmax

    def predict_proba(self, X: Any) -> np.ndarray:
        """For each row, the chance of each of `classes_`."""
        return softmax(self._outputs(X), 1)

    def predict(self, X: Any) -> np.ndarray:
        """For each row, the likeliest class."""
        numbers = self._outputs(X).argmax(1)
        return self.classes_[numbers]

    def _names(self) -> Names:
        return Names(self.model_[0][0].columns, classes=tuple(self.classes_.tolist()))

    def _restore(self, names: Names) -> None:
        self.classes_ = np.array(names.classes)


def _allowing(dtype: Any) -> contextlib.AbstractContextManager[Any]:
    return jax.enable_x64() if dtype == np.float64 else contextlib.nullcontext()


def _transform(start: jf.Chain, table: Any) -> np.ndarray:
    for layer in start:
        table = layer.transform(table)
    return table


def _checked_weights(weights: Any, rows: int) -> np.ndarray:
    if weights is None:
        return np.ones(rows)
    weights = check_array(weights, dtype=float, ensure_2d=False, input_name="sample_weight")
    if weights.shape != (rows,) or weights.min() < 0:
        raise ValueError(f"sample_weight needs a weight of 0 or more for each of the {rows} rows")
    if not weights.any():
        raise ValueError("sample_weight must hold at least one weight that isn't zero")
    return weights
