"""What an optimiser's state is and means, read off the trace of its update.

The meaning of each array is a checksum of the formulas that write and read it. So a state is carried over
to the same rule, whoever built it and at whichever rate, and never to another that merely has its shape.
"""

import collections
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ..arrays import Signature, Tree, signature
from ..cache.facts import lasting
from ..optimisers import OAdam, OptimiserChain, Rprop
from ..optimisers.levenberg_marquardt import LevenbergMarquardt
from ..optimisers.modifiers import Modifier
from ..traces.formulas import combine, formulas, original
from ..traces.graph import Graph, Value, trace
from .partition import LEFT_OUT, as_floats, update_of

# The meaning of an array that the optimiser is built with, such as an injected rate. It isn't carried over.
SETTING = 0

# The states of transformations that need more of a loop than gradients and the loss, and what that is.
_UNSUPPORTED = {
    optax.LookaheadState: ("optax.lookahead", "two sets of parameters"),
    optax.contrib.SAMState: ("optax.contrib.sam", "gradients at parameters other than those that are kept"),
    optax.contrib.HutchinsonState: ("optax.contrib.sophia", "the diagonal of the Hessian"),
    optax.contrib.DifferentiallyPrivateAggregateState: ("optax.contrib.dpsgd", "a gradient for each row"),
}


class Rule(NamedTuple):
    """`types` and `meanings` are for each array of the state. `schedules` are the places of counters that
    belong to no moments. `formula` stands for the whole update, with its rate."""

    types: Signature
    meanings: tuple[int, ...]
    schedules: tuple[int, ...]
    formula: int


def check_optimizer(optimizer: Any) -> None:
    if isinstance(optimizer, Modifier):
        raise TypeError(
            f"{optimizer} changes a gradient but takes no step: use jf.OptimiserChain({optimizer}, jf.Adam())"
        )
    if isinstance(optimizer, type) or not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"expected an optimiser, such as jf.Adam() or optax.adam(1e-3), but got {optimizer!r}"
        )


def trial_update(optimizer: Any, grads: Tree, opt_state: Tree, params: Tree) -> tuple[Tree, Tree]:
    """An update outside a job, with a stand-in for the loss."""
    value_fn = lambda params: sum(jnp.sum(abs(leaf) ** 2) for leaf in jax.tree.leaves(params))
    return update_of(optimizer)(
        grads, opt_state, params, value=value_fn(params), grad=grads, value_fn=value_fn
    )


@lasting
def rule_of(optimizer: Any, shapes: Signature, frozen: tuple[int, ...] = ()) -> Rule:
    """`frozen` has the places of the parameters that don't change."""
    if isinstance(optimizer, LevenbergMarquardt):
        params = _leaving_out(shapes, set(frozen)).abstract()
        types = signature(jax.eval_shape(lambda params: optimizer.init(as_floats(params)), params))
        return Rule(
            types, tuple(combine(optimizer, i) for i in range(len(types.arrays))), (), combine(optimizer)
        )
    rule = _traced_rule(optimizer, shapes, frozen)
    # The rate enters the state of OAdam and Rprop, which means the same at another all the same.
    neutral = _at_rate_one(optimizer)
    return rule if neutral is optimizer else rule._replace(meanings=_traced_rule(neutral, shapes).meanings)


def _at_rate_one(optimizer: Any) -> Any:
    if type(optimizer) is OptimiserChain:
        members = tuple(map(_at_rate_one, optimizer.opts))
        return optimizer if members == optimizer.opts else OptimiserChain(*members)
    has_fixed_rate = isinstance(optimizer, OAdam | Rprop) and not callable(optimizer.learning_rate)
    return optimizer._with_fields(learning_rate=1.0) if has_fixed_rate else optimizer


