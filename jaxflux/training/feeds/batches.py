"""Batches as the compiled loop sees them: `count` of one shape, and perhaps a last one of another."""

import dataclasses
from typing import Any

import jax

from ...arrays import Tree
from ...kernels import take_rows
from ...runtime.slicing import Window


def _static() -> Any:
    return dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Rows:
    """Batches cut from arrays, in the row orders `(members, epochs, rows)` if there are any."""

    data: Tree
    orders: Any
    size: int = _static()
    count: int = _static()
    last_size: int = _static()

    @property
    def has_last(self) -> bool:
        return self.last_size > 0

    def batch(self, member: Any, epoch: Any, number: Any) -> Tree:
        return self._cut(member, epoch, number * self.size, self.size)

    def last(self, member: Any, epoch: Any) -> Tree:
        return self._cut(member, epoch, self.count * self.size, self.last_size)

    def _cut(self, member: Any, epoch: Any, first: Any, size: int) -> Tree:
        if self.orders is None:
            return Window(first, size).cut(self.data)
        _, epochs, length = self.orders.shape
        rows = Window((member * epochs + epoch) * length + first, size).cut(self.orders.ravel())
        # Fused with the slice, the gather would be a scalar loop, and be split over threads however small.
        rows = jax.lax.optimization_barrier(rows)
        return jax.tree.map(lambda array: take_rows(array, rows), self.data)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Stack:
    """Batches stacked along a new first axis."""

    stacked: Tree
    final: Tree
    count: int = _static()
    has_last: bool = _static()

    def batch(self, member: Any, epoch: Any, number: Any) -> Tree:
        return jax.tree.map(lambda a: a[0], Window(number, 1).cut(self.stacked))

    def last(self, member: Any, epoch: Any) -> Tree:
        return self.final


Batches = Rows | Stack
