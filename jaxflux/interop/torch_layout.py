"""How each array inside a model corresponds to PyTorch's, as the model's trace shows.

In the layout "image" our `(N, d1, d2, C)` is PyTorch's `(N, C, d1, d2)`, and in "sequence" the axes are the
same. The layers that make and read an array tell which it has.
"""

import collections
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeGuard

import numpy as np

from .. import layers
from ..layers.dense import OverLastAxes
from ..layers.nesting import Place
from ..traces.rows import ELEMENTWISE, REDUCTIONS
from .orders import (
    CHANNEL_NORMS,
    DROPOUTS,
    IMAGE,
    ON_IMAGES,
    SEQUENCE,
    Facts,
    check_layout,
    in_their_order,
    order_concatenation,
    order_layer,
    without_weight_norm,
)
from .steps import Signal, Step
from .torch_graph import OperationStep, Parts
from .torch_state import as_path, dotted

_NORMS = (OverLastAxes, *CHANNEL_NORMS)

Layout = str | Mapping[Any, str | list[str]] | None
LayoutOf = Callable[[Signal], str | None]
# For each shape of a sample, the arrays that have it, each with its step.
Doubts = dict[tuple[int, ...], dict[Signal, Step]]


def find_layouts(steps: list[Step], layout: Layout) -> LayoutOf:
    """One `layout` holds at the one place where the layers tell none. One for a path overrules them."""
    told, doubts = _layouts_told(steps), _doubts(steps)
    given: dict[Signal, str] = {}
    for path, layouts in layout.items() if isinstance(layout, Mapping) else ():
        given |= _layouts_at(as_path(path), layouts, steps, doubts)
    check_layout(fallback := None if isinstance(layout, Mapping) else layout)
    layout_of = lambda signal: given.get(signal) or told(signal)
    unknown = [
        (path, shape, step)
        for path, shapes in doubts.items()
        for shape, arrays in shapes.items()
        for signal, step in arrays.items()
        if layout_of(signal) is None
    ]
    places = {(path, shape): step for path, shape, step in unknown}
    if len(places) > bool(fallback):
        where = " and ".join(
            f"{step.title} handles samples of shape {shape}" for (_, shape), step in places.items()
        )
        raise ValueError(
            f"{where}, and no layer tells where PyTorch had their last axis: "
            + _ask_for_layouts({path: doubts[path] for path, _ in places}, layout_of)
        )
    return lambda signal: layout_of(signal) or fallback


def _doubts(steps: list[Step]) -> dict[Place, Doubts]:
    """By path, the arrays whose layout decides an order of weights, and which no shape gives away."""
    doubts: dict[Place, Doubts] = {}
    for step in steps:
        if _is_operation(step, "reshape"):
            deep, flat = _deep_and_flat(step)
            matters = _is_flatten(step, deep, flat)
        elif isinstance(step.layer, OverLastAxes) and step.params:
            deep = step.inputs[0]
            matters = (
                any(a.shape == deep.shape[1:] for a in step.params.values()) and len(set(deep.shape[1:])) == 1
            )
        else:
            continue
        if matters and _has_space(deep) and deep.shape[-1] > 1:
            doubts.setdefault(as_path(step.place), {}).setdefault(deep.shape[1:], {})[deep] = step
    return doubts


def _layouts_at(
    path: Place, layouts: Any, steps: list[Step], doubts: dict[Place, Doubts]
) -> dict[Signal, str]:
    """A layer that joins or splits samples of several shapes takes a list, with a layout for each."""
    if not (there := [step for step in steps if as_path(step.place) == path]):
        raise ValueError(f"layout= has {dotted(path)!r}, but no layer there computes anything")
    layouts, shapes = layouts if isinstance(layouts, list | tuple) else [layouts], doubts.get(path, {})
    for layout in layouts:
        check_layout(layout)
    if len(layouts) != max(len(shapes), 1):
        raise ValueError(
            f"{there[0].title} joins or splits samples of the shapes {list(shapes)}, so layout= needs a list "
            f"with a layout for each under {dotted(path)!r}, but has {len(layouts)}"
        )
    if len(layouts) == 1:
        return {signal: layouts[0] for step in there for signal in step.inputs + step.outputs}
    return {signal: layout for layout, arrays in zip(layouts, shapes.values()) for signal in arrays}


