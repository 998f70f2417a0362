"""Formulas that treat each row by itself, where a row is the last axis, and their gradients."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from ..activation_functions import gelu, identity, leakyrelu, relu, sigmoid, swish, tanh
from .choice import ONE_KERNEL, target_for
from .cpu.calls import Shape, Target
from .cpu.rows import RowFormula, over_rows
from .layout import Activation, activate, add_bias
from .operation import Arrays, Operation, WithGradient

# A formula that sums along its row is written out for the whole row, which may be so many vectors long.
_WIDEST_WHOLE = 64


def is_formula(activation: Activation) -> bool:
    """Whether a kernel can hold the activation and its gradient."""
    return any(activation is known for known in (identity, relu, leakyrelu, sigmoid, tanh, gelu, swish))


def target_for_rows(x: jax.Array, *others: Any, is_whole: bool = False) -> Target | None:
    if (target := target_for(x, *others)) is None or x.size <= ONE_KERNEL:
        return None
    return None if is_whole and x.shape[-1] > _WIDEST_WHOLE * target.host.lanes else target


@dataclasses.dataclass(frozen=True)
class OverRows(Operation):
    formula: RowFormula

    def shapes(self, *shapes: Shape) -> list[Shape]:
        return self.formula.shapes(shapes[0])

    def plain(self, *arrays: Any) -> Arrays:
        function, read, written = self.formula[:3]
        of_rows, axes = lambda *rows: list(function(*rows, *arrays[len(read) :])), range(arrays[0].ndim - 1)
        for _ in axes:
            of_rows = jax.vmap(of_rows)
        return [a if i < len(written) else a.sum(axes) for i, a in enumerate(of_rows(*arrays[: len(read)]))]

    def native(self, target: Target, *arrays: Any) -> Arrays:
        return over_rows(target, self.formula, list(arrays))


@dataclasses.dataclass(frozen=True)
class RowFunction(OverRows, WithGradient):
    """A formula that gives one row. Its gradients are computed from the inputs again, in one pass."""

    def gradients(
        self, inputs: Arrays, outputs: Arrays, cotangents: Arrays, wanted: Sequence[bool]
    ) -> Arrays:
        function, read, written, _, is_whole = self.formula
        back = RowFormula(_pulled_back(function), written + read, read, len(inputs) - len(read), is_whole)
        return OverRows(self.target, back)(*cotangents, *inputs)


@functools.lru_cache(maxsize=256)
def _pulled_back(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda dy, *arrays: jax.vjp(function, *arrays)[1]([dy])


def of_one_row(target: Target, function: Callable[..., Any], is_whole: bool = False) -> RowFunction:
    """For `function(row, *vectors)`, which gives a row as wide."""
    return RowFunction(target, RowFormula(_listed(function), (1,), (1,), 0, is_whole))


@functools.lru_cache(maxsize=256)
def _listed(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arrays: [function(*arrays)]


def activated(x: jax.Array, bias: jax.Array | None, activation: Activation) -> jax.Array:
    """`activation(x + bias)`. XLA is slow at the sum that is a bias's gradient."""
    if bias is None or (target := target_for_rows(x, bias)) is None:
        return activate(add_bias(x, bias), activation)
    inside = activation if is_formula(activation) else identity
    [y] = of_one_row(target, _after_bias(inside))(x, bias)
    return y if inside is activation else activate(y, activation)


@functools.cache
def _after_bias(activation: Activation) -> Callable[..., Any]:
    return lambda x, bias: activation(x + bias)
