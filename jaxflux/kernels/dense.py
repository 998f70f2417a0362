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
from .bilinear import Bilinear
from .choice import is_tuned
from .hints import gradient_rearranged, rearranged, stored
from .layout import Activation, activate, add_bias

# A weight of so few numbers, or inputs, is applied as sums of rows, which fuse with what is round them.
_FEW_WEIGHTS, _FEW_INPUTS = 16, 4
# A layer that is wider on both sides would spend more on transposing its weights than it gains.
_NARROW = 128
_VECTOR, _WORTH_TWO_ROWS = 16, 2048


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
        return activate(gradient_rearranged(add_bias(y, bias, 0)), activation, jnp.transpose)
    return activation(add_bias(matmul(x.reshape(rows, inputs), weight), bias).reshape(*x.shape[:-1], outputs))


def is_tall(shape: tuple[int, ...]) -> bool:
    """Whether a weight narrows eightfold to a few outputs. Its gradient then comes out transposed."""
    return len(shape) == 2 and 8 * shape[1] <= shape[0] and shape[1] <= 2 * _VECTOR


def _suits_features_first(rows: int, inputs: int, outputs: int) -> bool:
    if rows < 4 or min(inputs, outputs) > _NARROW:
        return False
    # Long rows that shrink to whole vectors are mostly raw data, which is best read in the order it has.
    if inputs >= 8 * outputs:
        return outputs < _VECTOR
    return rows * (inputs + outputs) > inputs * outputs


def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a @ b`, for matrices with the same leading axes."""
    return RowsFirst(a.shape, b.shape, (*a.shape[:-1], b.shape[-1]))(a, b) if is_tuned(a, b) else a @ b


def rows_times(rows: jax.Array, matrix: jax.Array) -> jax.Array:
    """`rows @ matrix`. From JAX 0.12 on, a single row is a scalar loop, ten times as slow as two rows."""
    is_single = matrix.ndim == 2 and rows.size == len(matrix) and matrix.size >= _WORTH_TWO_ROWS
    if not (is_single and jax.__version_info__ >= (0, 12) and is_tuned(rows, matrix)):
        return rows @ matrix
    twice = stored(jnp.broadcast_to(rows.reshape(1, -1), (2, len(matrix))))
    return stored(twice @ matrix)[0].reshape(*rows.shape[:-1], -1)


def weigh(w: jax.Array, x: jax.Array) -> jax.Array:
    """`w @ x`, where `x` has very many columns."""
    return WeightFirst(x.shape, w.shape, (*w.shape[:-1], x.shape[-1]))(x, w)


class RowsFirst(Bilinear):
    """`x` is `(rows, in)`: for weights larger than the activations, which then stay untransposed."""

    weight_formula = "...ri,...ro->...io"

    def output(self, x: jax.Array, w: jax.Array) -> jax.Array:
        return rows_times(stored(x), w)

    def input_gradient(self, w: jax.Array, y: jax.Array) -> jax.Array:
        return rows_times(stored(y), w.mT)

    def weight_gradient(self, x: jax.Array, y: jax.Array) -> jax.Array:
        x, y = stored(x), stored(y)
        moves_less = x.size <= y.size + math.prod(self.w_shape) and y.shape[-1] >= min(_VECTOR, x.shape[-1])
        if moves_less and not is_tall(self.w_shape):
            return stored(stored(x.mT) @ y)
        return _turned_back(stored(y.mT) @ x)


class FeaturesFirst(Bilinear):
    """`x` is `(in, rows)`: for activations larger than the weights. Loops then run along the rows."""

    weight_formula = "ir,or->io"

    def output(self, x: jax.Array, w: jax.Array) -> jax.Array:
        if w.size <= _FEW_WEIGHTS:
            return _sum_of_rows(w.T, x)
        return _sum_of_rows(w.T, rearranged(x)) if len(x) <= _FEW_INPUTS else stored(w.T) @ x

    def input_gradient(self, w: jax.Array, y: jax.Array) -> jax.Array:
        return _sum_of_rows(w, y) if w.size <= _FEW_WEIGHTS else stored(w) @ stored(y)

    def weight_gradient(self, x: jax.Array, y: jax.Array) -> jax.Array:
        if len(x) * len(y) <= _FEW_WEIGHTS:
            return (x[:, None] * y[None]).sum(-1)
        if len(x) < 2 * len(y) < 4 * len(x):
            return stored(x) @ stored(y).T
        return _turned_back(stored(y) @ x.T)


class WeightFirst(Bilinear):
    """`x` is `(in, columns)`, and `w` is `(out, in)`."""

    weight_formula = "...ic,...oc->...oi"

    def output(self, x: jax.Array, w: jax.Array) -> jax.Array:
        return w @ x

    def input_gradient(self, w: jax.Array, y: jax.Array) -> jax.Array:
        return stored(w.mT) @ stored(y)

    def weight_gradient(self, x: jax.Array, y: jax.Array) -> jax.Array:
        # The right side is copied, so it had better be the smaller.
        return stored(y) @ x.mT if y.shape[-2] >= x.shape[-2] else stored(x @ stored(y).mT).mT


def _turned_back(gradient: jax.Array) -> jax.Array:
    """The training loop holds a tall weight transposed, so that one's transpose is left to cancel."""
    gradient = stored(gradient).mT
    return gradient if is_tall(gradient.shape) else rearranged(gradient)


def _sum_of_rows(a: jax.Array, b: jax.Array) -> jax.Array:
    return functools.reduce(operator.add, (a[:, i, None] * b[None, i] for i in range(len(b))))
