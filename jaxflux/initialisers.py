"""Flux's weight initialisers."""

from collections.abc import Callable

import jax

__all__ = ["glorot_uniform"]

Initialiser = Callable[[jax.Array, tuple[int, ...]], jax.Array]


def glorot_uniform(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jax.nn.initializers.glorot_uniform()(key, shape, "float32")
