"""Cores that share out rows or members, against the same training as a plain loop or on one core."""

import concurrent.futures
import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from training_kit import assert_close, plain_loop

import jaxflux as jf
from jaxflux.runtime.cpu import planning, sharing
from jaxflux.runtime.plan import Plan, Workload, planned
from jaxflux.traces.work import Work
from jaxflux.training import job

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="only jobs on a CPU share its cores")

rng = np.random.default_rng(0)
normal = lambda *shape: rng.normal(size=shape).astype("float32")


@pytest.fixture
def used(monkeypatch):
    """Plans three cores for every job, and lists how many each took."""
    counts, functions = [], job._functions
    monkeypatch.setattr(job, "_functions", lambda *args: counts.append(len(args[-3].ids)) or functions(*args))
    with planned(Plan(tuned=True, packed=True, cores=3)):
        yield counts


def plain_descent(model, params, loss, batches, rate):
    weighted = lambda output, y, weights=None: loss(output, y, weights=weights)
    return plain_loop(model, params, weighted, batches, optax.sgd(rate))[0]


MLP = jf.Chain(jf.Dense(40, 4, jf.tanh), jf.Dense(4, 3))
MODELS = {
    "mlp": (MLP, (40,)),
    "cnn": (
        jf.Chain(jf.Conv((2, 2), 1, 3, jf.relu), jf.MaxPool((2, 2)), jf.flatten, jf.Dense(12, 3)),
        (6, 6, 1),
    ),
    "lstm": (jf.Chain(jf.LSTM(2, 3), jf.last_step), (4, 2)),
}


@pytest.mark.parametrize("name", MODELS)
def test_shared_rows_give_the_whole_batch_s_steps_and_validation(used, name):
    # Batches of 7 and a last one of 1: neither divides among three cores.
    (model, sample), y = MODELS[name], rng.integers(0, 3, 15)
    x, params = normal(15, *sample), model.init(0)
    loader = jf.DataLoader((x, y), 7)
    options = {"validation": (x[:8], y[:8]), "metrics": [jf.accuracy], "epochs": 2}
    run = jf.train(model, params, jf.logitcrossentropy, loader, jf.Descent(0.3), **options)
    expected = plain_descent(model, params, jf.logitcrossentropy, 2 * list(loader), 0.3)
    assert used == [3]
    assert_close(run.params, expected)
    assert_close(run.history["val_loss"][-1], jf.logitcrossentropy(model(expected, x[:8]), y[:8]))
    assert {device for leaf in jax.tree.leaves(run.params) for device in leaf.devices()} == {jax.devices()[0]}


def test_weights_count_across_cores_even_where_a_share_has_none(used):
    batch = normal(8, 40), normal(8, 3), np.float32([0, 0, 0, 5, 1, 2, 0.5, 1])
    run = jf.train(MLP, MLP.init(0), jf.mse, batch, jf.Descent(0.3), epochs=2)
    assert used == [3]
    assert_close(run.params, plain_descent(MLP, MLP.init(0), jf.mse, [batch] * 2, 0.3))
    assert_close(run.history["loss"][0], jf.mse(MLP(MLP.init(0), batch[0]), batch[1], weights=batch[2]))


def test_a_line_search_sees_the_whole_batch(used):
    batch = normal(8, 40), normal(8, 3)
    run = jf.train(MLP, MLP.init(0), jf.mse, batch, optax.lbfgs(), epochs=3)
    objective = lambda params, batch, key: jf.mse(MLP(params, batch[0]), batch[1])
    assert used == [3]
    assert_close(run.params, jf.minimize(objective, MLP.init(0), optax.lbfgs(), batch, epochs=3).params)


def test_random_keys_in_the_optimiser_and_a_continued_run(used):
    batch, noisy = (normal(8, 40), normal(8, 3)), optax.noisy_sgd(0.1, key=jax.random.key(1))
    half = jf.train(MLP, MLP.init(0), jf.mse, batch, noisy, epochs=2)
    whole = jf.train(MLP, MLP.init(0), jf.mse, batch, noisy, epochs=4)
    continued = jf.train(MLP, half, jf.mse, batch, noisy, epochs=2)
    assert used == [3] * 3
    jax.tree.map(np.testing.assert_array_equal, continued.params, whole.params)


@pytest.mark.parametrize(
    ("layer", "loss"),
    [
        (jf.BatchNorm(3), jf.mse),
        (jf.Dropout(0.5), jf.mse),
        (lambda x: x - x.mean(0, keepdims=True), jf.mse),
        (jf.Dense(3, 3, functools.partial(jf.softmax, axis=0)), jf.mse),
        (jf.LSTM(3, 3), jf.mse),
        (jf.MultiHeadAttention(3, nheads=1, return_weights=False), jf.mse),
        (jf.add_positions, jf.mse),
        (jf.identity, lambda a, b: jnp.abs(a - b).max()),
    ],
)
def test_rows_that_depend_on_each_other_are_not_shared(used, layer, loss):
    model, batch = jf.Chain(jf.Dense(2, 3), layer), (normal(9, 2), normal(9, 3))
    run = jf.train(model, model.init(0), loss, batch, jf.Descent(), validation=batch)
    with jf.plain():
        expected = jf.train(model, model.init(0), loss, batch, jf.Descent(), validation=batch)
    assert used[0] == 3
    assert_close((run.params, run.history), (expected.params, expected.history))


