"""Builds the nodes of a graph. Whatever depends only on constants is computed here and now."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .evaluation import Evaluator
from .nodes import Kind, Node, Shape, compact, kind_of

_RESULT_KINDS: dict[str, Kind] = {
    "lt": "bool",
    "le": "bool",
    "eq": "bool",
    "to_int": "int",
    "to_float": "float",
}
_DTYPES = {"float": np.float64, "int": np.int64, "bool": np.bool_}
# `f(x, number)` is `x` for each of these.
_NEUTRAL = {"max": -np.inf, "min": np.inf, "mul": 1, "and": True, "or": False}
_IDENTITIES = {"add": 0, "mul": 1, "max": -np.inf, "min": np.inf}
# Integers are 32 bits wide in C.
_LARGEST_INTEGER = 2**31 - 1


def identity(function: str, kind: Kind) -> np.generic:
    """The number from which a sum, product, maximum or minimum starts."""
    start = np.float64(_IDENTITIES[function])
    return start if kind == "float" else np.int64(np.clip(start, -_LARGEST_INTEGER, _LARGEST_INTEGER))


def constant(value: Any, kind: Kind | None = None) -> Node:
    array = np.asarray(value)
    kind = kind or kind_of(array.dtype)
    if array.dtype != _DTYPES[kind] and (kind, array.dtype) != ("float", np.float32):
        array = np.broadcast_to(compact(array).astype(_DTYPES[kind]), array.shape)
    return Node("constant", (), array.shape, kind, {"value": array})


def _node(op: str, inputs: Sequence[Node], shape: Iterable[int], kind: Kind, **options: Any) -> Node:
    node = Node(op, tuple(inputs), tuple(map(int, shape)), kind, options)
    if not node.size:
        return constant(np.zeros(node.shape), kind)
    if all(source.op == "constant" for source in inputs):
        return constant(Evaluator().compute(node, [source["value"] for source in inputs]), kind)
    return node


def apply(function: str, *operands: Node | float) -> Node:
    """`function`, element by element. A plain number takes the kind of the last node."""
    like = [operand for operand in operands if isinstance(operand, Node)][-1]
    nodes = [x if isinstance(x, Node) else constant(x, like.kind) for x in operands]
    shape = np.broadcast_shapes(*(node.shape for node in nodes))
    nodes = [broadcast(node, shape) for node in nodes]
    if function in _NEUTRAL:
        for one, other in (nodes, nodes[::-1]):
            if other.is_all(_NEUTRAL[function]):
                return one
    if function == "select" and (nodes[0].is_all(True) or nodes[0].is_all(False)):
        return nodes[1 if nodes[0].is_all(True) else 2]
    return _node("map", nodes, shape, _RESULT_KINDS.get(function, like.kind), function=function)


def convert(x: Node, kind: Kind) -> Node:
    if x.kind == kind:
        return x
    if kind == "bool":
        return apply("not", apply("eq", x, 0))
    if x.kind == "bool":
        return apply("select", x, constant(1, kind), constant(0, kind))
    return apply(f"to_{kind}", x)


def clamp(x: Node, low: Node | float, high: Node | float) -> Node:
    return apply("min", apply("max", x, low), high)


def iota(shape: Shape, axis: int) -> Node:
    """Each element's position along `axis`."""
    return broadcast(place_axes(constant(np.arange(shape[axis])), [axis], len(shape)), shape)


def reshape(x: Node, shape: Iterable[int]) -> Node:
    shape = tuple(shape)
    x = x.inputs[0] if x.op == "reshape" else x
    return x if x.shape == shape else _node("reshape", [x], shape, x.kind)


def transpose(x: Node, order: Iterable[int]) -> Node:
    order = tuple(map(int, order))
    if x.op == "transpose":
        return transpose(x.inputs[0], [x["order"][axis] for axis in order])
    shape = [x.shape[axis] for axis in order]
    moved = [axis for axis in order if x.shape[axis] != 1]
    return (
        reshape(x, shape) if moved == sorted(moved) else _node("transpose", [x], shape, x.kind, order=order)
    )


def inverse(order: Sequence[int]) -> list[int]:
    return np.argsort(order).tolist()


