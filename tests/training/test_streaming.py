"""Data that doesn't stay on the device."""

import sys
import threading

import numpy as np
import pytest
from training_kit import LINE, X, Y, assert_close, assert_same_run, compilations, output_of, start_python

import jaxflux as jf
from jaxflux.training import feeds


def fit(data, start=None, **options):
    return jf.train(LINE, start or LINE.init(0), jf.mse, data, jf.Adam(0.01), **options)


def test_a_mapped_file_trains_as_it_would_in_memory(tmp_path, monkeypatch):
    np.save(tmp_path / "x.npy", X.astype("float64"))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    expected = fit(jf.DataLoader((X, Y), 16, shuffle=True), epochs=3, seed=1, validation=(X, Y))
    monkeypatch.setattr(feeds, "_MAPPED_LIMIT", 0)
    run = fit(jf.DataLoader((mapped, Y), 16, shuffle=True), epochs=3, seed=1, validation=(mapped, Y))
    assert_close((run.params, run.history), (expected.params, expected.history))


class Reusing:
    """A loader that writes each batch into the same buffers, and can be interrupted."""

    def __init__(self, interrupt_at=None):
        self.interrupt_at = interrupt_at

    def __iter__(self):
        x, y = np.empty((2, 3), "float32"), np.empty((2, 2), "float32")
        for number in range(200):
            if number == self.interrupt_at:
                raise KeyboardInterrupt
            x[:], y[:] = X[number % 39 :][:2], Y[number % 39 :][:2]
            yield x, y


def test_buffers_may_be_reused_and_an_epoch_resumes_in_its_middle():
    whole = fit(Reusing(), epochs=2)
    assert_close(whole.params, fit([(x.copy(), y.copy()) for x, y in Reusing()], epochs=2).params)
    with pytest.raises(KeyboardInterrupt) as caught, compilations() as compiled:
        fit(Reusing(interrupt_at=150), epochs=2)
    assert compiled == [] and 0 < caught.value.run.step < 200
    assert_same_run(fit(Reusing(), caught.value.run, epochs=2), whole)
    with pytest.raises(ValueError, match="this data has only 1"):
        fit(iter([(X[:2], Y[:2])]), caught.value.run)


def test_a_bad_batch_is_named_and_no_thread_stays():
    with pytest.raises(ValueError, match="batch 2.*row 0 has inf"):
        fit(iter([(X, Y), (X, Y), (X + np.inf, Y)]))
    with pytest.raises(jf.DivergenceError):
        fit((1e30 * X, Y) for _ in range(10**9))
    for thread in threading.enumerate():
        if thread.name == "jaxflux-prefetch":
            thread.join(30)
            assert not thread.is_alive()


def test_grain():
    grain = pytest.importorskip("grain")
    batches = (
        grain.MapDataset.source(list(zip(X, Y))).batch(16).to_iter_dataset(grain.ReadOptions(num_threads=0))
    )
    assert_close(fit(batches, epochs=2).params, fit(jf.DataLoader((X, Y), 16), epochs=2).params)


def test_pytorch():
    torch = pytest.importorskip("torch")
    batches = torch.utils.data.DataLoader(
        torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y)), 16
    )
    run = fit(batches, epochs=2, validation=batches)
    expected = fit(jf.DataLoader((X, Y), 16), epochs=2, validation=(X, Y))
    assert_close((run.params, run.history), (expected.params, expected.history))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the memory in use from /proc")
def test_a_4_gb_file_trains_in_bounded_memory(tmp_path):
    code = """
        import re, threading, time
        x = np.lib.format.open_memmap(sys.argv[1], "w+", "float32", (2**20, 1024))
        peak = 0
        def watch():
            global peak
            while True:
                status = Path("/proc/self/status").read_text()
                peak = max(peak, int(re.search(r"RssAnon:\\s+(\\d+)", status)[1]))
                time.sleep(0.01)
        threading.Thread(target=watch, daemon=True).start()
        model, y = jf.Dense(1024, 1), np.ones((len(x), 1))
        run = jf.train(model, model.init(0), jf.mse, jf.DataLoader((x, y), 256, shuffle=True), jf.Descent())
        print(run.step, run.params["bias"].item(), peak)
    """
    steps, bias, kilobytes = map(float, output_of(start_python(code, tmp_path / "x.npy")).split())
    assert (steps, bias) == (4096, pytest.approx(1))
    assert kilobytes < 1.5e6
