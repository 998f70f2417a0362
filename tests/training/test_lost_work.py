"""Finished work is never lost."""

import dataclasses
import gc
import os

import jax
import numpy as np
import optax
import pytest
from training_kit import LINE, X, Y, assert_identical, assert_same_run

import jaxflux as jf
from jaxflux.runtime.plan import Plan, planned
from jaxflux.training import dispatching, trail
from jaxflux.training import run as host
from jaxflux.training.loop.place import Place


def fit(start=None, **options):
    return jf.train(LINE, start or LINE.init(0), jf.mse, (X, Y), jf.Descent(), **options)


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in "HOME", "USERPROFILE":
        monkeypatch.setenv(name, str(tmp_path))
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    return tmp_path


def test_a_checkpoint_is_overwritten_only_by_its_own_continuation(home):
    early, other = fit(epochs=2), fit(LINE.init(1), epochs=20)
    saved = fit(early, epochs=7, checkpoint="~/run")
    for start in None, early, other:
        with pytest.raises(FileExistsError):
            fit(start, checkpoint="~/run")
    assert_same_run(jf.load(home / "run")[1], saved)
    fit(fit(saved), checkpoint="~/run")
    assert jf.load("~/run")[1].epoch == 11


def test_paths_mean_one_file_everywhere(home):
    fit(epochs=3, checkpoint="run", callbacks=lambda run: os.chdir(home))
    assert jf.load(home / "elsewhere" / "run")[1].epoch == 3
    jf.export.to_c(LINE, LINE.init(0), X, "~/net.c")
    assert {path.name for path in home.iterdir()} == {"elsewhere", "net.c", "net.h"}


@dataclasses.dataclass(frozen=True)
class Stubborn(Exception):
    """Takes no attributes."""


@pytest.mark.parametrize("error", [RuntimeError(), SystemExit(), Stubborn()])
def test_a_callbacks_exception_carries_the_run_and_saves_it(error, tmp_path):
    def fail(run):
        if run.epoch == 3:
            raise error

    with pytest.raises(BaseException):  # noqa: B017
        fit(epochs=9, callbacks=fail, checkpoint=tmp_path / "run")
    assert_same_run(error.run, fit(epochs=3))
    assert_same_run(jf.load(tmp_path / "run")[1], error.run)


def test_a_checkpoint_that_cant_be_written_leaves_the_run_in_hand(tmp_path):
    def block(run):
        if run.epoch == 3:
            (tmp_path / "run").unlink()
            (tmp_path / "run").mkdir()

    with pytest.raises(OSError) as caught:
        fit(epochs=9, callbacks=block, checkpoint=tmp_path / "run")
    assert_same_run(caught.value.run, fit(epochs=9))


def test_an_ensemble_survives_a_metric_that_fails():
    calls = []

    def metric(prediction, y):
        calls.append(float(prediction.sum()))
        return 1 / (5 - len(calls))

    with pytest.raises(ZeroDivisionError) as caught:
        jf.train_many(
            LINE, jf.mse, (X, Y), jf.Descent(), seeds=2, epochs=9, validation=(X, Y), metrics=[metric]
        )
    assert [(run.epoch, run.step) for run in caught.value.run] == [(2, 3)] * 2


def test_a_damaged_byte_is_refused_or_changes_nothing(tmp_path):
    jf.save(path := tmp_path / "run", LINE, run := fit(epochs=3))
    whole, refused = path.read_bytes(), 0
    for place in range(0, len(whole), 3):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        try:
            model, loaded = jf.load(path)
        except ValueError:
            refused += 1
        else:
            assert model == LINE
            assert_identical(loaded, run)
    assert refused > len(whole) / 4


@pytest.fixture(params=["one spare", "many spares"])
def in_place(monkeypatch, request):
    """Every state counts as large, and each dispatch takes one step. Gives a way to train."""
    monkeypatch.setattr(dispatching, "_overwrites", lambda job, state: True)
    monkeypatch.setattr(host, "_MOST_SECONDS_BETWEEN_LOOKS", 0)
    most = 3 if request.param == "many spares" else 10**6
    monkeypatch.setattr(trail.Trail, "is_long", property(lambda self: len(self._calls) >= most))
    copies, model = [], jf.Chain(jf.Dense(X.shape[1], 900), jf.Dense(900, Y.shape[1]))
    monkeypatch.setattr(
        dispatching, "_copied", lambda state, copied=dispatching._copied: copies.append(1) or copied(state)
    )
    start, loader = model.init(0), jf.DataLoader((X, Y), 12, shuffle=True)

    def train(optimizer, *, start=start, data=loader, copying=False, **options):
        with planned(Plan(tuned=True, packed=True)), monkeypatch.context() as patch:
            if copying:
                patch.setattr(dispatching, "_overwrites", lambda job, state: False)
            return jf.train(model, start, jf.mse, data, optimizer, **options)

    train.copies, train.start = copies, start
    return train


