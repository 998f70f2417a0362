"""Arrays as code for their elements, and the loops that put them into memory.

Element-wise operations and changes of shape stay expressions until something needs them in memory, so a
product, its bias and its activation share one loop nest.

Sums keep the last axis innermost, with a running total for each entry: compilers vectorise that without
reordering any addition. Each statement adds several terms, so that a total is loaded and stored less often,
and a large product fills several rows at once, so that a weight is too.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..graph.building import identity
from ..graph.nodes import Kind, Node, Place, Shape
from .indices import ZERO, Index, flat
from .listing import Language, Listing

Position = Sequence[Index]
# From an entry's position, a position on the folded axes and the entry's group, to the code for one term.
Term = Callable[[Position, Position, Index], str]

# A window of 3 x 3 fits into one statement; a longer axis goes in bundles.
_MOST_TERMS, _BUNDLE, _MOST_ROWS = 9, 8, 6
# Below this many operations, short code matters more than fast code.
LARGE = 10_000


class Totals(NamedTuple):
    """`fill` computes the array `total` for `rows` positions on all axes but the last."""

    kind: Kind
    rows: int
    fill: Callable[[Sequence[Position]], None]


@dataclasses.dataclass(frozen=True)
class Value:
    """An array as the code for any one of its elements."""

    shape: Shape
    kind: Kind
    at: Callable[[Position], str]
    place: Place = ()
    operations: int = 0
    # The array and the index from which the elements lie in order, if they do.
    memory: tuple[str, Index] | None = None
    # What `at` reads from, if it holds only inside a sum's own loops.
    totals: Totals | None = None


class Writer:
    def __init__(self, language: Language) -> None:
        self.language, self.listing = language, Listing(language)
        self._current_total = ZERO

    def in_memory(self, array: str, start: Index, shape: Shape, kind: Kind) -> Value:
        at = lambda position: self.language.element(array, start + flat(position, shape))
        return Value(shape, kind, at, memory=(array, start))

    def new(self, shape: Shape, kind: Kind) -> Value:
        return self.in_memory(self.listing.scratch(kind, math.prod(shape)), ZERO, shape, kind)

    def copy(self, x: Value, target: Value, offsets: Sequence[int] = ()) -> None:
        def assign(position: Position) -> None:
            moved = [index + offset for index, offset in zip(position, offsets)] if offsets else position
            self.listing.assign(target.at(moved), x.at(position))

        if not math.prod(x.shape):
            return
        self.listing.heading(x.place)
        if x.totals is None:
            with self.listing.loops(x.shape) as position:
                assign(position)
            return
        *outer, height, width = (1, 1, *x.shape)
        rows = x.totals.rows
        with self.listing.block(self.language.scope):
            self.listing.local("total", x.totals.kind, rows * width)
            with self.listing.loops((*outer, height // rows)) as (*position, band):
                x.totals.fill([[*position, band * rows + row][2:] for row in range(rows)])
                with self.listing.loops((rows, width)) as (row, column):
                    self._current_total = flat([row, column], (rows, width))
                    assign([*position, band * rows + row, column][2:])

    def stored(self, x: Value) -> Value:
        target = self.new(x.shape, x.kind)
        self.copy(x, target)
        return target

    def settled(self, x: Value) -> Value:
        """`x`, such that reading an element computes nothing."""
        return self.stored(x) if x.operations else x

    def unordered(self, x: Value) -> Value:
        """`x`, such that its elements can be read in any order."""
        return self.stored(x) if x.totals else x

    def replace(self, state: Sequence[Value], new: Sequence[Value]) -> None:
        """Every part of the new state is computed before any of the old one is lost."""
        arrays = {old.memory[0] for old in state if old.memory}
        new = [x if x.memory and x.memory[0] not in arrays else self.stored(x) for x in new]
        for old, value in zip(state, new):
            self.copy(value, old)

    def fold(self, node: Node, over: Shape, term: Term) -> Value:
        """The sum, or the node's own `function`, of the terms for all positions in the shape `over`."""
        function, groups = node.options.get("function", "add"), node.options.get("groups", 1)
        language, place = self.language, node.origin.place

        def combined(terms: list[str]) -> str:
            if function == "add":
                return f"({' + '.join(terms)})"
            return functools.reduce(lambda a, b: language.apply(function, node.kind, [a, b]), terms)

        if math.prod(over) <= _MOST_TERMS and groups == 1:
            at = lambda position: combined([term(position, inner, ZERO) for inner in _all_positions(over)])
            return Value(node.shape, node.kind, at, place, operations=3)

        height, width = (1, 1, *node.shape)[-2:]
        shares_weights = node.op in ("matmul", "correlate") and node.size * math.prod(over) >= LARGE
        rows = max(n for n in range(1, _MOST_ROWS + 1) if height % n == 0) if shares_weights else 1

        def fill(positions: Sequence[Position]) -> None:
            with self.listing.loops((rows * width,)) as (entry,):
                start = language.number(identity(function, node.kind), node.kind)
                self.listing.assign(language.element("total", entry), start)
            for bundle in self._bundles(over):
                with self.listing.loops((groups, width // groups)) as (group, member):
                    column = flat([group, member], (groups, width // groups))
                    for row, position in enumerate(positions):
                        total = language.element("total", column + row * width)
                        terms = [term([*position, column][: node.ndim], inner, group) for inner in bundle]
                        if function == "add":
                            self.listing.assign(total, combined(terms), "+=")
                        else:
                            self.listing.assign(total, combined([total, *terms]))

        at = lambda _: language.element("total", self._current_total)
        return Value(node.shape, node.kind, at, place, operations=1, totals=Totals(node.kind, rows, fill))

    def _bundles(self, over: Shape) -> Iterator[list[Position]]:
        """Opens loops over `over`, and gives inside them the positions that one statement takes."""
        split = next(axis for axis in range(len(over) + 1) if math.prod(over[axis:]) <= _MOST_TERMS)
        if math.prod(over[split:]) > 1 or not split:
            with self.listing.loops(over[:split]) as outer:
                yield [[*outer, *inner] for inner in _all_positions(over[split:])]
            return
        (count, rest), units = divmod(over[split - 1], _BUNDLE), [ZERO] * (len(over) - split)
        with self.listing.loops(over[: split - 1]) as outer:
            with self.listing.loops((count,)) as (bundle,):
                yield [[*outer, bundle * _BUNDLE + i, *units] for i in range(_BUNDLE)]
            if rest:
                yield [[*outer, ZERO + (count * _BUNDLE + i), *units] for i in range(rest)]


def _all_positions(shape: Shape) -> list[Position]:
    return [[ZERO + index for index in position] for position in np.ndindex(shape)]
