"""Lets a max-pool go ahead of the bias and the activation of the convolution before it.

Those then see fewer numbers, and outputs that no window reads aren't computed. The convolution notes how it
made its result, and the pool looks that up. XLA drops whichever form goes unused.
"""

import weakref
from collections.abc import Callable
from typing import NamedTuple

import jax

from ..activation_functions import elu, identity, leakyrelu, relu, sigmoid, tanh
from .layout import Activation

_RISING = (elu, identity, leakyrelu, relu, sigmoid, tanh)


class Origin(NamedTuple):
    """A result is `finish(raw(its size in space))`. `finish` keeps the order within each channel."""

    raw: Callable[[tuple[int, ...]], jax.Array]
    finish: Activation


_origins: dict[int, Origin] = {}


def note_origin(y: jax.Array, origin: Origin, activation: Activation) -> None:
    if isinstance(y, jax.core.Tracer) and any(activation is function for function in _RISING):
        _origins[id(y)] = origin
        weakref.finalize(y, _origins.pop, id(y), None)


def origin_of(y: jax.Array) -> Origin | None:
    return _origins.get(id(y))
