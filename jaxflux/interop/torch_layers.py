"""The layers of PyTorch's that Flux has no equal of, so that their weights have somewhere to go."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from ..arrays import Tree, filled
from ..layers import GRU, GRUCell
from ..layers.base import OnFloats
from ..layers.cells import Cell
from ..layers.sizes import Size, check_input, check_sizes, input_size

__all__ = ["PReLU", "TorchGRU", "TorchGRUCell"]


class PReLU(OnFloats, builtin=True):
    """`x` where it is positive, and else `weight * x`, with a learnt slope for each channel of `(..., C)`.

    `weight` is `(channels,)` and starts at 0.25. With `channels=1`, all channels share one slope.

    >>> layer = jf.interop.PReLU(2)
    >>> layer(layer.init(0), [[-4, 4]]).tolist()
    [[-1.0, 4.0]]
    """

    channels: Size = 1

    stepwise = True

    def __post_init__(self) -> None:
        check_sizes(self, "channels")

    def setup(self, key: jax.Array, x: Any) -> Tree:
        return {"weight": filled(input_size(self.channels, x), 0.25)}

    def forward(self, params: Tree, x: jax.Array) -> jax.Array:
        weight = params["weight"]
        check_input(self, x, len(weight) if len(weight) > 1 else None)
        return jnp.where(x > 0, x, x * jnp.broadcast_to(weight, x.shape))


class TorchGRUCell(GRUCell, builtin=True):
    """`GRUCell` with PyTorch's second bias, which the reset gate scales:

        h' = (1 - z) * tanh(xn + r * (hn + candidate_bias)) + z * h

    >>> jf.interop.TorchGRUCell(4, 3).init(0)["candidate_bias"].shape
    (3,)
    """

    def setup(self, key: jax.Array, x: Any) -> Tree:
        params = super().setup(key, x)
        bias = filled(self.out_features, 0, params["hidden_weight"].dtype)
        return params | ({"candidate_bias": bias} if self.bias else {})

    def step(
        self, params: Tree, projected: jax.Array, recurrent: jax.Array, state: Tree
    ) -> tuple[jax.Array, Tree]:
        if self.bias:
            bias = jnp.pad(params["candidate_bias"], (2 * self.out_features, 0))
            recurrent = recurrent + jnp.broadcast_to(bias, recurrent.shape)
        return super().step(params, projected, recurrent, state)


class TorchGRU(GRU, builtin=True):
    """`TorchGRUCell` along a sequence, with the inputs and options of `GRU`.

    >>> model = jf.interop.TorchGRU(4, 3)
    >>> model(model.init(0), np.ones((2, 5, 4))).shape
    (2, 5, 3)
    """

    cell_type: ClassVar[type[Cell]] = TorchGRUCell
