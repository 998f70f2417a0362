"""Matrix products.

XLA's fast CPU library takes the right side of a product in either order, but the left only as it is
stored. A weight's gradient, `x.T @ y`, misses it; each form here is arranged so that all three products hit.
"""

import functools
import math
import operator

import jax
import jax.numpy as jnp

from ..activation_functions import identity
from .bilinear import Bilinear, stored
from .choice import is_tuned
from .layout import Activation, activate, add_bias

# A weight of at most so many numbers is applied as sums of rows, which fuse with what is round them.
_FEW_WEIGHTS = 16
# A layer that is wider on both sides would spend more on transposing its weights than it gains.
_NARROW = 128


def affine(
    x: jax.Array, weight: jax.Array, bias: jax.Array | None = None, activation: Activation = identity
) -> jax.Array:
    """`activation(x @ weight + bias)`, on the last axis of `x`."""
    if not is_tuned(x, weight):
        return activation(add_bias(jnp.tensordot(x, weight, 1), bias))
    inputs, outputs = weight.shape
    rows = x.size // inputs
    if x.ndim == 2 and _suits_features_first(rows, inputs, outputs):
        y = FeaturesFirst((inputs, rows), weight.shape, (outputs, rows))(x.T, weight)
        return activate(add_bias(y, bias, 0), activation, jnp.transpose)
    return activation(add_bias(matmul(x.reshape(rows, inputs), weight), bias).reshape(*x.shape[:-1], outputs))


def _suits_features_first(rows: int, inputs: int, outputs: int) -> bool:
    # Many long rows that shrink to a few outputs are raw data, which is best read in the order that it has.
    funnels = rows >= 1024 and inputs >= 8 * outputs
    mostly_activations = rows >= 4 and rows * (inputs + outputs) > inputs * outputs
    return mostly_activations and min(inputs, outputs) <= _NARROW and not funnels


def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a @ b`, for matrices with the same leading axes."""
    return RowsFirst(a.shape, b.shape, (*a.shape[:-1], b.shape[-1]))(a, b) if is_tuned(a, b) else a @ b


class RowsFirst(Bilinear):
    """`x` is `(rows, in)`: for weights larger than the activations, which then stay untransposed."""

    def output(self, x: jax.Array, w: jax.Array) -> jax.Array:
        return x @ w

    def input_gradient(self, w: jax.Array, y: jax.Array) -> jax.Array:
        return y @ w.mT

    def weight_gradient(self, x: jax.Array, y: jax.Array) -> jax.Array:
        moves_less = x.size <= y.size + math.prod(self.w_shape)
        return stored(x.mT) @ y if moves_less else stored(stored(y.mT) @ x).mT


class FeaturesFirst(Bilinear):
    """`x` is `(in, rows)`: for activations larger than the weights. Loops then run along the rows."""

    def output(self, x: jax.Array, w: jax.Array) -> jax.Array:
        return _sum_of_rows(w.T, x) if w.size <= _FEW_WEIGHTS else stored(w.T) @ x

    def input_gradient(self, w: jax.Array, y: jax.Array) -> jax.Array:
        return _sum_of_rows(w, y) if w.size <= _FEW_WEIGHTS else w @ stored(y)

    def weight_gradient(self, x: jax.Array, y: jax.Array) -> jax.Array:
        if len(x) * len(y) <= _FEW_WEIGHTS:
            return (x[:, None] * y[None]).sum(-1)
        return stored(stored(y) @ x.T).T


def _sum_of_rows(a: jax.Array, b: jax.Array) -> jax.Array:
    return functools.reduce(operator.add, (a[:, i, None] * b[None, i] for i in range(len(b))))
