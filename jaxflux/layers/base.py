"""The `Layer` protocol."""

import dis
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, ClassVar, NamedTuple, Self

import jax
from jax.typing import DTypeLike

from ..activation_functions import identity, treats_steps_apart
from ..arrays import Tree, as_array, as_key, map_arrays, signature, to_dtype
from ..columns.records import Names
from ..descriptions import Description
from ..traces.graph import trace
from ..traces.rows import COMBINES, ORDERS, obstacles
from .calling import guarded, output_example, placeholder
from .common import opened
from .fit import wanted_shapes
from .frames import in_known_order
from .padded import Padded, cleared
from .sizes import NoExample, SizeError

__all__ = ["Layer"]

Activation = Callable[[jax.Array], jax.Array]
Key = Any  # a JAX key, a seed, or None


class Traits(NamedTuple):
    """What a layer declares about itself, in members of these names. The defaults are right for any layer."""

    # Whether integer and boolean inputs may be indices or masks, which must not become floats.
    keeps_integers: bool = True
    # Whether each step of a sequence is treated by itself, so that the layer needn't know `Padded`.
    stepwise: bool = False
    # False vouches for operations of which a trace can't show that they treat each row by itself.
    mixes_samples: bool = True


class Layer(Description):
    """A description of a computation. It holds no arrays: `init` makes them, and each call takes them.

    A subclass is a frozen dataclass. It writes `setup` and `forward`, or `apply` in place of `forward`
    if it needs the training mode, a random key, running statistics or layers of its own that do.

    >>> class Shift(jf.Layer):
    ...     start: float = 0.0
    ...     def setup(self, key, x):
    ...         return {"offset": jnp.full((1, x.shape[-1]), self.start)}
    ...     def forward(self, params, x):
    ...         return x + params["offset"]
    >>> model = jf.Chain(Shift(1.0), jf.relu)
    >>> model(model.init(0, np.zeros((1, 2))), [[-3, 2]]).tolist()
    [[0.0, 3.0]]
    """

    # Whether the layer has arithmetic of its own, which in a 16-bit model is then done in float32.
    _computes = True
    # The columns that it was fitted to and those that it gives, and what it does with a category that is new.
    _columns: ClassVar[Any] = ()
    _output_columns: ClassVar[Any] = ()
    _unseen: ClassVar[Any] = "error"
    # Whether it fills NaNs in its input; None if it passes them on to the next layer.
    _fills_gaps: ClassVar[Any] = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # Untyped, or pyright would take the assignments below for further declarations of `apply`.
        subclass: Any = cls
        writer = next(base for base in cls.__mro__ if {"__call__", "apply", "forward"} & vars(base).keys())
        if "apply" in vars(writer):
            if writer is cls or not issubclass(writer, Layer):
                subclass.apply = guarded(vars(writer)["apply"])
        elif "__call__" in vars(writer):
            raise TypeError(
                f"{cls.__name__} defines __call__, which training and containers never use: "
                "name it forward(self, params, x)"
            )
        elif "forward" in vars(writer) and not _calls_forward(cls):
            subclass.apply = Layer.apply

    def setup(self, key: jax.Array, x: Any, /) -> Tree:
        """The parameters. `x` has the input's shape and dtype, and holds zeros."""
        return {}

    def forward(self, params: Tree, x: Any, /) -> Any:
        """The output, for a layer that acts the same in training and in inference."""
        # For `super().forward`, where the base has written `apply`.
        for base in type(self).__mro__ if type(self).apply is Layer.apply else ():
            if (apply := vars(base).get("apply", Layer.apply)) is not Layer.apply:
                return apply(self, params, x)[0]
        raise NotImplementedError(f"{type(self).__name__} must define forward(self, params, x)")

    def init(self, seed_or_key: Any = None, example: Any = None) -> Tree:
        """New parameters. `example` is a batch of inputs, needed where a size is `auto`."""
        if seed_or_key is None:
            raise TypeError("init needs a seed or a key: model.init(0), or model.init(0, example)")
        key = as_key(seed_or_key)
        if example is None or isinstance(example, NoExample):
            return self.setup(key, NoExample(self))
        example = opened(self._by_name(example))
        example = self.convert(example if isinstance(example, list) else placeholder(example), None)
        steps = example.x if isinstance(example, Padded) and self.traits.stepwise else example
        params = self.setup(key, placeholder(steps))
        if not self.children():
            output_example(self, params, example)
        return params

    @guarded
    def apply(self, params: Tree, x: Any, *, training: bool = False, key: Key = None) -> tuple[Any, Tree]:
        """The output, and the parameters with their running statistics brought up to date."""
        return self.forward(params, x), params

    def __call__(self, params: Tree, x: Any = None) -> Any:
        """Inference: no randomness, and the statistics are only read."""
        return self.apply(params, x)[0]

    def children(self) -> dict[Any, Layer]:
        """The layers inside this one, in order, each under its key in the parameters."""
        return {}

    def _with_children(self, children: dict[Any, Layer]) -> Self:
        """A copy that holds these layers: each in the field of its name, or else where its forerunner was."""
        fields, old = vars(self)["_fields"], self.children()
        changed = {name: child._as_written for name, child in children.items() if child != old[name]}
        named = {name: new for name, new in changed.items() if fields.get(name) is old[name]._as_written}
        others = {old[name]: new for name, new in changed.items() if name not in named}

        def swapped(value: Any) -> Any:
            if type(value) is tuple:
                return tuple(map(swapped, value))
            return others.get(value, value) if isinstance(value, Layer) else value

        return self._with_fields(**{name: swapped(value) for name, value in fields.items()} | named)

    @property
    def _as_written(self) -> Any:
        """What stands for this layer among a container's arguments."""
        return self

    def split_activation(self) -> tuple[Layer, Activation | None]:
        """This layer without its final activation, and that activation; None where it isn't known."""
        return self, None

    @functools.cached_property
    def traits(self) -> Traits:
        """The declarations that hold. A subclass that changes the computation inherits no shortcut."""
        names = [name for name in Traits._fields if name == "keeps_integers" or self._promises(name)]
        return Traits(**{name: getattr(self, name) for name in names if hasattr(self, name)})

    _parameter_shapes = functools.cached_property(wanted_shapes)

    def check_values(self, x: Any) -> None:
        """Refuses values that compiled code couldn't report, such as an index out of range. Skips tracers."""

    def check_steps(self, params: Tree, x: Any) -> None:
        """For a `stepwise` layer among padded sequences: refuses what would mix their steps after all."""

    def convert(self, x: Any, dtype: DTypeLike | None) -> Any:
        """`x` checked and as arrays, with floats in `dtype`. NumPy arrays stay on the host."""
        self.check_values(x)
        return self._as_arrays(x, dtype)

    def _by_name(self, x: Any, names: Names | None = None) -> Any:
        """A table as the numbers of the columns that this model or a run knows. Other input is left alone."""
        return in_known_order(self, x, names)

    def _fitted_layers(self, x: Any) -> Iterator[tuple[Any, Layer]]:
        """Each part of `x` that reaches a layer with known columns unchanged, and that layer."""
        if self._columns:
            yield x, self

    def _as_arrays(self, x: Any, dtype: DTypeLike | None) -> Any:
        if type(x) is tuple:
            return tuple(self._as_arrays(part, dtype) for part in x)
        if isinstance(x, Padded):
            steps, lengths = cleared(x)
            return Padded(self._as_arrays(steps, dtype), lengths)
        # Integers inside another container are never features.
        is_array = isinstance(x, list) or jax.tree_util.all_leaves([x])
        keep = self.traits.keeps_integers or not is_array
        return map_arrays(lambda leaf: to_dtype(as_array(leaf), dtype, keep), x)


