"""Options and kinds of data that meet."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from training_kit import CLASSES, LINE, X, Y, assert_close, assert_identical, problem

import jaxflux as jf


def first_loss(model, loss, data, **options):
    return jf.train(model, model.init(0), loss, data, jf.Descent(0.0), **options).history["loss"][0]


def test_a_tiny_loop_may_leave_data_unused():
    objective = lambda params, batch, key: jf.mse(LINE(params, batch[0]), batch[1])
    run = jf.minimize(objective, LINE.init(0), jf.Descent(), jf.DataLoader((X, Y, CLASSES), 10))
    assert_close(
        run.params, jf.train(LINE, LINE.init(0), jf.mse, jf.DataLoader((X, Y), 10), jf.Descent()).params
    )


def test_rows_that_depend_on_each_other_are_not_sliced():
    model = jf.Chain(jf.Dense(3, 64), lambda h: h - h.mean(0, keepdims=True), jf.Dense(64, 2))
    x, params = np.sort(problem(20_000)[0], 0), model.init(0)
    whole = model(params, x)
    assert_close(jf.predict(model, params, x), whole)
    assert (
        jf.train(model, params, jf.mse, (x, whole), jf.Descent(0.0), validation=(x, whole)).history[
            "val_loss"
        ]
        < 1e-9
    )
    assert_close(jf.predict(jf.softmax, {}, np.ones(2**20 + 5)).sum(), 1, 1e-3)


def test_padding_never_counts_in_a_users_loss_or_metric():
    model, x = jf.GRU(3, 2), jf.Padded(X.reshape(10, 4, 3), np.arange(10) % 4 + 1)
    y = np.where(x.mask[..., None], Y.reshape(10, 4, 2), -100)
    with pytest.raises(TypeError, match="padding"):
        first_loss(model, lambda a, b: jf.mse(a, b), (x, y))
    metrics = {"own": lambda a, b: jnp.mean((a - b) ** 2)}
    run = jf.train(model, model.init(0), jf.mse, (x, y), jf.Descent(), validation=(x, y), metrics=metrics)
    assert_close(run.history["val_own"], run.history["val_loss"])


def test_class_weights_of_several_binary_columns():
    y = (X[:, :2] > 0).astype("float32")
    terms = np.asarray(jf.logitbinarycrossentropy(LINE(LINE.init(0), X), y, agg=jf.identity))
    found = first_loss(LINE, jf.logitbinarycrossentropy, (X, y), class_weights=[1, 3])
    assert_close(found, np.average(terms, weights=1 + 2 * y))


@pytest.mark.parametrize("dtype", [int, float])
def test_class_weights_of_sequences_as_long_as_the_classes_are_many(dtype):
    x, y = X.reshape(20, 2, 3), CLASSES.reshape(20, 2).astype(dtype)
    found = first_loss(LINE, jf.logitcrossentropy, (x, y), class_weights=[1, 3])
    assert_close(found, first_loss(LINE, jf.logitcrossentropy, (X, CLASSES), class_weights=[1, 3]))


def test_balancing_counts_only_what_has_weight():
    mask = np.arange(40) < 25
    found = first_loss(
        LINE, jf.logitcrossentropy, (X, np.where(mask, CLASSES, -1), mask), class_weights="balanced"
    )
    assert_close(
        found, first_loss(LINE, jf.logitcrossentropy, (X[:25], CLASSES[:25]), class_weights="balanced")
    )


def test_bad_float_classes_and_binary_targets():
    with pytest.raises(ValueError, match="classes from 0 to 1.*has 2"):
        first_loss(LINE, jf.logitcrossentropy, (X, CLASSES + 1.0))
    with pytest.raises(ValueError, match="between 0 and 1.*has -1"):
        first_loss(LINE, jf.logitbinarycrossentropy, (X, 2 * Y - 1))


def test_a_continued_run_takes_the_new_rate():
    injected = optax.inject_hyperparams(optax.sgd)
    first = jf.train(LINE, LINE.init(0), jf.mse, (X, Y), injected(0.1))
    assert_identical(jf.train(LINE, first, jf.mse, (X, Y), injected(0.0)).params, first.params)
    options = {"plateau": jf.Plateau(0.1, 1), "epochs": 9}
    stalled = jf.train(LINE, first.params, jf.mse, (X, Y), jf.Descent(0.0), **options)
    again = jf.train(LINE, stalled, jf.mse, (X, Y), jf.Descent(0.1), **options)
    assert stalled.history["rate_scale"][-1] < 1e-6 and again.history["rate_scale"][9] == 1


def test_another_loss_is_another_yardstick():
    options = {"validation": (X, Y), "patience": 2, "epochs": 5}
    first = jf.train(LINE, LINE.init(0), jf.mse, (X, Y), jf.Descent(), **options)
    second = jf.train(LINE, first, lambda a, b: 100 * jf.mse(a, b), (X, Y), jf.Descent(0.001), **options)
    assert second.epoch == 10
    assert_identical(second.best_params, second.params)


def test_another_models_checkpoint_is_not_overwritten(tmp_path):
    other, path = jf.Dense(3, 2, jf.tanh), tmp_path / "run"
    jf.train(other, other.init(0), jf.mse, (X, Y), jf.Descent(), checkpoint=path)
    run = jf.train(LINE, LINE.init(0), jf.mse, (X, Y), jf.Descent())
    with pytest.raises(ValueError, match="run"):
        jf.train(LINE, run, jf.mse, (X, Y), jf.Descent(), checkpoint=path)
    assert jf.load(path)[0] == other


def test_complex_parameters_descend():
    run = jf.minimize(lambda p, *_: abs(p - (1 + 1j)) ** 2, jnp.array(0j), jf.Descent(), epochs=60)
    assert_close(run.params, 1 + 1j)


def test_forms_of_arguments():
    assert first_loss(LINE, jf.mse, (X, Y, None)) == first_loss(LINE, jf.mse, (X, Y))
    assert jf.DataLoader(X, seed=jax.random.key(7)).seed == 7
    with pytest.raises(TypeError, match="tuple"):
        jf.DataLoader([X, Y])
    with pytest.raises(TypeError, match="train_many takes no callbacks"):
        jf.train_many(LINE, jf.mse, (X, Y), jf.Descent(), callbacks=[print])
    with pytest.raises(TypeError, match="flat dict"):
        jf.minimize(lambda p, *_: jf.Step(p, metrics={"a": {"b": p}}), 0.0, jf.Descent())
