"""Winograd's F(2x2, 3x3): a 2x2 tile of a 3x3 convolution from 16 products of channels in place of 36.

Its constants are 0, 1, -1 and a half, so it rounds about as little as the plain sum.
"""

import jax
import jax.numpy as jnp
import numpy as np

from .dense import weigh
from .hints import stored, transposed

_along_both_axes = lambda matrix: np.kron(matrix, matrix)
_OF_PATCH = _along_both_axes([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]])
_OF_KERNEL = _along_both_axes([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])
_TO_TILE = _along_both_axes([[1, 1, 1, 0], [0, 1, -1, -1]])


def matrices(weight: jax.Array) -> jax.Array:
    """From `(9, in, out)` to `(16, out, in)`."""
    return _combine(_OF_KERNEL, transposed(weight, (0, 2, 1)))


def product(matrices: jax.Array, patches: jax.Array) -> jax.Array:
    """From patches `(16 * in, columns)` to their tiles `(4 * out, columns)`."""
    columns = patches.shape[-1]
    products = weigh(matrices, _combine(_OF_PATCH, patches.reshape(16, -1, columns)))
    return _combine(_TO_TILE, products).reshape(-1, columns)


def _combine(factors: np.ndarray, planes: jax.Array) -> jax.Array:
    combined = weigh(jnp.asarray(factors, planes.dtype), stored(planes.reshape(len(planes), -1)))
    return stored(combined.reshape(-1, *planes.shape[1:]))
