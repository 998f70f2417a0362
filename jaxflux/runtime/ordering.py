"""Updating each large weight before the next one's gradient is computed, so that only one gradient is held.

In a loop, XLA for a GPU would compute all gradients first, which takes one more copy of the parameters.
"""

from typing import Any

import jax

from ..arrays import Tree
from ..descriptions import Description
from ..traces.graph import Graph, Operation, Value, graph_of

_LARGE = 2**18
_PRODUCTS = ("dot_general", "conv_general_dilated")


class OneGradientAtATime(Description, builtin=True):
    """`step`, with the same operations. Barriers between them leave XLA no other order."""

    step: Any

    def __call__(self, state: Tree, *others: Any) -> Tree:
        sizes = {array.size for array in jax.tree.leaves(state) if array.size >= _LARGE}
        if not sizes:
            return self.step(state, *others)
        program, shapes = jax.make_jaxpr(lambda: self.step(state, *others), return_shape=True)()
        # Any other call, such as that of `jax.checkpoint`, means something to the compiler.
        graph = graph_of(program, calls=("jit",))
        outputs = (
            jax.core.eval_jaxpr(program.jaxpr, program.consts) if program.effects else _run(graph, sizes)
        )
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def _run(graph: Graph, sizes: set[int]) -> list[Any]:
    values: dict[Value, Any] = {}
    read = lambda wanted: [values.get(value, value.constant) for value in wanted]

    def compute(wanted: list[Value]) -> list[Any]:
        for operation in graph.needed_for(wanted, empty_too=True):
            if operation.outputs[0] not in values:
                values.update(zip(operation.outputs, operation.apply(read(operation.inputs))))
        return read(wanted)

    earlier: list[Value] = []
    for gradient, updated in _updates_by_gradient(graph, sizes).items():
        operands, done = jax.lax.optimization_barrier((compute(gradient.inputs), compute(earlier)))
        values.update(zip([*earlier, *gradient.outputs], [*done, *gradient.apply(operands)]))
        earlier = updated
    return compute(graph.outputs)


def _updates_by_gradient(graph: Graph, sizes: set[int]) -> dict[Operation, list[Value]]:
    """Each large product that leads to no other, with the large outputs that need no later one."""
    products = [one for one in graph.needed_for(graph.outputs) if one.name in _PRODUCTS]
    inner = set(graph.needed_for([value for one in products for value in one.inputs], empty_too=True))
    gradients = [one for one in products if one not in inner and one.outputs[0].aval.size in sizes]
    latest = {one.outputs[0]: number for number, one in enumerate(gradients)}
    for operation in graph.operations:
        if (number := max((latest.get(value, -1) for value in operation.inputs), default=-1)) >= 0:
            latest |= dict.fromkeys(operation.outputs, number)
    updates: dict[Operation, list[Value]] = {one: [] for one in gradients}
    for value in dict.fromkeys(graph.outputs):
        if value in latest and value.aval.size in sizes:
            updates[gradients[latest[value]]].append(value)
    # Behind a clipping by the norm of all gradients, no update can come early.
    return {gradient: updated for gradient, updated in updates.items() if updated}
