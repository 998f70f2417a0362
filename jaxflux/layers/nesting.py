"""What every layer that holds other layers needs: their parameters, keys, and places in messages."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import jax

from .. import kernels
from ..activation_functions import ELEMENTWISE, PER_SAMPLE, identity, treats_samples_apart
from ..arrays import Tree
from ..descriptions import as_code, by_value, is_builtin, public_name
from ..trees import STATE
from .base import Activation, Key, Layer, apply_inside, output_example
from .padded import without_lengths
from .sizes import NoExample, SizeError, describe_place

Name = int | str
Place = tuple[Name, ...]

_place = contextvars.ContextVar[Place]("place", default=())
# Where `summary` collects each layer's output.
recorded_outputs = contextvars.ContextVar[dict[Place, Any] | None]("recorded_outputs", default=None)
# Marks the scopes in a traced program that name a layer; profiles and export read them.
SCOPE_PREFIX = "layer:"

# The library's other functions that treat each sample by itself.
_BATCH_NDIM: dict[str | None, int] = {
    **dict.fromkeys(("add", "multiply", "subtract"), 1),
    **dict.fromkeys(("flatten", "last_step", "mean_over_time", "vcat"), 2),
    "add_positions": 3,
}


class Function(Layer):
    """A plain function of an array, as a layer without parameters."""

    function: Callable[..., Any]

    def forward(self, params: Tree, x: Any) -> Any:
        return kernels.activate(x, self.function) if hasattr(x, "ndim") and x.ndim else self.function(x)

    def split_activation(self) -> tuple[Layer, Activation | None]:
        known = by_value(getattr(self.function, "func", self.function)) in PER_SAMPLE - {identity}
        return (Function(identity), self.function) if known else (self, None)

    @property
    def keeps_integers(self) -> bool:
        return self.passes_on or not is_builtin(self.function)

    @property
    def stepwise(self) -> bool:
        return by_value(self.function) in PER_SAMPLE

    @property
    def mixes_samples(self) -> bool:
        return not (treats_samples_apart(self.function) or public_name(self.function) in _BATCH_NDIM)

    @property
    def batch_ndim(self) -> int:
        over_features = by_value(self.function) in PER_SAMPLE - ELEMENTWISE
        return 2 if over_features else _BATCH_NDIM.get(public_name(self.function), 1)

    @property
    def passes_on(self) -> bool:
        """Whether the function only rearranges values, so that the next layer decides their type."""
        return is_builtin(self.function) and as_code(self.function) in ("identity", "flatten")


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
    return as_code(layer.function if isinstance(layer, Function) else layer, None)


@contextlib.contextmanager
def _at(name: Name, layer: Layer) -> Iterator[Place]:
    place = (*_place.get(), name)
    token = _place.set(place)
    try:
        yield place
    except SizeError as error:
        error.place = error.place or place
        raise
    except Exception as error:
        if not any(note.startswith("in the layer ") for note in getattr(error, "__notes__", ())):
            error.add_note(f"in the layer {label(layer)} at {describe_place(place)}")
        raise
    finally:
        _place.reset(token)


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
        return jax.random.fold_in(self._key, self._positions[name] + len(self._layers) * self._calls[name])


class Setup(Children):
    """`run(name, x)` sets that layer up, the first time, and gives the example for the next."""

    def __call__(self, name: Name, x: Any) -> Any:
        layer = self._layers[name]
        missing = next((part for part in x if isinstance(part, NoExample)), x) if type(x) is tuple else x
        x = missing if isinstance(missing, NoExample) else x
        with _at(name, layer):
            if name not in self._params:
                self._params[name] = (
                    {} if isinstance(layer, Function) else layer.init(self._next_key(name), x)
                )
            return output_example(layer, self._params[name], x)


class Apply(Children):
    """`run(name, x)` gives that layer's output, and keeps its new statistics."""

    def __init__(self, parent: Layer, params: Tree, training: bool, key: Key) -> None:
        super().__init__(parent, key)
        given = params if isinstance(params, dict) else dict(enumerate(params))
        if given.keys() != self._layers.keys():
            raise SizeError(
                parent,
                f"has the layers {list(self._layers)}, but got parameters for {list(given)}. "
                "Are they another model's? A slice of a model takes the same slice of the parameters",
            )
        self._params.update(given)
        self._training = training

    def __call__(self, name: Name, x: Any) -> Any:
        layer = self._layers[name]
        title = label(layer) if isinstance(layer, Function) else type(layer).__name__
        with _at(name, layer) as place, jax.named_scope(f"{SCOPE_PREFIX}{name}:{title}"):
            y, self._params[name] = apply_inside(
                layer, self._params[name], x, self._training, self._next_key(name)
            )
        if (outputs := recorded_outputs.get()) is not None:
            outputs[place] = without_lengths(y)
        return y


class Container(Layer):
    """A layer made of others. It writes `children` and `wire`, which serves both `init` and `apply`."""

    def wire(self, run: Callable[[Name, Any], Any], x: Any) -> Any:
        """The output, where `run(name, x)` is the output of that child."""
        raise NotImplementedError

    def entries(self, x: Any) -> list[tuple[Name, Any]]:
        """The children that get the values of `x` unchanged, each with its part of `x`."""
        return []

    def check_values(self, x: Any) -> None:
        if self.keeps_integers:
            children = self.children()
            for name, part in self.entries(x):
                with _at(name, children[name]):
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
