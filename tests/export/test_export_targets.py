"""What is particular to each target: exact weights, sizes, formulas, ports, and the MNIST nets."""

import ctypes
import re
import subprocess
import zipfile

import fmpy
import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sympy
from exported import (
    CNN,
    MLP,
    SMALL_NETS,
    STRICT,
    Case,
    call_c,
    including,
    needs_compiler,
    needs_julia,
    normal,
    random_params,
    rows,
    run_julia,
    simulate,
)
from fmpy.validation import validate_fmu
from hypothesis import strategies as st

import jaxflux as jf

ARTICLE_NETS = ("xor", "perceptron", "branching")


def awkward_weights(count):
    """The identity of a Dense layer, whose weights are any finite bits and the edges of float32."""
    bits = np.random.default_rng(0).integers(2**32, size=count, dtype=np.uint32).view(np.float32)
    weight = np.where(np.isfinite(bits), bits, np.float32(0.1))
    weight[:5] = 1e-45, 1.1754942e-38, 3.4028235e38, 1e16, 16777216
    return Case(jf.Dense(1, count, bias=False), np.ones((1, 1), np.float32), {"weight": weight[None]}), weight


@needs_compiler
def test_c_weights_are_exact_to_the_bit(tmp_path):
    case, weight = awkward_weights(3000)
    assert case.in_c(tmp_path).tobytes() == weight.tobytes()


@needs_compiler
def test_c_links_through_its_header_and_needs_only_maths(tmp_path):
    case = SMALL_NETS["xor"]
    source = jf.export.to_c(*case.arguments, tmp_path / "net.c")
    assert re.findall(r"#include.*", source.read_text()) == ["#include <math.h>"]
    assert not re.search(r"alloc|static (?!const|inline)", source.read_text())
    (tmp_path / "use.c").write_text(
        '#include "net.h"\n#include "net.h"\n#include "net.c"\n'
        "int sizes(void) { return 10 * NET_INPUT_SIZE + NET_OUTPUT_SIZE; }\n"
    )
    library = ctypes.CDLL(jf.export.compile_c(tmp_path / "use.c", STRICT))
    assert library.sizes() == 22
    case.check(call_c(library.net, case.x, 2))


@needs_compiler
def test_a_second_export_to_the_same_path_is_the_one_that_runs(tmp_path):
    for name in ("xor", "extreme softmax"):
        SMALL_NETS[name].check(SMALL_NETS[name].in_c(tmp_path))


def test_c_grows_with_the_weights_and_not_with_the_operations(tmp_path):
    def size(model, *shape):
        x = np.zeros((1, *shape), np.float32)
        return jf.export.to_c(model, random_params(model, x), x, tmp_path / "net.c").stat().st_size

    convolution = jf.Chain(jf.Conv((3, 3), 2, 8, pad=1), jf.BatchNorm(8, jf.relu), jf.MaxPool((2, 2)))
    assert size(convolution, 120, 120, 2) < 1.1 * size(convolution, 12, 12, 2)
    assert size(jf.LSTM(4, 8), 600, 4) < 1.1 * size(jf.LSTM(4, 8), 60, 4)
    assert size(CNN, 28, 28, 1) < 20 * 3490 + 12_000


@needs_compiler
def test_c_states_a_true_bound_on_its_stack_and_reuses_arrays(tmp_path):
    model = jf.Chain([jf.Dense(64, 64, jf.relu)] * 12)
    x = normal(1, 50, 64)
    arguments = model, random_params(model, x), x, tmp_path / "net.c"
    header = jf.export.to_c(*arguments).with_suffix(".h").read_text()
    stated = int(re.search(r"at most (\d+) bytes", header)[1])
    assert 2 * x.nbytes <= stated < 4 * x.nbytes
    subprocess.run(["cc", "-std=c99", "-O0", "-fstack-usage", "-c", "net.c"], cwd=tmp_path, check=True)
    assert (
        max(int(line.split()[1]) for line in (tmp_path / "net.su").read_text().splitlines()) < stated + 1000
    )
    with pytest.raises(
        jf.export.ExportError, match=f"need {stated:,} bytes of stack, and max_stack is 9,000"
    ):
        jf.export.to_c(*arguments, max_stack=9000)


@needs_compiler
def test_c_passes_on_nan_and_reads_nothing_outside_a_table(tmp_path):
    case = Case(jf.Chain(jf.Embedding(3, 2), jf.relu, jf.MaxPool((2,))), np.array([[0, 2]], np.int32))
    x = np.array([[0, 2], [0, 3], [-1, 0], [4e9, 0], [0, -np.inf], [np.nan, 0]], np.float32)
    y = call_c(case.library(tmp_path).net, x, 2)
    case.check(y[:1])
    assert np.isnan(y[1:]).all()


