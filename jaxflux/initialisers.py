"""Flux's weight initialisers. Each is `init(key, shape)`, and gives float32.

A matrix is `(in, out)` and a kernel `(*kernel, in, out)`. Called with keywords alone, as in
`glorot_uniform(gain=2)`, an initialiser gives the initialiser with those settings.
"""

import functools
import inspect
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, Protocol, overload

import jax
import jax.numpy as jnp
import numpy as np

from . import kernels
from .arrays import as_key, filled
from .descriptions import Description, is_builtin
from .runtime.eager import run_whole

__all__ = [
    "glorot_normal",
    "glorot_uniform",
    "identity_init",
    "kaiming_normal",
    "kaiming_uniform",
    "lecun_normal",
    "ones32",
    "orthogonal",
    "rand32",
    "randn32",
    "sparse_init",
    "truncated_normal",
    "zeros32",
]

Shape = tuple[int, ...]

_SHARED_LENGTH = 2**18


# mypy would let a field of a `Callable` type, under its alias `init`, hide the method `Layer.init`.
class Initialiser(Protocol):
    """Any function that makes an array from a key and a shape."""

    def __call__(self, key: jax.Array, shape: Shape, /) -> Any: ...


class _WithSettings[**Settings](Protocol):
    """One of Flux's initialisers, as a type checker sees it."""

    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, key: Any, shape: int | Sequence[int], *args: Settings.args, **settings: Settings.kwargs
    ) -> jax.Array: ...
    @overload
    def __call__(self, *args: Settings.args, **settings: Settings.kwargs) -> Initialiser: ...


def _initialiser[**Settings](
    draw: Callable[Concatenate[jax.Array, Shape, Settings], Any],
) -> _WithSettings[Settings]:
    """Lets `draw` take a seed for a key and a number for a shape, or its keywords alone."""

    @functools.wraps(draw)
    def initialiser(key: Any = None, shape: Any = None, **settings: Any) -> Any:
        if key is None and shape is None:
            inspect.signature(draw).bind(key, shape, **settings)
            return functools.partial(initialiser, **settings) if settings else initialiser
        if key is None or shape is None:
            raise TypeError(f"{draw.__name__} takes a key and a shape, as in {draw.__name__}(0, (3, 4))")
        sizes = tuple(map(operator.index, shape if np.ndim(shape) else (shape,)))
        if min(sizes, default=0) < 0:
            raise ValueError(f"{draw.__name__}: the shape {sizes} has a negative size")
        settings = {name: _plain_number(value) for name, value in settings.items()}
        # Compiled even under `disable_jit`, so that a seed gives the same bits there.
        with jax.disable_jit(False):
            values = draw(as_key(key), sizes, **settings)  # type: ignore[call-arg]
        is_ready = isinstance(values, np.ndarray | np.generic)
        return (
            jax.device_put(np.asarray(values, np.float32)) if is_ready else jnp.asarray(values, jnp.float32)
        )

    return initialiser  # type: ignore[return-value]


def _plain_number(value: Any) -> Any:
    """A scalar of NumPy or JAX as Python's, so that a scale isn't computed in a narrow type."""
    is_scalar = getattr(value, "shape", None) == () and not isinstance(value, jax.core.Tracer)
    return value.item() if is_scalar else value


def _fans(shape: Shape) -> tuple[int, int]:
    """How many inputs feed an output, and how many outputs an input feeds."""
    *kernel, inputs, outputs = (1,) * (2 - len(shape)) + shape
    return max(math.prod(kernel) * inputs, 1), max(math.prod(kernel) * outputs, 1)


def _sample(sampler: str, key: jax.Array, shape: Shape, *bounds: Any) -> Any:
    """The numbers of that function of `jax.random`, without compiling it again for each shape.

    That takes far longer than drawing spare numbers, and JAX's default generator starts alike at any length.
    They come as a NumPy array if they can, so that scaling them compiles nothing either.
    """
    size = math.prod(shape)
    if jax.random.key_impl(key) == "threefry2x32" and jax.threefry_partitionable.value:
        length = max(_SHARED_LENGTH, 1 << (size - 1).bit_length())
        limits = [np.float32(bound) if isinstance(bound, float) else bound for bound in bounds]
        if (values := run_whole(_Draw(sampler, length), key, limits)) is not NotImplemented:
            return np.asarray(values)[:size].reshape(shape).copy()
    return _Draw(sampler, size)(key, bounds).reshape(shape)


