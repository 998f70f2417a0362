"""NNlib's activation functions."""

from typing import Any

from jax.nn import relu, sigmoid, softmax
from jax.numpy import tanh

__all__ = ["identity", "relu", "sigmoid", "softmax", "tanh"]


def identity(x: Any) -> Any:
    return x


# These treat each sample of a batch by itself, so training may cut a batch into slices.
PER_SAMPLE = frozenset({identity, relu, sigmoid, softmax, tanh})
