"""Which arrays of the parameters train, which are running statistics, and which are frozen."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ..arrays import Signature, Tree, is_key
from ..descriptions import Description, cached_for_builtins, is_builtin
from ..layers import Layer
from ..optimisers import Optimiser
from ..trees import STATE, Frozen, in_state

# The shape that stands in an optimiser's state for an array that only a frozen layer would need.
LEFT_OUT = (0,)


class Parts(NamedTuple):
    """The parameters as a step holds them: three lists of arrays."""

    trainable: list[Any]
    statistics: list[Any]
    frozen: list[Any]


class Partition(Description, builtin=True):
    """The places of each part among the leaves. In the structure `marked`, frozen dicts are `Frozen`."""

    structure: Any
    marked: Any
    trainable: tuple[int, ...]
    statistics: tuple[int, ...]
    frozen: tuple[int, ...]

    def split(self, params: Tree) -> Parts:
        leaves = self.structure.flatten_up_to(params)
        return Parts(
            *([leaves[i] for i in places] for places in (self.trainable, self.statistics, self.frozen))
        )

    def join(self, parts: Parts, *, marked: bool = False) -> Tree:
        leaves = dict(
            zip(self.trainable + self.statistics + self.frozen, [leaf for part in parts for leaf in part])
        )
        return (self.marked if marked else self.structure).unflatten(leaves[i] for i in range(len(leaves)))

    def statistics_of(self, params: Tree, before: Parts) -> list[Any]:
        """The statistics in the parameters that an objective has passed on."""
        leaves = jax.tree.leaves(params)
        if len(leaves) != self.structure.num_leaves:
            raise ValueError("Step(params=...) must be the whole parameter tree, with its new statistics")
        new = [leaves[i] for i in self.statistics]
        return [a if is_key(a) else jnp.asarray(a, old.dtype) for a, old in zip(new, before.statistics)]

    def split_state(self, opt_state: Tree) -> Tree:
        return opt_state

    def join_state(self, opt_state: Tree, before: Tree) -> Tree:
        return opt_state

    def update(
        self,
        optimizer: Any,
        apply: Callable[[Tree, Tree], Tree],
        grads: list[Any],
        opt_state: Tree,
        parts: Parts,
        value: Any,
        value_of: Callable[..., Any],
    ) -> tuple[list[Any], Tree]:
        """`apply(trainable arrays, their updates)`, and the new state. A line search also gets the loss.

        The optimiser sees the whole tree, as it may hold a mask or an average for each array.
        """
        params = as_floats(self.join(parts))
        whole = self.join(self.split(jax.tree.map(jnp.zeros_like, params))._replace(trainable=grads))
        value_fn = lambda params: value_of(self.split(params).trainable)
        full = with_stand_ins(opt_state, optimizer, params)
        updates, new = update_of(optimizer)(whole, full, params, value=value, grad=whole, value_fn=value_fn)
        if full is not opt_state:
            new = jax.tree.map(lambda old, a: old if jnp.shape(old) == LEFT_OUT else a, opt_state, new)
        return apply(parts.trainable, self.split(updates).trainable), new


def with_stand_ins(opt_state: Tree, optimizer: Any, params: Tree) -> Tree:
    """The state with first values for what is left out. As nothing kept needs them, XLA drops them."""
    if all(jnp.shape(array) != LEFT_OUT for array in jax.tree.leaves(opt_state)):
        return opt_state
    fill = lambda array, first: first if jnp.shape(array) == LEFT_OUT else array
    return jax.tree.map(fill, opt_state, optimizer.init(params))


def update_of(optimizer: Any) -> Callable[..., tuple[Tree, Tree]]:
    """The optimiser's `update`, as a function that takes what a line search needs, or ignores it."""
    return (
        optimizer if isinstance(optimizer, Optimiser) else optax.with_extra_args_support(optimizer)
    ).update


def as_floats(params: Tree) -> Tree:
    """The parameters as an optimiser can take them, though some count calls or hold a key."""
    convert = lambda a: jnp.zeros(a.shape, jnp.float32) if is_key(a) else a.astype(jnp.float32)
    return jax.tree.map(lambda a: a if jnp.issubdtype(a.dtype, jnp.inexact) else convert(a), params)


def partition(params: Signature, frozen: Any, model: Layer | None = None) -> Partition:
    """`frozen` holds positions, names, slices, or tuples that are paths of those."""
    choices = [frozen] if isinstance(frozen, int | np.integer | str | slice) else frozen
    return _partition(params, tuple(one if isinstance(one, tuple) else (one,) for one in choices), model)


