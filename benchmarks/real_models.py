"""Eight models as people really build them, with residuals, BatchNorm, Dropout and attention."""

from typing import Any

import jaxflux as jf

from .blocks import Layers, inverted_residual, normalised, pooled, residual_stages, transformer_block
from .structure import Shape
from .workloads import Workload

_CHARACTERS = 65


def _job(name: str, layers: Layers, sample: Shape, rows: int, batch_size: int, **options: Any) -> Workload:
    return Workload(name, jf.Chain(layers), sample, rows, batch_size, epochs=2, shuffle=True, **options)


def _tabular() -> Layers:
    hidden = lambda a, b: [jf.Dense(a, b), jf.BatchNorm(b, jf.relu), jf.Dropout(0.2)]
    return [*hidden(30, 128), *hidden(128, 64), jf.Dense(64, 10)]


def _dropout_mlp() -> Layers:
    hidden = lambda a, b: [jf.Dense(a, b, jf.relu), jf.Dropout(0.2)]
    return [*hidden(784, 512), *hidden(512, 256), jf.Dense(256, 10)]


def _mnist_convnet() -> Layers:
    stage = lambda a, b: [jf.Conv((3, 3), a, b, jf.relu, pad=1, bias=False), jf.MaxPool((2, 2))]
    return [*stage(1, 32), *stage(32, 64), jf.flatten, jf.Dropout(0.5), jf.Dense(49 * 64, 10)]


def _resnet20() -> Layers:
    return [*normalised(3, 3, 16), *residual_stages([16, 32, 64], 3), *pooled(), jf.Dense(64, 10)]


def _resnet18() -> Layers:
    stem = [*normalised(7, 3, 64, stride=2), jf.MaxPool((2, 2))]
    return [*stem, *residual_stages([64, 128, 256, 512], 2), *pooled(), jf.Dense(512, 10)]


def _mobile() -> Layers:
    first = [*normalised(3, 3, 16, stride=2), inverted_residual(16)]
    second = [*normalised(3, 16, 32, stride=2), inverted_residual(32), inverted_residual(32)]
    return [*first, *second, *pooled(), jf.Dense(32, 10)]


def _gpt() -> Layers:
    blocks = transformer_block(128, 4, 0.1) * 4
    return [jf.Embedding(_CHARACTERS, 128), *blocks, jf.LayerNorm(128), jf.Dense(128, _CHARACTERS)]


def _char_lstm() -> Layers:
    return [jf.Embedding(_CHARACTERS, 32), jf.LSTM(32, 128), jf.LSTM(128, 128), jf.Dense(128, _CHARACTERS)]


REAL = {
    job.name: job
    for job in [
        _job("tabular", _tabular(), (30,), 51_200, 256),
        _job("dropout_mlp", _dropout_mlp(), (784,), 12_800, 128),
        _job("mnist_convnet", _mnist_convnet(), (28, 28, 1), 3840, 128),
        _job("resnet20", _resnet20(), (32, 32, 3), 640, 64),
        _job("resnet18", _resnet18(), (64, 64, 3), 192, 32),
        _job("mobile", _mobile(), (64, 64, 3), 320, 32),
        _job("gpt", _gpt(), (128,), 160, 16, tokens=_CHARACTERS),
        _job("char_lstm", _char_lstm(), (50,), 1000, 50, tokens=_CHARACTERS),
    ]
}
