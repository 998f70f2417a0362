"""Parameters or a `Run` as JSON data for the structure, and named arrays for the numbers."""

import collections
import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ..arrays import SAVED_FLOAT64, Tree, is_key, unmasked
from ..columns.records import Column, Names
from ..results import Run
from ..runtime.hosts import is_split_over_hosts

Json = Any

# The fields of a `Run` that load as JAX arrays; the others are the host's records.
_ON_DEVICE = ("params", "opt_state", "best_params", "ema_params")
# safetensors has a name for each of these. Any other dtype is stored as its bytes.
_NATIVE = {"bool", "bfloat16", "float16", "float32", "float64"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


def encode_plain(value: bool | int | float | str | None) -> Json:
    """JSON has no word for an infinity or a NaN."""
    return {"float": repr(value)} if isinstance(value, float) and not math.isfinite(value) else value


def encode(tree: Tree, tensors: dict[str, np.ndarray], root: str = "params") -> Json:
    """The structure. Its arrays go into `tensors`, under names such as `params/0/weight`."""

    def fields(node: Any, names: Any, prefix: str) -> dict[str, Json]:
        return {name: visit(getattr(node, name), prefix + name) for name in names}

    def visit(node: Any, path: str) -> Json:
        if isinstance(node, jax.Array | np.ndarray | np.generic):
            while path in tensors:
                path += "'"
            tensors[path], details = _to_tensor(node, path)
            return {"array": path, **details}
        if node is None or isinstance(node, bool | int | float | str):
            return encode_plain(node)
        if isinstance(node, Run):
            lacks = {"names": not node.names, "ema_params": node.ema_params is None}
            names = [field.name for field in dataclasses.fields(node) if not lacks.get(field.name)]
            return {"run": fields(node, names, "")}
        if isinstance(node, Names | Column):
            return {"record": type(node).__name__, "fields": fields(node, vars(node)["_fields"], "")}
        if isinstance(node, tuple) and hasattr(node, "_fields"):
            kind = {"namedtuple": type(node).__name__, "module": type(node).__module__}
            return {**kind, "fields": fields(node, node._fields, f"{path}/")}
        if isinstance(node, tuple | list):
            entries = [visit(entry, f"{path}/{position}") for position, entry in enumerate(node)]
            return {"tuple" if isinstance(node, tuple) else "list": entries}
        if isinstance(node, Mapping):
            items = [[visit(key, path), visit(entry, f"{path}/{key}")] for key, entry in node.items()]
            return {"ordered" if isinstance(node, collections.OrderedDict) else "dict": items}
        raise TypeError(
            f"can't save the {type(node).__name__} at {path}: "
            "a file holds arrays, numbers and text, in tuples, named tuples, lists and dicts"
        )

    return visit(tree, root)


def _to_tensor(array: Any, path: str) -> tuple[Any, dict[str, Any]]:
    if is_key(array):
        return _to_tensor(jax.random.key_data(array), path)[0], {"key": str(jax.random.key_impl(array))}
    if is_split_over_hosts(array):
        return array, {}
    if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
        raise TypeError(f"can't save the array at {path}: it holds {array.dtype} and not numbers")
    # safetensors writes an array's memory as it lies.
    array = np.asarray(unmasked(array), array.dtype.newbyteorder("="), order="C")
    if array.dtype.name in _NATIVE:
        return array, {}
    return array.reshape(-1).view(np.uint8), {"dtype": array.dtype.name, "shape": array.shape}


def decode(node: Json, tensors: dict[str, Any], put: Callable[[Any], Any] | None = jax.device_put) -> Tree:
    """The tree, with arrays that `put` has placed, or else in NumPy."""
    visit = functools.partial(decode, tensors=tensors, put=put)
    match node:
        case None | bool() | int() | float() | str():
            return node
        case {"float": text}:
            return float(text)
        case {"array": name}:
            return _from_tensor(tensors[name], node, put)
        case {"tuple": entries}:
            return tuple(map(visit, entries))
        case {"list": entries}:
            return list(map(visit, entries))
        case {"dict": items}:
            return {visit(key): visit(entry) for key, entry in items}
        case {"ordered": items}:
            return collections.OrderedDict(visit({"dict": items}))
        case {"namedtuple": name, "module": module, "fields": fields}:
            return _named_tuple(module, name, tuple(fields))._make(map(visit, fields.values()))
        case {"record": "Names" | "Column" as kind, "fields": fields}:
            return (Names if kind == "Names" else Column)(**{name: visit(v) for name, v in fields.items()})
        case {"run": fields}:
            return Run(
                **{
                    name: decode(v, tensors, put if name in _ON_DEVICE else None)
                    for name, v in fields.items()
                }
            )
    raise ValueError(f"unknown entry {node}")


def _from_tensor(tensor: Any, details: dict[str, Any], put: Callable[[Any], Any] | None) -> Any:
    if isinstance(tensor, jax.ShapeDtypeStruct):
        return tensor
    if "key" in details:
        return jax.random.wrap_key_data(jnp.asarray(tensor), impl=details["key"])
    if "dtype" in details:
        tensor = tensor.view(details["dtype"]).reshape(details["shape"])
    # Unless JAX is in 64-bit mode it would round a 64-bit array, so that stays NumPy's.
    if put and jax.dtypes.canonicalize_dtype(tensor.dtype) == tensor.dtype:
        return tensor if isinstance(tensor, jax.Array) else put(tensor)
    return tensor.view(SAVED_FLOAT64) if put and tensor.dtype == np.float64 else tensor


def _named_tuple(module: str, name: str, fields: tuple[str, ...]) -> Any:
    """optax's or jaxflux's class of that name, or else a stand-in. Nothing is imported."""
    if module.partition(".")[0] in ("optax", "jaxflux"):
        # A public name outlasts a move between modules.
        for home in (sys.modules.get(module, optax), sys.modules[module.partition(".")[0]]):
            found = vars(home).get(name)
            if (
                isinstance(found, type)
                and issubclass(found, tuple)
                and getattr(found, "_fields", 0) == fields
            ):
                return found
    return _stand_in(name, fields)


@functools.cache
def _stand_in(name: str, fields: tuple[str, ...]) -> type:
    """One class for each name, so that two loaded trees have the same structure."""
    return collections.namedtuple(name, fields)
