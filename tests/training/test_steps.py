"""`steps=` and `every=`: endless data, exact resumption, and callbacks within an epoch."""

import itertools
import pickle
import time

import jax
import numpy as np
import pytest
from training_kit import LINE, STATEFUL, X, Y, assert_close, assert_identical, assert_same_run, plain_loop

import jaxflux as jf

BATCHES = list(jf.DataLoader((X, Y), 8))


def endless():
    """It uses its buffers again, as some loaders do."""
    rng, x, y = np.random.default_rng(0), np.empty((8, 3), "float32"), np.empty((8, 2), "float32")
    while True:
        rows = rng.integers(0, len(X), 8)
        x[:], y[:] = X[rows], Y[rows]
        yield x, y


class Again:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches())


def line(start, data, **options):
    return jf.train(LINE, start or LINE.init(0), jf.mse, data, jf.Descent(0.05), **options)


def test_an_endless_iterator_gives_a_row_every_so_many_steps_and_loses_no_batch():
    batches = [jax.tree.map(np.copy, batch) for batch in itertools.islice(endless(), 26)]
    params, losses = plain_loop(LINE, LINE.init(0), jf.mse, batches[:25], jf.Descent(0.05).transformation())
    run = line(None, stream := endless(), steps=25, every=10)
    assert (run.epoch, run.step, run.history["step"].tolist()) == (0, 25, [10, 20, 25])
    assert_close(
        (run.params, run.history["loss"]), (params, np.array([*map(np.mean, np.split(losses, [10, 20]))]))
    )
    assert_identical(next(stream), batches[25])


DATA = {
    "shuffled": lambda: jf.DataLoader((X, Y), 12, shuffle=True),
    "of several shapes": lambda: [(X[a:b], Y[a:b]) for a, b in [(0, 8), (8, 20), (20, 28), (28, 36)]],
    "of unknown length": lambda: Again(lambda: BATCHES),
    "a new iterator": endless,
}


@pytest.mark.parametrize("kind, every", [*zip(DATA, [3, None, None, 3]), ("of unknown length", 4)])
def test_a_run_cut_anywhere_and_saved_equals_an_unbroken_one(kind, every, tmp_path):
    options = {
        "every": every,
        "validation": (X, Y),
        "patience": 99,
        "plateau": jf.Plateau(0.5, 1, threshold=0.5),
    }
    options |= {"ema": 0.8, "augment": jf.augment.noise(0.1), "record": ["grad_norm", jf.accuracy]}
    train = lambda start, steps, **more: jf.train(
        STATEFUL, start, jf.mse, DATA[kind](), jf.Adam(0.01), steps=steps, **options, **more
    )
    whole, run, path = train(STATEFUL.init(0), 14), STATEFUL.init(0), tmp_path / "run.safetensors"
    for steps in 1, 2, 0, 2, 3, 6:
        train(run, steps, checkpoint=path)
        run = jf.load(path)[1]
    assert whole.history["rate_scale"][-1] < 1
    assert_same_run(run, whole)


def test_the_same_iterator_goes_on_where_training_stopped_though_it_was_read_ahead():
    stream, stop = endless(), lambda run: jf.STOP
    stopped = line(None, stream, steps=500, every=5, callbacks=stop)
    assert stopped.step == 5
    run = line(line(stopped, stream, steps=7, every=5), stream, steps=300, every=5)
    assert_same_run(run, line(None, endless(), steps=312, every=5))
    assert_same_run(pickle.loads(pickle.dumps(run)), run)


def test_an_iterator_that_runs_out_says_so_and_keeps_the_run():
    with pytest.raises(ValueError, match="used up after 5 of the 9 steps") as caught:
        line(None, iter(BATCHES), steps=9)
    assert_identical(caught.value.run.params, line(None, BATCHES).params)
    with pytest.raises(ValueError, match="stopped after 7 batches of an epoch, but this data has only 5"):
        line(line(None, endless(), steps=7), itertools.islice(endless(), 5), steps=1)
    with pytest.raises(ValueError, match="pass every="):
        line(None, endless(), steps=9, tolerance=0.1)


def test_the_batches_before_an_iterators_error_are_trained_on():
    with pytest.raises(ValueError, match="batch 5") as caught:
        line(None, iter([*BATCHES, (X[:8] * np.nan, Y[:8])]))
    assert_identical(caught.value.run.params, line(None, BATCHES).params)


