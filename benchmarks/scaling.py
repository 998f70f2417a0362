"""`python -m benchmarks.scaling` shows what each device holds and computes, as the devices grow in number.

The figures are the compiler's own, for the training loop. So they need no accelerator, and have no noise.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
import tyro

import jaxflux as jf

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


def mlp(width: int, depth: int) -> jf.Chain:
    return jf.Chain(*(jf.Dense(width, width, jf.relu) for _ in range(depth)), jf.Dense(width, 8))


JOBS = {
    "resnet20": _training(REAL["resnet20"].model, (32, 32, 3), 8192, 256),
    "mlp, much data": _training(mlp(256, 2), (256,), 2**18, 1024),
    "mlp, microbatch": _training(mlp(256, 2), (256,), 2**18, 4096, microbatch=1024),
    "wide mlp, shard_params": _training(mlp(1024, 16), (1024,), 4096, 256, shard_params=True),
    "16 members": _training(mlp(256, 4), (256,), 512, 64, seeds=16),
}


def loop_figures(train: Callable[[], Any]) -> dict[str, float]:
    """One device's bytes, and its arithmetic in a step, for the largest program that `train` compiles."""
    client = jax.devices()[0].client
    before = client.live_executables()
    train()
    new = [one for one in client.live_executables() if not any(one is old for old in before)]
    loop = max(new, key=lambda one: one.cost_analysis().get("flops", 0))
    memory = loop.get_compiled_memory_stats()
    fresh_outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return {
        "bytes": memory.argument_size_in_bytes + fresh_outputs + memory.temp_size_in_bytes,
        "flops": loop.cost_analysis()["flops"],
    }


def measure(jobs: tuple[str, ...], counts: tuple[int, ...]) -> list[dict[str, Any]]:
    # One CPU would take our own kernels, whose arithmetic XLA can't count.
    with jf.runtime.plan.planned(jf.runtime.plan.Plan(tuned=True)), jax.default_device(jax.devices()[0]):
        return [
            {"job": name, "devices": count} | loop_figures(lambda name=name, count=count: JOBS[name](count))  # type: ignore[misc]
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
