"""Runs exported models in each target, and builds the models that the export tests share."""

import ctypes
import functools
import shutil
import subprocess

import fmpy
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
import sympy

import jaxflux as jf
from jaxflux.export.julia import string_literal

needs_compiler = pytest.mark.skipif(not jf.export.has_compiler(), reason="needs a C compiler on the path")
needs_julia = pytest.mark.skipif(not shutil.which("julia"), reason="needs `julia` on the path")
STRICT = ("-Wall", "-Wextra", "-Werror", "-pedantic")


def random_params(model, x, seed=0):
    """Parameters in which nothing is zero or one, so that no mistake hides. It compiles nothing."""
    random = np.random.default_rng(seed)

    def fill(path, leaf):
        values = random.normal(size=leaf.shape) / np.sqrt(np.prod(leaf.shape[:-1]) + 1)
        return (0.5 + abs(values) if "var" in jax.tree_util.keystr(path) else values).astype(leaf.dtype)

    return jax.tree.map_with_path(fill, jax.eval_shape(lambda: model.init(0, x)))


def rows(tree, dtype=np.float32):
    """A batch, or several, with each sample as one flat row."""
    return np.hstack([np.reshape(leaf, (len(leaf), -1)).astype(dtype) for leaf in jax.tree.leaves(tree)])


class Case:
    """A model with parameters and a batch, and what JAX computes from them."""

    def __init__(self, model, x, params=None):
        self.model, self.x = model if isinstance(model, jf.Layer) else jf.Chain(model), x
        self._params = params

    @functools.cached_property
    def arguments(self):
        return self.model, random_params(self.model, self.x) if self._params is None else self._params, self.x

    @functools.cached_property
    def outputs(self):
        return jax.tree.leaves(jax.jit(self.model)(*self.arguments[1:]))

    def check(self, got, tolerance=1e-5):
        np.testing.assert_allclose(got, rows(self.outputs, float), rtol=tolerance, atol=tolerance)

    def library(self, folder, optimisation="-O2", **options):
        path = jf.export.to_c(*self.arguments, folder / "net.c", **options)
        return ctypes.CDLL(jf.export.compile_c(path, (*STRICT, optimisation)))

    def in_c(self, folder, **options):
        return call_c(self.library(folder, **options).net, rows(self.x), rows(self.outputs).shape[1])

    def in_onnx(self, folder):
        """The file is made from one sample, and runs on the whole batch."""
        model, params, x = self.arguments
        path = jf.export.to_onnx(model, params, jax.tree.map(lambda leaf: leaf[:1], x), folder / "net.onnx")
        outputs = call_onnx(path, *jax.tree.leaves(x))
        assert [y.shape for y in outputs] == [y.shape for y in self.outputs]
        return rows(outputs)

    def in_sympy(self, layered=False):
        result = jf.export.to_sympy(*self.arguments, layered=layered)
        definitions, formulas = result if layered else ([], result)
        symbols = sympy.symbols(f"x1:{rows(self.x).shape[1] + 1}")
        function = sympy.lambdify(
            symbols, formulas, cse=lambda outputs: (definitions, outputs), docstring_limit=0
        )
        return np.array([function(*row).ravel() for row in rows(self.x, float)])

    def julia_job(self, folder):
        """Code for `run_julia` that computes the batch."""
        folder.mkdir(exist_ok=True)
        path, x = jf.export.to_julia(*self.arguments, folder / "net.jl"), rows(self.x)
        x.tofile(folder / "x")
        samples = f"reshape(reinterpret(Float32, read({string_literal(str(folder / 'x'))})), :, {len(x)})"
        return f"{including(path)}; map(net, eachcol({samples}))"


def pointer(array):
    return array.ctypes.data_as(ctypes.c_void_p)


def call_c(function, x, width, *state):
    x = np.ascontiguousarray(x)
    y = np.full((len(x), width), 777, x.dtype)
    for sample, result in zip(x, y):
        function(*map(pointer, (*state, sample, result)))
    return y


