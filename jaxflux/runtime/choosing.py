"""From `devices=`, `shard_params=` and where the user has put the arrays, to a placement."""

import contextlib
import contextvars
import warnings
from collections.abc import Callable, Generator
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from ..arrays import Tree, is_untraced, on_key_data
from ..blocks import block
from ..kernels import default_platform
from .hosts import whole_on_host
from .placement import Placement
from .shares import is_spread
from .spread import AXIS, Axis, Split, Spread

_users_mesh = contextvars.ContextVar[Mesh | None]("users_mesh", default=None)


@block
def working_on(devices: Any, params: Tree, data: Tree, shard_params: bool = False) -> Generator[Placement]:
    """The placement for a call. If its block raises on one host, it does on all."""
    placement = choose(devices, params, data, shard_params)
    if (users := _mesh_that_is_set()) is None:
        with placement.hosts.together():
            yield placement
        return
    earlier = _users_mesh.set(users)
    try:
        with jax.set_mesh(placement.mesh_for(users)), placement.hosts.together():
            yield placement
    finally:
        _users_mesh.reset(earlier)


def under_the_users_mesh() -> contextlib.AbstractContextManager[Any]:
    """A block for the user's own code, within `working_on`."""
    return contextlib.nullcontext() if (users := _users_mesh.get()) is None else jax.set_mesh(users)


def _mesh_that_is_set() -> Mesh | None:
    return None if jax.sharding.get_abstract_mesh().empty or not is_untraced() else jax.sharding.get_mesh()


def choose(devices: Any, params: Tree, data: Tree = None, shard_params: bool = False) -> Placement:
    """The given devices, or else those of a sharded array, or else the one that an array was put on."""
    placed = [a for a in jax.tree.leaves((params, data)) if isinstance(a, jax.Array) and a.committed]
    meshes = [_mesh_of(array) for array in placed if is_spread(array)]
    if (is_set := _mesh_that_is_set()) and is_set.size > 1 and (devices is not None or not placed):
        meshes.append(is_set)
    if devices is not None:
        listed = _listed(devices)
    elif meshes or shard_params:
        listed = list(meshes[0].devices.flat) if meshes else jax.devices(default_platform())
    elif placed:
        listed = list(placed[0].devices())
    else:
        return Placement(default_platform())
    if all(device.process_index != jax.process_index() for device in listed):
        raise ValueError(
            f"none of the devices {listed} belongs to this host: pass jax.devices() for those of all hosts, "
            "or jax.local_devices() for its own"
        )
    if len(listed) == 1:
        return Placement(listed[0].platform, (listed[0].id,))
    is_on_these = lambda mesh: isinstance(mesh, Mesh) and set(mesh.devices.flat) == set(listed)
    users = next(filter(is_on_these, meshes), None)
    mesh = users or next(filter(is_on_these, [devices]), None)
    if mesh is None:
        mesh = Mesh(np.array(sorted(listed, key=lambda device: device.process_index)), (AXIS,))
    axes = map(
        Axis,
        mesh.axis_names,
        mesh.axis_sizes,
        (kind == AxisType.Explicit and mesh is users for kind in mesh.axis_types),
    )
    ids = tuple(device.id for device in mesh.devices.flat)
    elsewhere = [a for a in jax.tree.leaves(params) if _is_split(a) and not is_on_these(a.sharding.mesh)]
    if elsewhere and devices is None:
        raise ValueError(
            f"some parameters are sharded on {elsewhere[0].sharding.mesh}, but others on {mesh}: use one mesh"
        )
    # What was too large for one device still is.
    splits = _splits(params, mesh, shard_params := shard_params or bool(elsewhere))
    return Spread(listed[0].platform, ids, tuple(axes), splits, shard_params or users is not None)


