"""A function of `(prediction, target)` as a metric: what it is shown, and whether it is a mean."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..activation_functions import identity
from ..arrays import Signature
from ..descriptions import Description, is_builtin, parameters_of
from ..kernels import activate
from ..layers.calling import full_precision, setting
from ..losses.traits import CHANCE, LOGIT, SEQUENCES, declared, is_mean
from . import scikit
from .accuracy import accuracy
from .reading import Reading, current
from .regression import r2, rmse


def by_name(metrics: Any, taken: tuple[str, ...] = ()) -> dict[str, Callable[..., Any]]:
    """The `metrics` argument as a dict."""
    metrics = [metrics] if callable(metrics) else metrics
    if isinstance(metrics, Mapping):
        named = list(metrics.items())
    else:
        named = [(getattr(_unwrapped(f), "__name__", type(f).__name__), f) for f in metrics]
    for name, metric in named:
        if not callable(metric):
            raise TypeError(f"a metric must be a function of (prediction, target), but got {metric!r}")
        if [other for other, _ in named].count(name) > 1 or name in taken:
            raise ValueError(f"two figures would be named {name!r}: pass the metrics as a dict of named ones")
    return {name: prediction_first(metric) for name, metric in named}


def prediction_first(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, or one with our order of arguments if it names its first `y_true`, as Keras does."""
    if (
        is_builtin(function)
        or scikit.is_scikits(function)
        or next(iter(parameters_of(function)), "") != "y_true"
    ):
        return function
    return functools.wraps(function)(lambda prediction, y, **options: function(y, prediction, **options))


def _unwrapped(function: Any) -> Any:
    return function.func if isinstance(function, functools.partial) else function


class Metric(Description, builtin=True):
    """`function` of a model's output, after the `activation` that the model has left off."""

    function: Callable[..., Any]
    reading: Reading
    activation: Callable[..., Any] = identity

    # Whether batches that can't be joined may be averaged, as the steps of an epoch are.
    is_training_loss = False

    def __call__(self, *arguments: Any) -> Any:
        return self.measure(*self.shown(*arguments))

    def shown(self, output: Any, y: Any, weights: Any = None) -> tuple[Any, ...]:
        """What the function gets. One with no parameter `weights` is shown only what has weight."""
        output = output if self.activation is identity else activate(output, self.activation)
        if weights is None or self.takes_weights or scikit.is_scikits(self.function):
            return (output, y) if weights is None else (output, y, weights)
        counted = (weights := np.asarray(weights)) != 0
        if weights.ndim > 1 and not self.takes_steps_as_rows:
            self._check_ignores_axes(output, y, weights.ndim)
        # A function that only passes its keywords on is spared a mere mask.
        is_mask = self._keyword == "weights" and np.all(weights[counted] == 1)
        return jax.tree.map(
            lambda a: a[counted], (output, y) if is_mask or not self._keyword else (output, y, weights)
        )

    @property
    def takes_weights(self) -> bool:
        return "weights" in parameters_of(self.function)

    def _check_ignores_axes(self, output: Any, y: Any, rank: int) -> None:
        """What has weight is shown as one list, so the figure must not depend on the axes that are merged."""
        whole = jax.tree.map(np.nan_to_num, (output, y))
        try:
            figures = (
                self.measure(*whole),
                self.measure(*jax.tree.map(lambda a: a.reshape(-1, *a.shape[rank:]), whole)),
            )
            is_same = np.allclose(*figures, rtol=1e-3, atol=1e-6, equal_nan=True)
        except Exception:  # It takes only a list, or not what the padding holds.
            return
        if not is_same:
            raise ValueError(
                f"the metric {getattr(self.function, '__name__', self.function)} tells the axes of its "
                "input apart, so the padding can't just be left out. Give it a parameter `weights`, which "
                "gets the mask"
            )

    @functools.cached_property
    def _keyword(self) -> str | None:
        """The name under which the function takes weights, if it does."""
        names = parameters_of(self.function)
        takes_any = any(one.kind is one.VAR_KEYWORD for one in names.values())
        return next(
            (name for name in ("weights", "sample_weight") if name in names), "weights" if takes_any else None
        )

    def measure(self, output: Any, y: Any, weights: Any = None) -> Any:
        if self.reading.axis != -1 and (
            _unwrapped(self.function) is accuracy or scikit.is_scikits(self.function)
        ):
            output, y = (
                jnp.moveaxis(a, self.reading.axis, -1) if a.ndim == output.ndim else a for a in (output, y)
            )
        if scikit.is_scikits(self.function):
            return scikit.measure(self.function, self.reading, output, y, weights)
        with full_precision(), setting(current, (output, self.reading)):
            return self.function(
                output, y, **{} if weights is None else {self._keyword or "weights": weights}
            )

    def is_mean(self, arguments: Signature, axis: int = 0) -> bool:
        """Whether the figure for several sets that are joined along an axis is the mean of theirs."""
        if _unwrapped(self.function) is accuracy:
            shape = arguments.arrays[0][0]
            is_settled = self.reading.kind in (CHANCE, LOGIT) or "threshold" in getattr(
                self.function, "keywords", ()
            )
            return (
                self.reading.axis == -1
                and axis < max(1, len(shape) - 1)
                and (is_settled or shape[1:][-1:] not in ((), (1,)))
            )
        return not scikit.is_scikits(self.function) and is_mean(self.function, arguments, 2, axis)

    @property
    def takes_steps_as_rows(self) -> bool:
        """Whether it gives the same for sequences as for a list of all their steps."""
        traits = declared(self.function)
        is_plain = traits.function is not None and not {"agg", "axis"} & traits.keywords.keys()
        is_plain = is_plain and traits.labels is not SEQUENCES
        return (
            is_plain
            or any(_unwrapped(self.function) is f for f in (accuracy, r2, rmse))
            or scikit.is_scikits(self.function)
        )
