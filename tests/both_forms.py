"""Holding a function in its tuned form to a reference: in value, reverse mode and forward mode."""

import contextlib
import os
from unittest import mock

import jax
import numpy as np
from hypothesis import strategies as st

from jaxflux import kernels
from jaxflux.kernels import choice
from jaxflux.kernels.cpu import blocks, calls, contraction, host

DRAWS = int(os.environ.get("JAXFLUX_DRAWS", 0))
# Lanes, registers and threads. LLVM splits a vector that is wider than this machine's.
machines = st.tuples(st.sampled_from([(16, 32), (8, 16), (4, 32), (4, 16)]), st.sampled_from([1, 2, 3, 8]))


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype("float32") for shape in shapes]


@contextlib.contextmanager
def on_machine(machine):
    """With a tiny cache and cheap threads, so that small arrays are cut up as large ones are."""
    (lanes, registers), threads = machine
    with (
        kernels.tuned_for_cpu(True, threads),
        choice.built_for(host.find_host()._replace(lanes=lanes, registers=registers)),
        mock.patch.object(calls, "_WORTH_A_THREAD", 50),
        mock.patch.multiple(blocks, CACHED=500, _FEWEST_TERMS=4, _FIRST_CACHE=8, _WORTH_PACKING=2),
        mock.patch.object(contraction, "STREAMED", 1000),
    ):
        yield


def assert_same(function, *args, reference=None, machine=None):
    with on_machine(machine) if machine else kernels.tuned_for_cpu(True):
        found = jax.jit(lambda *args: function(*args))(*args)
    with kernels.tuned_for_cpu(False), jax.default_matmul_precision("highest"):
        expected = jax.jit(lambda *args: (reference or function)(*args))(*args)
    assert jax.tree.map(np.shape, found) == jax.tree.map(np.shape, expected)
    for tuned, plain in zip(*map(jax.tree.leaves, (found, expected))):
        np.testing.assert_allclose(tuned, plain, rtol=0, atol=2e-5 * max(1, np.abs(plain).max()))


def wave(tree):
    return jax.tree.map(lambda a: np.cos(np.arange(a.size, dtype=a.dtype)).reshape(a.shape), tree)


def assert_same_derivatives(function, *args, reference=None, machine=None):
    def with_derivatives(function):
        def everything(*args):
            y, pull_back = jax.vjp(function, *args)
            return y, pull_back(wave(y)), jax.jvp(function, args, wave(args))[1]

        return everything

    reference = with_derivatives(reference or function)
    assert_same(with_derivatives(function), *args, reference=reference, machine=machine)
