"""Reading the JSON file that a few lines of Julia make of `Flux.state(model)`."""

import json
import os
from typing import Any

import numpy as np

from ..arrays import Tree
from ..paths import resolve


def read_flux_state(path: str | os.PathLike[str]) -> Tree:
    """The `state` for `params_from_flux`, from the file that the manual's "Coming from Flux" page writes.

    An array is stored as its Julia shape and its values in column-major order.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "state.json")
    ...     _ = path.write_text('{"weight": {"shape": [2, 2], "data": [1.0, 2.0, 3.0, 4.0]}}')
    ...     jf.interop.read_flux_state(path)["weight"].tolist()
    [[1.0, 3.0], [2.0, 4.0]]
    """
    try:
        return json.loads(resolve(path).read_bytes(), object_hook=_decoded)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a whole Flux state in JSON: {error}") from None


def _decoded(node: dict[str, Any]) -> Any:
    if node.keys() != {"shape", "data"}:
        return node
    array = np.array(node["data"], np.float64).reshape(node["shape"], order="F")
    with np.errstate(over="ignore"):
        single = array.astype(np.float32)
    return single if np.array_equal(single, array, equal_nan=True) else array