@pytest.mark.parametrize("form", [iter, list])
def test_other_data_is_taken_from_its_start_and_gets_a_row_of_its_own(form):
    first, others = line(None, form(BATCHES), steps=3), [(x, -y) for x, y in BATCHES]
    run, expected = line(first, form(others)), line(first.params, others)
    assert_close(run.params, expected.params)
    assert_close(run.history["loss"], np.append(first.history["loss"], expected.history["loss"]))


def test_an_open_row_can_be_the_best_and_yet_decides_nothing(tmp_path):
    options = {"every": 2, "validation": np.float32(3), "patience": 5, "checkpoint": tmp_path / "run"}
    climb = lambda start, steps: jf.minimize(
        lambda p, batch, key, training: -p if training else (p - batch) ** 2,
        start,
        jf.Descent(1),
        steps=steps,
        **options,
    )
    assert climb(0.0, 3).best_params == 3
    # The unbroken run validates at 2, 4 and 6, and never at 3.
    assert climb(jf.load(tmp_path / "run")[1], 3).best_params == 2


def test_going_from_epochs_to_steps_keeps_the_earlier_rows_in_their_places():
    by_epochs = line(None, BATCHES, epochs=2)
    assert list(by_epochs.history) == ["loss"]
    run = line(line(line(by_epochs, BATCHES, steps=3, every=4), BATCHES, steps=3, every=5), BATCHES, epochs=1)
    assert run.history["step"].tolist() == [5, 10, 12, 13, 15, 16, 20] and run.epoch == 4
    assert_identical(run.params, line(None, BATCHES, epochs=4).params)


@pytest.mark.parametrize("data", [BATCHES, Again(lambda: BATCHES)], ids=["list", "iterable"])
def test_patience_counts_rows_and_each_member_stops_by_itself(data):
    options = {"steps": 200, "every": 3, "validation": (X, -Y), "patience": 2}
    runs = jf.train_many(LINE, jf.mse, data, jf.Descent(), seeds=[0], learning_rates=[0.02, 0.2], **options)
    for member, rate in zip(runs, runs.learning_rates):
        run = jf.train(LINE, LINE.init(0), jf.mse, data, jf.Descent(rate), seed=0, **options)
        assert run.step == run.history["step"][np.argmin(run.history["val_loss"])] + 6 < 200
        assert (member.step, member.epoch) == (run.step, run.epoch)
        assert_close((member.params, member.history), (run.params, run.history))
        assert_close(line(member, data, steps=4, every=3).history, line(run, data, steps=4, every=3).history)
    assert runs[0].step != runs[1].step


def test_a_throttled_callback_is_called_within_a_long_epoch_and_changes_nothing():
    def slowly():
        for batch in itertools.islice(endless(), 600):
            time.sleep(0.001)
            yield batch

    seen, options = [], {"validation": (X, Y), "patience": 1}
    run = line(None, slowly(), callbacks=jf.throttle(seen.append, 0.01), **options)
    assert_same_run(run, line(None, slowly(), **options))
    within = [one for one in seen if one.epoch == 0]
    assert within and all(len(one.history["loss"]) == 1 for one in within)
    assert_close(within[0].history["val_loss"][-1], jf.mse(LINE(within[0].params, X), Y))
    assert_same_run(line(within[0], slowly(), **options), run)


def test_a_throttled_callback_can_stop_endless_training():
    run = line(None, endless(), callbacks=jf.throttle(lambda run: jf.STOP, 0.01))
    assert run.epoch == 0 and run.step > 0 and np.isfinite(run.history["loss"]).all()


def test_a_divergence_names_its_step():
    with pytest.raises(jf.DivergenceError) as caught:
        jf.minimize(lambda p, batch, key: 2 * p**2, 1.0, jf.Descent(4.25), steps=100, every=7)
    # Each step multiplies by -16, and 2 * 16**32 overflows.
    assert caught.value.step == 17 and caught.value.run.history["step"].tolist() == [7, 14]


@pytest.mark.parametrize(
    "options, words",
    [
        ({"epochs": 2, "steps": 2}, "not both"),
        ({"steps": 1e3}, "steps must be an integer"),
        ({"every": 0}, "every must be an integer of at least 1"),
        ({"ema": 1}, "ema must be a decay"),
        ({"augment": "flip"}, "augment takes functions"),
        ({"record": "accuracy"}, "functions such as jf.accuracy"),
        ({"metrics": [jf.mae]}, "record="),
    ],
)
def test_bad_options_are_refused(options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        line(None, BATCHES, **options)
