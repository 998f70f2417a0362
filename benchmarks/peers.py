"""`python -m benchmarks.peers` trains the same jobs in jaxflux and in its peers, side by side."""

import json
import sys
from pathlib import Path
from typing import Literal

import tyro

from . import sweep
from .frameworks import FRAMEWORKS
from .measuring import JOBS, describe_machine, in_new_process, measure
from .real_models import REAL
from .whole_scripts import time_scripts
from .workloads import NAMED

_GROUPS = {"articles": list(NAMED), "real": list(REAL)}


def main(
    jobs: tuple[str, ...] = tuple(_GROUPS),
    frameworks: tuple[str, ...] = tuple(FRAMEWORKS),
    sweep_draws: int = 0,
    seed: int = 0,
    rounds: int = 1,
    parts: tuple[Literal["warm", "scripts"], ...] = ("warm", "scripts"),
    device: Literal["cpu", "gpu", "tpu"] = "cpu",
    out: Path = Path("results/peers"),
) -> None:
    """Prints a table, and writes it with a chart and all figures as JSON.

    Args:
        jobs: The named jobs to time, or the groups `articles` and `real`.
        frameworks: The libraries to time.
        sweep_draws: In place of the named jobs, draw so many models from each family.
        seed: Where the sweep's sizes come from.
        rounds: How often the libraries take turns at each job. The median of each figure counts.
        parts: What to time: warm training, and for the articles' jobs whole scripts from start to exit.
        device: Where every library runs.
        out: The folder for the results.
    """
    jobs = tuple(job for name in jobs for job in _GROUPS.get(name, [name]))
    if unknown := (set(jobs) - set(JOBS)) | (set(frameworks) - set(FRAMEWORKS)):
        sys.exit(
            f"unknown: {sorted(unknown)}. The jobs are {list(JOBS)}, and the frameworks {list(FRAMEWORKS)}"
        )
    machine = in_new_process(describe_machine, device)
    # A named job gets a new process, so that its cold start and its peak memory are its own.
    groups = [sweep.names(seed, sweep_draws)] if sweep_draws else [[job] for job in jobs]
    results = []
    out.mkdir(parents=True, exist_ok=True)
    for names in groups:
        for framework in frameworks * rounds:
            print(f"{framework}: {names[0] if len(names) == 1 else 'the sweep'}", file=sys.stderr, flush=True)
            environment = FRAMEWORKS[framework].environment
            if "warm" in parts:
                results += in_new_process(measure, device, framework, names, device, **environment)
            if "scripts" in parts and names[0] in NAMED:
                results.append(time_scripts(framework, names[0], device))
            (out / "results.json").write_text(json.dumps({"machine": machine, "results": results}, indent=1))
    # Each measuring process imports this module, and its memory mustn't count pandas and Matplotlib.
    from . import report

    text = report.tables(machine, results, details=not sweep_draws)
    (out / "results.md").write_text(text)
    report.chart(machine, results, out / "chart.png")
    print(text)


if __name__ == "__main__":
    tyro.cli(main)
