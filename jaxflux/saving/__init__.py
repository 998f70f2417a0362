"""A model with its parameters or its whole `Run`, in one safetensors file that holds no code."""

import functools
import json
import os
import zlib
from pathlib import Path
from typing import Any

import jax

from ..arrays import Tree, checksum
from ..layers.fit import misfit
from ..layers.nesting import as_layer
from ..paths import PathLike, resolve
from ..results import Run, as_one
from ..runtime.choosing import default_shardings
from ..runtime.hosts import hosts_of, is_split_over_hosts
from ..runtime.shares import place
from . import architecture, contents, shards
from .atomic import write_atomically
from .tensor_file import read_tensors

__all__ = ["load", "save"]

_FORMAT = "jaxflux"
# A file that has its sharded arrays in a folder beside it is of the second version.
_VERSION, _WITH_SHARDS = "1", "2"


def save(path: str | os.PathLike[str], model: Any, params_or_run: Tree) -> None:
    """Writes the model's architecture, and its parameters or a whole `Run`, to one safetensors file.

    `path` holds the old file or the new one at every moment, even if the process is killed. `model` may be
    None, for parameters that belong to no single model. The `Runs` of `train_many` are saved as one
    `Ensemble`. If arrays are split over hosts, all must call this, and each writes its parts into the folder
    `path + ".shards"`.

    >>> import tempfile
    >>> model = jf.Chain(jf.Dense(2, 3, jf.relu), jf.softmax)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     jf.save(f"{folder}/net.safetensors", model, model.init(0))
    ...     jf.load(f"{folder}/net.safetensors")[0]
    Chain(Dense(2, 3, relu), softmax)
    """
    if not isinstance(path, str | os.PathLike) or not (model is None or callable(model)):
        raise TypeError("save takes a path, the model (or None), and then its parameters or a Run")
    model, params_or_run = as_one(model, params_or_run)
    if model is not None and (problem := _misfit(model, params_or_run)):
        raise ValueError(f"{path} was not written, since the parameters don't fit the model: {problem}")
    tensors: dict[str, Any] = {}
    tree, layers = contents.encode(params_or_run, tensors), architecture.encode(model, tensors)
    split = {name: tensors.pop(name) for name in list(tensors) if is_split_over_hosts(tensors[name])}
    with (hosts := hosts_of(split)).together():
        entry = shards.write(resolve(path), split, hosts) if split else None
        if hosts.own == 0:
            _write(path, layers, tree | {"shards": entry} if entry else tree, tensors, entry is not None)
            shards.remove_all_but(resolve(path), entry)


def _write(path: PathLike, layers: Any, tree: Any, tensors: dict[str, Any], has_shards: bool) -> None:
    import safetensors.numpy

    if isinstance(tree, dict):
        tree["checksum"] = _checksum(layers, tree, tensors)
    header = {
        "format": _FORMAT,
        "version": _WITH_SHARDS if has_shards else _VERSION,
        "model": json.dumps(layers),
        "tree": json.dumps(tree),
    }
    try:
        write_atomically(resolve(path), lambda new: safetensors.numpy.save_file(tensors, new, header))
    except safetensors.SafetensorError as error:
        raise OSError(f"{path} was not written: {error}") from None


def load(path: str | os.PathLike[str], model: Any = None, *, devices: Any = None) -> tuple[Any, Tree]:
    """The model and the parameters or `Run` that `save` wrote. No code from the file is run.

    A model with a lambda or a layer of your own can't be built from the file, so pass it as `model`. Its
    architecture and the shapes of its parameters are checked against the file's. With `devices`, the arrays
    are split over those as by `shard_params=True`. Arrays that were split over hosts are by default split
    over all devices, however many there are now.

    >>> import tempfile
    >>> model = jf.Chain(jf.Dense(2, 3), lambda x: x**2)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     jf.save(f"{folder}/net.safetensors", model, model.init(0))
    ...     model, params = jf.load(f"{folder}/net.safetensors", model)
    >>> params[0]["weight"].shape
    (2, 3)
    """
    sharding_for = functools.cache(lambda: default_shardings("all" if devices is None else devices))
    put = jax.device_put if devices is None else lambda array: place(array, sharding_for()(array.shape))
    return _read(path, model, put, lambda entry: shards.read(resolve(path), entry, sharding_for()))


def records_in(path: PathLike, model: Any) -> Tree:
    """What `load` gives, but without putting any array on a device, or reading any shard."""
    return _read(path, model, None, shards.shapes_in)[1]


def _read(path: PathLike, model: Any, put: Any, read_shards: Any) -> tuple[Any, Tree]:
    if not (model is None or callable(model)):
        raise TypeError(f"load takes a path and perhaps the model, but got a {type(model).__name__} for that")
    header, tensors = read_tensors(resolve(path), _check_format)
    try:
        saved, tree = json.loads(header["model"]), json.loads(header["tree"])
        # The first release wrote no checksum.
        written = tree.pop("checksum", None) if isinstance(tree, dict) else None
        if written not in (None, _checksum(saved, tree, tensors)):
            raise ValueError("its contents don't match their checksum")
        split = read_shards(tree["shards"]) if header["version"] == _WITH_SHARDS else {}
        params_or_run = contents.decode(tree, tensors | split, put)
        if model is None:
            model, difference = architecture.decode(saved, tensors), None
            if not (model is None or callable(model)):
                raise TypeError(f"{model!r} is not a model")
        else:
            difference = saved and architecture.difference(saved, architecture.encode(model, {}))
    except architecture.NeedsModel as error:
        raise ValueError(
            f"{path} holds a model with {error}, which is not one of jaxflux's layers or their functions. "
            "Loading runs no code from a file, so build the model and pass it: jf.load(path, model)"
        ) from None
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from error
    shapes = model is not None and _misfit(model, params_or_run)
    if problems := [problem for problem in (difference, shapes) if problem]:
        raise ValueError(f"{path} doesn't fit the model: {'; '.join(problems)}")
    return model, params_or_run


def _misfit(model: Any, params_or_run: Tree) -> str | None:
    return misfit(as_layer(model), params_or_run.params if isinstance(params_or_run, Run) else params_or_run)


def _checksum(model: Any, tree: Any, tensors: dict[str, Any]) -> int:
    arrays = [
        (name, array.dtype.name, array.shape, checksum(array)) for name, array in sorted(tensors.items())
    ]
    return zlib.crc32(json.dumps([model, tree, arrays]).encode())


def _check_format(path: Path, header: dict[str, str]) -> None:
    if header.get("format") != _FORMAT:
        raise ValueError(f"{path} is a safetensors file, but jf.save didn't write it")
    if header.get("version") not in (_VERSION, _WITH_SHARDS):
        raise ValueError(
            f"{path} has format version {header.get('version')}, and this jaxflux reads up to version "
            f"{_WITH_SHARDS}: upgrade jaxflux"
        )
