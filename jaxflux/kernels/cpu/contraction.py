"""`out = activation(sum(a * b) + bias)` over any axes and slides, a tile of registers at a time."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from .axes import BIAS, OUT, A, Axis, B, Run, Slide
from .blocks import STREAMED, Blocks, busiest_share
from .calls import Kernel, add_rows
from .code import ZERO, Code, Index, Stream, Variable, Vector, View
from .formulas import of_numbers
from .host import Host
from .tiles import Tile, best_tile, summed_axis


class _At(NamedTuple):
    """Where the loops have got to: the place in each array, the tile's size, and the result on each slide.

    With `runs`, the tile holds `length` results along the last slide, and `results` lacks that slide.
    """

    views: tuple[View, ...]
    width: int = 1
    height: int = 1
    length: int = 1
    results: tuple[Index, ...] = ()
    runs: list[Run] | None = None
    streams: tuple[Stream, ...] = ()


Loop = Callable[..., Iterator[_At]]
Sums = dict[tuple[int, int, int], Variable]


@dataclasses.dataclass(frozen=True)
class Contraction(Kernel):
    """After the result, its outputs are each part's own sum, and each part's packed block, where needed."""

    axes: tuple[Axis, ...]
    slides: tuple[Slide, ...]
    tile: Tile
    blocks: Blocks
    activation: Callable[..., Any] | None

    def extents(self, terms: int) -> list[tuple[int, int]]:
        """The length and the stride of the summed axis and of each slide, in the array that is held."""
        held = self.blocks.held
        sliding = ((slide.length if held == A else slide.terms, slide.strides[held]) for slide in self.slides)
        return [(terms, summed_axis(self.axes).strides[held]), *sliding]

    @property
    def depth(self) -> int:
        """How many numbers a packed block holds for each column."""
        return math.prod(length for length, _ in self.extents(self.blocks.terms))

    @property
    def packed_strides(self) -> list[int]:
        """Those of the extents within a strip, which keeps them in their order."""
        extents, strides, stride = self.extents(self.blocks.terms), {}, self.tile.width
        for place in sorted(range(len(extents)), key=lambda place: extents[place][1]):
            strides[place], stride = stride, stride * extents[place][0]
        return [strides[place] for place in range(len(extents))]

    def scratch(self, results: int) -> list[tuple[int, int]]:
        own_sums = [(self.parts, results)] * self.blocks.shares_terms
        return own_sums + [(self.parts, self.depth * self.blocks.columns)] * self.blocks.packed

    def write(self, code: Code) -> None:
        out = code.own(code.outputs[1]) if self.blocks.shares_terms else code.outputs[0]
        self.write_on(code, out, code.inputs)

    def write_on(
        self,
        code: Code,
        out: View,
        inputs: list[View],
        adds: bool = False,
        ahead: Sequence[tuple[View, int]] = (),
    ) -> None:
        """For a product within another kernel. If it `adds`, it does so to what `out` holds.

        Meanwhile it fetches what comes `ahead`: so many numbers from each of these places.
        """
        steps = self.steps(summed_axis(self.axes).size)
        streams = tuple(Stream(code, view, count / steps) for view, count in ahead if view.size > STREAMED)
        _Writer(self, code).write(_At((out, *inputs), streams=streams), adds)

    def steps(self, terms: int) -> int:
        """How often a tile takes a term, in a product without slides."""
        tiles = {self.tile.rows: self.tile.height, self.tile.columns: self.tile.width}
        return terms * math.prod(-(-a.size // tiles.get(a, 1)) for a in self.axes if a.strides[OUT])

    def close(self, code: Code) -> None:
        if self.blocks.shares_terms:
            add_rows(code, code.outputs[1], code.outputs[0])


class _Writer:
    def __init__(self, kernel: Contraction, code: Code) -> None:
        self.kernel, self.code, self.tile, self.blocks = kernel, code, kernel.tile, kernel.blocks
        # As the innermost loops see them, which is in the packed block if there is one.
        self.summed, self.slides, self.strips = summed_axis(kernel.axes), kernel.slides, kernel.tile.columns
        if self.blocks.packed:
            held, (of_terms, *of_slides) = self.blocks.held, kernel.packed_strides
            changed = lambda axis, stride: (*axis.strides[:held], stride, *axis.strides[held + 1 :])
            self.summed = self.summed._replace(strides=changed(self.summed, of_terms))
            self.strips = self.strips._replace(strides=changed(self.strips, kernel.depth))
            self.slides = tuple(
                dataclasses.replace(s, strides=changed(s, n)) for s, n in zip(self.slides, of_slides)
            )

    def write(self, whole: _At, adds: bool) -> None:
        code, summed = self.code, summed_axis(self.kernel.axes)
        is_first = code.variable("false" if adds else "true", "i1")
        for start, terms in code.tiles(summed.size, self.blocks.terms, shared=self.blocks.shares_terms):
            ends = (
                (is_first.get(), code.equal(start, summed.size - terms))
                if adds or terms < summed.size
                else None
            )
            block = self._moved(whole, summed.strides, start)
            if self.blocks.shares_terms or self.kernel.parts == 1:
                block = self._streaming(block, summed, terms, self.kernel.steps(terms), (A, B))
            for at in _nested(self._loops(terms), block):
                self._store(at, self._sums(at, terms), ends)
            is_first.set("false")

    def _moved(self, at: _At, strides: Sequence[int], index: Index | int) -> _At:
        return at._replace(views=tuple(self.code.moved(v, index, s) for v, s in zip(at.views, strides)))

    def _streaming(self, at: _At, axis: Axis, count: int, steps: int, arrays: Sequence[int]) -> _At:
        """Over so many steps, fetches the next `count` along the axis, of arrays in which it is outermost."""
        if self.slides or count == axis.size:
            return at
        large = ((at.views[i], axis.strides[i]) for i in arrays if at.views[i].size > STREAMED)
        streams = [
            Stream(self.code, self.code.moved(view, count, stride), count * stride / steps)
            for view, stride in large
            if stride * axis.size == view.size
        ]
        return at._replace(streams=(*at.streams, *streams))

    # The loops over results

    def _loops(self, terms: int) -> list[Callable[[_At], Iterator[_At]]]:
        """Outermost first. The threads share the first that gives each about the same work."""
        tile, partial = self.tile, functools.partial
        others = [
            axis for axis in self.kernel.axes if axis.strides[OUT] and axis not in (tile.rows, tile.columns)
        ]
        loops: list[tuple[Loop, float]] = [(partial(self._each, axis), axis.size) for axis in others]
        loops.append(panels := (partial(self._panels, terms), tile.columns.size / self.blocks.columns))
        loops.append((partial(self._rows, terms), tile.rows.size / tile.height))
        loops += [
            (partial(self._each_result, s), s.results) for s in self.slides[: -1 if tile.length > 1 else None]
        ]
        unevenness = lambda loop: max(1.1, busiest_share(max(1, loop[1]), self.code.parts) * self.code.parts)
        shared = panels if self.blocks.shares_columns else min(loops, key=unevenness)
        shares_results = self.kernel.parts > 1 and not self.blocks.shares_terms
        outer = [partial(loop, shared=shares_results and loop is shared[0]) for loop, _ in loops]
        return [*outer, *[self._tiles_of_results] * (tile.length > 1), self._strips]

    def _each(self, axis: Axis, at: _At, shared: bool) -> Iterator[_At]:
        for index in self.code.loop(axis.size, shared):
            yield self._moved(at, axis.strides, index)

    def _panels(self, terms: int, at: _At, shared: bool) -> Iterator[_At]:
        for start, width in self.code.tiles(self.tile.columns.size, self.blocks.columns, shared):
            panel = self._moved(at, self.tile.columns.strides, start)._replace(width=width)
            yield self._pack(panel, terms) if self.blocks.packed else panel

    def _pack(self, at: _At, terms: int) -> _At:
        code, held = self.code, self.blocks.held
        block = code.own(code.outputs[-1])
        extents = sorted(
            zip(self.kernel.extents(terms), self.kernel.packed_strides), key=lambda extent: -extent[1]
        )
        loops = [
            functools.partial(self._each, Axis("", n, (old, new)), shared=False) for (n, old), new in extents
        ]
        for line in _nested(loops, _At((at.views[held], block))):
            for start, width in code.tiles(at.width, self.tile.width):
                source, copy = self._moved(line, (1, self.kernel.depth), start).views
                for piece in code.pieces(width):
                    code.store(code.load(source, *piece), copy, *piece)
        return at._replace(views=tuple(block if i == held else view for i, view in enumerate(at.views)))

    def _rows(self, terms: int, at: _At, shared: bool) -> Iterator[_At]:
        for start, height in self.code.tiles(self.tile.rows.size, self.tile.height, shared):
            rows = self._moved(at, self.tile.rows.strides, start)._replace(height=height)
            # Only where whole rows are used do they lie in one run.
            whole = [OUT] * (at.width == self.tile.columns.size) + [A + B - self.blocks.held] * (
                terms == self.summed.size
            )
            yield self._streaming(
                rows, self.tile.rows, height, terms * -(-at.width // self.tile.width), whole
            )

    def _strips(self, at: _At) -> Iterator[_At]:
        for start, width in self.code.tiles(at.width, self.tile.width):
            yield self._moved(at, self.strips.strides, start)._replace(width=width)

    def _each_result(self, slide: Slide, at: _At, shared: bool) -> Iterator[_At]:
        for result in self.code.loop(slide.results, shared):
            yield self._moved(at, (slide.strides[OUT], 0, 0, 0), result)._replace(
                results=(*at.results, result)
            )

    def _tiles_of_results(self, at: _At) -> Iterator[_At]:
        slide, length = self.slides[-1], self.tile.length
        step = length * slide.divisor * slide.strides[OUT], length * slide.per_result * slide.strides[A], 0, 0
        for stretch in slide.stretches(length):
            start = self._moved(at, (slide.strides[OUT], 0, 0, 0), stretch.first)
            for number in self.code.loop(stretch.tiles):
                yield self._moved(start, step, number)._replace(length=stretch.size, runs=stretch.runs)

    # The loops over terms

    def _sums(self, at: _At, terms: int) -> Sums:
        columns = range(0, at.width, 1 if self.tile.lanes_are_summed else self.code.lanes)
        places = itertools.product(range(at.length), range(at.height), columns)
        sums = {place: self.code.variable(ZERO) for place in places}
        walks = [
            functools.partial(self._walk, slide, result) for slide, result in zip(self.slides, at.results)
        ]
        last = self.slides[-1] if self.slides else None
        # The innermost loop is the one with the nearest terms, unless that is short.
        if (
            last
            and last.terms >= 8
            and last.strides[A] < self.summed.strides[A]
            and not self.tile.lanes_are_summed
        ):
            for outer, _ in self._terms(at, terms):
                for inner, positions in itertools.chain.from_iterable(map(self._runs, _nested(walks, outer))):
                    self._multiply(inner, sums, positions, 1)
        else:
            for outer, positions in itertools.chain.from_iterable(map(self._runs, _nested(walks, at))):
                for inner, count in self._terms(outer, terms):
                    self._multiply(inner, sums, positions, count)
        return sums

    def _terms(self, at: _At, terms: int) -> Iterator[tuple[_At, int]]:
        unit = self.code.lanes if self.tile.lanes_are_summed else 1
        # Several terms to a turn share the cost of its streams, and so few need no loop.
        is_unrolled = unit == 1 and (at.streams or terms <= 4)
        together = next(n for n in (4, 3, 2, 1) if terms % n == 0) if is_unrolled else unit
        for start, count in self.code.tiles(terms, together):
            for stream in at.streams:
                stream.advance(count)
            turn = self._moved(at, self.summed.strides, start)
            for term in range(0, count, unit):
                yield self._moved(turn, self.summed.strides, term), min(unit, count)

    def _walk(self, slide: Slide, result: Index, at: _At) -> Iterator[_At]:
        for term, place in slide.walk(self.code, result):
            yield self._moved(
                self._moved(at, (0, slide.strides[A], 0, 0), place), (0, 0, slide.strides[B], 0), term
            )

    def _runs(self, at: _At) -> Iterator[tuple[_At, dict[int, int]]]:
        """Each term of the last slide, with the offset in `a` for each result of the tile that takes it."""
        if at.runs is None:
            yield at, {0: 0}
            return
        slide = self.slides[-1]
        a, b = slide.strides[A], slide.strides[B]
        for run in at.runs:
            start = self._moved(at, (0, 0, b, 0), run.first)
            for turn in self.code.loop(run.terms):
                here = self._moved(start, (0, slide.place_step * a, slide.term_step * b, 0), turn)
                yield here, {position: place * a for position, place in run.places.items()}

    def _multiply(self, at: _At, sums: Sums, positions: dict[int, int], terms: int) -> None:
        code, rows, columns = self.code, self.tile.rows.strides, self.tile.columns.strides

        def source(array: int, position: int, row: int, column: int) -> tuple[int, int, int]:
            """The array, the offset, and how many lanes are read; 0 for one number in all."""
            offset = row * rows[array] + column * columns[array] + (positions[position] if array == A else 0)
            lanes = min(code.lanes, at.width - column) if columns[array] else 0
            return array, offset, terms if self.tile.lanes_are_summed else lanes

        @functools.cache
        def read(array: int, offset: int, lanes: int) -> Vector:
            return (
                code.load(at.views[array], offset, lanes) if lanes else code.spread(at.views[array], offset)
            )

        work = [
            (source(A, *place), source(B, *place), total)
            for place, total in sums.items()
            if place[0] in positions
        ]
        # The side with fewer vectors stays in registers, and the other passes through.
        passing = max((0, 1), key=lambda side: len({entry[side] for entry in work}))
        for a, b, total in sorted(work, key=lambda entry: entry[passing]):
            total.set(code.function("fmuladd", read(*a), read(*b), total.get()))

    def _store(self, at: _At, sums: Sums, ends: tuple[str, str] | None) -> None:
        """Among several blocks of terms, `ends` tells whether this is the first, and whether the last."""
        code, rows, columns = self.code, self.tile.rows.strides, self.tile.columns.strides
        along = self.slides[-1].strides[OUT] * self.slides[-1].divisor if self.slides else 0
        for position, row, (column, count) in itertools.product(
            range(at.length), range(at.height), code.pieces(at.width)
        ):
            if self.tile.lanes_are_summed:
                value = code.totals([sums[position, row, column + lane].get() for lane in range(count)])
            else:
                value = sums[position, row, column].get()
            place = at.views[OUT], position * along + row * rows[OUT] + column, count
            if ends:
                value = code.add(value, code.select(ends[0], ZERO, code.load(*place), "i1"))
            bias = None
            if len(at.views) > BIAS:
                source = at.views[BIAS], row * rows[BIAS] + column * columns[BIAS]
                bias = code.load(*source, count) if columns[BIAS] else code.spread(*source)
            finished = finish(code, value, bias, self.kernel.activation)
            code.store(
                code.select(ends[1], finished, value, "i1") if ends and finished != value else finished,
                *place,
            )


def in_cache(host: Host, axes: tuple[Axis, ...], rows: Axis) -> Contraction:
    """A product on one thread, of arrays that are in the cache already. The last axis is the columns."""
    blocks = Blocks(B, summed_axis(axes).size, axes[-1].size, False, False, False)
    return Contraction(host, 1, axes, (), best_tile(host, axes, (), axes[-1], rows), blocks, None)


def in_strips(
    host: Host, rows: int, inputs: int, outputs: int, width: int | None = None, outer: tuple[Axis, ...] = ()
) -> Contraction:
    """`in_cache`, for `a @ b` where `b` is `(strips, inputs, width)`. By default a strip is as wide as a
    tile, if that divides the outputs."""
    if width is None:
        width = in_strips(host, rows, inputs, outputs, outputs, outer).tile.width
        width = outputs if outputs % width else width
    axes = (
        *outer,
        Axis("strip", outputs // width, (width, 0, inputs * width, 0)),
        Axis("row", rows, (outputs, inputs, 0, 0)),
        Axis("input", inputs, (0, 1, width, 0)),
        Axis("output", width, (1, 0, 1, 0)),
    )
    return in_cache(host, axes, axes[-3])


def finish(code: Code, value: Vector, bias: Vector | None, activation: Callable[..., Any] | None) -> Vector:
    value = value if bias is None else code.add(value, bias)
    return of_numbers(activation, 1).write(code, [[value]])[0][0] if activation else value


def _nested(loops: Sequence[Callable[[_At], Iterator[_At]]], at: _At) -> Iterator[_At]:
    if not loops:
        yield at
        return
    for inner in loops[0](at):
        yield from _nested(loops[1:], inner)
