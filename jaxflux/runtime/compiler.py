"""Settings of XLA for the programs that jaxflux compiles, by the size of their work. None is global.

None is stable API either. So a program that fails to compile is tried without those that are gone. It never
gets one that the user has set in `XLA_FLAGS`.
"""

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..kernels import ONE_KERNEL
from ..traces.graph import graph_of
from ..traces.work import NO_WORK, Work, work_of

# The time to compile one kernel grows with the square of its operations.
_MOST_OPERATIONS = 1500
# For a loop over no more numbers than this, waking a thread costs more than it saves.
WORTH_SPLITTING = 2**18
_FEW_NUMBERS = 2**14

# What else XLA can compile into one kernel: no sorting, scattering, callbacks or linear algebra.
_SELF_CONTAINED = """
    abs add add_any and argmax bitcast_convert_type concatenate convert_element_type copy div
    dot_general dynamic_slice eq erf erfc exp expm1 gather ge gt integer_pow iota is_finite jaxflux_operation
    le log log1p logistic lt max min mul ne neg not one_minus_square or pad pow random_bits random_fold_in
    random_split random_unwrap random_wrap reduce_and reduce_max reduce_min reduce_or reduce_sum rem rev rsqrt
    select_n shift_left shift_right_logical sign slice split sqrt square squeeze stack stop_gradient sub tanh
    transpose unstack xor
"""

_CUDA = {
    # The loop's condition stays on the GPU, in a CUDA graph, in place of a visit to the host at each step.
    "xla_gpu_enable_command_buffer": (
        "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE,DYNAMIC_SLICE_FUSION"
    ),
}

# XLA's library for sums can give wrong results, as for a layer norm's gradient in JAX 0.12.2. So on a CPU
# even the plain plan leaves it only the products.
_LIBRARY = "xla_cpu_experimental_ynn_fusion_type"
_SKIPPED, _LEVEL = "xla_disable_hlo_passes", "xla_backend_optimization_level"
_SOUND = {_LIBRARY: "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"}

# Otherwise each CPU device gathers all split parameters at once, and holds all their gradients whole.
_ONE_LAYER_AT_A_TIME = {
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    _SKIPPED: "cpu-all-reduce-combiner",
}

Run = Callable[[list[Any], list[Any]], list[Any]]


class Jitted(NamedTuple):
    """A function under `jax.jit`, and the settings to compile it with. It may give spare last outputs."""

    function: Any
    options: dict[str, Any]


def jit_plainly(run: Run, platform: str, donates: bool = False) -> Jitted:
    """If it `donates`, the outputs of `run` may take over the memory of its second list of arrays."""
    # A program is known on the disk by its text, which must therefore show which arguments it reads.
    jitted = jax.jit(run, donate_argnums=(1,) * donates, keep_unused=True)
    return Jitted(jitted, _not_the_users(_SOUND if platform == "cpu" else {}))


def jit_with_split_parameters(run: Run, platform: str, donates: bool) -> Jitted:
    jitted, options = jit_plainly(run, platform, donates)
    return Jitted(jitted, options | _not_the_users(_ONE_LAYER_AT_A_TIME if platform == "cpu" else {}))


