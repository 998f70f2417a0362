"""Sequences of different lengths in one array, and how their lengths travel through a model."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from ..arrays import as_array, is_float, to_dtype, widened

__all__ = ["Padded", "last_step", "mean_over_time", "pad_sequences"]

_NOT_AN_ARRAY = (
    "Padded sequences are not an array, because the padding must not count. Use jf.last_step or "
    "jf.mean_over_time, join or scale them with jf.add, jf.multiply or jf.vcat, make an activation a layer "
    "of the Chain or a field of the Composite, or work with their .x, .lengths and .mask"
)


class Padded(NamedTuple):
    """Sequences `x` of shape `(N, time, ...)`, of which sample `i` has only `lengths[i]` real steps.

    What the padding holds changes nothing. A `Chain` hands the lengths from layer to layer until
    `last_step` or `mean_over_time` uses them up, and a layer that would mix padding in is refused.
    A model's output is a plain array, with zeros past each length.

    >>> model = jf.LSTM(1, 1)
    >>> outputs = model(model.init(0), jf.Padded(np.ones((2, 3, 1)), [3, 1]))
    >>> (outputs[..., 0] != 0).tolist()
    [[True, True, True], [True, False, False]]
    """

    x: Any
    lengths: Any

    @property
    def mask(self) -> Any:
        """`(N, time)`: True at the real steps."""
        return _real_steps(self, jnp if isinstance(self.lengths, jax.Array) else np)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(_NOT_AN_ARRAY)

    # A tuple would join, repeat or stack itself here.
    __add__ = __mul__ = __rmul__ = __array__ = _refuse  # type: ignore[misc]
    __radd__ = __sub__ = __rsub__ = __truediv__ = __rtruediv__ = __pow__ = __neg__ = _refuse  # type: ignore[misc]

    def __matmul__(self, matrix: Any) -> Padded:
        if np.ndim(matrix) != 2 or np.ndim(self.x) < np.ndim(self.lengths) + 2:
            self._refuse()
        return over_steps(lambda x: x @ matrix, self)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"Padded has no {name!r}. {_NOT_AN_ARRAY}")

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, int):
            raise TypeError(f"{_NOT_AN_ARRAY}. To take some rows: jax.tree.map(lambda a: a[rows], padded)")
        return tuple.__getitem__(self, index)


def pad_sequences(sequences: Any) -> Padded:
    """`N` sequences, each `(its length, ...)`, filled up with zeros to `(N, longest, ...)`.

    >>> padded = jf.pad_sequences([[7, 8, 9], [5]])
    >>> padded.x.tolist(), padded.lengths.tolist()
    ([[7, 8, 9], [5, 0, 0]], [3, 1])
    """
    arrays = [np.asarray(as_array(sequence)) for sequence in sequences]
    lengths = np.array([len(array) for array in arrays], np.int32)
    filled = [array for array in arrays if len(array)]
    if len(shapes := {array.shape[1:] for array in filled}) != 1:
        raise ValueError(f"pad_sequences needs steps of one shape, but got {sorted(shapes) or 'no steps'}")
    steps = np.concatenate(filled)
    padded = Padded(np.zeros((len(arrays), lengths.max(), *steps.shape[1:]), steps.dtype), lengths)
    padded.x[_real_steps(padded, np)] = steps
    return padded


def last_step(x: Any) -> jax.Array:
    """Each sequence's last real step, from `(N, time, features)` to `(N, features)`; zeros if it has none.

    >>> jf.last_step(jf.pad_sequences([[[7], [8], [9]], [[5]]])).tolist()
    [[9], [5]]
    """
    if not isinstance(x, Padded):
        return _sequences("last_step", x)[..., -1, :]
    steps, lengths = cleared(x)
    last = jnp.clip(lengths - 1, 0, steps.shape[lengths.ndim] - 1)
    return jnp.take_along_axis(steps, aligned(last, steps), lengths.ndim).squeeze(lengths.ndim)


def mean_over_time(x: Any) -> jax.Array:
    """The mean of each sequence's real steps, from `(N, time, features)` to `(N, features)`.

    >>> jf.mean_over_time(jf.pad_sequences([[[7], [8], [9]], [[5]]])).tolist()
    [[8.0], [5.0]]
    """
    if not isinstance(x, Padded):
        return _sequences("mean_over_time", x).mean(-2)
    steps, lengths = x = cleared(x)
    total = jnp.sum(widened(steps), lengths.ndim)
    mean = total / aligned(jnp.maximum(x.mask.sum(-1), 1), total)
    return mean.astype(steps.dtype) if is_float(steps) else mean


def _sequences(caller: str, x: Any) -> jax.Array:
    if isinstance(x, tuple):
        raise TypeError(
            f"{caller} expects sequences, but got a tuple: leave out the layer's return_state=True, "
            "or give attention return_weights=False"
        )
    if (x := jnp.asarray(to_dtype(as_array(x), None, True))).ndim not in (2, 3):
        raise ValueError(f"{caller} expects the axes (batch, time, features), but got shape {x.shape}")
    return x


def aligned(array: Any, like: Any) -> Any:
    """`array` with axes of size 1 appended, so that it broadcasts against the leading axes of `like`."""
    return array.reshape(array.shape + (1,) * (like.ndim - array.ndim))


def _real_steps(padded: Padded, xp: Any) -> Any:
    lengths = xp.asarray(padded.lengths)
    shape = np.shape(padded.x)[: lengths.ndim + 1]
    return xp.broadcast_to(xp.arange(shape[-1]), shape) < lengths[..., None]


def cleared(padded: Padded) -> Padded:
    """`padded` checked, and with zeros as its padding. NumPy arrays stay on the host."""
    x, lengths = map(as_array, padded)
    if not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise TypeError(f"Padded: the lengths must be integers, but are {lengths.dtype}")
    if lengths.ndim > 1 or x.ndim <= lengths.ndim or x.shape[: lengths.ndim] != lengths.shape:
        raise ValueError(
            f"Padded takes sequences (N, time, ...) and lengths (N,), but got {x.shape} and {lengths.shape}"
        )
    if not isinstance(lengths, jax.core.Tracer):
        values, steps = np.asarray(lengths).ravel(), x.shape[lengths.ndim]
        if len(wrong := np.flatnonzero((values < 0) | (values > steps))):
            raise ValueError(
                f"Padded: sequence {wrong[0]} has the length {values[wrong[0]]}, outside 0 to {steps}"
            )
    xp = np if isinstance(x, np.ndarray) and not isinstance(lengths, jax.core.Tracer) else jnp
    lengths = xp.asarray(lengths, np.int32)
    mask = _real_steps(Padded(x, lengths), xp)
    return Padded(xp.where(aligned(mask, x), x, xp.zeros((), x.dtype)), lengths)


def over_steps(function: Callable[..., Any], *inputs: Padded) -> Padded:
    """`function` of the padded arrays, for a function that treats each step by itself."""
    inputs = tuple(map(cleared, inputs))
    lengths = functools.reduce(jnp.maximum, (padded.lengths for padded in inputs))
    return cleared(Padded(function(*(padded.x for padded in inputs)), lengths))


@contextlib.contextmanager
def explaining_padded() -> Iterator[None]:
    """Round a user's code: gives the remedy where a function of JAX's refuses a `Padded`."""
    try:
        yield
    except TypeError as error:
        if repr(Padded) not in str(error):
            raise
        raise TypeError(_NOT_AN_ARRAY) from error


def without_lengths(tree: Any) -> Any:
    """`tree` with each `Padded` replaced by its array."""
    return jax.tree.map(lambda node: node.x if _is_padded(node) else node, tree, is_leaf=_is_padded)


def all_padded(tree: Any) -> list[Padded]:
    """Each `Padded` in `tree`."""
    return list(filter(_is_padded, jax.tree.leaves(tree, is_leaf=_is_padded)))


def _is_padded(node: Any) -> bool:
    return isinstance(node, Padded)
