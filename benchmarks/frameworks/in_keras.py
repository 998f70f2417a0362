"""Keras 3 on JAX, with many steps to a call except for convolutions on a CPU, which that slows down."""

import math
import os
from typing import Any

import jax
import numpy as np

import jaxflux as jf

from ..workloads import Shape, Workload
from . import Trainer

os.environ["KERAS_BACKEND"] = "jax"
import keras  # noqa: E402


def _apply(layer: Any, before: Shape, x: Any) -> Any:
    layers = keras.layers
    match layer:
        case jf.Dense():
            x = layers.Dense(layer.out_features)(x)
        case jf.Conv():
            rank = len(layer.kernel)
            x = getattr(layers, f"ZeroPadding{rank}D")(layer.pad)(x) if layer.pad else x
            x = getattr(layers, f"Conv{rank}D")(
                layer.out_channels, layer.kernel, layer.stride, groups=layer.groups
            )(x)
        case jf.ConvTranspose():
            x = layers.Conv2DTranspose(layer.out_channels, layer.kernel, layer.stride)(x)
        case jf.MaxPool():
            x = layers.MaxPooling2D(layer.window, layer.stride)(x)
        case jf.BatchNorm():
            x = layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(x)
        case jf.LSTM() | jf.GRU():
            x = getattr(layers, type(layer).__name__)(layer.out_features)(x)
        case jf.MultiHeadAttention():
            x = layers.MultiHeadAttention(layer.nheads, before[-1] // layer.nheads, use_bias=False)(x, x)
        case jf.Embedding():
            x = layers.Embedding(layer.in_size, layer.out_features, keras.initializers.RandomNormal(0, 1))(x)
        case jf.flatten:
            x = layers.Flatten()(x)
        case jf.mean_over_time:
            x = layers.GlobalAveragePooling1D()(x)
    activation = getattr(layer, "activation", jf.identity)
    return x if activation is jf.identity else layers.Activation(activation.__name__)(x)


def prepare(job: Workload, x: np.ndarray, y: np.ndarray, device: str) -> Trainer:
    jax.config.update("jax_default_matmul_precision", "highest")
    keras.utils.set_random_seed(0)
    output = inputs = keras.Input(job.sample, dtype=x.dtype.name)
    for layer, before, _ in job.layers():
        output = _apply(layer, before, output)
    net = keras.Model(inputs, output)
    dense = (layer for layer in net.layers if isinstance(layer, keras.layers.Dense))
    for layer, weight in zip(dense, job.first_weights().values()):
        layer.kernel.assign(weight)
    convolves = any(isinstance(layer, jf.Conv | jf.ConvTranspose) for layer in job.model)
    net.compile(
        (keras.optimizers.Adam if job.optimizer == "adam" else keras.optimizers.SGD)(job.rate),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True) if job.loss == "crossentropy" else "mse",
        metrics=["accuracy"] if job.validates else None,
        steps_per_execution=1
        if convolves and device == "cpu"
        else min(64, math.ceil(job.rows / job.batch_size)),
    )
    net.optimizer.build(net.trainable_variables)
    variables = [*net.variables, *net.optimizer.variables]
    start = [variable.numpy() for variable in variables]
    validation = {"validation_data": (x, y), "validation_batch_size": job.rows} if job.validates else {}

    def reset() -> None:
        for variable, value in zip(variables, start):
            variable.assign(value)

    def fit(epochs: int) -> None:
        net.fit(x, y, job.batch_size, epochs, verbose=0, shuffle=job.shuffle, **validation)

    return Trainer(reset, fit, net)