@cached_for_builtins
def _partition(params: Signature, paths: tuple[tuple[Any, ...], ...], model: Layer | None) -> Partition:
    entries, structure = jax.tree.flatten_with_path(params.abstract())
    places = jax.tree.unflatten(structure, range(len(entries)))
    chosen = [node for path in paths for node in _resolve(places, model, path)]
    fixed = set(jax.tree.leaves(chosen))
    trainable, statistics = [], []
    for place, (path, leaf) in enumerate(entries):
        if place in fixed:
            continue
        is_real = jnp.issubdtype(leaf.dtype, jnp.inexact)
        if in_state(path) or (not is_real and _may_hold_integers(model, path)):
            statistics.append(place)
        elif not is_real or leaf.dtype.itemsize < 4:
            raise TypeError(
                f"params{jax.tree_util.keystr(path)} is {leaf.dtype}, {_SHORT if is_real else _WHOLE}"
            )
        else:
            trainable.append(place)
    if not trainable:
        reason = "everything is frozen" if chosen else f'no parameters, but for statistics under "{STATE}"'
        raise ValueError(f"there is nothing to train: {reason}")
    # An objective of the user's may map over the tree beside another, so it gets no more marks than it must.
    marked = jax.tree.structure(_marked(places, chosen, fixed, model is not None)) if chosen else structure
    return Partition(structure, marked, tuple(trainable), tuple(statistics), tuple(sorted(fixed)))


_SHORT = (
    "which is too short to take a step: most would be rounded away. Train jf.f32(params), "
    "and pass compute_dtype=jnp.bfloat16 to compute in 16 bits"
)
_WHOLE = "which has no gradient: make it an array of floats, or list it in frozen="


def _may_hold_integers(layer: Layer | None, path: tuple[Any, ...]) -> bool:
    """Whether the array is that of a user's layer, which may keep an order or a mask among its parameters."""
    for entry in path:
        if layer is None or (child := layer.children().get(_name(entry))) is None:
            break
        layer = child
    return layer is not None and not is_builtin(layer)


def _name(entry: Any) -> Any:
    return next(getattr(entry, field) for field in ("key", "idx", "name") if hasattr(entry, field))


def _resolve(places: Tree, model: Layer | None, path: tuple[Any, ...]) -> Iterator[Tree]:
    if not path:
        yield places
        return
    children = {} if model is None else model.children()
    inside = (
        [] if isinstance(places, int) else jax.tree.leaves_with_path(places, lambda node: node is not places)
    )
    entries = {_name(entry): node for (entry,), node in inside}
    # JAX sorts a dict's keys, so only the model knows the position of a named layer.
    ordered = list(children) or (list(entries) if isinstance(places, tuple | list) else [])
    choice = int(path[0]) if isinstance(path[0], np.integer) else path[0]
    if isinstance(choice, slice):
        place = lambda end: ordered.index(end) if isinstance(end, str) and end in ordered else end
        start, stop = place(choice.start), place(choice.stop)
        # A name that no layer has is refused below.
        choice = next((end for end in (start, stop) if isinstance(end, str)), slice(start, stop, choice.step))
    if isinstance(choice, slice | range):
        names = ordered[choice] if isinstance(choice, slice) else [ordered[position] for position in choice]
    elif isinstance(choice, int) and not isinstance(choice, bool) and -len(ordered) <= choice < len(ordered):
        names = [ordered[choice]]
    else:
        names = [choice] if not isinstance(choice, bool) and choice in entries else []
    if not names:
        raise ValueError(f"frozen: there is no layer {choice!r}; the choices are {ordered or list(entries)}")
    for name in names:
        yield from _resolve(entries[name], children.get(name), path[1:])


def _marked(node: Tree, chosen: list[Tree], fixed: set[int], everywhere: bool, name: Any = None) -> Tree:
    """`node` with its frozen dicts marked: all of them, or only those of statistics."""
    if type(node) in (tuple, list):
        return type(node)(_marked(entry, chosen, fixed, everywhere) for entry in node)
    if type(node) is not dict:
        return node
    places = set(jax.tree.leaves(node))
    nodes = jax.tree.leaves(chosen, is_leaf=lambda other: other is node)
    is_frozen = places <= fixed if places else any(other is node for other in nodes)
    entries = {key: _marked(entry, chosen, fixed, everywhere, key) for key, entry in node.items()}
    return Frozen(entries) if is_frozen and (everywhere or name == STATE) else entries
