"""The cache of compiled programs, which never goes stale.

A function built from jaxflux's own objects is known by their values. Any other may read a global that has
changed, so it is traced again and known by its trace, with the arrays that it captured as arguments. The same
holds for the programs that an earlier process has left on the disk.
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

from ..arrays import checksum, signature, snapshot
from ..cache.facts import load, save
from ..cache.keys import key_of
from ..descriptions import is_builtin
from ..kernels import choices, is_jit_disabled
from ..traces.graph import digest
from .executables import about_devices, compile_or_load, load_stored
from .placement import Placement
from .waiting import compiling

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
    # How many arrays the first argument has. They are passed apart, so that they can be donated.
    leading: int = 0
    # Of what it computes and what it has captured, where several hosts must agree on that.
    checksum: int = 0

    def __call__(self, *args: Any) -> Any:
        if self.outputs is None:
            return self.compiled(*jax.tree.map(jnp.asarray, args))
        return self.on_leaves(jax.tree.leaves(args))

    def on_leaves(self, leaves: list[Any]) -> Any:
        outputs = self.compiled(self.captured + leaves[self.leading :], leaves[: self.leading])
        return self.outputs.unflatten(outputs[: self.outputs.num_leaves])


_cache: collections.OrderedDict[Hashable, Program] = collections.OrderedDict()
_lock = threading.Lock()


def program(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    placement: Placement,
    tuned: bool,
    donates: bool = False,
) -> Program:
    """The compiled form of `function`, for arguments like `args`. Under `disable_jit`, the function itself.

    If it `donates`, a call uses up its first argument.
    """
    if is_jit_disabled():
        return Program(function, [], None, Pace())
    modes = modes_for(args, placement, tuned, donates)
    if not is_builtin(function):
        return new_program(function, args, modes)
    key = function, signature(args), modes, jax.default_matmul_precision.value, choices()
    if (entry := _recall(key)) is None:
        _remember(key, entry := new_program(function, args, modes))
    return entry


def new_program(function: Callable[..., Any], args: tuple[Any, ...], modes: Modes) -> Program:
    """`program`, for a caller that keeps it by itself."""
    (placement, tuned, donates), name = modes[:3], None
    with compiling():
        if is_builtin(function) and not modes.places:
            weak = [getattr(leaf, "weak_type", False) for leaf in jax.tree.leaves(args)]
            name = key_of(function, signature(args), weak, tuned, donates, about_devices(placement))
        found = _from_disk(name, placement) or _from_trace(function, args, modes, name)
    return found._replace(leading=len(jax.tree.leaves(args[0])))


class Modes(NamedTuple):
    """What a program is compiled for. It runs at the `places` where the user has put arrays, if any."""

    placement: Placement
    tuned: bool
    donates: bool
    x64: bool
    default_device: Any
    places: frozenset[Any]


def modes_for(args: tuple[Any, ...], placement: Placement, tuned: bool, donates: bool = False) -> Modes:
    places = _places(args, placement)
    return Modes(placement, tuned, donates, jax.enable_x64.value, jax.default_device.value, places)


def _places(args: tuple[Any, ...], placement: Placement) -> frozenset[Any]:
    arrays = () if placement.ids else jax.tree.leaves(args)
    return frozenset(a.sharding for a in arrays if isinstance(a, jax.Array) and a.committed)


def _from_disk(name: str | None, placement: Placement) -> Program | None:
    stored, outputs = load(name) or (None, None)
    compiled = stored and load_stored(stored, placement)
    return compiled and Program(compiled, [], outputs, Pace())


def _from_trace(function: Any, args: tuple[Any, ...], modes: Modes, name: str | None) -> Program:
    placement, tuned, donates = modes[:3]
    traced, shapes = placement.trace(function, args, tuned)
    captured, outputs = placement.put_whole(snapshot(list(traced.consts))), jax.tree.structure(shapes)
    jaxpr, count, key = traced.jaxpr, len(captured), None
    if not is_builtin(function):
        key = _fingerprint(jaxpr), len(jax.tree.leaves(args[0])), modes, _places(tuple(captured), placement)
        if (known := _recall(key)) is not None:
            return _with_captured(known._replace(outputs=outputs), captured, placement)
    run = lambda kept, first: jax.core.eval_jaxpr(jaxpr, kept[:count], *first, *kept[count:])
    jitted = placement.compile(run, traced, tuned, donates)
    leaves = captured + jax.tree.leaves(args[1:]), jax.tree.leaves(args[0])
    compiled, stored, text_checksum = compile_or_load(jitted, traced, leaves, placement)
    # Captured arrays may be the user's data, so a program that has any is traced again in each process.
    if stored and not captured:
        save(name, (stored, outputs))
    entry = Program(compiled, [], outputs, Pace(), checksum=text_checksum)
    if key is not None:
        # A user's captured arrays may be large, so the cache doesn't keep them alive.
        _remember(key, entry)
    return _with_captured(entry, captured, placement)


def _with_captured(entry: Program, captured: list[Any], placement: Placement) -> Program:
    total = checksum(captured, entry.checksum) if placement.hosts.are_several else 0
    return entry._replace(captured=captured, checksum=total)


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
