"""Noticing code that was replaced while the process runs, of which the files' hash knows nothing."""

import operator
import sys
from typing import Any

_LIBRARIES = ("jax.lax", "jax.nn", "jax.nn.initializers", "jax.numpy", "jax.random", "optax", "optax.losses")
# A live view of each namespace, a copy of how it was, and whether it is a class's.
_known: list[tuple[Any, dict[str, Any], bool]] = []
_is_patched = False


def remember_code() -> None:
    """Takes the present state of our modules, of their classes and of the libraries for the original."""
    for name, module in list(sys.modules.items()):
        if name.startswith("jaxflux.") or name in _LIBRARIES:
            values = vars(module).values()
            classes = [one for one in values if isinstance(one, type) and one.__module__ == name]
            _known.extend((vars(one), vars(one).copy(), one is not module) for one in (module, *classes))


def is_patched() -> bool:
    """It stays true once it is, as what was traced meanwhile may still be in use."""
    global _is_patched
    _is_patched = _is_patched or any(_differs(*one) for one in _known)
    return _is_patched


def _differs(now: Any, before: dict[str, Any], is_class: bool) -> bool:
    # Another thread may be importing, so each is read in one step.
    if len(now) == len(before) and all(map(operator.is_, list(now.values()), before.values())):
        return False
    # A new name in a class may hide an inherited method. Under two underscores, Python keeps its own notes.
    now = now.copy()
    changed = (name for name in before | (now if is_class else {}) if now.get(name) is not before.get(name))
    return any(not name.startswith("__") or callable(now.get(name)) for name in changed)
