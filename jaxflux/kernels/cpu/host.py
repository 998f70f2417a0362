"""The processor that kernels are built for, and whether they can be built at all."""

import functools
import re
import sys
from pathlib import Path
from typing import NamedTuple

import jax

# The versions of XLA's FFI whose structures `ffi.ll` has been checked against.
_KNOWN_VERSIONS = {(0, 3), (0, 4), (0, 5), (0, 6)}


class Host(NamedTuple):
    """LLVM's names for the processor and its features, and its vector registers, in float32 lanes."""

    name: str
    features: str
    lanes: int
    registers: int


@functools.cache
def ffi_version() -> tuple[int, ...]:
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    return tuple(int(number) for number in re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header))


@functools.cache
def find_host() -> Host | None:
    """None without llvmlite, or with an FFI that we don't know."""
    try:
        from llvmlite import binding as llvm

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        name, features, version = llvm.get_host_cpu_name(), llvm.get_host_cpu_features(), ffi_version()
        llvm.check_jit_execution()
    except ImportError, OSError, RuntimeError:
        return None
    if version not in _KNOWN_VERSIONS or sys.maxsize < 2**32:
        return None
    lanes = 16 if features.get("avx512f") else 8 if features.get("avx2") else 4
    return Host(name, features.flatten(), lanes, 32 if lanes == 16 or features.get("neon") else 16)
