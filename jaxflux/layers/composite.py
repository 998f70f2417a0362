"""A layer made of layers, written as its forward pass."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any, Self

import jax

from ..arrays import Tree
from ..descriptions import annotated_names
from ..trees import STATE
from .base import Key, Layer
from .binding import Applying, Group, Layers, SettingUp
from .nesting import Container, Function, as_layer

__all__ = ["Composite"]


class Composite(Container):
    """A layer written as its forward pass. A subclass annotates its fields and writes `compose`.

    A field is a layer, a function of an array, a tuple of those, None, or a setting such as a number. The
    parameters are a dict by field, each sized by its first call. Calling a field twice ties its weights.

    >>> class Block(jf.Composite):
    ...     norm: jf.Layer
    ...     mlp: jf.Layer
    ...     def compose(self, layers, x):
    ...         return x + layers.mlp(layers.norm(x))
    >>> model, x = Block(jf.LayerNorm(jf.auto), jf.Dense(jf.auto, 3)), np.ones((5, 3))
    >>> params = model.init(0, x)
    >>> params["mlp"]["weight"].shape, model(params, x).shape
    ((3, 3), (5, 3))
    """

    # `compose` may use integers as indices. Each inner layer converts what it gets.
    keeps_integers = True
    _computes = False

    def __init_subclass__(cls, **options: Any) -> None:
        for name in annotated_names(cls):
            _check_name(cls, name)
        super().__init_subclass__(**options)

    def compose(self, layers: Any, x: Any) -> Any:
        """The output. `layers` holds each field, bound to its parameters, the mode and a fresh key.

        `layers.name(x)` is a field's output, and `layers.name.params` its parameters. `layers.training` is
        the mode, and `layers.next_key()` gives a fresh random key.
        """
        raise NotImplementedError(f"{type(self).__name__} must define compose(self, layers, x)")

    def children(self) -> dict[Any, Layer]:
        return dict(self._children)

    @functools.cached_property
    def _children(self) -> dict[str, Layer]:
        children = {}
        for name, value in vars(self)["_fields"].items():
            _check_name(type(self), name)
            if (child := _as_child(value, f"{type(self).__name__}.{name}")) is not None:
                children[name] = child
        return children

    def _with_children(self, children: Mapping[Any, Layer]) -> Self:
        """The same composite with these layers in place of those that `children` gives."""
        return self._with_fields(**{name: _as_field(child) for name, child in children.items()})

    def setup(self, key: jax.Array, x: Any) -> Tree:
        return SettingUp(self, key).finish(x)

    def apply(self, params: Tree, x: Any, *, training: bool = False, key: Key = None) -> tuple[Any, Tree]:
        run = Applying(self, params, training, key)
        return self.compose(Layers(run), x), run.params


def _check_name(cls: type, name: str) -> None:
    if name in (STATE, "traits", *dir(Layers)) or inspect.isfunction(getattr(Composite, name, None)):
        raise TypeError(f"{cls.__name__}: the name {name!r} is reserved; give the field another")


def _as_child(value: Any, field: str) -> Layer | None:
    """The layer that a field holds; None for a setting. A class, such as a dtype, is a setting."""
    if type(value) is tuple:
        members = [_as_child(entry, field) for entry in value]
        if members and None not in members:
            return Group(tuple(members))
    elif callable(value) and not isinstance(value, type):
        return as_layer(value)
    if any(isinstance(leaf, Layer) for leaf in jax.tree.leaves(value)):
        raise TypeError(
            f"{field} must be a layer, or a tuple of nothing but layers and functions, but is {value!r}. "
            "For a layer that does nothing, use jf.identity"
        )
    return None


def _as_field(child: Layer) -> Any:
    if isinstance(child, Group):
        return tuple(map(_as_field, child.layers))
    return child.function if isinstance(child, Function) else child
