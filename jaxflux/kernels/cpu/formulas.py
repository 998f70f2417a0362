"""Writing a JAX function of one row as vector code, so that a formula is written once, in JAX."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from .code import ZERO, Code, Vector

# A row as its vectors, or a single number in every lane of one vector.
Row = list[Vector]

_CALLS = ("jit", "eval_jaxpr", "custom_jvp_call")
_BINARY = {
    "add": "fadd contract",
    "add_any": "fadd contract",
    "sub": "fsub contract",
    "mul": "fmul contract",
    "div": "fdiv",
    "gt": "fcmp ogt",
    "ge": "fcmp oge",
    "lt": "fcmp olt",
    "le": "fcmp ole",
    "eq": "fcmp oeq",
    "ne": "fcmp une",
}
_SAME = ("broadcast_in_dim", "convert_element_type", "copy", "reshape", "squeeze", "stop_gradient")


def _polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    return functools.reduce(lambda total, c: total * x + c, coefficients[-2::-1], coefficients[-1])


def _clipped(x: Any, low: float, high: float) -> Any:
    return jnp.where(x < low, low, jnp.where(x > high, high, x))


def _expm1_near_zero(r: Any) -> Any:
    """Taylor's series, which is exact in float32 for `|r| <= log(2) / 2`."""
    return r + r * r * _polynomial(r, [1 / math.factorial(n) for n in range(2, 8)])


def _reduced(x: Any) -> tuple[Any, Any]:
    """`n` and `r` such that `x = n log 2 + r`. The first part of log 2 is short, so its product is exact."""
    n = jnp.rint(x * (1 / math.log(2)))
    return n, x - n * 0.693359375 - n * (math.log(2) - 0.693359375)


def _exp(x: Any) -> Any:
    n, r = _reduced(_clipped(x, -88.0, 89.0))
    # In two factors, as 2 ** 128 is no float32.
    half = jnp.where(n > 0, 1.0, 0.0)
    return (1 + _expm1_near_zero(r)) * _power_of_two.bind(n - half) * (1 + half)


def _tanh(x: Any) -> Any:
    n, r = _reduced(2 * _clipped(x, -10.0, 10.0))
    expm1 = (scale := _power_of_two.bind(n)) * _expm1_near_zero(r) + (scale - 1)
    return expm1 / (expm1 + 2)


# 2 ** n, for whole numbers from -127, which gives 0, to 127.
_power_of_two = core.Primitive("power_of_two")
_power_of_two.def_abstract_eval(lambda n: n)

_IN_OTHER_TERMS: dict[str, Callable[..., Any]] = {
    "exp": _exp,
    "tanh": _tanh,
    "logistic": lambda x: 1 / (1 + _exp(-x)),
    "rsqrt": lambda x: 1 / jnp.sqrt(x),
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    # A NaN in either gives NaN.
    "max": lambda a, b: jnp.where(b != b, b, jnp.where(a < b, b, a)),
}


class Formula:
    """`function` of rows of so many numbers each; a width of None is a single number."""

    def __init__(self, function: Callable[..., Any], widths: Sequence[int | None]) -> None:
        shapes = [jax.ShapeDtypeStruct(() if width is None else (width,), jnp.float32) for width in widths]
        with jax.enable_x64(False):
            self.program = jax.make_jaxpr(function)(*shapes)

    def write(self, code: Code, arguments: Sequence[Row | None], known: dict[Any, Row] | None = None) -> Any:
        """The outputs. With None for some arguments, it writes only what doesn't depend on them, and adds
        that to `known`, so that a loop can start from there."""
        return _write(code, self.program, arguments, {} if known is None else known)


@functools.cache
def of_numbers(function: Callable[..., Any], count: int) -> Formula:
    return Formula(function, [None] * count)


