"""Each module trains a workload in one library, with that library's best ordinary settings.

Its `prepare(job, x, y, device)` puts the data on the device, and gives a `Trainer`.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..workloads import Workload

# The name in the table, and the module with any arguments of its `prepare`.
FRAMEWORKS: dict[str, tuple[str, dict[str, Any]]] = {
    "jaxflux": ("ours", {}),
    "pytorch": ("in_torch", {}),
    "torch.compile": ("in_torch", {"compiled": True}),
    "keras": ("in_keras", {}),
    "linen": ("in_linen", {}),
    "nnx": ("in_nnx", {}),
    "equinox": ("in_equinox", {}),
}


@dataclasses.dataclass
class Trainer:
    """`reset` starts afresh, `fit(epochs)` trains and waits, and `predict` is inference on an array."""

    reset: Callable[[], Any]
    fit: Callable[[int], Any]
    predict: Callable[[np.ndarray], Any]


def cut(job: Workload, *arrays: Any) -> list[tuple[Any, ...]]:
    return [tuple(a[i : i + job.batch_size] for a in arrays) for i in range(0, job.rows, job.batch_size)]


def epochs_of(job: Workload, batches: Sequence[Any], epochs: int) -> Iterator[Sequence[Any]]:
    """Peers' loops shuffle the order of batches that were cut beforehand, which is less work than ours."""
    rng = np.random.default_rng(0)
    for _ in range(epochs):
        yield [batches[i] for i in rng.permutation(len(batches))] if job.shuffle else batches