def _calls_forward(cls: type[Layer]) -> bool:
    """Whether the `apply` that a class inherits leads to its `forward`."""
    for base in cls.__mro__:
        if (apply := vars(base).get("apply")) is not None:
            code = inspect.unwrap(apply).__code__
            if (is_called := _reads(code, code.co_varnames[0], "forward")) or "super" not in code.co_names:
                return is_called
    return False


def _reads(code: CodeType, variable: str, attribute: str) -> bool:
    """Whether the code, or a function inside it, holds `variable.attribute`."""
    names = [step.argval for step in dis.get_instructions(code)]
    # Newer Pythons load two variables in one instruction.
    names = [name[-1] if isinstance(name, tuple) and name else name for name in names]
    inner = (one for one in code.co_consts if isinstance(one, CodeType))
    return (variable, attribute) in itertools.pairwise(names) or any(
        _reads(one, variable, attribute) for one in inner
    )


class OnFloats(Layer):
    """A layer to which integers are measurements, such as pixels."""

    keeps_integers = False


class Activated(OnFloats):
    """A layer whose last operation is its `activation` field."""

    def __post_init__(self) -> None:
        activation = vars(self)["activation"]
        if not callable(activation):
            raise TypeError(
                f"{type(self).__name__}: the activation must be a function, but is {activation!r}"
            )

    def split_activation(self) -> tuple[Layer, Activation | None]:
        if not self._promises("split_activation"):
            return self, None
        return self._with_fields(activation=identity), vars(self)["activation"]

    def check_steps(self, params: Tree, x: Any) -> None:
        if treats_steps_apart(vars(self)["activation"]) or x.ndim < 3:
            return
        steps = x.shape[1] + 1, x.shape[1] + 2
        inputs = (jax.ShapeDtypeStruct((len(x), n, *x.shape[2:]), x.dtype) for n in steps)
        whole, part = (trace(self.forward, signature(params).abstract(), x)[0] for x in inputs)
        if any(obstacle.kind in (COMBINES, ORDERS) for obstacle in obstacles(whole, part, steps)):
            raise SizeError(self, "has an activation that mixes time steps, so the padding would count")
