"""Holding the trainable arrays in the shapes that update the fastest, with small ones in one vector."""

import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp

from ..arrays import Signature, Tree
from ..descriptions import Description
from .cpu.updating import update_in_one_pass

# An update of one array costs a fixed overhead, which joining saves. For larger ones the copy costs more.
_SMALL_ARRAY = 1024
# Joining more than this many takes XLA long to compile.
_MOST_JOINED = 8
# In the optimiser's state for a single array of this shape, such arrays stand where parameter trees go.
_MARKER = jax.ShapeDtypeStruct((3, 5, 7), jnp.float32)


class Packing(Description, builtin=True):
    """Stands in for a `partition` of the parameters, for an optimiser that declares itself element-wise.

    That optimiser then runs on the trainable arrays alone.
    """

    partition: Any
    optimizer: Any
    params: Signature

    @functools.cached_property
    def _arrays(self) -> list[tuple[tuple[int, ...], Any]]:
        """Each trainable array's shape and dtype."""
        return [self.params.arrays[place] for place in self.partition.trainable]

    @functools.cached_property
    def _joined(self) -> list[int]:
        small = [i for i, (shape, _) in enumerate(self._arrays) if math.prod(shape) <= _SMALL_ARRAY]
        small = [i for i in small if self._arrays[i][1] == self._arrays[small[0]][1]]
        return small[:_MOST_JOINED] if len(small) > 1 else []

    def split(self, params: Tree) -> Any:
        parts = self.partition.split(params)
        arrays = [a for i, a in enumerate(parts.trainable) if i not in self._joined]
        arrays = [a.ravel() if _updates_faster_flat(a.shape) else a for a in arrays]
        if self._joined:
            arrays.append(jnp.concatenate([parts.trainable[i].ravel() for i in self._joined]))
        return parts._replace(trainable=arrays)

    def join(self, parts: Any, *, marked: bool = False) -> Tree:
        singles = (i for i in range(len(self._arrays)) if i not in self._joined)
        arrays = {i: array.reshape(self._arrays[i][0]) for i, array in zip(singles, parts.trainable)}
        if self._joined:
            shapes = [self._arrays[i][0] for i in self._joined]
            pieces = jnp.split(parts.trainable[-1], list(itertools.accumulate(map(math.prod, shapes[:-1]))))
            arrays |= {i: piece.reshape(shape) for i, piece, shape in zip(self._joined, pieces, shapes)}
        return self.partition.join(
            parts._replace(trainable=[arrays[i] for i in sorted(arrays)]), marked=marked
        )

    def statistics_of(self, params: Tree, before: Any) -> list[Any]:
        return self.partition.statistics_of(params, before)

    def split_state(self, opt_state: Tree) -> Tree:
        return self._map_state(lambda tree: self.split(tree).trainable, opt_state)

    def join_state(self, packed: Tree, before: Tree) -> Tree:
        """The state for the whole tree, where arrays that don't train keep what they had `before`."""
        join = lambda arrays, old: self.join(self.partition.split(old)._replace(trainable=arrays))
        return self._map_state(join, packed, before)

    @functools.cached_property
    def _example_state(self) -> Tree:
        return jax.eval_shape(self.optimizer.init, _MARKER)

    def _map_state(self, function: Any, *states: Tree) -> Tree:
        change = lambda template, *parts: function(*parts) if template.shape == _MARKER.shape else parts[0]
        return jax.tree.map(change, self._example_state, *states)

    def update(
        self, optimizer: Any, apply: Any, grads: list[Any], opt_state: Tree, parts: Any, *_: Any
    ) -> tuple[Any, Tree]:
        def update(params: Tree, state: Tree, grads: Tree) -> tuple[Tree, Tree]:
            updates, state = optimizer.update(grads, state, params)
            return apply(params, updates), state

        given, example = (parts.trainable, opt_state, grads), (_MARKER, self._example_state, _MARKER)
        return update_in_one_pass(update, example, given) or update(*given)


def _updates_faster_flat(shape: tuple[int, ...]) -> bool:
    """XLA vectorises along the last axis, and is slow on a short one and on what its vectors leave over."""
    return len(shape) > 1 and (shape[-1] <= 32 or (shape[-1] % 16 > 0 and shape[-1] < 256))
