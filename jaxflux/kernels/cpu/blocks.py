"""Choosing how a product is cut up for the cache and for the threads."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from .axes import OUT, A, Axis, B, Slide
from .tiles import Tile, summed_axis

# Numbers that may be read again and again from a core's second cache.
CACHED = 2**16
# An array of more numbers is seldom in the second cache, so its next part is fetched while one is worked on.
STREAMED = 2**17
# So many stay in the first cache however they lie. More are copied if each is then read so many times.
_FIRST_CACHE, _WORTH_PACKING = 2**12, 6
# A shorter sum would spend its time on adding to the results.
_FEWEST_TERMS = 256
# A block of this many summed terms is whole vectors on any processor.
_MOST_LANES = 16


class Blocks(NamedTuple):
    """What stays in the cache while all rows pass: so many `terms` by so many `columns` of the array `held`.

    If it is `packed`, it is first copied into strips as wide as a tile, which are then read in one run.
    """

    held: int
    terms: int
    columns: int
    packed: bool
    shares_terms: bool
    shares_columns: bool


def blocks_for(
    tile: Tile,
    axes: tuple[Axis, ...],
    slides: tuple[Slide, ...],
    sizes: Sequence[int],
    parts: int,
    is_plain_sum: bool,
) -> Blocks:
    """`sizes` are those of the result, `a` and `b`. Only a plain sum can be added up from the parts' own."""
    summed, columns = summed_axis(axes), tile.columns
    held, passing = (A, B) if tile.rows.strides[B] else (B, A)
    places = math.prod(slide.length if held == A else slide.terms for slide in slides)
    strips = -(-columns.size // tile.width)
    # As in a weight's gradient, where each term is a whole row or image.
    terms_are_outermost = summed.strides[passing] * summed.size == sizes[passing]

    # Groups or heads are shared if there are enough. Else the parts split whichever array is large.
    must_split = math.prod(axis.size for axis in axes if axis not in (summed, columns, tile.rows)) < parts
    has_small_result = 4 * parts * sizes[OUT] <= sizes[A] + sizes[B]
    shares_terms = (
        must_split and is_plain_sum and terms_are_outermost and has_small_result and parts <= summed.size
    )
    # A weight's gradient is split by rows, as the optimiser's update of it is.
    held_is_largest = sizes[held] > max(sizes[passing], sizes[OUT] * terms_are_outermost * (not slides))
    shares_columns = must_split and not shares_terms and held_is_largest and strips >= 2 * parts

    for_a_term = places * (columns.size if columns.strides[held] else 1)
    # Neighbouring rows of tiles then read the same lines of the other array.
    for_a_term += terms_are_outermost * sizes[passing] // summed.size
    unit = _MOST_LANES if tile.lanes_are_summed else 1
    fewest = -(-_FEWEST_TERMS * unit // max(1, int(math.prod(slide.table[0].mean() for slide in slides))))
    terms = _even_block(summed.size, max(CACHED // for_a_term, fewest), parts if shares_terms else 1, unit)
    strip = terms * places * tile.width
    panel = _even_block(
        strips,
        max(1, CACHED // strip) if columns.strides[held] else strips,
        parts if shares_columns else 1,
        1,
    )

    windows = math.prod(int(slide.table[0].sum()) for slide in slides)
    uses = -(-tile.rows.size // tile.height) * windows / (places * tile.length)
    has_strips = columns.strides[held] == 1 and not columns.strides[passing] and not tile.lanes_are_summed
    has_gaps = summed.strides[held] > tile.width and (strips > 1 or not slides)
    packed = has_strips and has_gaps and uses >= _WORTH_PACKING and _FIRST_CACHE < strip * panel <= 2 * CACHED
    return Blocks(held, terms, panel * tile.width, packed, shares_terms, shares_columns)


def _even_block(count: int, most: int, parts: int, unit: int) -> int:
    """A size near `most` that leaves each part as many blocks, and nothing over if that can be."""
    if (most := min(most, count // parts)) >= count:
        return count
    evenly = (n for n in range(most, most // 2, -1) if count % (n * parts) == 0 and n % unit == 0)
    blocks = parts * -(-count // (parts * most))
    return next(evenly, -(-count // blocks) if parts == 1 else max(1, count // blocks))


def busiest_share(tiles: float, parts: int) -> float:
    """The share of the work that falls to the busiest of so many parts."""
    whole = int(tiles)
    return max(-(-whole // parts), whole + (-whole * (parts - 1) // parts) + tiles - whole) / tiles
