"""A model as JSON data: the calls that build it, by their public names."""

import dataclasses
import enum
import functools
from pathlib import PurePath
from typing import Any

import numpy as np

from .. import activation_functions, initialisers, layers, losses
from ..arrays import checksum
from ..descriptions import Description, by_value, parameters_of, public_name
from ..layers import inspection, surgery
from . import contents
from .contents import Json


class NeedsModel(Exception):
    """The file names something that loading may not build."""


@functools.cache
def _buildable() -> dict[str, Any]:
    """All that a file may name: layers, their settings, and functions that only compute on arrays."""
    from ..interop import torch_layers  # Importing jaxflux leaves interop out.

    modules = (activation_functions, initialisers, layers, losses, torch_layers)
    named = {name: getattr(module, name) for module in modules for name in module.__all__}
    return {
        name: value
        for name, value in named.items()
        if name not in (*inspection.__all__, *surgery.__all__, "preprocessing")
        and (not isinstance(value, type) or issubclass(value, Description))
    }


def encode(value: Any, tensors: dict[str, np.ndarray]) -> Json:
    """`value` as data, with its arrays in `tensors`. Of a user's code only names and arguments are kept."""

    def call(kind: str, name: str, args: Any, kwargs: dict[str, Any]) -> Json:
        encoded = encode(args, tensors)
        return {kind: name, "args": encoded, "kwargs": {key: encode(v, tensors) for key, v in kwargs.items()}}

    value = value.item() if isinstance(value, np.generic) else value
    if value is None or isinstance(value, bool | int | float | str):
        return contents.encode_plain(value)
    if isinstance(value, tuple | list):
        return [encode(entry, tensors) for entry in value]
    if value is tuple:
        return {"name": "tuple"}
    if (name := public_name(value)) in _buildable() and not isinstance(value, type):
        return {"name": name}
    if isinstance(value, functools.partial):
        return call("call", "partial", (value.func, *value.args), dict(sorted(value.keywords.items())))
    if isinstance(value, Description):
        if _buildable().get(type(value).__name__) is type(value):
            return call("call", type(value).__name__, *value.arguments())
        # A user's defaults may be edited between saving and loading.
        defaults = {name: encode(default, {}) for name, default in _defaults(value).items()}
        node = call("foreign", type(value).__name__, *value.arguments()) | {"defaults": defaults}
        built = {name: encode(field, tensors) for name, field in _built(value).items()}
        return node | {"built": built} if built else node
    if isinstance(value, dict):
        return call("foreign", "dict", (), {str(key): value[key] for key in sorted(value, key=str)})
    named = {"foreign": getattr(value, "__name__", type(value).__name__)}
    if isinstance(value, type):
        return named
    if isinstance(value, slice | range | enum.Enum | complex | bytes | PurePath):
        return named | {"values": str(value)}
    if isinstance(value, set | frozenset):
        return call("foreign", named["foreign"], sorted(value, key=str), {})
    if hasattr(value, "__array__") and (array := np.asarray(value)).dtype.kind not in "OSUMm":
        return named | contents.encode(array, tensors, "model/array") | {"values": _fingerprint(array)}
    if dataclasses.is_dataclass(value):
        return call("foreign", named["foreign"], (), vars(value))
    return named


def _defaults(layer: Description) -> dict[str, Any]:
    """The fields that the constructor's arguments left at their defaults."""
    given = parameters_of(type(layer)).values()
    is_default = lambda p: (
        p.default is not p.empty and by_value(getattr(layer, p.name, p.empty)) == by_value(p.default)
    )
    return {p.name: p.default for p in given if is_default(p)}


def _built(layer: Description) -> dict[str, Any]:
    """The layers that the constructor made itself, and that its arguments therefore don't show."""
    arguments = parameters_of(type(layer))
    fields = {name: field for name, field in vars(layer)["_fields"].items() if name not in arguments}
    is_composite = isinstance(layer, layers.Composite)
    return {name: field for name, field in fields.items() if is_composite or isinstance(field, layers.Layer)}


