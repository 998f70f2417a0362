"""Attention for a block of queries at a time, so that its weights never leave the cache.

A block's weights are held as `(keys, queries)`. So vectors run along the queries, and the softmax's sums are
plain loops over the keys, however many there are.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .axes import Axis
from .calls import Kernel, Shape, Target
from .code import Code, Index, Vector, View, constant
from .contraction import in_cache
from .formulas import of_numbers
from .transposition import write_transposed

# How many queries go together. A short causal sequence takes fewer, to skip more of the keys.
_BLOCK, _SHORT_BLOCK, _SHORT = 64, 32, 256


@dataclasses.dataclass(frozen=True)
class Attention(Kernel):
    """From `(q, k, v, positions, *mask)` to the output. Sequences are `(batch, time, heads, size)`.

    A mask is `(batch, heads, keys, queries)` with 1 for "attend", where the first three may have length 1.
    """

    q: Shape
    v: Shape
    mask: Shape | None
    is_causal: bool

    @classmethod
    def run(
        cls, target: Target, arrays: Sequence[jax.Array], masks: Sequence[jax.Array], is_causal: bool
    ) -> list[jax.Array]:
        q, v = arrays[0].shape, arrays[2].shape
        parts = target.parts_for(
            math.prod(q[:3]) * v[1] * (q[3] + v[3] + 30) / target.host.lanes, q[0] * q[2]
        )
        masks = [jnp.broadcast_to(mask, (*mask.shape[:2], q[1], mask.shape[3])).mT for mask in masks]
        kernel = cls(target.host, parts, q, v, masks[0].shape if masks else None, is_causal)
        # Each part holds one sequence's block transposed, and two blocks of weights.
        scratch = [(parts, rows * kernel.block) for rows in (max(q[3], v[3]), v[1], v[1])]
        inputs = [*arrays[:3], jnp.arange(v[1], dtype=jnp.float32), *masks, *arrays[3:]]
        return kernel.call(inputs, [*kernel.results, *scratch])[:-3]

    @property
    def block(self) -> int:
        return min(self.q[1], _SHORT_BLOCK if self.is_causal and self.q[1] <= _SHORT else _BLOCK)

    @property
    def results(self) -> list[Shape]:
        return [(*self.q[:3], self.v[3])]

    def write(self, code: Code) -> None:
        for block in self._blocks(code):
            weights, (y,) = block.weights(), block.results
            block.add_over_keys(y, weights, block.v)

    def _blocks(self, code: Code) -> Iterator[_Block]:
        batch, queries, heads, _ = self.q
        for number in code.loop(batch * heads, shared=True):
            place = code.divided(number, heads)
            results = [_Head.of(code, *pair, *place) for pair in zip(code.outputs, self.results)]
            for result, shape in zip(results, self.results):
                for step in code.loop(shape[1]):
                    code.clear(code.moved(result.view, step, result.stride), result.size)
            for first, count in code.tiles(queries, self.block):
                yield _Block(self, code, place, first, count, results)


@dataclasses.dataclass(frozen=True)
class AttentionGradient(Attention):
    """With the output's gradient as a last input, to those of `q`, `k` and `v`."""

    @property
    def results(self) -> list[Shape]:
        return [self.q, (*self.v[:3], self.q[3]), self.v]

    def write(self, code: Code) -> None:
        for block in self._blocks(code):
            of_y = _Head.of(code, code.inputs[-1], super().results[0], *block.place)
            weights, slopes, (of_q, of_k, of_v) = block.weights(), block.scratch[2], block.results
            block.match(slopes, block.v, of_y)
            mean = block.reduce(_add_product, [slopes, weights], 0)
            block.update(_through_softmax, [slopes, weights], mean, block.scale)
            block.add_over_queries(of_v, weights, of_y)
            block.add_over_queries(of_k, slopes, block.q)
            block.add_over_keys(of_q, slopes, block.k)


class _Head(NamedTuple):
    """One head of one sequence: `size` numbers for each step, and the steps `stride` apart."""

    view: View
    stride: int
    size: int

    @classmethod
    def of(cls, code: Code, view: View, shape: Shape, sequence: Index, head: Index) -> _Head:
        start = code.moved(code.moved(view, sequence, math.prod(shape[1:])), head, shape[3])
        return cls(start, shape[2] * shape[3], shape[3])


