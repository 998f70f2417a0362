"""Layers that arrange other layers: in sequence, side by side, or round a shortcut."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, Self, overload

import jax.numpy as jnp
from jax.typing import DTypeLike

from ..arrays import Tree, wide_dtype
from ..descriptions import is_builtin, is_builtin_class
from ..results import params_of
from .base import Activation, Key, Layer
from .connections import Run, as_connection, connect, connection_child
from .frames import carried_over
from .fusion import PoolingFirst
from .nesting import Apply, Container, Function, Name, as_layer, gather
from .padded import Padded, over_steps, without_lengths
from .sizes import SizeError

__all__ = [
    "Chain",
    "Maxout",
    "PairwiseFusion",
    "Parallel",
    "SkipConnection",
]


class _Series(Container):
    """Layers that are all numbered or all named."""

    def __init__(self, /, *layers: Any, **named: Any) -> None:
        self.layers, self.names = gather(type(self).__name__, layers, named)

    def children(self) -> dict[Any, Layer]:
        return dict(zip(self._keys(), map(as_layer, self.layers)))

    def _with_children(self, children: dict[Any, Layer]) -> Self:
        return self._with_fields(layers=tuple(children[name]._as_written for name in self._keys()))

    def _keys(self) -> tuple[Name, ...]:
        """Each layer's name, or else its position."""
        return self.names or tuple(range(len(self.layers)))

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return ((), dict(zip(self.names, self.layers))) if self.names else (self.layers, {})

    def __len__(self) -> int:
        return len(self.layers)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.layers)

    @overload
    def __getitem__(self, index: slice) -> Self: ...
    @overload
    def __getitem__(self, index: Name) -> Any: ...
    def __getitem__(self, index: Name | slice) -> Any:
        if not isinstance(index, slice):
            return self.layers[self._position(index)]
        index = slice(self._position(index.start), self._position(index.stop), index.step)
        return self._with_fields(layers=self.layers[index], names=(self.names or ())[index] or None)

    def _position(self, index: Any) -> Any:
        if not isinstance(index, str):
            return index
        if index not in self._keys():
            raise KeyError(f"no layer is named {index!r}; the layers are {list(self._keys())}")
        return self._keys().index(index)


class Chain(_Series, init=False):
    """Layers in sequence: `Chain(f, g)` computes `g(f(x))`. A plain function is a layer too.

    The parameters are a tuple with one entry a layer, or a dict where the layers are named. A chain can
    be indexed and sliced, by position or by name.

    >>> model = jf.Chain(jf.Dense(2, 3, jf.tanh), jf.Dense(3, 2), jf.softmax)
    >>> params = model.init(0)
    >>> model[:2], model[:2](params[:2], np.ones((5, 2))).shape
    (Chain(Dense(2, 3, tanh), Dense(3, 2)), (5, 2))
    >>> jf.Chain(encoder=jf.Dense(4, 2), decoder=jf.Dense(2, 4))["decoder"]
    Dense(2, 4)
    """

    def slice(self, params: Tree, start: Name | None = None, stop: Name | None = None) -> tuple[Self, Tree]:
        """`model[start:stop]` and its parameters. Each end is a position or a name, and `stop` is left out.

        For a `Run` it gives a new `Run`, which keeps the names of the ends that remain.

        >>> model = jf.Chain(z=jf.Dense(4, 2), a=jf.Dense(2, 4))
        >>> part, params = model.slice(model.init(0), stop="a")
        >>> part, list(params)
        (Chain(z=Dense(4, 2)), ['z'])
        """
        part, whole = self[start:stop], Apply(self, params_of(params), False, None).params
        kept = {name: whole[name] for name in part.names or ()} if self.names else whole[start:stop]
        places = range(len(self))[self._position(start) : self._position(stop)]
        return part, carried_over(params, kept, inputs=0 in places, outputs=len(self) - 1 in places)

    def wire(self, run: Run, x: Any) -> Any:
        for name in self._keys():
            x = run(name, x)
        return x

    def apply(self, params: Tree, x: Any, *, training: bool = False, key: Key = None) -> tuple[Any, Tree]:
        run = Apply(self, params, training, key)
        return self.wire(PoolingFirst(run, self.children()), x), run.params

    def entries(self, x: Any) -> list[tuple[Name, Any]]:
        children = self.children().items()
        return [(name, x) for name, c in children if not (isinstance(c, Function) and c.passes_on)][:1]

    def _ends(self) -> list[Layer]:
        return list(self.children().values()) if self._promises("wire") else []

    def convert(self, x: Any, dtype: DTypeLike | None) -> Any:
        if isinstance(x, list) and self.traits.keeps_integers and isinstance(self[0], Layer):
            # The first layer may read a list in its own way, as EmbeddingBag does.
            self.check_values(x)
            return self[0].convert(x, None if dtype is None else wide_dtype(dtype))
        return super().convert(x, dtype)

    def split_activation(self) -> tuple[Layer, Activation | None]:
        if not (self.layers and self._promises("split_activation")):
            return self, None
        last, activation = as_layer(self.layers[-1]).split_activation()
        return self._with_fields(layers=(*self.layers[:-1], last)), activation

    @property
    def keeps_integers(self) -> bool:
        deciding = (c for c in self.children().values() if not (isinstance(c, Function) and c.passes_on))
        return next((child.traits.keeps_integers for child in deciding), False)