def _fingerprint(array: np.ndarray) -> str:
    return f"an array {array.shape} with the checksum {checksum(array.astype(np.complex128)):08x}"


def decode(node: Json, tensors: dict[str, np.ndarray]) -> Any:
    if isinstance(node, list):
        return tuple(decode(entry, tensors) for entry in node)
    if not isinstance(node, dict):
        return node
    if "float" in node or "array" in node:
        return contents.decode(node, tensors, put=None)
    if node.get("name") == "tuple":
        return tuple
    if node.get("call") == "partial":
        found = functools.partial
    elif (found := _buildable().get(node.get("call") or node.get("name", ""))) is None:  # type: ignore[assignment]
        raise NeedsModel(_title(node))
    if isinstance(found, type) != ("call" in node):
        raise ValueError(f"{_title(node)} can't be used in this way")
    if "call" not in node:
        return found
    keywords = {key: decode(value, tensors) for key, value in node["kwargs"].items()}
    return found(*decode(node["args"], tensors), **keywords)


def _title(node: dict[str, Json]) -> str:
    return next(node[kind] for kind in ("call", "name", "values", "foreign", "float") if kind in node)


def _as_text(node: Json) -> str:
    if isinstance(node, list):
        return f"({', '.join(map(_as_text, node))})"
    if not isinstance(node, dict):
        return repr(node)
    if "args" not in node:
        return _title(node)
    keywords = [f"{key}={_as_text(value)}" for key, value in node["kwargs"].items()]
    return f"{_title(node)}({', '.join([*map(_as_text, node['args']), *keywords])})"


def _is_call(node: Json) -> bool:
    return isinstance(node, dict) and "args" in node


def _outline(call: Json) -> tuple[Any, ...]:
    return call.get("call"), call.get("foreign"), len(call["args"]), list(call["kwargs"])


def _parts(call: Json) -> list[Json]:
    return [*call["args"], *call["kwargs"].values()]


def _changes(saved: Json, given: Json) -> list[str]:
    """What differs though the arguments don't, as the class has been edited."""
    return [
        f"{what} of {_title(saved)} has changed since the file was saved, "
        f"from {name}={_as_text(before)} to {_as_text(given[kind][name])}"
        for kind, what in (("defaults", "a default"), ("built", "a field"))
        for name, before in saved.get(kind, {}).items()
        if name in given.get(kind, {}) and not _same(before, given[kind][name])
    ]


def _same(saved: Json, given: Json) -> bool:
    if _is_call(saved) and _is_call(given):
        is_alike = _outline(saved) == _outline(given) and _same(_parts(saved), _parts(given))
        return is_alike and not _changes(saved, given)
    if isinstance(saved, list) and isinstance(given, list):
        return len(saved) == len(given) and all(map(_same, saved, given))
    if not all(isinstance(node, dict) and "foreign" in node for node in (saved, given)):
        return saved == given
    if saved.keys() != {"foreign"}:
        return "values" in saved and saved["values"] == given.get("values")
    # Only a name was kept. A lambda has none to compare, so it stands for any function of the user's.
    names = saved["foreign"], given["foreign"]
    return names[0] == names[1] or ("<lambda>" in names and given.keys() == {"foreign"})


def difference(saved: Json, given: Json) -> str | None:
    """The first layer in which two architectures differ, in words."""
    if _same(saved, given):
        return None
    if _is_call(saved) and _is_call(given) and _outline(saved) == _outline(given):
        inner = next((pair for pair in zip(_parts(saved), _parts(given)) if not _same(*pair)), None)
        if inner is None:
            return _changes(saved, given)[0]
        if all(map(_is_call, inner)):
            return difference(*inner)
    return f"the file has {_as_text(saved)} where the model has {_as_text(given)}"
