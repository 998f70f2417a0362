"""Models carried over from a small NumPy imitation of Flux, which keeps Julia's axes throughout."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest
from flux_cases import cases

import jaxflux as jf
from jaxflux.interop import params_from_flux, read_flux_state

random = np.random.default_rng(0)


def normal(*shape):
    return random.normal(size=shape).astype(np.float32)


def leading(array, x):
    """`array` as Julia broadcasts it against `x`."""
    return array.reshape(array.shape + (1,) * (x.ndim - array.ndim))


# Each of these gives our layer, Flux's state, and the function that Flux computes.


def function(ours, flux):
    return ours, None, flux


def dense(inputs, outputs):
    w, b = normal(outputs, inputs) / inputs**0.5, normal(outputs)
    forward = lambda x: np.tensordot(w, x, 1) + leading(b, x)
    return jf.Dense(jf.auto, outputs), {"weight": w, "bias": b, "σ": None}, forward


def weight_norm(inputs, outputs, dims):
    (layer, state, _), g = dense(inputs, outputs), normal(*[(1, inputs), (outputs, 1)][dims - 1])
    w = g * state["weight"] / np.linalg.norm(state["weight"], axis=dims - 1, keepdims=True)
    forward = lambda x: w @ x + state["bias"][:, None]
    return jf.WeightNorm(layer, axis=2 - dims), {"layer": state, "g": g, "which": "weight"}, forward


def bilinear(inputs):
    w = normal(2, inputs, inputs) / inputs
    forward = lambda x: np.einsum("oij,in,jn->on", w, x, x)
    return jf.Bilinear(inputs, 2, bias=False), {"weight": w, "bias": False}, forward


def cell(inputs):
    state = {"Wi": normal(2, inputs) / inputs, "Wh": normal(2, 2), "bias": False}
    return jf.RNNCell(inputs, 2, bias=False), state, lambda x: (np.tanh(state["Wi"] @ x),) * 2


def pointwise_conv(rank, channels):
    w = normal(channels, channels)
    state = {"weight": w.reshape((1,) * rank + w.shape), "bias": False}
    return jf.Conv((1,) * rank, channels, channels, bias=False), state, lambda x: w.T @ x


def scale(*shape, ours=None):
    s, b = normal(*shape), normal(*shape)
    return jf.Scale(ours or shape), {"scale": s, "bias": b}, lambda x: leading(s, x) * x + leading(b, x)


def layer_norm(*shape):
    (_, state, affine), axes = scale(*shape), tuple(range(len(shape)))
    forward = lambda x: affine((x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5))
    return jf.LayerNorm(shape), {"diag": state, "size": list(shape), "ϵ": 1e-5}, forward


def batch_norm(size):
    gamma, beta, mean, variance = normal(size, 1), normal(size, 1), normal(size, 1), normal(size, 1) ** 2 + 1
    state = {"γ": gamma[:, 0], "β": beta[:, 0], "μ": mean[:, 0], "σ²": variance[:, 0]}
    return jf.BatchNorm(size), state, lambda x: gamma * (x - mean) / np.sqrt(variance + 1e-5) + beta


def chain(*parts):
    layers, states, functions = zip(*parts)

    def forward(x):
        for f in functions:
            x = f(x)
        return x

    return jf.Chain(*layers), {"layers": list(states)}, forward


def parallel(connection, *parts):
    (layers, states, functions), (ours, _, join) = zip(*parts), connection
    state = {"connection": None, "layers": list(states)}
    return jf.Parallel(ours, *layers), state, lambda x: join(*(f(x) for f in functions))


def skip(part, connection):
    (layer, state, f), (ours, _, join) = part, connection
    return jf.SkipConnection(layer, ours), {"layers": state, "connection": None}, lambda x: join(f(x), x)


FLATTEN = function(jf.flatten, lambda x: x.reshape(-1, x.shape[-1], order="F"))
TANH, IDENTITY = function(jf.tanh, np.tanh), function(jf.identity, lambda x: x)
ADD, MULTIPLY = function(jf.add, np.add), function(jf.multiply, np.multiply)
VCAT = function(jf.vcat, lambda *xs: np.concatenate(xs))
DROPOUT = jf.Dropout(0.5), {"p": 0.5, "dims": None, "active": None, "rng": None}, lambda x: x
SOFTMAX = function(jf.softmax, lambda x: np.exp(x) / np.exp(x).sum(0))
# In Julia's axes. Each sample has 24 values.
LINES, IMAGES, VOLUMES, SEQUENCES = (
    normal(6, 4, 5),
    normal(4, 3, 2, 5),
    normal(2, 3, 2, 2, 5),
    normal(4, 6, 5),
)


def check(part, flux_input, layout="image", **options):
    model, state, flux = part
    x = np.moveaxis(flux_input, -1, 0) if layout == "image" else flux_input.T
    y = model(params_from_flux(model, state, x, **options), x)
    for got, wanted in zip(*map(jax.tree.leaves, (y, flux(flux_input))), strict=True):
        np.testing.assert_allclose(got, np.moveaxis(wanted, -1, 0), atol=1e-4)


BETWEEN = {
    "nothing": [],
    "per feature": [DROPOUT, batch_norm(24), TANH, scale(24), layer_norm(24), SOFTMAX, FLATTEN],
    "a lambda": [function(lambda x: x**2 - x.mean(-1, keepdims=True), lambda x: x**2 - x.mean(0))],
    "nested": [chain(chain(scale(24)), TANH)],
    "a residual block": [skip(chain(dense(24, 5), TANH, dense(5, 24), batch_norm(24)), ADD)],
    "a gate": [parallel(MULTIPLY, IDENTITY, dense(24, 1))],
    "a product of branches": [parallel(MULTIPLY, dense(24, 24), scale(24))],
    "concatenation": [skip(dense(24, 3), VCAT), scale(27), dense(27, 24)],
    "weight norms": [skip(weight_norm(24, 24, dims=2), ADD), weight_norm(24, 24, dims=1)],
}


@pytest.mark.parametrize("between", BETWEEN.values(), ids=BETWEEN)
def test_whatever_stands_between_flatten_and_dense(between):
    check(chain(FLATTEN, *between, dense(24, 3)), IMAGES)


@pytest.mark.parametrize("last", [bilinear(24), cell(24)], ids=["Bilinear", "RNNCell"])
def test_other_layers_after_flatten(last):
    check(chain(FLATTEN, last), IMAGES)


@pytest.mark.parametrize("x", [LINES, IMAGES, VOLUMES], ids=["1d", "2d", "3d"])
def test_flattened_images_of_any_rank(x):
    check(chain(chain(pointwise_conv(x.ndim - 2, x.shape[-2]), FLATTEN), dense(24, 3)), x)


def test_flattened_sequences_keep_their_order():
    check(chain(dense(4, 4), TANH, FLATTEN, dense(24, 3)), SEQUENCES, "sequence")


def test_a_later_branch_tells_the_layout():
    check(chain(parallel(VCAT, FLATTEN, chain(pointwise_conv(1, 4), FLATTEN)), dense(48, 3)), LINES)


def test_a_layout_that_nothing_tells_is_asked_for():
    model, state, flux = part = chain(FLATTEN, dense(24, 3))
    with pytest.raises(ValueError, match=r"Dense\(auto, 3\) at model\[1\] .* pass layout='image'"):
        check(part, LINES)
    for layout, x in {"image": np.moveaxis(LINES, -1, 0), "sequence": LINES.T}.items():
        params = params_from_flux(model, state, x, layout=layout)
        np.testing.assert_allclose(model(params, x), flux(LINES).T, atol=1e-5)


def test_a_reshape_of_ones_own_in_either_direction():
    to_image = function(lambda x: x.reshape(-1, 4, 3, 2), lambda x: x.reshape(4, 3, 2, -1, order="F"))
    to_rows = function(lambda x: x.reshape(len(x), -1) / 2, lambda x: FLATTEN[2](x) / 2)
    check(chain(to_rows, dense(24, 24), batch_norm(24), to_image, pointwise_conv(2, 2)), IMAGES)


def test_identity_stands_for_fluxs_permutedims():
    permute = function(jf.identity, lambda x: x.swapaxes(0, 1))
    check(chain(pointwise_conv(1, 4), permute, dense(4, 2), FLATTEN, dense(12, 3)), LINES)


def test_scales_over_several_axes():
    check(chain(scale(4, 3, 2), layer_norm(4, 3, 2), scale(1, 1, 2, ours=2)), IMAGES)
    check(chain(dense(4, 6), scale(6, 6), FLATTEN), SEQUENCES, "sequence")


@pytest.mark.parametrize(
    "part, message",
    [
        (
            chain(FLATTEN, function(lambda x: x[:, :5], None), dense(5, 3)),
            r"model\[1\] .* order of the features",
        ),
        (chain(pointwise_conv(2, 2), dense(2, 3)), r"model\[1\] reads another axis"),
        (function(lambda x: jf.softmax(x).reshape(len(x), -1), None), "make the reshape a layer of its own"),
    ],
)
def test_what_cannot_be_right_is_refused(part, message):
    with pytest.raises(ValueError, match=message):
        check(part, IMAGES)


class Shift(jf.Layer):
    def setup(self, key, x):
        return {"offset": np.zeros((1, 4), np.float32)}

    def forward(self, params, x):
        return x + params["offset"]


@pytest.mark.parametrize(
    "name, code, shape, message",
    [
        (
            "chain_mlp",
            "Chain(Dense(4, 5), Dense(5, 2), softmax)",
            (1, 4),
            r"Dense\(5, 2\) at model\[1\] needs 'weight' to be of shape \(2, 5\) .* is \(3, 5\)",
        ),
        ("chain_mlp", "Chain(Dense(4, 5), Dense(5, 3))", (1, 4), "has 2 layers, but Flux's has 3"),
        ("chain_mlp", "Chain(Dense(4, 5), relu, softmax)", (1, 4), r"relu at model\[1\] has 0 arrays"),
        ("chain_mlp", "Dense(4, 5)", (1, 4), r"field 'weight', but Flux's has the fields \['layers'\]"),
        ("chain_named", "Chain(a=Dense(4, 2), dec=Dense(2, 3))", (1, 4), r"Flux's has \['enc', 'dec'\]"),
        ("dense_vector", "Dense(4, 3, bias=False)", (1, 4), "has 1 arrays, but Flux's has 2"),
        ("dense_nobias", "Dense(5, 2)", (1, 5), "needs 'bias' .* but Flux's is False"),
        ("dense_vector", "Shift()", (1, 4), "is no layer of Flux's"),
        ("conv2d_stride", "Conv((3, 2), 3, 4)", (1, 8, 9, 3), r"stride = 1, but Flux's has \[2, 3\]"),
        ("conv2d_pad", "Conv((3, 3), 2, 3)", (1, 5, 4, 2), "has pad = "),
        ("maxpool1d", "MaxPool((2,))", (1, 6, 2), r"has k = \(2,\), but Flux's has \[3\]"),
        ("groupnorm", "GroupNorm(6, 3)", (1, 4, 5, 6), "has G = 3, but Flux's has 2"),
        ("mha_self", "MultiHeadAttention(6, nheads=3)", (1, 4, 6), "has nheads = 3, but Flux's has 2"),
        ("weightnorm_dense_dims1", "WeightNorm(Dense(4, 3))", (1, 4), r"gain of shape \(1, 3\)"),
    ],
)
def test_a_mismatch_is_named(name, code, shape, message):
    with pytest.raises(ValueError, match=message):
        params_from_flux(
            eval(code, vars(jf) | {"Shift": Shift}), cases("layers")[name]["params"], np.zeros(shape)
        )


def test_float64_weights_stay_so_where_jax_allows_it():
    state, model = {"weight": np.array([[0.1]]), "bias": np.zeros(1, np.float32)}, jf.Dense(1, 1)
    assert params_from_flux(model, state, [[0]])["weight"].dtype == np.float32
    with jax.enable_x64():
        assert model(params_from_flux(model, state, [[0]]), [[1]]).item() == 0.1


def test_a_cut_off_file_is_named(tmp_path):
    path = tmp_path / "state.json"
    for text in '{"layers": [', json.dumps({"shape": [2, 2], "data": [1.0]}):
        path.write_text(text)
        with pytest.raises(ValueError, match="state.json is not a whole Flux state"):
            read_flux_state(path)


STATE_IN_JULIA = """
module Flux
state(model) = model
end
model = (layers = (
    (σ = (), weight = reshape(Float32.(1:12) ./ 7, 2, 3, 1, 2), bias = false, stride = (1, 1), groups = 1),
    (),
    (weight = Float32[0.1 -2f-30 3f10 4; 5 6 7 8], bias = Float32[NaN, -Inf], σ = nothing),
    (σ² = [0.1, Inf], Wh_h̃ = Float16[0.5], ϵ = 1f-5, which = :weight, layers = [(p = 0.5,), (p = 1,)]),
),)
"""


@pytest.mark.skipif(shutil.which("julia") is None, reason="needs julia on the PATH")
def test_the_manuals_julia_writes_what_the_reader_reads(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "coming-from-flux.md").read_text(encoding="utf-8")
    [snippet] = [code for code in re.findall(r"```julia\n(.*?)```", page, re.S) if "Flux.state" in code]
    (tmp_path / "write.jl").write_text(STATE_IN_JULIA + snippet, encoding="utf-8")
    subprocess.run(["julia", "--startup-file=no", "--compile=min", "write.jl"], cwd=tmp_path, check=True)
    conv, flatten, linear, other = read_flux_state(tmp_path / "state.json")["layers"]
    equal = lambda got, wanted: np.testing.assert_array_equal(got, wanted, strict=True)
    equal(conv["weight"], (np.arange(1, 13, dtype=np.float32) / 7).reshape(2, 3, 1, 2, order="F"))
    equal(linear["weight"], np.float32([[0.1, -2e-30, 3e10, 4], [5, 6, 7, 8]]))
    equal(linear["bias"], np.float32([np.nan, -np.inf]))
    equal(other.pop("σ²"), np.array([0.1, np.inf]))
    equal(other.pop("Wh_h̃"), np.float32([0.5]))
    assert other == {"ϵ": float(np.float32(1e-5)), "which": "weight", "layers": [{"p": 0.5}, {"p": 1}]}
    model = jf.Chain(jf.Conv((2, 3), 1, 2, bias=False), jf.flatten, jf.Dense(4, 2))
    params = params_from_flux(model, {"layers": [conv, flatten, linear]}, np.zeros((1, 3, 3, 1)))
    assert params[2]["weight"][:, 1].tolist() == [5, 7, 6, 8]
