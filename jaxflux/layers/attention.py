"""Attention: each query takes a weighted mean of the values."""

import functools
import math
from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import kernels
from ..activation_functions import identity
from ..arrays import Tree, as_array, is_float, to_dtype, widened
from ..descriptions import renamed
from ..initialisers import Initialiser, glorot_uniform
from ..traces.memory import Memory, remembered
from .base import Key, Layer
from .calling import compute_dtype
from .dense import Dense
from .dropout import Dropout
from .padded import Padded, cleared, over_steps, without_lengths
from .sizes import Auto, NoExample, Size, SizeError, check_input, check_sizes, input_size

__all__ = ["MultiHeadAttention", "add_positions", "dot_product_attention", "make_causal_mask"]

_INPUTS = ("query", "key", "value")


def make_causal_mask(x: Any, axis: int = -2) -> jax.Array:
    """The `(time, time)` mask that lets each step of `x`, `(N, time, features)`, see itself and the past.

    >>> jf.make_causal_mask(np.ones((5, 2, 4))).tolist()
    [[True, False], [True, True]]
    """
    return jnp.asarray(np.tri(np.shape(without_lengths(x))[axis], dtype=bool))


def add_positions(x: Any) -> Any:
    """`x` of shape `(N, time, d)` plus a code for each step `t`, so that attention can tell their order.

    Feature `2i` gets `sin(t / 10000^(2i / d))`, and feature `2i + 1` the cosine.

    >>> jf.add_positions(np.zeros((2, 2))).round(1)
    Array([[0. , 1. ],
           [0.8, 0.5]], dtype=float32)
    """
    if isinstance(x, Padded):
        return over_steps(add_positions, x)
    x = jnp.asarray(to_dtype(as_array(x), None, keep_integers=False))
    steps, features = np.ogrid[: x.shape[-2], : x.shape[-1]]
    angles = steps / 10000 ** (features // 2 * 2 / x.shape[-1])
    code = np.where(features % 2, np.cos(angles), np.sin(angles))
    return x + jnp.broadcast_to(code.astype(x.dtype), x.shape)


def dot_product_attention(
    q: Any,
    k: Any,
    v: Any,
    bias: Any = None,
    *,
    mask: Any = None,
    nheads: int = 1,
    causal: bool = False,
    fdrop: Callable[[jax.Array], jax.Array] = identity,
) -> tuple[jax.Array, jax.Array]:
    """`(weights @ v, weights)` with `weights = fdrop(softmax(q @ k.T / sqrt(d) + bias))`, for each head.

    `q` is `(N, queries, nheads * d)`, `k` is `(N, keys, nheads * d)` and `v` is `(N, keys, features)`.
    `bias` and the boolean `mask`, where True means "attend", broadcast to the weights' shape,
    `(N, nheads, queries, keys)`. With `causal`, no step sees a later one. A query that may attend to nothing
    gets weights of zero.

    >>> q, k, v = np.ones((1, 2)), np.ones((3, 2)), np.array([[1.0], [3.0], [50.0]])
    >>> output, weights = jf.dot_product_attention(q, k, v, mask=[True, True, False])
    >>> output.tolist(), weights.tolist()
    ([[2.0]], [[[0.5, 0.5, 0.0]]])
    """
    return _attention(q, k, v, bias, mask, nheads, fdrop, causal)


def _attention(
    q: Any,
    k: Any,
    v: Any,
    bias: Any,
    mask: Any,
    nheads: int,
    fdrop: Callable[[jax.Array], jax.Array],
    is_causal: bool = False,
    gives_weights: bool = True,
) -> tuple[jax.Array, Any]:
    q, k, v = (jnp.asarray(to_dtype(as_array(x), None, keep_integers=False)) for x in (q, k, v))
    dtype = jnp.result_type(q, k, v)
    if problem := _mismatch(q, k, v, nheads):
        raise ValueError(f"attention needs {problem}, but got the shapes {q.shape}, {k.shape} and {v.shape}")
    if is_causal and q.shape[-2] != k.shape[-2]:
        raise ValueError(f"causal=True needs as many queries as keys, not {q.shape[-2]} and {k.shape[-2]}")
    batch, shape = q.shape[:-2], (*q.shape[:-2], nheads, q.shape[-2], k.shape[-2])
    q, k, v = (
        widened(x).reshape(math.prod(batch), x.shape[-2], nheads, x.shape[-1] // nheads) for x in (q, k, v)
    )
    bias, mask = (
        None if array is None else _with_one_batch_axis(_aligned(name, array, shape), batch)
        for name, array in (("bias", bias), ("mask", mask))
    )
    y: Any = kernels.attend(q, k, v, mask, is_causal) if bias is None and fdrop is identity else None
    weights = None
    # Beside an output from one kernel, the compiler drops the weights unless the caller uses them.
    if y is None or gives_weights:
        weights = fdrop(kernels.attention_weights(q, k, bias, mask, is_causal).reshape(shape))
        y = kernels.weigh_values(weights.reshape(v.shape[0], *shape[-3:]), v) if y is None else y
        weights = weights.astype(dtype)
    if is_causal and bias is None and mask is None and fdrop is identity:
        y = remembered(y, Memory(_empty_cache, _attend_to_cache), (), (q, k, v))
    return y.reshape(*batch, shape[-2], nheads * v.shape[-1]).astype(dtype), weights


def _heads_as_rows(x: jax.Array) -> jax.Array:
    """The cache's layout: each head's steps lie together. XLA would transpose any other at each step."""
    return x.swapaxes(1, 2).reshape(-1, x.shape[1], 1, x.shape[3])


def _empty_cache(_: Tree, sequences: Tree) -> Tree:
    return [_heads_as_rows(jnp.zeros(x.shape, x.dtype)) for x in sequences[1:]]


def _attend_to_cache(cache: Tree, position: Any, _: Tree, pieces: Tree) -> tuple[jax.Array, Tree]:
    """Adds the new keys and values to the cache, and lets each new query see those up to its own step."""
    (rows, steps, heads, _), (q, *new) = pieces[0].shape, map(_heads_as_rows, pieces)
    k, v = (jax.lax.dynamic_update_slice_in_dim(old, x, position, 1) for old, x in zip(cache, new))
    is_seen = jnp.arange(k.shape[1])[None] <= position + jnp.arange(steps)[:, None]
    y = kernels.weigh_values(kernels.attention_weights(q, k, None, is_seen, False), v)
    return y.reshape(rows, heads, steps, -1).swapaxes(1, 2), [k, v]


def _with_one_batch_axis(array: jax.Array, batch: tuple[int, ...]) -> jax.Array:
    rest = array.shape[-3:]
    if math.prod(array.shape[:-3]) == 1:
        return array.reshape(1, *rest)
    return jnp.broadcast_to(array, (*batch, *rest)).reshape(math.prod(batch), *rest)


def _mismatch(q: jax.Array, k: jax.Array, v: jax.Array, nheads: int) -> str | None:
    if min(q.ndim, k.ndim, v.ndim) < 2 or not q.shape[:-2] == k.shape[:-2] == v.shape[:-2]:
        return "queries, keys and values with the axes (batch, time, features) and one batch size"
    if k.shape[-2] != v.shape[-2]:
        return "as many keys as values"
    if q.shape[-1] != k.shape[-1]:
        return "as many features in a query as in a key"
    if nheads < 1 or q.shape[-1] % nheads or v.shape[-1] % nheads:
        return f"features that divide into {nheads} heads"
    return None


def _aligned(name: str, array: Any, shape: tuple[int, ...]) -> jax.Array:
    """The mask or the bias, checked, and with as many axes as the weights."""
    array = jnp.asarray(array)
    if not (array.dtype == bool if name == "mask" else is_float(array)):
        raise TypeError(
            f"attention takes a boolean mask and a floating-point bias, but the {name} is {array.dtype}"
        )
    if name == "mask" and array.ndim == 3 < len(shape) and len(array) > 1:
        raise ValueError(
            f"the first axis of a mask of shape {array.shape} could be samples or heads: "
            "pass mask[:, None] for one a sample, or mask[None] for one a head"
        )
    if array.ndim > len(shape) or any(got not in (1, n) for got, n in zip(array.shape[::-1], shape[::-1])):
        raise ValueError(
            f"the {name} must broadcast to (batch, heads, queries, keys) = {shape}, "
            f"but has shape {array.shape}"
        )
    return jnp.expand_dims(array, range(len(shape) - array.ndim))


class MultiHeadAttention(Layer):
    """`output(dot_product_attention(query(q), key(k), value(v)))`, where those four are `Dense` layers.

    `in_features` is one size or `(q, k, v)`, `inner_features` one size or `(qk, v)` over all heads, and
    both it and `out_features` default to the query's size. The input is `x`, `(q, kv)`, `(q, k, v)` or
    `(q, k, v, bias)`, each sequence `(N, time, features)` or `Padded`. A boolean mask comes last in that
    tuple, or as `mask=` in a call. The result is `(output, weights)`, of shapes `(N, queries, out)` and
    `(N, nheads, queries, keys)`; `return_weights=False` gives the output alone, for a `Chain`. With
    `causal`, no step sees a later one. In training, weights drop out with probability `dropout_prob`.

    >>> layer = jf.MultiHeadAttention(8, nheads=2, causal=True)
    >>> output, weights = layer(layer.init(0), np.ones((5, 2, 8)))
    >>> output.shape, weights[0, 0].tolist()
    ((5, 2, 8), [[1.0, 0.0], [0.5, 0.5]])
    """

    in_features: Size | tuple[Size, Size, Size]
    inner_features: int | tuple[int, int] | None = None
    out_features: int | None = None
    _: KW_ONLY
    nheads: int = 8
    bias: bool = False
    initialiser: Initialiser = renamed(default=glorot_uniform, alias="init")
    dropout_prob: float = 0.0
    causal: bool = False
    return_weights: bool = True

    def __post_init__(self) -> None:
        given = [name for name in ("inner_features", "out_features") if getattr(self, name) is not None]
        check_sizes(self, "in_features", "nheads", *given)
        if len(_each(self.in_features, 3)) != 3 or len(inner := _each(self.inner_features, 2)) != 2:
            raise ValueError("MultiHeadAttention takes the sizes in or (q, k, v), inner or (qk, v), and out")
        if not 0 <= self.dropout_prob <= 1:
            raise ValueError(
                f"MultiHeadAttention: dropout_prob must be in [0, 1], but is {self.dropout_prob}"
            )
        if any(isinstance(size, Auto) for size in inner):
            raise ValueError("MultiHeadAttention: leave inner_features out to take it from the input")
        self._inner_sizes(_each(self.in_features, 3)[0])

    def _inner_sizes(self, query_size: Any) -> tuple[Any, ...]:
        sizes = _each(self.inner_features or query_size, 2)
        for size in sizes:
            if not isinstance(size, Auto) and size % self.nheads:
                raise ValueError(
                    f"MultiHeadAttention: {size} features don't divide into nheads={self.nheads}"
                )
        return sizes

    def setup(self, key: jax.Array, x: Any) -> Tree:
        examples = (x,) * 3 if isinstance(x, NoExample) else without_lengths(self._unpack(x)[0])
        q, k, v = map(input_size, _each(self.in_features, 3), examples)
        qk, inner = self._inner_sizes(q)
        sizes = {
            "query": (q, qk),
            "key": (k, qk),
            "value": (v, inner),
            "output": (inner, self.out_features or q),
        }
        return {
            name: Dense(*sizes[name], bias=self.bias, init=self.initialiser).setup(key, None)
            for name, key in zip(sizes, kernels.split(key, 4))
        }

    def apply(self, params: Tree, x: Any, *, training: bool = False, key: Key = None) -> tuple[Any, Tree]:
        sequences, bias, mask = self._unpack(x)

        def project(name: str, x: jax.Array) -> jax.Array:
            check_input(self, x, len(params[name]["weight"]))
            x = to_dtype(x, compute_dtype(params), keep_integers=False)
            return kernels.affine(x, params[name]["weight"], params[name]["bias"] if self.bias else None)

        def dropout(weights: jax.Array) -> jax.Array:
            return Dropout(self.dropout_prob).apply({}, weights, training=training, key=key)[0]

        drop = dropout if training and self.dropout_prob else identity
        q, k, v = map(project, _INPUTS, without_lengths(sequences))
        try:
            mask = self._mask(mask, sequences, q, k)
            y, weights = _attention(q, k, v, bias, mask, self.nheads, drop, self.causal, self.return_weights)
        except ValueError as error:
            raise SizeError(self, f"can't take this input: {error}") from None
        output: Any = project("output", y)
        if isinstance(sequences[0], Padded):
            output = cleared(Padded(output, sequences[0].lengths))
        return ((output, weights) if self.return_weights else output), params

    def __call__(self, params: Tree, x: Any = None, *, mask: Any = None) -> Any:
        return super().__call__(params, x if mask is None else (*_each(x, 1), _as_mask(mask)))

    def _unpack(self, x: Any) -> tuple[tuple[Any, Any, Any], Any, Any]:
        """The three sequences, the bias and the mask."""
        parts = list(_each(x, 1))
        mask = parts.pop() if len(parts) > 1 and getattr(parts[-1], "dtype", None) == np.bool_ else None
        if not 1 <= len(parts) <= 4:
            raise SizeError(
                self, f"expects x, (q, kv), (q, k, v) or (q, k, v, bias), but got {len(parts)} inputs"
            )
        bias = parts.pop() if len(parts) == 4 else None
        return (parts[0], parts[min(1, len(parts) - 1)], parts[-1]), bias, mask

    def _mask(self, given: Any, sequences: tuple[Any, ...], q: jax.Array, k: jax.Array) -> jax.Array | None:
        """Where the given mask and the sequences' lengths allow attention."""
        if min(q.ndim, k.ndim) < 2:
            return None  # _attention names the fault.
        masks = [] if given is None else [given]
        for sequence, other_axis in zip(sequences, (-1, -2, -2)):
            if isinstance(sequence, Padded):
                masks.append(jnp.expand_dims(sequence.mask, (-3, other_axis)))
        shape = (*q.shape[:-2], self.nheads, q.shape[-2], k.shape[-2])
        return (
            functools.reduce(jnp.logical_and, [_aligned("mask", m, shape) for m in masks]) if masks else None
        )


def _as_mask(mask: Any) -> Any:
    if (mask := as_array(mask)).dtype != bool:
        raise TypeError(f"the mask must be boolean, with True for 'attend', but is {mask.dtype}")
    return mask


def _each(value: Any, count: int) -> tuple[Any, ...]:
    """A tuple as it is, or one value `count` times."""
    return value if type(value) is tuple else (value,) * count
