"""Products of an input `x` and a weight `w`, which give `y`; and a bias and an activation after them.

`y(x, w)` and its gradients `x(y, w)` and `w(x, y)` are each linear in both arguments, and the derivatives of
any of the three are the three again. So they have their kernels in every mode and to every order.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ..activation_functions import identity, relu, sigmoid, tanh
from .cpu.calls import Shape, Target
from .cpu.products import Layout, Slides, multiply
from .cpu.rows import RowFormula
from .layout import Activation, add_bias
from .operation import Arrays, Operation, WithGradient
from .rows import OverRows, activated

X, W, Y = range(3)
_OPERANDS = {Y: (X, W), X: (Y, W), W: (X, Y)}

# Activations whose gradient follows from their output, so that a kernel need keep nothing else.
_GRADIENTS: dict[Any, Callable[[Any, Any], Any]] = {
    identity: lambda y, dy: dy,
    relu: lambda y, dy: jnp.where(y > 0, dy, 0.0),
    sigmoid: lambda y, dy: dy * y * (1 - y),
    tanh: lambda y, dy: dy * (1 + y) * (1 - y),
}


@dataclasses.dataclass(frozen=True)
class Einsum:
    """How `x`, `w` and `y` are related: by a letter for each axis, where each result sums over just one."""

    layouts: tuple[Layout, Layout, Layout]

    def shape(self, array: int) -> Shape:
        return self.layouts[array].shape

    def slides(self, result: int) -> Slides:
        return ()

    def plain(self, result: int, a: jax.Array, b: jax.Array) -> jax.Array:
        first, second = (self.layouts[array].letters for array in _OPERANDS[result])
        return jnp.einsum(f"{first},{second}->{self.layouts[result].letters}", a, b)


@dataclasses.dataclass(frozen=True)
class Product(Operation):
    form: Einsum
    result: int = Y

    @property
    def maps_in_turn(self) -> bool:  # type: ignore[override]
        return bool(self.form.slides(Y))

    @property
    def layouts(self) -> tuple[Layout, ...]:
        return tuple(self.form.layouts[array] for array in (self.result, *_OPERANDS[self.result]))

    def shapes(self, *shapes: Shape) -> list[Shape]:
        return [self.form.shape(self.result)]

    def plain(self, *arrays: Any) -> Arrays:
        return [self.form.plain(self.result, *arrays)]

    def native(self, target: Target, *arrays: Any) -> Arrays:
        return [multiply(target, list(arrays), self.layouts, self.form.slides(self.result), self.shapes()[0])]

    def jvp(self, primals: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        pairs = (tangents[0], primals[1]), (primals[0], tangents[1])
        terms = [self(a, b)[0] for a, b in pairs if a is not None and b is not None]
        return self(*primals), [sum(terms[1:], terms[0])]

    def transpose(self, cotangents: Arrays, arrays: Arrays) -> Arrays:
        return self.gradients(arrays, cotangents[0], [array is None for array in arrays])

    def gradients(self, arrays: Arrays, cotangent: jax.Array, wanted: Sequence[bool]) -> Arrays:
        known = dict(zip(_OPERANDS[self.result], arrays)) | {self.result: cotangent}
        toward = lambda array: dataclasses.replace(self, result=array)(*map(known.get, _OPERANDS[array]))[0]
        return [toward(array) if wants else None for array, wants in zip(_OPERANDS[self.result], wanted)]


def finished(product: Product, a: Any, b: Any, bias: Any, activation: Activation) -> jax.Array:
    """`activation(product(a, b) + bias)`, in one kernel where that can be."""
    is_fused = any(activation is known for known in _GRADIENTS)
    if product.target is None or not is_fused or (bias is None and activation is identity):
        return activated(product(a, b)[0], bias, activation)
    return _Finished(product.target, product, activation)(a, b, *[bias] * (bias is not None))[0]


@dataclasses.dataclass(frozen=True)
class _Finished(WithGradient):
    product: Product
    activation: Activation

    def shapes(self, *shapes: Shape) -> list[Shape]:
        return self.product.shapes()

    def plain(self, *arrays: Any) -> Arrays:
        return [self.activation(add_bias(self.product(*arrays[:2])[0], *arrays[2:]))]

    def native(self, target: Target, *arrays: Any) -> Arrays:
        product, (shape,), (letters, sizes) = self.product, self.shapes(), self.product.layouts[0]
        # The last axis of the result may be several letters, as groups and their channels are.
        first = min(i for i in range(1, len(sizes)) if math.prod(sizes[i:]) == shape[-1])
        layouts = (*product.layouts, Layout(letters[first:], sizes[first:]))[: 1 + len(arrays)]
        return [
            multiply(
                target, list(arrays), layouts, product.form.slides(product.result), shape, self.activation
            )
        ]

    def gradients(
        self, inputs: Arrays, outputs: Arrays, cotangents: Arrays, wanted: Sequence[bool]
    ) -> Arrays:
        [cotangent], sums = cotangents, len(inputs) - 2
        if self.activation is identity:
            of_bias = OverRows(self.target, RowFormula(_sum, (1,), (), 1))(cotangent)
        else:
            formula = RowFormula(_gradient_and_its_sum(self.activation, sums), (1, 1), (1,), sums)
            cotangent, *of_bias = OverRows(self.target, formula)(*outputs, cotangent)
        return [*self.product.gradients(inputs[:2], cotangent, wanted), *of_bias]


def _sum(row: Any) -> list[Any]:
    return [row]


@functools.cache
def _gradient_and_its_sum(activation: Activation, sums: int) -> Callable[..., Any]:
    return lambda y, dy: [_GRADIENTS[activation](y, dy)] * (1 + sums)
