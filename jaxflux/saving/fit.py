"""Whether parameters have the shapes that a model gives them, judged without an example input."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ..arrays import Tree
from ..descriptions import Description, is_builtin, public_name
from ..layers.base import Layer
from ..layers.nesting import Container, as_layer
from ..layers.sizes import Auto

Shapes = dict[str, tuple[int | None, ...]]

# Sizes to try for `auto`: two that any usual number of groups divides, or else 1, for a depthwise layer.
_TRIALS = ((64 * 105, 128 * 105), (1,))
_SHOWN = 5


def misfit(model: Any, params: Tree) -> str | None:
    """What is wrong with `params`, in words."""
    problems = _problems(as_layer(model), params, "params")
    more = f"; and {len(problems) - _SHOWN} more" * (len(problems) > _SHOWN)
    return "; ".join(problems[:_SHOWN]) + more or None


def _problems(layer: Layer, params: Tree, place: str) -> list[str]:
    # Such a layer's parameters are its children's and no others, so each child is judged by itself.
    only_children = type(layer).setup is Container.setup
    wanted = None if only_children else (_remembered if is_builtin(layer) else _wanted_shapes)(layer)
    if wanted is not None:
        found = _shapes(params)
        return [
            f"{place}{path} is {_in_words(found.get(path))}, but should be {_in_words(wanted.get(path))}"
            for path in wanted | found
            if not _fits(found.get(path), wanted.get(path))
        ]
    children = layer.children()
    given = dict(enumerate(params)) if isinstance(params, tuple | list) else params
    names = list(given) if isinstance(given, Mapping) else []
    if only_children and set(names) != set(children):
        return [f"{place} has the entries {names}, but the layers are {list(children)}"]
    return [
        problem
        for name in names
        if name in children
        for problem in _problems(children[name], given[name], f"{place}[{name!r}]")
    ]


def _wanted_shapes(layer: Layer) -> Shapes | None:
    """Each array's shape, with None for a size that follows `auto`. None if only an example can tell."""
    for sizes in _TRIALS:
        try:
            trials = dict.fromkeys(_with_size(layer, size) for size in sizes)
            shapes = [
                _shapes(jax.eval_shape(lambda key, trial=trial: trial.init(key), 0)) for trial in trials
            ]
        except Exception:  # A user's `setup` may ask for its input in any way.
            continue
        return {
            path: tuple(size if size == other else None for size, other in zip(shape, shapes[-1][path]))
            for path, shape in shapes[0].items()
        }
    return None


_remembered = functools.lru_cache(maxsize=256)(_wanted_shapes)


def _with_size(value: Any, size: int) -> Any:
    """`value` with `size` for each `auto` in jaxflux's own layers."""
    if isinstance(value, Auto):
        return size
    if type(value) is tuple:
        return tuple(_with_size(entry, size) for entry in value)
    if not (isinstance(value, Description) and public_name(type(value))):
        return value
    args, kwargs = value.arguments()
    return type(value)(*_with_size(args, size), **{key: _with_size(v, size) for key, v in kwargs.items()})


def _shapes(tree: Tree) -> Shapes:
    return {jax.tree_util.keystr(path): np.shape(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def _fits(found: Any, wanted: Any) -> bool:
    if found is None or wanted is None or len(found) != len(wanted):
        return False
    return all(size in (actual, None) for actual, size in zip(found, wanted))


def _in_words(shape: Any) -> str:
    return "absent" if shape is None else str(shape).replace("None", "auto")
