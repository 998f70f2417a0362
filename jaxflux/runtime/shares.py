"""Arrays of which each device holds a share."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from ..arrays import Tree, aligned_empty, is_key, on_key_data
from .hosts import spans_hosts, whole_on_host


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Shares:
    """Rows that don't divide evenly. JAX gives all devices equal room, and `counts` are the rows in each."""

    array: Any
    counts: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    def joined(self) -> jax.Array:
        room = len(self.array) // len(self.counts)
        rows = np.concatenate([share * room + np.arange(count) for share, count in enumerate(self.counts)])
        ends = np.flatnonzero(np.diff(rows) > 1)
        runs = zip(rows[np.r_[0, ends + 1]].tolist(), rows[np.r_[ends, -1]].tolist())
        return jnp.concatenate([self.array[first : last + 1] for first, last in runs])


def joined(tree: Tree) -> Tree:
    """In a traced program: `tree` with only the real rows of its `Shares`."""
    is_shares = lambda node: isinstance(node, Shares)
    return jax.tree.map(lambda node: node.joined() if is_shares(node) else node, tree, is_leaf=is_shares)


def is_spread(array: Any) -> bool:
    is_array = isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
    return is_array and array.sharding.num_devices > 1


def place(array: Any, sharding: NamedSharding) -> jax.Array:
    """`jax.device_put`, which on several hosts would send each array round to compare it."""
    if (
        array.sharding.device_set == sharding.device_set
        if spans_hosts(array)
        else sharding.is_fully_addressable
    ):
        return jax.device_put(array, sharding)
    return on_key_data(
        lambda a: jax.make_array_from_callback(np.shape(a), sharding, whole_on_host(a).__getitem__), array
    )


def place_shares(
    array: Any, sharding: NamedSharding, axis: int, starts: Sequence[int], counts: Sequence[int], room: int
) -> Any:
    """Each device gets `room` rows along `axis`: so many as it `counts` from its start, and then zeros."""
    placed = on_key_data(lambda a: _with_room(np.asarray(a), sharding, axis, starts, counts, room), array)
    return placed if min(counts) == room else Shares(placed, tuple(counts))


def _with_room(
    array: np.ndarray, sharding: Any, axis: int, starts: Sequence[int], counts: Sequence[int], room: int
) -> jax.Array:
    shape = lambda rows: (*array.shape[:axis], rows, *array.shape[axis + 1 :])

    def share(index: Any) -> np.ndarray:
        number, own = (index[axis].start or 0) // room, aligned_empty(shape(room), array.dtype)
        rows = array.swapaxes(0, axis)[max(0, starts[number]) :][: counts[number]]
        own.swapaxes(0, axis)[: len(rows)], own.swapaxes(0, axis)[len(rows) :] = rows, 0
        return own

    return jax.make_array_from_callback(shape(room * len(counts)), sharding, share)


def set_aside(tree: Tree) -> Callable[[], Tree]:
    """Copies what this host's devices hold of `tree` to the host. Gives a function that brings it back."""

    def copy(array: jax.Array) -> Callable[[], Any]:
        if is_key(array):
            data, kind = copy(jax.random.key_data(array)), jax.random.key_impl(array)
            return lambda: jax.random.wrap_key_data(data(), impl=kind)
        if array.is_fully_replicated:
            whole = np.array(array)
            return lambda: whole
        shape, sharding = array.shape, array.sharding
        shards = {shard.index: shard.data for shard in array.addressable_shards}
        parts = {index: np.array(data) for index, data in shards.items()}
        return lambda: jax.make_array_from_callback(shape, sharding, parts.__getitem__)

    copies = jax.tree.map(copy, tree)
    return lambda: jax.tree.map(lambda bring_back: bring_back(), copies)
