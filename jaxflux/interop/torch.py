"""Parameters from a model that was trained in PyTorch, which needn't be installed."""

import collections
from collections.abc import Iterable, Mapping
from typing import Any

import jax

from ..arrays import Tree
from ..layers.calling import placeholder
from ..layers.nesting import Place, as_layer
from ..paths import PathLike
from .assembly import assembled, params_by_place
from .torch_graph import Parts, take_apart
from .torch_layout import Layout, find_layouts, find_orders
from .torch_names import Slot, match
from .torch_state import Module, read_modules
from .torch_weights import layer_params, modules_needed


def params_from_torch(
    model: Any,
    state_dict: Mapping[str, Any] | PathLike,
    example: Any,
    *,
    names: Mapping[Any, str] | None = None,
    ignore: str | Iterable[str] = (),
    transposed: str | Iterable[str] = (),
    layout: Layout = None,
) -> Tree:
    """The parameters with which `model` computes what the same model did in PyTorch.

    `state_dict` holds tensors or arrays, or is the path of a safetensors file. `example` is a batch of inputs
    with our axes. Weights are transposed and flipped as each layer needs, and reordered where an image is
    flattened. An array that is missing, left over or of the wrong shape is an error that names it.

    Layers are matched by name, by the order of PyTorch's numbers, or by a shape that only one has. Where
    that leaves a choice, `names` maps paths in the model to PyTorch's, as in `{"0": "fc1", "head": "fc2"}`.
    `ignore` lists keys or modules to leave out, and `transposed` those whose matrices are `(in, out)`, as in
    GPT-2. Both may hold `*`. Where no layer tells whether PyTorch had the channels first in what is
    flattened, `layout` says so: `"image"` for first, or `"sequence"` for last. That settles one place. For
    several, or to overrule the layers, give a dict from paths to layouts.

    >>> state_dict = {"fc.weight": np.array([[1.0, 2.0]]), "fc.bias": np.array([0.5])}
    >>> jf.interop.params_from_torch(jf.Dense(2, 1), state_dict, np.zeros((1, 2)))["weight"].tolist()
    [[1.0], [2.0]]
    """
    if example is None:
        raise TypeError("params_from_torch needs a batch of the model's inputs as the example, but got None")
    model, modules = as_layer(model), read_modules(state_dict, ignore, transposed)
    example = placeholder(model.convert(example, None))
    shapes = jax.eval_shape(lambda: model.init(0, example))
    parts = take_apart(model, shapes, example)
    layout_of = find_layouts(parts.steps, layout)
    found: dict[Place, dict[Place, Module]] = collections.defaultdict(dict)
    for slot, module in match(model, _slots(parts), modules, names or {}).items():
        found[slot.step.place][slot.inner] = module
    for step in parts.holders:
        step.state = found[step.place]
    params = params_by_place(parts.holders, find_orders(parts, layout_of), layout_of, layer_params)
    return assembled(params, shapes, (array for module in modules for array in module.arrays.values()))


def _slots(parts: Parts) -> list[Slot]:
    return [
        Slot(step, inner, fields, place in parts.tied)
        for place, step in {step.place: step for step in parts.holders}.items()
        for inner, fields in modules_needed(step).items()
    ]
