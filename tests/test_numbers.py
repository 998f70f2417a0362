"""No value is silently narrowed, wrapped round or uncovered."""

import ctypes

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from layer_examples import EXAMPLES
from training_kit import LINE, X, Y, assert_close

import jaxflux as jf
from jaxflux.arrays import aligned_empty

ONE = jf.Dense(1, 1, init=jf.ones32)
AFTER_A_FUNCTION = jf.Chain(lambda x: x * 1, ONE)
ZEROS = np.zeros((4, 1))
ENTRY_POINTS = {
    "a call": lambda a: AFTER_A_FUNCTION(AFTER_A_FUNCTION.init(0), a),
    "predict": lambda a: jf.predict(AFTER_A_FUNCTION, AFTER_A_FUNCTION.init(0), a, batch_size=2),
    "evaluate": lambda a: jf.evaluate(ONE, ONE.init(0), (ZEROS, a), [jf.mae]),
    "train": lambda a: jf.train(
        ONE, ONE.init(0), lambda p, y: jf.mae(p, y), jf.DataLoader((ZEROS, a), 2), jf.Descent()
    ),
    "minimize's data": lambda a: jf.minimize(lambda p, batch, key: p * batch.sum(), 0.0, jf.Descent(), a),
    "minimize's parameters": lambda a: jf.minimize(lambda p, *_: p[0], (0.0, a), jf.Descent(), frozen=[1]),
    "cpu": jf.cpu,
}


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_large_integers_and_masked_arrays_are_refused(name):
    for large in np.full((4, 1), 2**32 + 1), np.full((4, 1), 2**63 + 1, "uint64"):
        with pytest.raises(ValueError, match="doesn't fit the u?int32"):
            ENTRY_POINTS[name](large)
    with pytest.raises(ValueError, match="masked"):
        ENTRY_POINTS[name](np.ma.masked_equal([[1.0], [-999], [2], [3]], -999))
    ENTRY_POINTS[name](np.ma.masked_equal([[1], [0], [2], [3]], -999))


def test_large_numbers_that_become_floats_keep_their_value():
    times = np.full((4, 1), 1_700_000_000_000)
    assert_close([ONE(ONE.init(0), times).mean(), jf.mae(ZEROS, times)], [1.7e12] * 2)
    with pytest.raises(ValueError, match="too large for float32"):
        ONE(ONE.init(0), [[1e300]])
    assert np.isnan(jax.jit(lambda w: jf.logitcrossentropy(Y[:1], np.array([2**32]), weights=w))(jnp.ones(1)))


def test_a_float64_file_is_never_rounded_unasked(tmp_path):
    with jax.enable_x64():
        jf.save(tmp_path / "net", LINE, jf.f64(LINE.init(0)))
    _, params = jf.load(tmp_path / "net")
    for use in (
        lambda: LINE(params, X),
        lambda: jf.predict(LINE, params, X),
        lambda: jf.train(LINE, params, jf.mse, (X, Y), jf.Descent()),
        lambda: jf.export.to_c(LINE, params, X, tmp_path / "net.c"),
        lambda: jf.cpu(params),
    ):
        with pytest.raises(ValueError, match="float64.*jf.f32"):
            use()
    assert_close(LINE(jf.f32(params), X), LINE(LINE.init(0), X))


def test_train_many_trains_in_float64_when_asked():
    with jax.enable_x64():
        for x, options in (np.float64(X), {}), (X, {"compute_dtype": jnp.float64}):
            [run] = jf.train_many(
                LINE, jf.mse, (x, np.float64(X[:, :2]) / 3), jf.Descent(0.5), epochs=300, **options
            )
            assert run.history["loss"][-1] < 1e-25


@pytest.mark.parametrize("short", [jf.bf16, jf.f16])
@pytest.mark.parametrize(
    "name", [name for name, example in EXAMPLES.items() if jax.tree.leaves(example.layer.init(0))]
)
def test_gradients_of_16_bit_weights_add_up_many_rows(name, short):
    layer, x = EXAMPLES[name][:2]
    many = jax.tree.map(lambda a: np.tile(a, (2048, *[1] * (a.ndim - 1))), x)
    total = lambda params, x: (
        sum(jnp.sum(y, dtype="float32") for y in jax.tree.leaves(layer(params, x))[:1]) / 64
    )
    params = short(layer.init(0, x))
    expected = jax.grad(total)(jf.f32(params), x)
    for found, wanted in zip(*map(jax.tree.leaves, (jax.grad(total)(params, many), expected))):
        np.testing.assert_allclose(np.float32(found) / 2048, wanted, atol=0.03 * np.abs(wanted).max() + 1e-4)


