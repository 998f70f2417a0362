"""A loss or a metric on concrete arrays as one compiled program, where JAX would compile each operation."""

import contextvars
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..arrays import as_array, as_weights, is_untraced, to_dtype
from ..descriptions import Description, is_builtin
from ..layers.calling import setting
from ..runtime.eager import run_whole

# While such a program is traced: for each check of values, whether it has failed.
failures = contextvars.ContextVar[list[Any] | None]("failures", default=None)
# These keywords are arguments of the program, and any other is a part of it.
_ARGUMENTS = ("weights", "lengths", "threshold")
_functions: dict[str, Callable[..., Any]] = {}


def compiled_whole[Function: Callable[..., Any]](function: Function) -> Function:
    """For a function of `(prediction, target)`. Where a check fails, it runs step by step, to say why."""
    _functions[name := f"{function.__module__}.{function.__name__}"] = function

    @functools.wraps(function)
    def call(prediction: Any, target: Any, **keywords: Any) -> Any:
        given = {key: value for key, value in keywords.items() if key in _ARGUMENTS and value is not None}
        settings = tuple(item for item in keywords.items() if item[0] not in given)
        if is_untraced() and is_builtin(settings):
            arrays = _as_arrays(prediction, target, given)
            found = NotImplemented if arrays is None else run_whole(_Checked(name, settings), *arrays)
            if found is not NotImplemented and (found[1] is None or not np.asarray(found[1])):
                # JAX may still be reading a NumPy array in place, which its owner is free to change now.
                return jax.block_until_ready(found[0])
        return function(prediction, target, **keywords)

    return call  # type: ignore[return-value]


def _as_arrays(prediction: Any, target: Any, given: dict[str, Any]) -> tuple[Any, ...] | None:
    """None where that would lose something: the names of columns, or values that don't fit."""
    if hasattr(prediction, "columns") and hasattr(target, "columns"):
        return None
    convert = lambda value: (
        to_dtype(as_array(value), None, True) if not isinstance(value, jax.Array) else value
    )
    try:
        if "weights" in given:
            as_weights(as_array(given["weights"]), np.float32)
        return convert(prediction), convert(target), {key: convert(value) for key, value in given.items()}
    except TypeError, ValueError:
        return None


class _Checked(Description, builtin=True):
    """The function's value, and whether any of its checks has failed; None if it has none."""

    name: str
    settings: tuple[tuple[str, Any], ...]

    def __call__(self, prediction: Any, target: Any, given: dict[str, Any]) -> tuple[Any, Any]:
        found: list[Any] = []
        with setting(failures, found):
            value = _functions[self.name](prediction, target, **dict(self.settings), **given)
        return value, functools.reduce(jnp.logical_or, found) if found else None