@needs_compiler
def test_other_precisions(tmp_path):
    model, params, x = SMALL_NETS["xor"].arguments
    short = jf.bf16(params)
    Case(model, x, jf.f32(short)).check(Case(model, x, short).in_c(tmp_path))
    with jax.enable_x64():
        x = x.astype(float) / 3
        case = Case(model, x, jax.tree.map(lambda weight: weight.astype(float) / 3, params))
        case.check(call_c(case.library(tmp_path / "double").net, x, 2), 1e-14)
        np.testing.assert_allclose(case.in_onnx(tmp_path), case.outputs[0], atol=1e-6)


@needs_compiler
@hypothesis.settings(max_examples=10)
@hypothesis.given(st.data())
def test_convolutions_of_any_shape(tmp_path_factory, data):
    draw = lambda low, high: data.draw(st.integers(low, high))
    rank, groups = draw(1, 2), draw(1, 3)
    sizes = lambda low, high: tuple(draw(low, high) for _ in range(rank))
    channels, out = groups * draw(1, 19), groups * draw(1, 9)
    layer = data.draw(st.sampled_from([jf.Conv, jf.ConvTranspose]))
    options = {"stride": sizes(1, 2), "dilation": sizes(1, 2), "pad": sizes(0, 2), "groups": groups}
    model = jf.Chain(layer(sizes(1, 4), channels, out, jf.relu, **options), jf.MaxPool(sizes(1, 4), pad=0))
    case, folder = Case(model, normal(2, *sizes(14, 18), channels)), tmp_path_factory.mktemp("convolution")
    case.check(case.in_c(folder, optimisation=data.draw(st.sampled_from(["-O2", "-O3"]))))
    case.check(case.in_onnx(folder))


@pytest.mark.parametrize("name", [*ARTICLE_NETS, "extreme softmax", "extreme sigmoid"])
def test_the_formula_has_the_models_jacobian(name):
    model, params, x = SMALL_NETS[name].arguments
    symbols = sympy.symbols(f"x1:{x.shape[1] + 1}")
    formula = jf.export.to_sympy(model, params, x)
    assert isinstance(formula, sympy.Matrix) and formula.free_symbols == set(symbols)
    jacobian = sympy.lambdify(symbols, formula.jacobian(symbols))
    expected = jax.jit(jax.vmap(jax.jacobian(lambda row: model(params, row[None])[0])))(x)
    np.testing.assert_allclose([jacobian(*row) for row in x.astype(float)], expected, atol=1e-5)


def test_formulas_with_cases_inside_cases():
    model = jf.Chain(jf.Dense(2, 3, jf.leakyrelu), jf.Dense(3, 1, jf.elu), jnp.abs)
    x = normal(5, 2)
    params, symbols = random_params(model, x), sympy.symbols("u v")
    formula = jf.export.to_sympy(model, params, x, inputs=["u", "v"])
    jacobian = sympy.lambdify(symbols, formula.jacobian(symbols))
    expected = jax.jit(jax.vmap(jax.jacobian(lambda row: model(params, row))))(x)
    np.testing.assert_allclose([jacobian(*row) for row in x.astype(float)], expected, atol=1e-5)
    assert r"\begin{cases}" in sympy.latex(formula)
    np.testing.assert_allclose(
        np.ravel(formula.subs(zip(symbols, x[0]))).astype(float), model(params, x[0]), 1e-5
    )


@pytest.mark.parametrize("activation", [jf.relu, jf.relu6, jf.softplus, jf.logsigmoid, jf.softmax])
def test_substituting_numbers_gives_the_value_and_the_slope_even_at_zero(activation):
    x, symbols = np.array([[0, 0], [-1, 7], [0.5, -2]], np.float32), sympy.symbols("x1 x2")
    formula = jf.export.to_sympy(activation, {}, x)
    both = formula.row_join(formula.jacobian(symbols))
    got = np.array([both.subs(dict(zip(symbols, row))).tolist() for row in x.tolist()], float)
    np.testing.assert_allclose(got[..., 0], activation(x), atol=1e-6)
    np.testing.assert_allclose(got[..., 1:], jax.jit(jax.vmap(jax.jacobian(activation)))(x), atol=1e-6)


def test_a_deep_net_is_refused_as_one_formula_but_fits_layer_by_layer():
    case = Case(jf.Chain([jf.Dense(6, 6, jf.tanh)] * 20), normal(3, 6))
    with pytest.raises(jf.export.ExportError, match="over a billion terms.*layered=True"):
        jf.export.to_sympy(*case.arguments)
    definitions, outputs = jf.export.to_sympy(*case.arguments, layered=True)
    assert [str(symbol) for symbol, _ in definitions] == [f"h{i + 1}" for i in range(19 * 6)]
    assert r"\tanh" in sympy.latex(outputs)
    case.check(case.in_sympy(layered=True))
    with pytest.raises(jf.export.ExportError, match="max_terms is 1,000. Raise max_terms"):
        jf.export.to_sympy(*case.arguments, layered=True, max_terms=1000)


@needs_compiler
@pytest.mark.parametrize("name", SMALL_NETS)
def test_fmpy_validates_and_simulates_the_fmu(name, tmp_path):
    case = SMALL_NETS[name]
    path = jf.export.to_fmu(*case.arguments, tmp_path / "net.fmu")
    assert validate_fmu(str(path)) == []
    case.check(simulate(path, case.x, "CoSimulation"))
    case.check(simulate(path, case.x, "ModelExchange"))


