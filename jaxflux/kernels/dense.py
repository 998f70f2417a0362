"""The product of features and a weight matrix."""

import jax
import jax.numpy as jnp


def add_bias(x: jax.Array, bias: jax.Array | None) -> jax.Array:
    """`x + bias` along the last axis."""
    return x if bias is None else x + jnp.broadcast_to(bias, x.shape)


def affine(x: jax.Array, weight: jax.Array, bias: jax.Array | None = None) -> jax.Array:
    """`x @ weight + bias`, on the last axis of `x`."""
    return add_bias(jnp.tensordot(x, weight, 1), bias)
