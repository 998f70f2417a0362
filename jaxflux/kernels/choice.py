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


def is_tuned(*arrays: Any) -> bool:
    """Tuned forms take real floats of one dtype on one device. Both forms are right on any platform."""
    if not (default_platform() == "cpu" if _wanted.value is None else _wanted.value):
        return False
    types = [jax.typeof(array) for array in arrays]
    alike = all(t.dtype == types[0].dtype and t.size and t.sharding.mesh.empty for t in types)
    return alike and jnp.issubdtype(types[0].dtype, jnp.floating)
