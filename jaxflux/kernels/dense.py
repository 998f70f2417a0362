"""Matrix products: our kernels for all but the tiny ones, which XLA can fuse with what is round them."""

import dataclasses
import functools
import math
import operator

import jax
import jax.numpy as jnp

from ..activation_functions import identity
from .choice import is_tiny, is_tuned, target_for
from .cpu.products import Layout
from .layout import Activation, activate, add_bias
from .products import Einsum, Product, W, X, finished

# A weight of so few numbers is applied as sums of rows.
_FEW_WEIGHTS = 16


def affine(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None = None,
    activation: Activation = identity,
) -> jax.Array:
    """`activation(x @ weight + bias)`, on the last axis of `x`."""
    if not is_tuned(x, weight, bias):
        return activation(add_bias(jnp.tensordot(x, weight, 1), bias))
    (inputs, outputs), rows = weight.shape, math.prod(x.shape[:-1])
    stays = is_tiny(rows * weight.size)
    if x.ndim == 2 and stays and rows >= 4 and rows * (inputs + outputs) > weight.size:
        form: Einsum = _FeaturesFirst(_layouts("ir,io->or", (inputs, rows), weight.shape))
        return activate(add_bias(Product(None, form)(x.T, weight)[0], bias, 0), activation, jnp.transpose)
    if stays or (target := target_for(x)) is None:
        return activate(add_bias(jnp.tensordot(x, weight, 1), bias), activation)
    form = _Rows(_layouts("ri,io->ro", (rows, inputs), weight.shape), x.shape[:-1])
    return finished(Product(target, form), x, weight, bias, activation)


def einsum(formula: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """`jnp.einsum`, for a formula in which each of the three arrays lacks just one letter."""
    if (target := target_for(a, b)) is None:
        return jnp.einsum(formula, a, b)
    layouts = _layouts(formula, a.shape, b.shape)
    sizes = {letter: size for layout in layouts for letter, size in zip(*layout)}
    if is_tiny(math.prod(sizes.values())):
        return jnp.einsum(formula, a, b)
    return Product(target, Einsum(layouts))(a, b)[0]


def _layouts(formula: str, *shapes: tuple[int, ...]) -> tuple[Layout, Layout, Layout]:
    first, second, result = formula.replace("->", ",").split(",")
    sizes = dict(zip(first + second, shapes[0] + shapes[1]))
    return (
        Layout(first, shapes[0]),
        Layout(second, shapes[1]),
        Layout(result, tuple(map(sizes.__getitem__, result))),
    )


@dataclasses.dataclass(frozen=True)
class _Rows(Einsum):
    """The rows of `x` and `y` keep their `leading` axes, which saves XLA a reshape on each side."""

    leading: tuple[int, ...]

    def shape(self, array: int) -> tuple[int, ...]:
        return self.layouts[W].shape if array == W else (*self.leading, self.layouts[array].shape[-1])

    def plain(self, result: int, a: jax.Array, b: jax.Array) -> jax.Array:
        return (
            super()
            .plain(result, a.reshape(-1, a.shape[-1]), b.reshape(-1, b.shape[-1]))
            .reshape(self.shape(result))
        )


class _FeaturesFirst(Einsum):
    """`x` is `(in, rows)`, so that XLA's loops run along the rows. Between two such layers it stays so."""

    def plain(self, result: int, a: jax.Array, b: jax.Array) -> jax.Array:
        if math.prod(self.shape(W)) > _FEW_WEIGHTS:
            return super().plain(result, a, b)
        if result == W:
            return (a[:, None] * b[None]).sum(-1)
        weight = b if result == X else b.T
        return functools.reduce(operator.add, (weight[:, i, None] * a[None, i] for i in range(len(a))))
