"""A model's trace as steps: one for each call of a layer that PyTorch has too, and one for each operation
of the functions and the user's own layers between those."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from .. import layers
from ..activation_functions import identity
from ..arrays import Tree
from ..layers.binding import Applying, Layers
from ..layers.calling import apply_inside, inlined
from ..layers.nesting import Apply, Container, Function, Name, Place
from ..layers.padded import Padded, without_lengths
from ..layers.places import layers_along
from ..traces.graph import Graph, graph_of, inner_programs, trace
from .orders import DROPOUTS, ON_IMAGES, without_weight_norm
from .steps import Signal, Step, as_place, signals
from .torch_weights import LayerStep, cell_or_layer, is_known

_SCOPE, _ENTRY, _EXIT = "call:", "entry", "exit"

# `call(place, x, training)` gives the output of an inner layer.
Call = Callable[[Place, Any, bool], Any]


@dataclasses.dataclass(eq=False)
class OperationStep(Step):
    """One operation of a function, of a container's own code, or of a user's layer."""

    operation: Any = None


class Parts(NamedTuple):
    # In the order in which they run. Their signals are the values of the trace.
    steps: list[Step]
    # The steps of the layers that have arrays, in the model's order: at least one for each.
    holders: list[Step]
    # The inputs and outputs, and arrays that pass through a loop, where no order can be followed.
    fixed: list[Any]
    # The places of the layers whose arrays other code reads too.
    lent: set[Place]
    # The places of the layers whose arrays are used more than once in one run of the model.
    tied: set[Place]


def take_apart(model: layers.Layer, shapes: Tree, example: Any) -> Parts:
    owners = list(_owners(Step(model, (), None, shapes)))
    graph, calls = _traced(model, shapes, example, [False])
    used = {value for one in graph.needed_for(graph.outputs) for value in one.inputs}
    if not used.issuperset(graph.inputs[: len(jax.tree.leaves(shapes))]):
        # Some arrays, such as those of an auxiliary head, may be used only in training.
        graph, calls = _traced(model, shapes, example, [False, True])
    values = dict(zip((as_place(path) for path, _ in jax.tree.leaves_with_path(shapes)), graph.inputs))
    fixed = graph.inputs[len(values) :] + graph.outputs
    parts = Parts(list(_steps(graph, calls, fixed)), [], fixed, set(), set())
    read = {value for step in parts.steps if isinstance(step, OperationStep) for value in step.inputs}
    for owner in owners:
        arrays = [value for place, value in values.items() if place[: len(owner.place)] == owner.place]
        if not is_known(owner.layer):
            # Its operations are steps, which find the order of each array as of any other signal.
            parts.holders.append(dataclasses.replace(owner, x=arrays, y=arrays))
            continue
        uncalled = dataclasses.replace(owner, x=Signal((), None), y=Signal((), None))
        its = [step for step in parts.steps if step.place == owner.place and isinstance(step, LayerStep)]
        parts.holders.extend(its or [uncalled])
        if not read.isdisjoint(arrays):
            parts.lent.add(owner.place)
        if owner.place in parts.lent or len({step.run for step in its}) < len(its):
            parts.tied.add(owner.place)
            fixed.extend(arrays)
    return parts


def _traced(
    model: layers.Layer, shapes: Tree, example: Any, modes: list[bool]
) -> tuple[Graph, list[LayerStep]]:
    """One graph of a run in each mode, and its calls."""
    calls: list[LayerStep] = []
    runs = lambda params, x: [_call(calls, model, (), params, x, training) for training in modes]
    with inlined():
        return trace(runs, shapes, example)[0], calls


def _owners(step: Step) -> Iterator[Step]:
    """The innermost layers that have arrays."""
    if not jax.tree.leaves(step.params):
        return
    if is_known(step.layer) and not _is_unchanged(step.layer):
        raise step.refusal(
            "is a subclass with code of its own, so what its arrays mean isn't known. Build it from our "
            "layers with jf.Composite"
        )
    if is_known(step.layer) or not step.layer.children():
        yield step
        return
    if not _is_open(step.layer):
        raise step.refusal("calls its layers in a way that can't be followed: write it as a jf.Composite")
    for name, child in step.layer.children().items():
        yield from _owners(Step(child, (*step.place, name), None, step.params[name]))


def _is_open(layer: layers.Layer) -> bool:
    """Whether the layer leaves the calling of its children, and so their parameters, to jaxflux."""
    usual = (Container.apply, layers.Chain.apply, layers.Composite.apply)
    return type(layer).apply in usual and not layer._computes


def _is_whole(layer: layers.Layer) -> bool:
    """Whether the layer is one step."""
    return (is_known(layer) or isinstance(layer, (*ON_IMAGES, *DROPOUTS))) and _is_unchanged(layer)


def _is_unchanged(layer: layers.Layer) -> bool:
    """Whether no subclass has changed what the layer, or its cell, computes."""
    return all(one._promises("_meaning") for one in (layer, cell_or_layer(without_weight_norm(layer))))


class _Wiring(Apply):
    def __init__(self, parent: layers.Layer, params: Tree, training: bool, call: Call) -> None:
        super().__init__(parent, params, training, None)
        self._call = call

    def __call__(self, name: Name, x: Any, stand_in: layers.Layer | None = None) -> Any:
        return self._call((name,), x, self._training)


class _Composing(Applying):
    def __init__(self, parent: layers.Layer, params: Tree, training: bool, call: Call) -> None:
        # With a key, as `compose` may draw in inference too.
        super().__init__(parent, params, training, jax.random.key(0))
        self._call = call

    def call(self, place: Place, x: Any, training: bool | None, key: Any) -> Any:
        return self._call(place, x, self.training if training is None else training)


def _call(
    calls: list[LayerStep],
    layer: Any,
    place: Place,
    params: Tree,
    x: Any,
    training: bool,
    is_reverse: bool = False,
) -> Any:
    """The layer's output, traced with marks that show where its call begins and ends."""

    def call_inner(path: Place, x: Any, training: bool) -> Any:
        own = functools.reduce(lambda tree, name: tree[name], path, params)
        is_reverse = isinstance(layer, layers.Bidirectional) and path == ("backward",)
        return _call(calls, layers_along(layer, path)[-1], place + path, own, x, training, is_reverse)

    calls.append(LayerStep(layer, place, None, signals(params), is_reverse=is_reverse))
    with jax.named_scope(f"{_SCOPE}{len(calls) - 1}"):
        if _is_whole(layer):
            linear, activation = layer.split_activation()
            _mark(_ENTRY, without_lengths(x))
            y = _mark(_EXIT, apply_inside(linear, params, x, key=jax.random.key(0)))
            if activation in (None, identity):
                return y
            # An activation may depend on the order of the features, as `glu` does, so its operations count.
            activated = _call(calls, Function(activation), place, {}, without_lengths(y), training)
            return Padded(activated, y.lengths) if isinstance(y, Padded) else activated
        if not _is_open(layer):
            return apply_inside(layer, params, x, training, jax.random.key(0) if training else None)
        if isinstance(layer, layers.Composite):
            return layer.compose(Layers(_Composing(layer, params, training, call_inner)), x)
        return layer.wire(_Wiring(layer, params, training, call_inner), x)


def _mark(name: str, arrays: Tree) -> Tree:
    with jax.named_scope(name):
        return jax.lax.optimization_barrier(arrays)


def _steps(graph: Graph, calls: list[LayerStep], fixed: list[Any]) -> Iterator[Step]:
    for one in graph.operations:
        call = calls[int([s for s in one.scopes if s.startswith(_SCOPE)][-1].removeprefix(_SCOPE))]
        if not _is_whole(call.layer):
            yield OperationStep(call.layer, call.place, None, {}, one.inputs, one.outputs, one)
            for program in inner_programs(one):
                inner = graph_of(program, one.scopes)
                fixed += inner.inputs + inner.outputs
                yield from _steps(inner, calls, fixed)
        elif one.scopes[-1] == _ENTRY:
            call.x = one.inputs
        elif one.scopes[-1] == _EXIT:
            yield dataclasses.replace(call, y=one.outputs, run=one.scopes[0])
