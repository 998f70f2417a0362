import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings

import jaxflux as jf

X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)
LAYER = jf.MultiHeadAttention(4, nheads=2)


def assert_close(got, wanted):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5), got, wanted)


def reference(params, nheads, q, k, v, bias, mask):
    """NumPy, a query and a head at a time."""
    dense = lambda name, x: x @ params[name]["weight"] + params[name].get("bias", 0)
    q, k, v = (np.split(dense(*pair), nheads, -1) for pair in zip(("query", "key", "value"), (q, k, v)))
    weights = np.zeros((len(q[0]), nheads, q[0].shape[1], k[0].shape[1]))
    bias, mask = (np.broadcast_to(a, weights.shape) for a in (bias, mask))
    for n, h, i in np.ndindex(weights.shape[:3]):
        scores = np.exp(k[h][n] @ q[h][n, i] / np.sqrt(q[h].shape[-1]) + bias[n, h, i]) * mask[n, h, i]
        weights[n, h, i] = scores / (scores.sum() or 1)
    return dense("output", np.concatenate([weights[:, h] @ v[h] for h in range(nheads)], -1)), weights


@settings(max_examples=8)
@given(st.tuples(*[st.integers(1, 4)] * 10), st.booleans())
def test_any_sizes_with_a_bias_and_a_mask(sizes, has_bias):
    batch, queries, keys, nheads, qk, inner, out, *inputs = sizes
    rng = np.random.default_rng(1)
    layer = jf.MultiHeadAttention(jf.auto, (qk * nheads, inner * nheads), out, nheads=nheads, bias=has_bias)
    x = [rng.normal(size=(batch, steps, size)) for steps, size in zip((queries, keys, keys), inputs)]
    x += [rng.normal(size=(nheads, queries, keys)), rng.random((batch, 1, queries, keys)) < 0.6]
    shapes = jax.eval_shape(lambda: layer.init(0, tuple(x)))
    params = jax.tree.map(lambda a: rng.normal(0, 0.5, a.shape), shapes)
    assert_close(layer(params, tuple(x)), reference(params, nheads, *x))


def test_the_ways_to_be_causal_agree():
    params, mask = LAYER.init(0), jf.make_causal_mask(X)
    wanted = reference(jax.device_get(params), 2, X, X, X, 0, np.tril(np.ones((3, 3))))
    assert_close(LAYER(params, (X, mask)), wanted)
    assert_close(LAYER(params, (X, X), mask=mask), wanted)
    assert_close(LAYER(params, (X, X, X, np.where(mask, 0, -np.inf))), wanted)
    causal = jf.MultiHeadAttention(4, nheads=2, causal=True, return_weights=False)
    assert_close(causal(params, X), wanted[0])
    assert_close(causal(params, X[1]), wanted[0][1])


@pytest.mark.parametrize("block", [np.zeros((3, 3), bool), np.full((3, 3), -np.inf)], ids=["mask", "bias"])
def test_a_query_that_sees_nothing_gives_zeros_and_no_gradient(block):
    total = lambda params, x: sum(jnp.sum(part**2 + part) for part in LAYER(params, (x, x, x, block)))
    results = jax.jit(jax.value_and_grad(total, (0, 1)))(LAYER.init(0), X)
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(results))


def test_padded_keys_are_not_attended_to():
    params, memory = LAYER.init(0), X.copy()
    memory[1, 1:] = np.nan
    mask = np.array([[1, 1, 1], [1, 0, 0]])[:, None, None]
    wanted = reference(jax.device_get(params), 2, X, X, X, 0, mask)
    assert_close(LAYER(params, (X, jf.Padded(memory, [3, 1]))), wanted)


def test_dropout_acts_on_the_weights_in_training_alone():
    layer, params = jf.MultiHeadAttention(4, nheads=2, dropout_prob=0.5), LAYER.init(0)
    plain = LAYER(params, X)
    assert_close(layer(params, X), plain)
    (y, weights), _ = layer.apply(params, X, training=True, key=0)
    assert 0.2 < np.mean(weights == 0) < 0.8
    assert_close(weights, np.where(weights == 0, 0, 2 * plain[1]))
    values = (X @ params["value"]["weight"]).reshape(2, 3, 2, 2)
    assert_close(
        y, np.einsum("nhqk,nkhd->nqhd", weights, values).reshape(X.shape) @ params["output"]["weight"]
    )


def test_integers_are_features_and_bfloat16_stays():
    params = LAYER.init(0)
    assert_close(LAYER(params, X.astype(int)), LAYER(params, np.trunc(X)))
    results = jax.eval_shape(LAYER, jf.bf16(params), (X, jf.make_causal_mask(X)))
    assert [part.dtype for part in results] == [jnp.bfloat16] * 2


def test_positions_are_sines_and_cosines():
    wanted = [[np.sin(t), np.cos(t), np.sin(t / 100), np.cos(t / 100)] for t in range(3)]
    assert_close(jf.add_positions(X), X + np.array(wanted))


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (X[..., :3], r"MultiHeadAttention\(4, nheads=2\) expects 4 features on the last axis, but got 3"),
        (X[0, 0], r"\(batch, time, features\)"),
        ((X, X[:1]), "one batch size"),
        ((X, X, X[:, :2]), "as many keys as values"),
        ((X, np.ones((2, 3), bool)), r"\(2, 2, 3, 3\), but has shape \(2, 3\)"),
        ((X, np.ones((2, 3, 3), bool)), "could be samples or heads"),
        ((X, X, X, np.ones((3, 3), int)), "a boolean mask and a floating-point bias"),
        ((X,) * 5, "but got 5 inputs"),
    ],
)
def test_wrong_input_is_named(x, message):
    with pytest.raises((jf.SizeError, TypeError), match=message):
        LAYER(LAYER.init(0), x)


def test_wrong_arguments_are_named():
    with pytest.raises(ValueError, match="6 features don't divide into nheads=8"):
        jf.MultiHeadAttention(6)
    with pytest.raises(ValueError, match="dropout_prob"):
        jf.MultiHeadAttention(8, dropout_prob=1.5)
    with pytest.raises(jf.SizeError, match="as many queries as keys"):
        jf.MultiHeadAttention(4, nheads=2, causal=True)(LAYER.init(0), (X, X[:, :2]))
    with pytest.raises(TypeError, match="must be boolean"):
        LAYER(LAYER.init(0), X, mask=np.ones((3, 3)))
