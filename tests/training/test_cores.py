"""Cores that share out rows or members, against the same training as a plain loop or on one core."""

import concurrent.futures
import functools
import inspect
import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from training_kit import assert_close, plain_loop

import jaxflux as jf
from jaxflux.training import cores, jobs, slicing

rng = np.random.default_rng(0)
normal = lambda *shape: rng.normal(size=shape).astype("float32")


@pytest.fixture
def used(monkeypatch):
    """Makes three cores worth it for any job, and lists how many each job took."""
    counts = []
    monkeypatch.setattr(cores, "available_cores", lambda: 3)
    for name, value in {"_MEETING": 1, "_WEIGHT": 0, "_UNTHREADED": 0, "ONE_KERNEL": 0}.items():
        monkeypatch.setattr(cores, name, value)
    make = jobs.Job
    monkeypatch.setattr(
        jobs, "Job", lambda loop, *args: counts.append(loop.placement.cores) or make(loop, *args)
    )
    return counts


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
def test_rows_that_depend_on_each_other_stay_on_one_core(used, layer, loss):
    model = jf.Chain(jf.Dense(2, 3), layer)
    jf.train(model, model.init(0), loss, (normal(9, 2), normal(9, 3)), jf.Descent(), epochs=0)
    assert used == [1]


def test_every_loss_that_may_be_shared_takes_weights():
    assert all("weights" in inspect.signature(loss).parameters for loss in jf.losses.SAMPLE_MEANS)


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
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(train, range(8))
    for params in others:
        jax.tree.map(np.testing.assert_array_equal, params, first)
    assert used == [3] * 8 and (jax.devices(), os.environ.get("PJRT_NPROC")) == before


def test_a_layer_may_call_back_to_the_host(used):
    seen = []
    watch = lambda x: (jax.debug.callback(lambda x: seen.append(x.shape), x), x)[1]
    model = jf.Chain(jf.Dense(2, 3), watch)
    params = model.init(0)
    seen.clear()
    jf.train(model, params, jf.mse, (normal(9, 2), normal(9, 3)), jf.Descent(), epochs=2)
    jax.effects_barrier()
    assert seen.count((9, 3)) == 2


def test_a_mesh_or_a_sharding_of_the_user_s_keeps_the_job_on_its_device(used):
    batch, here = (normal(9, 40), normal(9, 3)), jax.sharding.SingleDeviceSharding(jax.devices()[0])
    pinned = jf.Chain(*MLP, lambda y: jax.lax.with_sharding_constraint(y, here))
    params = pinned.init(0)
    expected = plain_descent(MLP, params[:2], jf.mse, [batch], 0.1)
    assert_close(jf.train(pinned, params, jf.mse, batch, jf.Descent(0.1)).params[:2], expected)
    with jax.set_mesh(jax.make_mesh((1,), ("rows",))):
        run = jf.train(MLP, params[:2], jf.mse, batch, jf.Descent(0.1))
    assert_close(run.params, expected)


def test_dropout_draws_the_same_masks_whatever_the_cache_holds(monkeypatch):
    model, batch = jf.Chain(jf.Dense(2, 8), jf.Dropout(0.5), jf.Dense(8, 1)), (normal(600, 2), normal(600, 1))
    train = lambda: jf.train(model, model.init(0), jf.mse, batch, jf.Descent(0.5)).params
    expected = train()
    monkeypatch.setattr(slicing, "_CACHE_NUMBERS", 1024)
    assert_close(train(), expected)
