"""The geometry of a convolution that computes a tile of neighbouring outputs from one patch of its input.

Neighbours share most of their inputs. A tile's patch holds those once, for the price of zeros in the weight
matrix, and so trades memory traffic, which bounds a narrow convolution, for arithmetic. Zero times NaN
is NaN, so an input that isn't finite spoils its whole tiles.
"""

import dataclasses
import functools
import itertools
import math

import numpy as np

# In multiplications: what it costs to move one number of a patch, of the weight matrix, and out of its tile.
_PATCH_COST, _WEIGHT_COST, _TILE_COST = 9, 36, 9
# And to start on a run of neighbouring numbers, and to take one through a transform of Winograd's.
_RUN_COST, _TRANSFORM_COST = 100, 15


@dataclasses.dataclass(frozen=True)
class Axis:
    """With tap `k`, output `o` reads the input `(o * stride + k * dilation - low) / spread`, if it exists."""

    inputs: int
    outputs: int
    taps: int
    stride: int
    dilation: int
    spread: int
    low: int
    tile: int = 1

    def adjoint(self) -> "Axis":
        """The axis that leads from outputs back to inputs, with the kernel flipped."""
        low = (self.taps - 1) * self.dilation - self.low
        return Axis(self.outputs, self.inputs, self.taps, self.spread, self.dilation, self.stride, low)

    @property
    def tiles(self) -> int:
        return -(-self.outputs // self.tile)

    @property
    def step(self) -> int:
        """From one tile's patch to the next, in inputs."""
        return self.tile * self.stride // self.spread

    @functools.cached_property
    def _reads(self) -> np.ndarray:
        return np.arange(self.tile)[:, None] * self.stride + np.arange(self.taps) * self.dilation - self.low

    @functools.cached_property
    def offsets(self) -> np.ndarray:
        """The inputs of the first tile's patch, in order. Those outside the array are padding."""
        found = np.unique(self._reads[self._reads % self.spread == 0] // self.spread)
        return found if len(found) else np.zeros(1, int)

    def selection(self) -> np.ndarray:
        """`(tile, offsets, taps)`: whether that output weighs that input of the patch with that tap."""
        return self._reads[:, None, :] == self.offsets[None, :, None] * self.spread


@dataclasses.dataclass(frozen=True)
class Tiling:
    """The channels are those of one group."""

    axes: tuple[Axis, ...]
    batch: int
    channels_in: int
    channels_out: int
    batch_is_inner: bool
    winograd: bool = False

    @property
    def run(self) -> int:
        """How many pixels that are neighbours in the input are so in the patches too."""
        last = self.axes[-1]
        if self.batch_is_inner:
            return last.tiles if last.step == 1 else 1
        return len(last.offsets) if np.ptp(last.offsets) < len(last.offsets) else 1

    @property
    def selects(self) -> bool:
        """Whether the weight matrix is more than the kernel reshaped."""
        return any(axis.tile > 1 or axis.spread > 1 for axis in self.axes)

    @property
    def cost(self) -> int:
        patch = self.channels_in * math.prod(len(axis.offsets) for axis in self.axes)
        outputs = self.channels_out * math.prod(axis.tile for axis in self.axes)
        patches = self.batch * math.prod(axis.tiles for axis in self.axes)
        run = self.run * (self.batch if self.batch_is_inner else self.channels_in)
        moving = patch * (_PATCH_COST + _RUN_COST // run) + outputs * _TILE_COST * (
            outputs > self.channels_out
        )
        if self.winograd:
            # Its 16 small products run at four fifths of the speed of one large one.
            weights, transformed = patch * self.channels_out, patch + 16 * self.channels_out
            products = 5 * weights // 4 + transformed * _TRANSFORM_COST
            return patches * (products + moving) + 3 * weights * _WEIGHT_COST
        # Of the three products, the weight's gradient fills whole vectors along the shorter of these.
        fewer, more = sorted((patch, outputs))
        products = (2 * patch * outputs + more * -(-fewer // 16) * 16) // 3
        taps = math.prod(axis.taps for axis in self.axes) * self.selects
        return patches * (products + moving) + patch * outputs * (_WEIGHT_COST + taps // 3)


@functools.lru_cache(1024)
def cheapest_tiling(
    axes: tuple[Axis, ...], batch: int, channels_in: int, channels_out: int, batch_is_inner: bool, groups: int
) -> Tiling:
    def options(axis: Axis) -> list[Axis]:
        # A spread-out input repeats only after so many outputs.
        period = axis.spread // math.gcd(axis.spread, axis.stride)
        return [dataclasses.replace(axis, tile=period * size) for size in (1, 2, 3, 4, 6, 8)]

    sizes = batch, channels_in, channels_out, batch_is_inner
    tilings = [Tiling(choice, *sizes) for choice in itertools.product(*map(options, axes))]
    is_plain_3x3 = [(a.taps, a.stride, a.dilation, a.spread) for a in axes] == [(3, 1, 1, 1)] * 2
    if is_plain_3x3 and batch_is_inner and groups == 1:
        tilings.append(Tiling(tuple(dataclasses.replace(a, tile=2) for a in axes), *sizes, winograd=True))
    return min(tilings, key=lambda tiling: tiling.cost)