def _traced_rule(optimizer: Any, shapes: Signature, frozen: tuple[int, ...] = ()) -> Rule:
    params = trace(as_floats, shapes.abstract())[1]
    start, state = trace(optimizer.init, params)
    from_params = _reached(start, start.inputs)
    for node in jax.tree.leaves(state, is_leaf=lambda node: type(node) in _UNSUPPORTED):
        if type(node) in _UNSUPPORTED:
            name, need = _UNSUPPORTED[type(node)]
            raise TypeError(
                f"{name} needs {need}, which this loop doesn't give: use it in a loop of your own"
            )
    # A state may start as the integer 0, and hold floats or arrays from the first update on.
    for _ in range(4):
        graph, (new, updates) = trace(
            lambda s, g, p: trial_update(optimizer, g, s, p)[::-1], state, params, params, every_branch=True
        )
        if signature(new).structure != signature(state).structure:
            break
        if signature(new) == signature(state):
            rule = _read(graph, state, {i for i, value in enumerate(start.outputs) if value in from_params})
            shapes_now = [shape for shape, _ in rule.types.arrays]
            idle = {
                i
                for i in _serving_only(frozen, graph, len(shapes_now))
                if start.outputs[i] not in from_params and start.outputs[i].shape == shapes_now[i] != ()
            }
            return rule._replace(types=_leaving_out(rule.types, idle))
        state = signature(new).abstract()
    raise TypeError(f"the optimiser's state must keep its form in a compiled loop, but {state} becomes {new}")


def _serving_only(frozen: tuple[int, ...], graph: Graph, count: int) -> set[int]:
    """The places of the state's arrays that the frozen parameters' updates need, and nothing else does."""
    old, new, updates = graph.inputs[:count], graph.outputs[:count], graph.outputs[count:]

    def needed_for(outputs: list[Value]) -> set[int]:
        while True:
            read = {*outputs, *(value for one in graph.needed_for(outputs) for value in one.inputs)}
            places = {i for i in range(count) if old[i] in read}
            if not (more := {new[i] for i in places} - set(outputs)):
                return places
            outputs = [*outputs, *more]

    if not frozen:
        return set()
    serving = needed_for([updates[i] for i in frozen])
    # An array that no update needs, such as an average of the weights, is there for the user to read.
    others = [updates[i] for i in set(range(len(updates))) - set(frozen)]
    return serving - needed_for([*others, *(new[i] for i in range(count) if i not in serving)])


def _leaving_out(tree: Signature, places: set[int]) -> Signature:
    arrays = tuple(
        (LEFT_OUT if i in places else shape, dtype) for i, (shape, dtype) in enumerate(tree.arrays)
    )
    return Signature(tree.structure, arrays)


def _read(graph: Graph, state: Tree, moments: set[int]) -> Rule:
    """`moments` has the places of the arrays that are made from the first parameters."""
    paths = [path for path, _ in jax.tree.leaves_with_path(state)]
    count = len(paths)
    old, new, updates = graph.inputs[:count], graph.outputs[:count], graph.outputs[count:]
    # Moments are the arrays that depend on gradients or parameters, if only through each other.
    while True:
        on_data = _reached(graph, [*graph.inputs[count:], *(old[i] for i in moments)])
        if moments == (moments := moments | {i for i in range(count) if new[i] in on_data}):
            break
    names: dict[Value, Any] = dict.fromkeys(old, "counter")
    names |= {
        value: place
        for place, value in enumerate([*graph.inputs[count:], *(old[i] for i in sorted(moments))])
    }
    # A weight decay, which comes from the parameters alone, changes what the state means no more than a rate.
    gradients = graph.inputs[count : (count + len(graph.inputs)) // 2]
    learnt = _reached(graph, [*gradients, *(old[i] for i in moments)])
    exact, without_rates = formulas(graph, names), formulas(graph, names, learnt.__contains__)
    rule = combine([exact(new[i]) for i in sorted(moments)], [without_rates(update) for update in updates])

    def own_meaning(i: int) -> Any:
        return (
            "moment"
            if i in moments
            else sorted({exact(value) for value in _reached(graph, [old[i]]) - on_data})
        )

    seen: collections.Counter[int] = collections.Counter()
    meanings = []
    for i in range(count):
        seen[meaning := combine(rule, own_meaning(i))] += 1
        meanings.append(
            SETTING if original(new[i]) is old[i] and i not in moments else combine(meaning, seen[meaning])
        )
    beside_moments = {paths[i][:depth] for i in moments for depth in range(len(paths[i]))}
    is_counter = lambda i: (
        not old[i].shape and jnp.issubdtype(old[i].aval.dtype, jnp.integer) and i not in moments
    )
    schedules = tuple(i for i in range(count) if is_counter(i) and paths[i][:-1] not in beside_moments)
    return Rule(signature(state), tuple(meanings), schedules, combine(rule, *map(exact, updates)))


def _reached(graph: Graph, sources: list[Value]) -> set[Value]:
    """These values, and all that depend on them."""
    found = set(sources)
    for operation in graph.operations:
        if not found.isdisjoint(operation.inputs):
            found.update(operation.outputs)
    return found
