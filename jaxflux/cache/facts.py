"""Results that take a trace to find, kept for later processes."""

import contextlib
import copyreg
import functools
import pickle
from collections.abc import Callable
from typing import Any

import jax

from ..descriptions import cached_for_builtins, is_builtin
from . import store
from .keys import key_of


def _usual_layout() -> Any:
    return jax.core.ShapedArray((), "float32").layout


# JAX 0.12.2 compares this object by identity, but pickles it by value. The arrays of a program from the disk
# would then be of another type than all others, and fail as the carry of a loop.
copyreg.pickle(type(_usual_layout()), lambda _: (_usual_layout, ()))


def lasting[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """`cached_for_builtins`, on the disk too. The result must hold nothing of the user's data."""

    @functools.wraps(function)
    def recalled(*args: Any) -> Result:
        key = key_of(function.__module__, function.__name__, args) if is_builtin(args) else None
        if (known := load(key)) is not None:
            return known[0]
        save(key, [result := function(*args)])
        return result

    return cached_for_builtins(recalled)


def load(key: str | None) -> Any:
    """None if there is no such entry, or if this process lacks what it takes to read it."""
    with contextlib.suppress(Exception):
        return pickle.loads(data) if key and (data := store.read(key)) else None
    return None


def save(key: str | None, value: Any) -> None:
    with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
        if key:
            store.write(key, pickle.dumps(value))
