"""Early stopping, the plateau, and the general forms `minimize` and `train_step`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from training_kit import CLASSIFIER, STATEFUL, X, Y, assert_close, assert_identical, assert_same_run, problem

import jaxflux as jf

HELD_OUT = problem(seed=1)[::2]


def overfit(start, epochs, **options):
    options = {"validation": HELD_OUT} | options
    loader = jf.DataLoader((X, Y), 16, shuffle=True)
    return jf.train(CLASSIFIER, start, jf.logitcrossentropy, loader, jf.Adam(0.1), epochs=epochs, **options)


@pytest.mark.parametrize("validation", [HELD_OUT, [HELD_OUT]], ids=["in the loop", "on the host"])
def test_early_stopping_gives_back_the_best_parameters(validation):
    every = []
    losses = overfit(CLASSIFIER.init(0), 60, callbacks=[every.append]).history["val_loss"]
    stop = next(epoch for epoch in range(60) if epoch - losses[: epoch + 1].argmin() == 5)
    run = overfit(CLASSIFIER.init(0), 60, patience=5, validation=validation)
    assert run.epoch == stop + 1 == len(run.history["loss"])
    assert_close((run.best_params, run.params), (every[stop - 5].params, every[stop].params), 1e-4)


def test_control_continues_exactly():
    options = {"patience": 12, "plateau": jf.Plateau(0.5, 2)}
    whole = overfit(CLASSIFIER.init(0), 200, **options)
    assert whole.epoch < 200 and whole.history["rate_scale"][-1] < 0.2
    assert_same_run(overfit(overfit(CLASSIFIER.init(0), whole.epoch - 3, **options), 200, **options), whole)
    assert overfit(whole, 5, **options).epoch == whole.epoch + 5


def test_the_best_loss_on_other_data_is_forgotten():
    options = {"patience": 12, "plateau": jf.Plateau(0.5, 2)}
    first = overfit(CLASSIFIER.init(0), 20, **options)
    second = overfit(first, 1, validation=(HELD_OUT[0], 1 - HELD_OUT[1]), **options)
    assert second.history["val_loss"][-1] > first.history["val_loss"].min()
    assert_identical(second.best_params, second.params)


def test_the_plateau_scales_the_steps():
    level = lambda p, *_: 1 + p - jax.lax.stop_gradient(p)
    run = jf.minimize(level, 0.0, jf.Descent(1.0), epochs=6, plateau=jf.Plateau(0.5, 2))
    assert float(run.params) == -(1 + 1 + 1 + 0.5 + 0.5 + 0.25)


def objective(params, batch, key):
    x, y = batch
    output, params = STATEFUL.apply(params, x, training=True, key=key)
    return jf.Step(jf.mse(output, y), params=params, metrics={"means": x.mean(0)})


def test_minimize_is_the_general_form_of_train():
    loader, params = jf.DataLoader((X, Y), 16, shuffle=True), STATEFUL.init(0)
    general = jf.minimize(objective, params, jf.Adam(0.01), loader, epochs=3, seed=2, frozen=[0])
    special = jf.train(STATEFUL, params, jf.mse, loader, jf.Adam(0.01), epochs=3, seed=2, frozen=[0])
    assert_close((general.params, general.history["loss"]), (special.params, special.history["loss"]))
    assert_close(general.history["means"], np.tile(X.mean(0), (3, 1)))


@pytest.mark.parametrize("optimizer", [jf.Adam(0.1), optax.adam(0.1)])
def test_train_step_moves_its_own_part_of_a_tree(optimizer):
    params = {"a": STATEFUL.init(0), "b": STATEFUL.init(1)}

    def both(params, batch, key):
        steps = {name: objective(params[name], batch, key) for name in "ab"}
        return jf.Step(steps["a"].loss + steps["b"].loss, {name: step.params for name, step in steps.items()})

    init, step = jf.train_step(both, optimizer, frozen=["b"])
    key = jax.random.key(0)
    new, _, loss = jax.jit(step)(params, init(params), (X, Y), key)
    assert_identical(new["b"], params["b"])
    grads, moved = jax.grad(lambda p: objective(p, (X, Y), key)[:2], has_aux=True)(params["a"])
    assert_close(new["a"][3]["weight"], params["a"][3]["weight"] - 0.1 * jnp.sign(grads[3]["weight"]))
    assert_close(new["a"][1]["state"], moved[1]["state"])
    assert loss > objective(params["a"], (X, Y), key).loss


def test_minimize_takes_batches_without_rows():
    run = jf.minimize(
        lambda p, batch, key: (p - batch["goal"]) ** 2, 0, jf.Descent(0.25), [{"goal": 4.0}, {"goal": 8.0}]
    )
    assert float(run.params) == 5
