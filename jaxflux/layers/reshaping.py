"""Layers that rearrange their input."""

import math

import jax

__all__ = ["flatten"]


def flatten(x: jax.Array) -> jax.Array:
    return x.reshape(len(x), math.prod(x.shape[1:]))
