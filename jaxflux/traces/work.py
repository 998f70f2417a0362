"""How much a traced program computes, counted from its shapes."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from .graph import Graph, Operation, graph_of, inner_programs

# These pass arrays on, fill them or change them in place, so their sizes say nothing of the work.
_NO_WORK = "broadcast_in_dim cond dynamic_update_slice optimization_barrier reshape scan while"
NO_WORK = frozenset(_NO_WORK.split())
_CONVOLUTION = "conv_general_dilated"
# An operation of ours either calls a kernel, or is a product in plain JAX.
_OURS, _KERNEL = "jaxflux_operation", "custom_call"
_PRODUCTS = (_CONVOLUTION, "dot_general", _OURS)
# In multiplications of a matrix product: one number of any other operation, one that a convolution takes
# in, and starting an operation.
_NUMBER, _CONVOLVED, _CALL = 4, 30, 1000


class Work(NamedTuple):
    """The total and the product are counted in multiplications, and the array in numbers."""

    total: int
    largest_product: int
    largest_array: int
    operations: int
    primitives: frozenset[str]


def work_of(graph: Graph) -> Work:
    found = list(_operations(graph, 1))
    working = [
        (_kind(one), _size(one), repeats) for one, repeats in found if repeats and one.name not in NO_WORK
    ]
    total = sum(n * (_CALL + size * (1 if name in _PRODUCTS else _NUMBER)) for name, size, n in working)
    total += _CONVOLVED * sum(
        n * math.prod(one.inputs[0].shape) for one, n in found if one.name == _CONVOLUTION
    )
    product = max((size for name, size, _ in working if name in _PRODUCTS), default=0)
    array = max((size for name, size, _ in working if name not in _PRODUCTS), default=0)
    return Work(total, product, array, len(working), frozenset(_kind(one) for one, _ in found))


def _operations(graph: Graph, repeats: int) -> Iterator[tuple[Operation, int]]:
    """Each with how often it runs. XLA drops what nothing needs, such as a key that no layer draws from."""
    needed = set(map(id, graph.needed_for(graph.outputs)))
    for operation in graph.operations:
        yield operation, (runs := repeats * (id(operation) in needed))
        for inner in inner_programs(operation):
            yield from _operations(graph_of(inner), runs * operation.settings.get("length", 1))


def _kind(operation: Operation) -> str:
    return _KERNEL if operation.name == _OURS and operation.settings["operation"].target else operation.name


def _size(operation: Operation) -> int:
    """The size of an operation's output or, for a product, its number of multiplications."""
    shapes = [value.shape for value in operation.inputs]
    output = max((math.prod(value.shape) for value in operation.outputs), default=0)
    if _kind(operation) == _OURS:
        return math.isqrt(output * math.prod(map(math.prod, shapes)))
    if operation.name == "dot_general":
        (summed, _), _ = operation.settings["dimension_numbers"]
        return output * math.prod(shapes[0][axis] for axis in summed)
    if operation.name == _CONVOLUTION:
        order = operation.settings["dimension_numbers"].rhs_spec
        return output * math.prod(shapes[1][axis] for axis in order[1:])
    return output
