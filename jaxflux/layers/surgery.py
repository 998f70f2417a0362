"""Replacing a layer inside a model, together with its parameters."""

import functools
import operator
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ..arrays import Tree, as_key, check_precision
from ..results import Run, names_in, params_of
from ..trees import cast
from .base import Layer
from .calling import compute_dtype, output_example, placeholder
from .fit import misfit
from .frames import carried_over
from .nesting import Place, as_layer, label, with_children
from .places import Path, layers_along, place_of
from .sizes import SizeError, describe_place
from .weightnorm import WeightNorm

__all__ = ["replace_layer"]


def replace_layer[Model: Layer](
    model: Model, params: Tree, path: Path, layer: Any, example: Any, *, seed: Any = 0
) -> tuple[Model, Tree]:
    """The model with `layer` at `path`, and its parameters: new ones for that layer, and the old elsewhere.

    `path` is a name, a position, or a tuple of them that leads into nested layers. `example` is a batch of
    the model's inputs. The new layer is sized for what then reaches it, and gets the parameters that
    `init(seed, example)` of the new model gives it. A later layer that no longer fits raises a `SizeError`.
    For a `Run` it gives a new `Run`, which keeps the names of the inputs, and unless the layer is a new head,
    of the outputs.

    >>> model = jf.Chain(body=jf.Dense(4, 8, jf.relu), head=jf.Dense(8, 1000))
    >>> x = np.ones((1, 4))
    >>> model, params = jf.replace_layer(model, model.init(0), "head", jf.Dense(jf.auto, 2), x)
    >>> model, params["head"]["weight"].shape
    (Chain(body=Dense(4, 8, relu), head=Dense(auto, 2)), (8, 2))
    """
    if example is None:
        raise TypeError("replace_layer needs a batch of the model's inputs as the example, but got None")
    place, layer, key = place_of(model, path), as_layer(layer), as_key(seed)
    check_precision(old := params_of(params))
    if problem := misfit(model, old):
        raise ValueError(f"replace_layer: the parameters don't fit the model: {problem}")
    holders = layers_along(model, place)[:-1]
    new = layer
    for holder, name in reversed(list(zip(holders, place))):
        new = with_children(holder, holder.children() | {name: new})
    # A WeightNorm's gain belongs to the weight of its layer, so both are made anew.
    renewed = place
    while renewed and isinstance(holders[len(renewed) - 1], WeightNorm):
        renewed = renewed[:-1]
    try:
        x = placeholder(new.convert(new._by_name(example, names_in(params)), None))
        # Compiled, so that the parameters of the other layers are never drawn.
        fresh = jax.jit(lambda key: functools.reduce(operator.getitem, renewed, new.init(key, x)))(key)
        dtype = compute_dtype(old)
        weights = _with_entry(old, renewed, fresh if dtype is None else cast(fresh, dtype))
        y = output_example(new, weights, x)
    except Exception as error:
        error.add_note(f"with {label(layer)} as the new layer at {describe_place(place)}")
        raise
    is_new_head = jax.tree.leaves(fresh) and not _has_later_weights(model, old, renewed)
    # The names of the old outputs would be wrong for a new head.
    is_same = isinstance(params, Run) and not is_new_head and _has_output(model, old, x, y)
    return new, carried_over(params, weights, outputs=is_same)


def _has_output(model: Layer, params: Tree, x: Any, y: Any) -> bool:
    """Whether the model takes `x`, and gives the shapes of `y`."""
    try:
        return jax.tree.map(np.shape, output_example(model, params, x)) == jax.tree.map(np.shape, y)
    except SizeError:
        return False


def _has_later_weights(layer: Layer, params: Tree, place: Place) -> bool:
    if not place:
        return False
    names = list(children := layer.children())
    later = [params[name] for name in names[names.index(place[0]) + 1 :]]
    return bool(jax.tree.leaves(later)) or _has_later_weights(children[place[0]], params[place[0]], place[1:])


def _with_entry(params: Tree, place: Place, entry: Tree) -> Tree:
    if not place:
        return entry
    entries = dict(params if isinstance(params, Mapping) else enumerate(params))
    entries[place[0]] = _with_entry(entries[place[0]], place[1:], entry)
    return entries if isinstance(params, Mapping) else tuple(entries.values())
