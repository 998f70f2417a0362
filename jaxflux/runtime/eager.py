"""A function of ours that is called outside any trace, as one compiled program from the cache."""

import functools
import operator
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from ..arrays import Tree, flatten, is_untraced
from ..kernels import choices, default_platform, is_debugging, is_jit_disabled, is_tuned
from .placement import Placement
from .programs import Program, modes_for, new_program

# A model of the user's own calls a program for each of our layers in it, so many must be kept.
_CAPACITY = 1024
_type = operator.attrgetter("shape", "dtype")
_x64, _precision, _device = jax.enable_x64, jax.default_matmul_precision, jax.default_device
_bits, _nans, _mesh = jax.threefry_partitionable, jax.debug_nans, jax.sharding.get_abstract_mesh


def run_whole(function: Callable[..., Any], *args: Tree) -> Tree:
    """The function's result; `NotImplemented` in a trace, in debugging, or for arrays put on a device."""
    # JAX's own part of a call on one row takes 25 µs, so each microsecond here shows.
    if not is_untraced() or is_jit_disabled():
        return NotImplemented
    leaves, structure = flatten(args)
    settings = _x64.value, _precision.value, _device.value, _bits.value, _nans.value, _mesh().empty, choices()
    try:
        slot = _slot(function, structure, settings, *map(_type, leaves))
    except AttributeError:
        return NotImplemented
    for leaf in leaves:
        if getattr(leaf, "committed", False):
            return NotImplemented
    if not slot:
        slot.append(_program_for(function, args))
    return NotImplemented if slot[0] is None else slot[0].on_leaves(leaves)


def _program_for(function: Callable[..., Any], args: tuple[Tree, ...]) -> Program | None:
    if is_debugging() or not _mesh().empty:
        return None
    return new_program(
        function, args, modes_for(args, Placement(default_platform()), is_tuned(np.float32(0)))
    )


@functools.lru_cache(_CAPACITY)
def _slot(*key: Hashable) -> list[Program | None]:
    return []
