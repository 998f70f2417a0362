"""Where a job runs. This class is one device; spread.py and members.py have those of several."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ..arrays import Tree, moved_to
from ..descriptions import Description
from ..kernels import tuned_for_cpu
from .compiler import Jitted, Run, jit_plainly, jit_program
from .hosts import Hosts

_HOST_DATA_LIMIT = 2**30


class Placement(Description, builtin=True):
    """Devices of one platform, by their ids. With none, JAX's default device."""

    platform: str
    ids: tuple[int, ...] = ()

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
    def own_device(self) -> Any:
        """The first of those that belong to this host."""
        return next(one for one in self.devices_used if one.process_index == jax.process_index())

    @functools.cached_property
    def hosts(self) -> Hosts:
        return Hosts(self.devices if len(self.ids) > 1 else ())

    @property
    def is_one_cpu(self) -> bool:
        return self.platform == "cpu" and len(self.ids) < 2

    @property
    def is_primary(self) -> bool:
        """Whether this is the one process of the job that saves and shows progress."""
        return self.hosts.own == 0

    @property
    def shares(self) -> int:
        """Among how many devices the rows of the data are split."""
        return 1

    @property
    def splits_state(self) -> bool:
        return False

    @property
    def data_limit(self) -> int:
        """How many bytes of data may stay on the devices. More is streamed."""
        if self.platform == "cpu":
            return _HOST_DATA_LIMIT * self.shares // max(1, len(self.ids))
        return (
            (self.own_device.memory_stats() or {}).get("bytes_limit", 4 * _HOST_DATA_LIMIT) // 4 * self.shares
        )

    def put(self, tree: Tree) -> Tree:
        """Parameters, or a state that holds some, as a program takes them."""
        return self.put_whole(tree)

    def put_whole(self, tree: Tree) -> Tree:
        """`tree` with a whole copy on each device."""
        if self.ids:
            return moved_to(self.devices[0], tree)
        return jax.tree.map(lambda a: a if isinstance(a, jax.Array) else jax.device_put(a), tree)

    def own_rows(self, total: int, room: int | None = None) -> slice:
        """Which of so many rows this host's devices hold, if those lie in an array with that much `room`."""
        return slice(0, total)

    def put_rows(self, tree: Tree, axis: int = 0, first: int = 0, total: int | None = None) -> Tree:
        """Data, with each device holding its share of the rows, which lie along `axis`.

        Of the `total`, `tree` needs only the `own_rows`, which begin at the row `first`.
        """
        return self.put_whole(tree)

    def adopt(self, tree: Tree) -> Tree:
        """`tree`, which a feed has placed, as a program takes it."""
        return tree

    def split(self, batch: Tree, axis: int = 0) -> Tree:
        """In a traced program: gives each device its share of the rows to work on."""
        return batch

    def local(self, tree: Tree) -> Tree:
        """What `put` or a program gave, as the user gets it."""
        return tree

    def fetch(self, tree: Tree) -> Tree:
        """What a program gave, as NumPy arrays."""
        return jax.tree.map(np.asarray, tree)

    def mesh_for(self, users: Any) -> Any:
        """The mesh to work under, if any, in place of one that the user has set."""
        return users if set(users.devices.flat) == set(self.devices_used) else None

    def trace(self, function: Callable[..., Any], args: tuple[Any, ...], tuned: bool) -> tuple[Any, Tree]:
        """The trace of `function`, and the shapes of its outputs."""
        with tuned_for_cpu(tuned and self.is_one_cpu):
            return jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*args)

    def compile(self, run: Run, traced: Any, tuned: bool, donates: bool) -> Jitted:
        return jit_program(run, traced, self.platform, donates) if tuned else jit_plainly(run, self.platform)
