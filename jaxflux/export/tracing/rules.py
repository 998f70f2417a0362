"""The graph's form of each JAX operation. A rule takes the operands and options, and gives the outputs."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax

from ..graph import building as build
from ..graph.building import apply
from ..graph.nodes import Node, Shape, current_origin, is_plain, kind_of
from . import array_rules

Rule = Callable[..., Any]

_SAME_NAME = (
    *("add", "sub", "mul", "neg", "abs", "sign", "floor", "ceil", "sqrt", "exp", "expm1", "log", "log1p"),
    *(
        "sin",
        "cos",
        "tan",
        "asin",
        "acos",
        "atan",
        "atan2",
        "sinh",
        "cosh",
        "tanh",
        "asinh",
        "acosh",
        "atanh",
    ),
    *("erf", "erfc"),
)
_FOLDS = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "or": "max", "and": "min"}


def _elementwise(function: str) -> Rule:
    return lambda *operands, **_: apply(function, *operands)


def _logical(function: str) -> Rule:
    def rule(*operands: Node, **_: Any) -> Node:
        if operands[0].kind != "bool":
            raise current_origin.get().refusal("on the bits of integers")
        return apply("not", _compare("eq", *operands)) if function == "xor" else apply(function, *operands)

    return rule


def _compare(function: str, *operands: Node) -> Node:
    return apply(function, *(build.convert(x, "int") if x.kind == "bool" else x for x in operands))


def _sorts_no_later(a: Node, b: Node) -> Node:
    """The comparison of a search in a table, for which NaN comes last."""
    at_most = _compare("le", a, b)
    return apply("or", at_most, apply("not", apply("eq", b, b))) if b.kind == "float" else at_most


def _extreme(function: str, a: Node, b: Node) -> Node:
    return apply({"max": "or", "min": "and"}[function] if a.kind == "bool" else function, a, b)


def _divide(a: Node, b: Node, **_: Any) -> Node:
    if a.kind == "float":
        return apply("div", a, b)
    # As in XLA, an integer divided by zero is -1. In C it would end the program.
    by_zero = apply("eq", b, 0)
    return apply("select", by_zero, -1, apply("quotient", a, apply("select", by_zero, 1, b)))


def _remainder(a: Node, b: Node) -> Node:
    return apply("fmod", a, b) if a.kind == "float" else apply("sub", a, apply("mul", _divide(a, b), b))


def _integer_power(x: Node, y: int) -> Node:
    if y < 0:
        return apply("div", 1, _integer_power(x, -y))
    if y < 2:
        return x if y else build.broadcast(build.constant(1, x.kind), x.shape)
    half = _integer_power(x, y // 2)
    return apply("mul", apply("mul", half, half), x if y % 2 else 1)


def _round(x: Node, rounding_method: Any) -> Node:
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return apply("rint", x)
    fraction = apply("fmod", x, 1)
    away = build.convert(apply("le", 0.5, apply("abs", fraction)), "float")
    return apply("add", apply("sub", x, fraction), apply("mul", apply("sign", x), away))


def _convert(x: Node, new_dtype: Any, **_: Any) -> Node:
    if not is_plain(new_dtype) and x.kind != "bool":
        raise current_origin.get().refusal(f"where it gives {new_dtype}")
    return build.convert(x, kind_of(new_dtype))


def select(which: Node, *cases: Node) -> Node:
    if which.kind == "bool":
        return apply("select", which, *cases[::-1]) if len(cases) > 1 else cases[0]
    chosen = cases[0]
    for number, case in enumerate(cases[1:], 1):
        chosen = apply("select", apply("eq", which, number), case, chosen)
    return chosen


def _slice(x: Node, start_indices: Shape, limit_indices: Shape, strides: Shape | None) -> Node:
    return build.cut(x, dict(enumerate(map(range, start_indices, limit_indices, strides or [1] * x.ndim))))


def _split(x: Node, sizes: Shape, axis: int) -> list[Node]:
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [build.cut(x, {axis: range(start, stop)}) for start, stop in bounds]


def _squeeze(x: Node, dimensions: Shape) -> Node:
    return build.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dimensions])


def _stack(*parts: Node, axis: int) -> Node:
    return build.concatenate([build.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts], axis)


def _tile(x: Node, reps: Shape) -> Node:
    spread = build.place_axes(x, range(1, 2 * x.ndim, 2), 2 * x.ndim)
    spread = build.broadcast(spread, tuple(itertools.chain(*zip(reps, x.shape))))
    return build.reshape(spread, np.multiply(reps, x.shape).tolist())


def _pad(x: Node, fill: Node, padding_config: Any) -> Node:
    edges, spacing = [entry[:2] for entry in padding_config], [entry[2] + 1 for entry in padding_config]
    if fill.op == "constant":
        return build.pad(x, fill["value"], edges, spacing)
    inside = build.pad(build.constant(np.ones(x.shape, bool)), False, edges, spacing)
    return apply("select", inside, build.pad(x, 0, edges, spacing), fill)


def _fixed(indices: Node) -> np.ndarray:
    if indices.op != "constant":
        raise current_origin.get().refusal("with positions that depend on the input")
    return indices["value"].astype(np.int32)


def _scatter(x: Node, indices: Node, updates: Node, **options: Any) -> Node:
    arguments = lambda old, new: (old, _fixed(indices), new)
    return array_rules.overwrite(lax.scatter_p, x, updates, arguments, options)


def _scatter_add(x: Node, indices: Node, updates: Node, dimension_numbers: Any, mode: Any, **_: Any) -> Node:
    return array_rules.add_at(x, _fixed(indices), updates, dimension_numbers, mode)


def _update_slice(x: Node, updates: Node, *starts: Node) -> Node:
    arguments = lambda old, new: (old, new, *map(_fixed, starts))
    return array_rules.overwrite(lax.dynamic_update_slice_p, x, updates, arguments, {})


def _reduce(function: str, x: Node, axes: Shape, **_: Any) -> Node:
    return build.reduce(function, x, axes)


def _reshape(x: Node, new_sizes: Shape, dimensions: Shape | None, **_: Any) -> Node:
    return build.reshape(x if dimensions is None else build.transpose(x, dimensions), new_sizes)


def _broadcast(x: Node, shape: Shape, broadcast_dimensions: Shape, **_: Any) -> Node:
    return build.broadcast(build.place_axes(x, broadcast_dimensions, len(shape)), shape)


RULES: dict[str, Rule] = {
    **{name: _elementwise(name) for name in _SAME_NAME},
    **{name: _logical(name) for name in ("and", "or", "not", "xor")},
    **{name: functools.partial(_compare, name) for name in ("lt", "le", "eq")},
    **{name: functools.partial(_extreme, name) for name in ("max", "min")},
    **dict.fromkeys(
        ("copy", "stop_gradient", "name", "device_put", "optimization_barrier", "sharding_constraint"),
        lambda *operands, **_: operands,
    ),
    "add_any": _elementwise("add"),
    "logistic": _elementwise("sigmoid"),
    "le_to": _sorts_no_later,
    "lt_to": lambda a, b: apply("not", _sorts_no_later(b, a)),
    "gt": lambda a, b: _compare("lt", b, a),
    "ge": lambda a, b: _compare("le", b, a),
    "ne": lambda a, b: apply("not", _compare("eq", a, b)),
    "div": _divide,
    "rem": _remainder,
    "round": _round,
    "pow": lambda a, b: apply("pow", a, build.convert(b, "float")),
    "integer_pow": _integer_power,
    "square": lambda x: apply("mul", x, x),
    "rsqrt": lambda x, **_: apply("div", 1, apply("sqrt", x)),
    "cbrt": lambda x, **_: apply("mul", apply("sign", x), apply("pow", apply("abs", x), 1 / 3)),
    "exp2": lambda x, **_: apply("pow", 2, x),
    "log2": lambda x, **_: apply("div", apply("log", x), np.log(2)),
    "one_minus_square": lambda x, **_: apply("mul", apply("sub", 1, x), apply("add", 1, x)),
    **dict.fromkeys(("fma", "fmuladd"), lambda a, b, c, **_: apply("add", apply("mul", a, b), c)),
    "is_finite": lambda x: apply("lt", apply("abs", x), np.inf),
    "clamp": lambda low, x, high: build.clamp(x, low, high),
    "select_n": select,
    "convert_element_type": _convert,
    "iota": lambda dtype, shape, dimension, **_: build.convert(build.iota(shape, dimension), kind_of(dtype)),
    "reshape": _reshape,
    "squeeze": _squeeze,
    "broadcast_in_dim": _broadcast,
    "transpose": lambda x, permutation: build.transpose(x, permutation),
    "rev": lambda x, dimensions: build.cut(x, {axis: range(x.shape[axis])[::-1] for axis in dimensions}),
    "slice": _slice,
    "split": _split,
    "unstack": lambda x, axis: [_squeeze(part, (axis,)) for part in _split(x, (1,) * x.shape[axis], axis)],
    "concatenate": lambda *parts, dimension: build.concatenate(parts, dimension),
    "stack": _stack,
    "tile": _tile,
    "pad": _pad,
    "gather": array_rules.gather,
    "dynamic_slice": array_rules.dynamic_slice,
    "scatter": _scatter,
    "scatter-add": _scatter_add,
    "dynamic_update_slice": _update_slice,
    "dot_general": array_rules.dot_general,
    "conv_general_dilated": array_rules.convolution,
    **{f"reduce_{name}": functools.partial(_reduce, function) for name, function in _FOLDS.items()},
    **{f"arg{name}": functools.partial(array_rules.position_of, name) for name in ("max", "min")},
    **{
        f"cum{name}": functools.partial(array_rules.cumulative, _FOLDS[name])
        for name in ("sum", "prod", "max", "min")
    },
    **{
        f"reduce_window_{name}": functools.partial(array_rules.reduce_window, _FOLDS[name])
        for name in ("sum", "max", "min")
    },
}
