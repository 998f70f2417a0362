"""What a model's trace shows, for inputs and parameters of given shapes."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..arrays import Signature, Tree, count_numbers, is_float
from ..cache.facts import lasting
from ..descriptions import cached_for_builtins, is_builtin
from ..traces.endings import Ending, ending_of
from ..traces.formulas import original
from ..traces.graph import Graph, trace
from ..traces.rows import obstacles
from ..traces.work import Work, work_of
from ..trees import in_state
from .base import Layer
from .calling import apply_inside, inlined, setting
from .inspection import output_shapes
from .normalisation import full_batch
from .padded import without_lengths

# What a batch is cut for. Slices that `microbatch=` asks for draw their own masks and have their own
# statistics; any other cut must change nothing.
INFERENCE, TRAINING, MICROBATCH = "inference", "training", "microbatch"


class Output(NamedTuple):
    """What a model gives in inference, for so many `rows`: its shapes, without and with `Padded`."""

    shapes: Tree
    with_lengths: Tree
    rows: int | None
    ending: Ending
    # None where `inference_of` remembers it, so that the rest can be stored on the disk.
    graph: Graph | None


def _apply(model: Layer, params: Tree, x: Any, training: bool) -> tuple[Any, list[Any]]:
    """The output, and the new statistics."""
    with inlined():
        y, params = model.apply(params, x, training=training, key=jax.random.key(0) if training else None)
    return y, _statistics(params)


def _statistics(params: Tree) -> list[Any]:
    return [leaf for path, leaf in jax.tree.leaves_with_path(params) if in_state(path)]


@lasting
def forward_pass(model: Layer, params: Signature, x: Signature) -> Work:
    """In training, on a job's largest batch. Refuses a layer that could never train on it."""
    with setting(full_batch, True):
        graph, _ = trace(lambda params, x: _apply(model, params, x, True), params.abstract(), x.abstract())
    return work_of(graph)


@cached_for_builtins
def inference_of(model: Layer, params: Signature, x: Signature) -> tuple[Graph, Tree]:
    return trace(functools.partial(apply_inside, model), params.abstract(), x.abstract())


@lasting
def output_of(model: Layer, params: Signature, x: Signature) -> Output:
    graph, shapes = inference_of(model, params, x)
    arrays = without_lengths(shapes)
    ending = ending_of(graph.outputs[0]) if hasattr(arrays, "shape") else Ending()
    return Output(arrays, shapes, x.rows, ending, None if is_builtin((model, params, x)) else graph)


@lasting
def numbers_per_row(model: Layer, params: Signature, x: Signature) -> int:
    """About how many numbers one row's input and layer outputs hold."""
    outputs = output_shapes(model, params.abstract(), x.abstract())
    return max(1, count_numbers((x.abstract(), list(outputs.values()))) // (x.rows or 1))


def rows_are_independent(
    model: Layer, params: Signature, x: Signature, sizes: Iterable[int], mode: str
) -> bool:
    """Whether it is proved that parts of `x` with so many rows give the same rows as the whole does."""
    return x.rows is not None and all(
        _is_proved(model, params, x, size, mode) for size in set(sizes) - {0, x.rows}
    )


@lasting
def _is_proved(model: Layer, params: Signature, x: Signature, size: int, mode: str) -> bool:
    rows: Any = x.rows, size
    whole, part = (_graph(model, params, x, count, mode) for count in rows)
    if whole is None or part is None:
        return False
    if size == 1 and mode != TRAINING and any(obstacles(whole, part, rows)):
        # JAX leaves operations out on an axis of length 1. The user has asked for it, so another size serves.
        return _is_proved(model, params, x, 2 if rows[0] > 2 else 3, mode)

    return not any(one.counts(mode == MICROBATCH) for one in obstacles(whole, part, rows))


@cached_for_builtins
def _graph(model: Layer, params: Signature, x: Signature, rows: int, mode: str) -> Graph | None:
    """The trace for so many rows; None if there is none, or if its outputs aren't one for each row."""

    def outputs(params: Tree, x: Any) -> tuple[Any, list[Any]]:
        return _apply(model, params, x, mode != INFERENCE)

    def with_derivatives(params: Tree, x: Any) -> tuple[Any, list[Any]]:
        # A user's rule for a derivative may mix rows where the function itself doesn't.
        no_slope = lambda a: jnp.zeros_like(a) if is_float(a) else np.zeros(a.shape, jax.dtypes.float0)
        y, slopes, statistics = jax.jvp(
            lambda params: outputs(params, x), (params,), (jax.tree.map(no_slope, params),), has_aux=True
        )
        return (y, [slope for slope in jax.tree.leaves(slopes) if is_float(slope)]), statistics

    function = outputs if mode == INFERENCE or is_builtin(model) else with_derivatives
    try:
        graph, (y, _) = trace(function, params.abstract(), x.abstract(rows))
    except Exception:
        # Run whole, a real fault shows with the real shapes.
        return None
    count = len(jax.tree.leaves(y))
    moved = any(original(value).source for value in graph.outputs[count:])
    if (moved and mode == TRAINING) or any(value.shape[:1] != (rows,) for value in graph.outputs[:count]):
        return None
    return graph