class _Draw(Description, builtin=True):
    sampler: str
    length: int

    def __call__(self, key: jax.Array, bounds: Any) -> jax.Array:
        return getattr(jax.random, self.sampler)(key, *bounds, shape=(self.length,), dtype=jnp.float32)


def _in_one_program[Draw: Callable[..., Any]](draw: Draw) -> Draw:
    """For a draw of many operations, each of which JAX would compile by itself."""

    @functools.wraps(draw)
    def whole(key: jax.Array, shape: Shape, **settings: Any) -> Any:
        call = _Call(draw.__name__, shape, tuple(settings.items()))
        found = run_whole(call, key) if is_builtin(call) else NotImplemented
        return draw(key, shape, **settings) if found is NotImplemented else found

    return whole  # type: ignore[return-value]


class _Call(Description, builtin=True):
    initialiser: str
    shape: Shape
    settings: tuple[tuple[str, Any], ...]

    def __call__(self, key: jax.Array) -> jax.Array:
        return inspect.unwrap(globals()[self.initialiser])(key, self.shape, **dict(self.settings))


def _uniform(key: jax.Array, shape: Shape, bound: float) -> jax.Array:
    return kernels.uniform(key, shape, abs(bound), is_signed=True)


@_initialiser
def glorot_uniform(key: jax.Array, shape: Shape, *, gain: float = 1.0) -> jax.Array:
    """Uniform within `±gain * sqrt(6 / (fan_in + fan_out))`. Most layers start with this.

    >>> bool(abs(jf.glorot_uniform(0, (20, 4))).max() <= 0.5)
    True
    >>> jf.Dense(2, 3, init=jf.glorot_uniform(gain=2))
    Dense(2, 3, init=partial(glorot_uniform, gain=2))
    """
    return _uniform(key, shape, gain * math.sqrt(6 / sum(_fans(shape))))


@_initialiser
def glorot_normal(key: jax.Array, shape: Shape, *, gain: float = 1.0) -> jax.Array:
    """Normal with standard deviation `gain * sqrt(2 / (fan_in + fan_out))`.

    >>> print(f"{jf.glorot_normal(0, (150, 50)).std():.2f}")
    0.10
    """
    return _sample("normal", key, shape) * (gain * math.sqrt(2 / sum(_fans(shape))))


@_initialiser
def kaiming_uniform(key: jax.Array, shape: Shape, *, gain: float = math.sqrt(2)) -> jax.Array:
    """Uniform within `±gain * sqrt(3 / fan_in)`.

    >>> bool(abs(jf.kaiming_uniform(0, (24, 4))).max() <= 0.5)
    True
    """
    return _uniform(key, shape, gain * math.sqrt(3 / _fans(shape)[0]))


@_initialiser
def kaiming_normal(key: jax.Array, shape: Shape, *, gain: float = math.sqrt(2)) -> jax.Array:
    """Normal with standard deviation `gain / sqrt(fan_in)`.

    >>> print(f"{jf.kaiming_normal(0, (200, 50)).std():.2f}")
    0.10
    """
    return _sample("normal", key, shape) * (gain / math.sqrt(_fans(shape)[0]))


@_initialiser
def truncated_normal(
    key: jax.Array, shape: Shape, *, mean: float = 0.0, std: float = 1.0, lo: float = -2.0, hi: float = 2.0
) -> jax.Array:
    """Normal with this `mean` and `std`, cut to the values in `[lo, hi]`. The bounds don't scale with `std`.

    >>> bool(jf.truncated_normal(0, (100,), lo=0).min() >= 0)
    True
    """
    if not (std > 0 and lo < hi):
        raise ValueError(f"truncated_normal needs std > 0 and lo < hi, but got {std=}, {lo=} and {hi=}")
    standard = _sample("truncated_normal", key, shape, (lo - mean) / std, (hi - mean) / std)
    return (mean + std * standard).clip(lo, hi)