class _Block:
    """So many queries from `first`, of the sequence and the head at `place`."""

    def __init__(
        self,
        kernel: Attention,
        code: Code,
        place: tuple[Index, Index],
        first: Index,
        count: int,
        results: list[_Head],
    ) -> None:
        self.kernel, self.code, self.place, self.first, self.count = kernel, code, place, first, count
        self.results, self.scratch = results, list(map(code.own, code.outputs[-3:]))
        shapes = kernel.q, (*kernel.v[:3], kernel.q[3]), kernel.v
        self.q, self.k, self.v = (_Head.of(code, *pair, *place) for pair in zip(code.inputs, shapes))
        self.pieces = code.pieces(count)
        self.scale = [code.number(kernel.q[3] ** -0.5)] * len(self.pieces)
        # A causal block sees the keys up to its own last, which are whole blocks unless it is the last.
        self.group, self.groups = kernel.v[1], constant(1)
        if kernel.is_causal and count == kernel.block:
            self.group, self.groups = count, code.shifted(constant(1), code.divided(first, count)[0], 1)

    def weights(self) -> View:
        weights = self.scratch[1]
        self.match(weights, self.k, self.q)
        top = self.reduce(_larger, [weights], np.finfo(np.float32).min, self._scaled_and_masked)
        total = self.reduce(jnp.add, [weights], 0, lambda _, row: self._apply(_share, row, top))
        self.update(jnp.multiply, [weights], self._apply(_inverse, total))
        return weights

    def _scaled_and_masked(self, key: Index, row: list[Vector]) -> list[Vector]:
        code, mask, positions = self.code, self.kernel.mask, self.code.inputs[3]
        row = self._apply(jnp.multiply, row, self.scale)
        if self.kernel.is_causal:
            keys = [code.spread(code.moved(positions, key), 0)] * len(row)
            row = self._apply(_if_seen, row, keys, self._load(code.moved(positions, self.first)))
        if mask:
            view = code.moved(code.inputs[4], self.first)
            for axis, index in enumerate((*self.place, key)):
                view = code.moved(view, index, math.prod(mask[axis + 1 :]) * (mask[axis] > 1))
            row = self._apply(_if_allowed, row, self._load(view))
        return row

    # Products

    def match(self, out: View, keys: _Head, queries: _Head) -> None:
        """`out[key, query] = keys[key] @ queries[query]`."""
        turned, count = self.scratch[0], self.count
        write_transposed(self.code, self._own(queries), turned, count, queries.size, queries.stride)
        axes = (self.group, count, keys.stride, 0), (keys.size, 0, 1, count), (count, 1, 0, 1)
        for rows, group in self._groups(out, keys):
            self._multiply(rows, group, turned, axes, adds=False)

    def add_over_keys(self, out: _Head, weights: View, keys: _Head) -> None:
        """`out[query] += weights[:, query] @ keys`."""
        axes = (self.count, out.stride, 1, 0), (self.group, 0, self.count, keys.stride), (out.size, 1, 0, 1)
        for rows, group in self._groups(weights, keys):
            self._multiply(self._own(out), rows, group, axes, adds=True)

    def add_over_queries(self, out: _Head, weights: View, queries: _Head) -> None:
        """`out[key] += weights[key] @ queries`."""
        axes = (
            (self.group, out.stride, self.count, 0),
            (self.count, 0, 1, queries.stride),
            (out.size, 1, 0, 1),
        )
        for rows, group in self._groups(weights, out):
            self._multiply(group, rows, self._own(queries), axes, adds=True)

    def _own(self, queries: _Head) -> View:
        return self.code.moved(queries.view, self.first, queries.stride)

    def _groups(self, weights: View, keys: _Head) -> Iterator[tuple[View, View]]:
        for number in self.code.between(constant(0), self.groups):
            yield (
                self.code.moved(weights, number, self.group * self.count),
                self.code.moved(keys.view, number, self.group * keys.stride),
            )

    def _multiply(self, out: View, a: View, b: View, sizes_and_strides: Any, adds: bool) -> None:
        names = "row", "term", "column"
        axes = tuple(
            Axis(name, size, (*strides, 0)) for name, (size, *strides) in zip(names, sizes_and_strides)
        )
        in_cache(self.kernel.host, axes, axes[0]).write_on(self.code, out, [a, b], adds)

    # Passes over the weights

    def reduce(
        self, function: Callable[..., Any], matrices: list[View], start: Any, change: Any = None
    ) -> list[Vector]:
        """`total = function(total, *rows)` for each key. `change(key, row)` first rewrites the first row."""
        totals = [self.code.variable(self.code.number(start)) for _ in self.pieces]
        for key, view, rows in self._rows(matrices):
            if change:
                rows[0] = self._store(change(key, rows[0]), view)
            for total, new in zip(totals, self._apply(function, [total.get() for total in totals], *rows)):
                total.set(new)
        return [total.get() for total in totals]

    def update(self, function: Callable[..., Any], matrices: list[View], *fixed: list[Vector]) -> None:
        """The first matrix becomes `function(*rows, *fixed)`."""
        for _, view, rows in self._rows(matrices):
            self._store(self._apply(function, *rows, *fixed), view)

    def _rows(self, matrices: list[View]) -> Iterator[tuple[Index, View, list[list[Vector]]]]:
        for key in self.code.between(constant(0), self.code.shifted(constant(0), self.groups, self.group)):
            views = [self.code.moved(view, key, self.count) for view in matrices]
            yield key, views[0], list(map(self._load, views))

    def _load(self, view: View) -> list[Vector]:
        return [self.code.load(view, *piece) for piece in self.pieces]

    def _store(self, row: list[Vector], view: View) -> list[Vector]:
        for vector, piece in zip(row, self.pieces):
            self.code.store(vector, view, *piece)
        return row

    def _apply(self, function: Callable[..., Any], *rows: list[Vector]) -> list[Vector]:
        return of_numbers(function, len(rows)).write(self.code, rows)[0]


def _if_seen(logit: Any, key: Any, query: Any) -> Any:
    return jnp.where(key <= query, logit, -jnp.inf)


def _if_allowed(logit: Any, mask: Any) -> Any:
    return jnp.where(mask > 0, logit, -jnp.inf)


def _larger(top: Any, logit: Any) -> Any:
    # This passes over a NaN, which reaches the total all the same.
    return jnp.where(top < logit, logit, top)


def _share(logit: Any, top: Any) -> Any:
    return jnp.exp(logit - top)


def _inverse(total: Any) -> Any:
    return 1 / jnp.where(total == 0, 1.0, total)


def _add_product(total: Any, a: Any, b: Any) -> Any:
    return total + a * b


def _through_softmax(slope: Any, weight: Any, mean: Any, scale: Any) -> Any:
    return weight * (slope - mean) * scale