class _Connected(_Series):
    def __init__(self, connection: Any, /, *layers: Any, **named: Any) -> None:
        self.connection = as_connection(connection)
        super().__init__(*layers, **named)
        if not self.layers:
            raise ValueError(f"{type(self).__name__} takes a connection and then at least one layer")

    def children(self) -> dict[Any, Layer]:
        return super().children() | connection_child(self.connection, self._connection_key)

    def _with_children(self, children: dict[Any, Layer]) -> Self:
        child = children.get(self._connection_key)
        connection = self.connection if child is None else child._as_written
        return super()._with_children(children)._with_fields(connection=connection)

    @property
    def _connection_key(self) -> Name:
        return "connection" if self.names else len(self.layers)

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args, kwargs = super().arguments()
        return (self.connection, *args), kwargs


class Parallel(_Connected, init=False):
    """Branches side by side: `connection(f(x), g(x), ...)`.

    A tuple of inputs gives each branch its own, `connection(f(x1), g(x2))`, and a single branch takes
    them all in turn, `connection(f(x1), f(x2))`. The parameters are those of a `Chain`; where the
    connection is a layer, its own come last. The connection `tuple` gives the outputs as they are.

    A dict of inputs whose keys are the branches' names gives each branch its entry. Only where every
    branch begins with your own function or plain `Layer` does each get the whole dict, to pick from.

    >>> model = jf.Parallel(jf.vcat, jf.Dense(4, 3), jf.Dense(4, 2))
    >>> model(model.init(0), np.ones((5, 4))).shape
    (5, 5)
    """

    def wire(self, run: Run, x: Any) -> Any:
        entries = self.entries(x)
        try:
            outputs = [run(name, part) for name, part in entries]
        except (AttributeError, TypeError) as error:
            if isinstance(x, Mapping) and self.names and entries[0][1] is x:
                error.add_note(
                    "Each branch of the Parallel got the whole dict, as all begin with code of your own. To "
                    "give each the entry of its name, begin one with jf.identity"
                )
            raise
        return connect(self, run, outputs)

    def entries(self, x: Any) -> list[tuple[Name, Any]]:
        if isinstance(x, Mapping) and self.names and self._routes(x):
            return [(name, x[name]) for name in self.names]
        names, inputs = self._keys(), x if type(x) is tuple else (x,)
        if len(names) == 1:
            names *= len(inputs)
        elif len(inputs) == 1:
            inputs *= len(names)
        elif len(inputs) != len(names):
            raise SizeError(self, f"expects 1 or {len(names)} inputs, but got {len(inputs)}")
        return list(zip(names, inputs))

    def _routes(self, x: Mapping[Any, Any]) -> bool:
        """Whether each branch gets the entry of its name, and not the whole dict."""
        readers = [reader for layer in self.layers for reader in _readers(as_layer(layer), x)]
        if x.keys() == set(self.names):
            return any(isinstance(reader, Container) or _needs_arrays(reader) for reader in readers)
        if any(map(_needs_arrays, readers)):
            raise SizeError(self, f"expects a dict with the keys {list(self.names)}, but got {list(x)}")
        return False


