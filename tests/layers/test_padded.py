import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflux as jf

RNG = np.random.default_rng(0)
LENGTHS = np.array([4, 2, 2])
PADDING = np.arange(4) >= LENGTHS[:, None]
X = RNG.normal(size=(3, 4, 4)).astype(np.float32)
TOKENS = RNG.integers(0, 9, (3, 4))

ATTENTION = jf.MultiHeadAttention(4, nheads=2, bias=True, return_weights=False)
MODELS = {
    "tokens": jf.Chain(
        jf.Embedding(9, 4), jf.Dropout(0.1), jf.LSTM(jf.auto, 3), jf.last_step, jf.Dense(3, 2)
    ),
    "stacked": jf.Chain(
        jf.Chain(jf.GRU(4, 3), jf.sigmoid),
        jf.Parallel(jf.vcat, jf.Scale(3), jf.Dense(3, 1)),
        jf.RNN(jf.auto, 2, return_state=True),
        lambda result: result[1],
    ),
    "transformer": jf.Chain(
        jf.add_positions, jf.SkipConnection(jf.Chain(jf.LayerNorm(4), ATTENTION), jf.add), jf.mean_over_time
    ),
}


def random_params(model, example=None):
    rng, shapes = np.random.default_rng(1), jax.eval_shape(lambda: model.init(0, example))
    return jax.tree.map(lambda a: rng.normal(0, 0.5, a.shape).astype(np.float32), shapes)


@pytest.mark.parametrize("name", MODELS)
def test_padding_changes_neither_outputs_nor_gradients(name):
    model = MODELS[name]
    x = np.where(PADDING, -7, TOKENS) if name == "tokens" else np.where(PADDING[..., None], np.nan, X)
    padded = jf.Padded(x, LENGTHS)
    params = random_params(model, padded)

    def with_gradient(run):
        return jax.jit(jax.grad(lambda *args: (jnp.sin(y := run(*args)).sum(), y), has_aux=True))

    unpadded = lambda params: jnp.concatenate([model(params, x[:1]), model(params, x[1:, :2])])
    wanted = with_gradient(unpadded)(params)
    got = with_gradient(model)(params, padded)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5, equal_nan=False), got, wanted)
    np.testing.assert_allclose(model(params, padded), wanted[1], atol=1e-5)


def test_a_models_output_is_an_array_with_zeros_as_padding():
    model = jf.Chain(jf.GRU(4, 3), jf.Dense(3, 2), jf.softmax)
    y = model(random_params(model), jf.Padded(X, LENGTHS))
    np.testing.assert_allclose(y.sum(-1), ~PADDING, atol=1e-6)


def test_a_users_stepwise_layer_gets_the_plain_array():
    class PlusOne(jf.Layer):
        stepwise = True

        def forward(self, params, x):
            return x + 1

    model = jf.Chain(PlusOne(), jf.mean_over_time)
    assert model(model.init(0), jf.pad_sequences([[[1], [3]], [[7]]])).tolist() == [[3], [8]]


def test_vmap_runs_over_padded_sequences():
    model = jf.Chain(jf.GRU(4, 3), jf.last_step)
    params, x = random_params(model), jf.Padded(X, LENGTHS)
    np.testing.assert_allclose(jax.vmap(lambda one: model(params, one))(x), model(params, x), atol=1e-6)


def test_an_empty_sequence_gives_zeros():
    x = jf.pad_sequences([[[1, 2], [5, 4]], []])
    assert jf.last_step(x).tolist() == [[5, 4], [0, 0]]
    assert jf.mean_over_time(x).tolist() == [[3, 3], [0, 0]]


@pytest.mark.parametrize(
    "layer",
    [
        lambda y: y[:, -1],
        lambda y: 2 * y,
        lambda y: y.mean(1),
        jf.SkipConnection(jf.Dense(4, 4), lambda a, b: a + b),
        jf.BatchNorm(4),
        jf.Conv((3,), 4, 4),
        jf.GlobalMeanPool(),
        jf.LayerNorm(4, 4),
        jf.flatten,
    ],
)
def test_a_layer_that_would_count_the_padding_is_refused(layer):
    model = jf.Chain(jf.GRU(4, 4), layer)
    with pytest.raises((TypeError, AttributeError, jf.SizeError), match="jf.last_step or jf.mean_over_time"):
        model(random_params(model), jf.Padded(X, LENGTHS))


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ([4, 5, 1], "sequence 1 has the length 5, outside 0 to 4"),
        (jnp.array([4, 1, -1]), "sequence 2 has the length -1"),
        ([4, 1], r"\(3, 4, 4\) and \(2,\)"),
        ([4.0, 1.5, 1.0], "must be integers"),
        (~PADDING, "must be integers"),
    ],
)
def test_wrong_lengths_are_named(lengths, message):
    model = jf.GRU(4, 4)
    with pytest.raises((TypeError, ValueError), match=message):
        model(random_params(model), jf.Padded(X, lengths))


def test_time_is_never_taken_for_features():
    with pytest.raises(jf.SizeError, match=r"\(batch, time, features\)"):
        jf.Dense(4, 4)(random_params(jf.Dense(4, 4)), jf.Padded(X[..., 0], LENGTHS))
    with pytest.raises(ValueError, match=r"steps of one shape, but got \[\(1,\), \(2,\)\]"):
        jf.pad_sequences([[[1]], [[1, 2]]])


@pytest.mark.parametrize("weights", [(), (np.array([1.0, 3.0, 0.5]),)], ids=["unweighted", "weighted"])
def test_training_counts_the_real_steps_alone(weights):
    model = jf.Chain(jf.GRU(4, 3), jf.Dense(3, 9))
    params, padded = random_params(model), jf.Padded(np.where(PADDING[..., None], np.nan, X), LENGTHS)
    data = jf.DataLoader((padded, np.where(PADDING, -1, TOKENS), *weights), batch_size=2, shuffle=True)
    run = jf.train(model, params, jf.logitcrossentropy, data, jf.Descent(0.0), validation=data)
    figures = [*run.history.values(), [*jf.evaluate(model, params, data, [jf.logitcrossentropy]).values()]]
    logits = np.asarray(model(params, X))[~PADDING]
    losses = np.log(np.exp(logits).sum(-1)) - logits[np.arange(len(logits)), TOKENS[~PADDING]]
    wanted = np.average(losses, weights=np.repeat(weights[0], LENGTHS) if weights else None)
    np.testing.assert_allclose(figures, [[wanted]] * 3, rtol=1e-5)
    np.testing.assert_allclose(jf.predict(model, params, padded)[~PADDING], logits, atol=1e-5)


def test_a_nan_in_a_real_step_is_named_before_training():
    model, x = jf.Chain(jf.GRU(4, 3), jf.last_step), X.copy()
    x[1, 3] = x[2, 1] = np.nan
    with pytest.raises(ValueError, match="row 2 has NaN"):
        jf.train(model, random_params(model), jf.mse, (jf.Padded(x, LENGTHS), np.ones((3, 3))), jf.Descent())


def test_ctc_never_takes_padding_for_frames():
    model = jf.GRU(4, 9)
    with pytest.raises(ValueError, match="lengths=x.lengths"):
        jf.train(model, random_params(model), jf.ctc_loss, (jf.Padded(X, LENGTHS), TOKENS[:, :1]), jf.Adam())
