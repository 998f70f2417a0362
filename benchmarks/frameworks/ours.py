"""`jf.train` with default settings."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxflux as jf

from ..workloads import Workload
from . import Trainer

LOSSES: dict[str, Any] = {
    "crossentropy": jf.logitcrossentropy,
    "mse": jf.mse,
    "sum_of_squares": functools.partial(jf.mse, agg=jnp.sum),
}


def arguments(job: Workload, x: Any, y: Any) -> dict[str, Any]:
    """The arguments of `jf.train` after the model and its parameters, but for `epochs`."""
    return {
        "loss": LOSSES[job.loss],
        "data": jf.DataLoader((x, y), job.batch_size, shuffle=job.shuffle),
        "optimizer": (jf.Adam if job.optimizer == "adam" else jf.Descent)(job.rate),
    } | ({"validation": (x, y), "metrics": [jf.accuracy]} if job.validates else {})


def prepare(job: Workload, x: np.ndarray, y: np.ndarray, device: str) -> Trainer:
    given = arguments(job, *jax.block_until_ready(jax.device_put((x, y))))
    params: Any = None

    def reset() -> None:
        nonlocal params
        params = job.model.init(0)
        for number, weight in job.first_weights().items():
            functools.reduce(operator.getitem, job.parts[number].path, params)["weight"] = jnp.asarray(weight)
        jax.block_until_ready(params)

    def fit(epochs: int) -> None:
        nonlocal params
        params = jax.block_until_ready(jf.train(job.model, params, epochs=epochs, **given).params)

    return Trainer(reset, fit, lambda x: jf.predict(job.model, params, x))
