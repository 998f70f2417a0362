"""A formula for each row of some matrices, with sums over the rows."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from .blocks import STREAMED
from .calls import Kernel, Shape, Target, add_rows
from .code import ZERO, Code, View
from .formulas import Formula, Row

# A sum runs in a register for so many rows, which also keeps its rounding small.
_BLOCK = 64
# So many vectors side by side hide the time that an addition takes.
_VECTORS = 4
_CYCLES_A_VECTOR = 6
# How many numbers ahead a run is fetched.
_AHEAD = 1024


class RowFormula(NamedTuple):
    """`function(*rows, *vectors)` gives rows to write, and then so many to sum.

    `read` and `written` tell for each matrix how many times as wide as the narrowest it is, which `function`
    may `split` or `concatenate` it into. It may reduce along a row if that `is_whole`.
    """

    function: Callable[..., Any]
    read: tuple[int, ...]
    written: tuple[int, ...]
    summed: int = 0
    is_whole: bool = False

    def shapes(self, first: Shape) -> list[Shape]:
        width = first[-1] // self.read[0]
        return [*((*first[:-1], count * width) for count in self.written), *[(width,)] * self.summed]


def over_rows(target: Target, formula: RowFormula, arrays: list[jax.Array]) -> list[jax.Array]:
    shape, lanes, counts = arrays[0].shape, target.host.lanes, (*formula.read, *formula.written)
    rows, width = math.prod(shape[:-1]), shape[-1] // formula.read[0]
    # Short rows are laid end to end, until they fill whole vectors.
    fits = (n for n in range(1, max(1, _VECTORS * lanes // width) + 1) if rows % n == 0)
    filled = lambda n: (n * width / (n * width + -n * width % lanes), n)
    fold = 1 if formula.is_whole or max(counts) > 1 else max(fits, key=filled)
    parts = target.parts_for(_CYCLES_A_VECTOR * sum(counts) * rows * width / lanes, rows // fold)
    shapes, scratch = formula.shapes(shape), formula.summed + (len(arrays) - len(formula.read)) * (fold > 1)
    kernel = Rows(target.host, parts, formula, rows // fold, width, fold)
    return kernel.call(arrays, [*shapes, *[(parts * fold, width)] * scratch])[: len(shapes)]


@dataclasses.dataclass(frozen=True)
class Rows(Kernel):
    """Each of the `rows` here is `fold` true rows of `width`. After the written matrices and the sums, the
    outputs are each part's own sums, and its own copies of the vectors, repeated `fold` times."""

    formula: RowFormula
    rows: int
    width: int
    fold: int

    @property
    def length(self) -> int:
        return self.fold * self.width

    def _sums(self, code: Code) -> tuple[list[View], list[View], list[View]]:
        rest, count = code.outputs[len(self.formula.written) :], self.formula.summed
        return rest[:count], rest[count : 2 * count], rest[2 * count :]

    def write(self, code: Code) -> None:
        sums, copies = (list(map(code.own, views)) for views in self._sums(code)[1:])
        for view in sums:
            code.clear(view, self.length)
        vectors, counts = code.inputs[len(self.formula.read) :], (*self.formula.read, *self.formula.written)
        for source, copy in zip(vectors, copies):
            for number in code.loop(self.fold):
                code.copy(source, code.moved(copy, number, self.width), self.width)
        matrices = *code.inputs[: len(self.formula.read)], *code.outputs[: len(self.formula.written)]
        even = (n for n in range(_BLOCK, _BLOCK // 4, -1) if self.rows % (n * self.parts) == 0)
        for first, rows in code.tiles(
            self.rows, next(even, min(_BLOCK, self.rows // self.parts)), shared=True
        ):
            starts = [code.moved(view, first, n * self.length) for view, n in zip(matrices, counts)]
            dataclasses.replace(self, rows=rows).write_on(code, starts, copies or vectors, sums)

    def write_on(
        self, code: Code, matrices: list[View], vectors: Sequence[View] = (), sums: Sequence[View] = ()
    ) -> None:
        """All rows on one thread, within another loop."""
        at_once = max(1, _VECTORS // max(self.formula.read)) * code.lanes
        # Without sums to keep in registers, each row is read in one run.
        by_rows = not (vectors or sums) and max(self.formula.read) > 1
        for row in code.loop(self.rows if by_rows else 1):
            starts = [
                code.moved(view, row, n * self.length)
                for view, n in zip(matrices, (*self.formula.read, *self.formula.written))
            ]
            for column, width in code.tiles(self.length, self.length if self.formula.is_whole else at_once):
                views = ([code.moved(view, column) for view in some] for some in (starts, vectors, sums))
                self._block(code, 1 if by_rows else self.rows, width, *views)

    def _block(self, code: Code, rows: int, width: int, *views: list[View]) -> None:
        (matrices, vectors, sums), (function, read, written, _, is_whole) = views, self.formula
        pieces = lambda n: [
            (i * self.length + at, lanes) for i in range(n) for at, lanes in code.pieces(width)
        ]
        load = lambda view, count=1: [code.load(view, *piece) for piece in pieces(count)]
        spread = lambda row, count=1: row * len(pieces(count)) if len(row) == 1 else row
        # Traced for whole vectors, a row splits where they do.
        traced = width if is_whole else len(pieces(1)) * code.lanes
        formula = _formula(function, tuple(count * traced for count in (*read, *[1] * len(vectors))))
        known: dict[Any, Row] = {}
        formula.write(code, [*[None] * len(read), *map(load, vectors)], known)
        running = [[code.variable(ZERO) for _ in pieces(1)] for _ in sums]
        for row in code.loop(rows):
            here = [code.moved(view, row, n * self.length) for view, n in zip(matrices, (*read, *written))]
            for view, n in zip(here, (*read, *written)):
                if view.size > STREAMED and n == 1 < rows:
                    # The same place in the next block, unless rows are read in one run.
                    code.prefetch(
                        view, rows * self.length if width < self.length else max(width, _AHEAD), width
                    )
            results = formula.write(code, list(map(load, here, read)), known)
            for view, count, result in zip(here[len(read) :], written, results):
                for piece, vector in zip(pieces(count), spread(result, count)):
                    code.store(vector, view, *piece)
            for variables, result in zip(running, results[len(written) :]):
                for variable, vector in zip(variables, spread(result)):
                    variable.set(code.binary("fadd contract", variable.get(), vector))
        for view, variables in zip(sums, running):
            for piece, before, variable in zip(pieces(1), load(view), variables):
                code.store(code.add(before, variable.get()), view, *piece)

    def close(self, code: Code) -> None:
        for total, own in zip(*self._sums(code)[:2]):
            add_rows(code, own, total)


_formula = functools.lru_cache(maxsize=256)(Formula)
