"""Layers that look up a learnt vector for each index."""

import numbers
from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from .. import kernels
from ..arrays import Tree, as_array
from ..descriptions import renamed
from ..initialisers import Initialiser, randn32
from .base import Layer
from .padded import Padded, cleared
from .sizes import Auto, Size, SizeError, check_input, check_sizes, input_size

__all__ = ["Embedding", "EmbeddingBag"]

_REDUCTIONS: dict[str, Callable[..., jax.Array]] = {
    "mean": jnp.mean,
    "sum": jnp.sum,
    "max": jnp.max,
    "min": jnp.min,
}


def _is_index(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.integer)


class _Table(Layer):
    in_size: Size
    out_features: int
    _: KW_ONLY
    initialiser: Initialiser = renamed(default=randn32, alias="init")

    def __post_init__(self) -> None:
        check_sizes(self, "in_size", "out_features")

    def setup(self, key: jax.Array, x: Any) -> Tree:
        if isinstance(self.in_size, Auto) and (isinstance(x, tuple) or _is_index(x)):
            raise SizeError(self, "can't tell the vocabulary's size from indices: give it in place of auto")
        shape = (input_size(self.in_size, x), self.out_features)
        return {"weight": jnp.asarray(self.initialiser(key, shape))}

    def _check_indices(self, x: Any) -> None:
        if (
            isinstance(self.in_size, Auto)
            or isinstance(x, tuple)
            or isinstance(x := as_array(x), jax.core.Tracer)
        ):
            return
        x = np.asarray(x)
        last = self.in_size - 1 if _is_index(x) else 1
        if x.size and (x.min() < 0 or x.max() > last):
            at = tuple(np.argwhere((x < 0) | (x > last))[0].tolist())
            kind = (
                "indices" if _is_index(x) else "integers as indices, and other input as one-hot, with values"
            )
            raise SizeError(self, f"takes {kind} from 0 to {last}, but got {x[at]} at {list(at)}")

    def _look_up(self, weight: jax.Array, x: jax.Array) -> jax.Array:
        check_input(self, x)
        if _is_index(x):
            return kernels.look_up(jnp.asarray(weight), x)
        if x.shape[-1:] != weight.shape[:1]:
            raise SizeError(
                self,
                f"expects integer indices, or one-hot rows of length {len(weight)}, "
                f"but got {x.dtype} of shape {x.shape}",
            )
        return kernels.affine(x.astype(weight.dtype), weight)


class Embedding(_Table):
    """`weight[x]`: from indices `(...)`, which start at 0, to vectors `(..., out)`. `weight` is `(in, out)`.

    Boolean or floating-point input is one-hot, `(..., in)`. The index `padding_idx` gives zeros, so its
    row never learns. An index out of range is an error; under `jax.jit`, which hides it, it gives NaN.

    >>> jf.Embedding(3, 1)({"weight": np.array([[10.0], [20.0], [30.0]])}, [2, 0]).tolist()
    [[30.0], [10.0]]
    """

    _: KW_ONLY
    padding_idx: int | None = None

    stepwise = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.padding_idx is not None and not isinstance(self.in_size, Auto):
            self._check_padding(self.in_size)
            self.padding_idx = int(self.padding_idx)

    def _check_padding(self, size: int) -> None:
        if not (isinstance(self.padding_idx, numbers.Integral) and 0 <= int(self.padding_idx) < size):
            raise ValueError(
                f"Embedding: padding_idx must be from 0 to {size - 1}, but is {self.padding_idx!r}"
            )

    def setup(self, key: jax.Array, x: Any) -> Tree:
        weight = super().setup(key, x)["weight"]
        if self.padding_idx is None:
            return {"weight": weight}
        self._check_padding(len(weight))
        return {"weight": weight.at[self.padding_idx].set(0)}

    def check_values(self, x: Any) -> None:
        for part in x if type(x) is tuple else (x,):
            self._check_indices(cleared(part).x if isinstance(part, Padded) else part)

    def forward(self, params: Tree, x: jax.Array) -> jax.Array:
        weight = params["weight"]
        check_input(self, x)
        if self.padding_idx is None:
            return self._look_up(weight, x)
        if _is_index(x):
            return jnp.where((x == self.padding_idx)[..., None], 0, self._look_up(weight, x))
        return self._look_up(jnp.asarray(weight).at[self.padding_idx].set(0), x)


