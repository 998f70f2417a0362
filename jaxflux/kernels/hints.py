"""Hints that change no value, and keep XLA from fusing operations into loops that it can't vectorise."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

# For a smaller array, one more operation costs more than a slow loop does.
_WORTH_A_PASS = 2048
# Places in an array are int32. This leaves room for padding.
MOST_INDEXED = 2**28
_SHORT_RUN = 20


def stored(array: Any) -> Any:
    """Has XLA write the array out, and not fold it into its user, where a transpose or a gather is slow."""
    return lax.optimization_barrier(array)


def rearranged(array: jax.Array) -> jax.Array:
    """Makes XLA carry out a transpose at this shape, before a reshape merges axes.

    Left alone it fuses the two into a scalar loop that divides for each element.
    """
    return stored(_row_major(array)) if array.size >= _WORTH_A_PASS else array


def _row_major(array: jax.Array) -> jax.Array:
    # Arithmetic pins the layout. XLA would move a transpose past a factor that varies along just one axis.
    ones = lambda axis: lax.broadcast_in_dim(
        stored(jnp.ones(array.shape[axis], array.dtype)), array.shape, (array.ndim + axis,)
    )
    return array * (ones(-2) * ones(-1))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _unlike_its_gradient(value: Callable[..., Any], tangent: Callable[..., Any], array: jax.Array) -> Any:
    return value(array)


_unlike_its_gradient.defjvp(lambda value, tangent, primals, tangents: (value(*primals), tangent(*tangents)))


def gradient_stored(array: jax.Array) -> jax.Array:
    """`stored`, for the gradient alone."""
    return _unlike_its_gradient(lambda a: a, stored, array)


def gradient_rearranged(array: jax.Array) -> jax.Array:
    """`rearranged`, for the gradient alone, which passes through its steps in reverse."""
    if array.size < _WORTH_A_PASS:
        return array
    return _unlike_its_gradient(lambda a: a, lambda a: _row_major(stored(a)), array)


def gradient_transposed(array: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """`transposed` in the gradient. The value is left to fuse with its user."""
    return _unlike_its_gradient(lambda a: a.transpose(axes), lambda a: transposed(a, axes), array)


def transposed(array: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """A transpose between two reshapes, carried out by itself, as its gradient is."""
    moved = [axis for axis in axes if array.shape[axis] > 1]
    if not _WORTH_A_PASS <= array.size <= MOST_INDEXED or moved == sorted(moved):
        return array.transpose(axes)
    return _transposed.bind(jnp.asarray(array), axes=axes)


def runs(array: jax.Array, starts: jax.Array | np.ndarray, length: int) -> jax.Array:
    """The `length` numbers from each of `starts`, which are places in the flattened array."""
    if array.size >= 2**31:
        raise ValueError(f"an array of shape {array.shape} has too many numbers: use a smaller batch")
    starts = jnp.asarray(starts, "int32").reshape(-1, 1)
    if length % 4 == 2 and length > _SHORT_RUN:
        # XLA adds such runs back two numbers at a time, and odd ones by whole vectors.
        halves = starts + np.array([[0, length // 2]], np.int32)
        return runs(array, halves, length // 2).reshape(-1, length)
    axes = lax.GatherDimensionNumbers((1,), (), (0,))
    return stored(lax.gather(stored(array.ravel()), starts, axes, (length,), mode="promise_in_bounds"))


def _carry_out(array: jax.Array, *, axes: tuple[int, ...]) -> jax.Array:
    moved = 1 + max(place for place, axis in enumerate(axes) if place != axis)
    length = math.prod(array.shape[moved:])
    if length < 4:
        return rearranged(array.transpose(axes))
    # A gather copies what stays together at about twice the speed.
    starts = np.arange(0, array.size, length).reshape(array.shape[:moved]).transpose(axes[:moved])
    return runs(stored(array), starts, length).reshape([array.shape[axis] for axis in axes])


_transposed = Primitive("jaxflux_transpose")
_transposed.def_impl(jnp.transpose)
_transposed.def_abstract_eval(
    lambda array, *, axes: jax.core.ShapedArray(tuple(array.shape[axis] for axis in axes), array.dtype)
)
mlir.register_lowering(_transposed, mlir.lower_fun(_carry_out, multiple_results=False))
ad.deflinear2(_transposed, lambda y, _, *, axes: [transposed(y, tuple(np.argsort(axes).tolist()))])
batching.primitive_batchers[_transposed] = lambda arrays, places, *, axes: (
    jax.vmap(lambda array: array.transpose(axes), tuple(places))(*arrays),
    0,
)
