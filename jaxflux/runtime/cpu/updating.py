"""An element-wise optimiser's whole update as one kernel.

The update is traced for a single array. What it computes for each number becomes the kernel's formula, and
the rest, such as a schedule or Adam's corrections, runs once beside it.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ... import kernels
from ...arrays import Tree
from ...traces.graph import Graph, Value, trace

_ARITHMETIC = ("add", "sub", "mul", "div", "neg", "max", "sqrt", "rsqrt", "square", "integer_pow")


@dataclasses.dataclass(frozen=True)
class _Formula:
    """A step is a function of `jax.lax`, any exponent, and its operands' places among the values so far."""

    steps: tuple[tuple[str, int | None, tuple[int, ...]], ...]
    outputs: tuple[int, ...]

    def __call__(self, *arguments: Any) -> list[Any]:
        values = list(arguments)
        for name, exponent, places in self.steps:
            operands = [values[place] for place in places] + [exponent] * (exponent is not None)
            values.append(getattr(jax.lax, name)(*operands))
        return [values[place] for place in self.outputs]


def update_in_one_pass(
    update: Callable[[Any, Tree, Any], tuple[Any, Tree]],
    example: tuple[Any, Tree, Any],
    given: tuple[Any, Tree, Any],
) -> tuple[Any, Tree] | None:
    """The new `(params, state)` from `(params, state, grads)`; None unless a kernel can compute them.

    `example` has one array's shape and dtype wherever `given` has a list of arrays.
    """
    structure: Any = jax.tree.structure(example)
    entries = structure.flatten_up_to(given)
    lists = [entry for entry in entries if isinstance(entry, list)]
    if not (target := kernels.target_for_list([array for arrays in lists for array in arrays])):
        return None
    like = lambda shape, entry: shape if isinstance(entry, list) else jax.typeof(entry)
    graph, shapes = trace(update, *jax.tree.map(like, example, given))
    per_number = [value for value in graph.inputs if value.shape]
    is_list = [isinstance(entry, list) for entry in entries]
    if is_list[:-1] != [bool(value.shape) for value in graph.outputs] or len(per_number) != len(lists):
        return None
    if not (found := _split(graph)):
        return None
    formula, scalars = found
    wanted = [value for value, _ in scalars] + [value for value in graph.outputs if not value.shape]
    values = Graph(graph.inputs, graph.operations, wanted).run(entries)
    numbers = [1 / jnp.float32(a) if inverts else jnp.float32(a) for a, (_, inverts) in zip(values, scalars)]
    new = iter(kernels.update_all(target, formula, lists[:-1], lists[-1:], numbers))
    others = iter(values[len(scalars) :])
    return jax.tree.map(lambda shape: next(new if shape.shape else others), shapes)


def _split(graph: Graph) -> tuple[_Formula, list[tuple[Value, bool]]] | None:
    """The formula, and the scalars that it takes, each with whether it takes the inverse."""
    operations = [
        one for one in graph.needed_for(graph.outputs) if any(v.shape for v in (*one.inputs, *one.outputs))
    ]
    if not all(one.outputs for one in graph.operations):
        return None  # Something acts on the world, as a print does.
    arrays = [value for value in graph.inputs if value.shape]
    for one in operations:
        is_known = all(v in arrays or not v.shape for v in one.inputs) and any(v.shape for v in one.inputs)
        if one.name not in _ARITHMETIC or not is_known or one.outputs[0].aval.dtype != jnp.float32:
            return None
        arrays += one.outputs
    # To divide by a scalar is to multiply by its inverse, which is several times as fast.
    inverts = lambda one: one.name == "div" and not one.inputs[1].shape
    operands = lambda one: [(v, inverts(one) and i == 1) for i, v in enumerate(one.inputs)]
    scalars = list(dict.fromkeys(pair for one in operations for pair in operands(one) if not pair[0].shape))
    order = [(value, False) for value in arrays]
    order[len(arrays) - len(operations) : len(arrays) - len(operations)] = scalars
    outputs = [(value, False) for value in graph.outputs if value.shape]
    if not scalars or not set(outputs) <= set(order):
        return None
    steps = tuple(
        ("mul" if inverts(one) else one.name, one.settings.get("y"), tuple(map(order.index, operands(one))))
        for one in operations
    )
    return _Formula(steps, tuple(map(order.index, outputs))), scalars
