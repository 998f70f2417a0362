"""The jobs that are timed. A job's model is a jaxflux `Chain`, which each peer builds in its own way."""

import dataclasses
import math
from typing import Any, Literal

import numpy as np

import jaxflux as jf

from .structure import Part, Shape, parts_of


@dataclasses.dataclass(frozen=True)
class Workload:
    """With `crossentropy` the model ends in logits, as every peer prefers."""

    name: str
    model: jf.Chain
    sample: Shape
    rows: int
    batch_size: int
    epochs: int
    loss: Literal["crossentropy", "mse", "sum_of_squares"] = "crossentropy"
    optimizer: Literal["adam", "descent"] = "adam"
    rate: float = 0.001
    shuffle: bool = False
    # Whether loss and accuracy on all rows are computed after each epoch.
    validates: bool = False
    # The size of the vocabulary, where the inputs are indices.
    tokens: int = 0
    about: str = ""

    @property
    def steps(self) -> int:
        return self.epochs * math.ceil(self.rows / self.batch_size)

    @property
    def parts(self) -> list[Part]:
        return parts_of(self.model, self.sample)

    @property
    def convolves(self) -> bool:
        return isinstance(self.model[0], jf.Conv | jf.ConvTranspose)

    @property
    def flops_per_row(self) -> int:
        """The matrix products' arithmetic in a training step. The first layer needs no input gradient."""
        products = [_multiplications(part.layer, part.before, part.after) for part in self.parts]
        return 2 * (3 * sum(products) - products[0])

    def first_weights(self) -> dict[int, np.ndarray]:
        """The `(in, out)` weight that each Dense layer starts from in every library, by its number."""
        rng, weights = np.random.default_rng(1), {}
        for number, _, layer, _, _ in self.parts:
            if isinstance(layer, jf.Dense):
                shape: Any = layer.in_features, layer.out_features
                weights[number] = (2 * rng.random(shape, np.float32) - 1) * math.sqrt(6 / sum(shape))
        return weights

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        """Random inputs with targets that can be learnt, so that a peer's loss shows whether it trained."""
        rng = np.random.default_rng(0)
        *steps, outputs = self.parts[-1].after
        if self.loss != "crossentropy":
            x = rng.standard_normal((self.rows, *self.sample), np.float32)
            return x, 0.5 + 0.4 * np.sin(x @ rng.standard_normal((x.shape[1], outputs), np.float32))
        if steps:
            x = rng.integers(0, self.tokens, (self.rows, *steps), np.int32)
            return x, (x + 1) % outputs
        classes = rng.integers(0, outputs, self.rows, np.int32)
        if self.tokens:
            return rng.integers(
                0, self.tokens // outputs, (self.rows, *self.sample), np.int32
            ) * outputs + classes[:, None], classes
        x = rng.random((self.rows, *self.sample), np.float32)
        if self.sample == (2,):
            return x, ((x[:, 0] > 0.5) ^ (x[:, 1] > 0.5)).astype(np.int32)
        for label in range(outputs):
            x[classes == label] += 0.3 * rng.standard_normal(self.sample, np.float32) - 0.5
        return x, classes


def _multiplications(layer: Any, before: Shape, after: Shape) -> int:
    match layer:
        case jf.Dense():
            return math.prod(after) * before[-1]
        case jf.Conv():
            return math.prod(after) * math.prod(layer.kernel) * before[-1] // layer.groups
        case jf.ConvTranspose():
            return math.prod(before) * math.prod(layer.kernel) * after[-1]
        case jf.LSTM() | jf.GRU():
            return math.prod(after) * (before[-1] + after[-1]) * (4 if isinstance(layer, jf.LSTM) else 3)
        case jf.MultiHeadAttention():
            return math.prod(after) * (4 * after[-1] + 2 * after[0])
    return 0


def _mlp(*sizes: int, activation: Any = jf.relu) -> list[Any]:
    hidden = [jf.Dense(a, b, activation) for a, b in zip(sizes[:-2], sizes[1:-1])]
    return [*hidden, jf.Dense(sizes[-2], sizes[-1])]


def _two_convolutions(size: int, first: int, second: int) -> list[Any]:
    kernel, pool = (size, size), jf.MaxPool((2, 2))
    return [
        jf.Conv(kernel, 1, first, jf.relu),
        pool,
        jf.Conv(kernel, first, second, jf.relu),
        pool,
        jf.flatten,
    ]


_DIGIT = (28, 28, 1)
NAMED = {
    job.name: job
    for job in [
        Workload(
            "perceptron", jf.Chain(jf.Dense(1, 1, jf.sigmoid)), (1,), 600, 600, 7000, "mse", "descent", 0.1
        ),
        Workload("regression", jf.Chain(jf.Dense(1, 1)), (1,), 7, 1, 100, "sum_of_squares"),
        Workload(
            "xor",
            jf.Chain(_mlp(2, 3, 2, activation=jf.tanh)),
            (2,),
            1000,
            64,
            5000,
            rate=0.01,
            shuffle=True,
            validates=True,
        ),
        Workload("mlp_full", jf.Chain(_mlp(784, 32, 10)), (784,), 60_000, 60_000, 200),
        Workload("mlp_mini", jf.Chain(_mlp(784, 32, 10)), (784,), 60_000, 128, 5, shuffle=True),
        Workload("cnn", jf.Chain(*_two_convolutions(2, 16, 8), *_mlp(288, 10)), _DIGIT, 2000, 50, 10),
        Workload(
            "lenet", jf.Chain(*_two_convolutions(5, 6, 16), *_mlp(256, 120, 84, 10)), _DIGIT, 6400, 128, 2
        ),
        Workload(
            "tiny_mlp", jf.Chain(_mlp(4, 32, 16, 4, activation=jf.tanh)), (4,), 10_000, 10_000, 1000, "mse"
        ),
    ]
}
