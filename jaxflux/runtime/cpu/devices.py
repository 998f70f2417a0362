"""CPU cores as devices that each run a whole step in one thread.

XLA spreads each operation over the cores. For small and medium ones, waking the threads and moving the
numbers between their caches costs most of what that gains. Cores that share the batch meet once a step.
"""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from ...arrays import Tree, on_key_data
from ..members import Apart
from ..placement import Placement

_lock = threading.Lock()
# For many small arrays, several times as fast as `device_put`.
_to_default_device = jax.jit(lambda tree: tree)


def may_use_cores(home: Placement) -> bool:
    """Whether a job is free to leave JAX's own devices."""
    return home.is_one_cpu and jax.process_count() == 1 and jax.sharding.get_abstract_mesh().empty


def on_cores(home: Placement, cores: int, members: int | None) -> Placement | None:
    """So many cores in place of `home`, if they can be had."""
    with _lock:
        is_possible = cores and _devices(cores)
    return Cores("cpu", tuple(range(cores)), home=home, members=members) if is_possible else None


@functools.cache
def _devices(cores: int) -> list[Any]:
    """Devices apart from JAX's own, so that `jax.devices()` and other code's threads stay as they are.

    None if this version of JAX can't make them, as the way to do so is not stable API.
    """
    # XLA sizes a client's thread pool by this variable alone. JAX's own client must not see it.
    jax.devices("cpu")
    before, os.environ["PJRT_NPROC"] = os.environ.get("PJRT_NPROC"), str(cores)
    try:
        from jaxlib import xla_client

        devices = xla_client.make_cpu_client(num_devices=cores).devices()  # type: ignore[attr-defined]
        jax.device_put(np.zeros(1), devices[cores - 1]).block_until_ready()
        return devices
    except Exception:
        return []
    finally:
        if before is None:
            del os.environ["PJRT_NPROC"]
        else:
            os.environ["PJRT_NPROC"] = before


class Cores(Apart, builtin=True):
    """Data is viewed where it lies, and not copied."""

    @functools.cached_property
    def devices(self) -> list[Any]:
        return _devices(len(self.ids))

    def put(self, tree: Tree) -> Tree:
        return _through_host(super().put, tree)

    def put_whole(self, tree: Tree) -> Tree:
        whole = self.devices[0] if len(self.ids) == 1 else NamedSharding(self.mesh, PartitionSpec())
        return _through_host(lambda tree: jax.device_put(tree, whole), tree)

    def adopt(self, tree: Tree) -> Tree:
        return self.put_whole(tree)

    def local(self, tree: Tree) -> Tree:
        put = self.home.put if self.home.ids else _to_default_device
        return _through_host(lambda tree: put(self.fetch(tree)), tree)


def _through_host(put: Callable[[Tree], Tree], tree: Tree) -> Tree:
    """Clients can't hand each other arrays, but both can view NumPy's."""
    return on_key_data(lambda tree: put(jax.tree.map(np.asarray, tree)), tree)
