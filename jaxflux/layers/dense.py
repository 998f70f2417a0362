"""Layers that weigh their input's features."""

from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from .. import kernels
from ..activation_functions import identity
from ..arrays import Tree, filled
from ..descriptions import renamed
from ..initialisers import Initialiser, glorot_uniform, ones32
from .base import Activated, Activation
from .sizes import Auto, Size, SizeError, check_input, check_sizes, input_size

__all__ = ["Bilinear", "Dense", "Scale"]


def weight_and_bias(weight: jax.Array, bias_size: int | None) -> Tree:
    """A layer's first parameters: the weight, and zeros as the bias unless `bias_size` is None."""
    weight = jnp.asarray(weight)
    return {"weight": weight} | ({} if bias_size is None else {"bias": filled(bias_size, 0, weight.dtype)})


class Dense(Activated):
    """`activation(x @ weight + bias)`, from `(..., in)` to `(..., out)`.

    `weight` is `(in, out)`, made by `init(key, shape)`, and `bias` is `(out,)`, zero at first.

    >>> layer = jf.Dense(2, 1, jf.relu)
    >>> layer({"weight": np.array([[1.0], [2.0]]), "bias": np.array([0.5])}, [3, 4]).tolist()
    [11.5]
    """

    in_features: Size
    out_features: int
    activation: Activation = identity
    _: KW_ONLY
    bias: bool = True
    initialiser: Initialiser = renamed(default=glorot_uniform, alias="init")

    stepwise = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_sizes(self, "in_features", "out_features")

    def setup(self, key: jax.Array, x: Any) -> Tree:
        weight = self.initialiser(key, (input_size(self.in_features, x), self.out_features))
        return weight_and_bias(weight, self.out_features if self.bias else None)

    def forward(self, params: Tree, x: jax.Array) -> jax.Array:
        check_input(self, x, len(params["weight"]))
        return kernels.affine(x, params["weight"], params["bias"] if self.bias else None, self.activation)


class Bilinear(Activated):
    """`activation(sum_ij x[i] weight[i, j] y[j] + bias)`: `(..., in1)` and `(..., in2)` give `(..., out)`.

    `in_features` is `(in1, in2)`, or one size for both. The input is `(x, y)`, or one array that stands
    for both. `weight` is `(in1, in2, out)` and `bias` is `(out,)`.

    >>> layer = jf.Bilinear((2, 1), 1, bias=False)
    >>> layer({"weight": np.array([[[1.0]], [[2.0]]])}, ([3, 4], [10])).tolist()
    [110.0]
    """

    in_features: Size | tuple[Size, Size]
    out_features: int
    activation: Activation = identity
    _: KW_ONLY
    bias: bool = True
    initialiser: Initialiser = renamed(default=glorot_uniform, alias="init")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_sizes(self, "in_features", "out_features")
        if isinstance(self.in_features, tuple) and len(self.in_features) != 2:
            raise ValueError(f"Bilinear: in_features must be one size or two, but is {self.in_features}")

    def setup(self, key: jax.Array, x: Any) -> Tree:
        in1, in2 = map(input_size, self._pair(self.in_features), self._pair(x))
        # Flux's initialisers read (out, in1, in2) as a kernel of `out` taps; this keeps their spread.
        weight = jnp.moveaxis(self.initialiser(key, (self.out_features, in1, in2)), 0, -1)
        return weight_and_bias(weight, self.out_features if self.bias else None)

    def forward(self, params: Tree, x: Any) -> jax.Array:
        (x, y), weight = self._pair(x), params["weight"]
        check_input(self, x, weight.shape[0])
        check_input(self, y, weight.shape[1])
        if x.shape[:-1] != y.shape[:-1]:
            raise SizeError(self, f"expects inputs with the same batch axes, but got {x.shape} and {y.shape}")
        products = (kernels.affine(x, weight.reshape(len(weight), -1))).reshape(*y.shape, weight.shape[-1])
        total = (products * y[..., None]).sum(-2)
        return self.activation(kernels.add_bias(total, params["bias"] if self.bias else None))

    def _pair(self, value: Any) -> tuple[Any, Any]:
        if type(value) is tuple and len(value) != 2:
            raise SizeError(self, f"expects one input or two, but got {len(value)}")
        return value if type(value) is tuple else (value, value)


