"""A continued run does what a fresh one would, or better."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from training_kit import CLASSES, CLASSIFIER, LINE, X, Y, assert_close, assert_identical, plain_loop

import jaxflux as jf


def fit(start, optimizer, epochs=3, **options):
    return jf.train(
        CLASSIFIER, start or CLASSIFIER.init(0), jf.mse, (X, Y), optimizer, epochs=epochs, **options
    )


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (jf.Adam(0.1), jf.AdaMax(0.1)),
        (jf.Adam(0.1), jf.NAdam(0.1)),
        (jf.Adam(0.1), jf.Adam(0.1, (0.9, 0.9))),
        (jf.Momentum(), jf.Nesterov()),
        (optax.adam(0.1), optax.yogi(0.1)),
        (jf.Descent(optax.linear_schedule(0.1, 0, 3)), jf.Descent(optax.linear_schedule(0.2, 0, 3))),
    ],
)
def test_a_new_rule_or_schedule_starts_afresh(old, new):
    first = fit(None, old)
    assert_identical(fit(first, new).params, fit(first.params, new).params)


@pytest.mark.parametrize(
    "build",
    [
        lambda: optax.adamw(optax.cosine_decay_schedule(0.1, 6)),
        lambda: jf.OptimiserChain(jf.AccumGrad(2), jf.Adam(lambda step: 0.1 / (1 + step))),
        lambda: optax.inject_hyperparams(optax.adam)(optax.linear_schedule(0.1, 0, 9)),
        lambda: optax.contrib.madgrad(0.01),
        optax.lbfgs,
    ],
)
def test_the_same_optimiser_built_again_goes_on_from_a_file(build, tmp_path):
    jf.save(tmp_path / "run", CLASSIFIER, fit(None, build()))
    assert_identical(fit(jf.load(tmp_path / "run")[1], build()).params, fit(None, build(), 6).params)


@pytest.mark.parametrize(
    "build", [optax.adam, jf.OAdam, lambda rate: jf.OptimiserChain(jf.AccumGrad(2), jf.Adam(rate))]
)
def test_a_new_rate_keeps_the_state(build):
    both = build(lambda step: jnp.where(step < (1 if "Accum" in repr(build(1.0)) else 3), 0.1, 0.01))
    assert_close(fit(fit(None, build(0.1)), build(0.01)).params, fit(None, both, 6).params)


def test_unfreezing_restores_the_rate_that_a_plateau_has_lowered():
    first = fit(None, jf.Descent(0.0), 5, frozen=[0], plateau=jf.Plateau(0.1, 1))
    scales = fit(first, jf.Descent(0.0), 1, plateau=jf.Plateau(0.1, 1)).history["rate_scale"]
    assert scales[-2] < 0.01 and scales[-1] == 1


def test_a_new_schedule_keeps_the_moments_and_a_spent_one_is_refused():
    old, new = optax.cosine_decay_schedule(0.1, 3), optax.cosine_decay_schedule(0.05, 4)
    first, joined = fit(None, jf.Adam(old)), optax.adam(optax.join_schedules([old, new], [3]))
    assert_close(
        fit(first, jf.Adam(new)).params,
        plain_loop(CLASSIFIER, CLASSIFIER.init(0), jf.mse, [(X, Y)] * 6, joined)[0],
    )
    with pytest.raises(ValueError, match="schedule is spent.*step 3"):
        fit(first, jf.Adam(optax.cosine_decay_schedule(0.1, 3)))
    assert fit(first, jf.Adam(old), 0).epoch == 3
    restarts = optax.join_schedules([optax.linear_schedule(0.1, 0, 2), optax.linear_schedule(0.1, 0, 9)], [4])
    assert fit(fit(None, jf.Adam(restarts)), jf.Adam(restarts), 1).epoch == 4


@pytest.mark.parametrize("optimizer", [jf.Adam(0.01), optax.adam(0.01)])
def test_unfrozen_weights_start_afresh(optimizer):
    first = fit(None, optimizer, 500, frozen=[0])
    assert_identical(fit(first, optimizer).params, fit(first.params, optimizer).params)


ROWS, LABELS = np.tile(X, (3, 1)), np.tile(CLASSES, 3)
scaled = lambda factor: lambda a, b: factor * jf.logitcrossentropy(a, b)


@pytest.mark.parametrize(
    "change",
    [
        {"validation": (ROWS, np.where(np.arange(120) < 70, LABELS, 1 - LABELS))},
        {"validation": [(ROWS, 1 - LABELS)]},
        {"loss": scaled(5.0)},
        {"model": jf.Chain(jf.Dense(3, 5, jf.sigmoid), jf.Dense(5, 2))},
    ],
)
def test_whatever_changes_val_loss_resets_the_best(change):
    job = {
        "model": CLASSIFIER,
        "loss": scaled(1.0),
        "data": (X, CLASSES),
        "validation": (ROWS, LABELS),
        "patience": 99,
    }
    first = jf.train(params=CLASSIFIER.init(0), optimizer=jf.Adam(0.1), epochs=40, **job)
    second = jf.train(params=first, optimizer=jf.Descent(0.01), **job | change)
    assert second.history["val_loss"][-1] > first.history["val_loss"].min()
    assert_identical(second.best_params, second.params)
    worse = jf.train(params=first, optimizer=jf.Descent(50.0), **job | {"loss": scaled(1.0)})
    assert_identical(worse.best_params, first.best_params)


def test_a_loop_of_calls_draws_anew_and_a_script_repeats():
    model = jf.Chain(jf.Dropout(0.5), jf.Dense(8, 1))
    step = lambda params, _: (
        jf.train(model, params, jf.mse, (np.ones((1, 8)), [[1]]), jf.Descent(0.001)).params
    )
    first, again = (functools.reduce(step, range(20), model.init(0)) for _ in range(2))
    assert (first[1]["weight"] != model.init(0)[1]["weight"]).all()
    assert_identical(first, again)


@pytest.mark.parametrize(
    ("start", "message"),
    [
        ({"a": 0.0, "state": 0.0}, "never be optimised"),
        ({"a": 0.0, "state": {"b": 0.0}}, "never be optimised"),
        ({"a": np.array([0, 0])}, "no gradient"),
    ],
)
def test_minimize_refuses_an_entry_that_it_wouldnt_move(start, message):
    objective = lambda params, *_: sum(jnp.sum((leaf - 3) ** 2) for leaf in jax.tree.leaves(params))
    with pytest.raises((TypeError, ValueError), match=message):
        jf.minimize(objective, start, jf.Descent())


def test_integers_are_a_mistake_in_our_layers_and_may_be_meant_in_a_users():
    class Reorder(jf.Layer):
        def setup(self, key, x):
            return {"order": jnp.array([2, 0, 1])}

        def forward(self, params, x):
            return x[:, params["order"]]

    model = jf.Chain(Reorder(), LINE)
    order, line = model.init(0)
    run = jf.train(model, (order, line), jf.mse, (X, Y), optax.sgd(0.1))
    assert_close(
        run.params, (order, plain_loop(LINE, line, jf.mse, [(X[:, [2, 0, 1]], Y)], optax.sgd(0.1))[0])
    )
    with pytest.raises(TypeError, match=r"\[1\]\['weight'\] is int32"):
        jf.train(model, (order, line | {"weight": np.ones((3, 2), int)}), jf.mse, (X, Y), jf.Descent())


def test_frozen_names_a_field_of_any_tree():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Line:
        slope: float
        offset: float

    run = jf.minimize(lambda p, *_: p.slope + p.offset, Line(0.0, 0.0), jf.Descent(1.0), frozen=["offset"])
    assert (run.params.slope, run.params.offset) == (-1, 0)


def test_an_optimiser_sees_true_parameters_and_keeps_its_own_types():
    model = jf.Chain(jf.Dense(3, 3), jf.BatchNorm(3), LINE)
    witness = optax.GradientTransformation(lambda p: p, lambda u, _, p: (u, optax.apply_updates(p, u)))
    run = jf.train(
        model, model.init(0), jf.mse, (X + 5, Y), optax.chain(optax.sgd(0.1), witness), epochs=3, frozen=[0]
    )
    assert_close(run.opt_state[1], run.params)
    halves = optax.GradientTransformation(lambda _: 0, lambda g, total, _=None: (-g * total, total + 0.5))
    run = jf.minimize(lambda p, *_: p, 0.0, halves, epochs=3)
    assert (run.params, run.opt_state) == (-1.5, 1.5)


@pytest.mark.parametrize("optimizer", [jf.Adam(), optax.adam(0.1)])
def test_a_state_that_overflows_is_a_divergence(optimizer):
    with pytest.raises(jf.DivergenceError, match="step 1.*optimiser's state"):
        jf.minimize(lambda p, *_: 1e25 * p, 1.0, optimizer, epochs=9)


@pytest.mark.parametrize(
    ("name", "optimizer"),
    [
        ("lookahead", optax.lookahead(optax.sgd(0.1), 2, 0.5)),
        ("sam", optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.1))),
        ("sophia", optax.chain(optax.clip(1), optax.contrib.sophia(0.1))),
    ],
)
def test_what_the_loop_cant_run_is_refused_by_name(name, optimizer):
    with pytest.raises(TypeError, match=name):
        fit(None, optimizer)


def test_a_steady_gradient_and_a_negative_loss():
    run = jf.minimize(lambda p, *_: 3.3e5 * p, 0.0, jf.RMSProp(centred=True), epochs=400)
    assert -1200 < run.params < -0.4
    flat = jf.minimize(lambda p, *_: 0 * p - 1, 0.0, jf.Descent(), epochs=6, plateau=jf.Plateau(0.5, 2))
    assert flat.history["rate_scale"].tolist() == [1, 1, 1, 0.5, 0.5, 0.25]


def test_a_call_that_learns_nothing_keeps_the_best_parameters(tmp_path):
    run = fit(None, jf.Adam(0.5), 9, validation=(X, 1 - Y), patience=3, checkpoint=tmp_path / "run")
    fit(run, jf.Adam(0.5), 0, checkpoint=tmp_path / "run")
    assert_identical(jf.load(tmp_path / "run")[1].best_params, run.best_params)


def test_minimize_refuses_an_objective_that_drops_all_statistics():
    model = jf.BatchNorm(3)
    objective = lambda params, x, key: jf.mse(model.apply(params, x, training=True)[0], x)
    with pytest.raises(ValueError, match="drops the new running statistics of BatchNorm"):
        jf.minimize(objective, model.init(0), jf.Adam(), X)


def test_numpy_s_integers_freeze_named_layers():
    model = jf.Chain(b=jf.Dense(3, 3), a=jf.Dense(3, 3))
    run = jf.train(model, model.init(0), jf.mse, (X, X), jf.Adam(), frozen=np.arange(1))
    assert_identical(run.params["b"], model.init(0)["b"])
    assert run.params["a"]["bias"].any()


@pytest.mark.parametrize("decays", [(0, 0.01), (0.01, 0)])
def test_switching_a_decoupled_decay_keeps_the_moments_and_the_schedule(decays):
    old, new = (jf.AdamW(optax.cosine_decay_schedule(0.1, 10), decay=decay) for decay in decays)
    counts = [leaf for leaf in jax.tree.leaves(fit(fit(None, old), new).opt_state) if leaf.dtype == np.int32]
    assert counts == [6, 6]