def _write(code: Code, jaxpr: Any, arguments: Sequence[Row | None], known: dict[Any, Row]) -> list[Any]:
    known |= {variable: row for variable, row in zip(jaxpr.invars, arguments) if row is not None}
    known |= {v: [code.number(c)] for v, c in zip(jaxpr.constvars, jaxpr.consts)}
    read = lambda v: [code.number(v.val)] if isinstance(v, core.Literal) else known.get(v)
    for equation in jaxpr.eqns:
        inputs: list[Any] = list(map(read, equation.invars))
        if None in inputs or equation.outvars[0] in known:
            continue
        name, settings = equation.primitive.name, equation.params
        if name in _CALLS:
            outputs = _write(code, settings.get("jaxpr") or settings["call_jaxpr"], inputs, {})
        elif name in ("split", "concatenate"):
            sized = lambda variable: variable.aval.size // code.lanes
            rows = (row * sized(v) if len(row) == 1 else row for row, v in zip(inputs, equation.invars))
            vectors = itertools.chain(*rows)
            outputs = [list(itertools.islice(vectors, sized(v))) for v in equation.outvars]
        elif name in ("reduce_sum", "reduce_max"):
            outputs = [[_reduce(code, name, inputs[0], math.prod(equation.invars[0].aval.shape))]]
        else:
            lanes = zip(*(row * max(map(len, inputs)) if len(row) == 1 else row for row in inputs))
            outputs = [[_apply(code, equation, *lane) for lane in lanes]]
        known |= zip(equation.outvars, outputs)
    return list(map(read, jaxpr.outvars))


def _apply(code: Code, equation: Any, *vectors: Vector) -> Vector:
    name, first = equation.primitive.name, vectors[0]
    if name in _BINARY:
        return code.binary(_BINARY[name], *vectors)
    if name in _SAME and equation.invars[0].aval.dtype.kind == equation.outvars[0].aval.dtype.kind:
        return first
    if name in _IN_OTHER_TERMS:
        return _in_other_terms(code, name, *vectors)
    match name:
        case "convert_element_type" if equation.invars[0].aval.dtype.kind == "i":
            return first  # A whole number in a formula is a constant, and is held as a float.
        case "neg":
            return code.value(f"fneg {code.type} {first}")
        case "sqrt":
            return code.function("sqrt", first)
        case "round":
            return code.function("rint", first)
        case "integer_pow" if equation.params["y"] < 0:
            return code.binary("fdiv", code.number(1), _power(code, first, -equation.params["y"]))
        case "select_n":
            return code.select(first, vectors[2], vectors[1])
        case "integer_pow" if equation.params["y"] > 0:
            return _power(code, first, equation.params["y"])
        case "power_of_two":
            # After this addition the lowest bits hold the biased exponent.
            whole, biased = f"<{code.lanes} x i32>", code.add(first, code.number(2**23 + 127))
            bits = code.value(
                f"shl {whole} {code.value(f'bitcast {code.type} {biased} to {whole}')}, splat (i32 23)"
            )
            return code.value(f"bitcast {whole} {bits} to {code.type}")
    raise NotImplementedError(f"a kernel's formula can't hold {name}")


def _power(code: Code, x: Vector, exponent: int) -> Vector:
    return functools.reduce(functools.partial(code.binary, "fmul"), [x] * exponent)


def _in_other_terms(code: Code, name: str, *vectors: Vector) -> Vector:
    return of_numbers(_IN_OTHER_TERMS[name], len(vectors)).write(code, [[v] for v in vectors])[0][0]


def _reduce(code: Code, name: str, row: Row, width: int) -> Vector:
    """The sum or the maximum of a row, in every lane."""
    is_sum, pieces = name == "reduce_sum", code.pieces(width)
    pair = code.add if is_sum else functools.partial(_in_other_terms, code, "max")
    row = row * len(pieces) if len(row) == 1 else row
    row = [
        *row[:-1],
        code.select(code.mask(pieces[-1][1]), row[-1], ZERO if is_sum else code.number(-math.inf)),
    ]
    while len(row) > 1:
        row = [*row[2:], pair(*row[:2])]
    total = row[0]
    for level in range(code.lanes.bit_length() - 1):
        total = pair(total, code.shuffle(total, total, [lane ^ (1 << level) for lane in range(code.lanes)]))
    return total
