"""Choosing the tile of a product: the results that the processor's registers hold at once.

Each choice follows from the shapes and the processor's registers, never from a timing, so results repeat.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from .axes import OUT, A, Axis, B, Slide
from .code import LINE
from .host import Host

# A core starts two multiply-adds and two loads in a cycle, and has the result of one after four.
_A_CYCLE, _LATENCY = 2, 4
# In cycles: starting and ending a tile, starting an inner loop, storing a sum, and adding up its lanes.
_TILE, _LOOP, _STORE, _TOTAL = 12, 4, 1.5, 2.5
# Compiling one more multiply-add, spread over the calls of a short run.
_COMPILING = 10
# A tile along a slide is written again for each pattern of terms, so with more it takes one result at a time.
_MOST_PATTERNS = 16
# Addresses that are a page apart compete for the few ways of the first cache.
_PAGE, _WAYS, _MISS = 1024, 8, 2
NO_AXIS = Axis("", 1, (0, 0, 0, 0))


class Tile(NamedTuple):
    """The results that registers hold at once: `width` along `columns`, `height` along `rows`, and `length`
    along the last slide. A vector's lanes run along the columns, or along the summed axis."""

    cycles: float
    columns: Axis
    rows: Axis
    width: int
    height: int
    length: int
    lanes_are_summed: bool


def summed_axis(axes: tuple[Axis, ...]) -> Axis:
    return next(axis for axis in axes if not axis.strides[OUT])


@functools.lru_cache(maxsize=1024)
def best_tile(
    host: Host, axes: tuple[Axis, ...], slides: tuple[Slide, ...], lanes: Axis, rows: Axis | None = None
) -> Tile:
    summed, free = summed_axis(axes), [axis for axis in axes if axis.strides[OUT]]
    columns = min(free, key=lambda axis: (axis.size == 1, axis.strides[OUT])) if lanes is summed else lanes
    shares_loads = lambda axis: axis is not columns and not (axis.strides[A] and axis.strides[B])
    rows = rows or max(filter(shares_loads, free), key=lambda axis: axis.size, default=NO_AXIS)
    unit = 1 if lanes is summed else host.lanes
    positions = -(-slides[-1].results // slides[-1].divisor) if slides else 1
    terms = [float(slide.table[0].mean()) for slide in slides]
    steps = math.prod(terms) * (-(-summed.size // host.lanes) if lanes is summed else summed.size)
    loops = math.prod(terms if summed.size > 1 else terms[:-1])
    repeats = math.prod(axis.size for axis in free if axis not in (columns, rows))
    repeats *= math.prod(slide.results for slide in slides) // positions

    def loads(width: int, height: int, length: int) -> tuple[int, int]:
        along = lambda array: (
            (width if columns.strides[array] else 1) * (height if rows.strides[array] else 1)
        )
        return along(A) * length, along(B)

    def cycles(width: int, height: int, length: int) -> float:
        sums, read = width * height * length, sum(loads(width, height, length))
        # A vector is a new line from the cache, where single numbers share theirs.
        vectors = sum(n for n, array in zip(loads(width, height, length), (A, B)) if lanes.strides[array])
        step = max(sums / _A_CYCLE, read / _A_CYCLE, _LATENCY) + (read + 3 * vectors) / 24
        if height > _WAYS and any(stride and stride % _PAGE == 0 for stride in rows.strides[A : B + 1]):
            step *= 1.5
        if slides and not lanes.strides[A] and summed.strides[A] % _PAGE == 0 and summed.size > _WAYS:
            # As in a weight's gradient, where each place along the slide is then a line from further away.
            step += _MISS * min(length, length * slides[-1].strides[A] / LINE)
        return steps * step + _LOOP * loops + _TILE + sums * (_TOTAL if lanes is summed else _STORE)

    def tiles() -> Iterator[tuple[float, Tile]]:
        counts, most = (-(-columns.size // unit), rows.size, positions), host.registers - 2
        longest = most if slides and slides[-1].patterns <= _MOST_PATTERNS else 1
        sizes = list(map(_even_sizes, counts, (min(8, host.lanes), most, longest)))
        for size in itertools.product(*sizes):
            if math.prod(size) + min(loads(*size)) + 1 < host.registers:
                cuts = [
                    [(n, k) for n, k in ((tile, count // tile), (count % tile, 1)) if n]
                    for count, tile in zip(counts, size)
                ]
                total = code = 0.0
                for shape, number in (zip(*cut) for cut in itertools.product(*cuts)):
                    total += repeats * math.prod(number) * cycles(*shape)
                    code += _COMPILING * math.prod(shape) * (4 if size[2] > 1 else 1)
                yield (
                    total + code,
                    Tile(total, columns, rows, size[0] * unit, size[1], size[2], lanes is summed),
                )

    return min(tiles(), key=lambda entry: entry[0])[1]


def _even_sizes(count: int, most: int) -> list[int]:
    """For each number of tiles, the least size that covers `count`."""
    return sorted({-(-count // -(-count // size)) for size in range(1, min(count, most) + 1)})
