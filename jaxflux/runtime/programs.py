"""The cache of compiled programs, which never goes stale.

A function built from jaxflux's own objects is known by their values. Any other may read a global that has
changed, so it is traced again and known by its trace, with the arrays that it captured as arguments.
"""

import collections
import dataclasses
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from ..arrays import signature, snapshot
from ..descriptions import is_builtin
from ..kernels import is_jit_disabled
from ..traces.graph import digest
from .placement import Placement

_CAPACITY = 64


@dataclasses.dataclass
class Pace:
    """How many steps of a program fit between two looks from the host."""

    steps: int = 1


class Program(NamedTuple):
    compiled: Callable[..., Any]
    captured: list[Any]
    outputs: Any
    pace: Pace

    def __call__(self, *args: Any) -> Any:
        if self.outputs is None:
            return self.compiled(*jax.tree.map(jnp.asarray, args))
        first, others = jax.tree.leaves(args[0]), jax.tree.leaves(args[1:])
        return jax.tree.unflatten(self.outputs, self.compiled([*self.captured, *others], first))


_cache: collections.OrderedDict[Hashable, Program] = collections.OrderedDict()
_lock = threading.Lock()


def program(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    placement: Placement,
    tuned: bool,
    donates: bool = False,
) -> Program:
    """The compiled form of `function`, for arguments shaped like `args`. Under `disable_jit`, itself.

    If it `donates`, a call uses up its first argument.
    """
    if is_jit_disabled():
        return Program(function, [], None, Pace())
    key: Hashable = None
    if known_by_value := is_builtin(function):
        modes = tuned, donates, jax.enable_x64.value, jax.default_matmul_precision.value
        key = function, placement, signature(args), modes
    if key is None or (entry := _recall(key)) is None:
        traced, shapes = placement.trace(function, args, tuned)
        captured, structure = placement.put(snapshot(list(traced.consts))), jax.tree.structure(shapes)
        jaxpr, split = traced.jaxpr, len(jax.tree.leaves(args[0]))
        key = key or (_fingerprint(jaxpr), split, placement, tuned, donates)
        known = _recall(key)
        count = len(captured)
        run = lambda kept, first: jax.core.eval_jaxpr(jaxpr, kept[:count], *first, *kept[count:])
        compiled = known.compiled if known else placement.compile(run, traced, tuned, donates)
        entry = Program(compiled, captured, structure, known.pace if known else Pace())
        # A user's captured arrays may be large, so the cache doesn't keep them alive.
        _remember(key, entry if known_by_value else entry._replace(captured=[]))
    return entry


def _recall(key: Hashable) -> Program | None:
    with _lock:
        if (entry := _cache.get(key)) is not None:
            _cache.move_to_end(key)
        return entry


def _remember(key: Hashable, entry: Program) -> None:
    with _lock:
        _cache[key] = entry
        if len(_cache) > _CAPACITY:
            _cache.popitem(last=False)


def _fingerprint(jaxpr: Any) -> Hashable:
    """A value that is equal for two traces only if they compute the same."""
    numbers: dict[Any, int] = {}

    def name(variable: Any) -> Hashable:
        if isinstance(variable, core.Literal):
            return variable.aval, digest(variable.val)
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
        return _fingerprint(value.jaxpr), tuple(map(digest, value.consts))
    if isinstance(value, core.Jaxpr):
        return _fingerprint(value)
    if isinstance(value, dict):
        return tuple((name, _setting(entry)) for name, entry in value.items())
    if isinstance(value, tuple | list):
        return tuple(map(_setting, value))
    if isinstance(value, np.ndarray | jax.Array):
        return digest(value)
    try:
        hash(value)
    except TypeError:
        return object()
    return value
