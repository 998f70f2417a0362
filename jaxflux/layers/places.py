"""Finding a layer inside a model, by names and positions."""

import itertools
import numbers

from .base import Layer
from .nesting import Name, Place, label
from .sizes import describe_place

# What a user writes: one step or several, where a position may be negative or stand for a named layer.
Path = Name | Place


def place_of(model: Layer, path: Path) -> Place:
    """The keys that lead to that layer, in `children()` and in the parameters."""
    place: Place = ()
    for step in path if isinstance(path, tuple) else (path,):
        if isinstance(step, bool) or not isinstance(step, str | numbers.Integral):
            raise TypeError(f"a layer's path is a name, a position or a tuple of them, but got {path!r}")
        names = list(children := model.children())
        is_position = not isinstance(step, str) and -len(names) <= int(step) < len(names)
        if (name := names[int(step)] if is_position else step) not in children:
            held = f"its layers are {names}" if names else f"it is {label(model)}, which holds no layers"
            raise KeyError(f"{describe_place(place)} has no layer {step!r}: {held}")
        model, place = children[name], (*place, name)
    return place


def layers_along(model: Layer, place: Place) -> list[Layer]:
    """The model, and each layer on the way to `place`, down to the one that is there."""
    return list(itertools.accumulate(place, lambda layer, name: layer.children()[name], initial=model))
