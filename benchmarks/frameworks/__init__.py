"""Each module trains a workload in one library, with that library's best ordinary settings.

Its `prepare(job, x, y, device)` puts the data on the device, and gives a `Trainer`.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..workloads import Workload


class Framework(NamedTuple):
    """The module, any arguments of its `prepare`, and the environment of its process."""

    module: str
    options: dict[str, Any] = {}
    environment: dict[str, str] = {}
    uses_jax: bool = True


# Freed memory stays mapped. Otherwise PyTorch gets fresh pages at every step, and is up to 3 times as slow.
_KEEP_MEMORY = {"MALLOC_TRIM_THRESHOLD_": "4000000000", "MALLOC_MMAP_THRESHOLD_": "1000000000"}
FRAMEWORKS = {
    "jaxflux": Framework("ours"),
    "pytorch": Framework("in_torch", {}, _KEEP_MEMORY, uses_jax=False),
    "torch.compile": Framework("in_torch", {"compiled": True}, _KEEP_MEMORY, uses_jax=False),
    "keras": Framework("in_keras"),
    "linen": Framework("in_linen"),
    "nnx": Framework("in_nnx"),
    "equinox": Framework("in_equinox"),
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
        yield [batches[i] for i in rng.permutation(len(batches)).tolist()] if job.shuffle else batches
