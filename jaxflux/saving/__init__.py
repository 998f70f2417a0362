"""A model with its parameters or its whole `Run`, in one safetensors file that holds no code."""

import json
import os
import zlib
from pathlib import Path
from typing import Any

from ..arrays import Tree, checksum
from ..layers.fit import misfit
from ..layers.nesting import as_layer
from ..paths import resolve
from ..results import Run, as_one
from . import architecture, contents
from .atomic import write_atomically
from .tensor_file import read_tensors

__all__ = ["load", "save"]

_FORMAT = "jaxflux"
_VERSION = 1


def save(path: str | os.PathLike[str], model: Any, params_or_run: Tree) -> None:
    """Writes the model's architecture, and its parameters or a whole `Run`, to one safetensors file.

    `path` holds the old file or the new one at every moment, even if the process is killed. `model` may be
    None, for parameters that belong to no single model. The `Runs` of `train_many` are saved as one
    `Ensemble`.

    >>> import tempfile
    >>> model = jf.Chain(jf.Dense(2, 3, jf.relu), jf.softmax)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     jf.save(f"{folder}/net.safetensors", model, model.init(0))
    ...     jf.load(f"{folder}/net.safetensors")[0]
    Chain(Dense(2, 3, relu), softmax)
    """
    import safetensors.numpy

    if not isinstance(path, str | os.PathLike) or not (model is None or callable(model)):
        raise TypeError("save takes a path, the model (or None), and then its parameters or a Run")
    model, params_or_run = as_one(model, params_or_run)
    if model is not None and (problem := _misfit(model, params_or_run)):
        raise ValueError(f"{path} was not written, since the parameters don't fit the model: {problem}")
    tensors: dict[str, Any] = {}
    tree, layers = contents.encode(params_or_run, tensors), architecture.encode(model, tensors)
    if isinstance(tree, dict):
        tree["checksum"] = _checksum(layers, tree, tensors)
    header = {
        "format": _FORMAT,
        "version": str(_VERSION),
        "model": json.dumps(layers),
        "tree": json.dumps(tree),
    }
    try:
        write_atomically(resolve(path), lambda new: safetensors.numpy.save_file(tensors, new, header))
    except safetensors.SafetensorError as error:
        raise OSError(f"{path} was not written: {error}") from None


def load(path: str | os.PathLike[str], model: Any = None) -> tuple[Any, Tree]:
    """The model and the parameters or `Run` that `save` wrote. No code from the file is run.

    A model with a lambda or a layer of your own can't be built from the file, so pass it as `model`. Its
    architecture and the shapes of its parameters are checked against the file's.

    >>> import tempfile
    >>> model = jf.Chain(jf.Dense(2, 3), lambda x: x**2)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     jf.save(f"{folder}/net.safetensors", model, model.init(0))
    ...     model, params = jf.load(f"{folder}/net.safetensors", model)
    >>> params[0]["weight"].shape
    (2, 3)
    """
    if not (model is None or callable(model)):
        raise TypeError(f"load takes a path and perhaps the model, but got a {type(model).__name__} for that")
    header, tensors = read_tensors(resolve(path), _check_format)
    try:
        saved, tree = json.loads(header["model"]), json.loads(header["tree"])
        # The first release wrote no checksum.
        written = tree.pop("checksum", None) if isinstance(tree, dict) else None
        if written not in (None, _checksum(saved, tree, tensors)):
            raise ValueError("its contents don't match their checksum")
        params_or_run = contents.decode(tree, tensors)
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
    if header.get("version") != str(_VERSION):
        raise ValueError(
            f"{path} has format version {header.get('version')}, and this jaxflux reads version {_VERSION}: "
            "upgrade jaxflux"
        )
