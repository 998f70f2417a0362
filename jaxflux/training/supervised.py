"""A model and a loss as an objective, and as the judge of validation data."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import losses
from ..arrays import Tree, count_rows
from ..descriptions import Description
from ..kernels import activate
from ..labels import accuracy
from ..layers import Layer
from ..layers.base import full_precision
from ..layers.padded import aligned
from ..trees import cast
from .class_weights import ClassWeights
from .logits import unwrap
from .sharing import join_shares, own_window
from .slicing import scan_slices
from .step import Step

Metrics = tuple[tuple[str, Callable[..., Any]], ...]


class Supervised(Description):
    """`loss(model(params, x), y)`. With `recompute_rows`, only so many rows' activations exist at once."""

    model: Layer
    loss: Callable[..., Any]
    class_weights: ClassWeights | None = None
    compute_dtype: str | None = None
    recompute_rows: int | None = None

    def __call__(self, params: Tree, batch: tuple[Any, ...], key: jax.Array) -> Step:
        x, *truth = batch
        if self.recompute_rows is None:
            output, params = self.outputs(params, x, key)
        else:

            @jax.checkpoint
            def one_slice(params: Tree, x: Any, number: Any) -> tuple[Tree, Any]:
                output, new = self.outputs(params, x, jax.random.fold_in(key, number))
                return jax.tree.map(lambda old, leaf: leaf.astype(old.dtype), params, new), output

            params, output = scan_slices(one_slice, params, x, self.recompute_rows)
        weights = self.weights(*truth)
        return Step(self.judge(output, *truth), params, weight=None if weights is None else weights.sum())

    def outputs(self, params: Tree, x: Any, key: jax.Array | None) -> tuple[Any, Tree]:
        """In training mode if there is a key."""
        if self.compute_dtype is None:
            return self.model.apply(params, x, training=key is not None, key=key)
        output, new = self.model.apply(cast(params, self.compute_dtype), x, training=key is not None, key=key)
        # Only the statistics of `new` are used, and `cast` left those as they were.
        return cast(output, jnp.float32), jax.tree.map(
            lambda old, leaf: leaf if leaf.dtype == old.dtype else old, params, new
        )

    def judge(self, output: Any, y: Any, weights: Any = None) -> jax.Array:
        weights = self.weights(y, weights)
        return self.loss(output, y) if weights is None else self.loss(output, y, weights=weights)

    def weights(self, y: Any, weights: Any = None) -> Any:
        """Each sample's weight times that of its class."""
        if self.class_weights is None:
            return weights
        by_class = self.class_weights(y)
        return by_class if weights is None else aligned(by_class, weights) * aligned(weights, by_class)


def is_mean_over_samples(loss: Any) -> bool:
    function, keywords = unwrap(loss)
    return function in losses.SAMPLE_MEANS and not keywords.keys() & {"agg", "axis", "weights"}


def name_metrics(metrics: Any, loss: Any = None) -> Metrics:
    """Metrics with their names. Beside a loss on binary logits, `accuracy` thresholds at zero."""
    metrics = [metrics] if callable(metrics) else metrics
    if isinstance(metrics, Mapping):
        named = list(metrics.items())
    else:
        named = [
            (getattr(unwrap(metric)[0], "__name__", type(metric).__name__), metric) for metric in metrics
        ]
    for name, metric in named:
        if not callable(metric):
            raise TypeError(f"a metric must be a function of (prediction, target), but got {metric!r}")
        if [other for other, _ in named].count(name) > 1 or (name == "loss" and loss is not None):
            raise ValueError(f"two figures would be named {name!r}: pass the metrics as a dict of named ones")
    on_logits = any(unwrap(f)[0] is losses.logitbinarycrossentropy for f in (loss, *dict(named).values()))
    return tuple(
        (name, functools.partial(accuracy, threshold=0) if on_logits and metric is accuracy else metric)
        for name, metric in named
    )


def measure(metrics: Metrics, prediction: Any, y: Any, weights: Any = None) -> dict[str, Any]:
    """Each metric on a whole set. One that takes no `weights=` is shown only what has weight."""

    def one(metric: Callable[..., Any]) -> Any:
        if weights is None:
            return metric(prediction, y)
        if "weights" in inspect.signature(metric).parameters:
            return metric(prediction, y, weights=weights)
        counted = np.asarray(weights) != 0
        return metric(
            *((prediction, y) if counted.all() else jax.tree.map(lambda a: a[counted], (prediction, y)))
        )

    return {name: one(metric) for name, metric in metrics}


class Validator(Description):
    """The figures of a validation set. `activation` is what the objective's model left off."""

    objective: Supervised
    activation: Callable[..., Any]
    metrics: Metrics
    rows: int | None = None
    cores: int = 1

    def __call__(self, params: Tree, validation: tuple[Any, ...]) -> dict[str, Any]:
        x, *truth = validation
        forward = lambda _, x, number: (None, self.objective.outputs(params, x, None)[0])
        total = count_rows(x)
        _, own = scan_slices(forward, None, x, self.rows, own_window(total, self.cores))
        return self.score(join_shares(own, total, self.cores), *truth)

    def score(self, output: Any, *truth: Any) -> dict[str, Any]:
        with full_precision():
            figures = {"loss": self.objective.judge(output, *truth)}
            figures |= measure(self.metrics, activate(output, self.activation), *truth)
        as_float = lambda value: jnp.asarray(value, jnp.result_type(jnp.asarray(value), jnp.float32))
        return {f"val_{name}": as_float(value) for name, value in figures.items()}
