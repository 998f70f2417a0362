"""A convolution as one gather and one matrix product, in either layout.

Arrays are `(groups, outer, *space, inner)`: `outer` is the channels and `inner` the batch, or the reverse.
The gather copies whole runs of neighbours. Its gradient adds them back, and the weight's reuses the patches.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from . import winograd
from .dense import matmul, weigh
from .hints import gradient_stored, gradient_transposed, runs, stored
from .tiling import Axis, Tiling

# Patches of more numbers than this are made a band of rows at a time, which bounds their memory.
_BAND_NUMBERS = 2**21


@dataclasses.dataclass(frozen=True)
class Patches:
    """The weight is `(groups, taps, in, out)`."""

    tiling: Tiling

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.tiling.axes

    @property
    def batch_is_inner(self) -> bool:
        return self.tiling.batch_is_inner

    def correlate(self, x: jax.Array, weight: jax.Array) -> jax.Array:
        matrix = stored(winograd.matrices(weight[0]) if self.tiling.winograd else self._matrix(weight))

        def band(x: jax.Array) -> jax.Array:
            patches = self._gather(x)
            if self.tiling.winograd:
                return winograd.product(matrix, patches)
            return weigh(matrix, patches) if self.batch_is_inner else matmul(patches, matrix)

        bands = self._bands(x)
        y = (
            band(bands[0])[None]
            if len(bands) == 1
            else lax.map(jax.checkpoint(band, prevent_cse=False), bands)
        )
        return self._untile(y, x.shape)

    def _bands(self, x: jax.Array) -> jax.Array:
        """Overlapping bands of `x`, which is padded so that each tile has a whole patch."""
        first = self.axes[0]
        numbers = x.size // math.prod(x.shape[2:-1]) * math.prod(len(a.offsets) * a.tiles for a in self.axes)
        rows = -(-first.tiles // min(first.tiles, -(-numbers // _BAND_NUMBERS)))
        count = -(-first.tiles // rows)
        tiles = (count * rows, *(axis.tiles for axis in self.axes[1:]))
        margins = [
            (-int(a.offsets[0]), int((n - 1) * a.step + a.offsets[-1] + 1 - a.inputs), 0)
            for a, n in zip(self.axes, tiles)
        ]
        if any(map(any, margins)):
            # Along one long axis, the copy is vectorised whatever the size of the last.
            *others, (low, high, _) = margins
            inner = x.shape[-1]
            widths = [(0, 0, 0), (0, 0, 0), *others, (inner * low, inner * high, 0)]
            x = stored(lax.pad(gradient_stored(x.reshape(*x.shape[:-2], -1)), jnp.zeros((), x.dtype), widths))
            x = x.reshape(*x.shape[:-1], -1, inner)
        if count == 1:
            return x[None]
        groups, outer, length, *rest = x.shape
        step, row = rows * first.step, math.prod(rest)
        height = length - (count - 1) * step
        starts = np.add.outer(np.arange(count) * step, np.arange(groups * outer) * length) * row
        return runs(x, starts, height * row).reshape(count, groups, outer, height, *rest)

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
        # A band has fewer tiles than the whole.
        run = min(self.tiling.run, len(parts[-1]))
        # Added up in the program, where the table of runs needn't be a constant of its full size.
        starts = jnp.asarray(functools.reduce(np.add.outer, parts[:-1]).reshape(-1, 1) * inner, "int32")
        starts += jnp.asarray(parts[-1][None, ::run] * inner, "int32")
        return stored(runs(x, starts, run * inner).reshape(*_batched(groups), *shape))

    def _matrix(self, weight: jax.Array) -> jax.Array:
        """`(groups, tile * out, offsets * in)` if the batch is inner, and else its transpose."""
        groups, _, inputs, outputs = weight.shape
        if self.tiling.selects:
            selection = functools.reduce(np.kron, (axis.selection() for axis in self.axes))
            weight = jnp.tensordot(selection.astype(weight.dtype), weight, (2, 1), precision="highest")
        else:
            weight = weight.swapaxes(0, 1)[None]
        tile, offsets = weight.shape[:2]
        if self.batch_is_inner:
            return weight.transpose(2, 0, 4, 1, 3).reshape(
                *_batched(groups), tile * outputs, offsets * inputs
            )
        return weight.transpose(2, 1, 3, 0, 4).reshape(*_batched(groups), offsets * inputs, tile * outputs)

    def _untile(self, y: jax.Array, x_shape: tuple[int, ...]) -> jax.Array:
        groups, outer, *_, inner = x_shape
        channels, count = self.tiling.channels_out, len(y)
        outer, inner = (channels, inner) if self.batch_is_inner else (outer, channels)
        space = [size for axis in self.axes for size in (axis.tiles, axis.tile)]
        split = [groups, outer, count, -(-space[0] // count), *space[1:], inner]
        # The product's axes, as places in `split`.
        end = len(split) - 1
        tiles, tile = range(3, end, 2), range(4, end, 2)
        order = [2, 0, *tile, 1, *tiles, end] if self.batch_is_inner else [2, 0, 1, *tiles, *tile, end]
        y = gradient_transposed(y.reshape([split[i] for i in order]), tuple(np.argsort(order).tolist()))
        y = y.reshape(groups, outer, -1, *(axis.tiles * axis.tile for axis in self.axes[1:]), inner)
        return y[(..., *(slice(axis.outputs) for axis in self.axes), slice(None))]


def _batched(groups: int) -> tuple[int, ...]:
    return (groups,) if groups > 1 else ()
