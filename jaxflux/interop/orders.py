"""How an array inside a model corresponds to the one in another library's.

Its *layout* says where that library has its axes: "image" is as its convolutions take them, and "sequence"
as its dense and recurrent layers do. Its last axis also has an *order*: our feature `i` is that library's
`order[i]`, which differs from `i` after flattening an image.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from .. import layers
from ..layers.dense import OverLastAxes
from .steps import Signal, Step

IMAGE, SEQUENCE = LAYOUTS = ("image", "sequence")

CONVOLUTIONS = (layers.Conv, layers.CrossCor, layers.DepthwiseConv, layers.ConvTranspose)
CHANNEL_NORMS = (layers.BatchNorm, layers.InstanceNorm, layers.GroupNorm)
DROPOUTS = (layers.Dropout, layers.AlphaDropout)
_RESIZING = (
    *(layers.MaxPool, layers.AdaptiveMaxPool, layers.GlobalMaxPool, layers.Upsample),
    *(layers.MeanPool, layers.AdaptiveMeanPool, layers.GlobalMeanPool),
)
ON_IMAGES = (*CONVOLUTIONS, *CHANNEL_NORMS, *_RESIZING, layers.PixelShuffle)
_KEEP_POSITIONS = (OverLastAxes, layers.BatchNorm, layers.InstanceNorm, *DROPOUTS, *_RESIZING)


class Facts:
    """A value for each signal, found from constraints. Tied signals share theirs."""

    def __init__(self) -> None:
        self._parents: dict[Signal, Signal] = {}
        self._values: dict[Signal, Any] = {}

    def get(self, signal: Signal, default: Any = None) -> Any:
        return self._values.get(self.root(signal), default)

    def settle(self, signal: Signal, value: Any) -> bool:
        """Gives the signal this value, unless it has another."""
        return np.array_equal(self._values.setdefault(self.root(signal), value), value)

    def tie(self, a: Signal, b: Signal) -> bool:
        """Makes two signals share their value, unless they differ."""
        a, b = self.root(a), self.root(b)
        if a in self._values and not self.settle(b, self._values[a]):
            return False
        if a is not b:
            self._parents[a] = b
        return True

    def root(self, signal: Signal) -> Signal:
        """The one signal that stands for all that are tied to this one."""
        while signal in self._parents:
            signal = self._parents[signal]
        return signal


def check_layout(layout: str | None) -> None:
    if layout not in (None, *LAYOUTS):
        raise ValueError(f"layout must be one of {LAYOUTS}, but is {layout!r}")


def without_weight_norm(layer: layers.Layer) -> layers.Layer:
    return without_weight_norm(layer.layer) if isinstance(layer, layers.WeightNorm) else layer


def in_their_order(arrays: Iterable[Signal], orders: Facts) -> bool:
    """Asks that these arrays have their features where the other library has them."""
    return all(orders.settle(signal, np.arange(signal.shape[-1])) for signal in arrays if signal.shape)


def order_layer(step: Step, orders: Facts) -> bool:
    """Records what a layer of ours asks of the orders round it, unless that can't be had."""
    layer = without_weight_norm(step.layer)
    if isinstance(layer, layers.Dense | layers.Bilinear):
        return True  # Their weights can take and give any order.
    if isinstance(layer, _KEEP_POSITIONS):
        return orders.tie(step.inputs[0], step.outputs[0])
    takes_any_order = isinstance(step.params, dict) and "input_weight" in step.params
    return in_their_order(step.inputs[takes_any_order:] + step.outputs, orders)


def order_concatenation(parts: list[Signal], whole: Signal, orders: Facts) -> bool:
    """For parts that are joined along the last axis. Each keeps its own order."""
    starts = np.cumsum([0, *(part.shape[-1] for part in parts)])
    for part in parts:
        in_their_order([part], orders)
    return orders.settle(whole, np.concatenate([orders.get(part) + at for part, at in zip(parts, starts)]))


def ordered(array: np.ndarray, order: np.ndarray | None, axis: int = -1) -> np.ndarray:
    """The other library's array, with this axis in our order."""
    return array if order is None or array.shape[axis] == 1 else array.take(order, axis)
