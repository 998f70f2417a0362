"""Batches split over four devices, and over two processes."""

import inspect
import socket

import jax
import numpy as np
import pytest
from training_kit import assert_close, output_of, start_python

import jaxflux as jf


def job(form=lambda loader: loader, start=None, **options):
    """A convolution, BatchNorm, Dropout, shuffling, and a last batch that no device count divides."""
    model = jf.Chain(
        jf.Conv((2, 2), 1, 3, bias=False),
        jf.BatchNorm(3, jf.relu),
        jf.MaxPool((2, 2)),
        jf.flatten,
        jf.Dropout(0.2),
        jf.Dense(12, 2),
    )
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(35, 5, 5, 1)), rng.integers(0, 2, 35)
    data = form(jf.DataLoader((x, y), 16, shuffle=True))
    options = {"epochs": 3, "validation": (x, y), "metrics": [jf.accuracy]} | options
    return jf.train(model, start or model.init(0), jf.logitcrossentropy, data, jf.Momentum(0.1), **options)


def assert_equals_one_device(path, **options):
    run, expected = jf.load(path)[1], job(**options)
    assert_close((run.params, run.history), (expected.params, expected.history))


def test_four_devices(tmp_path):
    code = f"""{inspect.getsource(job)}
jax.config.update("jax_num_cpu_devices", 4)
first = job(devices=jax.devices(), epochs=1)
job(start=first, devices=4, epochs=2, checkpoint=sys.argv[1])
job(iter, devices=jax.devices(), epochs=1, checkpoint=sys.argv[2])

from jaxflux.runtime.placement import Placement
assert jax.jit(Placement.choose(4).split)(X).addressable_data(3).shape == (10, 3)
moved = jax.device_put(LINE.init(0), jax.devices()[2])
assert jf.train(LINE, moved, jf.mse, (X, Y), jf.Descent()).params["bias"].device == jax.devices()[2]
"""
    output_of(start_python(code, tmp_path / "resident", tmp_path / "streamed"))
    assert_equals_one_device(tmp_path / "resident")
    assert_equals_one_device(tmp_path / "streamed", form=iter, epochs=1)


def test_two_processes(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    code = f"""{inspect.getsource(job)}
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    "{address}", 2, int(sys.argv[1]),
    cluster_detection_method="deactivate", coordinator_bind_address="{address}",
)
assert jax.device_count() == 4
stop = lambda run: jf.STOP if run.epoch == 3 and jax.process_index() == 1 else None
first = job(devices=jax.devices(), epochs=1)
run = job(start=first, devices=jax.devices(), epochs=9, callbacks=[stop], checkpoint=sys.argv[2])
print(repr(run.history["loss"].tolist()))
"""
    processes = [start_python(code, rank, tmp_path / "run") for rank in (0, 1)]
    try:
        first, second = (output_of(process).splitlines()[-1] for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert first == second
    assert_equals_one_device(tmp_path / "run")


def test_moving_trees():
    loader = jf.cpu(jf.DataLoader((np.ones((4, 2)), np.arange(4)), 3))
    assert loader.data[0].device.platform == "cpu"
    assert [y.tolist() for _, y in loader] == [[0, 1, 2], [3]]
    if jax.default_backend() != "tpu":
        with pytest.raises(RuntimeError, match="no TPU"):
            jf.tpu(loader)
