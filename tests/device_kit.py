"""What the tests of several devices and hosts share. Their scripts run in processes of their own."""

import contextlib
import functools
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
from training_kit import assert_close

import jaxflux as jf

NET = jf.Chain(
    jf.Conv((2, 2), 1, 24, bias=False),
    jf.BatchNorm(24, jf.relu),
    jf.MaxPool((2, 2)),
    jf.flatten,
    jf.Dropout(0.2),
    jf.Dense(96, 2),
)
MLP = jf.Chain(jf.Dense(6, 48, jf.tanh), jf.Dense(48, 2))
# No count of devices divides 35 rows, or the last batch of 3.
_rng = np.random.default_rng(0)
IMAGES, ROWS, LABELS = _rng.normal(size=(35, 5, 5, 1)), _rng.normal(size=(35, 6)), _rng.integers(0, 2, 35)


def job(form=lambda loader: loader, start=None, *, model=NET, shuffle=True, **options):
    """A convolution, BatchNorm, Dropout, shuffling, validation and a short last batch."""
    data = IMAGES if model is NET else ROWS, LABELS
    options = {"epochs": 3, "validation": data, "metrics": [jf.accuracy]} | options
    loader, start = form(jf.DataLoader(data, 16, shuffle=shuffle)), model.init(0) if start is None else start
    return jf.train(model, start, jf.logitcrossentropy, loader, jf.Momentum(0.1), **options)


@functools.cache
def on_one_device(**options):
    return job(**options)


def assert_agree(run, expected):
    """Within rounding, wherever the arrays are."""
    from jax.experimental.multihost_utils import process_allgather

    whole = lambda a: a if getattr(a, "is_fully_addressable", True) else process_allgather(a, tiled=True)
    parts = lambda run: (run.params, jax.tree.leaves(run.opt_state), run.history, run.best_params, run.step)
    assert_close(jax.tree.map(whole, parts(run)), parts(expected), 5e-5)


def share_of(array):
    """The part of an array that one device holds."""
    return array.addressable_data(0).size / array.size


def start(*arguments, log, **environment):
    """A Python that writes to the file `log`."""
    tests = Path(__file__).parent
    paths = os.pathsep.join([str(tests.parent), str(tests), os.environ.get("PYTHONPATH", "")])
    environment = {**os.environ, "PYTHONPATH": paths, "JAX_PLATFORMS": "cpu", **environment}
    with open(log, "w") as file:
        command = [sys.executable, *map(str, arguments)]
        return subprocess.Popen(command, env=environment, stdout=file, stderr=file, cwd=tests.parent)


@contextlib.contextmanager
def hosts(count, *arguments, folder, **environment):
    """So many processes that can `join` each other on loopback. Each logs to `folder / "0.log"` and so on."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        environment |= {"ADDRESS": f"127.0.0.1:{probe.getsockname()[1]}", "HOSTS": str(count)}
    processes = [
        start(*arguments, log=folder / f"{host}.log", HOST=str(host), FOLDER=str(folder), **environment)
        for host in range(count)
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def join():
    """Gives this host's number, and the folder that all share."""
    address, count, host = os.environ["ADDRESS"], int(os.environ["HOSTS"]), int(os.environ["HOST"])
    jax.distributed.initialize(
        address, count, host, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    return host, Path(os.environ["FOLDER"])
