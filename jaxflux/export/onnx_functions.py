"""Functions that ONNX lacks, or that its runtimes get right only near 1, in terms of those that it has."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from .onnx_tensors import Builder


class Value:
    """A tensor of floats, on which Python's arithmetic writes ONNX's operators."""

    def __init__(self, builder: Builder, name: str) -> None:
        self.builder, self.name = builder, name

    def call(self, operator: str, *operands: Any) -> Value:
        names = (x.name if isinstance(x, Value) else self.builder.weight(x, "float") for x in operands)
        return Value(self.builder, self.builder.emit(operator, *names))

    def __add__(self, other: Any) -> Value:
        return self.call("Add", self, other)

    def __sub__(self, other: Any) -> Value:
        return self.call("Sub", self, other)

    def __mul__(self, other: Any) -> Value:
        return self.call("Mul", self, other)

    def __truediv__(self, other: Any) -> Value:
        return self.call("Div", self, other)

    def __rtruediv__(self, other: Any) -> Value:
        return self.call("Div", other, self)

    def of(self, operator: str) -> Value:
        return self.call(operator, self)

    def choose(self, limit: float, below: Any, otherwise: Any) -> Value:
        return self.call("Where", self.call("Less", self, limit), below, otherwise)


def _near_zero(x: Value, u: Value, careful: Value, plain: Value) -> Value:
    """Kahan's way: where `u` is near 1, its rounding cancels between `u - 1` and `log(u)`."""
    return x.of("Abs").choose(0.5, x.call("Where", x.call("Equal", u, 1), x, careful), plain)


def _log1p(x: Value) -> Value:
    log = (u := x + 1).of("Log")
    return _near_zero(x, u, x * (log / (u - 1)), log)


def _expm1(x: Value) -> Value:
    less = (u := x.of("Exp")) - 1
    return _near_zero(x, u, x * (less / u.of("Log")), less)


def _sigmoid(x: Value) -> Value:
    return 1 / (x.of("Neg").of("Exp") + 1)


@functools.cache
def _series(degree: int) -> list[float]:
    """`exp(x²) erfc(x) / t` is smooth in `t = 2 / (2 + x)`. This is its Chebyshev series in `2t - 1`."""
    return np.polynomial.chebyshev.chebinterpolate(
        lambda s: special.erfcx(4 / (s + 1) - 2) * 2 / (s + 1), degree
    ).tolist()


def _erfc(x: Value) -> Value:
    t = 2 / (x.of("Abs") + 2)
    twice, (first, *middle, last) = t * 4 - 2, _series(11 if x.builder.real == np.float32 else 26)
    # Clenshaw's recurrence.
    later: Any = 0
    now: Any = last
    for coefficient in middle[::-1]:
        now, later = twice * now - later + coefficient, now
    tail = (twice * now * 0.5 - later + first) * t * (x * x).of("Neg").of("Exp")
    return x.choose(0, tail.of("Neg") + 2, tail)


FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    "log1p": _log1p,
    "expm1": _expm1,
    "sigmoid": _sigmoid,
    "erfc": _erfc,
}
