"""Working through a batch in slices of rows, which bounds memory and keeps the work in cache."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..arrays import Signature, Tree, count_rows, is_key, signature
from ..descriptions import Description
from ..layers import Layer
from ..layers.facts import INFERENCE, numbers_per_row, rows_are_independent
from ..layers.padded import aligned
from .placement import Placement
from .plan import given_plan

# In inference a slice's activations hold about this many numbers: what a cache holds, or what fills an
# accelerator. It has a few rows all the same, unless those would be huge.
_CPU_NUMBERS, _ACCELERATOR_NUMBERS, _HUGE = 2**20, 2**27, 2**23
FEW_ROWS = 32


class Window(NamedTuple):
    """`size` neighbouring rows. `first` may be traced."""

    first: Any
    size: int

    def cut(self, batch: Tree) -> Tree:
        return jax.tree.map(
            lambda a: jax.lax.dynamic_slice_in_dim(a, *self, allow_negative_indices=False), batch
        )


def weighted_by(counts: jax.Array, batch: tuple[Any, ...]) -> tuple[Any, ...]:
    """`(x, y)` or `(x, y, weights)`, with weight only on the rows that it `counts`."""
    x, y, *weights = batch
    return x, y, weights[0] * aligned(counts, weights[0]) if weights else jnp.float32(counts)


class Sliced(Description, builtin=True):
    """A gradient as the weighted mean of those of slices of so many `rows`.

    `is_separable(batch, sizes)` tells whether that is proved. With `own_keys`, each slice draws anew.
    """

    gradient: Any
    rows: int | None
    is_separable: Any
    own_keys: bool = False
    placement: Placement | None = None

    def __call__(self, params: Any, batch: Tree, key: jax.Array) -> Any:
        total = signature(batch).rows
        if total is None or not self.may_cut(batch, total):
            return self.gradient(params, batch, key)
        return self.within(Window(0, total), params, batch, key)

    def may_cut(self, batch: Tree, total: int) -> bool:
        """Whether so many rows of the batch can be taken apart from the others, and in slices."""
        return self.is_separable(signature(batch), slice_sizes(total, self.rows))

    def within(self, window: Window, params: Any, batch: Tree, key: jax.Array) -> Any:
        if (self.rows or window.size) >= window.size:
            return self.gradient(params, window.cut(batch), key)

        def outcome_of(statistics: Tree, part: Tree, number: Any) -> Any:
            own_key = jax.random.fold_in(key, number) if self.own_keys else key
            return self.gradient(params._replace(statistics=statistics), part, own_key)

        def add_slice(mean: Any, part: Tree, number: Any) -> tuple[Any, None]:
            new = outcome_of(mean.statistics, part, number)
            weight = mean.weight + new.weight
            share = new.weight / jnp.maximum(weight, jnp.finfo(weight.dtype).tiny)
            # A mean over no rows may be NaN.
            blend = lambda old, x: jnp.where(share == 0, old, old + (x - old) * share).astype(old.dtype)
            grads, figures = jax.tree.map(blend, (mean.grads, mean.figures), (new.grads, new.figures))
            return new._replace(grads=grads, figures=figures, weight=weight), None

        return scan_slices(
            add_slice, self.gradient.nothing(params), batch, self.rows, window, self.placement
        )[0]


class Recomputed(Description, builtin=True):
    """A forward pass that keeps only so many rows' activations at once, for a loss that is no mean."""

    forward: Any
    rows: int
    is_separable: Any
    placement: Placement | None = None

    def __call__(self, params: Tree, x: Any, key: jax.Array) -> tuple[Any, Tree]:
        total = signature(x).rows
        if total is None or not self.is_separable(signature((x,)), slice_sizes(total, self.rows)):
            return self.forward(params, x, key)

        @jax.checkpoint
        def one_slice(params: Tree, x: Any, number: Any) -> tuple[Tree, Any]:
            output, new = self.forward(params, x, jax.random.fold_in(key, number))
            return jax.tree.map(lambda old, a: a if is_key(a) else a.astype(old.dtype), params, new), output

        return scan_slices(one_slice, params, x, self.rows, placement=self.placement)[::-1]


def slice_sizes(total: int, rows: int | None) -> tuple[int, ...]:
    """The lengths of the slices that `scan_slices` makes."""
    rows = min(rows or total, total)
    return (rows, total % rows) if total % rows else (rows,)


def scan_slices(
    function: Callable[[Tree, Tree, Any], tuple[Tree, Tree]],
    carry: Tree,
    batch: Tree,
    rows: int | None,
    within: Window | None = None,
    placement: Placement | None = None,
) -> tuple[Tree, Tree]:
    """Runs `function(carry, slice, number)`, which gives `(carry, outputs)`, and joins the outputs' rows.

    The devices of a `placement` share each slice.
    """
    first, total = within or Window(0, count_rows(batch))
    rows = min(rows or total, total)
    count, remainder = divmod(total, rows)
    cut = lambda number, size=rows: Window(first + number * rows, size).cut(batch)
    if rows == total:
        return function(carry, cut(0), 0)
    split, slices = placement.split if placement else lambda batch: batch, None
    if placement and placement.shares > 1:
        # To cut at a place that varies, each device would first gather all rows.
        whole_slices = Window(first, count * rows).cut(batch)
        slices = placement.split(
            jax.tree.map(lambda a: a.reshape(count, rows, *a.shape[1:]), whole_slices), 1
        )
    run = lambda carry, now: function(carry, cut(now[0]) if slices is None else split(now[1]), now[0])
    carry, stacked = jax.lax.scan(run, carry, (jnp.arange(count), slices))
    outputs = jax.tree.map(lambda a: a.reshape(count * rows, *a.shape[2:]), stacked)
    if remainder:
        carry, last = function(carry, split(cut(count, remainder)), count)
        outputs = jax.tree.map(lambda *parts: jnp.concatenate(parts), outputs, last)
    return carry, outputs


def even_rows(total: int, most: int) -> int:
    """A slice's length near `most` that divides `total` if one does, since a remainder compiles again."""
    if total <= most:
        return total
    # A single row is traced in its own way, of which nothing could be proved.
    lengths = range(most, most // 2, -1)
    return min(lengths, key=lambda rows: (total % rows > 0, total % rows == 1))


def inference_rows(model: Layer, params: Signature, x: Signature, placement: Placement) -> int | None:
    """How many rows to predict together; None for all, or where they aren't proved to be independent."""
    if x.rows is None:
        return None
    if (plan := given_plan()) is not None:
        rows = plan.inference_rows
    elif x.rows > 2:
        numbers = numbers_per_row(model, params, x)
        rows = (_CPU_NUMBERS if placement.platform == "cpu" else _ACCELERATOR_NUMBERS) // numbers
        rows = placement.shares << max(2, rows, min(FEW_ROWS, _HUGE // numbers)).bit_length() - 1
    else:
        return None
    return (
        rows if rows and rows < x.rows and rows_are_independent(model, params, x, [rows], INFERENCE) else None
    )
