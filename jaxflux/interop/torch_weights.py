"""One layer's part of a PyTorch `state_dict`: what it must hold, and its arrays with our names and axes."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .. import layers
from ..arrays import Tree
from ..layers.cells import Cell
from ..layers.dense import OverLastAxes
from ..layers.nesting import Place
from ..trees import STATE
from .assembly import Arrangement, dense_params
from .orders import CHANNEL_NORMS, CONVOLUTIONS, IMAGE, SEQUENCE, ordered, without_weight_norm
from .steps import Step, as_place
from .torch_state import module_and_field

Shape = tuple[int, ...]
# The shapes that each field of a PyTorch module may have.
Fields = dict[str, tuple[Shape, ...]]
# `read(field, *shapes)` gives the array of that field, which has one of the shapes.
Read = Callable[..., np.ndarray]

_TABLES = (layers.Embedding, layers.EmbeddingBag)
_KNOWN = (
    *(layers.Dense, layers.Bilinear, layers.MultiHeadAttention, layers.RNNCell, layers.LSTMCell),
    *(layers.GRUCell, OverLastAxes, *_TABLES, *CONVOLUTIONS, *CHANNEL_NORMS),
)
_NORM_FIELDS = {"scale": "weight", "bias": "bias", "mean": "running_mean", "variance": "running_var"}


@dataclasses.dataclass(eq=False)
class LayerStep(Step):
    """One call of a layer. `is_reverse` marks the backward half of a `Bidirectional`."""

    is_reverse: bool = False
    # Tells the run in inference from the one in training.
    run: str = ""


def is_known(layer: layers.Layer) -> bool:
    """Whether the layer stands for one of PyTorch's, so that the axes of its arrays are known."""
    return isinstance(cell_or_layer(without_weight_norm(layer)), _KNOWN)


def modules_needed(step: Step) -> dict[Place, Fields]:
    """The PyTorch modules that a step takes its arrays from, by their paths within the layer."""
    needed: dict[Place, Fields] = {}

    def record(path: Place, field: str, *shapes: Shape) -> np.ndarray:
        needed.setdefault(path, {})[field] = shapes
        return np.broadcast_to(np.float32(0), shapes[0])

    _translate(step, Arrangement(None, [None] * len(step.inputs), None), record)
    return needed


def layer_params(step: Step, arrangement: Arrangement) -> Tree:
    """The parameters of a step whose state holds the modules that it needs."""
    return _translate(step, arrangement, lambda path, field, *_: step.state[path].arrays[field])


def cell_or_layer(layer: Any) -> layers.Layer:
    is_recurrent = isinstance(layer, layers.Recurrence | layers.RNN | layers.LSTM | layers.GRU | layers.GRUv3)
    return layer.cell if is_recurrent else layer


def _translate(step: Step, arrangement: Arrangement, read_at: Read) -> Tree:
    layer, like = cell_or_layer(step.layer), step.params
    first, last = arrangement.input_orders[0], arrangement.input_orders[-1]
    read: Read = lambda field, *shapes: read_at((), field, *shapes)
    if not is_known(step.layer):
        return _as_they_are(step, arrangement, read_at)
    if isinstance(layer, layers.WeightNorm):
        inner = dataclasses.replace(step, layer=layer.layer, params=like["layer"])
        params = _translate(inner, arrangement, read_at)
        return {"layer": params, "gain": np.asarray(layer._norm(params[layer.which]))}
    if isinstance(layer, layers.Dense | layers.Bilinear):
        orders = [first] if isinstance(layer, layers.Dense) else [first, last]
        return dense_params(like, read, orders, arrangement.output_order)
    if isinstance(layer, _TABLES):
        weight, padding = read("weight", like["weight"].shape), getattr(layer, "padding_idx", None)
        if padding is not None and weight[padding].any():
            raise step.refusal(
                f"gives zeros for the index {padding}, but PyTorch's gives that row of its weight, which "
                "isn't zero: leave out padding_idx"
            )
        return {"weight": weight}
    if isinstance(layer, CONVOLUTIONS):
        return _convolution(layer, like, read, arrangement.output_order)
    if isinstance(layer, layers.MultiHeadAttention):
        return _attention(like, read)
    if isinstance(layer, Cell):
        return _cell(step, layer, read, first)
    if isinstance(layer, OverLastAxes):
        return {name: ordered(_per_position(step, name, read, arrangement.layout), first) for name in like}
    per_channel = lambda path, array: ordered(read(_NORM_FIELDS[path[-1].key], array.shape), first)
    return jax.tree.map_with_path(per_channel, like)