def _ask_for_layouts(doubts: dict[Place, Doubts], layout_of: LayoutOf) -> str:
    """Only what the layers tell is filled in."""

    def entry(path: Place, shapes: Doubts) -> str:
        known = [set(map(layout_of, arrays)) for arrays in shapes.values()]
        texts = ", ".join(repr(*one) if len(one) == 1 and None not in one else "..." for one in known)
        return f"{dotted(path)!r}: " + (f"[{texts}]" if len(shapes) > 1 else texts)

    return (
        f"pass layout={{{', '.join(itertools.starmap(entry, doubts.items()))}}}, and for each ... write "
        "'image' if that axis came first, as channels do, or 'sequence' if it came last"
    )


def _layouts_told(steps: list[Step]) -> LayoutOf:
    """An array has no layout where no layer tells it, or where PyTorch must have moved its axes."""
    groups = Facts()
    told: list[tuple[Signal, str, Step]] = []
    reshaped: list[Signal] = []
    for step in steps:
        arrays = list(filter(_has_space, step.inputs + step.outputs))
        if layout := _layout_taken(step):
            told += [(signal, layout, step) for signal in arrays]
        # PyTorch's models often move the axes with a reshape, as when patches become tokens.
        if _is_operation(step, "reshape") and len(arrays) == 2:
            reshaped += step.outputs
        # They also move them for a normalisation, and back after it.
        elif (not layout or isinstance(step.layer, _NORMS)) and not _moves_last_axis(step):
            for signal in arrays[:-1]:
                if signal.shape[-1] == arrays[-1].shape[-1] or _is_operation(step, "concatenate"):
                    groups.tie(signal, arrays[-1])
    layouts = collections.defaultdict(set)
    unsure = set(map(groups.root, reshaped))
    unsure -= {groups.root(signal) for signal, _, step in told if not isinstance(step.layer, _NORMS)}
    for signal, layout, _ in told:
        if groups.root(signal) not in unsure:
            layouts[groups.root(signal)].add(layout)
    # Whoever moves the features off the last axis has written the axes as PyTorch has them.
    for step in filter(_moves_last_axis, steps):
        sides = [layouts[groups.root(signal)] for signal in step.inputs + step.outputs]
        if sum(map(bool, sides)) == 1:
            min(sides, key=len).add(SEQUENCE)
    return lambda signal: next(iter(found)) if len(found := layouts[groups.root(signal)]) == 1 else None


def _has_space(signal: Signal) -> bool:
    return math.prod(signal.shape[1:-1]) > 1


def _is_operation(step: Step, name: str) -> TypeGuard[OperationStep]:
    return isinstance(step, OperationStep) and step.operation.name == name


def _moves_last_axis(step: Step) -> bool:
    if not _is_operation(step, "transpose"):
        return False
    permutation = step.operation.settings["permutation"]
    return permutation[-1] != len(permutation) - 1


def _layout_taken(step: Step) -> str | None:
    """The layout that a layer reads and gives, or None if it takes either."""
    layer = without_weight_norm(step.layer)
    if isinstance(step, OperationStep) or isinstance(layer, (*DROPOUTS, layers.Scale)):
        return None
    if isinstance(layer, layers.LayerNorm) and len(layer.shape) > 1:
        return None
    return IMAGE if isinstance(layer, ON_IMAGES) else SEQUENCE


def find_orders(parts: Parts, layout_of: LayoutOf) -> Facts:
    """The order of each array's last axis. Where there is none, it is PyTorch's."""
    orders = Facts()
    in_their_order(parts.fixed, orders)
    for step in parts.steps:
        if isinstance(step, OperationStep):
            fits = _order_operation(step, orders, layout_of)
        elif step.place in parts.lent:
            fits = in_their_order(step.inputs + step.outputs, orders)
        else:
            fits = _order_layer(step, orders)
        if not fits:
            raise step.refusal(
                "can't do what PyTorch's does: the order of the features matters here, and it differs. "
                "PyTorch flattens an image channel by channel, and jaxflux position by position. To have "
                "PyTorch's order, flatten jnp.moveaxis(x, -1, 1)"
            )
    return orders


