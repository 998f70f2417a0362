"""Compiling a program, or loading what an earlier process has compiled."""

import logging
import re
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import serialize_executable
from jax.extend import core

from .. import kernels
from ..cache.facts import load, save
from ..cache.keys import key_of
from .compiler import Jitted, compile_with
from .placement import Placement

# Targets that XLA knows by itself. Any other is made known while a program is lowered.
_XLAS_OWN = {"Sharding", "mhlo.topk"}
_log = logging.getLogger("jaxflux")


class Stored(NamedTuple):
    """Where an executable is in the cache, and the kernels that it needs."""

    key: str
    kernels: tuple[str, ...]


def compile_or_load(
    jitted: Jitted, traced: Any, args: tuple[Any, ...], placement: Placement
) -> tuple[Any, Stored | None, int]:
    """The executable, its place in the cache if it loads without a trace, and a checksum for hosts."""
    lowered, options = jitted.function.lower(*args), jitted.options
    if placement.hosts.are_several:
        # Each process has its own addresses for its callbacks.
        lines = (line for line in lowered.as_text().splitlines() if "callback" not in line)
        return compile_with(lowered, options, placement.platform), None, zlib.crc32("".join(lines).encode())
    text = lowered.as_text() if key_of() and not any(_arrays_inside(traced)) else None
    targets = set(re.findall(r"custom_call @([\w.$]+)", text or ""))
    # A callback is called by its address in this process.
    is_lasting = text is not None and not any("callback" in target.lower() for target in targets)
    types = [len(part) for part in args], str(traced.in_avals), str(traced.out_avals)
    key = key_of(text, types, options, about_devices(placement)) if is_lasting else None
    if (compiled := _load(key, placement)) is None:
        compiled = compile_with(lowered, options, placement.platform)
        _save(key, compiled)
    ours = tuple(sorted(target for target in targets if target.startswith("jaxflux_")))
    return compiled, Stored(key, ours) if key and targets <= {*ours, *_XLAS_OWN} else None, 0


def load_stored(stored: Stored, placement: Placement) -> Any:
    return _load(stored.key, placement) if kernels.load_all(stored.kernels) else None


def about_devices(placement: Placement) -> tuple[Any, ...]:
    devices = placement.devices_used
    client = devices[0].client
    return placement, client.platform_version, tuple((one.id, one.device_kind) for one in devices)


def _arrays_inside(program: Any) -> Iterator[bool]:
    """Whether each constant in the program's body is an array, which might be the user's data.

    Those that the program itself has captured are its arguments, and so no part of the executable.
    """
    for equation in program.eqns:
        yield from (np.size(one.val) > 1 for one in equation.invars if isinstance(one, core.Literal))
        for inner in core.jaxprs_in_params(equation.params):
            yield bool(inner.consts)
            yield from _arrays_inside(inner)


def _load(key: str | None, placement: Placement) -> Any:
    if (serialised := load(key)) is None:
        return None
    devices, (code, inputs, outputs) = placement.devices_used, serialised
    try:
        return serialize_executable.deserialize_and_load(code, inputs, outputs, devices[0].client, devices)
    except Exception as error:
        _log.debug("a cached program did not load: %s", error)
        return None


def _save(key: str | None, compiled: jax.stages.Compiled) -> None:
    try:
        save(key, key and serialize_executable.serialize(compiled))
    except Exception as error:
        _log.debug("a program can't be cached: %s", error)
