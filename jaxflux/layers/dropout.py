"""Layers that drop random values in training, and do nothing in inference."""

import numbers
from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import kernels
from ..arrays import Tree
from .base import Key, OnFloats
from .nesting import label
from .sizes import SizeError, check_input

__all__ = ["AlphaDropout", "Dropout"]

_SELU_AT_MINUS_INFINITY = -1.7580993408473766


class _Dropout(OnFloats):
    p: float
    _: KW_ONLY
    active: bool | None = None

    stepwise = True

    def __post_init__(self) -> None:
        if not (isinstance(self.p, numbers.Real) and 0 <= self.p <= 1):
            raise ValueError(f"{type(self).__name__}: p must be a probability from 0 to 1, but is {self.p!r}")
        self.p = float(self.p)

    def apply(self, params: Tree, x: Any, *, training: bool = False, key: Key = None) -> tuple[Any, Tree]:
        check_input(self, x)
        shape = self._mask_shape(x)
        if self.p == 0 or self.active is False or not (training or (self.active and key is not None)):
            return x, params
        if key is None:
            raise ValueError(
                f"{label(self)} needs a random key in training: "
                "model.apply(params, x, training=True, key=jax.random.key(0)), with a new key at each step"
            )
        if self.p == 1:
            return jnp.zeros_like(x), params
        # In float32 whatever JAX allows, so that a key always gives the same mask.
        keep = kernels.bernoulli(key, np.float32(1 - self.p), shape)
        return self._drop(x, jnp.broadcast_to(keep, x.shape)), params

    def _mask_shape(self, x: jax.Array) -> tuple[int, ...]:
        return x.shape

    def _drop(self, x: jax.Array, keep: jax.Array) -> jax.Array:
        raise NotImplementedError


class Dropout(_Dropout):
    """In training, each value becomes 0 with probability `p`, and otherwise `x / (1 - p)`. Any shape.

    The mask varies along `axis` alone, where that is given: `axis=(0, -1)` drops whole channels of each
    image. `active=False` switches the layer off. With `active=True` it also drops in inference whenever
    `apply` gets a key, for Monte Carlo estimates.

    >>> y, _ = jf.Dropout(0.5).apply({}, np.ones(100), training=True, key=jax.random.key(0))
    >>> np.unique(y).tolist(), jf.Dropout(0.5)({}, [1, 2]).tolist()
    ([0.0, 2.0], [1.0, 2.0])
    """

    _: KW_ONLY
    axis: int | tuple[int, ...] | None = None

    def _mask_shape(self, x: jax.Array) -> tuple[int, ...]:
        if self.axis is None:
            return x.shape
        try:
            axes = np.lib.array_utils.normalize_axis_tuple(self.axis, x.ndim)
        except ValueError as error:
            raise SizeError(self, f"can't take an input of shape {x.shape}: {error}") from None
        return tuple(size if axis in axes else 1 for axis, size in enumerate(x.shape))

    def _drop(self, x: jax.Array, keep: jax.Array) -> jax.Array:
        return jnp.where(keep, x * (1 / (1 - self.p)), 0)


class AlphaDropout(_Dropout):
    """Dropout for `selu` networks, which keeps a mean of 0 and a variance of 1. Any shape.

    In training, each value becomes `a = selu(-inf)` with probability `p`, and the result `z` becomes
    `(z - p * a) / sqrt((1 - p) * (1 + p * a**2))`. `active` is as in `Dropout`.

    >>> x = jax.random.normal(jax.random.key(0), (100_000,))
    >>> y, _ = jf.AlphaDropout(0.2).apply({}, x, training=True, key=jax.random.key(1))
    >>> round(float(y.std()), 1)
    1.0
    """

    def _drop(self, x: jax.Array, keep: jax.Array) -> jax.Array:
        p, a = self.p, _SELU_AT_MINUS_INFINITY
        return (jnp.where(keep, x, a) - p * a) * ((1 - p) * (1 + p * a**2)) ** -0.5
