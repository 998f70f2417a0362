"""A model taken apart: a step for each call of a layer, with its share of the Flux state and its arrays."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ..arrays import Tree
from ..layers import Chain, Layer, Maxout, PairwiseFusion, Parallel, SkipConnection, add
from ..layers.calling import output_example
from ..layers.nesting import Function, label
from .steps import Step, signals


def take_apart(step: Step, steps: list[Step]) -> Tree:
    """Appends the steps that `step` consists of, in the order in which they run. Gives its output."""
    layer, x = step.layer, step.x
    if not isinstance(layer, Chain | Parallel | PairwiseFusion | Maxout | SkipConnection):
        example = jax.tree.map(lambda signal: jax.ShapeDtypeStruct(signal.shape, signal.dtype), x)
        step.y = signals(output_example(layer, step.params, example))
        steps.append(step)
        return step.y

    children, states = layer.children(), _child_states(step)

    def run(name: Any, x: Tree) -> Tree:
        return take_apart(
            Step(children[name], (*step.place, name), states[name], step.params[name], x), steps
        )

    def join(connection: Any, *parts: Tree) -> Tree:
        if isinstance(connection, Layer):
            return run(list(children)[-1], parts if len(parts) > 1 else parts[0])
        return take_apart(Step(Function(_Spread(connection)), step.place, None, {}, parts), steps)

    if isinstance(layer, Chain):
        return layer.wire(run, x)
    if isinstance(layer, Maxout):
        # A sum asks the same of its parts as a maximum does: that their features line up.
        return join(add, *(run(name, x) for name in children))
    if isinstance(layer, SkipConnection):
        return join(layer.connection, run("layers", x), x)
    if isinstance(layer, Parallel):
        return join(layer.connection, *(run(name, part) for name, part in layer.entries(x)))
    outputs: list[Tree] = []
    for name, part in zip(children, x if type(x) is tuple else (x,) * len(layer)):
        outputs.append(run(name, join(layer.connection, outputs[-1], part) if outputs else part))
    return tuple(outputs)


class _Spread:
    """A connection as a function of one tuple."""

    def __init__(self, connection: Callable[..., Any]) -> None:
        self.connection = connection
        self.__name__ = f"the connection {label(Function(connection))}"

    def __call__(self, parts: tuple[Any, ...]) -> Any:
        return self.connection(*parts)


def _child_states(step: Step) -> dict[Any, Tree]:
    layer: Any = step.layer
    names = list(layer.children())
    if not jax.tree.leaves(step.params) and not arrays_in(step.state):
        return dict.fromkeys(names)
    if not (isinstance(step.state, dict) and "layers" in step.state):
        raise step.refusal(f"needs a state with the field 'layers', but Flux's {describe(step.state)}")
    found, connection = step.state["layers"], step.state.get("connection")
    states = {names.pop(): connection} if isinstance(getattr(layer, "connection", None), Layer) else {}
    if not states and arrays_in(connection):
        raise step.refusal("has a plain function as its connection, but Flux's has parameters")
    if isinstance(layer, SkipConnection):
        return states | {"layers": found}
    if isinstance(found, dict) and layer.names:
        if found.keys() != set(names):
            raise step.refusal(f"has the layers {names}, but Flux's has {list(found)}")
        return states | found
    found = list(found.values() if isinstance(found, dict) else found or ())
    if len(found) != len(names):
        raise step.refusal(
            f"has {len(names)} layers, but Flux's has {len(found)}. "
            "Functions count too: jf.identity can stand for a permutedims that isn't needed here"
        )
    return states | dict(zip(names, found))


def arrays_in(state: Tree) -> list[Any]:
    """The floating-point arrays in a part of the Flux state."""
    return [a for a in jax.tree.leaves(state) if np.ndim(a) and not np.issubdtype(a.dtype, np.integer)]


def describe(state: Tree) -> str:
    return f"has the fields {list(state)}" if isinstance(state, dict) else "is a function or has no fields"
