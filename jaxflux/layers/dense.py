"""Layers that weigh their input's features."""

from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp

from .. import kernels
from ..activation_functions import identity
from ..arrays import Tree
from ..descriptions import renamed
from ..initialisers import Initialiser, glorot_uniform
from .base import Activated, Activation
from .sizes import Size, check_input, check_sizes, input_size

__all__ = ["Dense"]


class Dense(Activated):
    """`activation(x @ weight + bias)`, from `(..., in)` to `(..., out)`.

    `weight` is `(in, out)`, made by `init(key, shape)`, and `bias` is `(out,)`, zero at first.

    >>> layer = jf.Dense(2, 1, jf.relu)
    >>> layer({"weight": np.array([[1.0], [2.0]]), "bias": np.array([0.5])}, [3, 4]).tolist()
    [11.5]
    """

    in_features: Size
    out_features: int
    activation: Activation = identity
    _: KW_ONLY
    bias: bool = True
    initialiser: Initialiser = renamed(default=glorot_uniform, alias="init")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_sizes(self, "in_features", "out_features")

    def setup(self, key: jax.Array, x: Any) -> Tree:
        weight = self.initialiser(key, (input_size(self.in_features, x), self.out_features))
        return {"weight": weight} | (
            {"bias": jnp.zeros(self.out_features, weight.dtype)} if self.bias else {}
        )

    def forward(self, params: Tree, x: jax.Array) -> jax.Array:
        check_input(self, x, len(params["weight"]))
        return self.activation(kernels.affine(x, params["weight"], params["bias"] if self.bias else None))