class OverLastAxes(Activated):
    """A layer built as `(*shape, activation)` or `(shape, activation)`, where `shape` ends the input's."""

    shape: tuple[Size, ...]
    activation: Activation

    def _take_arguments(self, args: tuple[Any, ...], activation: Activation) -> None:
        if args and callable(args[-1]):
            args, activation = args[:-1], args[-1]
        self.shape = tuple(args[0]) if len(args) == 1 and isinstance(args[0], tuple | list) else args
        self.activation = activation
        check_sizes(self, "shape")
        self.__post_init__()

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args, kwargs = super().arguments()
        return (*args, kwargs.pop("activation")) if "activation" in kwargs else args, kwargs

    @property
    def stepwise(self) -> bool:
        return len(self.shape) == 1

    def _resolved_shape(self, x: Any) -> tuple[int, ...]:
        """`shape`, with each `auto` taken from `x`."""
        if any(isinstance(size, Auto) for size in self.shape) and x.ndim < len(self.shape):
            raise SizeError(self, f"expects at least {len(self.shape)} axes, but got shape {x.shape}")
        from_the_end = enumerate(self.shape, start=-len(self.shape))
        return tuple(x.shape[axis] if isinstance(size, Auto) else size for axis, size in from_the_end)

    def _check_ends_in(self, x: Any, shape: tuple[int, ...]) -> None:
        check_input(self, x, shape[0] if len(shape) == 1 else None)
        if x.shape[-len(shape) :] != shape:
            raise SizeError(self, f"expects an input whose shape ends in {shape}, but got {x.shape}")


def scale_and_shift(x: jax.Array, scale: jax.Array, bias: jax.Array | None) -> jax.Array:
    """`x * scale + bias`, along the last axes of `x`."""
    y = x * jnp.broadcast_to(scale, x.shape)
    return y if bias is None else y + jnp.broadcast_to(bias, x.shape)


class Scale(OverLastAxes):
    """`activation(x * scale + bias)`, element by element, on an input `(..., *shape)`.

    `scale` and `bias` have that shape, and start at one and zero. A size of 1 fits any length.

    >>> layer = jf.Scale(2, jf.relu)
    >>> layer({"scale": np.array([2.0, 3.0]), "bias": np.array([1.0, 1.0])}, [[1, -1]]).tolist()
    [[3.0, 0.0]]
    """

    bias: bool
    initialiser: Initialiser = renamed(default=ones32, alias="init")

    # Type checkers apply an alias only to a constructor that is generated from the fields.
    if TYPE_CHECKING:

        def __init__(
            self,
            *shape: Any,
            activation: Activation = identity,
            bias: bool = True,
            init: Initialiser = ones32,
        ) -> None: ...

    else:

        def __init__(
            self,
            *shape: Any,
            activation: Activation = identity,
            bias: bool = True,
            initialiser: Initialiser = ones32,
        ) -> None:
            self._take_arguments(shape, activation)
            self.bias, self.initialiser = bias, initialiser

    def setup(self, key: jax.Array, x: Any) -> Tree:
        scale = jnp.asarray(self.initialiser(key, self._resolved_shape(x)))
        return {"scale": scale} | ({"bias": filled(scale.shape, 0, scale.dtype)} if self.bias else {})

    def forward(self, params: Tree, x: jax.Array) -> jax.Array:
        check_input(self, x)
        from_the_end = enumerate(params["scale"].shape, start=-params["scale"].ndim)
        self._check_ends_in(x, tuple(x.shape[i] if n == 1 and x.ndim >= -i else n for i, n in from_the_end))
        return self.activation(scale_and_shift(x, params["scale"], params["bias"] if self.bias else None))