def _convolution(layer: Any, like: Tree, read: Read, order: np.ndarray | None) -> Tree:
    *kernel, inputs, outputs = like["weight"].shape
    weight = np.moveaxis(read("weight", (outputs, inputs, *kernel)), (0, 1), (-1, -2))
    # In both libraries a transposed convolution swaps the two, so its last axis holds no outputs.
    order = None if isinstance(layer, layers.ConvTranspose) else order
    if not isinstance(layer, layers.CrossCor):
        weight = np.flip(weight, tuple(range(len(kernel))))
    bias = {"bias": ordered(read("bias", like["bias"].shape), order)} if "bias" in like else {}
    return {"weight": ordered(weight, order)} | bias


def _attention(like: Tree, read: Read) -> Tree:
    names = ("query", "key", "value")
    shapes = [like[name]["weight"].shape[::-1] for name in names]
    sizes = [rows for rows, _ in shapes]
    if len(set(shapes)) == 1:
        weights = np.split(read("in_proj_weight", (sum(sizes), shapes[0][1])), 3)
    else:
        weights = [read(f"{name[0]}_proj_weight", shape) for name, shape in zip(names, shapes)]
    params = {name: {"weight": weight.T} for name, weight in zip(names, weights)}
    if "bias" in like["output"]:
        for name, bias in zip(names, np.split(read("in_proj_bias", (sum(sizes),)), np.cumsum(sizes)[:2])):
            params[name]["bias"] = bias
    read_output = lambda field, shape: read(f"out_proj.{field}", shape)
    return params | {"output": dense_params(like["output"], read_output, [None], None)}


def _cell(step: Step, cell: Cell, read: Read, order: np.ndarray | None) -> Tree:
    """The gates come in PyTorch's order. Its two biases add up, but for a third of a GRU's second."""
    like, direction = step.params, "_reverse" if isinstance(step, LayerStep) and step.is_reverse else ""
    params = {
        "input_weight": ordered(read(f"weight_ih{direction}", like["input_weight"].shape[::-1]).T, order, 0),
        "hidden_weight": read(f"weight_hh{direction}", like["hidden_weight"].shape[::-1]).T,
    }
    if "bias" not in like:
        return params
    bias, second = (read(f"bias_{part}{direction}", like["bias"].shape).copy() for part in ("ih", "hh"))
    if isinstance(cell, layers.GRUCell):
        inside = second[-cell.out_features :]
        if "candidate_bias" in like:
            params["candidate_bias"] = inside.copy()
        elif inside.any():
            raise step.refusal(
                "has no place for the last third of PyTorch's bias_hh, which the reset gate scales: "
                f"use jf.interop.Torch{'GRUCell' if step.layer is cell else 'GRU'}"
            )
        inside[:] = 0
    return params | {"bias": bias + second}


def _per_position(step: Step, name: str, read: Read, layout: str | None) -> np.ndarray:
    """An array of a `LayerNorm` or a `Scale`. Over an image, PyTorch's has the channels first."""
    shape = step.params[name].shape
    whole = (1,) * (len(step.inputs[0].shape) - 1 - len(shape)) + shape
    shapes = {SEQUENCE: shape, IMAGE: (whole[-1], *whole[:-1])}
    if isinstance(step.layer, layers.LayerNorm) and whole != shape:
        del shapes[IMAGE]
    array = read(_NORM_FIELDS[name], *dict.fromkeys(shapes.values()))
    ours = {SEQUENCE: array, IMAGE: np.moveaxis(array, 0, -1)}
    fitting = {one: ours[one].reshape(shape) for one in shapes if shapes[one] == array.shape}
    if layout is None and len(fitting) > 1 and not np.array_equal(fitting[IMAGE], fitting[SEQUENCE]):
        raise step.refusal(
            f"has arrays of shape {shape}, and no call tells where PyTorch had their last axis: pass "
            "layout='image' if it came first, as channels do, or layout='sequence' if it came last"
        )
    return fitting.get(layout or "", next(iter(fitting.values())))


def _as_they_are(step: Step, arrangement: Arrangement, read_at: Read) -> Tree:
    """The arrays of a user's layer have PyTorch's axes. Its operations have shown the last one's order."""
    if isinstance(cell_or_layer(step.layer), layers.GRUv3Cell):
        raise step.refusal("is no layer of PyTorch's: use jf.interop.TorchGRU")
    arrays = []
    for (path, like), order in zip(jax.tree.leaves_with_path(step.params), arrangement.input_orders):
        place, sizes = as_place(path), [size for size in like.shape if size > 1]
        if place[-1:] == ("weight",) and len(set(sizes)) < len(sizes):
            raise step.refusal(
                f"has a 'weight' of shape {like.shape}, which may have PyTorch's axes or those of our "
                "layers. Build it from our layers with jf.Composite, or give the array another name"
            )
        array = read_at(*module_and_field(tuple(name for name in place if name != STATE)), like.shape)
        arrays.append(ordered(array, order))
    return jax.tree.unflatten(jax.tree.structure(step.params), arrays)
