"""How each array inside a model corresponds to Flux's.

In the layout "image" our `(N, d1, d2, C)` is Flux's `(d1, d2, C, N)`, and in "sequence" all axes are
reversed. The layers that make and read an array tell which it has.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import layers
from ..layers.dense import OverLastAxes
from ..layers.nesting import Function
from .orders import (
    DROPOUTS,
    IMAGE,
    LAYOUTS,
    ON_IMAGES,
    SEQUENCE,
    Facts,
    in_their_order,
    order_concatenation,
    order_layer,
)
from .steps import Signal, Step


def unwrapped(step: Step) -> tuple[layers.Layer, Any]:
    """The layer that does a step's work, and its state."""
    layer, state = step.layer, step.state
    while isinstance(layer, layers.WeightNorm):
        layer, state = layer.layer, state.get("layer") if isinstance(state, dict) else None
    return layer, state


def sample_axes(julia: np.ndarray, rank: int, layout: str) -> np.ndarray:
    """An array that Julia broadcasts against a sample with `rank` axes, with that sample's axes as ours."""
    julia = julia.reshape(julia.shape + (1,) * (rank - julia.ndim))
    return julia if layout == IMAGE else julia.T


def _is_opaque(step: Step) -> bool:
    """Whether only running the step explains it: a function, or a user's layer without parameters."""
    own = step.layer._promises("layout")
    return isinstance(step.layer, Function) or not (own or jax.tree.leaves(step.params))


def find_layouts(steps: list[Step]) -> Facts:
    layouts = Facts()
    for step in steps:
        layout = None if _is_opaque(step) else _layout_taken(step)
        for signal in step.inputs + step.outputs:
            if layout and len(signal.shape) > 2 and not layouts.settle(signal, layout):
                raise step.refusal(
                    f"reads another axis of its input {signal.shape} than Flux's would: it takes the "
                    f"layout {layout!r}, and other layers need that array as {layouts.get(signal)!r}"
                )
    # A function keeps the layout, unless the layers on its two sides differ: then Flux's permuted axes.
    for step in steps:
        if _is_opaque(step) or _layout_taken(step) is None:
            arrays = [signal for signal in step.inputs + step.outputs if len(signal.shape) > 2]
            for signal in arrays[:-1]:
                layouts.tie(signal, arrays[-1])
    return layouts


def _layout_taken(step: Step) -> str | None:
    """The layout that a layer reads and gives, or None if it takes either."""
    layer, state = unwrapped(step)
    if isinstance(layer, DROPOUTS):
        return None
    if not isinstance(layer, OverLastAxes):
        return IMAGE if isinstance(layer, ON_IMAGES) else SEQUENCE
    if not isinstance(state, dict):
        return None
    shape, rank = step.inputs[0].shape, len(layer.shape)
    ours = [size if isinstance(size, int) else n for size, n in zip(layer.shape, shape[-rank:])]
    julia = np.broadcast_to(0, state.get("size") or np.shape(state.get("scale", 0)))
    rank = max(len(shape) - 1, rank)
    fitting = [l for l in LAYOUTS if sample_axes(julia, rank, l).shape == (*[1] * (rank - len(ours)), *ours)]
    return fitting[0] if len(fitting) == 1 else None


def find_orders(steps: list[Step], layout_of: Callable[[Signal], str]) -> Facts:
    """The order of each batch of vectors. Where there is none, it is Flux's."""
    orders = Facts()
    if not any(map(_changes_rank, steps)):
        return orders
    made = {signal for step in steps for signal in step.outputs}
    for signal in (s for step in steps for s in _vectors(step.inputs) if s not in made):
        orders.settle(signal, np.arange(signal.shape[-1]))
    for step in steps:
        if _changes_rank(step):
            deep = max(step.inputs + step.outputs, key=lambda signal: len(signal.shape))
            fits = _order_reshape(step, orders, layout_of(deep))
        else:
            fits = _order_function(step, orders) if _is_opaque(step) else order_layer(step, orders)
        if not fits:
            raise step.refusal(
                "can't do what Flux's does: it depends on the order of the features, and flatten orders "
                "an image channel by channel in Flux, but position by position here"
            )
    return orders


def _vectors(arrays: list[Signal]) -> list[Signal]:
    return [signal for signal in arrays if 1 <= len(signal.shape) <= 2]


