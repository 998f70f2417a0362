"""What every layer that holds other layers needs: their parameters, keys, and places in messages."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax

from .. import kernels
from ..activation_functions import OVER_FEATURES, identity, treats_steps_apart
from ..arrays import Tree, wide_dtype
from ..descriptions import as_code, by_value, is_builtin
from ..trees import STATE
from .base import Activation, Key, Layer
from .calling import in_float32, output_example, setting
from .fit import check_params
from .padded import explaining_padded, without_lengths
from .reshaping import flatten
from .sizes import NoExample, SizeError, describe_place

Name = int | str
Place = tuple[Name, ...]

_place = contextvars.ContextVar[Place]("place", default=())
# Where `summary` collects each layer's output.
recorded_outputs = contextvars.ContextVar[dict[Place, Any] | None]("recorded_outputs", default=None)
# Marks the scopes in a traced program that name a layer; profiles and export read them.
_SCOPE_PREFIX = "layer:"


class Function(Layer, builtin=True):
    """A plain function of an array, as a layer without parameters."""

    function: Callable[..., Any]

    # The function chooses the types of its outputs.
    _computes = False

    def forward(self, params: Tree, x: Any) -> Any:
        check_params(self, params)
        is_array = hasattr(x, "ndim") and x.ndim
        with explaining_padded():
            return in_float32(
                lambda x: kernels.activate(x, self.function) if is_array else self.function(x), x
            )

    def split_activation(self) -> tuple[Layer, Activation | None]:
        known = by_value(getattr(self.function, "func", self.function)) in OVER_FEATURES - {identity}
        return (Function(identity), self.function) if known else (self, None)

    @property
    def _as_written(self) -> Any:
        return self.function

    @property
    def keeps_integers(self) -> bool:
        return self.passes_on or not is_builtin(self.function)

    @property
    def stepwise(self) -> bool:
        return treats_steps_apart(self.function)

    @property
    def passes_on(self) -> bool:
        """Whether the function only rearranges values, so that the next layer decides their type."""
        return self.function is identity or self.function is flatten


def as_layer(layer: Any) -> Layer:
    """`layer`, or a plain function wrapped as one."""
    if isinstance(layer, Layer):
        return layer
    if isinstance(layer, type) and issubclass(layer, Layer):
        raise TypeError(f"{layer.__name__} is a class of layers; build one with {layer.__name__}(...)")
    if not callable(layer):
        raise TypeError(f"expected a layer or a function of an array, but got {layer!r}")
    return Function(layer)


def label(layer: Layer) -> str:
    """The layer on one line, as the user wrote it."""
    return as_code(layer._as_written, None)


def with_children(layer: Layer, children: dict[Any, Layer]) -> Layer:
    """`layer` with other layers inside it. Refuses what it could not hold."""
    new = layer._with_children(children)
    if new.children() != children:
        old = layer.children()
        changes = [
            f"{label(child)} as its {name!r}" for name, child in children.items() if child != old[name]
        ]
        raise TypeError(
            f"{label(layer)} can't take {' and '.join(changes)}: "
            f"replace the whole {type(layer).__name__} with one that you build"
        )
    return new


def layers_in(scopes: Iterable[str]) -> tuple[tuple[str, str], ...]:
    """The name and the title of each layer round an operation of a trace, outermost first."""
    parts = (
        scope.removeprefix(_SCOPE_PREFIX).partition(":")
        for scope in scopes
        if scope.startswith(_SCOPE_PREFIX)
    )
    return tuple((name, title) for name, _, title in parts)


@contextlib.contextmanager
def at_layer(name: Name, layer: Layer) -> Iterator[Place]:
    """Goes into an inner layer, so that an error raised there names its place."""
    place = (*_place.get(), name)
    try:
        with setting(_place, place):
            yield place
    except SizeError as error:
        error.place = error.place or place
        raise
    except Exception as error:
        if not any(note.startswith("in the layer ") for note in getattr(error, "__notes__", ())):
            error.add_note(where := f"in the layer {label(layer)} at {describe_place(place)}")
            if type(error) is FloatingPointError:
                error.args = (f"{error}, {where}",)
        raise


class Children:
    """One pass over a container's layers. It gathers their parameters, which `params` then gives."""

    def __init__(self, parent: Layer, key: Key) -> None:
        self._layers = parent.children()
        self._positions = {name: position for position, name in enumerate(self._layers)}
        self._key = key
        self._params: dict[Name, Tree] = {}
        self._calls: dict[Name, int] = {}

    def __iter__(self) -> Iterator[Name]:
        return iter(self._layers)

    @property
    def params(self) -> Tree:
        """A tuple where the layers are numbered, and a dict where they are named."""
        if all(isinstance(name, int) for name in self._layers):
            return tuple(self._params[name] for name in self._layers)
        return {name: self._params[name] for name in self._layers}

    def _next_key(self, name: Name) -> Key:
        if self._key is None or isinstance(self._layers[name], Function):
            return None
        self._calls[name] = self._calls.get(name, -1) + 1
        return kernels.fold_in(self._key, self._positions[name] + len(self._layers) * self._calls[name])


