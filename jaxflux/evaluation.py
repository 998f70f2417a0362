"""Figures for a whole data set. Those that are means are added up as the outputs come, in bounded memory."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .arrays import Signature, Tree, count_numbers, signature
from .data.batches import Peekable, is_at_hand, whole_batches
from .data.checks import check_own_rows, require_same_parameters
from .data.naming import names_of
from .data.pairs import Pairs
from .data.per_host import devices_for, same_on_all_hosts
from .layers import Layer
from .layers.nesting import as_layer
from .losses.traits import LOGIT, LossTraits, traits_of
from .metrics.metric import Metric, by_name
from .metrics.reading import reading_of
from .prediction import as_arrays, predictions
from .results import as_one, names_in, params_of
from .runtime.choosing import working_on
from .runtime.memory import Trimmer
from .runtime.placement import Placement

__all__ = ["evaluate"]

# Outputs of up to so many numbers are judged in one call.
NUMBERS_AT_ONCE = 2**22

# The number of a batch, and `(output, y)` or `(output, y, weights)` for some of its rows.
Part = tuple[int, tuple[Any, ...]]


def evaluate(model: Any, params: Tree, data: Any, metrics: Any, *, devices: Any = None) -> dict[str, Any]:
    """Each metric of the predictions for all of `data`, which is as for `train`.

    `metrics` is a list of functions `f(prediction, target)`, or a dict of named ones. Losses and
    scikit-learn's metrics may be among them. A `Run` stands for its best parameters if it has kept any.
    `devices` share the rows, as for `predict`.

    >>> model = jf.Dense(1, 1)
    >>> params = {"weight": np.ones((1, 1)), "bias": np.zeros(1)}
    >>> jf.evaluate(model, params, ([[1], [2]], [[1], [4]]), [jf.mse, jf.mae])
    {'mse': 2.0, 'mae': 1.0}
    """
    model, run = as_one(model, params)
    model, params, functions = as_layer(model), as_arrays(params_of(run)), by_name(metrics)
    with working_on(
        devices_for(devices, params, data), params, data if is_at_hand(data) else None
    ) as placement:
        require_same_parameters(params, placement)
        params = placement.put(params) if placement.ids else params
        reader = Pairs(model, params, names=names_in(run) or names_of(model, (None, None)))
        return _figures(reader, whole_batches(same_on_all_hosts(data, placement)), functions, placement)


def _figures(reader: Pairs, batches: Any, functions: dict[str, Any], placement: Placement) -> dict[str, Any]:
    if not isinstance(batches, list):
        batches = Peekable(batches)
    [first] = batches.peek(1) if isinstance(batches, Peekable) else batches
    x, arguments = (first := reader.ready(first))[0], reader.arguments(first)
    losses = [traits_of(function, arguments) for function in functions.values()]
    for loss in losses:
        reader.check_squashing(x, loss)
    # A loss on logits says what they are. Any other may be in the list only as one more figure.
    telling = next((loss for loss in losses if loss.takes == LOGIT or loss.axis != -1), LossTraits())
    reading = reading_of(reader.output(x).ending, telling)
    named = {name: Metric(function, reading) for name, function in functions.items()}
    figures = measure_set(named, predicted_parts(reader, reader.params, batches, "the data", placement))
    return {name: _plain(value) for name, value in figures.items()}


def _plain(figure: Any) -> Any:
    if isinstance(figure, str | dict):
        return figure
    return float(figure) if np.ndim(figure) == 0 else np.asarray(figure)


def checked_batches(
    reader: Pairs, batches: Iterable[Any], name: str, placement: Placement
) -> Iterator[tuple[Any, ...]]:
    """Each batch with its truth converted. The inputs are converted later, a slice at a time."""
    is_empty = True
    for batch in batches:
        check_own_rows(reader.check, batch := reader.ready(batch), name, placement)
        is_empty = False
        yield batch
    if is_empty:
        raise ValueError(f"{name} is empty: it gave no batches. Is it an iterator that was used up?")


def predicted_parts(
    reader: Pairs,
    params: Tree,
    batches: Iterable[Any],
    name: str,
    placement: Placement,
    body: Layer | None = None,
) -> Iterator[Part]:
    for number, (x, *truth) in enumerate(checked_batches(reader, batches, name, placement)):
        for rows, output in predictions(reader.model, params, x, placement, body=body):
            # Copies, since the source may use its buffers again.
            own = jax.tree.map(lambda a, rows=rows: np.array(a if rows is None else a[rows]), truth)
            yield number, (jax.tree.map(np.array, output), *own)


def measure_set(metrics: dict[str, Any], parts: Iterable[Part]) -> dict[str, Any]:
    """Each metric on all the parts together."""
    tallies = {name: _Tally(name, metric) for name, metric in metrics.items()}
    group: list[Part] = []
    size, is_only, trimmer = 0, True, Trimmer()
    for part in parts:
        if group and (size > NUMBERS_AT_ONCE or _row_shapes(part[1]) != _row_shapes(group[0][1])):
            for tally in tallies.values():
                tally.add(group)
            trimmer.freed(4 * size)
            group, size, is_only = [], 0, False
        group.append(part)
        size += count_numbers(part[1][0])
    if is_only:
        whole = _joined([arguments for _, arguments in group])
        return {name: metric(*whole) for name, metric in metrics.items()}
    return {name: tally.add(group).total() for name, tally in tallies.items()}


def _row_shapes(arguments: Tree) -> tuple[Any, ...]:
    return tuple(array.shape[1:] for array in jax.tree.leaves(arguments))


def _joined(parts: list[Tree]) -> Tree:
    return jax.tree.map(
        lambda *arrays: jnp.asarray(arrays[0] if len(arrays) == 1 else np.concatenate(arrays)), *parts
    )


class _Tally:
    """One metric over a set that is too large for one call, or whose batches differ in shape."""

    def __init__(self, name: str, metric: Any) -> None:
        self._name, self._metric = name, metric
        self._is_mean: bool | None = None
        # For a mean, each group's value, its shapes and the mean of its weights. Else each batch's parts.
        self._values: list[tuple[Any, Signature, float]] = []
        self._kept: dict[int, list[Tree]] = {}

    def add(self, group: list[Part]) -> _Tally:
        if self._is_mean is not False:
            shown = self._metric.shown(*_joined([arguments for _, arguments in group]))
            if not count_numbers(shown[0]):
                return self
            self._is_mean = self._is_mean or self._metric.is_mean(signature(shown))
        if self._is_mean:
            self._record(shown)
        else:
            for number, arguments in group:
                self._kept.setdefault(number, []).append(arguments)
        return self

    def _record(self, shown: tuple[Any, ...]) -> None:
        is_weighted = len(shown) > 2 and (self._is_mean or self._metric.divides_by_weights)
        weight = float(np.mean(np.asarray(shown[2]), dtype=float)) if is_weighted else 1.0
        self._values.append((np.asarray(self._metric.measure(*shown)), signature(shown), weight))

    def total(self) -> Any:
        if self._is_mean:
            return self._mean()
        batches = [self._metric.shown(*_joined(parts)) for parts in self._kept.values()]
        if len(set(map(_row_shapes, batches))) == 1:
            return self._metric.measure(*_joined(batches))
        if self._metric.takes_steps_as_rows:
            return self._metric.measure(*_joined(list(map(_steps_as_rows, batches))))
        if not self._metric.is_training_loss:
            raise ValueError(
                f"the batches differ in shape, and {self._name} isn't a mean over rows, so it needs them as "
                f"one "
                "array: pad them to one length, with jf.pad_sequences"
            )
        for shown in batches:
            self._record(shown)
        return self._mean()

    def _mean(self) -> Any:
        """Each value counts by its rows, and by its length along any other axis that the metric averages."""
        values, signatures, weights = zip(*self._values)
        shapes = [arguments.arrays[0][0] for arguments in signatures]
        uneven = [axis for axis, sizes in enumerate(zip(*shapes)) if axis and len(set(sizes)) > 1]
        axes = [0, *(axis for axis in uneven if self._metric.is_mean(signatures[0], axis))]
        counts = [weight * math.prod(shape[axis] for axis in axes) for weight, shape in zip(weights, shapes)]
        return np.average(values, 0, counts if any(counts) else None).astype(values[0].dtype)


def _steps_as_rows(arguments: Tree) -> Tree:
    samples = jax.tree.leaves(arguments)[0].shape[:-1]
    spread = lambda a: np.broadcast_to(
        a.reshape(a.shape + (1,) * (len(samples) - a.ndim)), samples + a.shape[len(samples) :]
    )
    return jax.tree.map(lambda a: spread(np.asarray(a)).reshape(-1, *a.shape[len(samples) :]), arguments)
