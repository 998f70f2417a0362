"""Copying scattered rows. Each is asked for a few rows ahead, as it is seldom in the cache."""

import dataclasses

import jax

from .calls import Kernel, Target
from .code import Code, Index, View, constant

# So many numbers are on their way from memory at any time.
_AHEAD = 2048
_CYCLES_A_NUMBER = 1.5


def gathered(target: Target, array: jax.Array, rows: jax.Array) -> jax.Array:
    width = array.size // len(array)
    parts = target.parts_for(_CYCLES_A_NUMBER * len(rows) * width, len(rows))
    return Gather(target.host, parts, width).call([array, rows], [(len(rows), *array.shape[1:])])[0]


@dataclasses.dataclass(frozen=True)
class Gather(Kernel):
    width: int

    def write(self, code: Code) -> None:
        (array, rows), (result,), ahead = code.inputs, code.outputs, -(-_AHEAD // self.width)

        def source(number: Index) -> View:
            place = code.moved(rows, code.within(number, rows.size)[1])
            return code.moved(array, code.index_at(place, array.size // self.width), self.width)

        for number in code.loop(rows.size, shared=True):
            views = source(number), code.moved(result, number, self.width)
            later = source(code.shifted(constant(ahead), number, 1))
            for start, count in code.tiles(self.width, 4 * code.lanes):
                code.prefetch(code.moved(later, start), 0, count)
                for piece in code.pieces(count):
                    code.store(
                        code.load(code.moved(views[0], start), *piece), code.moved(views[1], start), *piece
                    )
