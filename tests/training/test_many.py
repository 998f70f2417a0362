import numpy as np
import optax
import pytest
from training_kit import CLASSIFIER, LINE, STATEFUL, X, Y, assert_close, problem

import jaxflux as jf


def assert_follows(member, single):
    assert (member.epoch, member.step, list(member.history)) == (
        single.epoch,
        single.step,
        list(single.history),
    )
    parts = lambda run: (run.params, run.history, run.best_params)
    assert_close(parts(member), parts(single), 1e-4)


def test_each_seed_follows_its_single_run_and_can_continue():
    arguments = jf.logitcrossentropy, jf.DataLoader((X, Y), 16, shuffle=True), jf.Momentum(0.05)
    options = {"validation": (X, Y), "metrics": [jf.accuracy]}
    runs = jf.train_many(STATEFUL, *arguments, seeds=[5, 0, 9], epochs=4, **options)
    for seed, member in zip([5, 0, 9], runs):
        assert_follows(
            member, jf.train(STATEFUL, STATEFUL.init(seed), *arguments, epochs=4, seed=seed, **options)
        )
    longer = jf.train(STATEFUL, STATEFUL.init(9), *arguments, epochs=6, seed=9, **options)
    assert_follows(jf.train(STATEFUL, runs[2], *arguments, epochs=2, **options), longer)
    assert runs.best() is min(runs, key=lambda run: run.history["val_loss"][-1])
    assert runs.best("val_accuracy") is max(runs, key=lambda run: run.history["val_accuracy"][-1])
    assert_close(runs.predict(X), np.mean([STATEFUL(run.params, X) for run in runs], 0))


@pytest.mark.parametrize("optimizer", [jf.Descent(), optax.sgd])
def test_a_rate_that_diverges_leaves_the_others_unharmed(optimizer):
    runs = jf.train_many(LINE, jf.mse, (X, Y), optimizer, learning_rates=[0.1, 1e6, 0.01], epochs=20)
    assert [run.diverged for run in runs] == [False, True, False]
    for member, rate in zip(runs[::2], [0.1, 0.01]):
        assert_follows(member, jf.train(LINE, LINE.init(0), jf.mse, (X, Y), jf.Descent(rate), epochs=20))
    assert runs[1].step < 20 and np.isfinite(runs[1].params["weight"]).all()
    assert_close(runs.predict(X), (LINE(runs[0].params, X) + LINE(runs[2].params, X)) / 2)


@pytest.mark.parametrize("form", [tuple, lambda batch: [batch]], ids=["in the loop", "on the host"])
def test_members_stop_early_each_by_itself(form):
    arguments = jf.logitcrossentropy, (X, Y), jf.Adam(0.1)
    options = {
        "validation": form(problem(seed=1)[::2]),
        "patience": 3,
        "plateau": jf.Plateau(0.5, 2),
        "epochs": 99,
    }
    runs = jf.train_many(CLASSIFIER, *arguments, seeds=3, **options)
    assert len({run.epoch for run in runs}) > 1
    for seed, member in enumerate(runs):
        assert_follows(member, jf.train(CLASSIFIER, CLASSIFIER.init(seed), *arguments, seed=seed, **options))


def test_the_members_together_are_a_model(tmp_path):
    x, model = np.linspace(-1, 1, 8, dtype="f")[:, None], jf.Dense(1, 1, jf.tanh)
    runs = jf.train_many(
        model, jf.mse, (x, x), jf.Descent(), seeds=[4, 9], learning_rates=[0.01, 0.1], epochs=2
    )
    assert (runs.seeds, runs.learning_rates, runs[1:].learning_rates) == (
        [4, 4, 9, 9],
        [0.01, 0.1] * 2,
        [0.1, 0.01, 0.1],
    )
    each = np.array([np.tanh(x @ run.params["weight"] + run.params["bias"][None]) for run in runs])
    jf.save(tmp_path / "net", model, runs)
    formula = jf.export.to_sympy(model, runs, x)[0]
    for mean in (
        runs.predict(x),
        jf.predict(*jf.load(tmp_path / "net"), x),
        [[float(formula.subs("x1", v))] for v in x.flat],
    ):
        np.testing.assert_allclose(mean, each.mean(0), atol=1e-6)
    for spread in runs.spread(x), jf.predict(*runs.as_one(spread=True), x)[1]:
        np.testing.assert_allclose(spread, each.std(0), atol=1e-6)

    later = jf.train_many(model, jf.mse, (x, x), jf.Descent(0.1), params=runs, epochs=2)
    alone = jf.train(model, runs[2].params, jf.mse, (x, x), jf.Descent(0.1), epochs=2)
    np.testing.assert_allclose(later[2].params["weight"], alone.params["weight"], rtol=1e-6)


def test_a_member_that_blew_up_but_stopped_in_time_is_left_out():
    x = np.linspace(-1, 1, 8, dtype="f")[:, None]
    options = {"learning_rates": [0.5, 50], "epochs": 200, "validation": (x, x), "patience": 3}
    runs = jf.train_many(jf.Dense(1, 1), jf.mse, (x, x), jf.Descent(), **options)
    np.testing.assert_allclose(runs.predict(x), x, atol=1e-4)
