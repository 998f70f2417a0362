"""JAX's operations with many options (products, windows and indexing), in the graph's few plain ones."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from ..graph import building as build
from ..graph.nodes import Node, Shape, current_origin


def _others(x: Node, *axes: int) -> list[int]:
    return [axis for axis in range(x.ndim) if axis not in axes]


def dot_general(a: Node, b: Node, dimension_numbers: Any, **_: Any) -> Node:
    (a_summed, b_summed), (a_batch, b_batch) = dimension_numbers
    a_free, b_free = _others(a, *a_summed, *a_batch), _others(b, *b_summed, *b_batch)
    batch, rows = [a.shape[axis] for axis in a_batch], [a.shape[axis] for axis in a_free]
    columns, inner = [b.shape[axis] for axis in b_free], math.prod(a.shape[axis] for axis in a_summed)
    a = build.transpose(a, (*a_batch, *a_free, *a_summed))
    b = build.transpose(b, (*b_batch, *b_summed, *b_free))
    a = build.reshape(a, (*batch, *([math.prod(rows)] if batch or not rows else rows), inner))
    b = build.reshape(b, (*batch, inner, math.prod(columns)))
    return build.reshape(build.matmul(a, b), (*batch, *rows, *columns))


def convolution(x: Node, kernel: Node, dimension_numbers: Any, padding: Any, **options: Any) -> Node:
    if options["batch_group_count"] != 1:
        raise current_origin.get().refusal("with groups of samples")
    (n, channels, *space), (out, fed, *window), (y_n, y_channels, *y_space) = dimension_numbers
    x = build.transpose(x, (n, *space, channels))
    y = build.correlate(
        build.pad(x, 0, [(0, 0), *padding, (0, 0)], (1, *options["lhs_dilation"], 1)),
        build.transpose(kernel, (*window, fed, out)),
        options["window_strides"],
        options["rhs_dilation"],
        options["feature_group_count"],
    )
    return build.transpose(y, build.inverse((y_n, *y_space, y_channels)))


def reduce_window(function: str, x: Node, **options: Any) -> Node:
    if x.op == "transpose":
        # Pooling before the transposition lets it cancel with the one that usually follows.
        back = build.inverse(x["order"])
        options = {name: [values[axis] for axis in back] for name, values in options.items()}
        return build.transpose(reduce_window(function, x.inputs[0], **options), x["order"])
    x = build.pad(x, build.identity(function, x.kind), options["padding"], options["base_dilation"])
    sizes = [options[name] for name in ("window_dimensions", "window_strides", "window_dilation")]
    moving = [axis for axis, (window, stride, _) in enumerate(zip(*sizes)) if (window, stride) != (1, 1)]
    if not moving:
        return x
    first, last = moving[0], moving[-1] + 1
    before, after = x.shape[:first], x.shape[last:]
    x = build.reshape(x, (math.prod(before), *x.shape[first:last], math.prod(after)))
    y = build.pool(function, x, *(values[first:last] for values in sizes))
    return build.reshape(y, (*before, *y.shape[1:-1], *after))


def cumulative(function: str, x: Node, axis: int, reverse: bool) -> Node:
    """Doubles the stretch that each entry covers, so that the work is `n log n`."""
    size, shift = x.shape[axis], 1
    while shift < size:
        edges = [(0, 0)] * x.ndim
        edges[axis] = (-shift, shift) if reverse else (shift, -shift)
        x, shift = build.apply(function, x, build.pad(x, build.identity(function, x.kind), edges)), 2 * shift
    return x


def position_of(function: str, x: Node, axes: Sequence[int], **_: Any) -> Node:
    """Where the first maximum or minimum is, or the first NaN."""
    best = build.place_axes(build.reduce(function, x, axes), _others(x, *axes), x.ndim)
    found = build.apply("eq", *(build.convert(y, "int") if y.kind == "bool" else y for y in (x, best)))
    if x.kind == "float":
        found = build.apply("or", found, build.apply("not", build.apply("eq", x, x)))
    positions = build.apply("select", found, build.iota(x.shape, axes[0]), x.shape[axes[0]])
    return build.reduce("min", positions, axes)


def _windows_at(x: Node, starts: dict[int, Node], sizes: Shape, batch: Shape) -> Node:
    """`(*batch, *sizes)`: the windows of `x` that begin at `starts`, each moved to lie inside `x`."""
    indexed, whole = sorted(starts), _others(x, *starts)
    table = build.cut(x, {axis: range(sizes[axis]) for axis in whole})
    table = build.transpose(table, (*indexed, *whole))
    table = build.reshape(table, (math.prod(table.shape[: len(indexed)]), *table.shape[len(indexed) :]))
    shape = (*batch, *(sizes[axis] for axis in indexed))
    rows = build.constant(0)
    for position, axis in enumerate(indexed):
        entry = build.clamp(starts[axis], 0, x.shape[axis] - sizes[axis])
        entry = build.place_axes(build.broadcast(entry, batch), range(len(batch)), len(shape))
        if sizes[axis] > 1:
            entry = build.apply("add", entry, build.iota(shape, len(batch) + position))
        rows = build.apply("add", build.apply("mul", rows, x.shape[axis]), entry) if position else entry
    order = [len(batch) + position for position in build.inverse((*indexed, *whole))]
    return build.transpose(build.take(table, build.broadcast(rows, shape)), (*range(len(batch)), *order))


def dynamic_slice(x: Node, *starts: Node, slice_sizes: Shape) -> Node:
    moving = {axis: start for axis, start in enumerate(starts) if slice_sizes[axis] < x.shape[axis]}
    return _windows_at(x, moving, slice_sizes, ())


def gather(x: Node, indices: Node, dimension_numbers: Any, slice_sizes: Shape, **options: Any) -> Node:
    numbers, batch = dimension_numbers, indices.shape[:-1]
    starts = {
        axis: build.reshape(build.cut(indices, {len(batch): range(column, column + 1)}), batch)
        for column, axis in enumerate(numbers.start_index_map)
    }
    inside = build.constant(True)
    for axis, start in starts.items():
        fits = build.apply("le", start, x.shape[axis] - slice_sizes[axis])
        inside = build.apply("and", inside, build.apply("and", build.apply("le", 0, start), fits))
    for axis, along in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims):
        if x.shape[axis] > 1:
            starts[axis] = build.iota(batch, along)
    y = _windows_at(x, starts, slice_sizes, batch)
    if options["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        inside = build.place_axes(build.broadcast(inside, batch), range(len(batch)), y.ndim)
        y = build.apply("select", inside, y, build.constant(options["fill_value"], x.kind))
    kept = _others(x, *numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    y = build.reshape(y, (*batch, *(slice_sizes[axis] for axis in kept)))
    return build.transpose(y, build.inverse((*_others(y, *numbers.offset_dims), *numbers.offset_dims)))


def overwrite(primitive: Any, x: Node, updates: Node, arguments: Any, options: dict[str, Any]) -> Node:
    """`x.at[...].set(updates)` at fixed places. Running it on the entries' numbers shows where each goes."""
    numbers = np.arange(x.size + updates.size, dtype=np.int32)
    old, new = numbers[: x.size].reshape(x.shape), numbers[x.size :].reshape(updates.shape)
    rows = build.constant(primitive.bind(*arguments(old, new), **options))
    return build.take(build.concatenate([build.reshape(part, [part.size]) for part in (x, updates)], 0), rows)


def add_at(x: Node, indices: np.ndarray, updates: Node, dimension_numbers: Any, mode: Any) -> Node:
    """`x.at[...].add(updates)` at fixed places. Its gradient shows where each update goes, if anywhere."""
    add = lambda new: lax.scatter_add(
        np.zeros(x.shape, np.float32), indices, new, dimension_numbers, mode=mode
    )
    numbers = np.arange(1, x.size + 1, dtype=np.float32).reshape(x.shape)
    (targets,) = jax.vjp(add, np.zeros(updates.shape, np.float32))[1](numbers)
    sources: list[list[int]] = [[] for _ in range(x.size + 1)]
    for source, target in enumerate(np.asarray(targets, int).flat):
        sources[target].append(source)
    # Entries with fewer updates than others make up the number with a zero.
    rows = np.array(list(itertools.zip_longest(*sources[1:], fillvalue=updates.size)), int)
    if not rows.size:
        return x
    table = build.pad(build.reshape(updates, [updates.size]), 0, [(0, 1)])
    sums = build.reduce("add", build.take(table, build.constant(rows)), [0])
    return build.apply("add", x, build.reshape(sums, x.shape))