def jit_program(
    run: Run, traced: Any, platform: str, donates: bool = False, *, threads: bool = True
) -> Jitted:
    """`run`, which evaluates the program `traced`, with the settings that suit it."""
    jitted = jit_plainly(run, platform, donates).function
    if platform != "cpu":
        is_cuda = platform == "gpu" and "cuda" in jax.devices("gpu")[0].client.platform_version.lower()
        return Jitted(jitted, _not_the_users(_CUDA if is_cuda else {}))
    work = work_of(graph_of(traced))
    # At level 3, LLVM unrolls a short last axis whole, and then gathers along the one before it.
    options = {"xla_cpu_prefer_vector_width": 512, _LEVEL: 2} | _SOUND
    if _is_over_at_once(traced.jaxpr, work):
        options[_LEVEL] = 0
    skipped = ["cpu-parallel-task-assigner"] if work.largest_array <= WORTH_SPLITTING or not threads else []
    if _fits_one_kernel(traced.jaxpr, work):
        needed = {_LIBRARY: "", _SKIPPED: ",".join([*skipped, "tree_reduction_rewriter"])}
        if _usable(_not_the_users(needed), platform) == needed and _can_mark_calls():
            return Jitted(jax.jit(functools.partial(_as_one_kernel, run)), _not_the_users(options | needed))
    # XLA would run even some large loops as one kernel on one thread, and such a kernel can't hold a barrier.
    skipped.append("small-while-loop-hoisting")
    return Jitted(jitted, _not_the_users(options | {_SKIPPED: ",".join(skipped)}))


def compile_with(lowered: Any, options: dict[str, Any], platform: str) -> Any:
    try:
        return lowered.compile(options)
    except Exception:
        if (usable := _usable(options, platform)) == options:
            raise
    return lowered.compile(usable)


def _not_the_users(options: dict[str, Any]) -> dict[str, Any]:
    users = {flag.lstrip("-").partition("=")[0] for flag in os.environ.get("XLA_FLAGS", "").split()}
    return {name: value for name, value in options.items() if name not in users}


def _usable(options: dict[str, Any], platform: str) -> dict[str, Any]:
    ours = tuple(options.items())
    return dict(ours if _compiles(ours, platform) else (one for one in ours if _compiles((one,), platform)))


@functools.cache
def _compiles(options: tuple[tuple[str, Any], ...], platform: str) -> bool:
    try:
        with jax.default_device(platform):
            return not options or bool(jax.jit(lambda x: x).lower(0).compile(dict(options)))
    except Exception:
        return False


@functools.cache
def _can_mark_calls() -> bool:
    try:
        jax.eval_shape(lambda x: _as_one_kernel(lambda _, arguments: arguments, [], [x]), 0.0)
    except Exception:
        return False
    return True


def _is_over_at_once(jaxpr: Any, work: Work) -> bool:
    """Whether optimising the code would take longer than a thousand calls of it could gain."""
    sizes = [work.largest_array, *(variable.aval.size for variable in jaxpr.outvars)]
    return not work.largest_product and max(sizes) <= _FEW_NUMBERS and not {"while", "scan"} & work.primitives


def _fits_one_kernel(jaxpr: Any, work: Work) -> bool:
    inputs = [variable.aval for variable in (*jaxpr.constvars, *jaxpr.invars)]
    usual = all(a.size and a.dtype.name in ("bool", "int32", "uint32", "float32", "float64") for a in inputs)
    is_small = (
        max(work.largest_product, work.largest_array) <= ONE_KERNEL and work.operations <= _MOST_OPERATIONS
    )
    known = "while" in work.primitives and work.primitives <= {*NO_WORK, *_SELF_CONTAINED.split()}
    return usual and is_small and known


def _as_one_kernel(run: Run, constants: list[Any], arguments: list[Any]) -> list[Any]:
    """The outputs of `run`, and one more to drop."""
    from jax.experimental.xla_metadata import set_xla_metadata

    def using_every_input(constants: list[Any], arguments: list[Any]) -> list[Any]:
        # XLA aborts on such a kernel if it finds an input to be unused.
        firsts = [jnp.ravel(array)[0].astype(jnp.float32) for array in (*constants, *arguments)]
        return [*run(constants, arguments), sum(firsts)]

    # Traced outside the block, so that only the call is marked, and not each operation inside it.
    [call] = jax.make_jaxpr(jax.jit(using_every_input))(constants, arguments).eqns
    with set_xla_metadata(xla_cpu_small_call="true", inlineable="false"):
        return call.primitive.bind(*constants, *arguments, **call.params)
