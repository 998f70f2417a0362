"""A function of whole sequences, run on a few steps at a time.

As in the proof for rows, it is traced for two lengths, which shows the axis on which each array holds time.
Each operation must treat each step by itself, or be a layer's `Memory`. Time may also enter through
positions: a range, a constant, or rows of a table, of which each piece then takes its own part.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from ..arrays import Tree
from .formulas import formula_of, original
from .graph import Graph, Operation, Value, digest, graph_of, inner_programs
from .memory import REMEMBERS
from .rows import COMBINES, ORDERS, SHAPES, UNKNOWN, Obstacle, obstacle_in

# Which of these a trace holds may change where an axis has the length 1.
_REARRANGE = (
    "broadcast_in_dim concatenate convert_element_type copy iota pad reshape slice squeeze stack transpose"
)

# Both mean full float32, but with the first, XLA multiplies a single row 15 times slower on a CPU.
_HIGHEST, _FLOAT32 = (lax.Precision.HIGHEST,) * 2, lax.DotAlgorithmPreset.F32_F32_F32


class NotStepwise(Exception):
    """Its argument is the `Obstacle`."""


class _Node(NamedTuple):
    """One operation in the two traces. `whole` is None for `table[:time]` that takes all of the table, which
    JAX leaves out. `operands` and `results` are the values of the whole."""

    whole: Operation | None
    short: Operation
    operands: list[Value]
    results: list[Value]


def _time_axis(whole: Value, short: Value) -> int | None:
    return next((axis for axis, (a, b) in enumerate(zip(whole.shape, short.shape)) if a != b), None)


def _is_table(node: _Node) -> bool:
    """Whether the operation takes rows of a fixed array, from a first one that is the same for any length."""
    if node.short.name != "slice" or _time_axis(node.operands[0], node.short.inputs[0]) is not None:
        return False
    if _time_axis(node.results[0], node.short.outputs[0]) is None:
        return False
    short = node.short.settings
    if node.whole is None:
        return not any(short["start_indices"]) and set(short["strides"] or ()) <= {1}
    return all(node.whole.settings[name] == short[name] for name in ("start_indices", "strides"))


def _side_by_side(whole: Graph, short: Graph) -> list[_Node]:
    """The operations that the outputs need, matched from the outputs backwards."""
    twins, nodes = dict(zip(short.inputs, whole.inputs)), []

    def match(ours: Sequence[Value], theirs: Sequence[Value], scopes: tuple[str, ...]) -> None:
        is_alike = lambda a, b: b.constant is not None or twins.setdefault(b, a) is a
        if len(ours) != len(theirs) or not all(map(is_alike, ours, theirs)):
            raise NotStepwise(Obstacle(ORDERS, scopes))

    match(whole.outputs, short.outputs, ())
    for other in reversed(short.needed_for(short.outputs, empty_too=True)):
        result = next(twins[value] for value in other.outputs if value in twins)
        if other.name == "slice" and result.shape == other.inputs[0].shape != other.outputs[0].shape:
            node = _Node(None, other, [result], [result])
        elif (one := result.source) and one.primitive is other.primitive:
            node = _Node(one, other, one.inputs, one.outputs)
            match(one.outputs, other.outputs, other.scopes)
        else:
            # A layer that does nothing in the short trace shows only in the whole one.
            is_absent = one and all(one.scopes != operation.scopes for operation in short.operations)
            raise NotStepwise(Obstacle(ORDERS, one.scopes if one and is_absent else other.scopes))
        match(node.operands, other.inputs, other.scopes)
        nodes.append(node)
    return nodes[::-1]


def _starts_with(whole: Value, short: Value) -> bool:
    """Whether a constant is the same for each step, however many steps follow."""
    one, other = whole.constant, short.constant
    if one is other or one is None or isinstance(one, jax.core.Tracer) or isinstance(other, jax.core.Tracer):
        return one is other
    if whole.shape != short.shape and len(whole.shape) == len(short.shape):
        one = np.asarray(one)[tuple(map(slice, short.shape))]
    return digest(one) == digest(other)


def check_same_arithmetic(whole: Graph, single: Graph) -> None:
    """For the trace of a single step, which can't be matched operation by operation."""

    def arithmetic(graph: Graph) -> Counter[Any]:
        numbers = lambda one: (value.constant for value in map(original, one.inputs) if not value.shape)
        known = lambda number: number is not None and not isinstance(number, jax.core.Tracer)
        return Counter(
            (one.scopes, one.name, *map(digest, filter(known, numbers(one))))
            for one in graph.needed_for(graph.outputs)
            if one.name not in _REARRANGE.split()
        )

    ours, theirs = arithmetic(whole), arithmetic(single)
    for scopes, *_ in (ours - theirs) + (theirs - ours):
        raise NotStepwise(Obstacle(ORDERS, scopes))


