"""`python -m benchmarks.devices` trains the named jobs on every device that JAX finds."""

import json
from pathlib import Path
from typing import Any

import jax
import pandas as pd
import tyro

import jaxflux as jf

from .frameworks.ours import arguments
from .measuring import median_seconds, seconds
from .report import markdown
from .workloads import NAMED, Workload


def time_on(device: Any, job: Workload) -> dict[str, float]:
    """`compile` is what the first epoch takes beyond a later one, and `warm` is the whole job."""
    params, data = jax.block_until_ready(jax.device_put((job.model.init(0), job.data()), device))
    given = arguments(job, *data)
    fit = lambda epochs: jf.train(job.model, params, epochs=epochs, **given).params
    first, second = seconds(lambda: fit(1)), seconds(lambda: fit(1))
    return {"compile": first - second, "warm": median_seconds(lambda: fit(job.epochs))}


def main(jobs: tuple[str, ...] = tuple(NAMED), out: Path = Path("results/devices")) -> None:
    """Prints the seconds of compiling and of warm training, and writes them as JSON.

    Args:
        jobs: The named jobs to time.
        out: The folder for the results.
    """
    devices = dict.fromkeys([*jax.local_devices(backend="cpu"), *jax.local_devices()])
    results = {
        name: {f"{device} ({device.device_kind})": time_on(device, NAMED[name]) for device in devices}
        for name in jobs
    }
    out.mkdir(parents=True, exist_ok=True)
    (out / "results.json").write_text(json.dumps({"jax": jax.__version__, "seconds": results}, indent=1))
    rows = {
        name: {
            f"{device} {kind}": value for device, times in by_device.items() for kind, value in times.items()
        }
        for name, by_device in results.items()
    }
    print(markdown(pd.DataFrame(rows).T.rename_axis("seconds")))


if __name__ == "__main__":
    tyro.cli(main)
