"""`make device-report` tests and times the accelerator without a network, and writes one report."""

import contextlib
import datetime
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import jax
import tyro

from . import report
from .measuring import JOBS, in_new_process

_ROOT = Path(__file__).parent.parent
_SECONDS_A_PART = 570
_TESTS = {
    "device": ["devices/test_accelerator.py"],
    "numbers": ["layers/test_layers_against_flux.py", "losses/test_losses_against_flux.py", "optimisers"],
    "training": ["training/test_train.py", "training/test_many.py", "training/test_prediction.py"],
    "long-runs": ["training/test_lost_work.py", "training/test_streaming.py", "training/test_steps.py"],
    "models": ["layers/test_composite.py", "test_decoding.py", "test_augment.py"],
}
# The package that each peer needs.
_PEERS = {
    "pytorch": "torch",
    "torch.compile": "torch",
    "linen": "flax",
    "nnx": "flax",
    "equinox": "equinox",
    "keras": "keras",
}


def commands(device: str, folder: Path) -> dict[str, list[Any]]:
    """Each part's arguments for Python."""
    pytest = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-m", "not slow"]
    # A TPU belongs to one process at a time.
    pytest += (
        ["-n", "auto", "--maxprocesses", "8"] if device != "tpu" and importlib.util.find_spec("xdist") else []
    )
    peers = ["--frameworks", "jaxflux", *(name for name in _PEERS if importlib.util.find_spec(_PEERS[name]))]
    peers += ["--parts", "warm", "--device", device]
    return {
        **{f"tests-{name}": [*pytest, *(f"tests/{one}" for one in files)] for name, files in _TESTS.items()},
        "experiments": ["-m", "experiments", "--out", folder / "experiments"],
        "memory": ["-m", "benchmarks.memory"],
        "scaling": ["-m", "benchmarks.scaling", "--out", folder / "scaling"],
        "devices": ["-m", "benchmarks.devices", "--out", folder / "devices"],
        **{
            f"peers-{job}": [
                "-m",
                "benchmarks.peers",
                "--jobs",
                job,
                *peers,
                "--out",
                folder / f"peers-{job}",
            ]
            for job in JOBS
        },
    }


def describe() -> dict[str, Any]:
    devices, wanted = jax.local_devices(), ["jax", "jaxlib", "optax", *dict.fromkeys(_PEERS.values())]
    versions = {name: one.version for name in wanted for one in importlib.metadata.distributions(name=name)}
    return {
        "platform": devices[0].platform,
        "card": devices[0].device_kind,
        "count": len(devices),
        "runtime": " ".join(devices[0].client.platform_version.split()),
        "versions": {"Python": platform.python_version()} | versions,
    }


def run_part(arguments: list[Any], log: Path, seconds: float) -> dict[str, Any]:
    environment = os.environ | {"JAXFLUX_OFFLINE": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    command, started = [sys.executable, "-u", *map(str, arguments)], time.monotonic()
    with log.open("w") as file:
        process = subprocess.Popen(
            command, cwd=_ROOT, env=environment, stdout=file, stderr=file, process_group=0
        )
    try:
        outcome = "failed" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        outcome = "ran out of time"
    finally:
        # Its children too, which would keep the device busy.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return {
        "outcome": outcome,
        "seconds": round(time.monotonic() - started),
        "date": str(datetime.date.today()),
    }


def as_markdown(machine: dict[str, Any], names: list[str], folder: Path) -> str:
    """Of all parts that have run on this kind of card, now or earlier."""
    done = {
        name: json.loads(path.read_text()) for name in names if (path := folder / f"{name}.json").exists()
    }
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    lines = [
        f"# {machine['card']}\n",
        f"{machine['count']} x {machine['card']}; {machine['runtime']}; {versions}\n",
    ]
    lines += ["JAX finds no accelerator, so all of this ran on the CPU.\n"] * (machine["platform"] == "cpu")
    lines += ["| part | outcome | seconds | date |", "| --- | --- | --- | --- |"]
    lines += [f"| {' | '.join(map(str, [name, *done[name].values()]))} |" for name in done]
    lines += [f"\nNot run: {', '.join(missing)}."] if (missing := [n for n in names if n not in done]) else []
    for name, part in done.items():
        if not name.startswith("peers-") or part["outcome"] != "passed":
            log = (folder / f"{name}.log").read_text(errors="replace").rpartition("== all experiments ==")[2]
            lines += [f"\n## {name}\n", "```", *log.strip().splitlines()[-60:], "```"]
    files = [
        path for name in done if name.startswith("peers-") for path in folder.glob(f"{name}/results.json")
    ]
    if found := [json.loads(path.read_text()) for path in files]:
        results = [result for one in found for result in one["results"]]
        lines += ["\n## Beside the peers\n", report.tables(found[0]["machine"], results, details=True)]
    return "\n".join(lines) + "\n"


def main(
    parts: tuple[str, ...] = (), seconds: float = _SECONDS_A_PART, out: Path = Path("results/device-report")
) -> None:
    """Runs the parts one after another, and writes the report after each. It fails if any of them does.

    Args:
        parts: The parts to run, or the beginnings of their names, such as `tests`. By default all.
        seconds: When a part is stopped.
        out: The folder for the reports, in which each kind of card has its own.
    """
    # In a process of its own, as this one must leave the device to the parts.
    machine = in_new_process(describe, "")
    folder = out.absolute() / re.sub(r"\W+", "-", machine["card"])
    known = commands(machine["platform"], folder)
    if unknown := [start for start in parts if not any(name.startswith(start) for name in known)]:
        sys.exit(f"unknown: {unknown}. The parts are {list(known)}")
    folder.mkdir(parents=True, exist_ok=True)
    failed = []
    for name in (name for name in known if name.startswith(parts or "")):
        (folder / name / "results.json").unlink(missing_ok=True)
        part = run_part(known[name], folder / f"{name}.log", seconds)
        (folder / f"{name}.json").write_text(json.dumps(part))
        (folder / "report.md").write_text(as_markdown(machine, list(known), folder))
        print(f"{name}: {part['outcome']}, {part['seconds']} s", flush=True)
        failed += [name] * (part["outcome"] != "passed")
    print(f"The report is {folder / 'report.md'}")
    if failed:
        sys.exit(f"These parts did not pass: {', '.join(failed)}")


if __name__ == "__main__":
    tyro.cli(main)
