"""The graph's element-wise functions in SymPy, in forms that stay small and finite."""

import operator
from collections.abc import Callable
from typing import Any

import sympy
from sympy.functions.elementary.piecewise import ExprCondPair


# SymPy's printers find these classes by their names.
class exp(sympy.exp):
    """Stays whole. SymPy's own turns `exp(x + 1000)` into `2e434 * exp(x)`, which overflows."""

    @classmethod
    def eval(cls, argument: Any) -> Any:
        return sympy.exp(argument) if argument.is_number else None

    def as_base_exp(self) -> tuple[Any, Any]:
        return self, sympy.S.One


class Piecewise(sympy.Piecewise):
    """Stays nested. SymPy's own lists every combination of the cases inside a condition."""

    def __new__(cls, *cases: Any, **_: Any) -> Any:
        cases = tuple(tuple(map(sympy.sympify, case)) for case in cases if case[1] != sympy.false)
        if cases[0][1] == sympy.true or len({value for value, _ in cases}) == 1:
            return cases[0][0]
        return sympy.Basic.__new__(cls, *(sympy.Basic.__new__(ExprCondPair, *case) for case in cases))


class _Extreme:
    """Compares only numbers, and has cases as its derivative: `lambdify` can't nest SymPy's `Heaviside`."""

    pick: Any
    reaches: Any
    args: Any

    def __new__(cls, *arguments: Any, **_: Any) -> Any:
        arguments = tuple(map(sympy.sympify, arguments))
        numbers = [x for x in arguments if x.is_Number]
        if sympy.nan in numbers:
            return sympy.nan
        kept = [cls.pick(numbers)] if numbers else []
        kept += dict.fromkeys(x for x in arguments if not x.is_Number)
        return kept[0] if len(kept) == 1 else super().__new__(cls, *kept, evaluate=False)  # type: ignore[call-arg]

    def _eval_derivative(self, symbol: Any) -> Any:
        # On a tie a number wins, which gives `relu` the slope 0 that it has in JAX.
        *others, last = sorted(self.args, key=lambda x: not x.is_Number)
        rival = last if len(others) == 1 else self
        cases = [(x.diff(symbol), self.reaches(x, rival, evaluate=False)) for x in others]
        return Piecewise(*cases, (last.diff(symbol), True))


class Max(_Extreme, sympy.Max):
    pick, reaches = max, sympy.Ge


class Min(_Extreme, sympy.Min):
    pick, reaches = min, sympy.Le


def _unevaluated(function: Any) -> Callable[..., Any]:
    """SymPy would otherwise spend most of its time on trying to prove things about the arguments."""
    return lambda *arguments: function(*arguments, evaluate=False)


def _select(condition: Any, a: Any, b: Any) -> Any:
    return Piecewise((a, condition), (b, True))


_less, _at_most, _tanh = map(_unevaluated, (sympy.Lt, sympy.Le, sympy.tanh))
_SAME_NAME = """sqrt log erf erfc floor sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh"""
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: _unevaluated(getattr(sympy, name)) for name in _SAME_NAME.split()},
    "add": sympy.Add,
    "sub": operator.sub,
    "mul": sympy.Mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "pow": sympy.Pow,
    "exp": exp,
    "ceil": _unevaluated(sympy.ceiling),
    "max": Max,
    "min": Min,
    "lt": _less,
    "le": _at_most,
    "and": sympy.And,
    "or": sympy.Or,
    "select": _select,
    "not": sympy.Not,
    "to_float": lambda x: x,
    "eq": lambda a, b: sympy.true if a == b else sympy.Eq(a, b, evaluate=False),
    "expm1": lambda x: exp(x) - 1,
    "log1p": lambda x: sympy.log(1 + x, evaluate=False),
    # These forms have plain derivatives, and neither they nor their derivatives overflow.
    "abs": lambda x: _select(_less(0, x), x, -x),
    "sign": lambda x: Piecewise((1, _less(0, x)), (-1, _less(x, 0)), (0, True)),
    "sigmoid": lambda x: (1 + _tanh(x / 2)) / 2,
}
