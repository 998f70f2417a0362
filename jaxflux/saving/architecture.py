"""A model as JSON data: the calls that build it, by their public names."""

import functools
import math
from typing import Any

import numpy as np

from .. import activation_functions, initialisers, layers, losses
from ..descriptions import Description, public_name
from ..layers import inspection

Json = Any


class NeedsModel(Exception):
    """The file names something that loading may not build."""


@functools.cache
def _buildable() -> dict[str, Any]:
    """All that a file may name: layers, their settings, and functions that only compute on arrays."""
    modules = (activation_functions, initialisers, layers, losses)
    named = {name: getattr(module, name) for module in modules for name in module.__all__}
    return {
        name: value
        for name, value in named.items()
        if name not in inspection.__all__ and (not isinstance(value, type) or issubclass(value, Description))
    }


def encode_plain(value: bool | int | float | str | None) -> Json:
    """JSON has no word for an infinity or a NaN."""
    return {"float": repr(value)} if isinstance(value, float) and not math.isfinite(value) else value


def encode(value: Any) -> Json:
    """`value` as data. Of what isn't jaxflux's own, only the name and any arguments are kept."""
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or isinstance(value, bool | int | float | str):
        return encode_plain(value)
    if isinstance(value, tuple | list):
        return [encode(entry) for entry in value]
    if (name := public_name(value)) in _buildable() and not isinstance(value, type):
        return {"name": name}
    if isinstance(value, functools.partial):
        return _call("call", "partial", (value.func, *value.args), dict(sorted(value.keywords.items())))
    if isinstance(value, Description):
        kind = "call" if public_name(type(value)) in _buildable() else "foreign"
        return _call(kind, type(value).__name__, *value.arguments())
    if isinstance(value, dict):
        return _call("foreign", "dict", (), {str(key): value[key] for key in sorted(value, key=str)})
    return {"foreign": getattr(value, "__name__", type(value).__name__)}


def _call(kind: str, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Json:
    return {kind: name, "args": encode(args), "kwargs": {key: encode(value) for key, value in kwargs.items()}}


def decode(node: Json) -> Any:
    if isinstance(node, list):
        return tuple(map(decode, node))
    if not isinstance(node, dict):
        return node
    if "float" in node:
        return float(node["float"])
    if node.get("call") == "partial":
        found = functools.partial
    elif (found := _buildable().get(node.get("call") or node.get("name", ""))) is None:  # type: ignore[assignment]
        raise NeedsModel(_title(node))
    if isinstance(found, type) != ("call" in node):
        raise ValueError(f"{_title(node)} can't be used in this way")
    if "call" not in node:
        return found
    return found(*decode(node["args"]), **{key: decode(value) for key, value in node["kwargs"].items()})


def _title(node: dict[str, Json]) -> str:
    return next(node[kind] for kind in ("call", "name", "foreign", "float") if kind in node)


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


def _same(saved: Json, given: Json) -> bool:
    if _is_call(saved) and _is_call(given):
        return _outline(saved) == _outline(given) and _same(_parts(saved), _parts(given))
    if isinstance(saved, list) and isinstance(given, list):
        return len(saved) == len(given) and all(map(_same, saved, given))
    # A lambda has no name to compare, so it stands for any function of the user's.
    if all(isinstance(node, dict) and node.keys() == {"foreign"} for node in (saved, given)):
        return saved == given or "<lambda>" in (saved["foreign"], given["foreign"])
    return saved == given


def difference(saved: Json, given: Json) -> str | None:
    """The first layer in which two architectures differ, in words."""
    if _same(saved, given):
        return None
    if _is_call(saved) and _is_call(given) and _outline(saved) == _outline(given):
        inner = next(pair for pair in zip(_parts(saved), _parts(given)) if not _same(*pair))
        if all(map(_is_call, inner)):
            return difference(*inner)
    return f"the file has {_as_text(saved)} where the model has {_as_text(given)}"
