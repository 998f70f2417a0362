"""A product in the letters of `einsum`: choosing which axis the vectors run along, and calling its kernel."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from . import transposition, winograd
from .axes import OUT, A, Axis, B, Slide
from .blocks import blocks_for
from .calls import Target
from .contraction import Contraction
from .host import Host
from .tiles import Tile, best_tile

# In cycles: one more call.
_CALL = 3000
# Winograd's form is taken if it is expected to need less than this share of the time.
_WORTH_TRANSFORMS = 0.85


class Layout(NamedTuple):
    letters: str
    shape: tuple[int, ...]

    def stride(self, letter: str) -> int:
        return math.prod(self.shape[self.letters.index(letter) + 1 :]) if letter in self.letters else 0

    def around(self, letter: str) -> tuple[int, int, int]:
        """The numbers of places before the axis, along it, and after it."""
        place = self.letters.index(letter)
        return math.prod(self.shape[:place]), self.shape[place], self.stride(letter)

    def ending_in(self, letter: str) -> Layout:
        if self.stride(letter) <= 1 or self.around(letter)[1] == 1:
            return self
        order = sorted(range(len(self.shape)), key=lambda axis: self.letters[axis] == letter)
        return Layout(
            "".join(self.letters[axis] for axis in order), tuple(self.shape[axis] for axis in order)
        )


class _Way(NamedTuple):
    cycles: float
    letter: str
    layouts: tuple[Layout, ...]
    axes: tuple[Axis, ...]
    slides: tuple[Slide, ...]
    tile: Tile


Slides = tuple[tuple[str, Slide], ...]


def multiply(
    target: Target,
    arrays: list[jax.Array],
    layouts: tuple[Layout, ...],
    slides: Slides,
    shape: tuple[int, ...],
    activation: Callable[..., Any] | None = None,
) -> jax.Array:
    """`layouts` are those of the result and of `arrays`, which are `a`, `b` and perhaps a bias."""
    way = _cheapest_way(target.host, layouts, slides)
    parts, sizes = (
        target.parts_for(way.tile.cycles, target.threads),
        [math.prod(one.shape) for one in layouts],
    )
    fewer = _winograd(target, layouts, slides, activation)
    if fewer and fewer.cycles / fewer.parts < _WORTH_TRANSFORMS * way.cycles / parts:
        a, b, *bias = arrays
        if layouts[A].letters[-1] == layouts[B].letters[-1]:
            b = transposition.transposed(target, b, 9, fewer.outputs, fewer.inputs)
        return fewer.run(a, b, *bias, shape=shape)
    arrays = [
        array if new == old else transposition.transposed(target, array, *old.around(way.letter))
        for array, old, new in zip(arrays, layouts[A:], way.layouts[A:])
    ]
    blocks = blocks_for(way.tile, way.axes, way.slides, sizes, parts, len(arrays) == 2 and activation is None)
    kernel = Contraction(target.host, parts, way.axes, way.slides, way.tile, blocks, activation)
    result = kernel.call(arrays, [shape, *kernel.scratch(sizes[OUT])])[0]
    if way.layouts[OUT] == layouts[OUT]:
        return result
    before, along, after = layouts[OUT].around(way.letter)
    return transposition.transposed(target, result, before, after, along)


def _winograd(target: Target, layouts: tuple[Layout, ...], slides: Slides, activation: Any) -> Any:
    """For a convolution's layouts, where `a` is always `(N, *space, groups, channels)`."""
    if not slides or layouts[A].shape[-2] > 1:
        return None
    sizes = layouts[A].shape[0], [slide for _, slide in slides], layouts[A].shape[-1], layouts[OUT].shape[-1]
    return winograd.for_product(target, *sizes, layouts[OUT].letters[0] == slides[0][0], activation)


@functools.lru_cache(maxsize=1024)
def _cheapest_way(host: Host, layouts: tuple[Layout, ...], slides: Slides) -> _Way:
    sizes = {letter: size for layout in layouts[: B + 1] for letter, size in zip(*layout)}
    sizes = {letter: size for letter, size in sizes.items() if letter not in dict(slides)}

    def way(letter: str) -> _Way | None:
        moved = tuple(layout.ending_in(letter) for layout in layouts)
        strides = lambda letter: (*(layout.stride(letter) for layout in moved), 0)[:4]
        axes = {letter: Axis(letter, size, strides(letter)) for letter, size in sizes.items()}
        sliding = tuple(dataclasses.replace(slide, strides=strides(letter)) for letter, slide in slides)
        tile = best_tile(host, tuple(axes.values()), sliding, axes[letter])
        if tile.columns.size > 1 and tile.columns.strides[OUT] != 1:
            return None
        moves = (old.around(letter) for old, new in zip(layouts, moved) if new != old)
        cycles = tile.cycles + sum(_CALL + transposition.cycles(host.lanes, *shape) for shape in moves)
        return _Way(cycles, letter, moved, tuple(axes.values()), sliding, tile)

    letters = [letter for letter, size in sizes.items() if size > 1 or letter == layouts[OUT].letters[-1]]
    return min(filter(None, map(way, letters)), key=lambda way: way.cycles)
