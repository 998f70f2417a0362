"""Every public layer with an input for it, for the tests that must hold for all of them."""

from typing import Any, NamedTuple

import numpy as np

import jaxflux as jf

BATCH = 2
_random = np.random.default_rng(0)


class Example(NamedTuple):
    layer: jf.Layer
    x: Any  # An array with the batch first, or a tuple of them.
    wrong: Any  # An input that the layer must refuse.
    automatic: jf.Layer | None = None  # The same layer with `auto` as its input size.


def floats(*shape):
    return _random.normal(size=(BATCH, *shape)).astype(np.float32)


def indices(size, *shape):
    return _random.integers(size, size=(BATCH, *shape), dtype=np.int32)


def sized(build, x):
    """The example of `build(size)`, for a layer whose input size is the length of the last axis."""
    wider = np.concatenate([x, x[..., :1]], axis=-1)
    return Example(build(x.shape[-1]), x, wider, build(jf.auto))


VECTORS, SEQUENCES, IMAGES, VOLUMES = floats(4), floats(5, 4), floats(6, 5, 4), floats(3, 4, 3, 4)

EXAMPLES = {
    "Dense": sized(lambda n: jf.Dense(n, 3, jf.tanh), VECTORS),
    "Scale": sized(lambda n: jf.Scale(5, n, jf.tanh), SEQUENCES),
    "Bilinear": Example(
        jf.Bilinear((4, 3), 2, jf.tanh),
        (VECTORS, floats(3)),
        (VECTORS, VECTORS),
        jf.Bilinear(jf.auto, 2, jf.tanh),
    ),
    "Chain": sized(
        lambda n: jf.Chain(jf.Conv((3,), n, 2), jf.flatten, jf.Dense(6, 3), jf.softmax), SEQUENCES
    ),
    "Parallel": sized(lambda n: jf.Parallel(jf.vcat, a=jf.Dense(n, 3), b=jf.Dense(n, 2)), VECTORS),
    "SkipConnection": sized(lambda n: jf.SkipConnection(jf.Dense(n, 4, jf.tanh), jf.add), VECTORS),
    "Maxout": sized(lambda n: jf.Maxout(jf.Dense(n, 3), jf.Dense(n, 3)), VECTORS),
    "PairwiseFusion": sized(lambda n: jf.PairwiseFusion(jf.vcat, jf.Dense(n, 2), jf.Dense(6, 3)), VECTORS),
    "Conv": sized(lambda n: jf.Conv((3, 2), n, 6, jf.tanh, pad=jf.SamePad(), stride=2, groups=2), IMAGES),
    "Conv-3d": sized(lambda n: jf.Conv((2, 3, 1), n, 2, pad=(1, 0, 1)), VOLUMES),
    "CrossCor": sized(lambda n: jf.CrossCor((2,), n, 3, dilation=2, pad=(2, 1), bias=False), SEQUENCES),
    "DepthwiseConv": sized(lambda n: jf.DepthwiseConv((3, 3), n, 8), IMAGES),
    "ConvTranspose": sized(lambda n: jf.ConvTranspose((3, 2), n, 2, stride=2, pad=1, outpad=(1, 0)), IMAGES),
    "MaxPool": Example(jf.MaxPool((3, 2), stride=2, pad=1), IMAGES, SEQUENCES),
    "MeanPool": Example(jf.MeanPool((2, 2), pad=jf.SamePad()), IMAGES, SEQUENCES),
    "AdaptiveMaxPool": Example(jf.AdaptiveMaxPool((2,)), SEQUENCES, floats(1, 4)),
    "AdaptiveMeanPool": Example(jf.AdaptiveMeanPool((3, 2)), IMAGES, SEQUENCES),
    "GlobalMaxPool": Example(jf.GlobalMaxPool(), IMAGES, VECTORS),
    "GlobalMeanPool": Example(jf.GlobalMeanPool(), VOLUMES, VECTORS),
    "Upsample": Example(jf.Upsample((2, 3)), IMAGES, SEQUENCES),
    "Upsample-bilinear": Example(jf.Upsample("bilinear", size=(8, 7)), IMAGES, SEQUENCES),
    "PixelShuffle": Example(jf.PixelShuffle(2), IMAGES, floats(6, 5, 3)),
    "Dropout": Example(jf.Dropout(0.3, axis=-1), VECTORS, (VECTORS, VECTORS)),
    "AlphaDropout": Example(jf.AlphaDropout(0.3), VECTORS, (VECTORS, VECTORS)),
    "BatchNorm": sized(lambda n: jf.BatchNorm(n, jf.tanh, momentum=0.2), IMAGES),
    "InstanceNorm": sized(lambda n: jf.InstanceNorm(n, affine=True), SEQUENCES),
    "GroupNorm": sized(lambda n: jf.GroupNorm(n, 2), IMAGES),
    "LayerNorm": sized(lambda n: jf.LayerNorm(n, jf.tanh, eps=1e-3), SEQUENCES),
    "WeightNorm": sized(lambda n: jf.WeightNorm(jf.Dense(n, 3, jf.tanh)), VECTORS),
    "Embedding": Example(jf.Embedding(7, 3, padding_idx=4), indices(7, 5), VECTORS),
    "Embedding-one-hot": sized(lambda n: jf.Embedding(n, 3), np.eye(4, dtype=np.float32)[indices(4)]),
    "EmbeddingBag": Example(jf.EmbeddingBag(7, 3, "sum"), indices(7, 5), VECTORS),
    "RNNCell": sized(lambda n: jf.RNNCell(n, 3), VECTORS),
    "LSTMCell": sized(lambda n: jf.LSTMCell(n, 3), VECTORS),
    "GRUCell": sized(lambda n: jf.GRUCell(n, 3), VECTORS),
    "GRUv3Cell": sized(lambda n: jf.GRUv3Cell(n, 3), VECTORS),
    "RNN": sized(lambda n: jf.RNN(n, 3), SEQUENCES),
    "LSTM": sized(lambda n: jf.LSTM(n, 3), SEQUENCES),
    "GRU": sized(lambda n: jf.GRU(n, 3), SEQUENCES),
    "GRUv3": sized(lambda n: jf.GRUv3(n, 3), SEQUENCES),
    "Recurrence": sized(lambda n: jf.Recurrence(jf.GRUCell(n, 3), return_state=True), SEQUENCES),
    "Bidirectional": sized(lambda n: jf.Bidirectional(jf.RNN(n, 2)), SEQUENCES),
    "MultiHeadAttention": sized(lambda n: jf.MultiHeadAttention(n, nheads=2, bias=True), SEQUENCES),
    "Ensemble": sized(lambda n: jf.Ensemble(jf.Dense(n, 3, jf.tanh), 2), VECTORS),
    "Standardise": Example(jf.Standardise([1, -2], [0.5, 4]), floats(2), floats(3)),
    "Impute": Example(jf.Impute([1, -2], [1]), floats(2), floats(3)),
    "Encode": Example(
        jf.Encode([jf.Column(), jf.Column(categories=["c"], has_others=True)]), floats(2), floats(3)
    ),
}
