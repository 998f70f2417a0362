"""A whole script for each library, as its users would write it. None imports anything of the others.

Each is run as `python -m benchmarks.scripts.NAME FOLDER`. It reads a job from that folder, builds the model,
trains it, calls it on some rows, and prints their loss and, for classes, their accuracy.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

JUDGED_ROWS = 1000


def read_job() -> tuple[Any, np.ndarray, np.ndarray]:
    """The settings, with `layers` that each have a `kind`, and the data."""
    folder = Path(sys.argv[1])
    job = json.loads((folder / "job.json").read_text(), object_hook=lambda fields: SimpleNamespace(**fields))
    return job, np.load(folder / "x.npy"), np.load(folder / "y.npy")


def epochs_of(job: Any, x: Any, y: Any, place: Any = lambda batches: batches) -> Any:
    """For a loop of one's own. It shuffles only the order of ready batches, which is less work than ours."""
    size, rng = job.batch_size, np.random.default_rng(0)
    batches = place([(x[i : i + size], y[i : i + size]) for i in range(0, len(x), size)])
    for _ in range(job.epochs):
        yield [batches[i] for i in rng.permutation(len(batches)).tolist()] if job.shuffle else batches
