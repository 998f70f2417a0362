"""JAX's own random numbers, to the bit. On a CPU JAX computes them in a loop, a pass over memory a round."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .choice import is_tuned
from .layout import stored

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)
# The bits of a float32's fraction, from which JAX makes a uniform number.
_FRACTION = 23


def _is_threefry(key: jax.Array) -> bool:
    is_usual = jax.random.key_impl(key) == "threefry2x32" and jax.threefry_partitionable.value
    return is_usual and not key.shape and is_tuned(np.float32(0))


@jax.jit
def _threefry(key: jax.Array, counter: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011), of the words `0` and `counter`."""
    words = key[0], key[1], key[0] ^ key[1] ^ _PARITY
    a, b = words[0], counter + words[1]
    for group in range(5):
        for bits in _ROTATIONS[group % 2]:
            a = a + b
            b = a ^ (b << np.uint32(bits) | b >> np.uint32(32 - bits))
        a, b = a + words[(group + 1) % 3], b + (words[(group + 2) % 3] + np.uint32(group + 1))
    return a, b


def fold_in(key: jax.Array, number: Any) -> jax.Array:
    """`jax.random.fold_in`."""
    if not (isinstance(key, jax.core.Tracer) and _is_threefry(key)):
        return jax.random.fold_in(key, number)
    return jax.random.wrap_key_data(
        stored(jnp.stack(_threefry(jax.random.key_data(key), jnp.uint32(number)))), impl="threefry2x32"
    )


def bernoulli(key: jax.Array, chance: np.float32, shape: tuple[int, ...]) -> jax.Array:
    """`jax.random.bernoulli`."""
    if not _is_threefry(key) or jax.export.is_symbolic_dim(size := math.prod(shape)) or size >= 2**32:
        return jax.random.bernoulli(key, chance, shape)
    a, b = _threefry(jax.random.key_data(key), jax.lax.iota(np.uint32, size))
    return stored(
        (a ^ b) >> np.uint32(32 - _FRACTION) < np.uint32(math.ceil(float(chance) * 2**_FRACTION))
    ).reshape(shape)
