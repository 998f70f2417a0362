"""Swapping the last two axes, a square of vectors at a time."""

import dataclasses

import jax

from .calls import Kernel, Target
from .code import ZERO, Code, View

# For each square of lanes x lanes numbers, in cycles a lane.
_CYCLES_A_LANE = 12


def transposed(target: Target, array: jax.Array, count: int, rows: int, columns: int) -> jax.Array:
    """`array`, read as `count` matrices, with each transposed. Its shape is left as it was."""
    parts = target.parts_for(
        cycles(target.host.lanes, count, rows, columns), max(count, rows // target.host.lanes)
    )
    return Transposition(target.host, parts, count, rows, columns).call([array], [array.shape])[0]


def cycles(lanes: int, count: int, rows: int, columns: int) -> int:
    return _CYCLES_A_LANE * lanes * count * -(-rows // lanes) * -(-columns // lanes)


@dataclasses.dataclass(frozen=True)
class Transposition(Kernel):
    count: int
    rows: int
    columns: int

    def write(self, code: Code) -> None:
        by_matrix, at = self.count >= 4 * self.parts or self.count % self.parts == 0, code.moved
        for matrix in code.loop(self.count, shared=by_matrix):
            source, result = (
                at(view, matrix, self.rows * self.columns) for view in (*code.inputs, *code.outputs)
            )
            write_transposed(code, source, result, self.rows, self.columns, self.columns, not by_matrix)


def write_transposed(
    code: Code, source: View, result: View, rows: int, columns: int, stride: int, shared: bool = False
) -> None:
    """The rows of the source are `stride` apart."""
    at = code.moved
    for row, height in code.tiles(rows, code.lanes, shared):
        for column, width in code.tiles(columns, code.lanes):
            corner = at(at(source, row, stride), column)
            square = [code.load(corner, i * stride, width) if i < height else ZERO for i in range(code.lanes)]
            for _ in range(code.lanes.bit_length() - 1):
                even, odd = zip(*map(code.unzip, square[::2], square[1::2]))
                square = [*even, *odd]
            corner = at(at(result, column, rows), row)
            for i in range(width):
                code.store(square[i], corner, i * rows, height)
