"""Training on CPU cores that each run a whole step, on their own rows, in one thread.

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

from ..arrays import Tree, count_rows, from_signature, signature
from ..descriptions import is_builtin
from ..kernels import ONE_KERNEL, WORTH_SPLITTING, Work, jit_program, tuned_for_cpu, work_of
from ..layers import Layer
from .placement import Placement
from .sharing import AXIS
from .slicing import rows_are_samples

# In multiplications: what it costs the cores to meet, and to add up one weight's gradient there.
_MEETING, _WEIGHT = 2_500_000, 100
# Past this many, the update, which every core repeats, is most of what is left.
_MOST_CORES = 8
# XLA starts no threads for products under the first size, and gains from them over the second.
_UNTHREADED, _WORTH_THREADS = 2**18, 2**23

_lock = threading.Lock()
# For many small arrays, ten times as fast as `device_put`.
_to_default_device = jax.jit(lambda tree: tree)


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _client(cores: int) -> Any:
    """Devices apart from JAX's own, so that `jax.devices()` and other code's threads stay as they are."""
    # XLA sizes a client's thread pool by this variable alone. JAX's own client must not see it.
    jax.devices("cpu")
    with _lock:
        before, os.environ["PJRT_NPROC"] = os.environ.get("PJRT_NPROC"), str(cores)
        try:
            return xla_client.make_cpu_client(num_devices=cores)
        finally:
            os.environ.pop("PJRT_NPROC") if before is None else os.environ.update(PJRT_NPROC=before)


class Cores(Placement):
    """Arrays go to and from `home`, where the user has them, without being copied."""

    home: Placement = Placement("cpu")

    @functools.cached_property
    def devices(self) -> list[Any]:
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


def place_on_cores(home: Placement, model: Layer, params: Tree, x: Any, may_share: bool) -> Placement:
    """Where to train on batches like `x`. `may_share` says that the loss is a mean over rows."""
    if (work := _work_to_move(home, model, params, x)) is None:
        return home
    weights = sum(leaf.size for leaf in jax.tree.leaves(params))
    is_small = _is_small(work, weights)
    cores = min(available_cores(), _MOST_CORES, count_rows(x), work.total // (_MEETING + _WEIGHT * weights))
    # Shares would draw other random numbers than the whole batch, and the result depend on the machine.
    may_share = may_share and not work.is_random
    if may_share and _beats_threads(cores, is_small) and rows_are_samples(model, params, x):
        return Cores("cpu", tuple(range(cores)), home)
    return Cores("cpu", (0,), home) if is_small and work.largest_product > _UNTHREADED else home


def place_members_on_cores(
    home: Placement, model: Layer, params: Tree, x: Any, members: int, in_turn: bool
) -> Placement:
    """Where to train so many members, of which each core can take its own."""
    if (work := _work_to_move(home, model, params, x)) is None:
        return home
    weights = sum(leaf.size for leaf in jax.tree.leaves(params))
    cores = min(available_cores(), members)
    # A loop that XLA can compile into one kernel is faster that way.
    fits_one_kernel = work.largest_product * (1 if in_turn else members) <= ONE_KERNEL
    if not fits_one_kernel and _beats_threads(cores, _is_small(work, weights)):
        return Cores("cpu", tuple(range(cores)), home)
    return home


def _is_small(work: Work, weights: int) -> bool:
    return work.largest_product <= _WORTH_THREADS and max(weights, work.largest_array) <= WORTH_SPLITTING


def _beats_threads(cores: int, is_small: bool) -> bool:
    return cores > 1 and (is_small or 2 * cores > available_cores())


def _work_to_move(home: Placement, model: Layer, params: Tree, x: Any) -> Work | None:
    """The work of the model's forward pass; None where the job is tied to JAX's own devices."""
    if not home.is_one_cpu or jax.process_count() > 1 or not jax.sharding.get_abstract_mesh().empty:
        return None
    work = (_measure if is_builtin(model) else _measure.__wrapped__)(model, signature(params), signature(x))
    return None if "sharding_constraint" in work.primitives else work


@functools.lru_cache(256)
def _measure(model: Layer, *signatures: tuple[Any, ...]) -> Work:
    forward = lambda params, x: model.apply(params, x, training=True, key=jax.random.key(0))
    with tuned_for_cpu(False):
        return work_of(jax.make_jaxpr(forward)(*map(from_signature, signatures)).jaxpr)
