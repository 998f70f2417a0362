"""Timing one library on some jobs, in a process of its own."""

import concurrent.futures
import importlib
import importlib.metadata
import multiprocessing
import os
import platform
import resource
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import cpuinfo
import jax
import numpy as np
import psutil

from . import sweep
from .frameworks import FRAMEWORKS
from .frameworks.ours import LOSSES
from .real_models import REAL
from .structure import parts_of
from .workloads import NAMED, Workload

Result = dict[str, Any]
JOBS = NAMED | REAL

# A warm job is repeated until it has taken this long, and the median counts.
_REPEAT_SECONDS, _MOST_REPEATS = 1.0, 25
_JUDGED_ROWS = 1000


def find(name: str) -> Workload:
    return JOBS[name] if name in JOBS else sweep.workload(name)


def seconds(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def median_seconds(function: Callable[[], Any], before: Callable[[], Any] = lambda: None) -> float:
    times: list[float] = []
    while sum(times) < _REPEAT_SECONDS and len(times) < _MOST_REPEATS:
        before()
        times.append(seconds(function))
    return statistics.median(times)


def in_new_process(function: Callable[..., Any], device: str, *args: Any, **environment: str) -> Any:
    with (
        mock.patch.dict(os.environ, environment),
        concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        return pool.submit(_on_device, device, function, *args).result()


def _on_device(device: str, function: Callable[..., Any], *args: Any) -> Any:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    jax.config.update("jax_platforms", {"gpu": "cuda"}.get(device, device))
    return function(*args)


def measure(framework: str, names: list[str], device: str) -> list[Result]:
    """`cold` is from building the model to the end of its first epoch, and `warm` a whole job after that."""
    module, options, _, uses_jax = FRAMEWORKS[framework]
    jobs = [find(name) for name in names]
    for job in jobs:
        parts_of(job.model, job.sample)
    # JAX has described the jobs by now, and its memory isn't counted against a library that doesn't use it.
    not_its_own = 0 if uses_jax else psutil.Process().memory_info().rss
    try:
        prepare = importlib.import_module(f".frameworks.{module}", __package__).prepare
    except Exception as error:
        return [{"job": name, "framework": framework, "error": f"won't import: {error!r}"} for name in names]
    results = []
    for job in jobs:
        result: Result = {"job": job.name, "framework": framework}
        try:
            result |= _time(job, lambda *args: prepare(*args, device, **options))
            result["peak_bytes"] -= not_its_own
        except Exception as error:
            result["error"] = f"failed: {error!r}"[:300]
        results.append(result)
    return results


def _time(job: Workload, prepare: Callable[..., Any]) -> Result:
    x, y = job.data()
    start = time.perf_counter()
    trainer = prepare(job, x, y)
    trainer.reset()
    trainer.fit(1)
    cold = time.perf_counter() - start
    # Some libraries compile again, or record a graph, in their first few calls.
    trainer.fit(1)
    warm = median_seconds(lambda: trainer.fit(job.epochs), trainer.reset)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    loss = lambda: float(LOSSES[job.loss](np.asarray(trainer.predict(x[:_JUDGED_ROWS])), y[:_JUDGED_ROWS]))
    after = loss()
    trainer.reset()
    flops = job.flops_per_row * job.rows * job.epochs
    return {
        "cold": cold,
        "warm": warm,
        "peak_bytes": peak,
        "loss_before": loss(),
        "loss": after,
        "flops": flops,
    }


def describe_machine() -> Result:
    """The device, the versions, and the best rate of a large float32 matrix product, in FLOP/s."""
    device = jax.devices()[0]
    size = 2048 if device.platform == "cpu" else 8192
    a = jax.random.normal(jax.random.key(0), (size, size))
    product = jax.jit(lambda a: jax.numpy.matmul(a, a, precision="highest"))
    fastest = min(seconds(lambda: product(a)) for _ in range(8))
    versions = {"python": platform.python_version()}
    for package in "jax", "optax", "flax", "equinox", "keras", "torch":
        for found in importlib.metadata.distributions(name=package):
            versions[package] = found.version
    processor = f"{cpuinfo.get_cpu_info().get('brand_raw', platform.machine())}, {os.cpu_count()} cores"
    name = processor if device.platform == "cpu" else device.device_kind
    return {"device": name, "matrix_rate": 2 * size**3 / fastest, "versions": versions}
