"""Kernels for the CPU, written as LLVM's IR, compiled by llvmlite, and called through XLA's FFI."""