def _changes_rank(step: Step) -> bool:
    """Whether the step turns deeper samples into vectors of as many values, or back."""
    if not (_is_opaque(step) and len(step.inputs) == len(step.outputs) == 1):
        return False
    flat, deep = sorted((step.inputs[0].shape, step.outputs[0].shape), key=len)
    return len(flat) == 2 < len(deep) and flat == (deep[0], math.prod(deep[1:]))


def _order_reshape(step: Step, orders: Facts, layout: str) -> bool:
    """Takes Flux's counterpart to be `reshape`, which is column-major."""
    flat, deep = sorted(step.inputs + step.outputs, key=lambda signal: len(signal.shape))
    positions = np.arange(flat.shape[1])
    in_flux = positions.reshape(deep.shape[1:], order="F" if layout == IMAGE else "C").ravel()
    sources = positions if step.layer == Function(layers.flatten) else _sources(step)
    return orders.settle(flat, in_flux[sources if flat is step.outputs[0] else np.argsort(sources)])


def _sources(step: Step) -> np.ndarray:
    """For each value of a sample's output, the position in the input that it is computed from."""
    shape = (1, *step.inputs[0].shape[1:])
    positions = np.arange(math.prod(shape))
    ones = np.ones(shape, np.float32)
    _, derivative = jax.linearize(lambda x: step.layer(step.params, x), ones / 2)
    ratios = np.ravel(derivative(positions.reshape(shape).astype(np.float32)) / derivative(ones))
    if not np.allclose(np.sort(ratios), positions, atol=0.25, rtol=0):
        raise step.refusal("does more than rearrange its input: make the reshape a layer of its own")
    return ratios.round().astype(int)


def _order_function(step: Step, orders: Facts) -> bool:
    """Finds how a function treats order, by running it on random features, and on the same shuffled."""
    vectors = [signal for signal in _vectors(step.inputs) if jnp.issubdtype(signal.dtype, jnp.floating)]
    if len(vectors) != len(step.inputs) or not vectors:
        return in_their_order(step.inputs + step.outputs, orders)
    random = np.random.default_rng(0)
    values = {s: random.uniform(0.1, 1, (*np.minimum(s.shape[:-1], 2), s.shape[-1])) for s in vectors}
    width = max(signal.shape[-1] for signal in vectors)
    widest = [signal for signal in vectors if signal.shape[-1] == width]
    shuffled = random.permutation(width)
    cycle = np.roll(shuffled, 1)[np.argsort(shuffled)]  # Moves every feature.

    def run(change: Any) -> list[Any]:
        x = jax.tree.map(lambda s: values[s][..., change if s in widest else slice(None)], step.x)
        return jax.tree.leaves(step.layer(step.params, x))

    def same(a: Any, b: Any) -> bool:
        return a.shape == b.shape and np.allclose(a, b, rtol=1e-4, atol=1e-6)

    def fits(output: Signal, y: Any, y_shuffled: Any) -> bool:
        if passed_on := [signal for signal in vectors if same(y, values[signal])]:
            return orders.tie(passed_on[0], output)
        if parts := _joined(np.asarray(y), values):
            return order_concatenation(parts, output, orders)
        if output.shape[-1:] == (width,) and same(y[..., cycle], y_shuffled):
            tied, others = [*widest, output], [s for s in vectors if s not in widest]
        elif same(y, y_shuffled):
            tied, others = widest, [output, *(s for s in vectors if s not in widest)]
        else:
            tied, others = [], [output, *vectors]
        return all(orders.tie(signal, widest[0]) for signal in tied) and in_their_order(others, orders)

    return all(map(fits, step.outputs, run(slice(None)), run(cycle)))


def _joined(y: np.ndarray, values: dict[Signal, np.ndarray]) -> list[Signal]:
    """The inputs that `y` is the concatenation of, if it is one."""
    parts: list[Signal] = []
    while y.ndim and y.shape[-1]:
        starts_with = lambda value: np.array_equal(y[..., : value.shape[-1]], value.astype(y.dtype))  # noqa: B023
        part = next((signal for signal, value in values.items() if starts_with(value)), None)
        if part is None:
            return []
        parts.append(part)
        y = y[..., part.shape[-1] :]
    return parts
