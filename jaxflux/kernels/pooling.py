"""Pooling, from `(N, *space, C)`."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .choice import target_for
from .convolution import Padding, Sizes, windows_over
from .cpu.calls import Shape, Target
from .cpu.pools import Pool, PoolGradient
from .operation import Arrays, Operation, WithGradient
from .products import Y

# A winner's place is held as a float32.
_MOST_PLACES = 2**24
_CYCLES_A_VECTOR = 4


def max_pool(x: jax.Array, window: Sizes, stride: Sizes, pad: Padding) -> jax.Array:
    """On a tie the gradient goes to the first maximum, first axis fastest."""
    return _pool(x, window, stride, pad, is_maximum=True)


def mean_pool(x: jax.Array, window: Sizes, stride: Sizes, pad: Padding) -> jax.Array:
    """The padding counts in the divisor."""
    return _pool(x, window, stride, pad, is_maximum=False)


def _pool(x: jax.Array, window: Sizes, stride: Sizes, pad: Padding, is_maximum: bool) -> jax.Array:
    pool = _Pool(target_for(x), x.shape, window, stride, pad, is_maximum)
    return pool(x)[0] if pool.target and math.prod(x.shape[1:-1]) <= _MOST_PLACES else pool.reduce(x)


@dataclasses.dataclass(frozen=True)
class _Pool(WithGradient):
    """The result and, for a maximum, the place in space of each winner."""

    shape: Shape
    window: Sizes
    stride: Sizes
    pad: Padding
    is_maximum: bool
    maps_in_turn = True

    def reduce(self, x: jax.Array) -> jax.Array:
        if not self.is_maximum:
            total = lax.reduce_window(
                x, 0.0, lax.add, (1, *self.window, 1), (1, *self.stride, 1), ((0, 0), *self.pad, (0, 0))
            )
            return total / math.prod(self.window)
        order = (0, *range(x.ndim - 2, 0, -1), x.ndim - 1)
        settings = (1, *self.window[::-1], 1), (1, *self.stride[::-1], 1), ((0, 0), *self.pad[::-1], (0, 0))
        return lax.reduce_window(x.transpose(order), -np.inf, lax.max, *settings).transpose(order)

    def kernel(self, kind: type[Pool], target: Target) -> Pool:
        images, *space, channels = self.shape
        windows = windows_over(tuple(space), self.window, self.stride, self.pad, (1,) * len(space))
        cycles = _CYCLES_A_VECTOR * math.prod(self.shape[:-1]) * -(-channels // target.host.lanes)
        slides = tuple(window.slide(Y, flipped=True) for window in windows)
        return kind(target.host, target.parts_for(cycles, images), images, slides, channels, self.is_maximum)

    def shapes(self, *shapes: Shape) -> list[Shape]:
        windows = windows_over(self.shape[1:-1], self.window, self.stride, self.pad, (1,) * len(self.window))
        return [(self.shape[0], *(window.outputs for window in windows), self.shape[-1])] * (
            1 + self.is_maximum
        )

    def plain(self, *arrays: Any) -> Arrays:
        if not self.is_maximum:
            return [self.reduce(*arrays)]
        places = jnp.arange(math.prod(self.shape[1:-1]), dtype=jnp.float32).reshape(*self.shape[1:-1], 1)
        winners = jax.jvp(
            self.reduce, (lax.stop_gradient(*arrays),), (jnp.broadcast_to(places, self.shape),)
        )[1]
        return [self.reduce(*arrays), winners]

    def native(self, target: Target, *arrays: Any) -> Arrays:
        return self.kernel(Pool, target).call(list(arrays), self.shapes())

    def gradients(
        self, inputs: Arrays, outputs: Arrays, cotangents: Arrays, wanted: Sequence[bool]
    ) -> Arrays:
        return _Spread(self.target, self)(*cotangents, *outputs[1:])

    def transpose(self, cotangents: Arrays, arrays: Arrays) -> Arrays:
        return (
            super().transpose(cotangents, arrays)
            if self.is_maximum
            else _Spread(self.target, self)(*cotangents)
        )


@dataclasses.dataclass(frozen=True)
class _Spread(Operation):
    """A pool's gradient: to each winner, or evenly to each place of a window."""

    pool: _Pool
    maps_in_turn = True

    def shapes(self, *shapes: Shape) -> list[Shape]:
        return [self.pool.shape]

    def plain(self, *arrays: Any) -> Arrays:
        flat = lambda a: a.reshape(len(a), -1, a.shape[-1])
        pick = lambda x: jnp.take_along_axis(flat(x), flat(arrays[1]).astype(jnp.int32), 1).reshape(
            arrays[0].shape
        )
        linear = pick if self.pool.is_maximum else self.pool.reduce
        return jax.vjp(linear, jnp.zeros(self.pool.shape, jnp.float32))[1](arrays[0])

    def native(self, target: Target, *arrays: Any) -> Arrays:
        return self.pool.kernel(PoolGradient, target).call(list(arrays), self.shapes())
