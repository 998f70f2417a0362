"""Reading a PyTorch `state_dict`, and sorting its arrays into the modules that they belong to."""

import dataclasses
import fnmatch
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..arrays import from_torch, is_float
from ..layers.nesting import Place
from ..paths import resolve
from ..saving.tensor_file import read_tensors

Patterns = str | Iterable[str]

_FIELDS = re.compile(
    r"(in_proj_|[qkv]_proj_)?(weight|bias)|running_(mean|var)|(?P<recurrent>(weight|bias)_[ih]h)"
    r"(_l(?P<depth>\d+)(?P<reverse>_reverse)?)?"
)
# The endings of the keys of a normalised weight's gain and direction, in PyTorch's old and new form.
_NORMALISED = (("weight_g", "weight_v"), tuple(f"parametrizations.weight.original{n}" for n in (0, 1)))


@dataclasses.dataclass(eq=False)
class Module:
    """The arrays of one PyTorch layer by field, and the keys that they have in the `state_dict`."""

    path: Place
    arrays: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    keys: dict[str, str] = dataclasses.field(default_factory=dict)

    def __str__(self) -> str:
        return ", ".join(f"{self.keys[field]!r} {array.shape}" for field, array in self.arrays.items())


def read_modules(source: Any, ignore: Patterns, transposed: Patterns) -> list[Module]:
    """Each layer of a stacked or bidirectional recurrent module is a module of its own."""
    state = _read_file(resolve(source)) if isinstance(source, str | os.PathLike) else source
    if not isinstance(state, Mapping):
        raise TypeError(
            f"expected module.state_dict() or the path of a safetensors file, but got {type(state).__name__}"
        )
    if nested := [key for key, value in state.items() if isinstance(value, Mapping)]:
        raise TypeError(
            f"the state_dict's {nested[0]!r} is a dict, and no array. "
            "If this is a whole checkpoint, pass the entry that holds the model's state_dict"
        )
    arrays = _with_whole_weights({key: _as_array(key, state[key]) for key in _kept(list(state), ignore)})
    for key in _matching("transposed", transposed, list(arrays)):
        arrays[key] = arrays[key].T if arrays[key].ndim == 2 else arrays[key]
    attention = {as_path(key)[:-1] for key in arrays if key.endswith(("in_proj_weight", "q_proj_weight"))}
    modules: dict[Place, Module] = {}
    for key, array in arrays.items():
        path, field = module_and_field(as_path(key))
        if path[-1:] == ("out_proj",) and path[:-1] in attention:
            path, field = path[:-1], f"out_proj.{field}"
        module = modules.setdefault(path, Module(path))
        module.arrays[field], module.keys[field] = array, key
    return list(modules.values())


def as_path(given: Any) -> Place:
    """From a dotted name, a position, or a tuple of those."""
    parts = dotted(given if isinstance(given, tuple) else (given,)).split(".")
    return tuple(int(part) if part.isdecimal() else part for part in parts if part)


def dotted(path: Place) -> str:
    return ".".join(map(str, path))


def module_and_field(path: Place) -> tuple[Place, str]:
    """An array that no standard layer has, such as a class token, counts as a module with one weight."""
    if not path or not (found := _FIELDS.fullmatch(str(path[-1]))):
        return path, "weight"
    if found["depth"] is None:
        return path[:-1], found[0]
    direction = found["reverse"] or ""
    return (*path[:-1], int(found["depth"]), int(bool(direction))), found["recurrent"] + direction


def _read_file(path: Path) -> dict[str, Any]:
    if path.suffix in (".pt", ".pth", ".bin", ".ckpt"):
        raise ValueError(f"only PyTorch reads a file such as {path}: pass torch.load(path)")
    header, arrays = read_tensors(path)
    # Of tied arrays a file holds one, and its header says which it is for each of the others.
    return {alias: arrays[key] for alias, key in header.items() if key in arrays and "." in alias} | arrays


def _kept(keys: list[str], ignore: Patterns) -> list[str]:
    left_out = _matching("ignore", ignore, keys)
    return [key for key in keys if key not in left_out and key.rpartition(".")[2] != "num_batches_tracked"]


def _matching(option: str, patterns: Patterns, keys: list[str]) -> set[str]:
    """The keys that the patterns name, or whose modules they do."""
    matching: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not (found := [key for key in keys if fnmatch.fnmatchcase(f"{key}.", f"{pattern}.*")]):
            raise ValueError(f"{option}= has {pattern!r}, but the state_dict has no such key")
        matching.update(found)
    return matching


def _as_array(key: str, value: Any) -> np.ndarray:
    """Floats come out with at least 32 bits, so that sums of biases are not rounded to fewer."""
    if not is_float(array := np.asarray(from_torch(value))):
        raise TypeError(
            f"the state_dict's {key!r} holds {array.dtype}, but only real floats can be taken over. "
            "If the model needs no such array, leave it out with ignore="
        )
    return array.astype(np.float32) if array.dtype.itemsize < 4 else array


def _with_whole_weights(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Each weight that is stored as a gain and a direction, as the product of the two."""
    for gain, direction in _NORMALISED:
        for prefix in [key.removesuffix(gain) for key in arrays if key.endswith(gain)]:
            if prefix + direction in arrays:
                g, v = arrays.pop(prefix + gain), arrays.pop(prefix + direction)
                axes = tuple(axis for axis in range(v.ndim) if not g.ndim or g.shape[axis] == 1)
                arrays[prefix + "weight"] = v * (g / np.sqrt(np.square(v).sum(axes, keepdims=True)))
    return arrays
