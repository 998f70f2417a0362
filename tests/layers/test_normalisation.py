"""The normalisation layers against their formulas in float64 NumPy."""

import contextlib

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxflux as jf

shapes = st.lists(st.integers(2, 4), min_size=2, max_size=4).map(lambda sizes: (*sizes, 6))


def normal(shape, seed=0):
    return np.random.default_rng(seed).normal(1, 2, shape).astype(np.float32)


def standardised(x, axes, eps=1e-5):
    x = x.astype(np.float64)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)


def tracked(size):
    state = {"mean": normal(size, 3), "variance": normal(size, 4) ** 2}
    return {"scale": normal(size, 1), "bias": normal(size, 2), "state": state}


def with_running_statistics(params, x):
    state = params["state"]
    return (x - state["mean"]) / np.sqrt(state["variance"] + 1e-5) * params["scale"] + params["bias"]


@given(shapes, st.sampled_from([jf.BatchNorm, jf.InstanceNorm]), st.sampled_from([0.0, 0.3, 1.0]))
def test_training_moves_the_statistics_and_inference_uses_them(shape, kind, momentum):
    layer, params, x = kind(6, affine=True, track_stats=True, momentum=momentum), tracked(6), normal(shape)
    axes = tuple(range(kind is jf.InstanceNorm, x.ndim - 1))
    y, after = layer.apply(params, x, training=True)
    np.testing.assert_allclose(y, standardised(x, axes) * params["scale"] + params["bias"], atol=1e-4)
    for name, seen in {"mean": x.mean(axes), "variance": x.var(axes, ddof=1)}.items():
        wanted = (1 - momentum) * params["state"][name] + momentum * seen.reshape(-1, 6).mean(0)
        np.testing.assert_allclose(after["state"][name], wanted, atol=1e-5)
    np.testing.assert_allclose(layer(params, x), with_running_statistics(params, x), rtol=1e-5, atol=1e-5)


@given(shapes, st.sampled_from([1, 2, 3, 6]))
def test_group_norm(shape, groups):
    x, params = normal(shape), {"scale": normal(6, 1), "bias": normal(6, 2)}
    parts = [standardised(part, tuple(range(1, x.ndim))) for part in np.split(x, groups, axis=-1)]
    wanted = np.concatenate(parts, axis=-1) * params["scale"] + params["bias"]
    np.testing.assert_allclose(jf.GroupNorm(6, groups)(params, x), wanted, atol=1e-4)


@given(shapes, st.integers(1, 3))
def test_layer_norm_adds_eps_to_the_variance(shape, rank):
    x, params = normal(shape), {"scale": normal(shape[-rank:], 1), "bias": normal(shape[-rank:], 2)}
    wanted = standardised(x, tuple(range(-rank, 0)), eps=0.1) * params["scale"] + params["bias"]
    np.testing.assert_allclose(jf.LayerNorm(*shape[-rank:], eps=0.1)(params, x), wanted, atol=1e-4)


def test_a_large_mean_does_not_swamp_the_variance():
    layer, x = jf.BatchNorm(3, momentum=1), normal((4096, 3)) + 1e5
    y, params = layer.apply(layer.init(0), x, training=True)
    np.testing.assert_allclose(params["state"]["variance"], x.astype(float).var(0, ddof=1), rtol=1e-3)
    np.testing.assert_allclose(y, standardised(x, 0), atol=0.02)


def test_a_batch_of_one_uses_the_running_statistics_and_leaves_them():
    params, x = tracked(3), normal((1, 3))
    y, after = jf.BatchNorm(3).apply(params, x, training=True)
    np.testing.assert_allclose(y, with_running_statistics(params, x), rtol=1e-5)
    jax.tree.map(np.testing.assert_array_equal, after, params)


def test_active_fixes_which_statistics_are_used():
    params, x = tracked(3), normal((5, 3))
    y, after = jf.BatchNorm(3, active=False).apply(params, x, training=True)
    np.testing.assert_allclose(y, with_running_statistics(params, x), rtol=1e-5)
    jax.tree.map(np.testing.assert_array_equal, after, params)
    y, after = jf.BatchNorm(3, active=True).apply(params, x)
    np.testing.assert_allclose(y, standardised(x, 0) * params["scale"] + params["bias"], atol=1e-5)
    jax.tree.map(np.testing.assert_array_equal, after, params)


