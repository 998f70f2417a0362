"""Keras 3 on JAX, with many steps to a call except for convolutions on a CPU, which that slows down."""

import math
import os
from typing import Any

from . import JUDGED_ROWS, read_job

os.environ["KERAS_BACKEND"] = "jax"
import keras  # noqa: E402


def layer_of(layer: Any) -> Any:
    if layer.kind in ("pool", "flatten"):
        return keras.layers.MaxPooling2D(layer.window) if layer.kind == "pool" else keras.layers.Flatten()
    activation = None if layer.activation == "identity" else layer.activation
    if layer.kind == "dense":
        return keras.layers.Dense(layer.outputs, activation)
    return keras.layers.Conv2D(layer.outputs, layer.window, activation=activation)


def main() -> None:
    job, x, y = read_job()
    keras.utils.set_random_seed(0)
    net, has_classes = (
        keras.Sequential([keras.Input(x.shape[1:]), *map(layer_of, job.layers)]),
        job.loss == "crossentropy",
    )
    steps = 1 if x.ndim == 4 and job.device == "cpu" else min(64, math.ceil(len(x) / job.batch_size))
    net.compile(
        (keras.optimizers.Adam if job.optimizer == "adam" else keras.optimizers.SGD)(job.rate),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True) if has_classes else "mse",
        metrics=["accuracy"] if has_classes else ["mse"],
        steps_per_execution=steps,
    )
    validation = {"validation_data": (x, y), "validation_batch_size": len(x)} if job.validates else {}
    net.fit(x, y, job.batch_size, job.epochs, verbose=0, shuffle=job.shuffle, **validation)
    loss, metric = net.evaluate(x[:JUDGED_ROWS], y[:JUDGED_ROWS], JUDGED_ROWS, verbose=0)
    # A sum of squares differs from their mean only in a batch of several rows, as this one is.
    print(loss * (y[:JUDGED_ROWS].size if job.loss == "sum_of_squares" else 1), metric if has_classes else "")


if __name__ == "__main__":
    main()
