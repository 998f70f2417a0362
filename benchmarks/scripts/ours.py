"""jaxflux, with default settings."""

import functools
from typing import Any

import jax.numpy as jnp

import jaxflux as jf

from . import JUDGED_ROWS, read_job


def layer_of(layer: Any) -> Any:
    match layer.kind:
        case "dense":
            return jf.Dense(layer.inputs, layer.outputs, getattr(jf, layer.activation))
        case "conv":
            return jf.Conv(tuple(layer.window), layer.inputs, layer.outputs, getattr(jf, layer.activation))
        case "pool":
            return jf.MaxPool(tuple(layer.window))
    return jf.flatten


def main() -> None:
    job, x, y = read_job()
    model = jf.Chain(*map(layer_of, job.layers))
    losses = {"crossentropy": jf.logitcrossentropy, "mse": jf.mse}
    loss: Any = losses.get(job.loss, functools.partial(jf.mse, agg=jnp.sum))
    data = jf.DataLoader((x, y), job.batch_size, shuffle=job.shuffle)
    optimizer = (jf.Adam if job.optimizer == "adam" else jf.Descent)(job.rate)
    options: dict[str, Any] = {"validation": (x, y), "metrics": [jf.accuracy]} if job.validates else {}
    run = jf.train(model, model.init(0), loss, data, optimizer, epochs=job.epochs, **options)
    output, truth = model(run.params, x[:JUDGED_ROWS]), y[:JUDGED_ROWS]
    print(float(loss(output, truth)), float(jf.accuracy(output, truth)) if job.loss == "crossentropy" else "")


if __name__ == "__main__":
    main()
