"""Settings of XLA for the programs that jaxflux compiles, by the size of their arrays. None is global."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core

# Below these sizes of the largest array that a program computes, a call costs more than its arithmetic, and
# waking a thread more than it saves.
_ONE_KERNEL, _ONE_THREAD = 2**13, 2**15

# These pass arrays on, fill them or change them in place, so their outputs' sizes say nothing of the work.
_NO_WORK = {
    "while",
    "cond",
    "scan",
    "jit",
    "reshape",
    "broadcast_in_dim",
    "dynamic_update_slice",
    "optimization_barrier",
}
# What XLA can compile into one kernel: no sorting, scattering, callbacks or linear algebra.
_SELF_CONTAINED = _NO_WORK | set(
    ["abs", "add", "add_any", "and", "argmax", "concatenate", "convert_element_type", "copy", "custom_jvp_call", "div", "dot_general", "dynamic_slice", "eq", "erf", "erfc", "exp", "expm1", "gather", "ge", "gt", "integer_pow", "iota", "is_finite", "jaxflux_product", "le", "log", "log1p", "logistic", "lt", "max", "min", "mul", "ne", "neg", "not", "or", "pad", "pow", "random_bits", "random_fold_in", "random_split", "random_wrap", "reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_sum", "rem", "rev", "rsqrt", "select_n", "shift_left", "shift_right_logical", "bitcast_convert_type", "sign", "slice", "split", "sqrt", "square", "squeeze", "stack", "stop_gradient", "sub", "tanh", "one_minus_square", "transpose", "unstack", "xor"]
)

_GPU = {
    # The loop's condition stays on the GPU, in a CUDA graph, in place of a visit to the host at each step.
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE",
    "xla_gpu_command_buffer_scheduling_mode": "CONCURRENT",
    # Trying Triton's products takes seconds of compilation, and cuBLAS is as fast in full precision.
    "xla_gpu_enable_triton_gemm": False,
}


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from _equations(inner)


def _work(equation: Any) -> int:
    """The size of an operation's output or, for a product, its number of multiplications."""
    size = lambda variable: getattr(variable.aval, "size", 0)
    if equation.primitive.name in ("dot_general", "jaxflux_product"):
        return math.isqrt(math.prod(map(size, (*equation.invars, *equation.outvars))))
    return max(map(size, equation.outvars), default=0)


def jit_program(jaxpr: Any, platform: str, devices: int) -> Callable[..., Any]:
    """The traced program as a compiled function of its list of constants and its list of arguments."""
    run = lambda constants, arguments: jax.core.eval_jaxpr(jaxpr, constants, *arguments)
    if devices > 1 or platform != "cpu":
        return jax.jit(
            run, compiler_options=_GPU if devices == 1 and platform == "gpu" and _is_cuda() else None
        )
    equations = list(_equations(jaxpr))
    working = (equation for equation in equations if equation.primitive.name not in _NO_WORK)
    largest = max(map(_work, working), default=0)
    options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
    skipped = ["cpu-parallel-task-assigner"] if largest <= _ONE_THREAD else []
    if largest <= _ONE_KERNEL and all(equation.primitive.name in _SELF_CONTAINED for equation in equations):
        options["xla_cpu_experimental_ynn_fusion_type"] = ""
        skipped.append("tree_reduction_rewriter")
        run = functools.partial(_as_one_kernel, run)
    elif jax.__version_info__ < (0, 12):
        # These versions drop barriers before they fuse, and can't put a loop that keeps one into one kernel.
        skipped += ["cse_barrier_expander", "small-while-loop-hoisting"]
    options |= {"xla_disable_hlo_passes": ",".join(skipped)} if skipped else {}
    return jax.jit(run, compiler_options=options)


def _is_cuda() -> bool:
    return "cuda" in jax.devices("gpu")[0].client.platform_version.lower()


def _as_one_kernel(run: Callable[..., Any], *arguments: Any) -> Any:
    # Traced outside the block, so that only the call is marked, and not each operation inside it.
    [call] = jax.make_jaxpr(jax.jit(run))(*arguments).eqns
    with set_xla_metadata(xla_cpu_small_call="true", inlineable="false"):
        return call.primitive.bind(*jax.tree.leaves(arguments), **call.params)
