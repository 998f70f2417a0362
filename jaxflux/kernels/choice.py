"""Whether a computation takes its plain form or the one tuned for the CPU."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp

from ..cores import available_cores
from .cpu.calls import Target
from .cpu.host import Host, find_host

# Up to so many multiplications or numbers, a call costs more than its work, and XLA can compile a whole loop
# of its own operations into one kernel.
ONE_KERNEL = 2**13

# Part of the key of JAX's caches, so that a function traced one way is never reused for another.
_wanted: Any = jax.make_user_context((None, None))
_host: Any = jax.make_user_context(None)
_has_tiny_forms: Any = jax.make_user_context(True)


def tuned_for_cpu(wanted: bool, threads: int | None = None) -> contextlib.AbstractContextManager[Any]:
    """Chooses the forms in a block. Outside any, they follow JAX's default device, and use every core."""
    return _wanted((wanted, threads or _wanted.value[1]))


def built_for(host: Host) -> contextlib.AbstractContextManager[Any]:
    """In a block, kernels are tiled as for other vector registers."""
    return _host(host)


def without_tiny_forms() -> contextlib.AbstractContextManager[Any]:
    """For a loop that can't be one kernel of XLA's anyway, where its tiny products are slower than ours."""
    return _has_tiny_forms(False)


def choices() -> tuple[Any, ...]:
    """The blocks that decide which forms a traced function takes."""
    return _wanted.value, _host.value, _has_tiny_forms.value


def is_tiny(multiplications: int) -> bool:
    return multiplications <= ONE_KERNEL and _has_tiny_forms.value


def default_platform() -> str:
    device = jax.default_device.value
    return getattr(device, "platform", device) or jax.default_backend()


def is_jit_disabled() -> bool:
    return jax.config.jax_disable_jit  # type: ignore[attr-defined]


def is_debugging() -> bool:
    """Whether the user has asked JAX to run operation by operation, or to stop at a NaN."""
    return is_jit_disabled() or jax.debug_nans.value


def is_tuned(*arrays: Any) -> bool:
    """Tuned forms take real floats of one dtype on one device. Both forms are right on any platform."""
    wanted = _wanted.value[0]
    if not (default_platform() == "cpu" if wanted is None else wanted) or is_debugging():
        return False
    types = [jax.typeof(array) for array in arrays if array is not None]
    if any(jax.export.is_symbolic_dim(t.size) for t in types):
        return False
    alike = all(t.dtype == types[0].dtype and t.size and t.sharding.mesh.empty for t in types)
    return alike and jnp.issubdtype(types[0].dtype, jnp.floating)


def target_for(*arrays: Any) -> Target | None:
    """What to build a kernel for, if these arrays can have one."""
    if not is_tuned(*arrays) or arrays[0].dtype != jnp.float32 or (host := find_host()) is None:
        return None
    return Target(_host.value or host, _wanted.value[1] or available_cores())