class EmbeddingBag(_Table):
    """`reduction(weight[bag])`: one vector for each bag of indices. `weight` is `(in, out)`.

    The input is an array `(..., items)` or its one-hot form, which gives `(..., out)`; or a list of bags
    of any lengths, or `(indices, offsets)` where bag `b` starts at `indices[offsets[b]]`, which give
    `(bags, out)`. `reduction` is `"mean"`, `"sum"`, `"max"` or `"min"`, or the NumPy or JAX function of
    that name; for an array it may be any `f(vectors, axis)`. An empty bag gives zeros.

    >>> layer, params = jf.EmbeddingBag(3, 1), {"weight": np.array([[10.0], [20.0], [60.0]])}
    >>> layer(params, [[0, 1], [2]]).tolist(), layer(params, ([0, 1, 2], [0, 2])).tolist()
    ([[15.0], [60.0]], [[15.0], [60.0]])
    """

    reduction: str | Callable[..., jax.Array] = "mean"

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, function in _REDUCTIONS.items():
            if self.reduction in (
                function,
                getattr(np, name),
                {"sum": sum, "max": max, "min": min}.get(name, name),
            ):
                self.reduction = name
        if not callable(self.reduction) and self.reduction not in _REDUCTIONS:
            raise ValueError(
                f"EmbeddingBag: reduction must be one of {list(_REDUCTIONS)} or a function, "
                f"but is {self.reduction!r}"
            )

    def check_values(self, x: Any) -> None:
        x = _with_offsets(x)
        self._check_indices(x[0] if type(x) is tuple else x)
        if type(x) is tuple and len(x) == 2 and not isinstance(x[1], jax.core.Tracer):
            offsets, count = np.asarray(x[1]).astype(np.int64), np.size(x[0])
            if offsets.ndim == 1 and (offsets[:1].any() or (np.diff(offsets, append=count) < 0).any()):
                raise SizeError(
                    self, f"expects offsets that rise from 0 to at most {count}, but got {offsets}"
                )

    def convert(self, x: Any, dtype: DTypeLike | None) -> Any:
        return super().convert(_with_offsets(x), dtype)

    def forward(self, params: Tree, x: Any) -> jax.Array:
        if type(x) is tuple:
            return self._reduce_ragged(params["weight"], x)
        vectors = self._look_up(params["weight"], x)
        if vectors.ndim < 2:
            raise SizeError(self, "expects a bag of indices, but got a single one")
        if not vectors.shape[-2]:
            return vectors.sum(-2)
        return (self.reduction if callable(self.reduction) else _REDUCTIONS[self.reduction])(vectors, axis=-2)

    def _reduce_ragged(self, weight: jax.Array, x: tuple[jax.Array, ...]) -> jax.Array:
        if len(x) != 2 or not all(part.ndim == 1 and _is_index(part) for part in x):
            found = ", ".join(f"{part.dtype} {part.shape}" for part in x)
            raise SizeError(self, f"expects (indices, offsets), two vectors of integers, but got {found}")
        if callable(self.reduction):
            raise SizeError(self, f"reduces bags of different lengths only by one of {list(_REDUCTIONS)}")
        indices, offsets = x
        bag = jnp.searchsorted(offsets, jnp.arange(len(indices)), side="right") - 1
        counts = jnp.diff(offsets, append=len(indices))[:, None]
        reduce = {"max": jax.ops.segment_max, "min": jax.ops.segment_min}.get(
            self.reduction, jax.ops.segment_sum
        )
        y = reduce(self._look_up(weight, indices), bag, len(offsets), indices_are_sorted=True)
        if self.reduction == "mean":
            y = y / jnp.maximum(counts, 1).astype(y.dtype)
        return jnp.where(counts > 0, y, 0)


def _with_offsets(x: Any) -> Any:
    """A list of bags of different lengths as `(indices, offsets)`. Any other input stays as it is."""
    if not (isinstance(x, list) and all(isinstance(bag, list) or np.ndim(bag) for bag in x)):
        return x
    lengths = [len(bag) for bag in x]
    if not any(lengths):
        return np.zeros((len(x), 0), np.int32)
    if len(set(lengths)) == 1:
        return x
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(x))
    xp: Any = jnp if traced else np
    return xp.concatenate([xp.asarray(bag) for bag in x if len(bag)]), np.cumsum([0, *lengths[:-1]])
