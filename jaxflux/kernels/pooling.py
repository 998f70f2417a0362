"""Pooling."""

import math

import jax
import numpy as np
from jax import lax

from .convolution import Padding, Sizes


def max_pool(x: jax.Array, window: Sizes, stride: Sizes, pad: Padding) -> jax.Array:
    """`x` is `(N, *space, C)`. On a tie the gradient goes to the first maximum, first axis fastest."""
    order = (0, *range(x.ndim - 2, 0, -1), x.ndim - 1)
    pads = ((0, 0), *pad[::-1], (0, 0))
    y = lax.reduce_window(
        x.transpose(order), -np.inf, lax.max, (1, *window[::-1], 1), (1, *stride[::-1], 1), pads
    )
    return y.transpose(order)


def mean_pool(x: jax.Array, window: Sizes, stride: Sizes, pad: Padding) -> jax.Array:
    """`x` is `(N, *space, C)`. The padding counts in the divisor."""
    total = lax.reduce_window(x, 0.0, lax.add, (1, *window, 1), (1, *stride, 1), ((0, 0), *pad, (0, 0)))
    return total / math.prod(window)
