"""An ONNX file with a free batch size."""

import importlib.util
from pathlib import Path
from typing import Any

from ..arrays import Tree
from ..paths import PathLike
from .names import output_path, write_file
from .tracing.program import Program


def to_onnx(model: Any, params: Tree, example: Any, path: PathLike) -> Path:
    """Writes an ONNX file that takes and gives the model's own shapes, at any batch size; gives the path.

    The input is named `x` and the output `y`; several are `x1`, `x2`, ... and `y1`, `y2`, ...
    The entries of a dict are named by their keys.
    Where the data had names, the file's metadata lists the columns as JSON, under `inputs` and `outputs`.

    >>> import onnx, tempfile
    >>> model = jf.Dense(2, 3, jf.tanh)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = jf.export.to_onnx(model, model.init(0), np.zeros((1, 2)), f"{folder}/net.onnx")
    ...     graph = onnx.load(path).graph
    >>> [node.op_type for node in graph.node]
    ['MatMul', 'Add', 'Tanh', 'Identity']
    """
    if importlib.util.find_spec("onnx") is None:
        raise ModuleNotFoundError("to_onnx needs the onnx package: pip install 'jaxflux[onnx]'", name="onnx")
    from .onnx_graph import build_model

    path = output_path(path, ".onnx")
    return write_file(path, build_model(Program(model, params, example)).SerializeToString())
