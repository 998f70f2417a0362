"""What can't be exported is refused by name, and users' text never becomes code."""

import ctypes
import importlib.util
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from exported import SMALL_NETS, STRICT, Case, call_c, including, needs_compiler, needs_julia, run_julia

import jaxflux as jf
from jaxflux.export import ExportError

XOR = SMALL_NETS["xor"]
TARGETS = {
    "sympy": lambda *arguments, folder: jf.export.to_sympy(*arguments),
    "c": lambda *arguments, folder: jf.export.to_c(*arguments, folder / "net.c"),
    "julia": lambda *arguments, folder: jf.export.to_julia(*arguments, folder / "net.jl"),
    "engee": lambda *arguments, folder: jf.export.to_engee(*arguments, folder / "net.jl"),
    "fmu": lambda *arguments, folder: jf.export.to_fmu(*arguments, folder / "net.fmu", binary=False),
    "onnx": lambda *arguments, folder: jf.export.to_onnx(*arguments, folder / "net.onnx"),
}


class Median(jf.Layer):
    def forward(self, params, x):
        return jax.jit(jnp.sort)(x)[:, 1:2]


@pytest.mark.parametrize("target", TARGETS)
def test_an_operation_that_no_target_has_is_refused_with_its_layer(target, tmp_path):
    model = jf.Chain(first=jf.Dense(2, 3), head=jf.Parallel(jf.add, jf.Dense(3, 1), Median()))
    with pytest.raises(ExportError, match=r"operation `sort` in Median at model\['head'\]\[1\]"):
        TARGETS[target](*Case(model, XOR.x).arguments, folder=tmp_path)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("target", "function", "message"),
    [
        ("onnx", lambda x: jnp.arctan2(x, x + 1), "`atan2` in <lambda> .* to ONNX"),
        ("sympy", lambda x: jnp.round(x), "`round` in <lambda> .* to SymPy"),
        ("sympy", lambda x: jnp.arange(3.0)[(x > 0).sum(1)], "`gather` in <lambda> .* to SymPy"),
        ("c", lambda x: jax.lax.while_loop(lambda x: x.sum() < 9, lambda x: x + 1, x), "`while`"),
        ("c", lambda x: jax.pure_callback(np.sin, x, x), "`pure_callback`"),
        ("c", lambda x: x.astype(jnp.bfloat16).astype(x.dtype), "where it gives bfloat16"),
        ("c", lambda x: jnp.abs(x * 1j), "complex64"),
        ("c", lambda x: x.astype(int) & 3, "`and` .* on the bits of integers"),
        ("c", lambda x: x.at[:, x.argmax()].set(0), "positions that depend on the input"),
        ("c", lambda x: x - x.mean(0, keepdims=True), r"<lambda> at model\[1\] mixes the samples"),
        ("onnx", lambda x: x.T, r"<lambda> at model\[1\] mixes the samples"),
        ("onnx", lambda x: x.sum(), r"<lambda> at model\[1\] mixes the samples"),
    ],
)
def test_other_refusals_name_their_cause(target, function, message, tmp_path):
    with pytest.raises(ExportError, match=message):
        TARGETS[target](jf.Chain(jf.tanh, function), ({}, {}), XOR.x, folder=tmp_path)


def test_dead_code_is_not_refused():
    def noisy(x):
        jax.debug.print("{}", jnp.sort(x))
        return 2 * x

    assert str(list(jf.export.to_sympy(noisy, {}, XOR.x))) == "[2*x1, 2*x2]"


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_non_finite_weights_are_refused(target, value, tmp_path):
    model, (first, second, last), x = XOR.arguments
    params = first, second | {"bias": np.array([0, value], np.float32)}, last
    with pytest.raises(ExportError, match=rf"params\[1\]\['bias'\] holds {value}"):
        TARGETS[target](model, params, x, folder=tmp_path)


def test_an_example_that_is_not_a_batch_gets_the_remedy():
    model, params, x = XOR.arguments
    with pytest.raises(ValueError, match=r"pass x\[None\]"):
        jf.export.to_sympy(model, params, x[0])
    with pytest.raises(ValueError, match=r"batches of one length.*\(6, 2\), \(1, 2\)"):
        jf.export.to_sympy(jf.Parallel(jf.add, jf.relu), ({},), (x, x[:1]))
    with pytest.raises(ExportError, match="EmbeddingBag must be a batch of samples of one shape"):
        jf.export.to_sympy(jf.EmbeddingBag(4, 2), {"weight": x[:4]}, [[1, 2], [3]])


