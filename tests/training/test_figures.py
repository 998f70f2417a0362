"""A figure is the same by every route: what the metric gives on the model's output for the whole data."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import expit, softmax
from sklearn import metrics as scikit
from training_kit import CLASSES, LINE, X, Y, assert_close, assert_identical, output_of, start_python

import jaxflux as jf
from jaxflux import evaluation

rng = np.random.default_rng(0)
normal = lambda *shape: rng.normal(size=shape).astype("float32")


def by_each_route(model, params, loss, data, metric):
    run = jf.train(model, params, loss, data, jf.Descent(0.0), validation=data, metrics={"it": metric})
    return [run.history["val_it"][0], jf.evaluate(model, run, data, {"it": metric})["it"]]


def test_rows_that_rarely_interact_are_not_cut():
    model, x = jf.Chain(lambda x: x / x.max(), jf.Dense(64, 1)), np.exp(normal(20_000, 64))
    params = model.init(0)
    expected = x / x.max() @ np.asarray(params[1]["weight"])
    assert_close(jf.predict(model, params, x), expected)
    with pytest.warns(UserWarning, match="batch_size= is not used"):
        assert_close(jf.predict(model, params, x, batch_size=100), expected)
    with pytest.raises(jf.export.ExportError, match="mixes the samples"):
        jf.export.to_sympy(lambda x: jnp.where(x.max() > 100, x / 255, x), {}, x[:1, :2])


@pytest.mark.parametrize("loss", [jf.mse, lambda a, b: jnp.sqrt(jf.mse(a, b))])
def test_microbatches_never_cut_time(loss):
    model, batch = jf.LSTM(2, 2), (normal(12, 2), normal(12, 2))
    expected = jf.train(model, model.init(0), loss, batch, jf.Descent()).params
    with pytest.warns(UserWarning, match="microbatch= is not used"):
        assert_close(jf.train(model, model.init(0), loss, batch, jf.Descent(), microbatch=4).params, expected)


def test_microbatches_keep_a_losss_own_rule_for_its_gradient():
    clipped = jax.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, slope: (jnp.clip(slope, -0.01, 0.01),))
    step = functools.partial(
        jf.train, LINE, LINE.init(0), lambda a, b: jnp.mean((clipped(a) - b) ** 2), (X, Y), jf.Descent()
    )
    assert_close(step(microbatch=4).params, step().params)


def test_batches_of_different_lengths_are_judged_in_their_own_shapes():
    params, last = LINE.init(0), lambda a, b: jnp.mean((a[:, -1] - b[:, -1]) ** 2)
    batches = [(normal(rows, steps, 3), normal(rows, steps, 2)) for rows, steps in [(2, 5), (6, 9)]]
    outputs = [np.asarray(LINE(params, x)) for x, _ in batches]
    steps = [
        np.concatenate([a.reshape(-1, 2) for a in arrays]) for arrays in (outputs, [y for _, y in batches])
    ]
    for metric, expected in [
        (last, np.average([last(a, y) for a, (_, y) in zip(outputs, batches)], weights=[2, 6])),
        (lambda a, b: jnp.mean(abs(a - b)), np.abs(steps[0] - steps[1]).mean()),
        (scikit.r2_score, scikit.r2_score(steps[1], steps[0])),
    ]:
        assert_close(by_each_route(LINE, params, last, batches, metric), [expected] * 2)
    with pytest.raises(ValueError, match="differ in shape"):
        jf.evaluate(LINE, params, batches, {"worst": lambda a, b: abs(a - b).max()})


def test_an_iterator_may_reuse_its_buffers():
    def batches():
        x, y = np.empty((10, 3), "f"), np.empty((10, 2), "f")
        for first in range(0, 40, 10):
            x[:], y[:] = X[first:][:10], Y[first:][:10]
            yield x, y

    expected = jf.train(
        LINE, LINE.init(0), jf.mse, jf.DataLoader((X, Y), 10), jf.Descent(), validation=(X, Y)
    )
    run = jf.train(LINE, LINE.init(0), jf.mse, batches(), jf.Descent(), validation=batches())
    [member] = jf.train_many(LINE, jf.mse, batches(), jf.Descent(), validation=batches())
    assert_close([run.history, member.history], [expected.history] * 2)
    assert_close(jf.evaluate(LINE, run, batches(), [jf.mse])["mse"], expected.history["val_loss"][0])


@pytest.mark.parametrize("ending", [[], [jf.softmax]])
@pytest.mark.parametrize("one_hot", [False, True])
def test_scikit_learns_metrics_get_what_they_need(ending, one_hot):
    model, classes, weights = jf.Chain(jf.Dense(3, 3), *ending), np.arange(40) % 3, np.arange(40) % 4
    params, loss = model.init(0), jf.crossentropy if ending else jf.logitcrossentropy
    chances = softmax(X @ np.asarray(params[0]["weight"], float), 1)
    data = X, np.eye(3)[classes] if one_hot else classes, weights
    recall, area = (
        functools.partial(scikit.recall_score, average="macro"),
        functools.partial(scikit.roc_auc_score, multi_class="ovr"),
    )
    for metric, guess in (recall, chances.argmax(1)), (scikit.log_loss, chances), (area, chances):
        expected = metric(classes, guess, sample_weight=weights)
        assert_close(by_each_route(model, params, loss, data, metric), [expected] * 2)


def test_binary_and_regression_metrics_with_the_truth_first():
    model, y = jf.Dense(3, 1), Y[:, 1:]
    logits = np.asarray(model(model.init(0), X))[:, 0]
    for metric, expected in [
        (scikit.precision_score, scikit.precision_score(CLASSES, logits > 0)),
        (scikit.brier_score_loss, np.mean((expit(logits) - CLASSES) ** 2)),
        (scikit.r2_score, 1 - np.mean((logits - CLASSES) ** 2) / CLASSES.var()),
        (lambda y_true, y_pred: jnp.mean(y_true - y_pred), np.mean(CLASSES - logits)),
    ]:
        assert_close(
            by_each_route(model, model.init(0), jf.logitbinarycrossentropy, (X, y), metric), [expected] * 2
        )


@pytest.mark.parametrize("metric", [jf.accuracy, lambda a, b: jf.accuracy(a, b)])
@pytest.mark.parametrize(
    ("ending", "loss", "labels"),
    [
        ([], jf.logitbinarycrossentropy, (0, 1)),
        ([], lambda a, b: optax.losses.sigmoid_binary_cross_entropy(a, b).mean(), (0, 1)),
        ([], jf.hinge_loss, (-1, 1)),
        ([jf.sigmoid], jf.binarycrossentropy, (0, 1)),
        ([lambda x: jax.nn.sigmoid(x)], jf.mse, (0, 1)),
    ],
)
def test_accuracy_knows_logits_from_probabilities(ending, loss, labels, metric):
    model, x = (
        jf.Chain(jf.Scale(1), jf.Dense(1, 1, init=jf.ones32), *ending),
        np.float32([[-0.3], [0.1], [0.4], [2]]),
    )
    data = x, np.array(labels)[[[0], [1], [1], [0]]]
    assert by_each_route(model, model.init(0), loss, data, metric) == [0.75] * 2


def test_accuracy_refuses_scores_that_it_cant_read():
    model, data = (
        jf.Dense(1, 1, init=jf.ones32),
        (np.float32([[0.2], [0.1], [0.9], [1.1]]), [[0], [0], [1], [1]]),
    )
    run = jf.train(
        model, model.init(0), jf.mse, data, jf.Descent(0.0), validation=data, metrics=[jf.accuracy]
    )
    assert run.history["val_accuracy"] == 1
    for call in lambda: jf.evaluate(model, run.params, data, [jf.accuracy]), lambda: jf.accuracy(*data):
        with pytest.raises(ValueError, match="threshold=0"):
            call()
    with pytest.raises(ValueError, match="threshold=0"):
        jf.evaluate(
            jf.Chain(model, jf.relu), (run.params, {}), (data[0], [[1], [1], [0], [0]]), [jf.accuracy]
        )
    assert jf.evaluate(model, run, data, [scikit.roc_auc_score]) == {"roc_auc_score": 1}
    with pytest.raises(ValueError, match="one sums to 2") as caught:
        jf.train(
            LINE, LINE.init(0), jf.mse, (X, Y), jf.Descent(), validation=(X, 2 * Y), metrics=[jf.accuracy]
        )
    assert caught.value.run.epoch == 1


def test_a_run_stands_for_its_best_parameters():
    run = jf.train(
        LINE, LINE.init(0), jf.mse, (X, Y), jf.Descent(), epochs=50, validation=(X, -Y), patience=5
    )
    best = LINE(run.best_params, X)
    assert np.abs(best - LINE(run.params, X)).max() > 0.01
    assert_close([jf.predict(LINE, run, X), LINE(run, X)], [best] * 2)
    assert_close(jf.evaluate(LINE, run, (X, -Y), [jf.mse])["mse"], run.history["val_loss"].min())
    assert jf.export.to_sympy(LINE, run, X) == jf.export.to_sympy(LINE, run.best_params, X)


def test_the_mean_of_a_million_steps_doesnt_drift():
    model, y = jf.Dense(1, 1, init=jf.zeros32), np.linspace(1, 1.2, 10**6, dtype="f")[:, None]
    run = jf.train(model, model.init(0), jf.mse, jf.DataLoader((y, y)), jf.Descent(0.0))
    assert_close(run.history["loss"][0], np.mean(np.float64(y) ** 2), 1e-6)


@pytest.mark.parametrize("form", [tuple, lambda batch: [batch]], ids=["in the loop", "on the host"])
def test_a_val_loss_of_nan_is_an_error(form):
    model, x = jf.Dense(1, 1, init=jf.ones32), np.float32([[1], [2]])
    with pytest.raises(jf.DivergenceError, match="epoch 1: val_loss") as caught:
        jf.train(model, model.init(0), jf.msle, (x, x), jf.Adam(), epochs=9, validation=form((-x, x)))
    continued = jf.train(model, caught.value.run, jf.msle, (x, x), jf.Adam(), epochs=3, validation=(x, x))
    assert_identical(
        continued.history,
        jf.train(model, model.init(0), jf.msle, (x, x), jf.Adam(), epochs=3, validation=(x, x)).history,
    )


def test_figures_that_are_added_up_equal_those_of_one_call(monkeypatch):
    batches = list(jf.DataLoader((X, CLASSES, np.arange(40) % 3), 7))
    own = {"mean": lambda a, b: jnp.mean(a[:, 0] * b), "spread": lambda a, b: a.std()}
    metrics = own | {"loss": jf.logitcrossentropy, "accuracy": jf.accuracy}
    expected = jf.evaluate(LINE, LINE.init(0), batches, metrics)
    monkeypatch.setattr(evaluation, "NUMBERS_AT_ONCE", 20)
    assert_close(jf.evaluate(LINE, LINE.init(0), batches, metrics), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_a_mean_is_validated_in_bounded_memory():
    code = """
        import re
        model = jf.Chain(jf.Embedding(16000, 8), lambda h: h * h, jf.Dense(8, 16000))
        tokens = np.random.default_rng(0).integers(0, 16000, (400, 64))
        loss = lambda a, b: optax.losses.softmax_cross_entropy_with_integer_labels(a, b).mean()
        options = {"validation": (tokens, tokens), "metrics": [jf.accuracy]}
        jf.train(model, model.init(0), loss, (tokens[:4], tokens[:4]), jf.Adam(), **options)
        print(re.search(r"VmHWM:\\s+(\\d+)", Path("/proc/self/status").read_text())[1])
    """
    # All the logits together would take 1.6 GB.
    assert int(output_of(start_python(code))) < 1e6


@pytest.mark.parametrize(
    "metric",
    [
        lambda y_true, y_pred, sample_weight=None: scikit.mean_absolute_error(
            y_true, y_pred, sample_weight=sample_weight
        ),
        lambda *args, **options: jf.mae(*args, **options),
    ],
)
def test_a_metric_gets_weights_under_whichever_name_it_takes(metric):
    model, weights = jf.Dense(3, Y.shape[1]), np.arange(len(X)) % 4
    expected = np.average(np.abs(model(model.init(0), X) - Y).mean(1), weights=weights)
    np.testing.assert_allclose(
        by_each_route(model, model.init(0), jf.mse, (X, Y, weights), metric), expected, rtol=1e-5
    )


def test_large_logits_keep_their_order_for_a_ranking():
    model, data = (
        jf.Dense(1, 1, init=jf.ones32),
        (np.float32([[40], [42], [-50]]), np.float32([[0], [1], [0]])),
    )
    assert by_each_route(model, model.init(0), jf.logitbinarycrossentropy, data, scikit.roc_auc_score) == [
        1,
        1,
    ]


@pytest.mark.parametrize("kind", [jf.DataLoader, list])
def test_a_subclass_s_own_batches_are_the_ones_that_count(kind):
    class Halved(kind):
        def __iter__(self):
            return ((x / 2, y) for x, y in super().__iter__())

    model, data = jf.Dense(3, Y.shape[1]), Halved([(X, Y)]) if kind is list else Halved((X, Y), 8)
    run = jf.train(model, model.init(0), jf.mse, data, jf.Descent(0.0))
    figures = [run.history["loss"][0], *by_each_route(model, model.init(0), jf.mse, data, jf.mse)]
    np.testing.assert_allclose(figures, np.mean((model(model.init(0), X / 2) - Y) ** 2), rtol=1e-5)


@pytest.mark.parametrize("metric", [scikit.average_precision_score, scikit.brier_score_loss])
def test_the_positive_class_may_be_the_first(metric):
    model, y = jf.Dense(3, 1), np.float32(X[:, :1] > 0)
    expected = metric(y[:, 0], expit(-np.asarray(model(model.init(0), X))[:, 0]), pos_label=0)
    found = by_each_route(
        model, model.init(0), jf.logitbinarycrossentropy, (X, y), functools.partial(metric, pos_label=0)
    )
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_a_metric_that_tells_steps_apart_needs_the_mask():
    model, data = jf.Dense(3, 3), (jf.Padded(normal(4, 5, 3), [5, 2, 3, 5]), normal(4, 5, 3))
    with pytest.raises(ValueError, match="tells the axes of its input apart"):
        jf.evaluate(model, model.init(0), data, [lambda a, b: jnp.abs(a - b)[:, -1].mean()])


def test_a_gap_without_weight_does_no_harm_in_a_loss_of_one_s_own():
    model, x = jf.Dense(3, 3), jf.Padded(normal(4, 5, 3), np.array([5, 2, 3, 4]))
    loss = lambda a, b, weights: (((a - b) ** 2).mean(-1) * weights).sum() / weights.sum()
    run = jf.train(model, model.init(0), loss, (x, np.where(x.mask[..., None], x.x, np.nan)), jf.Descent())
    assert run.history["loss"][0] == pytest.approx(
        float(((model(model.init(0), x.x) - x.x) ** 2)[x.mask].mean()), rel=1e-5
    )


@pytest.mark.parametrize("unit", [1e-25, 1, 1e25])
def test_r2_and_rmse_are_scikit_learn_s(unit):
    from sklearn.metrics import mean_squared_error, r2_score

    random = np.random.default_rng(0)
    y, weights = np.float32(unit * (random.normal(size=(30, 2)) + [0, 100])), random.random(30)
    found = np.float32(y + unit * random.normal(size=y.shape) / 3)
    pair = np.float64(y) / unit, np.float64(found) / unit
    assert jf.r2(found, y, weights=weights) == pytest.approx(r2_score(*pair, sample_weight=weights), rel=1e-5)
    assert jf.rmse(found, y) / unit == pytest.approx(mean_squared_error(*pair) ** 0.5, rel=1e-5)
    assert jf.rmse(1.7e9 + np.arange(5.0) + 10, 1.7e9 + np.arange(5.0)) == 10
    assert (jf.r2([1, 1], [1, 1]), jf.r2([1, 2], [1, 1])) == (1, 0)
