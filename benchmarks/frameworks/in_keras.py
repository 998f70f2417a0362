"""Keras 3 on JAX, with many steps to a call except for convolutions on a CPU, which that slows down."""

import math
import os
from typing import Any

import jax
import numpy as np

import jaxflux as jf

from ..structure import Part, forward
from ..workloads import Workload
from . import Trainer

os.environ["KERAS_BACKEND"] = "jax"
import keras  # noqa: E402


def _apply(part: Part, x: Any) -> Any:
    layers, layer, before = keras.layers, part.layer, part.before
    match layer:
        case jf.Dense():
            x = layers.Dense(layer.out_features, name=f"part{part.number}")(x)
        case jf.Conv():
            rank = len(layer.kernel)
            x = getattr(layers, f"ZeroPadding{rank}D")(layer.pad)(x) if layer.pad else x
            options = {"dilation_rate": layer.dilation, "groups": layer.groups, "use_bias": layer.bias}
            x = getattr(layers, f"Conv{rank}D")(layer.out_channels, layer.kernel, layer.stride, **options)(x)
        case jf.ConvTranspose():
            x = layers.Conv2DTranspose(layer.out_channels, layer.kernel, layer.stride)(x)
        case jf.MaxPool():
            x = layers.MaxPooling2D(layer.window, layer.stride)(x)
        case jf.BatchNorm():
            x = layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(x)
        case jf.LayerNorm():
            x = layers.LayerNormalization(epsilon=1e-5)(x)
        case jf.Dropout():
            x = layers.Dropout(layer.p)(x)
        case jf.GlobalMeanPool():
            x = getattr(layers, f"GlobalAveragePooling{len(before) - 1}D")()(x)
        case jf.LSTM() | jf.GRU():
            x = getattr(layers, type(layer).__name__)(layer.out_features, return_sequences=True)(x)
        case jf.last_step:
            x = x[:, -1]
        case jf.relu:
            x = layers.ReLU()(x)
        case jf.MultiHeadAttention():
            attention = layers.MultiHeadAttention(layer.nheads, before[-1] // layer.nheads, use_bias=False)
            x = attention(x, x, use_causal_mask=layer.causal)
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
    inputs, join = keras.Input(job.sample, dtype=x.dtype.name), lambda *maps: keras.ops.concatenate(maps, -1)
    net = keras.Model(inputs, forward(job.model, job.sample, _apply, inputs, join))
    for number, weight in job.first_weights().items():
        net.get_layer(f"part{number}").kernel.assign(weight)
    net.compile(
        (keras.optimizers.Adam if job.optimizer == "adam" else keras.optimizers.SGD)(job.rate),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True) if job.loss == "crossentropy" else "mse",
        metrics=["accuracy"] if job.validates else None,
        steps_per_execution=1
        if job.convolves and device == "cpu"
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
