"""Where a job runs: on one device, or with each batch split over several, on one host or many."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..arrays import Tree
from ..descriptions import Description
from ..kernels import default_platform, tuned_for_cpu
from .compiler import Jitted, Run, jit_plainly, jit_program

_HOST_DATA_LIMIT = 2**30


class Placement(Description, builtin=True):
    """Devices of one platform, by their ids. With none, JAX's default device."""

    platform: str
    ids: tuple[int, ...] = ()

    @classmethod
    def choose(cls, devices: Any, *trees: Tree) -> Placement:
        """The given devices, or else the one that an array in `trees` was put on."""
        if devices is None:
            placed = (a for a in jax.tree.leaves(trees) if isinstance(a, jax.Array) and a.committed)
            devices = next((sorted(array.devices(), key=lambda d: d.id)[:1] for array in placed), None)
            if devices is None:
                return cls(default_platform())
        if isinstance(devices, int):
            if not 1 <= devices <= jax.device_count():
                raise ValueError(f"devices={devices}, but JAX finds {jax.device_count()}: {jax.devices()}")
            devices = jax.devices()[:devices]
        if isinstance(devices, str):
            devices = jax.devices(None if devices == "all" else devices)
        devices = list(np.ravel(getattr(devices, "devices", devices)))
        if len({getattr(d, "platform", None) for d in devices}) != 1 or len(set(devices)) < len(devices):
            raise ValueError(
                f"devices must be different devices of one kind, such as jax.devices(): {devices}"
            )
        return cls(devices[0].platform, tuple(device.id for device in devices))

    @functools.cached_property
    def devices(self) -> list[Any]:
        by_id = {device.id: device for device in jax.devices(self.platform)}
        return [by_id[id_] for id_ in self.ids]

    @property
    def devices_used(self) -> list[Any]:
        default = jax.default_device.value
        return self.devices or [
            default if hasattr(default, "id") else jax.local_devices(backend=self.platform)[0]
        ]

    @property
    def is_one_cpu(self) -> bool:
        return self.platform == "cpu" and len(self.ids) < 2

    @property
    def spans_hosts(self) -> bool:
        return len(self.ids) > 1 and len({device.process_index for device in self.devices}) > 1

    @property
    def is_primary(self) -> bool:
        """Whether this is the one process of the job that saves and shows progress."""
        return not self.spans_hosts or jax.process_index() == 0

    @property
    def data_limit(self) -> int:
        """How many bytes of data may stay on the device. More is streamed."""
        if self.platform == "cpu":
            return _HOST_DATA_LIMIT // max(1, len(self.ids))
        memory = jax.local_devices(backend=self.platform)[0].memory_stats() or {}
        return memory.get("bytes_limit", 4 * _HOST_DATA_LIMIT) // 4

    def _sharding(self, *axes: str) -> NamedSharding:
        return NamedSharding(Mesh(np.array(self.devices), ("batch",)), PartitionSpec(*axes))

    def put(self, tree: Tree) -> Tree:
        """`tree` with a whole copy on each device."""
        if self.spans_hosts:
            whole = self._sharding()
            return jax.tree.map(
                lambda a: jax.make_array_from_callback(a.shape, whole, np.asarray(a).__getitem__), tree
            )
        if self.ids:
            return jax.device_put(tree, self._sharding() if len(self.ids) > 1 else self.devices[0])
        return jax.tree.map(lambda a: a if isinstance(a, jax.Array) else jax.device_put(a), tree)

    def adopt(self, tree: Tree) -> Tree:
        """`tree`, which a feed has placed, as a program takes it."""
        return tree

    @property
    def splits_batches(self) -> bool:
        return len(self.ids) > 1

    def split(self, batch: Tree) -> Tree:
        """In a traced program: gives each device its share of the rows."""
        rows = self._sharding("batch")
        return jax.tree.map(lambda a: jax.lax.with_sharding_constraint(a, rows) if a.ndim else a, batch)

    def local(self, tree: Tree) -> Tree:
        """This host's copy of what `put` or a program spread."""
        return tree if len(self.ids) < 2 else jax.tree.map(lambda a: a.addressable_data(0), tree)

    def fetch(self, tree: Tree) -> Tree:
        """`local`, as NumPy arrays."""
        return jax.tree.map(np.asarray, self.local(tree))

    def trace(self, function: Callable[..., Any], args: tuple[Any, ...], tuned: bool) -> tuple[Any, Tree]:
        """The trace of `function`, with the whole of each output on each device, and their shapes."""

        def replicated(*args: Any) -> Tree:
            outputs = function(*args)
            return (
                jax.lax.with_sharding_constraint(outputs, self._sharding()) if len(self.ids) > 1 else outputs
            )

        with tuned_for_cpu(tuned and self.is_one_cpu):
            return jax.make_jaxpr(replicated, return_shape=True)(*args)

    def compile(self, run: Run, traced: Any, tuned: bool, donates: bool) -> Jitted:
        return (
            jit_program(run, traced, self.platform, max(1, len(self.ids)), donates)
            if tuned
            else jit_plainly(run, self.platform)
        )

    def agree(self, value: int) -> int:
        """The least of all hosts' values. Clocks differ, but every host must make the same calls."""
        if not self.spans_hosts:
            return value
        from jax.experimental import multihost_utils

        return int(multihost_utils.process_allgather(np.int32(value)).min())


class OverDevices(Description, builtin=True):
    """`function`, with each device working on its share of the rows of the second argument."""

    function: Any
    placement: Placement

    def __call__(self, state: Tree, batch: Tree, *others: Any) -> Tree:
        return self.function(state, self.placement.split(batch), *others)
