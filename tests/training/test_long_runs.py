"""Checkpoints, signals, kills and memory, in real processes."""

import gc
import inspect
import signal
import sys
import time

import jax
import numpy as np
import pytest
from training_kit import LINE, STATEFUL, X, Y, assert_identical, assert_same_run, output_of, start_python

import jaxflux as jf
from jaxflux.runtime import programs

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="bit-identical results are promised on a CPU"
)


def job(start, total_epochs, **options):
    loader = jf.DataLoader((np.tile(X, (25, 1)), np.tile(Y, (25, 1))), 16, shuffle=True)
    epochs = total_epochs - getattr(start, "epoch", 0)
    return jf.train(STATEFUL, start, jf.mse, loader, jf.Adam(), epochs=epochs, validation=(X, Y), **options)


def resuming(body):
    start = "path = Path(sys.argv[1]); start = jf.load(path)[1] if path.exists() else STATEFUL.init(0)"
    return "\n".join([inspect.getsource(job), start, body])


def test_resuming_in_a_new_process_is_exact(tmp_path):
    path = tmp_path / "run.safetensors"
    job(STATEFUL.init(0), 5, seed=7, checkpoint=path)
    output_of(start_python(resuming("job(start, 10, checkpoint=path)"), path))
    assert_same_run(jf.load(path)[1], job(STATEFUL.init(0), 10, seed=7))
    with pytest.raises(FileExistsError, match="jf.load"):
        job(STATEFUL.init(0), 5, checkpoint=path)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_run(number, tmp_path):
    body = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "tell = lambda run: print(flush=True) if run.epoch == 3 else None\n"
        "job(start, 10**7, checkpoint=path, callbacks=[tell])"
    )
    process = start_python(resuming(body), tmp_path / "run.safetensors")
    process.stdout.readline()
    process.send_signal(number)
    process.communicate(timeout=60)
    assert process.returncode in (-number, 128 + number)
    saved = jf.load(tmp_path / "run.safetensors")[1]
    assert saved.epoch >= 3
    assert_same_run(job(saved, saved.epoch + 2), job(STATEFUL.init(0), saved.epoch + 2))


@pytest.mark.slow
def test_twenty_kills_at_random_moments(tmp_path):
    path, rng, steps = tmp_path / "run.safetensors", np.random.default_rng(0), []
    # Short dispatches and a save after each put kills inside epochs and inside saves.
    body = (
        "jf.training.run._SECONDS_BETWEEN_LOOKS = 0.001\n"
        "job(start, getattr(start, 'epoch', 0) + 1); print(flush=True)\n"
        "job(start, 10**7, checkpoint=path, checkpoint_seconds=0)"
    )
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    job(STATEFUL.init(0), 1, checkpoint=path)
    for _ in range(20):
        process = start_python(resuming(body), path, **cache)
        assert process.stdout.readline(), process.stderr.read()
        time.sleep(rng.uniform(0.02, 0.2))
        process.kill()
        process.communicate()
        steps.append(jf.load(path)[1].step)
    saved = jf.load(path)[1]
    assert len(set(steps)) > 10 and any(step % 63 for step in steps)
    assert_same_run(job(saved, saved.epoch + 1), job(STATEFUL.init(0), saved.epoch + 1))


def test_a_checkpoint_is_kept_when_training_diverges(tmp_path):
    path = tmp_path / "run.safetensors"
    good = jf.train(LINE, LINE.init(0), jf.mse, (X, Y), jf.Descent(), checkpoint=path)
    with pytest.raises(jf.DivergenceError):
        jf.train(LINE, good, jf.mse, (1e30 * X, Y), jf.Descent(), checkpoint=path)
    assert_identical(jf.load(path)[1].params, good.params)


@pytest.mark.skipif(sys.implementation.name != "cpython", reason="counts CPython's objects")
def test_a_thousand_calls_leave_nothing_behind(monkeypatch):
    monkeypatch.setattr(programs, "_CAPACITY", 4)
    monkeypatch.setattr(programs, "_cache", type(programs._cache)())
    params = LINE.init(0)

    def calls(first, count):
        for i in range(first, first + count):
            # Now and then a new program, which must push an old one out.
            loss = (lambda a, b, i=i: i * jf.mse(a, b)) if i % 100 == 0 else jf.mse
            jf.train(
                LINE, params, loss, jf.DataLoader((X + i / 1000, Y), 20, shuffle=True), jf.Adam(), epochs=2
            )
        gc.collect()
        client = jax.devices()[0].client
        return len(jax.live_arrays()), len(client.live_executables())

    before = calls(1, 450)
    after = calls(451, 1000)
    assert after[0] <= before[0] and after[1] <= before[1]
