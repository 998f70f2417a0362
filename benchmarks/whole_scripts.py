"""Timing a library's whole script, from the start of its process to the exit."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import jaxflux as jf

from .frameworks import FRAMEWORKS
from .measuring import Result
from .workloads import NAMED, Workload

_ROOT = Path(__file__).parent.parent


def described(layer: Any) -> dict[str, Any] | None:
    """A layer as the scripts read it; None for one that they don't know."""
    activation = getattr(layer, "activation", jf.identity)
    name = next(
        (name for name in ("identity", "relu", "tanh", "sigmoid") if getattr(jf, name) is activation), None
    )
    kind: jf.Layer
    settings: dict[str, Any]
    match layer:
        case jf.Dense(in_features=inputs, out_features=outputs) if name:
            kind, settings = jf.Dense(inputs, outputs, activation), {"kind": "dense"}
        case jf.Conv(kernel=(_, _) as window, in_channels=inputs, out_channels=outputs) if name:
            kind, settings = jf.Conv(window, inputs, outputs, activation), {"kind": "conv", "window": window}
        case jf.MaxPool(window=window) if layer == jf.MaxPool(window):
            return {"kind": "pool", "window": window}
        case _:
            return {"kind": "flatten"} if layer is jf.flatten else None
    return settings | {"inputs": inputs, "outputs": outputs, "activation": name} if layer == kind else None


def write_job(job: Workload, folder: Path, device: str) -> None:
    names = "batch_size", "epochs", "loss", "optimizer", "rate", "shuffle", "validates"
    settings = {name: getattr(job, name) for name in names} | {"layers": list(map(described, job.model))}
    (folder / "job.json").write_text(json.dumps(settings | {"device": device}))
    for name, array in zip("xy", job.data()):
        np.save(folder / f"{name}.npy", array)


def time_scripts(framework: str, job: str, device: str) -> Result:
    """`first_run` has empty caches, and `later_run` has those that the first has filled."""
    module, options, environment, _ = FRAMEWORKS[framework]
    with tempfile.TemporaryDirectory() as name:
        write_job(NAMED[job], Path(name), device)
        command = [sys.executable, "-m", f"benchmarks.scripts.{module}", name, *options]
        platform = {
            "JAX_PLATFORMS": {"gpu": "cuda"}.get(device, device),
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        }
        variables = os.environ | environment | platform | _caches(framework, str(Path(name, "cache")))
        result: Result = {"job": job, "framework": framework}
        for run in "first_run", "later_run":
            start = time.perf_counter()
            done = subprocess.run(command, cwd=_ROOT, env=variables, capture_output=True, text=True)
            if done.returncode:
                return result | {"error": f"script failed: {done.stderr.strip().splitlines()[-1:]}"[:300]}
            result |= {run: time.perf_counter() - start, "script_loss": float(done.stdout.split()[0])}
        return result


def _caches(framework: str, folder: str) -> dict[str, str]:
    """Each library's own cache of compiled code, told to keep everything. Ours only moves to the folder."""
    if framework == "jaxflux":
        return {"JAXFLUX_CACHE": folder}
    return {
        "JAX_COMPILATION_CACHE_DIR": folder,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "TORCHINDUCTOR_CACHE_DIR": folder,
    }