def _readers(layer: Layer, x: Any) -> list[Layer]:
    """The innermost layers that are known to get all of `x`."""
    if isinstance(layer, Chain) and layer.layers and layer._promises("wire"):
        return _readers(as_layer(layer[0]), x)
    try:
        entries = layer.entries(x) if isinstance(layer, Container) else []
    except SizeError:  # It may yet be given a part of `x` that suits it.
        return [layer]
    inner = (reader for name, part in entries if part is x for reader in _readers(layer.children()[name], x))
    return list(inner) or [layer]


def _needs_arrays(layer: Layer) -> bool:
    if isinstance(layer, Function):
        return is_builtin(layer.function)
    return is_builtin_class(type(layer)) and not isinstance(layer, Container)


class PairwiseFusion(_Connected, init=False):
    """`y1 = f1(x1)`, `y2 = f2(connection(y1, x2))`, and so on; gives the tuple of all `y`.

    A single input stands for every `x`.

    >>> model = jf.PairwiseFusion(jf.vcat, jf.Dense(3, 2), jf.Dense(5, 4))
    >>> [y.shape for y in model(model.init(0), np.ones((7, 3)))]
    [(7, 2), (7, 4)]
    """

    def wire(self, run: Run, x: Any) -> Any:
        inputs = x if type(x) is tuple else (x,) * len(self)
        if len(inputs) != len(self):
            raise SizeError(self, f"expects 1 or {len(self)} inputs, but got {len(inputs)}")
        outputs: list[Any] = []
        for name, part in zip(self._keys(), inputs):
            outputs.append(run(name, connect(self, run, [outputs[-1], part]) if outputs else part))
        return tuple(outputs)

    def entries(self, x: Any) -> list[tuple[Name, Any]]:
        return list(zip(self._keys()[:1], x if type(x) is tuple else (x,)))


class Maxout(_Series):
    """The element-wise maximum of several layers' outputs: `max(f(x), g(x), ...)`.

    `Maxout(make, n)` calls `make()` for each of `n` layers, as in Flux.

    >>> model = jf.Maxout(lambda: jf.Dense(4, 3), 2)
    >>> model, model(model.init(0), np.ones((5, 4))).shape
    (Maxout(Dense(4, 3), Dense(4, 3)), (5, 3))
    """

    def __init__(self, *layers: Any) -> None:
        if len(layers) == 2 and isinstance(layers[1], int):
            make, count = layers
            layers = tuple(make if isinstance(make, Layer) else make() for _ in range(count))
        super().__init__(*layers)
        if not self.layers:
            raise ValueError("Maxout takes at least one layer")

    def wire(self, run: Run, x: Any) -> Any:
        outputs = [run(name, x) for name in self._keys()]
        if len(shapes := {output.shape for output in without_lengths(outputs)}) > 1:
            raise SizeError(self, f"needs outputs of one shape, but its layers give {sorted(shapes)}")
        largest = lambda *arrays: functools.reduce(jnp.maximum, arrays)
        return over_steps(largest, *outputs) if isinstance(outputs[0], Padded) else largest(*outputs)

    def entries(self, x: Any) -> list[tuple[Name, Any]]:
        return [(name, x) for name in self._keys()]


class SkipConnection(Container):
    """A shortcut round a layer: `connection(layers(x), x)`. The parameters are `{"layers": ...}`.

    >>> model = jf.SkipConnection(jf.Dense(4, 4, jf.relu), jf.add)
    >>> model(model.init(0), np.ones((5, 4))).shape
    (5, 4)
    """

    layers: Any
    connection: Any

    def __post_init__(self) -> None:
        as_layer(self.layers)
        self.connection = as_connection(self.connection)

    def children(self) -> dict[Any, Layer]:
        return {"layers": as_layer(self.layers)} | connection_child(self.connection, "connection")

    def wire(self, run: Run, x: Any) -> Any:
        return connect(self, run, [run("layers", x), x])

    def entries(self, x: Any) -> list[tuple[Name, Any]]:
        return [("layers", x)]