class Stepper:
    """From the traces of `function(fixed, sequences)` for two `lengths`, the first being the longest that it
    will take. The outputs must be `(N, time, ...)`."""

    def __init__(self, whole: Graph, short: Graph, lengths: tuple[int, int]) -> None:
        self._whole, self._short, self._lengths = whole, short, lengths
        self._nodes = _side_by_side(whole, short)
        for node in self._nodes:
            if kind := self._obstacle(node):
                raise NotStepwise(Obstacle(kind, node.short.scopes))
        for one, other in zip(whole.outputs, short.outputs):
            if not self._is_sequence(one, other) or not _starts_with(one, other):
                raise NotStepwise(Obstacle(COMBINES, other.source.scopes if other.source else ()))

    def _is_sequence(self, whole: Value, short: Value) -> bool:
        return [whole.shape, short.shape] == [(*whole.shape[:1], n, *whole.shape[2:]) for n in self._lengths]

    def _obstacle(self, node: _Node) -> str | None:
        one, other = node.whole, node.short
        if not all(map(_starts_with, node.operands, other.inputs)):
            return ORDERS
        if _is_table(node):
            rows = [(a, b) for a, b in zip(node.results[0].shape, other.outputs[0].shape) if a != b]
            return None if rows == [self._lengths] else ORDERS
        if one is None:
            return ORDERS
        pairs = list(zip(one.inputs + one.outputs, other.inputs + other.outputs))
        if one.primitive is REMEMBERS:
            axes = one.settings["mark"].axes + [1] * len(one.outputs)
            fits = (
                self._is_sequence(a, b) if axis else a.shape == b.shape for (a, b), axis in zip(pairs, axes)
            )
            return None if all(fits) else UNKNOWN
        bodies = [[formula_of(graph_of(body)) for body in inner_programs(each)] for each in (one, other)]
        if bodies[0] and (bodies[0] != bodies[1] or any(a.shape != b.shape for a, b in pairs)):
            return UNKNOWN
        kind = obstacle_in(one, other, self._lengths)
        return None if one.name == "iota" and kind == UNKNOWN else kind

    def __call__(
        self, inputs: Sequence[Any], count: int, position: Any, memories: list[Tree] | None
    ) -> tuple[list[Any], list[Tree]]:
        """The outputs for `count` steps from `position` on, and the new memories, which start as None."""
        values = dict(zip(self._short.inputs, inputs))
        kept: list[Tree] = []
        piece = lambda size: size // self._lengths[0] * count
        offset = lambda size: size // self._lengths[0] * position

        def taken(array: Any, whole: Value, axis: int | None) -> Any:
            if axis is None:
                return array
            return lax.dynamic_slice_in_dim(array, offset(whole.shape[axis]), piece(whole.shape[axis]), axis)

        def read(whole: Value, short: Value) -> Any:
            return (
                values[short] if short in values else taken(whole.constant, whole, _time_axis(whole, short))
            )

        for node in self._nodes:
            one, other, operands = node.whole, node.short, list(map(read, node.operands, node.short.inputs))
            result = node.results[0]
            axis = _time_axis(result, other.outputs[0])
            if one is None or _is_table(node):
                table = operands[0] if one is None else one.primitive.bind(*operands, **one.settings)
                results = [taken(table, result, axis)]
            elif one.primitive is REMEMBERS:
                mark = one.settings["mark"]
                fixed, pieces = mark.structure.unflatten(operands)
                _, sequences = mark.structure.unflatten(value.aval for value in one.inputs)
                memory = mark.memory.start(fixed, sequences) if memories is None else memories[len(kept)]
                precision = jax.default_matmul_precision.value
                is_full = precision == "highest" and _are_float32_on_cpu(operands)
                with jax.default_matmul_precision(_FLOAT32.name if is_full else precision):
                    y, memory = mark.memory.advance(memory, position, fixed, pieces)
                results = jax.tree.leaves(y)
                kept.append(memory)
            else:
                settings = _resized(one, other, piece)
                if (
                    one.name == "dot_general"
                    and settings["precision"] == _HIGHEST
                    and _are_float32_on_cpu(operands)
                ):
                    settings["precision"] = _FLOAT32
                results = one.primitive.bind(*operands, **settings)
                results = results if one.primitive.multiple_results else [results]
                if axis is not None and one.name == "iota" and one.settings["dimension"] == axis:
                    results = [results[0] + jax.numpy.asarray(offset(result.shape[axis]), results[0].dtype)]
            values.update(zip(other.outputs, results))
        return list(map(read, self._whole.outputs, self._short.outputs)), kept


def _are_float32_on_cpu(arrays: Sequence[Any]) -> bool:
    return jax.default_backend() == "cpu" and all(array.dtype == np.float32 for array in arrays)


def _resized(whole: Operation, short: Operation, piece: Callable[[int], int]) -> dict[str, Any]:
    """The operation's settings for a piece of the sequence."""
    return whole.settings | {
        name: tuple(a if a == b else piece(a) for a, b in zip(whole.settings[name], short.settings[name]))
        for name in SHAPES
        if name in whole.settings
    }
