"""`train` against a plain loop of `jax.grad` and optax."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from training_kit import (
    CLASSES,
    CLASSIFIER,
    LINE,
    STATEFUL,
    X,
    Y,
    assert_close,
    assert_identical,
    assert_same_run,
    plain_loop,
    problem,
)

import jaxflux as jf
from jaxflux.runtime import programs
from jaxflux.training import run as host


def test_shuffled_batches_follow_a_plain_loop():
    loader = jf.DataLoader((X, Y), 16, shuffle=True)
    params = CLASSIFIER.init(0)
    run = jf.train(CLASSIFIER, params, jf.logitcrossentropy, loader, jf.Adam(0.01), epochs=4, seed=0)
    batches = [batch for _ in range(4) for batch in loader]
    expected, losses = plain_loop(CLASSIFIER, params, jf.logitcrossentropy, batches, optax.adam(0.01))
    assert_close(run.params, expected)
    assert_close(run.history["loss"], losses.reshape(4, 3) @ [0.4, 0.4, 0.2])
    assert (run.epoch, run.step) == (4, 12)


class Batches:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


def cut(*edges):
    return [(X[a:b], Y[a:b]) for a, b in zip(edges, edges[1:])]


@pytest.mark.parametrize("edges", [(0, 20, 40), (0, 16, 32, 40), (0, 8, 24, 32, 40)])
@pytest.mark.parametrize("kind", [list, Batches])
def test_lists_and_iterables_follow_a_plain_loop(kind, edges):
    params, batches = LINE.init(0), cut(*edges)
    run = jf.train(LINE, params, jf.mse, kind(batches), jf.Momentum(), epochs=2, validation=(X, Y))
    expected, losses = plain_loop(LINE, params, jf.mse, batches * 2, optax.sgd(0.01, 0.9))
    assert_close(run.params, expected)
    assert_close(run.history["loss"], losses.reshape(2, -1) @ np.diff(edges) / 40)
    assert_close(run.history["val_loss"][-1], jf.mse(LINE(expected, X), Y))


def test_statistics_follow_a_plain_loop():
    model = jf.Chain(jf.Dense(3, 4, bias=False), jf.BatchNorm(4, jf.tanh), jf.Dense(4, 2))
    params, loader = model.init(0), jf.DataLoader((X, Y), 16)
    run = jf.train(model, params, jf.mse, loader, jf.Descent(), epochs=3)
    assert_close(run.params, plain_loop(model, params, jf.mse, [*loader] * 3, optax.sgd(0.1))[0])


@pytest.mark.parametrize("optimizer", [optax.lamb(0.01), jf.OptimiserChain(jf.ClipNorm(0.01), jf.Descent())])
def test_rules_that_look_at_whole_arrays_are_not_given_a_flat_vector(optimizer):
    params = CLASSIFIER.init(0)
    run = jf.train(CLASSIFIER, params, jf.mse, (X, Y), optimizer, epochs=5)
    assert_close(run.params, plain_loop(CLASSIFIER, params, jf.mse, [(X, Y)] * 5, optimizer)[0])


def test_the_optimiser_state_is_optax_own():
    params = LINE.init(0)
    run = jf.train(LINE, params, jf.mse, (X, Y), jf.Adam(), epochs=1)
    grads = jax.grad(lambda p: jf.mse(LINE(p, X), Y))(params)
    assert_close(
        jax.tree.leaves(run.opt_state),
        jax.tree.leaves(optax.adam(1e-3).update(grads, optax.adam(1e-3).init(params))[1]),
    )


def test_schedules_and_masked_optimisers():
    params = LINE.init(0)
    schedule = optax.cosine_decay_schedule(0.1, 5)
    expected = plain_loop(LINE, params, jf.mse, [(X, Y)] * 5, optax.adam(schedule))[0]
    for optimizer in jf.Adam(schedule), optax.masked(optax.adam(schedule), jf.trainable(params)):
        assert_close(jf.train(LINE, params, jf.mse, (X, Y), optimizer, epochs=5).params, expected)


def stateful(start, epochs, **options):
    loader = jf.DataLoader((X, CLASSES), 16, shuffle=True)
    options = {"validation": (X, CLASSES), "metrics": [jf.accuracy]} | options
    return jf.train(STATEFUL, start, jf.logitcrossentropy, loader, jf.Adam(0.01), epochs=epochs, **options)


def test_results_do_not_depend_on_when_the_host_looks(monkeypatch):
    whole = stateful(STATEFUL.init(0), 6, seed=3)
    assert_same_run(stateful(stateful(STATEFUL.init(0), 2, seed=3), 4), whole)
    assert_same_run(stateful(STATEFUL.init(0), 6, seed=3, callbacks=[lambda run: None]), whole)
    monkeypatch.setattr(host, "_SECONDS_BETWEEN_LOOKS", 0)
    for program in programs._cache.values():
        program.pace.steps = 1
    assert_same_run(stateful(STATEFUL.init(0), 6, seed=3), whole)


def test_the_seed_drives_shuffling_and_dropout():
    losses = [stateful(STATEFUL.init(0), 1, seed=seed).history["loss"][0] for seed in (0, 1, 0)]
    assert losses[0] == losses[2] != losses[1]
    still = jf.train(STATEFUL, STATEFUL.init(0), jf.mse, (X, Y), jf.Descent(0.0), epochs=5)
    assert len(set(still.history["loss"])) == 5


def test_orders_carry_on_across_blocks_of_epochs():
    x, _, y = problem(3000)
    loader, params = jf.DataLoader((x, y), 1500, shuffle=True), LINE.init(0)
    epochs = loader.epochs_in_block * 2 + 3
    run = jf.train(LINE, params, jf.mse, loader, jf.Descent(0.5), epochs=epochs - 10, seed=0)
    run = jf.train(LINE, run, jf.mse, loader, jf.Descent(0.5), epochs=10)
    batches = (batch for _ in range(epochs) for batch in loader)
    assert_close(run.params, plain_loop(LINE, params, jf.mse, batches, optax.sgd(0.5))[0])


def test_more_epochs_than_one_dispatch_records():
    run = jf.train(LINE, LINE.init(0), jf.mse, (X, Y), jf.Descent(1e-5), epochs=30_000)
    assert run.history["loss"].shape == (30_000,)
    assert np.all(np.diff(run.history["loss"][::100]) < 0)


def test_continuing_with_another_optimiser_keeps_what_they_share():
    params = LINE.init(0)
    first = jf.train(LINE, params, jf.mse, (X, Y), jf.Adam(0.1), epochs=3)
    changed = jf.train(
        LINE, first, jf.mse, (X, Y), jf.Adam(optax.constant_schedule(0.01)), epochs=2, validation=(X, Y)
    )
    schedule = optax.piecewise_constant_schedule(0.1, {3: 0.1})
    assert_close(changed.params, plain_loop(LINE, params, jf.mse, [(X, Y)] * 5, optax.adam(schedule))[0])
    assert np.isnan(changed.history["val_loss"]).tolist() == [True] * 3 + [False] * 2
    other = jf.train(LINE, first, jf.mse, (X, Y), jf.Momentum(), epochs=2)
    assert_close(other.params, plain_loop(LINE, first.params, jf.mse, [(X, Y)] * 2, optax.sgd(0.01, 0.9))[0])


def test_callbacks_see_each_epoch_and_can_stop():
    seen = []

    def watch(run):
        seen.append((run.epoch, len(run.history["loss"])))
        return jf.STOP if run.epoch == 3 else None

    assert stateful(STATEFUL.init(0), 10, callbacks=[watch]).epoch == 3
    assert seen == [(1, 1), (2, 2), (3, 3)]


def test_a_throttled_callback_leaves_the_loop_running(monkeypatch):
    calls, dispatches = [], []
    advance = host.Dispatcher.advance
    monkeypatch.setattr(host.Dispatcher, "advance", lambda *args: dispatches.append(1) or advance(*args))
    jf.train(
        LINE,
        LINE.init(0),
        jf.mse,
        (X, Y),
        jf.Descent(1e-5),
        epochs=5000,
        callbacks=jf.throttle(calls.append, 600),
    )
    assert [run.epoch for run in calls] == [1]
    assert len(dispatches) < 100


def test_the_progress_bar(capsys):
    jf.train(LINE, LINE.init(0), jf.mse, (X, Y), jf.Descent(1e-5), epochs=3)
    assert capsys.readouterr().err == ""
    run = jf.train(LINE, LINE.init(0), jf.mse, (X, Y), jf.Descent(1e-5), epochs=3, progress=True)
    shown = capsys.readouterr().err
    assert "3.0/3" in shown and f"loss={run.history['loss'][-1]:.4g}" in shown


NAMED = jf.Chain(z=jf.Dense(3, 4), a=jf.Chain(jf.Dense(4, 4), jf.Dense(4, 2)))


@pytest.mark.parametrize(
    ("frozen", "moved"),
    [
        ([0], "1111.."),
        ("a", "....11"),
        ([-1], "....11"),
        ([("a", 1, "bias"), "z"], "11.1.."),
        (slice(0, 1), "1111.."),
    ],
)
def test_frozen_layers_by_position_name_or_path(frozen, moved):
    params = NAMED.init(0)
    run = jf.train(NAMED, params, jf.mse, (X, Y), jf.Descent(), frozen=frozen)
    pairs = zip(jax.tree.leaves(params), jax.tree.leaves(run.params))
    assert "".join("." if np.array_equal(*pair) else "1" for pair in pairs) == moved


@pytest.mark.parametrize(
    ("frozen", "message"), [([2], "no layer 2"), (["b"], "no layer 'b'"), ([0, 1], "everything")]
)
def test_bad_frozen(frozen, message):
    with pytest.raises(ValueError, match=message):
        jf.train(NAMED, NAMED.init(0), jf.mse, (X, Y), jf.Descent(), frozen=frozen)


def test_a_frozen_batchnorm_uses_its_statistics():
    model = jf.Chain(jf.BatchNorm(3), LINE)
    params = model.init(0)
    run = jf.train(model, params, jf.mse, (X + 5, Y), jf.Descent(), frozen=[0])
    assert_close(run.history["loss"][0], jf.mse(model(params, X + 5), Y))


@pytest.mark.parametrize(
    "loss", [jf.mse, functools.partial(jf.mse, agg=jnp.sum), lambda a, b: jnp.sqrt(jnp.mean((a - b) ** 2))]
)
def test_accumulated_gradients_equal_the_whole_batch(loss):
    params = CLASSIFIER.init(0)
    run = jf.train(CLASSIFIER, params, loss, (X, Y), jf.Descent(0.01), epochs=3, microbatch=16)
    expected, losses = plain_loop(CLASSIFIER, params, loss, [(X, Y)] * 3, optax.sgd(0.01))
    assert_close((run.params, run.history["loss"]), (expected, losses))


def test_a_big_batch_that_is_sliced_by_itself():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(5003, 600)).astype("float32"), rng.integers(0, 4, 5003)
    model = jf.Chain(jf.Dense(600, 8, jf.tanh), jf.Dense(8, 4))
    run = jf.train(
        model, model.init(0), jf.logitcrossentropy, (x, y), jf.Descent(), epochs=2, validation=(x, y)
    )
    expected, losses = plain_loop(model, model.init(0), jf.logitcrossentropy, [(x, y)] * 2, optax.sgd(0.1))
    assert_close((run.params, run.history["loss"], run.history["val_loss"][0]), (expected, losses, losses[1]))


def test_mixed_precision_keeps_float32_weights():
    full, mixed = (stateful(STATEFUL.init(0), 3, compute_dtype=dtype) for dtype in (None, jnp.bfloat16))
    assert {leaf.dtype.name for leaf in jax.tree.leaves(mixed.params)} == {"float32"}
    assert 1e-6 < np.abs(full.history["loss"] - mixed.history["loss"]).max() < 0.03
    assert_close(mixed.params[1]["state"], full.params[1]["state"], 0.05)


def test_float64_parameters():
    with jax.enable_x64():
        x = X.astype("float64")
        run = jf.train(
            LINE,
            jf.f64(LINE.init(0)),
            jf.mse,
            jf.DataLoader((x, x[:, :2] / 3), 16, shuffle=True),
            jf.Descent(0.3),
            epochs=200,
            validation=(x, x[:, :2] / 3),
            patience=200,
            plateau=jf.Plateau(0.9, 50),
        )
        assert run.history["loss"][-1] < 1e-25


def test_accuracy_knows_binary_logits():
    model, params = jf.Dense(1, 1), {"weight": np.ones((1, 1), "f"), "bias": np.zeros(1, "f")}
    data = ([[0.2], [-0.2]], [[1], [0]])
    run = jf.train(
        model,
        params,
        jf.logitbinarycrossentropy,
        data,
        jf.Descent(0.0),
        validation=data,
        metrics=[jf.accuracy],
    )
    assert run.history["val_accuracy"].tolist() == [1.0]


def test_several_inputs_and_padded_sequences():
    model = jf.Parallel(jf.add, jf.Embedding(2, 2), LINE)
    run = jf.train(
        model,
        model.init(0),
        jf.mse,
        jf.DataLoader(((CLASSES, X), Y), 16, shuffle=True),
        jf.Descent(0.5),
        epochs=60,
    )
    assert run.history["loss"][-1] < 1e-4
    model = jf.Chain(jf.GRU(1, 3), jf.last_step, LINE)
    lengths = np.arange(40) % 3 + 1
    x = jf.Padded(np.where(np.arange(3) < lengths[:, None], X, np.nan)[..., None], lengths)
    run = jf.train(model, model.init(0), jf.mse, (x, Y), jf.Descent(), epochs=2, validation=(x, Y))
    assert_close(run.params, plain_loop(model, model.init(0), jf.mse, [(x, Y)] * 2, optax.sgd(0.1))[0])


def test_no_epochs():
    run = jf.train(LINE, LINE.init(0), jf.mse, (X, Y), jf.Descent(), epochs=0)
    assert_identical(run.params, LINE.init(0))
    assert run.history["loss"].shape == (0,)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"optimizer": jf.Adam}, "expected an optimiser"),
        ({"loss": "mse"}, "loss must be a function"),
        ({"data": [X, Y]}, r"tuple \(x, y\)"),
        ({"data": (X, np.array(["a", "b"] * 20))}, "onehotbatch"),
        ({"data": (X, Y, -np.ones(40))}, "negative"),
        ({"epochs": 1.5}, "epochs must be an integer"),
        ({"metrics": [jf.accuracy]}, "validation"),
        ({"patience": 3}, "validation"),
        ({"class_weights": [1, 2, 3]}, "2 numbers"),
        ({"compute_dtype": "float16"}, "bfloat16"),
        ({"devices": 99}, "JAX finds"),
        ({"validation": (X, Y), "metrics": [lambda a, b: 0, lambda a, b: 1]}, "dict"),
        ({"loss": lambda a, b: a - b}, "one number"),
    ],
)
def test_bad_arguments(change, message):
    arguments = {"loss": jf.mse, "data": (X, Y), "optimizer": jf.Descent()} | change
    with pytest.raises((TypeError, ValueError), match=message):
        jf.train(LINE, LINE.init(0), **arguments)