def _listed(devices: Any) -> list[Any]:
    if isinstance(devices, int | np.integer):
        if not 1 <= devices <= jax.device_count():
            raise ValueError(f"devices={devices}, but JAX finds {jax.device_count()}: {jax.devices()}")
        devices = jax.devices()[:devices]
    if isinstance(devices, str):
        devices = jax.devices(None if devices == "all" else devices)
    devices = list(np.ravel(getattr(devices, "devices", devices)))
    platforms = {getattr(device, "platform", None) for device in devices}
    if len(platforms) != 1 or None in platforms or len(set(devices)) < len(devices):
        raise ValueError(f"devices must be different devices of one kind, such as jax.devices(): {devices}")
    return devices


def _mesh_of(array: jax.Array) -> Mesh:
    if not isinstance(sharding := array.sharding, NamedSharding):
        raise TypeError(f"a sharded array needs a jax.sharding.NamedSharding, but one has {sharding}")
    return sharding.mesh  # type: ignore[return-value]


def _is_split(array: Any) -> bool:
    return is_spread(array) and not array.is_fully_replicated


def _splits(params: Tree, mesh: Mesh, shard_params: bool) -> tuple[Split, ...]:
    """How each parameter is split; nothing if none is."""
    entries = [(tuple(map(str, path)), array) for path, array in jax.tree.leaves_with_path(params)]
    kept = {
        path: _spec_on(mesh, path, array)
        for path, array in entries
        if is_spread(array) and array.sharding.device_set == set(mesh.devices.flat)
    }
    # A tree that is merely whole on each device says nothing about how to split it.
    kept = kept if any(kept.values()) else {}
    default = lambda shape: _default_spec(shape, mesh) if shard_params else ()
    splits = tuple(Split(path, np.shape(a), kept.get(path, default(np.shape(a)))) for path, a in entries)
    whole = [split.shape for split in splits if not split.spec and split.path not in kept]
    if shard_params and 2 * sum(map(np.prod, whole)) > sum(np.prod(split.shape) for split in splits):
        warnings.warn(
            f"shard_params=True leaves most parameters whole on each device, since {mesh.size} devices "
            f"divide no axis of arrays such as {max(whole, key=np.prod)}",
            stacklevel=6,
        )
    return splits if any(split.spec for split in splits) else ()


def _spec_on(mesh: Mesh, path: tuple[str, ...], array: Any) -> tuple[Any, ...]:
    if array.is_fully_replicated:
        return ()
    own = array.sharding.mesh
    if own.shape != mesh.shape or not np.array_equal(own.devices, mesh.devices):
        raise ValueError(f"params{''.join(path)} is sharded on {own}, but others on {mesh}: use one mesh")
    return tuple(array.sharding.spec)


def default_shardings(devices: Any) -> Callable[[tuple[int, ...]], Any]:
    """How `shard_params=True` splits an array of each shape over these devices."""
    if not isinstance(placement := choose(devices, None), Spread):
        return lambda shape: jax.sharding.make_single_device_sharding(placement.devices[0])
    return lambda shape: NamedSharding(placement.mesh, PartitionSpec(*_default_spec(shape, placement.mesh)))


def _default_spec(shape: tuple[int, ...], mesh: Mesh) -> tuple[Any, ...]:
    """The entries of a `PartitionSpec` that splits the longest axis which all devices divide, if any."""
    even = [axis for axis, size in enumerate(shape) if size and size % mesh.size == 0]
    names = mesh.axis_names if len(mesh.axis_names) > 1 else mesh.axis_names[0]
    return (*[None] * max(even[::-1], key=shape.__getitem__), names) if even else ()


def gathered(data: Tree, placement: Placement) -> Tree:
    """`data` with its sharded arrays in NumPy, from where a feed gives each device its rows."""
    if not any(map(is_spread, jax.tree.leaves(data))):
        return data
    with placement.hosts.in_step("the sharded data"):
        return jax.tree.map(lambda a: on_key_data(whole_on_host, a) if is_spread(a) else a, data)
