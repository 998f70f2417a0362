"""A function of ours that is called outside any trace, as one compiled program from the cache."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from ..arrays import Tree, is_untraced
from ..kernels import choices, default_platform, is_debugging, is_tuned
from .placement import Placement
from .programs import Program, new_program

# A model of the user's own calls a program for each of our layers in it, so many must be kept.
_CAPACITY = 1024


def run_whole(function: Callable[..., Any], *args: Tree) -> Tree:
    """`function(*args)`; `NotImplemented` in a trace, in debugging, or for arrays put on a device."""
    if not is_untraced() or is_debugging() or not jax.sharding.get_abstract_mesh().empty:
        return NotImplemented
    leaves, structure = jax.tree_util.tree_flatten(args)
    types: list[Any] = []
    for leaf in leaves:
        if isinstance(leaf, np.ndarray | np.generic):
            types.append((leaf.shape, leaf.dtype))
        elif isinstance(leaf, jax.Array) and not (isinstance(leaf, jax.core.Tracer) or leaf.committed):
            types.append(leaf.aval)
        else:
            return NotImplemented
    settings = jax.enable_x64, jax.default_matmul_precision, jax.default_device, jax.threefry_partitionable
    slot = _slot((function, structure, tuple(types), choices(), *[setting.value for setting in settings]))
    if not slot:
        slot.append(new_program(function, args, Placement(default_platform()), is_tuned(np.float32(0))))
    return slot[0](*args)


@functools.lru_cache(_CAPACITY)
def _slot(key: Hashable) -> list[Program]:
    return []
