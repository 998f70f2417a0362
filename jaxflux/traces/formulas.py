"""A checksum of the formula behind each value of a graph, which is the same in another process.

Number types and the sizes that a value is spread to don't count, and nor does anything that goes unused.
"""

import zlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from ..arrays import checksum, is_key
from .graph import Graph, Operation, Value, graph_of, inner_programs, plain_settings

_CHANGE_NOTHING = ("broadcast_in_dim", "convert_element_type", "copy", "stop_gradient")
_SIZES_AND_TYPES = ("shape", "new_sizes", "dtype", "preferred_element_type")


def combine(*parts: Any) -> int:
    return zlib.crc32(repr(parts).encode())


def original(value: Value) -> Value:
    """`value` before any cast or broadcast."""
    while value.source and value.source.name in _CHANGE_NOTHING:
        value = value.source.inputs[0]
    return value


def formulas(
    graph: Graph, names: Mapping[Value, Any], counts: Callable[[Value], bool] = lambda value: True
) -> Callable[[Value], int]:
    """The checksum of each value. Inputs have these `names`. All values that don't count are alike, and
    adding one changes nothing."""
    found = {value: combine(name) for value, name in names.items()}

    def formula(value: Value) -> int:
        value = original(value)
        if not counts(value):
            return 0
        return found[value] if value in found else _of_constant(value.constant)

    for operation in graph.operations:
        terms = [value for value in operation.inputs if counts(original(value))]
        if operation.name == "add" and len(terms) == 1:
            found[operation.outputs[0]] = formula(terms[0])
        elif operation.name not in _CHANGE_NOTHING:
            own = combine(_of_operation(operation), *map(formula, operation.inputs))
            found |= {output: combine(own, place) for place, output in enumerate(operation.outputs)}
    return formula


def formula_of(graph: Graph) -> int:
    """One checksum for all outputs."""
    return combine(*map(formulas(graph, {value: i for i, value in enumerate(graph.inputs)}), graph.outputs))


def _of_operation(operation: Operation) -> Any:
    settings = sorted(plain_settings(operation, _SIZES_AND_TYPES).items())
    return operation.name, settings, [formula_of(graph_of(inner)) for inner in inner_programs(operation)]


def _of_constant(constant: Any) -> int:
    if isinstance(constant, jax.core.Tracer):
        return 0
    if is_key(constant) or np.iscomplexobj(constant):
        return checksum(constant)
    with np.errstate(over="ignore"):
        return checksum(np.asarray(constant).astype(np.float32))