def test_a_large_state_is_not_copied_and_no_run_that_was_handed_out_is_overwritten(in_place):
    noisy = optax.noisy_sgd(1e-3, key=0)
    run = in_place(noisy, epochs=6)
    assert not in_place.copies
    assert_same_run(run, in_place(noisy, epochs=6, copying=True))
    seen = []
    in_place(noisy, epochs=6, callbacks=seen.append)
    assert_same_run(in_place(noisy, start=seen[1], epochs=4), run)
    assert_same_run(seen[1], in_place(noisy, epochs=2, copying=True))


def test_the_device_holds_one_state_whatever_the_host_does(in_place, monkeypatch):
    call, held = dispatching._unwatched, []
    weights = lambda: sum(array.size == 900 * X.shape[1] for array in jax.live_arrays())
    gc.collect()
    before = weights()
    monkeypatch.setattr(dispatching, "_unwatched", lambda *args: (call(*args), held.append(weights()))[0])
    options = {"validation": [(X, Y)], "callbacks": lambda run: None}
    in_place(jf.Adam(), data=Passes(jf.DataLoader((X, Y), 12)), epochs=4, **options)
    assert max(held) - before == 3


def test_a_call_leaves_no_state_for_the_garbage_collector(in_place):
    gc.collect()
    before = sum(array.size >= 900 for array in jax.live_arrays())
    gc.disable()
    try:
        in_place(jf.Adam(), start=in_place(jf.Adam()))
        assert sum(array.size >= 900 for array in jax.live_arrays()) == before
    finally:
        gc.enable()


class Passes:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


def test_a_divergence_of_streamed_data_calls_no_callback_again(in_place):
    jumping = optax.sgd(lambda step: jax.numpy.where(step < 18, 1e-3, 1e30))

    def diverge(copying):
        data, seen = Passes(jf.DataLoader((X, Y), 12)), []
        first = in_place(jumping, data=data, copying=copying)
        options = {"plateau": jf.Plateau(0.99, 1), "callbacks": lambda run: seen.append(run.step)}
        with pytest.raises(jf.DivergenceError) as caught:
            in_place(jumping, start=first, data=data, epochs=99, copying=copying, **options)
        return caught.value.run, seen

    (run, seen), (expected, once) = diverge(False), diverge(True)
    assert seen == once and len(seen) > 1
    assert_same_run(run, expected)


def test_a_way_back_that_diverges_sooner_ends_at_its_last_finite_place():
    way = trail.Trail(lambda: np.zeros(1), Place(np.zeros(1)))
    for step in 1, 2, 3:
        way.add(lambda state: state + 1 if state < 2 else None, Place(None, step=step))
    at = way.retrace(np.copy, Place(None, step=3))
    assert (at.step, at.state.item()) == (2, 2)


@pytest.mark.parametrize("rate", [1.5, 3, 30])
def test_a_divergence_in_place_gives_the_last_finite_state(in_place, rate):
    errors = []
    for copying in False, True:
        with pytest.raises(jf.DivergenceError) as caught:
            in_place(jf.Descent(rate), epochs=99, copying=copying)
        errors.append(caught.value)
    assert str(errors[0]) == str(errors[1]) and errors[0].run.step > 1
    assert_same_run(errors[0].run, errors[1].run)


@pytest.mark.parametrize(
    "trouble, at, steps", [("Ctrl-C", 1, 1), ("Ctrl-C", 8, 8), ("no memory", 3, 2), ("no memory", 8, 7)]
)
def test_trouble_while_the_state_is_overwritten_leaves_a_whole_one(
    in_place, monkeypatch, ctrl_c, trouble, at, steps
):
    call, dispatches = dispatching._unwatched, []

    def troubled(program, *args):
        outputs = call(program, *args)
        dispatches.extend(args[:1] if len(args) == 4 else ())
        if len(args) == 4 and len(dispatches) == at:
            assert args[0].params[0]["weight"].is_deleted()
            if trouble != "Ctrl-C":
                raise MemoryError
            ctrl_c()
        return outputs

    with monkeypatch.context() as patch, pytest.raises((KeyboardInterrupt, MemoryError)) as caught:
        patch.setattr(dispatching, "_unwatched", troubled)
        in_place(jf.Adam(), epochs=9)
    run = caught.value.run
    assert run.step == steps
    assert_same_run(in_place(jf.Adam(), start=run, epochs=1), in_place(jf.Adam(), epochs=run.epoch + 1))


def test_a_second_ctrl_c_waits_for_the_checkpoint(ctrl_c, monkeypatch, tmp_path):
    save = host.Checkpoint.save

    def interrupt(run):
        if run.epoch == 3:
            monkeypatch.setattr(
                host.Checkpoint, "save", lambda *args, **more: ctrl_c() or save(*args, **more)
            )
            ctrl_c()

    with pytest.raises(KeyboardInterrupt) as caught:
        fit(epochs=9, callbacks=interrupt, checkpoint=tmp_path / "run")
    assert caught.value.run.epoch == jf.load(tmp_path / "run")[1].epoch == 3