@pytest.mark.parametrize(
    "spread",
    [
        lambda gate: jf.SkipConnection(gate, jf.multiply),
        lambda gate: jf.SkipConnection(gate, lambda a, b: a + b),
        lambda gate: jf.Chain(gate, lambda y: jnp.broadcast_to(y, (1, 32, 32, 2))),
    ],
)
def test_16_bit_gradients_add_up_through_a_broadcast(spread):
    model, x = spread(jf.Chain(jf.GlobalMeanPool(), jf.Dense(2, 2, jf.sigmoid))), np.ones((1, 32, 32, 2))
    slope = jax.grad(lambda params: jnp.sum(model(params, x), dtype="float32"))
    assert_close(jf.f32(slope(jf.bf16(model.init(0)))), slope(model.init(0)), 0.02)


def test_whole_numbers_dont_wrap_round_in_a_connection_and_casts_dont_overflow():
    for connection, x, expected in (jf.multiply, [100_000], 1e10), (jf.add, [True], 2):
        model = jf.Parallel(connection, jf.identity, jf.identity)
        assert model(model.init(0), x).item() == expected
    assert_close(jf.logcosh(np.uint8(3)), np.log(np.cosh(3)))
    for convert, value in (jf.f16, jnp.array([1e5])), (jf.f32, np.array([1e40])), (jf.cpu, np.array([1e40])):
        with pytest.raises(ValueError, match="too large"):
            convert(value)


def test_exported_c_keeps_a_large_integer(tmp_path):
    path = jf.export.to_c(lambda t: t % 86400, {}, np.array([[1]]), tmp_path / "net.c")
    ctypes.CDLL(jf.export.compile_c(path)).net(
        (ctypes.c_float * 1)(1_700_000_000), y := (ctypes.c_float * 1)()
    )
    assert y[0] == 80_000


def test_float16_means_and_scores_whose_answer_fits():
    steps = jf.Padded(np.full((1, 100, 1), 1000, "float16"), [100])
    assert jf.mean_over_time(steps).item() == 1000
    q = np.full((2, 4), 300, "float16")
    assert_close(jf.dot_product_attention(q, q, q)[0], q)
    bag = jf.EmbeddingBag(1, 1)
    assert bag({"weight": np.float16([[1000]])}, ([0] * 100, [0])).item() == 1000


@pytest.mark.parametrize("short", [jf.bf16, jf.f16])
def test_only_frozen_weights_may_be_too_short_to_take_a_step(short):
    model = jf.Chain(jf.Dense(3, 3), LINE)
    params = short(model.init(0)[0]), model.init(0)[1]
    with pytest.raises(TypeError, match="too short"):
        jf.train(model, params, jf.mse, (X, Y), jf.Descent())
    run, expected = (
        jf.train(model, p, jf.mse, (X, Y), jf.Descent(), frozen=[0]) for p in (params, jf.f32(params))
    )
    assert_close(run.params[1], expected.params[1], 0.01)


@pytest.mark.parametrize(
    "form", [tuple, lambda batch: jf.DataLoader(batch, 16), lambda batch: [(X, Y), batch]]
)
def test_changing_an_array_later_changes_nothing_whatever_its_address(form):
    y = aligned_empty((32, 2), np.dtype("float32"))
    y[:] = 0
    options = {"epochs": 3, "validation": (X[:32], y), "callbacks": lambda run: y.__iadd__(1)}
    history = jf.train(LINE, LINE.init(0), jf.mse, form((X[:32], y)), jf.Descent(0.0), **options).history
    assert [len(set(values)) for values in history.values()] == [1, 1]


def test_a_function_in_a_branch_gets_its_input_unrounded_in_bfloat16():
    lookup = jf.Chain(lambda x: x[:, 0].astype(int), jf.Embedding(1000, 1))
    model, x = jf.Parallel(jf.add, lookup, jf.Dense(1, 1, init=jf.zeros32)), np.float32([[301], [777]])
    params = jf.bf16(model.init(0))
    np.testing.assert_array_equal(model(params, x), params[0][1]["weight"][np.array([301, 777])])
    shortcut = jf.SkipConnection(ONE, jf.add)
    assert shortcut(jf.bf16(shortcut.init(0)), x).dtype == jnp.bfloat16


def test_weights_that_would_all_round_to_nothing_are_refused():
    weights = np.exp(-100 - np.arange(4.0))
    with pytest.raises(ValueError, match="too small for float32"):
        jf.mse(ZEROS, ZEROS, weights=weights)
    with pytest.raises(ValueError, match="too small for float32"):
        jf.train(ONE, ONE.init(0), jf.mse, (ZEROS, ZEROS, weights), jf.Descent())
    assert jf.mse(ZEROS, ZEROS + 2, weights=weights * 1e20) == pytest.approx(4)


def test_one_column_has_no_winner_and_padded_sequences_have_no_slices():
    with pytest.raises(ValueError, match="one class"):
        jf.onecold([[0.99], [0.01]])
    with pytest.raises(TypeError, match="To take some rows"):
        jf.pad_sequences([[1], [2, 3], [4]])[:2]
