"""Working through a batch in slices of rows, which bounds memory and keeps the work in cache."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..arrays import Tree, count_numbers, count_rows, from_signature, signature
from ..descriptions import is_builtin
from ..kernels import Work, tuned_for_cpu, work_of
from ..layers import Layer
from ..layers.inspection import output_shapes


class Window(NamedTuple):
    """`size` neighbouring rows. `first` may be traced."""

    first: Any
    size: int

    def cut(self, batch: Tree) -> Tree:
        return jax.tree.map(
            lambda a: jax.lax.dynamic_slice_in_dim(a, *self, allow_negative_indices=False), batch
        )


def scan_slices(
    function: Callable[[Tree, Tree, Any], tuple[Tree, Tree]],
    carry: Tree,
    batch: Tree,
    rows: int | None,
    within: Window | None = None,
) -> tuple[Tree, Tree]:
    """Runs `function(carry, slice, number)`, which gives `(carry, outputs)`, and joins the outputs' rows."""
    first, total = within or Window(0, count_rows(batch))
    rows = min(rows or total, total)
    count, remainder = divmod(total, rows)
    run = lambda carry, number, size=rows: function(
        carry, Window(first + number * rows, size).cut(batch), number
    )
    if rows == total:
        return run(carry, 0)
    carry, stacked = jax.lax.scan(run, carry, jnp.arange(count))
    outputs = jax.tree.map(lambda a: a.reshape(count * rows, *a.shape[2:]), stacked)
    if remainder:
        carry, last = run(carry, count, remainder)
        outputs = jax.tree.map(lambda *parts: jnp.concatenate(parts), outputs, last)
    return carry, outputs


def even_rows(total: int, most: int) -> int:
    """A slice's length near `most` that divides `total` if one does, since a remainder compiles again."""
    if total <= most:
        return total
    return next((rows for rows in range(most, most // 2, -1) if total % rows == 0), most)


def numbers_per_row(model: Layer, params: Tree, x: Any) -> int | None:
    """How many numbers one sample's input and layer outputs hold.

    None if the first axis isn't one of samples, but one sequence's time or one vector's features.
    """
    measure = _measure if is_builtin(model) else _measure.__wrapped__
    structure, *leaves = signature(x)
    probe = 13 if leaves[0][0][:1] != (13,) else 11
    return measure(model, signature(params), (structure, *[((probe, *shape[1:]), t) for shape, t in leaves]))


@functools.lru_cache(256)
def _measure(model: Layer, *signatures: tuple[Any, ...]) -> int | None:
    params, x = map(from_signature, signatures)
    try:
        outputs = output_shapes(model, params, x)
    except (TypeError, ValueError):
        # Run whole, a real fault shows with the real shape.
        return None
    rows = count_rows(x)
    if any(y.shape[:1] != (rows,) for y in jax.tree.leaves(outputs[()])):
        return None
    for place, output in outputs.items():
        # A user's layer needn't list its children.
        layer = functools.reduce(lambda parent, name: parent.children().get(name, parent), place, model)
        if any(y.ndim < layer.batch_ndim for y in jax.tree.leaves(output)[:1]):
            return None
    return max(1, count_numbers((x, list(outputs.values()))) // rows)


def forward_work(model: Layer, params: Tree, x: Any) -> Work:
    """What the model computes on the batch `x`, in training."""
    return (_trace if is_builtin(model) else _trace.__wrapped__)(model, signature(params), signature(x))


@functools.lru_cache(256)
def _trace(model: Layer, *signatures: tuple[Any, ...]) -> Work:
    forward = lambda params, x: model.apply(params, x, training=True, key=jax.random.key(0))
    with tuned_for_cpu(False):
        return work_of(jax.make_jaxpr(forward)(*map(from_signature, signatures)).jaxpr)


def rows_train_apart(model: Layer, params: Tree, x: Any) -> bool:
    """Whether parts of `x` give what the whole does. With dropout, they would draw other masks."""
    if model.mixes_samples or forward_work(model, params, x).is_random:
        return False
    return numbers_per_row(model, params, x) is not None


# What a slice of a big batch holds, to stay in cache between the forward and the backward pass: 8 MB for
# threads that work on it together, and 2 MB on each core that has its own.
_CACHE_NUMBERS, _CORE_NUMBERS = 2**21, 2**19


def cache_sized_rows(model: Layer, params: Tree, x: Any, cores: int) -> int | None:
    """How many rows of a big batch each of so many CPU cores differentiates at a time; None for all."""
    total = -(-count_rows(x) // cores)
    # An image's pixels make a matrix product long enough, however few the rows.
    fewest = 8 if cores > 1 and all(a.ndim > 3 for a in jax.tree.leaves(x)) else 256
    if total <= fewest or not rows_train_apart(model, params, x):
        return None
    numbers, weights = numbers_per_row(model, params, x) or 1, count_numbers(params)
    if cores == 1:
        # Each slice adds to the whole gradient, which must then fit the cache too.
        rows = _CACHE_NUMBERS // numbers if total >= 2 * fewest and 8 * weights <= _CACHE_NUMBERS else total
    else:
        rows = max(_CORE_NUMBERS, 8 * weights) // numbers
    return even_rows(total, max(fewest, rows)) if rows < total else None
