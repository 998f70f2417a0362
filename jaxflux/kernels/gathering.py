"""Taking the rows of a shuffled batch."""

import dataclasses
from typing import Any

import jax

from .choice import ONE_KERNEL, target_for
from .cpu.calls import Shape, Target
from .cpu.gathering import gathered
from .operation import Arrays, Operation


def take_rows(array: jax.Array, rows: jax.Array) -> jax.Array:
    """`array[rows]`, for int32 row numbers that are in range."""
    target, plain = target_for(array), _TakeRows(None).plain
    # A core that runs the step by itself takes only its own rows, as XLA fuses that cut with its own gather.
    if target is None or target.threads == 1 or len(rows) * array.size <= ONE_KERNEL * len(array):
        return plain(array, rows)[0]
    return _TakeRows(target)(array, rows)[0]


@dataclasses.dataclass(frozen=True)
class _TakeRows(Operation):
    def shapes(self, *shapes: Shape) -> list[Shape]:
        return [(*shapes[1], *shapes[0][1:])]

    def plain(self, *arrays: Any) -> Arrays:
        return [arrays[0].at[arrays[1]].get(mode="promise_in_bounds", wrap_negative_indices=False)]

    def native(self, target: Target, *arrays: Any) -> Arrays:
        return [gathered(target, *arrays)]
