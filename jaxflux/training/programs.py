"""The cache of compiled programs, which never goes stale.

A function built from jaxflux's own objects is known by their values. Any other may read a global that has
changed, so it is traced again and known by its trace, with the arrays that it captured as arguments.
"""

import collections
import dataclasses
import functools
import hashlib
import threading
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from ..arrays import signature
from ..descriptions import by_value, is_builtin
from ..kernels import compiler_options
from .placement import Placement

_CAPACITY = 64


@dataclasses.dataclass
class Pace:
    """How many steps of a program fit between two looks from the host."""

    steps: int = 1


_cache: collections.OrderedDict[Hashable, tuple[Callable[..., Any], Pace]] = collections.OrderedDict()
_lock = threading.Lock()


def program(
    function: Callable[..., Any], settings: tuple[Any, ...], args: tuple[Any, ...], placement: Placement
) -> tuple[Callable[..., Any], Pace]:
    """The compiled form of `function(*settings, *args)`, as a function of arguments shaped like `args`."""
    bound = functools.partial(function, *settings)
    if is_builtin(settings):
        return _remember((function, by_value(settings), placement, signature(args)), bound, placement)
    traced, shapes = jax.make_jaxpr(bound, return_shape=True)(*args)
    captured = placement.put(list(traced.consts))
    jaxpr = _without_constants(traced)
    compiled, pace = _remember(
        (_fingerprint(jaxpr), placement),
        lambda captured, leaves: jax.core.eval_jaxpr(jaxpr, captured, *leaves),
        placement,
    )
    structure = jax.tree.structure(shapes)
    return lambda *args: jax.tree.unflatten(structure, compiled(captured, jax.tree.leaves(args))), pace


def _remember(
    key: Hashable, function: Callable[..., Any], placement: Placement
) -> tuple[Callable[..., Any], Pace]:
    with _lock:
        entry = _cache.pop(key, None)
        entry = entry or (jax.jit(function, compiler_options=compiler_options(placement.platform)), Pace())
        _cache[key] = entry
        if len(_cache) > _CAPACITY:
            _cache.popitem(last=False)
        return entry


def _without_constants(traced: Any) -> Any:
    return traced.jaxpr


def _fingerprint(jaxpr: Any) -> Hashable:
    """A value that is equal for two traces only if they compute the same."""
    numbers: dict[Any, int] = {}

    def name(variable: Any) -> Hashable:
        if isinstance(variable, core.Literal):
            return variable.aval, _digest(variable.val)
        return numbers.setdefault(variable, len(numbers))

    inputs = tuple((name(variable), variable.aval) for variable in (*jaxpr.constvars, *jaxpr.invars))
    equations = tuple(
        (eqn.primitive, tuple(map(name, (*eqn.invars, *eqn.outvars))), _setting(_settings_that_run(eqn)))
        for eqn in jaxpr.eqns
    )
    return inputs, equations, tuple(map(name, jaxpr.outvars))


def _settings_that_run(eqn: Any) -> dict[str, Any]:
    # Derivatives have been taken by now, so the rules for them, new closures each time, no longer matter.
    if eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
        return {"call_jaxpr": eqn.params["call_jaxpr"]}
    return eqn.params


def _setting(value: Any) -> Hashable:
    if isinstance(value, core.ClosedJaxpr):
        return _fingerprint(value.jaxpr), tuple(map(_digest, value.consts))
    if isinstance(value, core.Jaxpr):
        return _fingerprint(value)
    if isinstance(value, dict):
        return tuple((name, _setting(entry)) for name, entry in value.items())
    if isinstance(value, tuple | list):
        return tuple(map(_setting, value))
    if isinstance(value, np.ndarray | jax.Array):
        return _digest(value)
    try:
        hash(value)
    except TypeError:
        return object()
    return value


def _digest(value: Any) -> Hashable:
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    data = array.tobytes()
    return array.shape, array.dtype, data if len(data) <= 32 else hashlib.sha256(data).digest()
