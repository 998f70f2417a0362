"""How a layer that looks at earlier steps tells a trace that it can take them a few at a time."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.extend import core

from ..arrays import Tree

# Part of the key of JAX's caches, so that no other trace ever holds a mark.
_wanted: Any = jax.make_user_context(False)

# Stands for a layer's outputs in a trace that `steps.py` reads. It is never computed.
REMEMBERS = core.Primitive("remembers")
REMEMBERS.multiple_results = True
REMEMBERS.def_abstract_eval(lambda *_, mark: mark.types)


class Memory(NamedTuple):
    """`start(fixed, sequences)` is what a layer remembers before its first step, given the shapes of whole
    sequences. `advance(memory, position, fixed, pieces)` gives the outputs for the steps from `position` on,
    and the new memory."""

    start: Callable[[Tree, Tree], Tree]
    advance: Callable[[Tree, Any, Tree, Tree], tuple[Tree, Tree]]


class Mark:
    """The setting of a `REMEMBERS` operation, whose operands are the arrays of `(fixed, sequences)`."""

    def __init__(self, memory: Memory, fixed: Tree, sequences: Tree, outputs: Tree) -> None:
        self.memory, self.structure = memory, jax.tree.structure((fixed, sequences))
        self.axes = [None] * len(jax.tree.leaves(fixed)) + [1] * len(jax.tree.leaves(sequences))
        self.types = [jax.typeof(y) for y in jax.tree.leaves(outputs)]


def marking() -> contextlib.AbstractContextManager[Any]:
    return _wanted(True)


def remembered(outputs: Tree, memory: Memory, fixed: Tree, sequences: Tree) -> Tree:
    """`outputs`, with the promise that `memory` gives them too. They and `sequences` are `(N, time, ...)`."""
    if not _wanted.value:
        return outputs
    operands = map(jax.numpy.asarray, jax.tree.leaves((fixed, sequences)))
    try:
        marked = REMEMBERS.bind(*operands, mark=Mark(memory, fixed, sequences, outputs))
    except NotImplementedError:
        # Under vmap or a derivative, the layer's own operations stay, and are judged as any others are.
        return outputs
    return jax.tree.unflatten(jax.tree.structure(outputs), marked)
