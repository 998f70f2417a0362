"""Batches as the compiled loop sees them: `count` of one shape, and perhaps a last one of another."""

import dataclasses
from typing import Any

import jax

from ..arrays import Tree


def _static() -> Any:
    return dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Rows:
    """Batches cut from arrays, in the row orders `(epochs, rows)` if there are any."""

    data: Tree
    orders: Any
    size: int = _static()
    count: int = _static()
    last_size: int = _static()

    @property
    def has_last(self) -> bool:
        return self.last_size > 0

    def batch(self, epoch: Any, number: Any) -> Tree:
        return self._cut(epoch, number * self.size, self.size)

    def last(self, epoch: Any) -> Tree:
        return self._cut(epoch, self.count * self.size, self.last_size)

    def _cut(self, epoch: Any, first: Any, size: int) -> Tree:
        if self.orders is None:
            return jax.tree.map(lambda a: _slice(a, first, size), self.data)
        rows = _slice(self.orders.ravel(), epoch * self.orders.shape[1] + first, size)
        return jax.tree.map(
            lambda a: a.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False), self.data
        )

    def member_axes(self) -> Any:
        """For `vmap` over runs that share the data, each with orders of its own."""
        return dataclasses.replace(self, data=None, orders=None if self.orders is None else 0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Stack:
    """Batches stacked along a new first axis."""

    stacked: Tree
    final: Tree
    count: int = _static()
    has_last: bool = _static()

    def batch(self, epoch: Any, number: Any) -> Tree:
        return jax.tree.map(lambda a: _slice(a, number, 1)[0], self.stacked)

    def last(self, epoch: Any) -> Tree:
        return self.final

    def member_axes(self) -> Any:
        return None


def _slice(array: jax.Array, first: Any, size: int) -> jax.Array:
    return jax.lax.dynamic_slice_in_dim(array, first, size, allow_negative_indices=False)


Batches = Rows | Stack
