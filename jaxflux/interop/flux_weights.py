"""One layer's part of a `Flux.state`, under our names and with our axes."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from .. import layers
from ..arrays import Tree
from ..layers.dense import OverLastAxes
from ..layers.windows import padding
from .assembly import Arrangement, dense_params
from .flux_graph import arrays_in, describe
from .flux_layout import sample_axes
from .orders import CHANNEL_NORMS, CONVOLUTIONS, ordered
from .steps import Step

_CELLS = (layers.RNNCell, layers.LSTMCell, layers.GRUCell, layers.GRUv3Cell)
_CELL_FIELDS = {"input_weight": "Wi", "hidden_weight": "Wh", "candidate_weight": "Wh_h̃"}
_PROJECTIONS = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "output": "out_proj"}
# Flux's name for each setting that its state records and that changes what a layer computes.
_SETTINGS = {
    "window": "k",
    "stride": "stride",
    "dilation": "dilation",
    "outpad": "outpad",
    "groups": "groups",
    "nheads": "nheads",
    "factor": "r",
}


def layer_params(step: Step, arrangement: Arrangement) -> Tree:
    """The parameters of a step, as NumPy arrays."""
    _check_settings(step)
    params = _translate(step, arrangement)
    found, used = len(arrays_in(step.state)), len(jax.tree.leaves(params))
    if found > used:
        raise step.refusal(f"has {used} arrays, but Flux's has {found}: it {describe(step.state)}")
    return params


def _translate(step: Step, arrangement: Arrangement) -> Tree:
    layer, (first, last) = step.layer, (arrangement.input_orders[0], arrangement.input_orders[-1])

    def inside(layer: Any, field: str, params: Tree) -> Step:
        return dataclasses.replace(step, layer=layer, state=_field(step, field), params=params)

    if not jax.tree.leaves(step.params):
        return step.params
    if isinstance(layer, layers.WeightNorm):
        return _weight_norm(step, inside(layer.layer, "layer", step.params["layer"]), arrangement)
    if isinstance(layer, layers.Recurrence | layers.RNN | layers.LSTM | layers.GRU | layers.GRUv3):
        return _translate(inside(layer.cell, "cell", step.params), arrangement)
    if isinstance(layer, layers.MultiHeadAttention):
        return {
            name: _dense(inside(layer, field, step.params[name]), [None], None)
            for name, field in _PROJECTIONS.items()
        }
    if isinstance(layer, layers.Dense | layers.Bilinear):
        orders = [first] if isinstance(layer, layers.Dense) else [first, last]
        return _dense(step, orders, arrangement.output_order)
    if isinstance(layer, layers.Embedding | layers.EmbeddingBag):
        return {"weight": _array(step, "weight", step.params["weight"].shape[::-1]).T}
    if isinstance(layer, CONVOLUTIONS):
        return {name: _array(step, name, like.shape) for name, like in step.params.items()}
    if isinstance(layer, _CELLS):
        fields = _CELL_FIELDS | {"bias": "bias" if isinstance(layer, _CELLS[:2]) else "b"}
        params = {name: _array(step, fields[name], like.shape[::-1]).T for name, like in step.params.items()}
        return params | {"input_weight": ordered(params["input_weight"], first, 0)}
    if isinstance(layer, OverLastAxes):
        scale = inside(layer, "diag", step.params) if isinstance(layer, layers.LayerNorm) else step
        return {name: ordered(_per_position(scale, name, arrangement.layout), first) for name in step.params}
    if isinstance(layer, CHANNEL_NORMS):
        fields = {"scale": "γ", "bias": "β", "mean": "μ", "variance": "σ²"}
        per_channel = lambda path, like: ordered(_array(step, fields[path[-1].key], like.shape), first)
        return jax.tree.map_with_path(per_channel, step.params)
    raise step.refusal("is no layer of Flux's, so there is no telling which axes its arrays have")


def _dense(step: Step, input_orders: list[Any], output_order: Any) -> Tree:
    return dense_params(step.params, functools.partial(_array, step), input_orders, output_order)


def _per_position(step: Step, name: str, layout: str) -> np.ndarray:
    shape, julia = step.params[name].shape, _array(step, name)
    rank = max(len(step.inputs[0].shape) - 1, len(shape))
    array = sample_axes(julia, rank, layout)
    if array.shape != (1,) * (rank - len(shape)) + shape:
        raise step.refusal(
            f"has a {name} of shape {shape}, but Flux's is {julia.shape}, "
            f"which for samples with the layout {layout!r} is {array.shape} here"
        )
    return array.reshape(shape)


def _weight_norm(step: Step, inner: Step, arrangement: Arrangement) -> Tree:
    """The gain goes the way of the weight: spread to its shape, translated, and cut back."""
    layer: Any = step.layer
    field, gain = str(step.state.get("which", layer.which)), _array(step, "g")
    _check_settings(inner)
    params, shape = _translate(inner, arrangement), _array(inner, field).shape
    if gain.ndim != len(shape) or any(got not in (1, n) for got, n in zip(gain.shape, shape)):
        raise step.refusal(f"needs a gain that fits a weight of shape {shape}, but Flux's is {gain.shape}")
    positions = np.broadcast_to(np.arange(gain.size).reshape(gain.shape), shape)
    moved = _translate(dataclasses.replace(inner, state=inner.state | {field: positions}), arrangement)
    positions, wanted = moved[layer.which], step.params["gain"].shape
    kept = positions[tuple(map(slice, wanted))]
    if positions.dtype.kind != "i" or kept.size != gain.size or (kept != positions).any():
        raise step.refusal(
            f"has a gain of shape {wanted} for {layer.which!r}, which doesn't correspond to Flux's "
            f"{gain.shape} for {field!r}: `axis` counts the axes of our weight, {positions.shape}"
        )
    return {"layer": params, "gain": gain.ravel()[kept]}


def _field(step: Step, field: str) -> Any:
    if not isinstance(step.state, dict) or field not in step.state:
        raise step.refusal(f"needs a state with the field {field!r}, but Flux's {describe(step.state)}")
    return step.state[field]


def _array(step: Step, field: str, shape: tuple[int, ...] | None = None) -> np.ndarray:
    array = np.asarray(_field(step, field))
    if not array.ndim or shape not in (None, array.shape):
        wanted = "an array" if shape is None else f"of shape {shape} in Julia's axes"
        raise step.refusal(f"needs {field!r} to be {wanted}, but Flux's is {array.shape or array}")
    return array


def _check_settings(step: Step) -> None:
    """A stride or a padding that differs would give other answers from the same weights."""
    state = step.state if isinstance(step.state, dict) else {}
    for field, ours in _settings(step.layer).items():
        if state.get(field) is None:
            continue
        theirs = np.ravel(state[field])
        if field == "pad" and 2 * len(theirs) == len(ours):
            theirs = theirs.repeat(2)
        # Before 0.16.11, Flux's LayerNorm added the square of its eps.
        allowed = [theirs, theirs**2] if isinstance(step.layer, layers.LayerNorm) else [theirs]
        if not any(np.size(ours) in (1, a.size) and np.allclose(ours, a, atol=0) for a in allowed):
            raise step.refusal(f"has {field} = {ours}, but Flux's has {state[field]}")


def _settings(layer: Any) -> dict[str, Any]:
    if not layer._promises("settings"):
        return {}
    settings = {field: getattr(layer, name) for name, field in _SETTINGS.items() if hasattr(layer, name)}
    if isinstance(layer, layers.MaxPool | layers.MeanPool):
        same = tuple(size - 1 for size in layer.window)
        return settings | {"stride": layer.stride or layer.window, "pad": sum(padding(layer.pad, same), ())}
    if isinstance(layer, CONVOLUTIONS):
        return settings | {"pad": sum(layer.padding, ())}
    if isinstance(layer, layers.AdaptiveMaxPool | layers.AdaptiveMeanPool):
        return {"out": layer.size}
    if hasattr(layer, "eps"):
        return {"ϵ": layer.eps} | ({"G": layer.groups} if isinstance(layer, layers.GroupNorm) else {})
    return settings
