"""What the history can hold, and where it can go."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from training_kit import CLASSES, CLASSIFIER, LINE, X, Y, assert_close, assert_identical

import jaxflux as jf

DATA = jf.DataLoader((X, Y), 16)
SCHEDULE = optax.linear_schedule(0.1, 0.0, 10)


def line(optimizer, loss=jf.mse, data=DATA, **options):
    return jf.train(LINE, LINE.init(0), loss, data, optimizer, **options)


@pytest.mark.parametrize(
    "optimizer, updates",
    [
        (jf.Adam(SCHEDULE), [1, 3, 5]),
        (jf.OptimiserChain(jf.ClipNorm(1), jf.AccumGrad(2), jf.Momentum(SCHEDULE)), [0, 1, 2]),
        (optax.inject_hyperparams(optax.adam)(SCHEDULE), [1, 3, 5]),
    ],
)
def test_the_rate_is_that_of_each_rows_last_step(optimizer, updates):
    run = line(optimizer, steps=6, every=2, record="learning_rate")
    assert_close(run.history["learning_rate"], 0.1 - 0.01 * np.array(updates))


def test_the_rate_follows_the_plateau_and_each_member():
    flat, options = (
        lambda p, batch, key: 1 + 0 * p,
        {"plateau": jf.Plateau(0.5, 1), "record": "learning_rate"},
    )
    runs = jf.minimize_many(flat, 0.0, jf.Descent(), learning_rates=[1, 8], epochs=4, **options)
    assert [run.history["learning_rate"].tolist() for run in runs] == [[1, 1, 0.5, 0.25], [8, 8, 4, 2]]
    frame = runs.to_frame()
    assert frame[frame.rate == 8].set_index("epoch").learning_rate.to_dict() == {1: 8, 2: 8, 3: 4, 4: 2}


@pytest.mark.parametrize(
    "optimizer", [optax.adam(0.1), jf.OptimiserChain(jf.Adam(), optax.scale_by_schedule(SCHEDULE))]
)
def test_a_rate_that_doesnt_show_is_not_guessed(optimizer):
    with pytest.raises(ValueError, match="inject_hyperparams"):
        line(optimizer, record="learning_rate")


@pytest.mark.parametrize(
    "options", [{}, {"class_weights": [1, 9]}, {"class_weights": [1, 9], "microbatch": 5}]
)
def test_accuracy_on_the_training_batches_counts_each_row_once(options):
    model, data = jf.Chain(CLASSIFIER, jf.softmax), jf.DataLoader((X, CLASSES), 16)
    params = model.init(1)
    run = jf.train(model, params, jf.crossentropy, data, jf.Descent(0), record=[jf.accuracy], **options)
    assert_close(run.history["accuracy"], np.mean(np.argmax(model(params, X), 1) == CLASSES))
    assert list(run.history) == ["loss", "accuracy"]


def test_a_metric_that_cant_run_in_the_loop_is_refused():
    with pytest.raises(TypeError, match="must be written in jax.numpy"):
        line(jf.Descent(), record={"median": lambda a, b: np.median(a - b)})
    with pytest.raises(TypeError, match="needs a parameter `weights`"):
        line(jf.Descent(), data=(X, Y, np.ones(40)), record={"most": lambda a, b: a.max()})


@pytest.mark.parametrize("weights", [(), (np.linspace(1, 1.2, 40),)], ids=["plain", "weighted"])
def test_the_terms_of_a_loss_are_added_up_and_each_recorded(weights):
    def terms(a, b, weights=None):
        return {"fit": jf.mse(a, b, weights=weights), "size": 0.1 * jf.mae(a, 0 * b, weights=weights)}

    options = {"data": (X, Y, *weights), "validation": (X, Y, *weights), "epochs": 3}
    run = line(jf.Descent(), terms, **options)
    total = line(jf.Descent(), lambda a, b, weights=None: sum(terms(a, b, weights).values()), **options)
    assert_close((run.params, run.history["val_loss"]), (total.params, total.history["val_loss"]))
    for prefix, row, params in ("", 0, LINE.init(0)), ("val_", -1, run.params):
        for name, value in terms(LINE(params, X), Y, *weights).items():
            assert_close(run.history[prefix + name][row], value)


def test_what_a_callback_returns_joins_its_row_and_the_checkpoint(tmp_path):
    def on_even_rows(run):
        return None if run.epoch % 2 else {"bias": run.params["bias"], "twice": 2 * run.epoch}

    seen, path = [], tmp_path / "run.safetensors"
    run = line(jf.Descent(), epochs=4, callbacks=[on_even_rows, seen.append], checkpoint=path)
    assert_identical(run.history["twice"], np.array([np.nan, 4, np.nan, 8]))
    assert seen[1].history["twice"][-1] == 4
    assert_identical(jf.load(path)[1].history, run.history)
    frame = run.to_frame()
    assert list(frame) == ["loss", "bias_0", "bias_1", "twice"] and frame.bias_1[4] == run.params["bias"][1]
    assert jf.plot.history(run, "twice").lines[0].get_xydata().tolist() == [[2, 4], [4, 8]]
    for answer, words in ({"loss": 1}, "records itself"), ({"note": "fine"}, "numbers by name"):
        with pytest.raises((TypeError, ValueError), match=words) as caught:
            line(jf.Descent(), callbacks=lambda run, answer=answer: answer)
        assert caught.value.run.epoch == 1


def test_frames_and_plots_go_by_the_step():
    run = line(jf.Descent(), steps=7, every=3)
    assert run.to_frame().loss.to_dict() == dict(zip([3, 6, 7], run.history["loss"]))
    [curve] = (ax := jf.plot.history(run)).lines
    assert curve.get_xdata().tolist() == [3, 6, 7] and ax.get_xlabel() == "step"


def test_tensorboard_gets_each_run_whole_and_apart(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")

    def shown(number):
        events = reader.EventAccumulator(str(tmp_path / str(number))).Reload()
        return {tag: {one.step: one.value for one in events.Scalars(tag)} for tag in events.Tags()["scalars"]}

    options = {"every": 2, "callbacks": [log := jf.TensorBoard(tmp_path), lambda run: {"own": run.step}]}
    run = line(jf.Descent(), steps=6, **options)
    run = jf.train(LINE, run, jf.mse, DATA, jf.Descent(), steps=3, **options)
    with pytest.raises(jf.DivergenceError) as caught:
        line(jf.Descent(1e3), epochs=99, callbacks=log)
    jf.TensorBoard(tmp_path).write(run)
    losses = caught.value.run.history["loss"]
    assert shown(1) == shown(3) == run.to_frame().to_dict()
    assert shown(2) == {"loss": dict(zip(3 * np.arange(1, len(losses) + 1), losses))}


def test_a_recorded_metric_that_names_the_truth_first_gets_it_first():
    run = line(jf.Descent(0), record={"truth": lambda y_true, y_pred: y_true.mean()})
    assert_close(run.history["truth"], Y.mean())
    with pytest.raises(ValueError, match="'errors' has the shape"):
        line(jf.Descent(), record={"errors": lambda a, b: (a - b).sum(1)})


def test_train_step_passes_on_the_figures():
    objective = lambda p, batch, key: jf.Step({"a": p**2, "b": 3 * p}, metrics={"p": p})
    init, step = jf.train_step(objective, jf.Descent(0.5), metrics=True)
    params, _, figures = jax.jit(step)(jnp.float32(2), init(2.0), None, None)
    assert (params, figures) == (-1.5, {"a": 4, "b": 6, "loss": 10, "p": 2})
