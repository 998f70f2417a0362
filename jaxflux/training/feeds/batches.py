"""Batches as the compiled loop sees them: `count` of one shape, and perhaps a last one of another."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from ...arrays import Tree
from ...kernels import take_rows
from ...runtime.placement import Placement
from ...runtime.slicing import Window, weighted_by


def _static() -> Any:
    return dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Rows:
    """Batches cut from the first so many `rows` of arrays, in `orders` of those if there are any.

    The number of rows is a value and no shape, so data sets of nearly one size share a program. Each member's
    orders follow one another, by epoch. If it `fills`, a short last batch takes the rows before it too, with
    no weight, and so needs no step of its own in the program.
    """

    data: Tree
    orders: Any
    rows: Any
    size: int = _static()
    last_size: int = _static()
    fills: bool = dataclasses.field(default=False, metadata={"static": True})

    has_several = True

    @property
    def count(self) -> Any:
        return (self.rows + (self.size - 1) * self.fills) // self.size

    @property
    def has_last(self) -> bool:
        return self.last_size > 0

    def batch(self, member: Any, epoch: Any, number: Any) -> Tree:
        if not self.fills:
            return self._cut(member, epoch, number * self.size, self.size)
        first = jnp.minimum(number * self.size, self.rows - self.size)
        is_new = first + jnp.arange(self.size) >= number * self.size
        return weighted_by(is_new, self._cut(member, epoch, first, self.size))

    def last(self, member: Any, epoch: Any) -> Tree:
        return self._cut(member, epoch, self.rows - self.last_size, self.last_size)

    def _cut(self, member: Any, epoch: Any, first: Any, size: int) -> Tree:
        if self.orders is None:
            return Window(first, size).cut(self.data)
        first += member * self.orders.shape[1] + epoch * self.rows
        # Fused with the slice, the gather would be a scalar loop, and be split over threads however small.
        rows = jax.lax.optimization_barrier(Window(first, size).cut(self.orders.ravel()))
        return jax.tree.map(lambda array: take_rows(array, rows), self.data)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Stack:
    """Batches stacked along a new first axis."""

    stacked: Tree
    final: Tree
    count: int = _static()
    has_last: bool = _static()

    @property
    def has_several(self) -> bool:
        return self.count > 0

    def batch(self, member: Any, epoch: Any, number: Any) -> Tree:
        return jax.tree.map(lambda a: a[0], Window(number, 1).cut(self.stacked))

    def last(self, member: Any, epoch: Any) -> Tree:
        return self.final

    def placed(self, placement: Placement) -> Stack:
        stacked, final = placement.put_rows(self.stacked, 1), placement.put_rows(self.final)
        return Stack(stacked, final, self.count, self.has_last)


Batches = Rows | Stack