def test_the_example_may_be_a_list_and_the_parameters_a_run():
    model, params, x = XOR.arguments
    run = jf.Run(params=params, opt_state=(), epoch=0, step=0, history={})
    assert jf.export.to_sympy(model, run, [[0, 1]]) == jf.export.to_sympy(model, params, x)


FILE_NAMES = {'my "net"': "my_net", "2 $(x) #=": "net_2_x", "a*\\ b'": "a_b", "сеть": "net", "xor": "xor"}
COMMENT_ENDS = '*/ error /* =# \n error() #= " $x \\'


def with_awkward_layer_names():
    model = jf.Chain(**{COMMENT_ENDS: jf.Dense(2, 2, jf.tanh), "end": jf.softmax})
    return Case(model, XOR.x)


@needs_compiler
@pytest.mark.parametrize(("stem", "name"), FILE_NAMES.items())
def test_file_and_layer_names_stay_text_in_c(stem, name, tmp_path):
    case = with_awkward_layer_names()
    library = jf.export.compile_c(jf.export.to_c(*case.arguments, tmp_path / f"{stem}.c"), STRICT)
    case.check(call_c(ctypes.CDLL(library)[name], case.x, 2))


@needs_julia
def test_file_and_layer_names_stay_text_in_julia(tmp_path):
    case, jobs = with_awkward_layer_names(), {}
    for stem, name in FILE_NAMES.items():
        path = jf.export.to_julia(*case.arguments, tmp_path / f"{stem}.jl")
        jobs[name] = f"{including(path)}; map({name}, {case.x.tolist()})"
    refused = "try net(x) catch error error isa DimensionMismatch end"
    jobs["sizes"] = f"{including(tmp_path / 'сеть.jl')}; [{refused} for x in ([1], [1, 2, 3], [1 2])]"
    results = run_julia(jobs, tmp_path)
    assert results.pop("sizes").tolist() == [[1]] * 3
    for got in results.values():
        case.check(got)


@pytest.mark.parametrize(
    ("export", "file", "options", "message"),
    [
        ("to_c", "int.c", {}, "'int' already means something in C"),
        ("to_c", "tanhf.c", {}, "'tanhf' already means something in C"),
        ("to_c", "net.c", {"name": "f(void); int g"}, "must be a letter followed by"),
        ("to_c", "net.h", {}, "ends in .c"),
        ("to_julia", "end.jl", {}, "'end' already means something in Julia"),
        ("to_julia", "tanh.jl", {}, "'tanh' already means something in Julia"),
        ("to_engee", "net.jl", {"inputs": ["a", "b) = run(`ls`) #"]}, "must be a letter followed by"),
        ("to_engee", "net.jl", {"inputs": ["a", "end"]}, "'end' already means something"),
        ("to_engee", "net.jl", {"inputs": ["a", "t"]}, "'t' already means something"),
        ("to_engee", "net.jl", {"inputs": ["a", "a"]}, "two ports are named 'a'"),
        ("to_engee", "net.jl", {"inputs": "ab"}, "has 2 inputs, but 1 names"),
        ("to_engee", "net.jl", {"labels": [1, 2, 3]}, "has 2 classes, but there are 3 labels"),
        ("to_engee", "net.jl", {"labels": [1, print]}, "label must be text"),
        ("to_fmu", "net.fmu", {"inputs": ["a", "y1"], "binary": False}, "two ports are named 'y1'"),
        ("to_fmu", "net.fmu", {"outputs": ["a", "b\n"], "binary": False}, "printable text"),
        ("to_fmu", "net.fmu", {"sample_time": 0}, "positive number of seconds"),
    ],
)
def test_unusable_names_and_options_are_refused(export, file, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        getattr(jf.export, export)(*XOR.arguments, tmp_path / file, **options)
    assert list(tmp_path.iterdir()) == []


def test_missing_tools_say_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert not jf.export.has_compiler()
    with pytest.raises(FileNotFoundError, match="no C compiler.*Install gcc or clang"):
        jf.export.to_fmu(*XOR.arguments, tmp_path / "net.fmu")
    path = jf.export.to_fmu(*XOR.arguments, tmp_path / "net.fmu", binary=False)
    assert zipfile.Path(path, "sources/net.c").exists()
    with pytest.raises(ModuleNotFoundError, match=r"pip install 'jaxflux\[cross\]'"):
        jf.export.to_fmu(*XOR.arguments, tmp_path / "net.fmu", binary=False, platforms=["win64"])
    with pytest.raises(ModuleNotFoundError, match=r"pip install 'jaxflux\[onnx\]'"):
        jf.export.to_onnx(*XOR.arguments, tmp_path / "net.onnx")
