"""The rule for how many CPU cores a job takes as its own, or whether it is left to XLA's threads."""

import os
from typing import Any

import jax

from ..arrays import Tree, count_numbers, count_rows
from ..kernels import ONE_KERNEL, WORTH_SPLITTING, Work
from ..layers import Layer
from .core_devices import Cores
from .placement import Placement
from .slicing import forward_work, rows_train_apart

# In multiplications: what it costs the cores to meet, and to add up one weight's gradient there.
_MEETING, _WEIGHT = 2_500_000, 100
# Past this many, the update, which every core repeats, is most of what is left.
_MOST_CORES = 8
# Threads cost little on products under the first size, and gain on those over the second.
_UNTHREADED, _WORTH_THREADS = 2**18, 2**23


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def place_on_cores(home: Placement, model: Layer, params: Tree, x: Any, may_share: bool) -> Placement:
    """Where to train on batches like `x`. `may_share` says that the loss is a mean over rows."""
    if (work := _work_to_move(home, model, params, x)) is None:
        return home
    weights = count_numbers(params)
    is_small = _is_small(work, weights)
    cores = min(available_cores(), _MOST_CORES, count_rows(x), work.total // (_MEETING + _WEIGHT * weights))
    if may_share and _beats_threads(cores, is_small) and rows_train_apart(model, params, x):
        return Cores("cpu", tuple(range(cores)), home)
    return Cores("cpu", (0,), home) if is_small and work.largest_product > _UNTHREADED else home


def place_members_on_cores(
    home: Placement, model: Layer, params: Tree, x: Any, members: int, in_turn: bool
) -> Placement:
    """Where to train so many members, of which each core can take its own."""
    if (work := _work_to_move(home, model, params, x)) is None:
        return home
    weights = count_numbers(params)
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
    work = forward_work(model, params, x)
    return None if "sharding_constraint" in work.primitives else work
