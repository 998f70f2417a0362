"""Letting the compiled loop overwrite a large state, with a spare one to go back to."""

import jax

from ..arrays import Tree, byte_size
from .job import Job

# A smaller state is copied at each dispatch, which then costs next to nothing.
_LARGE_BYTES = 2**24
_DISPATCHES_A_COPY = 16


def overwrites_for(job: Job, state: Tree) -> int:
    """How many dispatches in a row may work on one copy of the state; 0 if none overwrites its input."""
    is_worth = job.plan.tuned and len(job.placement.ids) < 2 and byte_size(state) > _LARGE_BYTES
    return _DISPATCHES_A_COPY if is_worth else 0


def are_apart(a: Tree, b: Tree) -> bool:
    """A program may hand back an array that it was given, where it has changed nothing."""
    return set(map(id, jax.tree.leaves(a))).isdisjoint(map(id, jax.tree.leaves(b)))


def copied(state: Tree) -> Tree:
    return jax.device_put(state, may_alias=False)
