"""A loop over time in which each step multiplies the hidden state by one matrix."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ..arrays import Tree
from .dense import affine
from .layout import stored

# (other parameters, state, hidden state @ weight, this step's inputs) to (state, output)
Step = Callable[[Tree, Tree, jax.Array, Tree], tuple[Tree, Any]]


def _hidden(state: Tree) -> jax.Array:
    return jax.tree.leaves(state)[0]


def _scan(step: Step, weight: jax.Array, others: Tree, state: Tree, inputs: Tree, nudges: Any) -> Any:
    def advance(state: Tree, now: Tree) -> tuple[Tree, Any]:
        inputs, nudge = now
        # Fused with the cut that takes them, the gates would be a scalar loop.
        inputs = stored(inputs) if nudge is None else inputs
        recurrent = affine(_hidden(state), weight)
        new_state, output = step(others, state, recurrent if nudge is None else recurrent + nudge, inputs)
        return new_state, (output, _hidden(state))

    final, (outputs, hidden) = jax.lax.scan(advance, state, (inputs, nudges))
    return (final, outputs), hidden


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def recur(step: Step, weight: jax.Array, others: Tree, state: Tree, inputs: Tree) -> tuple[Tree, Any]:
    """The last state and all outputs. The hidden state is the state's first array, and time the first axis.

    The weight's derivative is one product over all steps, after the loop, in place of a small one in each.
    """
    return _scan(step, weight, others, state, inputs, None)[0]


@recur.defjvp
def _recur_jvp(step: Step, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
    (weight, *rest), (weight_tangent, *rest_tangents) = primals, tangents
    steps, start = len(jax.tree.leaves(rest[2])[0]), _hidden(rest[1])
    zeros = jnp.zeros((steps, *start.shape[:-1], weight.shape[1]), start.dtype)
    result, linear, hidden = jax.linearize(functools.partial(_scan, step, weight), *rest, zeros, has_aux=True)
    return result, linear(*rest_tangents, affine(hidden, weight_tangent))
