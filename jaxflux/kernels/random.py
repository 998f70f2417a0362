"""JAX's own random numbers, to the bit.

In a program for a CPU, JAX computes them in a loop, with a pass over memory a round. Outside one it compiles
that loop again for each shape, which takes far longer than NumPy needs to draw them.
"""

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
# NumPy draws so many numbers at a time, which stay in the cache. Past the second count, many cores are
# faster.
_AT_A_TIME, _MOST_ON_HOST = 2**15, 2**24


def _is_threefry(key: jax.Array) -> bool:
    is_usual = jax.random.key_impl(key) == "threefry2x32" and jax.threefry_partitionable.value
    return is_usual and not key.shape and is_tuned(np.float32(0))


def _threefry(key: Any, counter: Any) -> tuple[Any, Any]:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011), of the words `0` and `counter`, in JAX or NumPy."""
    words = key[0], key[1], key[0] ^ key[1] ^ _PARITY
    a, b = words[0], counter + words[1]
    for group in range(5):
        for bits in _ROTATIONS[group % 2]:
            a = a + b
            b = a ^ (b << np.uint32(bits) | b >> np.uint32(32 - bits))
        a, b = a + words[(group + 1) % 3], b + (words[(group + 2) % 3] + np.uint32(group + 1))
    return a, b


_traced_threefry = jax.jit(_threefry)


def _on_host(key: jax.Array) -> np.ndarray | None:
    """The key's words as a column, so that their sums wrap in silence; None if JAX should do the drawing."""
    if isinstance(key, jax.core.Tracer) or not _is_threefry(key) or key.committed:
        return None
    words = jax.random.key_data(key)
    return None if isinstance(words, jax.core.Tracer) else np.asarray(words)[:, None]


def _as_key(words: Any) -> jax.Array:
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def fold_in(key: jax.Array, number: int) -> jax.Array:
    """`jax.random.fold_in`."""
    if (words := _on_host(key)) is not None:
        return _as_key(jax.device_put(np.concatenate(_threefry(words, np.uint32(number)))))
    if not (isinstance(key, jax.core.Tracer) and _is_threefry(key)):
        return jax.random.fold_in(key, number)
    return _as_key(stored(jnp.stack(_traced_threefry(jax.random.key_data(key), jnp.uint32(number)))))


def split(key: jax.Array, count: int = 2) -> list[jax.Array]:
    """`jax.random.split`."""
    if _on_host(key) is None:
        return list(jax.random.split(key, count))
    return [fold_in(key, number) for number in range(count)]


def uniform(key: jax.Array, shape: tuple[int, ...], high: float, is_signed: bool) -> jax.Array:
    """`jax.random.uniform` in float32, from 0 or from `-high`, with the same bits on every device."""
    size, low = math.prod(shape), -high if is_signed else 0.0
    if (words := _on_host(key)) is None or size > _MOST_ON_HOST or not isinstance(high, float):
        # JAX's own scaling rounds once where it is fused, as on a CPU, and twice elsewhere.
        return jax.random.uniform(key, shape, jnp.float32, -1.0 * is_signed, 1.0) * jnp.float32(high)
    values, step = np.empty(size, np.float32), float(np.float32(high) - np.float32(low)) / 2**_FRACTION
    for first in range(0, size, _AT_A_TIME):
        a, b = _threefry(words, np.arange(first, min(size, first + _AT_A_TIME), dtype=np.uint32))
        # Exact in float64, and so rounded once, as XLA's fused multiply-add is.
        values[first : first + _AT_A_TIME] = ((a ^ b) >> (32 - _FRACTION)) * step + float(np.float32(low))
    return jax.device_put(values.reshape(shape))


def _fractions(key: jax.Array, shape: tuple[int, ...]) -> jax.Array | None:
    """The random bits of so many uniform numbers, in one pass; None if JAX should do the drawing."""
    if not _is_threefry(key) or jax.export.is_symbolic_dim(size := math.prod(shape)) or size >= 2**32:
        return None
    a, b = _traced_threefry(jax.random.key_data(key), jax.lax.iota(np.uint32, size))
    return (a ^ b) >> np.uint32(32 - _FRACTION)


def bernoulli(key: jax.Array, chance: np.float32, shape: tuple[int, ...]) -> jax.Array:
    """`jax.random.bernoulli`."""
    if (bits := _fractions(key, shape)) is None:
        return jax.random.bernoulli(key, chance, shape)
    return stored(bits < np.uint32(math.ceil(float(chance) * 2**_FRACTION))).reshape(shape)


def normal(key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """`jax.random.normal`."""
    if dtype != np.float32 or (bits := _fractions(key, shape)) is None:
        return jax.random.normal(key, shape, dtype)
    lowest = np.nextafter(np.float32(-1), np.float32(0))
    uniform = stored(bits.astype(np.int32).astype(dtype) * np.float32(2 ** (1 - _FRACTION)) + lowest)
    return stored(np.float32(math.sqrt(2)) * jax.lax.erf_inv(uniform)).reshape(shape)