class Setup(Children):
    """`run(name, x)` sets that layer up, the first time, and gives the example for the next."""

    def __call__(self, name: Name, x: Any) -> Any:
        layer = self._layers[name]
        missing = next((part for part in x if isinstance(part, NoExample)), x) if type(x) is tuple else x
        x = missing if isinstance(missing, NoExample) else x
        with at_layer(name, layer):
            if name not in self._params:
                self._params[name] = (
                    {} if isinstance(layer, Function) else layer.init(self._next_key(name), x)
                )
            return output_example(layer, self._params[name], x)


class Apply(Children):
    """`run(name, x)` gives that layer's output, and keeps its new statistics."""

    def __init__(self, parent: Layer, params: Tree, training: bool, key: Key) -> None:
        super().__init__(parent, key)
        given = params if isinstance(params, Mapping) else dict(enumerate(params))
        if given.keys() != self._layers.keys():
            raise SizeError(
                parent,
                f"has the layers {list(self._layers)}, but got parameters for {list(given)}. "
                "Are they another model's? A slice of a model takes the same slice of the parameters, "
                "and model.slice(params, start, stop) gives both",
            )
        self._params.update(given)
        self._training = training

    def params_of(self, name: Name) -> Tree:
        return self._params[name]

    def __call__(self, name: Name, x: Any, stand_in: Layer | None = None) -> Any:
        layer = self._layers[name]
        title = label(layer) if isinstance(layer, Function) else type(layer).__name__
        with at_layer(name, layer) as place, jax.named_scope(f"{_SCOPE_PREFIX}{name}:{title}"):
            y, self._params[name] = (layer if stand_in is None else stand_in).apply(
                self._params[name], x, training=self._training, key=self._next_key(name)
            )
        if (outputs := recorded_outputs.get()) is not None:
            outputs[place] = without_lengths(y)
        return y


class Container(Layer):
    """A layer made of others. It writes `children` and `wire`, which serves both `init` and `apply`."""

    @property
    def _computes(self) -> bool:  # type: ignore[override]
        return type(self).setup is not Container.setup

    @property
    def keeps_integers(self) -> bool:
        return any(child.traits.keeps_integers for child in self.children().values())

    def wire(self, run: Callable[[Name, Any], Any], x: Any) -> Any:
        """The output, where `run(name, x)` is the output of that child."""
        raise NotImplementedError

    def entries(self, x: Any) -> list[tuple[Name, Any]]:
        """The children that get the values of `x` unchanged, each with its part of `x`."""
        return []

    def _fitted_layers(self, x: Any) -> Iterator[tuple[Any, Layer]]:
        children = self.children()
        for name, part in self.entries(x) if self._promises("entries") else ():
            with at_layer(name, children[name]):
                found = list(children[name]._fitted_layers(part))
            yield from found

    def _ends(self) -> list[Layer]:
        """The layers that all of the input goes through in turn, if there are such."""
        return []

    @functools.cached_property
    def _columns(self) -> Any:  # type: ignore[override]
        return next((layer._columns for layer in self._ends()), ())

    @property
    def _output_columns(self) -> Any:  # type: ignore[override]
        return next((layer._output_columns for layer in self._ends()[::-1]), ())

    @functools.cached_property
    def _unseen(self) -> Any:  # type: ignore[override]
        return next((layer._unseen for layer in self._ends()), "error")

    @property
    def _fills_gaps(self) -> Any:  # type: ignore[override]
        answers = [layer._fills_gaps for layer in self._ends()] or [False]
        return next((answer for answer in answers if answer is not None), None)

    def convert(self, x: Any, dtype: Any) -> Any:
        # Raw inputs, such as times or identifiers, reach the first layers unrounded in a 16-bit model.
        return super().convert(x, None if dtype is None else wide_dtype(dtype))

    def check_values(self, x: Any) -> None:
        if self.traits.keeps_integers:
            children = self.children()
            for name, part in self.entries(x):
                with at_layer(name, children[name]):
                    children[name].check_values(part)

    def setup(self, key: jax.Array, x: Any) -> Tree:
        run = Setup(self, key)
        if isinstance(x, NoExample):
            for name in run:
                run(name, x)
        else:
            self.wire(run, x)
        return run.params

    def apply(self, params: Tree, x: Any, *, training: bool = False, key: Key = None) -> tuple[Any, Tree]:
        run = Apply(self, params, training, key)
        return self.wire(run, x), run.params


def gather(owner: str, positional: tuple[Any, ...], named: dict[str, Any]) -> tuple[tuple[Any, ...], Any]:
    """A constructor's layers and their names (None where they are numbered)."""
    if positional and named:
        raise TypeError(f"{owner}: name all of the layers or none of them")
    if reserved := {STATE, "connection"} & named.keys():
        raise ValueError(f"{owner}: the name {reserved.pop()!r} is reserved; give the layer another")
    if len(positional) == 1 and isinstance(positional[0], list | tuple):
        positional = tuple(positional[0])
    layers = positional or tuple(named.values())
    for layer in layers:
        as_layer(layer)
    return layers, tuple(named) or None
