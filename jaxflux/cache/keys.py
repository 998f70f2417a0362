"""Keys that are equal in two processes only for equal values, code, settings and processors."""

import functools
import hashlib
import os
import sys
import time
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np
import optax

from .. import kernels
from ..cores import available_cores
from ..descriptions import Description, public_name
from . import store
from .patches import is_patched

_IMPORTED = time.time()
# Variables of the environment that begin with these may change what XLA compiles.
_COMPILER_VARIABLES = ("XLA_", "LIBTPU_", "TF_XLA_", "NVIDIA_TF32_", "NPROC", "PJRT_NPROC")


def key_of(*values: Any) -> str | None:
    """None if the cache is off, or if a value has no name that holds in another process."""
    if store.folder() is None or is_patched() or (installation := _installation()) is None:
        return None
    variables = sorted(item for item in os.environ.items() if item[0].startswith(_COMPILER_VARIABLES))
    settings = sorted(jax.config.values.items()), variables, kernels.choices(), available_cores()
    try:
        return hashlib.sha256(repr((installation, settings, _named(values))).encode()).hexdigest()
    except _Unnamed:
        return None


@functools.cache
def _installation() -> str | None:
    """None if the processor isn't known, or if our files are no longer those that this process runs."""
    package = Path(__file__).parent.parent
    files = sorted(
        os.path.join(folder, name)
        for folder, _, names in os.walk(package)
        for name in names
        if name.endswith((".py", ".ll"))
    )
    source = hashlib.sha256()
    try:
        for name in files:
            with open(name, "rb") as file:
                source.update(file.read())
                if _IMPORTED < os.fstat(file.fileno()).st_mtime <= time.time():
                    return None
    except OSError:
        return None
    if not files or (host := kernels.find_host()) is None:
        return None
    versions = [library.__version__ for library in (jax, jaxlib, optax, np, sys.modules["llvmlite"])]
    return repr((source.hexdigest(), versions, sys.version, sys.platform, host))


class _Unnamed(Exception):
    pass


def _named(value: Any) -> Any:
    """`value` in built-in types, whose `repr` tells it from any other."""
    if type(value) in (bool, int, float, str, bytes, type(None)):
        return value
    if name := public_name(value):
        return ["jaxflux", name]
    if isinstance(value, Description) and value._is_builtin:
        return [_name_of(type(value)), _named(vars(value)["_fields"])]
    if isinstance(value, tuple | list):
        return [_name_of(type(value)), *map(_named, value)]
    if isinstance(value, dict):
        return ["dict", *map(_named, value.items())]
    if isinstance(value, functools.partial):
        return ["partial", _named((value.func, value.args, value.keywords))]
    if isinstance(value, jax.tree_util.PyTreeDef):
        return ["tree", _named((value.node_data(), value.children()))]
    if isinstance(value, np.dtype | type(jax.random.key_dtype())):
        return ["dtype", str(value)]
    if isinstance(value, type) or any(value is known for known in (jax.numpy.mean, jax.numpy.sum, sum)):
        return _name_of(value)
    raise _Unnamed


def _name_of(definition: Any) -> str:
    # A class of the user's may change between two runs, and keep its name.
    if definition.__module__.partition(".")[0] not in ("builtins", "jax", "jaxflux", "optax"):
        raise _Unnamed
    return f"{definition.__module__}.{definition.__qualname__}"