def place_axes(x: Node, axes: Sequence[int], ndim: int) -> Node:
    """`x` with its axes at the positions `axes` among `ndim`; the others have length 1."""
    sizes = dict(zip(axes, x.shape))
    return reshape(transpose(x, inverse(axes)), [sizes.get(axis, 1) for axis in range(ndim)])


def broadcast(x: Node, shape: Shape) -> Node:
    if x.shape == shape:
        return x
    x = reshape(x, (1,) * (len(shape) - x.ndim) + x.shape)
    x = x.inputs[0] if x.op == "broadcast" else x
    return x if x.shape == shape else _node("broadcast", [x], shape, x.kind)


def cut(x: Node, chosen: dict[int, range]) -> Node:
    """The entries `chosen[axis]` along those axes, and all of the others."""
    ranges = tuple(chosen.get(axis, range(size)) for axis, size in enumerate(x.shape))
    if ranges == tuple(map(range, x.shape)):
        return x
    return _node("slice", [x], map(len, ranges), x.kind, ranges=ranges)


def pad(x: Node, fill: Any, edges: Sequence[Sequence[int]], spacing: Sequence[int] = ()) -> Node:
    """Sets the entries `spacing[axis]` apart, then adds `(before, after)` to each axis; less than 0 cuts."""
    for axis, step in enumerate(spacing):
        if step > 1 and (size := x.shape[axis]) > 1:
            x = reshape(x, (*x.shape[: axis + 1], 1, *x.shape[axis + 1 :]))
            x = pad(x, fill, [(0, (step - 1) * (other == axis + 1)) for other in range(x.ndim)])
            x = reshape(x, (*x.shape[:axis], size * step, *x.shape[axis + 2 :]))
            x = cut(x, {axis: range((size - 1) * step + 1)})
    widths = tuple((max(int(before), 0), max(int(after), 0)) for before, after in edges)
    if any(map(any, widths)):
        shape = [size + sum(width) for size, width in zip(x.shape, widths)]
        x = _node("pad", [x], shape, x.kind, widths=widths, fill=constant(fill, x.kind)["value"])
    return cut(x, {i: range(max(-a, 0), x.shape[i] - max(-b, 0)) for i, (a, b) in enumerate(edges)})


def concatenate(parts: Sequence[Node], axis: int) -> Node:
    parts = [part for part in parts if part.shape[axis]] or parts[:1]
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return parts[0] if len(parts) == 1 else _node("concatenate", parts, shape, parts[0].kind, axis=int(axis))


def take(table: Node, rows: Node) -> Node:
    return _node("take", [table, rows], rows.shape + table.shape[1:], table.kind)


def reduce(function: str, x: Node, axes: Iterable[int]) -> Node:
    axes = tuple(sorted(map(int, axes)))
    shape = [size for axis, size in enumerate(x.shape) if axis not in axes]
    if math.prod(shape) == x.size:
        return reshape(x, shape)
    if x.kind == "bool":
        return convert(reduce(function, convert(x, "int"), axes), "bool")
    return _node("reduce", [x], shape, x.kind, function=function, axes=axes)


def matmul(a: Node, b: Node) -> Node:
    return _node("matmul", [a, b], (*a.shape[:-1], b.shape[-1]), a.kind)


def _window_options(
    x: Node, window: Shape, stride: Shape, dilation: Shape
) -> tuple[list[int], dict[str, Any]]:
    sizes = zip(x.shape[1:], window, stride, dilation)
    space = [max((size - (span - 1) * gap - 1) // step + 1, 0) for size, span, step, gap in sizes]
    options = {"window": window, "stride": stride, "dilation": dilation}
    return space, {name: tuple(map(int, values)) for name, values in options.items()}


def correlate(x: Node, kernel: Node, stride: Shape, dilation: Shape, groups: int) -> Node:
    space, options = _window_options(x, kernel.shape[:-2], stride, dilation)
    shape = (x.shape[0], *space, kernel.shape[-1])
    return _node("correlate", [x, kernel], shape, x.kind, groups=groups, **options)


def pool(function: str, x: Node, window: Shape, stride: Shape, dilation: Shape) -> Node:
    space, options = _window_options(x, window, stride, dilation)
    return _node("pool", [x], (x.shape[0], *space, x.shape[-1]), x.kind, function=function, **options)
