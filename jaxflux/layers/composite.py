"""A layer made of layers, written as its forward pass."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import jax
import numpy as np

from ..arrays import Signature, Tree, as_array, map_arrays, signature
from ..descriptions import annotated_names, parameters_of
from ..trees import STATE
from .base import Key, Layer
from .binding import Applying, Group, Layers, SettingUp, places_in
from .calling import placeholder, setting
from .frames import holds_fitted
from .nesting import Container, Place, as_layer, at_layer, recorded_outputs
from .places import layers_along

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
        if "__init__" in vars(cls):
            raise TypeError(
                f"{cls.__name__} defines __init__, so it could not be printed or checked against a saved "
                "file. Annotate each argument as a field, as in `width: int`, and build the layers in "
                "__post_init__(self)"
            )
        for name in annotated_names(cls):
            _check_name(cls, name)
        super().__init_subclass__(**options)

    def compose(self, layers: Any, x: Any, /) -> Any:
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
        # With a change to a layer that the constructor makes, the model would no longer print as its code.
        arguments = children.keys() & parameters_of(type(self).__init__)
        return self._with_fields(**{name: children[name]._as_written for name in arguments})

    def setup(self, key: jax.Array, x: Any) -> Tree:
        return SettingUp(self, key).finish(x)

    def apply(self, params: Tree, x: Any, *, training: bool = False, key: Key = None) -> tuple[Any, Tree]:
        run = Applying(self, params, training, key)
        return run.compose(x), run.params

    def check_values(self, x: Any) -> None:
        arrays = jax.tree.leaves(x := map_arrays(as_array, x))
        if not any(map(_holds_indices, arrays)):
            return
        for place, positions in self._entries_for(signature(x)):
            layers = layers_along(self, place)[1:]
            with contextlib.ExitStack() as inside:
                for name, layer in zip(place, layers):
                    inside.enter_context(at_layer(name, layer))
                layers[-1].check_values(jax.tree.map(arrays.__getitem__, positions))

    def _fitted_layers(self, x: Any) -> Iterator[tuple[Any, Layer]]:
        if holds_fitted(self):
            parts = jax.tree.leaves(x, is_leaf=lambda node: isinstance(node, list))
            for place, positions in self._entries_for(signature(placeholder(x))):
                yield from layers_along(self, place)[-1]._fitted_layers(
                    jax.tree.map(parts.__getitem__, positions)
                )

    @functools.cached_property
    def _entries_for(self) -> Callable[[Signature], list[tuple[Place, Tree]]]:
        """The `SettingUp.entries` for such an input. A stream asks once a batch, so they are remembered."""

        def entries(x: Signature) -> list[tuple[Place, Tree]]:
            found: list[tuple[Place, Tree]] = []

            def set_up(x: Any) -> None:
                run = SettingUp(self, jax.random.key(0))
                run.entries = found
                run.finish(self._as_arrays(x, None))

            # A real fault shows when the model runs.
            with contextlib.suppress(Exception), setting(recorded_outputs, None):
                jax.eval_shape(set_up, x.abstract())
            return found

        return functools.lru_cache(64)(entries)

    @functools.cached_property
    def _table_reader(self) -> Layer | None:
        """The layer that was fitted to named columns and gets the whole input, if there is one."""
        for place in places_in(self):
            if columns := (layer := layers_along(self, place)[-1])._columns:
                rows = jax.ShapeDtypeStruct((2, len(columns)), np.float32)
                if (place, 0) in self._entries_for(signature(rows)):
                    return layer
        return None

    @property
    def _columns(self) -> Any:  # type: ignore[override]
        return () if self._table_reader is None else self._table_reader._columns

    @property
    def _unseen(self) -> Any:  # type: ignore[override]
        return "error" if self._table_reader is None else self._table_reader._unseen


def _holds_indices(array: Any) -> bool:
    """Whether there are integers to check. Zeros, which `init` passes, are in range for any table."""
    is_known = not isinstance(array, jax.core.Tracer)
    return is_known and jax.dtypes.issubdtype(array.dtype, np.integer) and bool(np.asarray(array).any())


def _check_name(cls: type, name: str) -> None:
    if name in (STATE, "traits", *dir(Layers)) or inspect.isfunction(getattr(Composite, name, None)):
        raise TypeError(f"{cls.__name__}: the name {name!r} is reserved; give the field another")


def _as_child(value: Any, field: str) -> Layer | None:
    """The layer that a field holds; None for a setting. A class, such as a dtype, is a setting."""
    if isinstance(value, Iterator):
        raise TypeError(
            f"{field} is a {type(value).__name__}, which can be read only once: pass tuple(...) of it"
        )
    if type(value) is tuple:
        members = tuple(child for entry in value if (child := _as_child(entry, field)) is not None)
        if members and len(members) == len(value):
            return Group(members)
    elif callable(value) and not isinstance(value, type):
        return as_layer(value)
    if any(isinstance(leaf, Layer) for leaf in jax.tree.leaves(value)):
        raise TypeError(
            f"{field} must be a layer, or a tuple of nothing but layers and functions, but is {value!r}. "
            "For a layer that does nothing, use jf.identity"
        )
    return None
