"""Tests that three processes run together, with two devices on each. test_devices.py starts them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from device_kit import LABELS, MLP, ROWS, assert_agree, job, join, on_one_device, share_of
from training_kit import assert_close, plain_loop

import jaxflux as jf
from jaxflux.training import feeds

HOST, FOLDER = join()
NORMED = jf.Chain(jf.Dense(6, 12), jf.BatchNorm(12, jf.relu), jf.Dense(12, 2))
fit = lambda data, model=MLP, **options: jf.train(
    model, model.init(0), jf.logitcrossentropy, data, jf.Descent(0.1), devices=jax.devices(), **options
)


def test_results_agree_with_one_device_and_one_host_can_stop_all():
    stop = [lambda run: jf.STOP if run.epoch == 3 else None] if HOST == 1 else []
    first = job(devices=jax.devices(), epochs=1)
    run = job(start=first, devices=jax.devices(), epochs=9, callbacks=stop, checkpoint=FOLDER / "whole")
    assert run.params[0]["weight"].is_fully_addressable
    assert_agree(run, on_one_device())
    assert_agree(jf.load(FOLDER / "whole")[1], run)


def test_split_parameters_are_saved_by_all_and_go_on():
    options = {"model": MLP, "epochs": None, "every": 3, "checkpoint": FOLDER / "split"}
    first = job(steps=2, shard_params=True, **options)
    assert share_of(first.params[0]["weight"]) == 1 / 6
    run = job(start=jf.load(FOLDER / "split")[1], steps=2, **options)
    assert len(list((FOLDER / "split.shards").iterdir())) == 1
    expected = job(model=MLP, epochs=None, steps=4, every=3)
    assert_agree(run, expected)
    assert_close(jf.predict(MLP, run, ROWS), MLP(expected.params, ROWS))
    assert_close(jf.cpu(run).params, expected.params)
    own = ROWS[: 3 + 4 * HOST] + HOST
    assert_close(jf.predict(MLP, run, jf.per_host(own)), MLP(expected.params, own))


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_host_reads_only_its_own_rows(is_streamed, monkeypatch):
    monkeypatch.setattr(feeds, "_MAPPED_LIMIT", 0 if is_streamed else 2**20)
    x = np.lib.format.open_memmap(FOLDER / f"{HOST}-{is_streamed}.npy", "w+", float, (126, 6))
    x[:], y = np.resize(ROWS, x.shape), np.resize(LABELS, 126)
    loader = jf.DataLoader((x, y), 12, shuffle=not is_streamed)
    expected = plain_loop(MLP, MLP.init(0), jf.logitcrossentropy, loader.batches(0, 5), optax.sgd(0.1))[0]
    # All read the first batch, and each checks a third of the rows. A NaN elsewhere would end the run.
    rows = np.arange(126)
    holds = np.where(rows < 120, rows % 12 // 4, (rows - 120) // 2) if is_streamed else rows // 44
    x[(rows >= 12) & (rows // 42 != HOST) & (holds != HOST)] = np.nan
    assert_close(fit(loader, seed=5).params, expected)


def test_hosts_with_unequal_amounts_lose_no_row():
    grain = pytest.importorskip("grain")
    ends = [(0, 10), (10, 35), (35, 35)]
    samples = [{"x": ROWS[i], "y": LABELS[i]} for i in range(*ends[HOST])]
    own = grain.MapDataset.source(samples).batch(10) if samples else (ROWS[:0], LABELS[:0])
    steps = [[i for a, b in ends for i in range(a + 10 * n, min(b, a + 10 * n + 10))] for n in range(3)]
    batches = [(ROWS[rows], LABELS[rows]) for rows in steps]
    run = fit(jf.per_host(own), NORMED, epochs=2, validation=jf.per_host(own))
    expected = plain_loop(NORMED, NORMED.init(0), jf.logitcrossentropy, 2 * batches, optax.sgd(0.1))[0]
    assert_close(run.params, expected)
    loss = jf.logitcrossentropy(NORMED(expected, ROWS), LABELS)
    found = jf.evaluate(NORMED, run, jf.per_host(own), [jf.logitcrossentropy])
    assert_close((run.history["val_loss"][-1], found["logitcrossentropy"]), (loss, loss))


def test_an_objective_may_capture_a_random_key():
    key = jax.random.key(3)
    objective = lambda p, batch, _: jnp.mean((batch @ p - jax.random.normal(key)) ** 2)
    run = lambda **more: jf.minimize(
        objective, jnp.ones(6), jf.Descent(), ROWS, steps=5, validation=ROWS, **more
    )
    assert_agree(run(devices="all"), run())


def test_what_goes_wrong_on_one_host_is_raised_on_all():
    with pytest.raises(ValueError, match=r"hosts 0 and 1 differ in their data.*jf.per_host"):
        fit((ROWS + HOST, LABELS))
    with pytest.raises(jf.HostError, match="different ways"):
        fit(iter([(ROWS, LABELS)] * (2 + HOST)))
    with pytest.raises(ValueError, match="differ in their parameters"):
        job(start=MLP.init(HOST), model=MLP, devices="all")
    descend = lambda factor, rate: jf.minimize(
        lambda p, *_: factor * p**2, 1.0, jf.Descent(rate), devices="all"
    )
    with pytest.raises(ValueError, match="compute different things"):
        descend(1 + HOST, 0.1)
    with pytest.raises(ValueError, match="the rate of training"):
        descend(1, 0.1 + HOST)
    bad = ROWS.copy()
    bad[30] = np.nan
    with pytest.raises(ValueError if HOST == 2 else jf.HostError, match="row 30 has NaN"):
        fit(jf.DataLoader((bad, LABELS), 6))
    fail = lambda run: 1 / (HOST != 2 or run.epoch < 2)
    with pytest.raises(ZeroDivisionError if HOST == 2 else jf.HostError) as caught:
        fit((ROWS, LABELS), epochs=5, callbacks=fail, checkpoint=FOLDER / "failed")
    assert (
        caught.value.run.epoch == fit((ROWS, LABELS), epochs=2).epoch == jf.load(FOLDER / "failed")[1].epoch
    )


@pytest.mark.parametrize("form", [iter, jf.per_host])
def test_the_batches_before_an_error_in_one_hosts_data_are_trained_on(form):
    def batches():
        for number in range(9):
            if number == 6 and HOST == 1:
                raise OSError("no disk")
            yield ROWS[:6], LABELS[:6]

    with pytest.raises(OSError if HOST == 1 else jf.HostError, match="no disk") as caught:
        fit(form(batches()))
    assert caught.value.run.step == 6
