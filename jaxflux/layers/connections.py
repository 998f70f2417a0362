"""The functions that join the outputs of several layers, and how a container calls them."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..descriptions import by_value
from .base import Layer
from .calling import in_float32, in_shortest_float
from .nesting import Name
from .padded import Padded, over_steps
from .sizes import SizeError

__all__ = ["add", "multiply", "subtract", "vcat"]

Run = Callable[[Name, Any], Any]


def _on_steps[**Inputs](function: Callable[Inputs, jax.Array]) -> Callable[Inputs, Any]:
    """Lets a function that treats each step by itself take `Padded` sequences, beside single numbers."""

    @functools.wraps(function)
    def connection(*xs: Any, **named: Any) -> Any:
        padded = [x for x in xs if isinstance(x, Padded)]
        if named or not padded or not all(isinstance(x, Padded) or np.ndim(x) == 0 for x in xs):
            return function(*xs, **named)

        def with_numbers(*arrays: Any) -> Any:
            steps = iter(arrays)
            return function(*(next(steps) if isinstance(x, Padded) else x for x in xs), **named)

        return over_steps(with_numbers, *padded)

    return connection


@_on_steps
def add(*xs: Any) -> jax.Array:
    """`x1 + x2 + ...`: Flux's `+` as a connection. `operator.add` and `jnp.add` stand for it too.

    >>> jf.add(1, 2, 3)
    6
    """
    return functools.reduce(operator.add, xs)


@_on_steps
def subtract(a: Any, b: Any) -> jax.Array:
    """`a - b`: Flux's `-` as a connection.

    >>> jf.subtract(3, 2)
    1
    """
    return a - b


@_on_steps
def multiply(*xs: Any) -> jax.Array:
    """`x1 * x2 * ...`, element by element: Flux's `.*` as a connection.

    >>> jf.multiply(2, 3, 4)
    24
    """
    return functools.reduce(operator.mul, xs)


@_on_steps
def vcat(*xs: Any) -> jax.Array:
    """Joins features or channels: `(..., a)` and `(..., b)` give `(..., a + b)`.

    >>> jf.vcat(np.ones((5, 2)), np.ones((5, 3))).shape
    (5, 5)
    """
    return jnp.concatenate(xs, axis=-1)


_SYNONYMS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys([operator.add, jnp.add], add),
    **dict.fromkeys([operator.sub, jnp.subtract], subtract),
    **dict.fromkeys([operator.mul, jnp.multiply], multiply),
}


def as_connection(connection: Any) -> Any:
    if not callable(connection):
        raise TypeError(
            f"the connection must be a function, such as jf.add or jf.vcat, but is {connection!r}"
        )
    return _SYNONYMS.get(by_value(connection), connection)


def connection_child(connection: Any, name: Name) -> dict[Name, Layer]:
    return {name: connection} if isinstance(connection, Layer) else {}


def connect(owner: Any, run: Run, outputs: list[Any]) -> Any:
    if isinstance(owner.connection, Layer):
        return run(list(owner.children())[-1], tuple(outputs) if len(outputs) > 1 else outputs[0])
    if owner.connection is tuple:
        return tuple(outputs)
    are_whole = all(hasattr(a, "dtype") and not jnp.issubdtype(a.dtype, jnp.inexact) for a in outputs)
    # A product of integers would wrap round, and flags would add up as a logical or.
    if are_whole and (owner.connection is multiply or (owner.connection is add and outputs[0].dtype == bool)):
        outputs = [a.astype(jnp.float32) for a in outputs]
    try:
        # A shortcut's input may still be unrounded, where the branch beside it computes in 16 bits.
        return in_float32(owner.connection, *in_shortest_float(outputs))
    except (TypeError, ValueError) as error:
        shapes = jax.tree.map(lambda output: list(output.shape), outputs)
        raise SizeError(owner, f"can't connect outputs of shapes {shapes}: {error}") from error