@_initialiser
def lecun_normal(key: jax.Array, shape: Shape, *, gain: float = 1.0) -> jax.Array:
    """`truncated_normal` with `std = gain / sqrt(fan_in)`.

    >>> print(f"{jf.lecun_normal(0, (100, 50)).std():.2f}")
    0.10
    """
    return truncated_normal(key, shape, std=gain / math.sqrt(_fans(shape)[0]))


@_initialiser
@_in_one_program
def orthogonal(key: jax.Array, shape: Shape, *, gain: float = 1.0) -> jax.Array:
    """`gain` times a random matrix with orthonormal columns, or rows if those are fewer.

    A kernel counts as the matrix `(prod(shape[:-1]), shape[-1])`, and a vector as one column.

    >>> weight = jf.orthogonal(0, (5, 3))
    >>> np.allclose(np.dot(weight.T, weight), np.eye(3), atol=1e-5)
    True
    """
    matrix = shape if len(shape) > 1 else (math.prod(shape), 1)
    return jax.nn.initializers.orthogonal(gain)(key, matrix, jnp.float32).reshape(shape)


@_initialiser
@_in_one_program
def sparse_init(key: jax.Array, shape: Shape, *, sparsity: float, std: float = 0.01) -> jax.Array:
    """A normal `(in, out)` matrix in which each input has `ceil(sparsity * out)` zeros, at random places.

    >>> (jf.sparse_init(0, (3, 10), sparsity=0.2) == 0).sum(axis=1).tolist()
    [2, 2, 2]
    """
    if len(shape) != 2 or not 0 <= sparsity <= 1:
        raise ValueError(f"sparse_init needs a matrix and 0 <= sparsity <= 1, but got {shape=}, {sparsity=}")
    value_key, place_key = jax.random.split(key)
    weight = (std * randn32(value_key, shape)).at[:, : math.ceil(sparsity * shape[1])].set(0)
    return jax.random.permutation(place_key, weight, axis=1, independent=True)


@_initialiser
@_in_one_program
def identity_init(key: jax.Array, shape: Shape, *, gain: float = 1.0, shift: int | Shape = 0) -> jax.Array:
    """The weights with which a Dense or Conv layer gives `gain * x`. A vector, such as a bias, is zero.

    `shift` rolls the result: a tuple along the leading axes, and a number along a matrix's outputs or a
    kernel's first axis.

    >>> jf.identity_init(0, (2, 3), shift=1).tolist()
    [[0.0, 1.0, 0.0], [0.0, 0.0, 1.0]]
    """
    weight = jnp.zeros(shape, jnp.float32)
    if len(shape) < 2:
        return weight
    centre = tuple((size - 1) // 2 for size in shape[:-2])
    weight = weight.at[centre].set(gain * jnp.eye(shape[-2], shape[-1], dtype=jnp.float32))
    if isinstance(shift, tuple | list):
        return jnp.roll(weight, shift, axis=tuple(range(len(shift))))
    return jnp.roll(weight, shift, axis=1 if len(shape) == 2 else 0)


@_initialiser
def ones32(key: jax.Array, shape: Shape) -> jax.Array:
    """Ones.

    >>> jf.ones32(0, (2,)).tolist()
    [1.0, 1.0]
    """
    return filled(shape, 1)


@_initialiser
def zeros32(key: jax.Array, shape: Shape) -> jax.Array:
    """Zeros.

    >>> jf.zeros32(0, (2,)).tolist()
    [0.0, 0.0]
    """
    return filled(shape, 0)


@_initialiser
def rand32(key: jax.Array, shape: Shape) -> jax.Array:
    """Uniform in `[0, 1)`.

    >>> print(f"{jf.rand32(0, (100, 50)).mean():.1f}")
    0.5
    """
    return kernels.uniform(key, shape, 1.0, is_signed=False)


@_initialiser
def randn32(key: jax.Array, shape: Shape) -> jax.Array:
    """Normal with mean 0 and standard deviation 1.

    >>> print(f"{jf.randn32(0, (100, 50)).std():.1f}")
    1.0
    """
    return _sample("normal", key, shape)
