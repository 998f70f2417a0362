"""A recurrent layer's whole loop over time, forwards and backwards. Each part takes its own sequences."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import jax

from .calls import Kernel, Target
from .code import Code, Index, View, constant
from .contraction import Contraction, in_strips
from .rows import RowFormula, Rows


@dataclasses.dataclass(frozen=True)
class Recurrence(Kernel):
    """Arrays are `(time, sequences, width)`, where the width is `units` times what `formula` says.

    Forwards, from `(weight, *inputs, *first states)` to each state's history, which starts with the first,
    and each step's `hidden state @ weight`. `formula` maps that, the inputs and the states to the next.
    """

    formula: RowFormula
    steps: int
    sequences: int
    units: int
    gates: int

    @property
    def _share(self) -> int:
        return -(-self.sequences // self.parts)

    def _product(self, rows: int, width: int | None = None) -> Contraction:
        return in_strips(self.host, rows, self.units, self.gates * self.units, width)

    def run(
        self, weight: jax.Array, arrays: list[jax.Array], shapes: list[tuple[int, ...]]
    ) -> list[jax.Array]:
        strips = weight.reshape(len(weight), -1, self._product(self._share).tile.columns.size).swapaxes(0, 1)
        return self.call([strips, *arrays], shapes)

    def _shares(self, code: Code) -> Iterator[tuple[Index, Rows, Contraction]]:
        width = self._product(self._share).tile.columns.size
        for first, rows in code.tiles(self.sequences, self._share, shared=True):
            yield first, Rows(self.host, 1, self.formula, rows, self.units, 1), self._product(rows, width)

    def _at(self, code: Code, first: Index, step: Index | int, view: View, count: int = 1) -> View:
        width = count * self.units
        return code.moved(code.moved(view, first, width), step, self.sequences * width)

    def _ahead(
        self, code: Code, rows: Rows, views: list[View], counts: Sequence[int], way: int
    ) -> list[tuple[View, int]]:
        """The same rows a step on, in the arrays that hold every gate."""
        width = self.gates * self.units
        return [
            (code.moved(view, way, self.sequences * width), rows.rows * width)
            for view, n in zip(views, counts)
            if n == self.gates
        ]

    def write(self, code: Code) -> None:
        (*histories, products), count = code.outputs, len(self.formula.written)
        weight, inputs, starts = code.inputs[0], code.inputs[1:-count], code.inputs[-count:]
        for first, rows, product in self._shares(code):
            at = functools.partial(self._at, code, first)
            for start, history in zip(starts, histories):
                code.copy(at(0, start), at(0, history), rows.rows * self.units)
            for step in code.loop(self.steps):
                read = list(
                    map(functools.partial(at, step), (products, *inputs, *histories), self.formula.read)
                )
                ahead = self._ahead(code, rows, read, self.formula.read, 1)
                product.write_on(code, read[0], [at(step, histories[0]), weight], ahead=ahead)
                following = code.shifted(constant(1), step, 1)
                rows.write_on(code, [*read, *(at(following, history) for history in histories)])


@dataclasses.dataclass(frozen=True)
class RecurrenceGradient(Recurrence):
    """From `(weight.T, *histories' gradients, products, *inputs, *histories)` to the gradients of the
    products, the first input, and the first states. `formula` gives these for one step, from the gradients of
    the next states and that step's part of the rest."""

    def _product(self, rows: int, width: int | None = None) -> Contraction:
        return in_strips(self.host, rows, self.gates * self.units, self.units, width)

    def write(self, code: Code) -> None:
        (weight, *given), running = code.inputs, code.outputs[2:]
        for first, rows, product in self._shares(code):
            at = functools.partial(self._at, code, first)
            now = [at(0, view) for view in running]
            for gradient, view in zip(given, now):
                code.copy(at(self.steps, gradient), view, rows.rows * self.units)
            for turn in code.loop(self.steps):
                here = functools.partial(at, code.shifted(constant(self.steps - 1), turn, -1))
                written = [here(view, self.gates) for view in code.outputs[:2]]
                views = [*map(here, given, counts := self.formula.read[len(now) :]), *written]
                rows.write_on(code, [*now, *views, *now])
                ahead = self._ahead(code, rows, views, (*counts, self.gates, self.gates), -1)
                product.write_on(code, now[0], [written[0], weight], adds=True, ahead=ahead)


def recurrence(
    kind: type[Recurrence], target: Target, formula: RowFormula, shape: tuple[int, ...], units: int
) -> Recurrence:
    """For products of this `shape`."""
    steps, sequences, width = shape
    # A part needs a few rows for each weight that it reads.
    parts = target.parts_for(
        steps * sequences * width * (units + 20) / target.host.lanes / 2, max(1, sequences // 2)
    )
    return kind(
        target.host, -(-sequences // -(-sequences // parts)), formula, steps, sequences, units, width // units
    )