def test_the_gradient_of_a_prediction_is_that_of_inference():
    model, params = jf.Chain(jf.BatchNorm(3), jf.Dropout(0.5)), (tracked(3), {})
    by_params, by_input = jax.grad(lambda *args: model(*args).sum(), (0, 1))(params, normal((5, 3)))
    slope = params[0]["scale"] / np.sqrt(params[0]["state"]["variance"] + 1e-5)
    np.testing.assert_allclose(by_input, np.tile(slope, (5, 1)), rtol=1e-5)
    assert not np.any(jax.tree.leaves(by_params[0]["state"]))


def test_fluxs_keywords_choose_the_starting_values():
    params = jf.BatchNorm(2, initγ=jf.zeros32, initβ=jf.ones32).init(0)
    assert (params["scale"].tolist(), params["bias"].tolist()) == ([0, 0], [1, 1])


@pytest.mark.parametrize(
    "layer, shape", [(jf.BatchNorm(3), (3,)), (jf.InstanceNorm(3), (5, 3)), (jf.GroupNorm(3, 1), (3,))]
)
def test_an_input_without_a_batch_axis_is_refused(layer, shape):
    with pytest.raises(jf.SizeError, match=r"axes \(batch"):
        layer.init(0, np.zeros(shape))


@pytest.mark.parametrize("axis, summed", [(None, 2), (0, 0), ((0, 1), (0, 1))])
def test_weight_norm_starts_as_its_layer_and_ignores_the_length_of_v(axis, summed):
    conv = jf.Conv((3,), 2, 4, init=lambda key, shape: normal(shape))
    layer, weight, x = jf.WeightNorm(conv, axis=axis), normal((3, 2, 4)), normal((2, 5, 2))
    params = layer.init(0)
    np.testing.assert_allclose(params["gain"], np.sqrt((weight**2).sum(summed, keepdims=True)), rtol=1e-5)
    params["layer"]["weight"] *= 7
    wanted = conv({"weight": weight, "bias": np.zeros(4, np.float32)}, x)
    np.testing.assert_allclose(layer(params, x), wanted, atol=1e-4)


def test_weight_norm_passes_statistics_on_and_keeps_v():
    layer = jf.WeightNorm(jf.BatchNorm(3, momentum=1), "scale")
    params, x = layer.init(0), normal((5, 3))
    _, after = jax.jit(lambda params: layer.apply(params, x, training=True))(params)
    np.testing.assert_allclose(after["layer"]["state"]["mean"], x.mean(0), rtol=1e-5)
    np.testing.assert_array_equal(after["layer"]["scale"], params["layer"]["scale"])
    with pytest.raises(ValueError, match="has the arrays .*'scale'.* no 'weight'"):
        jf.WeightNorm(jf.BatchNorm(3)).init(0)


def test_removing_weight_norms_keeps_the_output():
    def build(wrap):
        return jf.Chain(a=jf.SkipConnection(wrap(jf.Dense(3, 3)), jf.add), b=jf.relu, c=wrap(jf.Dense(3, 2)))

    model, x = build(jf.WeightNorm), normal((5, 3))
    params = jax.tree.map(lambda p: normal(p.shape), jax.eval_shape(lambda: model.init(0)))
    plain, plain_params = jf.remove_weight_norms(model, params)
    assert plain == build(lambda layer: layer)
    np.testing.assert_allclose(plain(plain_params, x), model(params, x), rtol=1e-5)


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("rows", [257, 1000])
def test_a_constant_column_has_no_variance_however_large_it_is(rows, plain):
    layer, x = jf.BatchNorm(3, momentum=1), np.tile(np.float32([2024.3, 1.7e9, 1.7e12]), (rows, 1))
    with jf.plain() if plain else contextlib.nullcontext():
        y, params = jax.jit(lambda x: layer.apply(layer.init(0), x, training=True))(x)
    assert not np.any(y) and not np.any(params["state"]["variance"])
    np.testing.assert_array_equal(params["state"]["mean"], x[0])
