"""How many programs a script makes XLA compile, and that sharing one changes no result."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from training_kit import CLASSIFIER, STATEFUL, assert_close, compilations, plain_loop, problem

import jaxflux as jf
from jaxflux.arrays import aligned_empty
from jaxflux.runtime import waiting
from jaxflux.runtime.plan import Plan, planned


def test_each_helper_is_one_program_at_most():
    model = jf.Chain(jf.Conv((3, 3), 1, 5, jf.relu), jf.MaxPool((2, 2)), jf.flatten, jf.Dense(45, 7))
    x = np.random.default_rng(0).random((13, 8, 8, 1), np.float32)
    y = np.arange(13) % 7

    def counted(function, *args):
        with compilations() as found:
            result = function(*args)
        assert len(found) <= 1, function
        return result

    output = counted(model, params := counted(model.init, 0), x)
    assert_close(output, jax.jit(model.__call__)(params, x))
    assert counted(jf.accuracy, output, y) == pytest.approx(np.mean(np.argmax(output, 1) == y))
    expected = optax.softmax_cross_entropy_with_integer_labels(output, y).mean()
    assert_close(counted(jf.logitcrossentropy, output, y), expected)
    np.testing.assert_array_equal(counted(jf.onecold, output), np.argmax(output, 1))
    np.testing.assert_array_equal(counted(jf.onehotbatch, y, range(7)), np.eye(7)[y])


@pytest.mark.parametrize("shuffle", [False, True])
def test_folds_and_rates_share_one_program(shuffle):
    model = jf.Chain(jf.Dense(3, 16, jf.tanh), jf.Dense(16, 2))
    params, counts = model.init(0), []
    for rows, rate in (193, 0.1), (200, 0.03), (197, 0.2):
        x, classes, _ = problem(rows, rows)
        data = jf.DataLoader((x, classes), 12, shuffle=shuffle, seed=1)
        with compilations() as found:
            run = jf.train(model, params, jf.logitcrossentropy, data, jf.Descent(rate), epochs=2, seed=0)
        counts.append(len(found))
        expected, _ = plain_loop(model, params, jf.logitcrossentropy, [*data, *data], optax.sgd(rate))
        assert_close(run.params, expected)
    assert counts[1:] == [0, 0]


@pytest.mark.parametrize(
    ("model", "loss"),
    [
        (jf.Chain(*STATEFUL[:2], STATEFUL[3]), jf.mse),
        (CLASSIFIER, lambda output, y: jnp.sum((output - y) ** 2) / 12),
        (CLASSIFIER, lambda output, y: jnp.sqrt(jf.mse(output, y))),
    ],
    ids=["BatchNorm", "a sum", "a root"],
)
def test_a_short_batch_is_not_filled_where_that_would_show(model, loss):
    x, _, y = problem(197)
    params, data = model.init(0), jf.DataLoader((x, y), 12)
    with planned(Plan(fills=True)):
        run = jf.train(model, params, loss, data, jf.Descent(0.1))
    assert_close(run.params, plain_loop(model, params, loss, data, optax.sgd(0.1))[0])


def doubled_unless_weighted(output, y, weights=None):
    return 2 * jf.mse(output, y) if weights is None else jf.mse(output, y, weights=weights)


@pytest.mark.parametrize(("plan", "rows", "size"), [(Plan(fills=True), 197, 12), (Plan(cores=2), 39, 13)])
def test_a_function_of_the_users_gets_no_weights_that_the_data_lacks(plan, rows, size):
    x, _, y = problem(rows)
    params, data = CLASSIFIER.init(0), jf.DataLoader((x, y), size)
    with planned(plan):
        run = jf.train(CLASSIFIER, params, doubled_unless_weighted, data, jf.Descent(0.1))
        noted = jf.train(
            CLASSIFIER, params, jf.mse, data, jf.Descent(), record={"twice": doubled_unless_weighted}
        )
    assert_close(run.params, plain_loop(CLASSIFIER, params, doubled_unless_weighted, data, optax.sgd(0.1))[0])
    assert_close(noted.history["twice"], 2 * noted.history["loss"])


def test_a_loss_has_read_its_arrays_when_it_returns():
    buffer, found = aligned_empty((500_000,), np.dtype(np.float32)), []
    zeros = jnp.zeros(buffer.shape)
    for value in range(20):
        buffer[:] = value
        found.append(jf.mae(buffer, zeros))
    assert_close(np.array(found), np.arange(20))
    assert jf.mae(np.array([1, 2], ">f4"), [2, 5]) == 2


def test_a_model_of_the_users_is_not_traced_again_for_each_padded_batch():
    traces, counts = [], []
    model = jf.Chain(jf.GRU(1, 3), jf.Dense(3, 1, lambda x: traces.append(1) or x))
    params, steps = model.init(0), np.ones((2, 5, 1), np.float32)
    for batches in 2, 40:
        traces.clear()
        jf.train(model, params, jf.mse, [(jf.Padded(steps, np.array([5, 2])), steps)] * batches, jf.Descent())
        counts.append(len(traces))
    assert counts[1] <= counts[0]


def test_a_long_compilation_is_announced(capsys, monkeypatch):
    x, classes, _ = problem()

    def slow(output, y):
        time.sleep(0.02)
        return jf.logitcrossentropy(output, y)

    def errors_of(progress):
        jf.train(CLASSIFIER, CLASSIFIER.init(0), slow, (x, classes), jf.Descent(), progress=progress)
        return capsys.readouterr().err

    monkeypatch.setattr(waiting, "_QUIET_SECONDS", 0.001)
    assert "jaxflux is compiling" in errors_of(True)
    assert errors_of(False) == errors_of(None) == ""
    monkeypatch.setattr(waiting, "_QUIET_SECONDS", 1000)
    assert "compiling" not in errors_of(True)
