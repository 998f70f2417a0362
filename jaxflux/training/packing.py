"""How the loop holds parameters: those that learn apart from the rest, and small ones in one vector."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ..arrays import Tree
from ..kernels import is_tall
from ..layers import Dense, Layer
from ..layers.nesting import Container
from ..optimisers import Optimiser
from .freezing import FROZEN, LEARNS, mark_fixed_statistics

# An update of one array costs a fixed overhead, which joining saves. For larger ones the copy costs more.
_SMALL_ARRAY = 1024
# Joining more than this many takes XLA long to compile.
_MOST_JOINED = 8


def initial_state(optimizer: Any, params: Tree) -> Tree:
    """The optimiser's state for the whole tree, so that it stays valid when other layers are frozen."""
    return optimizer.init(jax.tree.map(lambda leaf: leaf.astype(_float_dtype(leaf)), params))


def _updates_faster_flat(shape: tuple[int, ...]) -> bool:
    """XLA vectorises along the last axis, and is slow on a short one and on what its vectors leave over."""
    return len(shape) > 1 and (shape[-1] <= 32 or (shape[-1] % 16 > 0 and shape[-1] < 256))


def tall_weights(model: Layer, params: Tree) -> tuple[int, ...]:
    """The places, among the leaves, of the Dense weights that a CPU works on faster transposed."""

    def find(layer: Layer, places: Tree) -> Iterator[int]:
        if type(layer) is Dense:
            yield places["weight"]
        elif isinstance(layer, Container):
            for name, child in layer.children().items():
                yield from find(child, places[name])

    leaves, structure = jax.tree.flatten(params)
    places = find(model, jax.tree.unflatten(structure, range(len(leaves))))
    return tuple(place for place in places if is_tall(leaves[place].shape))


def _float_dtype(leaf: Any) -> Any:
    return leaf.dtype if jnp.issubdtype(leaf.dtype, jnp.inexact) else jnp.float32


class Packing:
    """Turns a parameter tree into `(live, rest)`, two lists of arrays, and back.

    An optimiser that declares itself element-wise runs on `live` directly. Any other sees the whole tree,
    as it may hold a mask or a norm for each array.
    """

    def __init__(
        self, params: Tree, roles: tuple[str, ...], optimizer: Any, *, join: bool, tall: tuple[int, ...] = ()
    ) -> None:
        self._leaves, self._structure = jax.tree.flatten(jax.tree.map(jax.typeof, params))
        self._marked = jax.tree.structure(mark_fixed_statistics(params, roles))
        self._roles = roles
        self._direct = isinstance(optimizer, Optimiser) and optimizer.elementwise
        live = [i for i, role in enumerate(roles) if role == LEARNS]
        small = [i for i in live if self._leaves[i].size <= _SMALL_ARRAY]
        small = [i for i in small if self._leaves[i].dtype == self._leaves[small[0]].dtype]
        self._flat = join and self._direct
        self._joined = small[:_MOST_JOINED] if self._flat and len(small) > 1 else []
        self._single = [i for i in live if i not in self._joined]
        self._tall = set(tall) if self._flat else set()
        self._rest = [i for i, role in enumerate(roles) if role != LEARNS]
        if self._direct:
            # In the state for a single array of this shape, such arrays stand where parameter trees go.
            self._marker = jax.ShapeDtypeStruct((3, 5, 7), jnp.float32)
            self._state_template = jax.eval_shape(optimizer.init, self._marker)

    def pack(self, params: Tree) -> tuple[list[Any], list[Any]]:
        leaves = jax.tree.leaves(params)
        live = [leaves[i].T if i in self._tall else leaves[i] for i in self._single]
        live = [a.ravel() if self._flat and _updates_faster_flat(a.shape) else a for a in live]
        if self._joined:
            live.append(jnp.concatenate([leaves[i].ravel() for i in self._joined]))
        return live, [leaves[i] for i in self._rest]

    def unpack(self, live: list[Any], rest: list[Any], *, marked: bool = False) -> Tree:
        leaves = dict(zip(self._rest, rest))
        for i, array in zip(self._single, live):
            shape = self._leaves[i].shape
            leaves[i] = array.reshape(shape[::-1]).T if i in self._tall else array.reshape(shape)
        if self._joined:
            shapes = [self._leaves[i] for i in self._joined]
            parts = jnp.split(live[-1], list(itertools.accumulate(shape.size for shape in shapes[:-1])))
            leaves |= {i: part.reshape(shape.shape) for i, part, shape in zip(self._joined, parts, shapes)}
        structure = self._marked if marked else self._structure
        return jax.tree.unflatten(structure, [leaves[i] for i in range(len(leaves))])

    def new_rest(self, rest: list[Any], params: Tree) -> list[Any]:
        """`rest` with the statistics of `params`, as an objective passed them on."""
        leaves = jax.tree.leaves(params)
        if len(leaves) != len(self._roles):
            raise ValueError("Step(params=...) must be the whole parameter tree, with its new statistics")
        return [
            old if self._roles[i] == FROZEN else jnp.asarray(leaves[i], old.dtype)
            for i, old in zip(self._rest, rest)
        ]

    def pack_state(self, opt_state: Tree) -> Tree:
        return self._map_state(lambda tree: self.pack(tree)[0], opt_state)

    def unpack_state(self, packed: Tree, before: Tree) -> Tree:
        """The state for the whole tree, where arrays that didn't learn keep what they had `before`."""
        return self._map_state(lambda live, old: self.unpack(live, self.pack(old)[1]), packed, before)

    def _map_state(self, function: Any, state: Tree, *others: Tree) -> Tree:
        if not self._direct:
            return state
        return jax.tree.map(
            lambda template, *parts: function(*parts) if template.shape == self._marker.shape else parts[0],
            self._state_template,
            state,
            *others,
        )

    def updates(
        self, optimizer: Any, grads: list[Any], opt_state: Tree, live: list[Any], value: Any, value_of: Any
    ) -> tuple[list[Any], Tree]:
        """What to add to `live`, and the new state. A line search also gets the loss and its function."""
        if self._direct:
            return optimizer.update(grads, opt_state, live)
        zeros = [jnp.zeros(self._leaves[i].shape, _float_dtype(self._leaves[i])) for i in self._rest]
        whole = self.unpack(grads, zeros)
        update = (
            optimizer if isinstance(optimizer, Optimiser) else optax.with_extra_args_support(optimizer)
        ).update
        updates, opt_state = update(
            whole,
            opt_state,
            self.unpack(live, zeros),
            value=value,
            grad=whole,
            value_fn=lambda params: value_of(self.pack(params)[0]),
        )
        return self.pack(updates)[0], opt_state
