"""What the compiler itself says of a training loop. Such figures need no accelerator, and have no noise."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax

import jaxflux as jf
from jaxflux.runtime.placement import Placement
from jaxflux.training import dispatching


def mlp(width: int, depth: int) -> jf.Chain:
    return jf.Chain(*(jf.Dense(width, width, jf.relu) for _ in range(depth)), jf.Dense(width, 8))


@contextlib.contextmanager
def as_on_an_accelerator() -> Iterator[None]:
    """One CPU would take our own kernels, whose arithmetic XLA can't count, and copy a small state."""
    with mock.patch.object(Placement, "is_one_cpu", False), mock.patch.object(dispatching, "_LARGE_BYTES", 0):
        yield


def largest_program(work: Callable[[], Any]) -> dict[str, float]:
    """One device's bytes and arithmetic in the largest program that `work` compiles. A loop counts once."""
    client = jax.devices()[0].client
    before = client.live_executables()
    work()
    new = [one for one in client.live_executables() if not any(one is old for old in before)]
    program = max(new, key=lambda one: one.cost_analysis().get("flops", 0))
    memory = program.get_compiled_memory_stats()
    fresh_outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return {
        "bytes": memory.argument_size_in_bytes + fresh_outputs + memory.temp_size_in_bytes,
        "flops": program.cost_analysis()["flops"],
    }