def call_onnx(path, *inputs):
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return session.run(None, {port.name: x for port, x in zip(session.get_inputs(), inputs, strict=True)})


def simulate(path, x, interface):
    """The outputs that FMPy records while row `t` of `x` is held from time `t` to `t + 1`."""
    variables = fmpy.read_model_description(str(path)).modelVariables
    inputs, outputs = ([v.name for v in variables if v.causality == kind] for kind in ("input", "output"))
    times = np.repeat(np.arange(len(x) + 1), 2)[1:-1]
    held = np.rec.fromarrays(
        [times, *np.repeat(x, 2, axis=0).T], dtype=[(n, float) for n in ["time", *inputs]]
    )
    options = {"stop_time": len(x), "output_interval": 1, "record_events": True, "solver": "Euler"}
    result = fmpy.simulate_fmu(str(path), fmi_type=interface, input=held, step_size=1, **options)
    ends = [np.flatnonzero(np.isclose(result["time"], t + 1))[0] for t in range(len(x))]
    return np.transpose([result[name][ends] for name in outputs])


def including(path):
    return f"Base.include(@__MODULE__, {string_literal(str(path))})"


def run_julia(jobs, folder, interpreted=True):
    """Runs each job's code, which gives rows of numbers, in a module of its own but all in one process."""
    script = [
        f"module Job{number}\nabstract type AbstractCausalComponent end\n"
        + "\n".join(statements[:-1])
        + f'\nprintln(join((join(Float64.(collect(row)), " ") for row in ({statements[-1]})), ";"))\nend'
        for number, statements in enumerate(code.split("; ") for code in jobs.values())
    ]
    (folder / "jobs.jl").write_text("\n".join(script))
    speed = ["--compile=min", "-O0"] if interpreted else []
    result = subprocess.run(["julia", "--startup-file=no", *speed, folder / "jobs.jl"], capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    lines = result.stdout.decode().splitlines()
    return {
        name: np.array([row.split() for row in line.split(";")], float)
        for name, line in zip(jobs, lines, strict=True)
    }


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


XOR = jf.Chain(jf.Dense(2, 3, jf.tanh), jf.Dense(3, 2), jf.softmax)
MLP = jf.Chain(jf.Dense(784, 32, jf.relu), jf.Dense(32, 10), jf.softmax)
CNN = jf.Chain(
    *(jf.Conv((2, 2), 1, 16, jf.relu), jf.MaxPool((2, 2)), jf.Conv((2, 2), 16, 8, jf.relu)),
    *(jf.MaxPool((2, 2)), jf.flatten, jf.Dense(288, 10), jf.softmax),
)
_EXTREME = np.array([[1000, -1000], [-1000, 1000], [1000, 1000], [-1000, -1000]], np.float32)
_SHIFT = {"weight": np.eye(2, dtype=np.float32), "bias": np.array([1000, -1000], np.float32)}
SMALL_NETS = {
    "xor": Case(XOR, normal(6, 2)),
    "perceptron": Case(jf.Dense(1, 1, jf.sigmoid), normal(6, 1)),
    "branching": Case(
        jf.Chain(
            jf.Dense(3, 4),
            jf.BatchNorm(4, jf.relu),
            jf.Dropout(0.5),
            jf.Parallel(jf.vcat, jf.Dense(4, 2, jf.tanh), lambda x: jnp.sin(x[:, ::2]) ** 2 / 3),
            jf.Dense(4, 2),
        ),
        normal(6, 3),
    ),
    "extreme softmax": Case(jf.softmax, _EXTREME),
    "extreme sigmoid": Case(jf.sigmoid, _EXTREME),
    "extreme bias": Case(jf.Chain(jf.Dense(2, 2), jf.softmax), _EXTREME / 2, (_SHIFT, {})),
}
