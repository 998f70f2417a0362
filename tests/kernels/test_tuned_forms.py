"""Whole models in their tuned forms against their plain ones, under JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from both_forms import assert_same, assert_same_derivatives, normal
from hypothesis import given
from hypothesis import strategies as st

import jaxflux as jf
from jaxflux import kernels

MODELS = {
    "images": (
        jf.Chain(
            jf.Conv((3, 3), 2, 15, pad=1),
            jf.BatchNorm(15, jf.tanh),
            jf.Conv((2, 2), 15, 5, jf.relu, pad=(0, 1, 0, 1)),
            jf.MaxPool((2, 2)),
            jf.MeanPool((2, 2), stride=1),
            jf.flatten,
            jf.Dense(20, 30, jf.tanh),
            jf.Dense(30, 3),
        ),
        (6, 6, 2),
    ),
    "lstm": (jf.Chain(jf.LSTM(3, 17), jf.last_step), (5, 3)),
    "gru": (jf.Chain(jf.GRUv3(3, 4), jf.last_step), (5, 3)),
    "attention": (
        jf.Chain(jf.MultiHeadAttention(6, nheads=2, return_weights=False), jf.mean_over_time),
        (11, 6),
    ),
}


@pytest.mark.parametrize("batch", [3, 17])
@pytest.mark.parametrize("name", MODELS)
def test_second_derivatives_and_vmap_of_whole_models(name, batch):
    model, sample = MODELS[name]
    [x] = normal((2, batch, *sample))
    loss = lambda params, x: jf.logitcrossentropy(
        model.apply(params, x, training=True)[0], np.arange(batch) % 3
    )

    def everything(params, x):
        curvature = jax.jvp(lambda p: jax.grad(loss)(p, x[0]), (params,), (params,))
        penalty = jax.grad(lambda p: jnp.sum(jax.grad(loss, 1)(p, x[0]) ** 2))(params)
        return curvature, penalty, jax.vmap(jax.grad(loss), (None, 0))(params, x)

    assert_same(everything, model.init(0), x)


@pytest.mark.parametrize("cell", [jf.LSTMCell(3, 4), jf.GRUCell(3, 4), jf.GRUv3Cell(3, 4)])
def test_recurrence_against_a_python_loop(cell):
    [x], params = normal((2, 3, 3)), cell.init(0)

    def unrolled(params, x):
        state = jf.initialstates(cell)
        for step in range(3):
            y, state = cell(params, (x[:, step], state))
        return y

    def derivatives(function):
        gradient = jax.grad(lambda p: jnp.sin(function(p, x)).sum())
        return jax.jit(lambda p: jax.jvp(gradient, (p,), (p,)))(params)

    scanned = derivatives(lambda params, x: jf.Recurrence(cell)(params, x)[:, -1])
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5), scanned, derivatives(unrolled))


@given(st.integers(1, 30), st.integers(1, 6))
def test_first_largest(rows, classes):
    scores = normal((rows, classes))[0].round()
    expected = np.r_[-1, scores.argmax(1)[1:]]
    scores[0, -1] = np.nan
    np.testing.assert_array_equal(jax.jit(kernels.first_largest)(scores), expected)


@pytest.mark.parametrize("activation", [jf.relu, jf.sigmoid, jf.gelu, jnp.cos])
@pytest.mark.parametrize(("batch", "stride"), [(1, 2), (5, 2), (5, 3)])
def test_a_pool_goes_ahead_only_of_activations_that_keep_the_order(activation, batch, stride):
    model = jf.Chain(jf.Conv((3, 2), 2, 3, activation, pad=1), jf.MaxPool((3, 3), stride=stride))
    x, weight, bias = normal((batch, 14, 13, 2), (3, 2, 2, 3), (3,))
    assert_same_derivatives(lambda x, w, b: model(({"weight": w, "bias": b}, {}), x), x, weight / 3, bias)
