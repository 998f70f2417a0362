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
from jax.sharding import PartitionSpec
from jaxlib import xla_client

from ..arrays import Tree
from ..kernels import jit_program, tuned_for_cpu
from .placement import Placement
from .sharing import AXIS

_lock = threading.Lock()
# For many small arrays, several times as fast as `device_put`.
_to_default_device = jax.jit(lambda tree: tree)


@functools.cache
def _client(cores: int) -> Any:
    """Devices apart from JAX's own, so that `jax.devices()` and other code's threads stay as they are."""
    # XLA sizes a client's thread pool by this variable alone. JAX's own client must not see it.
    jax.devices("cpu")
    before, os.environ["PJRT_NPROC"] = os.environ.get("PJRT_NPROC"), str(cores)
    try:
        return xla_client.make_cpu_client(num_devices=cores)
    finally:
        if before is None:
            del os.environ["PJRT_NPROC"]
        else:
            os.environ["PJRT_NPROC"] = before


class Cores(Placement):
    """`home` is where the user has the arrays, and gets the results. Data is viewed, not copied."""

    home: Placement = Placement("cpu")

    @functools.cached_property
    def devices(self) -> list[Any]:
        with _lock:
            return _client(len(self.ids)).devices()

    @property
    def cores(self) -> int:
        return len(self.ids)

    def put(self, tree: Tree) -> Tree:
        return _through_host(super().put, tree)

    def adopt(self, tree: Tree) -> Tree:
        return self.put(tree)

    def local(self, tree: Tree) -> Tree:
        return _through_host(self.home.put if self.home.ids else _to_default_device, tree)

    def fetch(self, tree: Tree) -> Tree:
        return jax.tree.map(np.asarray, tree)

    def split(self, batch: Tree) -> Tree:
        return batch

    def replicate(self, tree: Tree) -> Tree:
        return tree

    def trace(self, function: Callable[..., Any], *args: Any) -> tuple[Any, Tree]:
        shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), args)
        with tuned_for_cpu(True):
            return jax.make_jaxpr(function, axis_env=[(AXIS, self.cores)], return_shape=True)(*shapes)

    def compile(self, jaxpr: Any) -> Callable[..., Any]:
        whole = PartitionSpec()
        on_each = functools.partial(
            jax.shard_map, mesh=self._sharding(AXIS).mesh, in_specs=whole, out_specs=whole, check_vma=False
        )
        return jit_program(jaxpr, "cpu", 1, threads=False, wrap=on_each if self.cores > 1 else None)


def _through_host(put: Callable[[Tree], Tree], tree: Tree) -> Tree:
    """Clients can't hand each other arrays, but both can view NumPy's."""
    is_key = lambda a: isinstance(a, jax.Array) and jax.dtypes.issubdtype(a.dtype, jax.dtypes.prng_key)
    placed = put(jax.tree.map(lambda a: np.asarray(jax.random.key_data(a) if is_key(a) else a), tree))
    as_before = lambda a, old: (
        jax.random.wrap_key_data(a, impl=jax.random.key_impl(old)) if is_key(old) else a
    )
    return jax.tree.map(as_before, placed, tree)
