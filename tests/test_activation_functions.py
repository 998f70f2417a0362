import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flux_cases import cases
from julia_calls import output_and_gradients

import jaxflux as jf
from jaxflux.activation_functions import OVER_FEATURES

# JAX's slope at each kink where it isn't Flux's.
KINKS = {
    "leakyrelu": {0: 1},
    "leakyrelu_param": {0: 1},
    "elu_param": {0: 0.7},
    "hardtanh": {-1: 1, 1: 1},
    "hardswish": {-3: 0, 3: 1},
}


@pytest.mark.parametrize("name", cases("activations"))
def test_matches_flux(name):
    case = cases("activations")[name]
    x, expected, slopes = case["inputs"][0], case["output"].copy(), case["input_grads"][0].copy()
    for point, slope in KINKS.get(name, {}).items():
        slopes[x == point] = slope
    if name.endswith("_infinite"):
        diverged = (x == np.inf).any(axis=0)
        expected[:, diverged] = slopes[:, diverged] = np.nan
    output, grads = output_and_gradients(case)
    np.testing.assert_allclose(output, expected, rtol=2e-5, atol=2e-6)
    np.testing.assert_allclose(grads[0], slopes, rtol=2e-5, atol=2e-6)


def test_jax_functions_are_not_wrapped():
    assert (jf.tanh, jf.relu, jf.softmax, jf.sigmoid) == (
        jnp.tanh,
        jax.nn.relu,
        jax.nn.softmax,
        jax.nn.sigmoid,
    )


def test_a_function_with_several_names_prints_by_its_main_one():
    model = jf.Chain(jf.tanh_fast, jf.sigmoid_fast, jf.gelu_tanh, jf.leakyrelu, jf.swish)
    assert repr(model) == "Chain(tanh, sigmoid, gelu, leakyrelu, swish)"


def test_per_sample_functions_keep_samples_apart_and_keep_the_dtype():
    functions = list(OVER_FEATURES)
    run = jax.jit(lambda x: [function(x) for function in functions])
    x = np.random.default_rng(0).normal(size=(2, 4)).astype(np.float32)
    other = np.stack([x[0], np.full(4, np.nan, np.float32)])
    for function, first, second in zip(functions, run(x), run(other)):
        np.testing.assert_array_equal(first[0], second[0], err_msg=str(function))
        assert np.isnan(second[1]).all(), function
    assert {y.dtype.name for y in run.eval_shape(x.astype(jnp.bfloat16))} == {"bfloat16"}
    assert jf.logsumexp not in OVER_FEATURES


def test_rrelu_draws_a_slope_for_each_element():
    slopes = -np.asarray(jf.rrelu(-np.ones(2000, np.float32), key=0))
    np.testing.assert_allclose(np.quantile(slopes, [0, 0.5, 1]), [1 / 8, 11 / 48, 1 / 3], atol=0.01)
    assert (jf.rrelu(np.ones(2000, np.float32), key=0) == 1).all()
