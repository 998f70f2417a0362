"""Taking rows by their numbers: those of a shuffled batch, and those of an embedding."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .choice import ONE_KERNEL, is_tuned, target_for
from .cpu.calls import Shape, Target
from .cpu.gathering import gathered
from .operation import Arrays, Operation


def look_up(table: jax.Array, rows: jax.Array) -> jax.Array:
    """`table[rows]`, with NaN for a row that is out of range."""
    if not is_tuned(table) or not ONE_KERNEL < table.size < 2**31 or rows.dtype != jnp.int32:
        return table.at[rows].get(mode="fill", fill_value=jnp.nan, wrap_negative_indices=False)
    # From the table as one vector: XLA is many times slower to clear a gradient that has short rows.
    starts = jnp.where((rows >= 0) & (rows < len(table)), rows * table.shape[1], -1)
    axes = lax.GatherDimensionNumbers((rows.ndim,), (), (0,))
    return lax.gather(
        table.ravel(), starts[..., None], axes, table.shape[1:], mode="fill", fill_value=jnp.nan
    )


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
