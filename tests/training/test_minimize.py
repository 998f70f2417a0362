"""What `minimize` has of `train`'s options, an input that all rows share, and the state of frozen layers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from training_kit import CLASSES, CLASSIFIER, LINE, STATEFUL, X, Y, assert_close, assert_identical, plain_loop

import jaxflux as jf
from jaxflux.arrays import count_numbers

DATA = jf.DataLoader((X, Y), 16, shuffle=True)


def fitting(model, loss=jf.mse):
    def objective(params, batch, key):
        output, params = model.apply(params, batch[0], training=True, key=key)
        return jf.Step(loss(output, batch[1]), params)

    return objective


class Stream:
    def __iter__(self):
        return iter(jf.DataLoader((X, -Y), 7))


@pytest.mark.parametrize(
    "validation",
    [jf.DataLoader((X, -Y), 16, shuffle=True, partial=False), Stream()],
    ids=["in the loop", "from the host"],
)
def test_validation_runs_in_inference_even_under_the_users_jit(validation):
    options = {"epochs": 50, "patience": 2, "seed": 1, "ema": 0.5}
    arguments = STATEFUL.init(0), jf.Adam(0.05), DATA
    error = {"mae": lambda params, batch, key: jf.mae(STATEFUL(params, batch[0]), batch[1])}
    run = jf.minimize(jax.jit(fitting(STATEFUL)), *arguments, validation=validation, metrics=error, **options)
    same = jf.train(
        STATEFUL, arguments[0], jf.mse, DATA, arguments[1], validation=(X, -Y), metrics=[jf.mae], **options
    )
    assert run.epoch == same.epoch < 50
    assert_close(run.history, same.history, 1e-2)
    assert_close(run.history["val_loss"].min(), jf.mse(STATEFUL(run.best_params, X), -Y))
    assert_close(run.history["val_mae"][-1], jf.mae(STATEFUL(run.ema_params, X), -Y))


def test_an_objective_is_told_its_mode_and_validation_draws_the_same_each_time():
    objective = lambda p, batch, key, training: {
        "mode": 1.0 * training + 0 * p,
        "draw": jax.random.uniform(key),
    }
    history = jf.minimize(objective, 0.0, jf.Descent(), epochs=3, validation=X).history
    assert history["mode"].tolist() == [1] * 3 and history["val_mode"].tolist() == [0] * 3
    assert len(set(history["draw"])) == 3 and len(set(history["val_draw"])) == 1
    with pytest.raises(ValueError, match="patience= needs data"):
        jf.minimize(objective, 0.0, jf.Descent(), patience=1)


def noisy(params, batch, key):
    return jnp.mean((LINE(params, batch[0]) - batch[1] + jax.random.normal(key, batch[1].shape)) ** 2)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "model, objective, y",
    [
        (STATEFUL, fitting(STATEFUL), Y),
        (CLASSIFIER, fitting(CLASSIFIER, jf.logitcrossentropy), CLASSES),
        (LINE, noisy, Y),
    ],
)
def test_microbatches_are_used_where_the_objective_is_a_mean(model, objective, y):
    rows = lambda params, batch, key: 1.0 * len(batch[0])
    run = jf.minimize(objective, model.init(0), jf.Descent(), (X, y), microbatch=10, record={"rows": rows})
    assert run.history["rows"].tolist() == [10]


@pytest.mark.parametrize("loss", [lambda a, b: jnp.sum((a - b) ** 2), lambda a, b: jnp.mean((a @ b.T) ** 2)])
def test_any_other_objective_stays_whole(loss):
    arguments = fitting(LINE, loss), LINE.init(0), jf.Descent(0.01), (X, Y)
    with pytest.warns(UserWarning, match="isn't proved to be a mean"):
        run = jf.minimize(*arguments, microbatch=10)
    assert_identical(run.params, jf.minimize(*arguments).params)


def test_a_slice_or_a_validation_batch_without_weight_adds_nothing():
    masked = lambda p, b, key: jf.Step(((p - b[0]) ** 2 * b[1]).sum() / b[1].sum(), weight=b[1].sum())
    batch = np.arange(6.0), np.array([0, 0, 1, 1, 1, 0.0])
    run = jf.minimize(masked, 0.0, jf.Descent(0.5), batch, microbatch=2, validation=jf.DataLoader(batch, 2))
    assert_close((run.params, run.history["val_loss"]), (3, 2 / 3))


def test_frames_are_aligned_by_their_columns():
    frame, first = pd.DataFrame(X, columns=list("abc")), lambda p, batch, key: batch[:, 0].mean() + 0 * p
    turned = frame[list("cab")]
    run = jf.minimize(first, 0.0, jf.Descent(), [frame, turned], validation=jf.DataLoader(turned, 16))
    assert_close((run.history["loss"], run.history["val_loss"]), (X[:, 0].mean(),) * 2)
    with pytest.raises(ValueError, match="a frame has the columns"):
        jf.minimize(
            first, 0.0, jf.Descent(), jf.DataLoader(frame), validation=frame.rename(columns={"a": "z"})
        )


def test_layers_are_frozen_by_a_slice_of_names():
    model = jf.Chain(body=jf.Dense(3, 3), head=LINE)
    run = jf.train(model, params := model.init(0), jf.mse, (X, Y), jf.Descent(), frozen=slice("head"))
    assert_identical(run.params["body"], params["body"])
    assert run.params["head"]["bias"].any()


def test_mixed_precision_is_that_of_train():
    options = {"epochs": 2, "seed": 0, "compute_dtype": jnp.bfloat16}
    run = jf.minimize(fitting(STATEFUL), STATEFUL.init(0), jf.Descent(), DATA, **options)
    same = jf.train(STATEFUL, STATEFUL.init(0), jf.mse, DATA, jf.Descent(), **options)
    full = jf.train(STATEFUL, STATEFUL.init(0), jf.mse, DATA, jf.Descent(), epochs=2, seed=0)
    assert_close(run.params, same.params)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(run.params)} == {"float32"}
    assert abs(run.history["loss"] - full.history["loss"]).max() > 1e-4


@pytest.mark.parametrize("points", [7, 40])
def test_a_common_input_stays_whole(points):
    grid = np.linspace(0, 1, points)[:, None]
    y, x = np.sin(X[:, :1] * grid.T), (X, jf.Common(grid))
    model = jf.Parallel(
        lambda branch, trunk: branch @ trunk.T, jf.Dense(jf.auto, 4), jf.Dense(jf.auto, 4, jf.tanh)
    )
    params, data = model.init(0, x), jf.DataLoader((x, y), 16)
    batches = [((X[i : i + 16], grid), y[i : i + 16]) for i in (0, 16, 32)]
    expected = plain_loop(model, params, jf.mse, batches, optax.sgd(0.1))[0]
    run = jf.train(model, params, jf.mse, data, jf.Descent(), validation=(x, y), microbatch=5)
    assert_close(run.params, expected)
    assert_close(jf.minimize(fitting(model), params, jf.Descent(), data).params, expected)
    assert_close(jf.predict(model, run, x), model(expected, (X, grid)))
    slopes = [jax.grad(lambda g, f=f: model(params, (X, f(g))).sum())(grid) for f in (jf.Common, jf.identity)]
    assert_close(*slopes)
    assert_close(run.history["val_loss"], jf.mse(model(expected, (X, grid)), y))


def average_of_weights():
    init = lambda params: jax.tree.map(jnp.zeros_like, params)
    update = lambda updates, old, params: (updates, jax.tree.map(lambda a, b: (a + b) / 2, old, params))
    return optax.GradientTransformation(init, update)


HEAD, WHOLE = 12, 32


@pytest.mark.parametrize(
    "optimizer, numbers",
    [
        (jf.Adam(0.01), 2 * HEAD + 1),
        (
            optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(optax.linear_schedule(0.01, 0, 9))),
            2 * HEAD + 2,
        ),
        (optax.MultiSteps(optax.sgd(0.1, 0.9), 2), 2 * HEAD + 2),
        # The frozen layer's momentum enters the norm, and the average is there to be read.
        (
            optax.chain(optax.add_decayed_weights(0.1), optax.sgd(1, 0.9), optax.clip_by_global_norm(0.1)),
            WHOLE,
        ),
        (optax.chain(average_of_weights(), optax.sgd(0.1)), WHOLE),
    ],
)
def test_frozen_layers_have_no_state_unless_something_else_needs_it(optimizer, numbers, tmp_path):
    params, path = CLASSIFIER.init(0), tmp_path / "run.safetensors"
    train = lambda start, **more: jf.train(CLASSIFIER, start, jf.mse, (X, Y), optimizer, frozen=[0], **more)
    train(params, epochs=3, checkpoint=path)
    run = train(jf.load(path)[1], epochs=3)
    init, step = jf.train_step(fitting(CLASSIFIER), optimizer, frozen=[0])
    assert count_numbers(run.opt_state) == count_numbers(init(params)) == numbers

    @jax.jit
    def plain(params, state):
        grads = jax.grad(lambda p: jf.mse(CLASSIFIER((jax.lax.stop_gradient(p[0]), p[1]), X), Y))(params)
        updates, state = optimizer.update(grads, state, params)
        return (params[0], optax.apply_updates(params[1], updates[1])), state

    ours, theirs, step = (params, init(params)), (params, optimizer.init(params)), jax.jit(step)
    for _ in range(6):
        ours, theirs = step(*ours, (X, Y), jax.random.key(0))[:2], plain(*theirs)
    assert_close((run.params, ours[0]), (theirs[0], theirs[0]))
