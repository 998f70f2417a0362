"""Parameters from a model that was trained in Flux."""

import os
from typing import Any

import jax

from ..arrays import Tree
from ..layers.calling import placeholder
from ..layers.nesting import Place, as_layer
from ..layers.padded import without_lengths
from .assembly import are_equal, assembled, params_by_place
from .flux_graph import arrays_in, take_apart
from .flux_layout import find_layouts, find_orders
from .flux_weights import layer_params
from .orders import IMAGE, SEQUENCE, Facts, check_layout
from .steps import Step, signals


def params_from_flux(model: Any, state: Tree, example: Any, *, layout: str | None = None) -> Tree:
    """The parameters with which `model` computes what the same model did in Flux.

    `state` is `Flux.state(model)` as dicts, lists and NumPy arrays with Julia's axes, which is what
    `read_flux_state` gives. `example` is a batch of inputs with our axes. Weights are transposed as each
    layer needs, and reordered where an image is flattened. A shape or a setting that differs from Flux's
    is an error that names the layer.

    `layout` is needed only where no layer tells whether an array `(N, a, b)` is Flux's `(a, b, N)`, an
    `"image"`, or its `(b, a, N)`, a `"sequence"`.

    >>> state = {"weight": np.array([[1.0, 2.0]]), "bias": np.array([0.5])}
    >>> jf.interop.params_from_flux(jf.Dense(2, 1), state, np.zeros((1, 2)))["weight"].tolist()
    [[1.0], [2.0]]
    """
    check_layout(layout)
    if isinstance(state, str | os.PathLike):
        raise TypeError("the state must be a tree: read the file with jf.interop.read_flux_state(path)")
    model = as_layer(model)
    example = placeholder(without_lengths(model.convert(example, None)))
    shapes = jax.eval_shape(lambda: model.init(0, example))
    steps: list[Step] = []
    take_apart(Step(model, (), state, shapes, signals(example)), steps)
    layouts = find_layouts(steps)
    found = _by_place(steps, layouts, layout or IMAGE, layout or IMAGE)
    arrays = [signal for step in steps for signal in step.inputs + step.outputs]
    if layout is None and any(len(s.shape) == 3 and layouts.get(s) is None for s in arrays):
        other = _by_place(steps, layouts, SEQUENCE, IMAGE)
        if step := next((s for s in steps if not are_equal(found[s.place], other[s.place])), None):
            raise step.refusal(
                "depends on whether an array (N, a, b) was (a, b, N) in Flux, or (b, a, N): "
                "pass layout='image' for the first, or layout='sequence' for the second"
            )
    return assembled(found, shapes, arrays_in(state))


def _by_place(steps: list[Step], layouts: Facts, with_three_axes: str, with_more: str) -> dict[Place, Tree]:
    """Each step's parameters, given the layouts to assume for arrays whose layers don't tell."""

    def layout_of(signal: Any) -> str:
        return layouts.get(signal, with_three_axes if len(signal.shape) == 3 else with_more)

    return params_by_place(steps, find_orders(steps, layout_of), layout_of, layer_params)
