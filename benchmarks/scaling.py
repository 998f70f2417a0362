"""`python -m benchmarks.scaling` shows what each device holds and computes, as the devices grow in number."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
import tyro

import jaxflux as jf

from .compiled import as_on_an_accelerator, largest_program, mlp
from .measuring import in_new_process
from .real_models import REAL
from .report import markdown

Train = Callable[[int], Any]


def _training(model: Any, sample: tuple[int, ...], rows: int, batch_size: int, **options: Any) -> Train:
    def train(devices: int) -> Any:
        x, y = np.zeros((rows, *sample), np.float32), np.zeros(rows, np.int32)
        given = jf.logitcrossentropy, jf.DataLoader((x, y), batch_size, shuffle=True), jf.Adam()
        if "seeds" in options:
            return jf.train_many(model, *given, steps=1, devices=devices, **options)
        return jf.train(model, model.init(0), *given, steps=1, devices=devices, **options)

    return train


JOBS = {
    "resnet20": _training(REAL["resnet20"].model, (32, 32, 3), 2048, 64),
    "mlp, much data": _training(mlp(256, 2), (256,), 2**18, 1024),
    "mlp, microbatch": _training(mlp(256, 2), (256,), 2**18, 4096, microbatch=1024),
    "wide mlp, shard_params": _training(mlp(1024, 16), (1024,), 4096, 256, shard_params=True),
    "16 members": _training(mlp(512, 4), (512,), 512, 64, seeds=16),
}


def measure(jobs: tuple[str, ...], counts: tuple[int, ...]) -> list[dict[str, Any]]:
    with as_on_an_accelerator():
        return [
            {"job": name, "devices": count} | largest_program(functools.partial(JOBS[name], count))
            for name in jobs
            for count in counts
        ]


def main(
    jobs: tuple[str, ...] = tuple(JOBS),
    counts: tuple[int, ...] = (1, 2, 4, 8),
    out: Path = Path("results/scaling"),
) -> None:
    """Prints a table, and writes it with all figures as JSON.

    Args:
        jobs: The jobs to compile.
        counts: The numbers of devices. A machine with too few accelerators uses as many CPU devices.
        out: The folder for the results.
    """
    device = jax.default_backend() if jax.device_count() >= max(counts) else "cpu"
    environment = {"JAX_NUM_CPU_DEVICES": str(max(counts)), "JAXFLUX_CACHE": "off"}
    results = in_new_process(measure, device, jobs, counts, **environment)
    frame = pd.DataFrame(results).set_index(["job", "devices"])
    falls = frame.groupby("job").transform("first") / frame
    table = pd.DataFrame(
        {
            "MB": frame["bytes"] / 1e6,
            "times less memory": falls["bytes"],
            "MFLOP": frame["flops"] / 1e6,
            "times less arithmetic": falls["flops"],
        }
    )
    text = f"For each {device.upper()} device:\n\n" + markdown(table.reset_index("devices"))
    out.mkdir(parents=True, exist_ok=True)
    (out / "results.json").write_text(json.dumps({"jax": jax.__version__, "results": results}, indent=1))
    (out / "results.md").write_text(text)
    print(text)


if __name__ == "__main__":
    tyro.cli(main)
