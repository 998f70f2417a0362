"""A trained model as a formula, as standalone code, or as a block for a simulator.

`tracing/` turns a model's inference into the shared form of `graph/`. Each target prints that form:
`formulas` and `onnx` directly, `c` and `julia` through `loops/`. `fmu` wraps the C, and `engee` the Julia.
"""

from .c import to_c
from .compiler import compile_c, has_compiler
from .engee import engee_call, to_engee
from .fmu import to_fmu
from .formulas import to_sympy
from .graph.nodes import ExportError
from .julia import to_julia
from .onnx import to_onnx

__all__ = [
    "ExportError",
    "compile_c",
    "engee_call",
    "has_compiler",
    "to_c",
    "to_engee",
    "to_fmu",
    "to_julia",
    "to_onnx",
    "to_sympy",
]
