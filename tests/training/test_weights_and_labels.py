"""Each loss in training: its own kind of label, its weights at any batch size, and its squashing."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from drawn_jobs import Stream
from training_kit import CLASSES, LINE, X, Y, assert_close, plain_loop

import jaxflux as jf

RARE = (np.arange(200) % 10 == 0).astype(int)


def fit(model, loss, data, **options):
    return jf.train(model, model.init(0), loss, data, jf.Descent(0.01), **options)


@pytest.mark.parametrize("size", [1, 2, 8])
@pytest.mark.parametrize("form", [lambda loader: loader, list, lambda loader: Stream(list(loader))])
def test_weights_count_in_full_at_any_batch_size(size, form):
    # The input tells nothing, so the chance of the rare class must come out as its share of the weight.
    model, x, own = (
        jf.Dense(1, 2),
        np.zeros((200, 1)),
        lambda a, b, weights: jf.logitcrossentropy(a, b, weights=weights) * 1,
    )
    for loss, batch, options in [
        (jf.logitcrossentropy, (x, RARE), {"class_weights": [1, 36]}),
        (own, (x, RARE, 1 + 35 * RARE), {}),
    ]:
        run = fit(model, loss, form(jf.DataLoader(batch, size, shuffle=True)), epochs=100, **options)
        assert float(jax.nn.softmax(run.params["bias"])[1]) == pytest.approx(0.8, abs=0.03)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("as_padded", [False, True])
def test_balancing_never_counts_padding(shuffle, as_padded):
    lengths = np.r_[20, np.full(19, 2)]
    x = jf.Padded(np.ones((20, 20, 1)), lengths)
    y = np.where(x.mask, np.arange(20)[:, None] % 4 == 1, -1)
    data = jf.DataLoader((x, jf.Padded(y, lengths) if as_padded else y), 10, shuffle=shuffle)
    model = jf.Dense(1, 2, init=jf.zeros32)
    params = model.init(0) | {"bias": jnp.array([0.0, 1.0])}
    run = jf.train(model, params, jf.logitcrossentropy, data, jf.Descent(0.0), class_weights="balanced")
    assert_close(run.history["loss"][0], -jax.nn.log_softmax(params["bias"]).mean())


SOURCE = jf.Padded(X[:24].reshape(6, 4, 3), np.array([4, 1, 2, 3, 1, 4]))
TARGET = jf.Padded(X[16:].reshape(6, 4, 3), np.array([1, 4, 4, 2, 3, 2]))
ATTENTION = jf.MultiHeadAttention(3, nheads=1, return_weights=False)


@pytest.mark.parametrize(
    ("model", "x", "mask"),
    [
        (jf.Chain(jf.GRU(3, 12), jf.last_step, lambda h: h.reshape(-1, 4, 3)), SOURCE, True),
        (ATTENTION, (TARGET.x, SOURCE), True),
        (jf.Chain(lambda pair: pair[::-1], ATTENTION), (SOURCE, TARGET), TARGET.mask),
        (jf.Chain(jf.GRU(3, 3), lambda h: h.x[..., 0]), SOURCE, SOURCE.mask),
        (jf.GRU(3, 3, return_state=True), SOURCE, SOURCE.mask),
        (
            jf.Chain(jf.GRU(3, 3), lambda h: jf.Padded(h.x[:, ::2], (h.lengths + 1) // 2)),
            SOURCE,
            SOURCE.mask[:, ::2],
        ),
    ],
)
def test_the_mask_is_that_of_the_outputs_own_steps(model, x, mask):
    first = lambda output: jax.tree.leaves(output)[0]
    output = np.asarray(first(model(model.init(0), x)))
    is_real = np.broadcast_to(mask, output.shape[:2])
    y = np.where(is_real.reshape(is_real.shape + (1,) * (output.ndim - 2)), np.ones_like(output), 99)
    loss = lambda a, b, weights=None: jf.mse(first(a), b, weights=weights)
    run = jf.train(model, model.init(0), loss, jf.DataLoader((x, y), 4), jf.Descent(0.0), validation=(x, y))
    assert_close(list(run.history.values()), [np.mean((output[is_real] - 1) ** 2)] * 2)


def test_weights_count_once_in_a_loss_that_doesnt_divide_by_them():
    weights, loss = np.arange(40.0), lambda a, b, weights: jnp.mean(weights[:, None] * (a - b) ** 2)
    run = jf.train(LINE, LINE.init(0), loss, jf.DataLoader((X, Y, weights), 4), jf.Descent(0.0))
    assert_close(run.history["loss"][0], loss(LINE(LINE.init(0), X), Y, weights))
    with pytest.raises(ValueError, match="weights= of its own"):
        fit(
            LINE, functools.partial(jf.logitcrossentropy, weights=weights), (X, CLASSES), class_weights=[1, 2]
        )


def test_class_weights_understand_signs_and_another_axis():
    model, signs = jf.Dense(3, 1), 2 * Y[:, 1:] - 1
    terms = np.maximum(0, 1 - np.asarray(model(model.init(0), X)) * signs)
    found = fit(model, jf.hinge_loss, (X, signs), class_weights={-1: 3}).history["loss"][0]
    assert_close(found, np.average(terms, weights=2 - signs))
    turned, loss = jf.Chain(LINE, lambda y: y.swapaxes(1, 2)), functools.partial(jf.logitcrossentropy, axis=1)
    data, options = (
        (X.reshape(8, 5, 3), CLASSES.reshape(8, 5)),
        {"class_weights": [1, 3], "metrics": [jf.accuracy]},
    )
    expected = fit(jf.Chain(LINE), jf.logitcrossentropy, (X, CLASSES), validation=(X, CLASSES), **options)
    assert_close(fit(turned, loss, data, validation=data, **options).history, expected.history)


@pytest.mark.parametrize(
    ("loss", "y", "message"),
    [
        (jf.hinge_loss, Y, "-1 or 1.*row 0 has 0"),
        (lambda a, b: jf.squared_hinge_loss(a, b), Y, "-1 or 1.*row 0 has 0"),
        (jf.poisson_loss, Y - 1, "not be negative"),
        (jf.siamese_contrastive_loss, 2 * Y, "between 0 and 1"),
        (jf.logitcrossentropy, 2 * Y - 1, "not be negative"),
    ],
)
def test_labels_of_another_kind_are_refused(loss, y, message):
    with pytest.raises(ValueError, match=message):
        fit(LINE, loss, (X, y))
    with pytest.raises(ValueError, match="targets must"):
        loss(Y, y)
    assert np.isnan(jax.jit(loss)(Y, y))


def test_a_ctc_target_that_cant_fit_is_named():
    with pytest.raises(ValueError, match="fit the 5 frames.*row 1 has 7"):
        fit(jf.Dense(3, 4), jf.ctc_loss, (np.ones((2, 5, 3)), [[0, 1, -1, -1], [0, 0, 0, 0]]))


@pytest.mark.parametrize(
    ("layers", "loss", "message"),
    [
        ([jf.sigmoid], jf.crossentropy, "doesn't end in softmax"),
        ([functools.partial(jf.softmax, axis=0)], jf.crossentropy, "doesn't end in softmax"),
        ([], jf.focal_loss, "doesn't end in softmax"),
        ([], jf.dice_coeff_loss, "doesn't end in sigmoid"),
        (
            [jf.softmax, jf.Dropout(0.1), lambda x: jax.nn.softmax(x)],
            jf.kldivergence,
            "softmax and then softmax",
        ),
        ([jf.sigmoid, jf.sigmoid], jf.binary_focal_loss, "sigmoid and then sigmoid"),
        ([jf.softmax], jf.ctc_loss, "takes raw scores"),
        ([jf.softmax], lambda a, b: 2 * jf.logitcrossentropy(a, b), "takes raw scores"),
        ([jf.Dense(2, 1, jf.softmax)], jf.binarycrossentropy, "always 1"),
    ],
)
def test_squashing_twice_or_never_is_refused_for_every_loss(layers, loss, message):
    model, x = jf.Chain(LINE, *layers), X.reshape(8, 5, 3)
    y = np.zeros((8, 1), int) if loss is jf.ctc_loss else np.zeros(jf.outputsize(model, x.shape))
    for call in lambda: fit(model, loss, (x, y)), lambda: jf.evaluate(model, model.init(0), (x, y), [loss]):
        with pytest.raises(ValueError, match=message):
            call()


def test_a_batchnorm_that_could_never_train_is_refused():
    model = jf.Chain(jf.BatchNorm(3), LINE)
    objective = lambda params, batch, key: model.apply(params, batch, training=True)[0].sum()
    for call in (
        lambda: fit(model, jf.mse, jf.DataLoader((X, Y))),
        lambda: fit(model, jf.mse, (X, Y), microbatch=1),
        lambda: jf.minimize(objective, model.init(0), jf.Descent(), jf.DataLoader(X)),
    ):
        with pytest.raises(jf.SizeError, match=r"model\[0\] could never train"):
            call()
    assert fit(model, jf.mse, jf.DataLoader((X, Y)), frozen=[0]).step == 40
    assert fit(model, jf.mse, iter([(X[:1], Y[:1]), (X, Y)])).step == 2


def test_a_series_of_class_weights_goes_by_its_index():
    model, weights = jf.Dense(1, 2), pd.Series({1: 9.0, 0: 1.0})
    found, expected = (
        fit(model, jf.logitcrossentropy, (np.ones((200, 1)), RARE), class_weights=given).params
        for given in (weights, [1, 9])
    )
    assert_close(found, expected)


@pytest.mark.parametrize(
    ("columns", "loss"),
    [
        (2, lambda z, y, weights: jf.logitbinarycrossentropy(z, y, weights=weights)),
        (1, lambda z, y, weights: ((jf.softplus(z) - y * z)[:, 0] * weights).sum() / weights.sum()),
        (1, lambda z, y, weights: ((jf.softplus(z) - y * z) * weights).sum() / weights.sum()),
    ],
)
def test_a_loss_of_one_s_own_gets_class_weights_in_its_own_shape(columns, loss):
    model, y = jf.Dense(3, columns), np.float32(X[:, :columns] > 0.3)
    z = np.asarray(model(model.init(0), X))
    with jax.numpy_rank_promotion("allow"):
        found = fit(model, loss, (X, y), class_weights=[1, 4]).history["loss"][0]
    assert found == pytest.approx(np.average(np.logaddexp(0, z) - y * z, weights=1 + 3 * y), rel=1e-5)


@pytest.mark.parametrize("loss", [jf.dice_coeff_loss, jf.tversky_loss])
def test_losses_of_overlap_refuse_logits(loss):
    with pytest.raises(ValueError, match="takes probabilities"):
        loss([-2.0, 3.0], [0, 1])


def test_sample_weights_equal_repeated_rows():
    weights = np.arange(40) % 3
    repeated = (X.repeat(weights, 0), Y.repeat(weights, 0))
    holes = np.where(weights[:, None] == 0, np.nan, Y)
    run = jf.train(
        LINE,
        LINE.init(0),
        jf.mse,
        (X, holes, weights),
        jf.Descent(),
        epochs=3,
        validation=(X, Y, weights),
        metrics=[jf.mae],
    )
    expected = plain_loop(LINE, LINE.init(0), jf.mse, [repeated] * 3, optax.sgd(0.1))[0]
    assert_close(run.params, expected)
    assert_close(run.history["val_mae"][-1], jf.mae(LINE(expected, repeated[0]), repeated[1]))


@pytest.mark.parametrize(
    ("model", "loss", "y"),
    [
        (LINE, jf.logitcrossentropy, CLASSES),
        (LINE, jf.logitcrossentropy, Y),
        (jf.Dense(3, 1), jf.logitbinarycrossentropy, Y[:, 1:]),
    ],
)
def test_class_weights_equal_repeated_rows(model, loss, y):
    repeats = np.array([1, 3])[CLASSES]
    run = jf.train(model, model.init(0), loss, (X, y), jf.Descent(), epochs=3, class_weights={1: 3})
    batch = (X.repeat(repeats, 0), y.repeat(repeats, 0))
    assert_close(run.params, plain_loop(model, model.init(0), loss, [batch] * 3, optax.sgd(0.1))[0])


@pytest.mark.parametrize("targets", [np.asarray, lambda classes: np.eye(2, dtype=int)[classes]])
def test_balanced_classes_weigh_the_same(targets):
    classes = (np.arange(40) < 4).astype(int)
    run = jf.train(
        LINE,
        LINE.init(0),
        jf.logitcrossentropy,
        (0 * X, targets(classes)),
        jf.Descent(),
        epochs=3,
        class_weights="balanced",
    )
    assert_close(run.params["bias"], np.zeros(2))