def _order_layer(step: Step, orders: Facts) -> bool:
    layer = without_weight_norm(step.layer)
    if isinstance(layer, layers.PixelShuffle):
        # Of a pixel's block, PyTorch counts the last spatial axis fastest, and Flux the first.
        [x], rank = step.inputs, len(step.inputs[0].shape) - 2
        blocks = np.arange(x.shape[-1]).reshape(-1, *[layer.factor] * rank)
        order = blocks.transpose(0, *range(rank, 0, -1)).ravel()
        return orders.settle(x, order) and in_their_order(step.outputs, orders)
    if isinstance(layer, layers.Conv | layers.CrossCor) and layer.groups == 1:
        return in_their_order(step.inputs, orders)  # Its filters can come in any order.
    return order_layer(step, orders)


def _order_operation(step: OperationStep, orders: Facts, layout_of: LayoutOf) -> bool:
    name, settings = step.operation.name, step.operation.settings
    inputs: list[Any] = [x for x in step.inputs if x.shape]
    if not in_their_order([x for x in inputs if x.constant is not None and not _is_even(x)], orders):
        return False
    varying = [x for x in inputs if not _is_even(x)]
    if not (inputs and step.outputs):
        return name == "broadcast_in_dim" or in_their_order(step.outputs, orders)
    x, y, last = inputs[0], step.outputs[0], len(inputs[0].shape) - 1
    if name == "concatenate" and settings["dimension"] == last:
        return order_concatenation(inputs, y, orders)
    if name in REDUCTIONS and last in settings["axes"]:
        return in_their_order([y], orders)
    if name == "broadcast_in_dim" and _is_even(y):
        return in_their_order(varying, orders)
    if name in ("reshape", "squeeze") and x.shape[-1:] != y.shape[-1:]:
        return _order_reshape(step, orders, layout_of)
    keeps = (*ELEMENTWISE, *REDUCTIONS, "broadcast_in_dim", "concatenate", "reshape", "squeeze", "transpose")
    if name in keeps and not _moves_last_axis(step) and (name != "reshape" or not settings["dimensions"]):
        return all(orders.tie(x, y) for x in varying)
    return in_their_order(inputs + step.outputs, orders)


def _is_even(value: Any) -> bool:
    """Whether an array is the same all along its last axis, and so fits any order."""
    if value.shape[-1] == 1:
        return True
    if isinstance(value.constant, np.ndarray):
        return bool((value.constant == value.constant[..., :1]).all())
    if value.source is None or value.source.name != "broadcast_in_dim":
        return False
    [x], axes = value.source.inputs[:1], value.source.settings["broadcast_dimensions"]
    return len(value.shape) - 1 not in axes or _is_even(x)


def _deep_and_flat(step: OperationStep) -> list[Signal]:
    return sorted(step.inputs[:1] + step.outputs, key=lambda signal: signal.shape[-1:])


def _is_flatten(step: OperationStep, deep: Signal, flat: Signal) -> bool:
    return flat.shape[-1:] == (math.prod(deep.shape[1:]),) and not step.operation.settings["dimensions"]


def _order_reshape(step: OperationStep, orders: Facts, layout_of: LayoutOf) -> bool:
    """For a reshape that joins axes into the last one, or splits that one."""
    deep, flat = _deep_and_flat(step)
    if _has_space(deep) and deep.shape[-1] > 1:
        if layout_of(deep) == IMAGE and not _is_flatten(step, deep, flat):
            raise step.refusal(
                f"reshapes between {deep.shape} and {flat.shape}, which mixes the channels with some of the "
                "other axes, in an order that can't be known. Move the axes to where PyTorch has them first"
            )
        if layout_of(deep) == IMAGE:
            positions = np.arange(flat.shape[-1]).reshape(deep.shape[-1], -1)
            return in_their_order([deep], orders) and orders.settle(flat, positions.T.ravel())
    return in_their_order([deep, flat], orders)
