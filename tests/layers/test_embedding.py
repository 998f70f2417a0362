import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxflux as jf

WEIGHT = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)
PARAMS = {"weight": WEIGHT}
TABLE = jf.Embedding(5, 3)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int64, np.uint64])
def test_indices_of_any_integer_type_and_rank(dtype):
    x = np.arange(12, dtype=dtype).reshape(2, 3, 2) % 5
    np.testing.assert_array_equal(TABLE(PARAMS, x), WEIGHT[x])
    np.testing.assert_array_equal(TABLE(PARAMS, dtype(4)), WEIGHT[4])


@pytest.mark.parametrize("encode", [np.array, np.eye(5).__getitem__, np.eye(5, dtype=bool).__getitem__])
def test_the_padding_index_gives_zeros_and_never_learns(encode):
    layer, x = jf.Embedding(5, 3, padding_idx=1), encode([1, 4, 4, 0])
    np.testing.assert_array_equal(layer(PARAMS, x), [np.zeros(3), *WEIGHT[[4, 4, 0]]])
    assert jax.grad(lambda params: layer(params, x).sum())(PARAMS)["weight"][:, 0].tolist() == [1, 0, 0, 0, 2]
    assert layer.init(0)["weight"].any(axis=1).tolist() == [True, False, True, True, True]


@pytest.mark.parametrize("index", [5, -1, 2**32 + 1])
def test_an_index_out_of_range_is_named(index):
    with pytest.raises(jf.SizeError, match=rf"indices from 0 to 4, but got {index} at \[1, 0\]"):
        TABLE(PARAMS, [[0], [index]])


@pytest.mark.parametrize("as_array", [np.array, jnp.array, list])
def test_containers_name_the_layer_that_an_index_does_not_fit(as_array):
    model = jf.Chain(jf.Parallel(jf.add, jf.Embedding(9, 3), jf.Chain(jf.flatten, TABLE)), jf.relu)
    params = (({"weight": np.zeros((9, 3))}, ({}, PARAMS)), {})
    assert model(params, (as_array([[7]]), as_array([[4]]))).shape == (1, 1, 3)
    for x in as_array([[7]]), (as_array([[4]]), as_array([[7]])):
        with pytest.raises(jf.SizeError, match=r"Embedding\(5, 3\) at model\[0\]\[1\]\[1\] .* got 7"):
            model(params, x)


def test_a_traced_index_out_of_range_gives_nan_and_trains_no_row():
    x = np.array([-1, 5, 2, -5])
    assert np.isnan(jax.jit(TABLE)(PARAMS, x)).all(axis=1).tolist() == [True, True, False, True]
    gradient = jax.jit(jax.grad(lambda params, x: TABLE(params, x).sum()))(PARAMS, x)
    assert gradient["weight"][:, 0].tolist() == [0, 0, 1, 0, 0]


def test_indices_stored_as_floats_are_not_taken_for_one_hot():
    with pytest.raises(jf.SizeError, match="integers as indices.* got 2.0"):
        TABLE(PARAMS, np.arange(5.0))


def test_the_vocabulary_is_not_guessed_from_indices():
    with pytest.raises(jf.SizeError, match="give it in place of auto"):
        jf.Embedding(jf.auto, 3).init(0, [[1, 2]])


@given(
    st.lists(st.lists(st.integers(0, 4), max_size=4), min_size=1, max_size=4),
    st.sampled_from([np.mean, np.sum, np.max, np.min]),
)
def test_bags_as_lists_and_as_offsets(bags, reduction):
    layer = jf.EmbeddingBag(5, 3, reduction)
    wanted = [reduction(WEIGHT[bag], axis=0) if bag else np.zeros(3) for bag in bags]
    offsets = np.cumsum([0] + [len(bag) for bag in bags[:-1]])
    for x in bags, (np.array(sum(bags, []), int), offsets):
        np.testing.assert_allclose(layer(PARAMS, x), wanted, atol=1e-6)


def test_bags_as_an_array_take_any_reduction():
    x, layer = np.arange(12).reshape(2, 2, 3) % 5, jf.EmbeddingBag(5, 3, jnp.prod)
    for encoded in x, np.eye(5)[x], x[0, 0]:
        wanted = WEIGHT[x].prod(-2) if encoded.ndim > 1 else WEIGHT[encoded].prod(0)
        np.testing.assert_allclose(layer(PARAMS, encoded), wanted, rtol=1e-5)


def test_a_chain_takes_ragged_bags_and_offsets_beyond_the_vocabulary():
    model, bags = jf.Chain(jf.EmbeddingBag(5, 3), jf.Dense(jf.auto, 2)), [[0, 1, 2, 3, 4, 4], [1]]
    table, dense = params = model.init(0, bags)
    wanted = [np.asarray(table["weight"])[bag].mean(0) @ dense["weight"] for bag in bags]
    np.testing.assert_allclose(model(params, bags), wanted, atol=1e-6)


@pytest.mark.parametrize("offsets", [[1, 2], [0, 2, 1], [0, 4]])
def test_offsets_must_rise_from_zero(offsets):
    with pytest.raises(jf.SizeError, match="offsets that rise from 0 to at most 3"):
        jf.EmbeddingBag(5, 3)(PARAMS, ([0, 1, 2], offsets))


def test_training_and_prediction_name_an_index_out_of_range():
    model, x = jf.Chain(TABLE, jf.identity), np.array([0, 1, 5, 2])
    with pytest.raises(jf.SizeError, match="but got 5"):
        jf.train(model, (PARAMS, {}), jf.mse, (x, np.zeros((4, 3))), jf.Descent())
    with pytest.raises(jf.SizeError, match="but got 5"):
        jf.predict(model, (PARAMS, {}), x)
