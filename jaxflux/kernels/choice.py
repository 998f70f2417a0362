"""Whether a computation takes its plain form or the one tuned for the CPU."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp

# Part of the key of JAX's caches, so that a function traced one way is never reused for the other.
_wanted: Any = jax.make_user_context(None)


def tuned_for_cpu(wanted: bool) -> contextlib.AbstractContextManager[Any]:
    """Chooses the forms in a block. Outside any, they follow JAX's default device."""
    return _wanted(wanted)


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
    if not (default_platform() == "cpu" if _wanted.value is None else _wanted.value) or is_debugging():
        return False
    types = [jax.typeof(array) for array in arrays]
    if any(jax.export.is_symbolic_dim(t.size) for t in types):
        return False
    alike = all(t.dtype == types[0].dtype and t.size and t.sharding.mesh.empty for t in types)
    return alike and jnp.issubdtype(types[0].dtype, jnp.floating)