@needs_compiler
def test_the_fmu_has_named_ports_and_source_that_compiles_cleanly(tmp_path):
    case, inputs, outputs = SMALL_NETS["xor"], ['speed "v" */', "<a>&$b"], ["é", "int"]
    path = jf.export.to_fmu(*case.arguments, tmp_path / "my int.fmu", inputs=inputs, outputs=outputs)
    assert validate_fmu(str(path)) == []
    variables = fmpy.read_model_description(str(path)).modelVariables
    assert [(v.name, v.causality) for v in variables] == list(
        zip(inputs + outputs, 2 * ["input"] + 2 * ["output"])
    )
    case.check(simulate(path, case.x, "CoSimulation"))
    with zipfile.ZipFile(path) as archive:
        assert [name.split("/")[0] for name in archive.namelist()] == [
            "modelDescription.xml",
            "sources",
            "binaries",
        ]
        source = archive.extract("sources/my_int.c", tmp_path)
    version = ctypes.CDLL(jf.export.compile_c(source, STRICT)).my_int_fmi2GetVersion
    version.restype = ctypes.c_char_p
    assert version() == b"2.0"


@needs_julia
def test_engee_blocks_and_exact_weights_in_julia(tmp_path):
    def job(name, case, result="y", **options):
        path = jf.export.to_engee(*case.arguments, tmp_path / f"{name}.jl", **options)
        return f"{including(path)}; [{result} for x in {case.x.tolist()} for y in [Block()(0.0, x...)]]"

    xor, neuron = SMALL_NETS["xor"], Case(jf.sigmoid, normal(6, 1))
    labels, block = ['"; error() #= $(error()) \\', "é\n=# end"], 'a"\n$(error())/b'
    jobs = {name: job(name, case) for name, case in SMALL_NETS.items()}
    jobs["class"] = job("class", xor, labels=[1, 0], inputs=["speed", "x"])
    jobs["threshold"] = job("threshold", neuron, labels=[False, True])
    jobs["text"] = job("text", neuron, "[sum(codeunits(y))]", labels=labels, block=block)
    record = '(b, p) -> [[sum(codeunits(b)), p[1] == "StepMethodCode", sizeof(p[2])]]'
    call = jf.export.engee_call(tmp_path / "text.jl", block)
    jobs["call"] = f"const engee = (set_param! = {record},); {call}"
    exact = {f"exact {count}": awkward_weights(count) for count in (100, 3000)}
    jobs |= {name: case.julia_job(tmp_path / name) for name, (case, _) in exact.items()}
    results = run_julia(jobs, tmp_path)

    for name, case in SMALL_NETS.items():
        case.check(results[name])
    assert results["class"][:, 0].tolist() == (xor.outputs[0].argmax(1) == 0).tolist()
    assert results["threshold"].tolist() == (neuron.x > 0).tolist()
    assert results["text"][:, 0].tolist() == [sum(labels[int(x > 0)].encode()) for x in neuron.x[:, 0]]
    assert results["call"].tolist() == [[sum(block.encode()), 1, (tmp_path / "text.jl").stat().st_size]]
    for name, (_, weight) in exact.items():
        assert results[name].astype(np.float32).tobytes() == weight.tobytes()


@pytest.fixture(scope="module")
def trained_on_mnist(real_data):
    real_data("mnist")
    (x, y), (test_x, test_y) = jf.datasets.mnist("train"), jf.datasets.mnist("test")
    cases = {}
    for name, model, shape in (("mlp", MLP, (-1, 784)), ("cnn", CNN, (-1, 28, 28, 1))):
        data = jf.DataLoader((x[:6000].reshape(shape), y[:6000]), batch_size=50)
        run = jf.train(model, model.init(0), jf.crossentropy, data, jf.Adam(0.005), epochs=2)
        cases[name] = Case(model, test_x.reshape(shape), run.params)
        assert jf.accuracy(cases[name].outputs[0], test_y) > 0.88
    return cases


@pytest.mark.parametrize(
    "target", [pytest.param("c", marks=needs_compiler), pytest.param("julia", marks=needs_julia), "onnx"]
)
def test_mnist_nets_agree_on_all_test_images(target, trained_on_mnist, tmp_path):
    cases = trained_on_mnist
    if target == "julia":
        jobs = {name: case.julia_job(tmp_path / name) for name, case in cases.items()}
        results = run_julia(jobs, tmp_path, interpreted=False)
    else:
        results = {name: getattr(case, f"in_{target}")(tmp_path / name) for name, case in cases.items()}
    for name, case in cases.items():
        expected = rows(case.outputs)
        second, first = np.sort(expected)[:, -2:].T
        assert results[name].shape == (10_000, 10)
        assert ((results[name].argmax(1) == expected.argmax(1)) | (first - second < 1e-5)).all()
        case.check(results[name])
