"""One program on several devices: XLA splits its work by how the rows and the parameters are sharded."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from ..arrays import Tree, on_key_data
from ..descriptions import Description
from .compiler import Jitted, Run, jit_plainly, jit_with_split_parameters
from .hosts import is_split_over_hosts, whole_on_host
from .placement import Placement
from .shares import joined, place, place_shares

AXIS = "batch"


class Axis(NamedTuple):
    """One of a mesh. Our programs leave every axis to XLA, even one that the user has made explicit."""

    name: str
    size: int
    is_explicit: bool = False


class Split(NamedTuple):
    """A parameter's place in its tree, its shape, and the entries of its `PartitionSpec`."""

    path: tuple[str, ...]
    shape: tuple[int, ...]
    spec: tuple[Any, ...]


class Spread(Placement, builtin=True):
    """The devices form a mesh with these `axes`. Without `splits`, each holds all parameters.

    Results go back to one device unless they `stay_spread`. Without `splits_rows`, each holds all the data.
    """

    axes: tuple[Axis, ...] = ()
    splits: tuple[Split, ...] = ()
    stay_spread: bool = False
    splits_rows: bool = True

    @functools.cached_property
    def mesh(self) -> Mesh:
        names, sizes, _ = zip(*self.axes or [Axis(AXIS, len(self.ids))])
        return Mesh(np.array(self.devices).reshape(sizes), names, (AxisType.Auto,) * len(names))

    @functools.cached_property
    def _users_mesh(self) -> Mesh:
        kinds = tuple(AxisType.Explicit if axis.is_explicit else AxisType.Auto for axis in self.axes)
        return Mesh(self.mesh.devices, self.mesh.axis_names, kinds) if kinds else self.mesh

    @property
    def shares(self) -> int:
        return len(self.ids) if self.splits_rows else 1

    @property
    def splits_state(self) -> bool:
        return bool(self.splits)

    def _along(self, axis: int, names: Sequence[str]) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(*[None] * axis, tuple(names)))

    @functools.cached_property
    def _splits_by_path(self) -> dict[tuple[str, ...], Split]:
        return {split.path: split for split in self.splits}

    def _shardings(self, tree: Tree, mesh: Mesh) -> Tree:
        """An array is split as the parameter in which its path and its shape end, as Adam's moments' do."""

        def sharding(path: tuple[Any, ...], array: Any) -> NamedSharding:
            ends = (tuple(map(str, path[start:])) for start in range(len(path) + 1) if self.splits)
            for _, shape, spec in filter(None, map(self._splits_by_path.get, ends)):
                if (more := len(array.shape) - len(shape)) >= 0 and array.shape[more:] == shape:
                    return NamedSharding(mesh, PartitionSpec(*[None] * more, *spec))
            return NamedSharding(mesh, PartitionSpec())

        return jax.tree.map_with_path(sharding, tree)

    def put(self, tree: Tree) -> Tree:
        return jax.tree.map(place, tree, self._shardings(tree, self.mesh))

    def put_whole(self, tree: Tree) -> Tree:
        whole = NamedSharding(self.mesh, PartitionSpec())
        return jax.tree.map(lambda array: place(array, whole), tree)

    def own_rows(self, total: int, room: int | None = None) -> slice:
        if self.shares == 1 or not self.hosts.are_several:
            return slice(0, total)
        each = math.ceil((room or total) / self.shares)
        own = [i for i, device in enumerate(self.devices) if device.process_index == jax.process_index()]
        # A host that holds no row gets the last one, so that there is something to convert.
        return slice(min(own[0] * each, total - 1), min((own[-1] + 1) * each, total))

    def put_rows(self, tree: Tree, axis: int = 0, first: int = 0, total: int | None = None) -> Tree:
        def put(array: Any) -> Any:
            if self.shares == 1 or array.ndim <= axis or not array.size:
                return self.put_whole(array)
            room = math.ceil((rows := total or array.shape[axis]) / self.shares)
            starts = range(0, room * self.shares, room)
            counts = [min(room, max(0, rows - start)) for start in starts]
            return place_shares(array, self._stored(axis), axis, [s - first for s in starts], counts, room)

        return jax.tree.map(put, tree)

    def put_own_rows(self, tree: Tree, axis: int, rows: Sequence[int]) -> Tree:
        """Data of which each host has so many `rows` of its own. They follow one another, host by host."""
        owners = [self.hosts.numbers.index(device.process_index) for device in self.devices]
        room = max(math.ceil(count / owners.count(host)) for host, count in enumerate(rows))
        starts = [room * owners[:i].count(host) for i, host in enumerate(owners)]
        counts = [min(room, max(0, rows[host] - start)) for host, start in zip(owners, starts)]
        return jax.tree.map(lambda a: place_shares(a, self._stored(axis), axis, starts, counts, room), tree)

    def _stored(self, axis: int) -> NamedSharding:
        return self._along(axis, self.mesh.axis_names)

    @functools.cached_property
    def _row_axes(self) -> list[str]:
        """The axes that split no parameter, as a mesh's axis for data does; or else all."""
        taken = jax.tree.leaves([split.spec for split in self.splits])
        free = [name for name, size in self.mesh.shape.items() if name not in taken and size > 1]
        return free or list(self.mesh.axis_names)

    def split(self, batch: Tree, axis: int = 0) -> Tree:
        if self.shares == 1:
            return batch
        rows = self._along(axis, self._row_axes)
        split = lambda a: jax.lax.with_sharding_constraint(a, rows) if a.ndim > axis and a.size else a
        # Outside a program, JAX refuses rows that don't divide evenly.
        return jax.tree.map(lambda a: split(a) if isinstance(a, jax.core.Tracer) else a, joined(batch))

    def local(self, tree: Tree) -> Tree:
        if not self.stay_spread:
            return jax.tree.map(lambda array: on_key_data(lambda a: a.addressable_data(0), array), tree)
        return jax.tree.map(place, tree, self._shardings(tree, self._users_mesh))

    def fetch(self, tree: Tree) -> Tree:
        if not any(map(is_split_over_hosts, jax.tree.leaves(tree))):
            return jax.tree.map(np.asarray, tree)
        with self.hosts.in_step("the results"):
            return jax.tree.map(whole_on_host, tree)

    def mesh_for(self, users: Any) -> Any:
        return super().mesh_for(users) and self.mesh

    def trace(self, function: Callable[..., Any], args: tuple[Any, ...], tuned: bool) -> tuple[Any, Tree]:
        def with_outputs_as_put(*args: Any) -> Tree:
            outputs = function(*args)
            return jax.lax.with_sharding_constraint(outputs, self._shardings(outputs, self.mesh))

        return super().trace(with_outputs_as_put, args, tuned)

    def compile(self, run: Run, traced: Any, tuned: bool, donates: bool) -> Jitted:
        jit = jit_with_split_parameters if tuned and self.splits else jit_plainly
        return jit(run, self.platform, donates)


class OverDevices(Description, builtin=True):
    """`function`, with each device working on its share of the rows of the second argument."""

    function: Any
    placement: Placement

    def __call__(self, state: Tree, batch: Tree, *others: Any) -> Tree:
        return self.function(state, self.placement.split(batch), *others)


def over_devices(function: Any, placement: Placement) -> Any:
    return function if placement.shares == 1 else OverDevices(function, placement)
