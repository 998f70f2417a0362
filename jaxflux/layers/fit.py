"""Whether parameters have the shapes that a model gives them, judged without an example input."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..arrays import Tree
from ..descriptions import Description, is_builtin, is_builtin_class
from .sizes import Auto, SizeError

Shapes = dict[str, tuple[int | None, ...]]

# Sizes to try for `auto`: two that any usual number of groups divides, or else 1, for a depthwise layer.
_TRIALS = ((64 * 105, 128 * 105), (1,))
_INITIALISERS = ("initialiser", "init_bias", "init_kernel", "init_recurrent_kernel", "init_scale")
_SHOWN = 5


def check_params(layer: Any, params: Tree) -> None:
    """Refuses parameters that contradict the layer. One without a `setup` may be given any by hand."""
    wanted = _remembered(layer) if is_builtin(layer) else layer._parameter_shapes
    # A user's `setup` may read a global that has changed since.
    if (wanted or is_builtin_class(type(layer))) and _mismatches(wanted, params, "params"):  # noqa: SIM102
        if problems := _mismatches(wanted_shapes(layer), params, "params"):
            hint = "Are they another model's, or in another library's layout?"
            raise SizeError(layer, f"got parameters that don't fit it: {_listed(problems)}. {hint}")


def misfit(model: Any, params: Tree) -> str | None:
    """What is wrong with the parameters of a whole model, in words."""
    return _listed(_problems(model, params, "params")) or None


def _listed(problems: list[str]) -> str:
    return "; ".join(problems[:_SHOWN]) + f"; and {len(problems) - _SHOWN} more" * (len(problems) > _SHOWN)


def _problems(layer: Any, params: Tree, place: str) -> list[str]:
    children = layer.children()
    # Such a layer's parameters are its children's and no others, so each child is judged by itself.
    only_children = children and not layer._computes
    if (
        not only_children
        and (wanted := (_remembered if is_builtin(layer) else wanted_shapes)(layer)) is not None
    ):
        return _mismatches(wanted, params, place)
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


def _mismatches(wanted: Shapes | None, params: Tree, place: str) -> list[str]:
    if wanted is None:
        return []
    found = _shapes(params)
    return [
        f"{place}{path} is {_in_words(found.get(path))}, but should be {_in_words(wanted.get(path))}"
        for path in wanted | found
        if not _fits(found.get(path), wanted.get(path))
    ]


def wanted_shapes(layer: Any) -> Shapes | None:
    """Each array's shape, with None for a size that follows `auto`. None if only an example can tell."""
    for sizes in _TRIALS:
        try:
            trials = dict.fromkeys(_for_trial(layer, size) for size in sizes)
            shapes = [_shapes(jax.eval_shape(lambda key, one=one: one.init(key), 0)) for one in trials]
        except Exception:  # A user's `setup` may ask for its input in any way.
            continue
        return {
            path: tuple(size if size == other else None for size, other in zip(shape, shapes[-1][path]))
            for path, shape in shapes[0].items()
        }
    return None


_remembered = functools.lru_cache(maxsize=256)(wanted_shapes)


def _for_trial(value: Any, size: int) -> Any:
    """`value` with `size` for each `auto`, and with initialisers that cost nothing and draw nothing."""
    if isinstance(value, Auto):
        return size
    if type(value) is tuple:
        return tuple(_for_trial(entry, size) for entry in value)
    if not isinstance(value, Description):
        return value
    fields = {name: _for_trial(entry, size) for name, entry in vars(value)["_fields"].items()}
    drawn = fields.keys() & _INITIALISERS if is_builtin_class(type(value)) else ()
    return value._with_fields(**fields | dict.fromkeys(drawn, _zeros))


def _zeros(key: Any, shape: Any) -> jax.Array:
    return jnp.zeros(shape, jnp.float32)


def _shapes(tree: Tree) -> Shapes:
    return {jax.tree_util.keystr(path): np.shape(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def _fits(found: Any, wanted: Any) -> bool:
    if found is None or wanted is None or len(found) != len(wanted):
        return False
    return all(size in (actual, None) for actual, size in zip(found, wanted))


def _in_words(shape: Any) -> str:
    return "absent" if shape is None else str(shape).replace("None", "auto")
