"""A model's parameters, put together from what another library holds for each step."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..arrays import Tree
from ..layers.nesting import Place
from .orders import Facts, ordered
from .steps import Signal, Step, as_place


@dataclasses.dataclass
class Arrangement:
    """How a layer's inputs and output correspond to the other library's. An order of None is its own."""

    layout: Any
    input_orders: list[np.ndarray | None]
    output_order: np.ndarray | None


def params_by_place(
    steps: list[Step],
    orders: Facts,
    layout_of: Callable[[Signal], Any],
    translate: Callable[[Step, Arrangement], Tree],
) -> dict[Place, Tree]:
    """Each step's parameters, as NumPy arrays."""
    found: dict[Place, Tree] = {}
    for step in steps:
        arrangement = Arrangement(
            layout_of(step.inputs[0]), list(map(orders.get, step.inputs)), orders.get(step.outputs[0])
        )
        params = translate(step, arrangement)
        if not are_equal(found.setdefault(step.place, params), params):
            raise step.refusal("gets inputs whose features are in different orders, from flatten")
    return found


def assembled(found: dict[Place, Tree], shapes: Tree, sources: Iterable[Any]) -> Tree:
    """The tree that `shapes` describes, in float32 unless one of the `sources` is float64."""
    is_double = any(array.dtype == np.float64 for array in sources)
    dtype = jax.dtypes.canonicalize_dtype(np.float64 if is_double else np.float32)
    by_path = {
        (*place, *as_place(path)): a for place in found for path, a in jax.tree.leaves_with_path(found[place])
    }
    return jax.tree.map_with_path(lambda path, _: jnp.asarray(by_path[as_place(path)].astype(dtype)), shapes)


def are_equal(a: Tree, b: Tree) -> bool:
    return jax.tree.all(jax.tree.map(lambda a, b: np.array_equal(a, b, equal_nan=True), a, b))


def dense_params(
    like: Tree, read: Callable[..., np.ndarray], input_orders: list[Any], output_order: Any
) -> Tree:
    """For a `Dense` or a `Bilinear`, where `read(field, shape)` gives a weight with the outputs first."""
    *inputs, out = like["weight"].shape
    weight = np.moveaxis(read("weight", (out, *inputs)), 0, -1)
    for axis, order in enumerate([*input_orders, output_order]):
        weight = ordered(weight, order, axis)
    bias = {"bias": ordered(read("bias", (out,)), output_order)} if "bias" in like else {}
    return {"weight": weight} | bias
