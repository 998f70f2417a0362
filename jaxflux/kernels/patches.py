"""A convolution as one gather and one matrix product, in either layout.

Arrays are `(groups, outer, *space, inner)`: `outer` is the channels and `inner` the batch, or the reverse.
The gather copies whole runs of `inner`, and each product has its operands in the order that XLA's fast
library takes.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .bilinear import rearranged, stored
from .tiling import Axis, Tiling

# Patches of more numbers than this are made a band of rows at a time, which bounds their memory.
_BAND_NUMBERS = 2**21


@dataclasses.dataclass(frozen=True)
class Patches:
    """The weight is `(groups, taps, in, out)`."""

    tiling: Tiling
    batch_is_inner: bool

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.tiling.axes

    def output(self, x: jax.Array, weight: jax.Array) -> jax.Array:
        matrix = stored(self._matrix(weight))

        def band(x: jax.Array) -> jax.Array:
            patches = self._gather(x)
            return matrix @ patches if self.batch_is_inner else patches @ matrix

        x, count, cut = self._bands(x)
        y = band(x)[None] if count == 1 else lax.map(lambda number: band(cut(number)), jnp.arange(count))
        return self._untile(y, x.shape)

    def weight_gradient(self, x: jax.Array, y: jax.Array) -> jax.Array:
        taps = math.prod(axis.taps for axis in self.axes)
        weight_shape = len(x), taps, self.tiling.channels_in, self.tiling.channels_out
        x, count, cut = self._bands(x)
        y = stored(self._tile(y, count))

        def band(x: jax.Array, y: jax.Array) -> jax.Array:
            patches = self._gather(x)
            return y @ patches.mT if self.batch_is_inner else stored(y.mT) @ patches

        if count == 1:
            total = band(x, stored(y[0]))
        else:
            add = lambda number, total: total + band(cut(number), y[number])
            total = lax.fori_loop(0, count, add, jnp.zeros_like(jax.eval_shape(band, cut(0), y[0])))
        total = stored(total) if self.batch_is_inner else stored(total).mT
        return jax.linear_transpose(self._matrix, jax.ShapeDtypeStruct(weight_shape, y.dtype))(total)[0]

    def _bands(self, x: jax.Array) -> tuple[jax.Array, int, Callable[[Any], jax.Array]]:
        """`x` padded so that each tile has a whole patch, the number of bands, and how to cut one out."""
        first = self.axes[0]
        numbers = x.size // math.prod(x.shape[2:-1]) * math.prod(len(a.offsets) * a.tiles for a in self.axes)
        rows = -(-first.tiles // min(first.tiles, -(-numbers // _BAND_NUMBERS)))
        count = -(-first.tiles // rows)
        tiles = (count * rows, *(axis.tiles for axis in self.axes[1:]))
        margins = [
            (-int(a.offsets[0]), int((n - 1) * a.step + a.offsets[-1] + 1 - a.inputs), 0)
            for a, n in zip(self.axes, tiles)
        ]
        x = stored(x)
        if any(map(any, margins)):
            x = stored(lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), (0, 0, 0), *margins, (0, 0, 0)]))
        step = rows * first.step
        height = x.shape[2] - (count - 1) * step
        return x, count, lambda number: stored(lax.dynamic_slice_in_dim(x, number * step, height, 2))

    def _gather(self, x: jax.Array) -> jax.Array:
        """`(groups, offsets * channels, tiles * batch)` or `(groups, batch * tiles, offsets * channels)`."""
        groups, outer, *space, inner = x.shape
        offset, tile = np.zeros(1, int), np.zeros(1, int)
        for axis, size in zip(self.axes, space):
            offsets = axis.offsets - axis.offsets[0]
            offset = np.add.outer(offset * size, offsets).ravel()
            tile = np.add.outer(tile * size, np.arange(0, size - offsets[-1], axis.step)).ravel()
        area = math.prod(space)
        group, plane = np.arange(groups) * outer * area, np.arange(outer) * area
        if self.batch_is_inner:
            parts, shape = (group, offset, plane, tile), (len(offset) * outer, -1)
        else:
            parts, shape = (group, plane, tile, offset), (-1, len(offset) * inner)
        # Added up in the program, where the table of rows needn't be a constant of its full size.
        starts = jnp.asarray(functools.reduce(np.add.outer, parts[:-1]).reshape(-1, 1), "int32")
        rows = (starts + jnp.asarray(parts[-1][None], "int32")).ravel()
        patches = x.reshape(-1, inner).at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return stored(stored(patches).reshape(*_batched(groups), *shape))

    def _matrix(self, weight: jax.Array) -> jax.Array:
        """`(groups, tile * out, offsets * in)` if the batch is inner, and else its transpose."""
        groups, _, inputs, outputs = weight.shape
        if self.tiling.selects:
            selection = functools.reduce(np.kron, (axis.selection() for axis in self.axes))
            weight = jnp.tensordot(selection.astype(weight.dtype), weight, (2, 1))
        else:
            weight = weight.swapaxes(0, 1)[None]
        tile, offsets = weight.shape[:2]
        if self.batch_is_inner:
            return weight.transpose(2, 0, 4, 1, 3).reshape(
                *_batched(groups), tile * outputs, offsets * inputs
            )
        return weight.transpose(2, 1, 3, 0, 4).reshape(*_batched(groups), offsets * inputs, tile * outputs)

    def _order(self) -> list[int]:
        """The product's axes, as places in `(groups, outer, bands, tiles, tile, tiles, tile, ..., inner)`."""
        end = 3 + 2 * len(self.axes)
        tiles, tile = range(3, end, 2), range(4, end, 2)
        return [2, 0, *tile, 1, *tiles, end] if self.batch_is_inner else [2, 0, 1, *tiles, *tile, end]

    def _split(self, groups: int, outer: int, inner: int, count: int) -> list[int]:
        space = [size for axis in self.axes for size in (axis.tiles, axis.tile)]
        return [groups, outer, count, -(-space[0] // count), *space[1:], inner]

    def _untile(self, y: jax.Array, x_shape: tuple[int, ...]) -> jax.Array:
        groups, outer, *_, inner = x_shape
        channels = self.tiling.channels_out
        outer, inner = (channels, inner) if self.batch_is_inner else (outer, channels)
        split, order = self._split(groups, outer, inner, len(y)), self._order()
        y = y.reshape([split[i] for i in order]).transpose(np.argsort(order))
        y = y.reshape(groups, outer, -1, *(axis.tiles * axis.tile for axis in self.axes[1:]), inner)
        return y[(..., *(slice(axis.outputs) for axis in self.axes), slice(None))]

    def _tile(self, y: jax.Array, count: int) -> jax.Array:
        groups, outer, *_, inner = y.shape
        split = self._split(groups, outer, inner, count)
        sizes = [math.prod(split[2:5]), *(axis.tiles * axis.tile for axis in self.axes[1:])]
        y = jnp.pad(
            stored(y),
            [(0, 0), (0, 0), *((0, size - axis.outputs) for size, axis in zip(sizes, self.axes)), (0, 0)],
        )
        y = y.reshape(split).transpose(self._order())
        y = rearranged(y) if count > 1 or any(axis.tile > 1 for axis in self.axes) else y
        tile = math.prod(axis.tile for axis in self.axes)
        return y.reshape(
            count, *_batched(groups), *((tile * outer, -1) if self.batch_is_inner else (-1, tile * inner))
        )


def _batched(groups: int) -> tuple[int, ...]:
    return (groups,) if groups > 1 else ()
