"""Working through a batch in slices of rows, which bounds memory and keeps the work in cache."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ..arrays import Tree, count_rows, signature
from ..descriptions import is_builtin
from ..layers import Layer
from ..layers.inspection import output_shapes


def scan_slices(
    function: Callable[[Tree, Tree, Any], tuple[Tree, Tree]], carry: Tree, batch: Tree, rows: int
) -> tuple[Tree, Tree]:
    """Runs `function(carry, slice, number)`, which gives `(carry, outputs)`, and joins the outputs' rows."""
    count, remainder = divmod(count_rows(batch), rows)
    if count + bool(remainder) == 1:
        return function(carry, batch, 0)

    def body(carry: Tree, number: jax.Array) -> tuple[Tree, Tree]:
        part = jax.tree.map(lambda a: jax.lax.dynamic_slice_in_dim(a, number * rows, rows), batch)
        return function(carry, part, number)

    carry, stacked = jax.lax.scan(body, carry, jnp.arange(count))
    outputs = jax.tree.map(lambda a: a.reshape(count * rows, *a.shape[2:]), stacked)
    if remainder:
        carry, last = function(carry, jax.tree.map(lambda a: a[count * rows :], batch), count)
        outputs = jax.tree.map(lambda *parts: jnp.concatenate(parts), outputs, last)
    return carry, outputs


def even_rows(total: int, most: int) -> int:
    """A slice's length near `most` that divides `total` if one does, since a remainder compiles again."""
    if total <= most:
        return total
    return next((rows for rows in range(most, most // 2, -1) if total % rows == 0), most)


def numbers_per_row(model: Layer, params: Tree, x: Any) -> int | None:
    """How many numbers one sample's input and layer outputs hold; None if outputs lack a row a sample."""
    measure = _measure if is_builtin(model) else _measure.__wrapped__
    structure, *leaves = signature(x)
    return measure(model, signature(params), (structure, *[((_PROBE, *shape[1:]), t) for shape, t in leaves]))


_PROBE = 13


@functools.lru_cache(256)
def _measure(model: Layer, *signatures: tuple[Any, ...]) -> int | None:
    params, x = (
        jax.tree.unflatten(s, [jax.ShapeDtypeStruct(*leaf) for leaf in leaves]) for s, *leaves in signatures
    )
    outputs = output_shapes(model, params, x)
    if any(y.shape[:1] != (_PROBE,) for y in jax.tree.leaves(outputs[()])):
        return None
    return max(1, sum(a.size for a in jax.tree.leaves((x, list(outputs.values())))) // _PROBE)


# What a slice of a big batch holds: 8 MB stays in a last-level cache between the forward and backward pass.
_CACHE_NUMBERS = 2**21


def cache_sized_rows(model: Layer, params: Tree, x: Any) -> int | None:
    """How many rows of a big batch to differentiate at a time on a CPU; None for all of them."""
    total = count_rows(x)
    # Each slice adds to the whole gradient, which must then fit the cache too.
    if (
        total < 512
        or model.mixes_samples
        or sum(a.size for a in jax.tree.leaves(params)) > _CACHE_NUMBERS // 8
    ):
        return None
    numbers = numbers_per_row(model, params, x)
    if numbers is None or total * numbers <= _CACHE_NUMBERS:
        return None
    return even_rows(total, max(256, _CACHE_NUMBERS // numbers))