def test_lambdas_and_users_layers_and_losses_are_shared_where_that_is_proved(used, monkeypatch):
    class Gate(jf.Layer):
        def setup(self, key, x):
            return {"gate": jnp.zeros((1, 3))}

        def forward(self, params, x):
            return x * jf.sigmoid(params["gate"])

    meetings, meet = [], sharing._mean_over_cores
    monkeypatch.setattr(sharing, "_mean_over_cores", lambda *args: meetings.append(1) or meet(*args))
    model = jf.Chain(lambda x: x.reshape(len(x), -1), jf.Dense(4, 3), Gate())
    batch, loss = (normal(9, 2, 2), normal(9, 3)), lambda a, b: jnp.mean(jnp.abs(a - b) ** 3)
    run = jf.train(model, model.init(0), loss, batch, jf.Descent())
    assert meetings
    assert_close(run.params, plain_loop(model, model.init(0), loss, [batch], optax.sgd(0.1))[0])


@pytest.mark.parametrize(
    ("change", "available", "cores", "rows"),
    [
        ({}, 2, 2, 500),
        ({}, 1, 0, 2000),
        ({"is_separable": False}, 2, 0, None),
        ({"members": 5}, 4, 4, 2000),
        ({"work": Work(10**5, 10**4, 10**3, 9, frozenset()), "rows": 64}, 2, 0, None),
        ({"work": Work(10**6, 10**6, 10**4, 9, frozenset()), "rows": 64}, 2, 0, None),
    ],
)
def test_the_plan_follows_from_the_workload_and_the_cores(change, available, cores, rows):
    workload = Workload(
        Work(10**9, 10**9, 10**7, 9, frozenset()), 25_000, 60_000, 1000, 100, False, None, True
    )
    plan = planning.plan_for_cpu(workload._replace(**change), available)
    assert (plan.cores, plan.gradient_rows) == (cores, rows)


@pytest.mark.parametrize("hidden", [2, 30])
def test_members_on_their_own_cores_follow_single_runs(used, monkeypatch, hidden):
    model = jf.Chain(jf.Dense(2, hidden, jf.tanh), jf.Dropout(0.2), jf.Dense(hidden, 1))
    loader = jf.DataLoader((normal(12, 2), normal(12, 1)), 5, shuffle=True)
    options = {"epochs": 30, "validation": (normal(6, 2), normal(6, 1)), "patience": 2}
    runs = jf.train_many(model, jf.mse, loader, jf.Descent(0.1), seeds=4, **options)
    assert used == [3] and len({run.epoch for run in runs}) > 1
    for seed, run in enumerate(runs):
        alone = jf.train(model, model.init(seed), jf.mse, loader, jf.Descent(0.1), seed=seed, **options)
        assert_close((run.params, run.history["val_loss"]), (alone.params, alone.history["val_loss"]))


def test_divergence_is_found_at_its_step(used):
    data = [(np.full((6, 40), size, "float32"), normal(6, 3)) for size in (1, 1, 1e30, 1)]
    with pytest.raises(jf.DivergenceError, match="at step 3"):
        jf.train(jf.Dense(40, 3), jf.Dense(40, 3).init(0), jf.mse, data, jf.Descent(0.01))
    assert used == [3]


def test_threads_may_train_at_once_and_nothing_global_changes(used):
    batch, before = (normal(9, 40), normal(9, 3)), (jax.devices(), os.environ.get("PJRT_NPROC"))
    train = lambda _: jf.train(MLP, MLP.init(0), jf.mse, batch, jf.Adam(), epochs=200).params
    train = planned(Plan(tuned=True, packed=True, cores=3))(train)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(train, range(8))
    for params in others:
        jax.tree.map(np.testing.assert_array_equal, params, first)
    assert used == [3] * 8 and (jax.devices(), os.environ.get("PJRT_NPROC")) == before


def test_a_layer_may_call_back_to_the_host():
    seen = []
    watch = lambda x: (jax.debug.callback(lambda x: seen.append(x.shape), x), x)[1]
    model = jf.Chain(jf.Dense(2, 3), watch)
    params = model.init(0)
    seen.clear()
    jf.train(model, params, jf.mse, (normal(9, 2), normal(9, 3)), jf.Descent(), epochs=2)
    jax.effects_barrier()
    assert seen.count((9, 3)) == 2


def test_a_mesh_or_a_sharding_of_the_user_s_keeps_the_job_on_its_device(used):
    batch, here = (normal(9, 40), normal(9, 3)), jax.sharding.make_single_device_sharding(jax.devices()[0])
    pinned = jf.Chain(*MLP, lambda y: jax.lax.with_sharding_constraint(y, here))
    params = pinned.init(0)
    expected = plain_descent(MLP, params[:2], jf.mse, [batch], 0.1)
    assert_close(jf.train(pinned, params, jf.mse, batch, jf.Descent(0.1)).params[:2], expected)
    with jax.set_mesh(jax.make_mesh((1,), ("rows",))):
        run = jf.train(MLP, params[:2], jf.mse, batch, jf.Descent(0.1))
    assert_close(run.params, expected)


def test_dropout_draws_the_same_masks_whatever_the_cache_holds():
    model, batch = jf.Chain(jf.Dense(2, 8), jf.Dropout(0.5), jf.Dense(8, 1)), (normal(600, 2), normal(600, 1))
    train = lambda: jf.train(model, model.init(0), jf.mse, batch, jf.Descent(0.5)).params
    expected = train()
    with planned(Plan(tuned=True, gradient_rows=50)):
        assert_close(train(), expected)
