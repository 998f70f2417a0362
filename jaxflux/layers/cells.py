"""Recurrent cells: one step in time, from `(x, state)` to `(output, state)`."""

from dataclasses import KW_ONLY
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from .. import kernels
from ..activation_functions import sigmoid, tanh
from ..arrays import Tree, filled
from ..initialisers import Initialiser, glorot_uniform
from .base import Activation, Layer, OnFloats
from .sizes import NoExample, Size, SizeError, check_input, check_sizes, input_size

__all__ = ["GRUCell", "GRUv3Cell", "LSTMCell", "RNNCell", "initialstates"]


def initialstates(layer: Any) -> Tree:
    """The state that a cell or a recurrent layer starts from, for one sample: zeros `(out,)`, or two.

    A cell of your own gives it from a method of this name.

    >>> [part.tolist() for part in jf.initialstates(jf.LSTM(4, 2))]
    [[0.0, 0.0], [0.0, 0.0]]
    """
    if not hasattr(layer, "initialstates"):
        raise TypeError(
            f"{layer!r} has no state to start from: define initialstates(self), or pass (x, state)"
        )
    return layer.initialstates()


def split_state(layer: Layer, x: Any) -> tuple[Any, Tree]:
    """An input as `(x, state)`, with None for a state that was left out."""
    if type(x) is not tuple:
        return x, None
    if len(x) != 2:
        raise SizeError(layer, f"expects x or (x, state), but got {len(x)} inputs")
    return x


def batch_state(layer: Layer, cell: Any, state: Tree, batch: tuple[int, ...], dtype: Any) -> Tree:
    """`state`, or else the cell's initial one, checked and with a copy for each sample of the batch."""
    if state is not None and not hasattr(cell, "initialstates"):
        return state
    initial = jax.tree.map(jnp.asarray, initialstates(cell))
    state = initial if state is None else state

    def refuse() -> SizeError:
        wanted = jax.tree.map(lambda start: batch + start.shape, initial)
        return SizeError(
            layer, f"expects a state of shape {wanted}, but got {jax.tree.map(jnp.shape, state)}"
        )

    def spread(start: jax.Array, given: jax.Array) -> jax.Array:
        if given.shape not in (start.shape, batch + start.shape):
            raise refuse()
        is_float = dtype is not None and jnp.issubdtype(start.dtype, jnp.floating)
        return jnp.broadcast_to(given.astype(dtype) if is_float else given, batch + start.shape)

    if jax.tree.structure(state) != jax.tree.structure(initial):  # type: ignore[operator]
        raise refuse()
    return jax.tree.map(spread, initial, state)


class CellOptions(OnFloats):
    """The arguments that a cell and its layer share."""

    in_features: Size
    out_features: int
    _: KW_ONLY
    init_kernel: Initialiser = glorot_uniform
    init_recurrent_kernel: Initialiser = glorot_uniform
    bias: bool = True

    def __post_init__(self) -> None:
        check_sizes(self, "in_features", "out_features")
        if not callable(activation := getattr(self, "activation", tanh)):
            raise TypeError(
                f"{type(self).__name__}: the activation must be a function, but is {activation!r}"
            )


class Cell(CellOptions):
    """A cell in two halves, so that a layer can `project` all steps at once and then `step` through them."""

    gates: ClassVar[int]

    def setup(self, key: jax.Array, x: Any) -> Tree:
        x = x if isinstance(x, NoExample) else split_state(self, x)[0]
        input_key, hidden_key = kernels.split(key)
        width = self.gates * self.out_features
        weight = self.init_kernel(input_key, (input_size(self.in_features, x), width))
        return {
            "input_weight": weight,
            "hidden_weight": self.init_recurrent_kernel(hidden_key, (self.out_features, width)),
        } | ({"bias": filled(width, 0, weight.dtype)} if self.bias else {})

    def forward(self, params: Tree, x: Any) -> tuple[jax.Array, Tree]:
        x, state = split_state(self, x)
        check_input(self, x, len(params["input_weight"]))
        projected = self.project(params, x)
        state = batch_state(self, self, state, x.shape[:-1], projected.dtype)
        return self.step(
            params, projected, kernels.affine(jax.tree.leaves(state)[0], params["hidden_weight"]), state
        )

    def initialstates(self) -> Tree:
        return filled(self.out_features, 0)

    def project(self, params: Tree, x: jax.Array) -> jax.Array:
        """`x @ input_weight + bias`: the input's share of every gate."""
        return kernels.affine(x, params["input_weight"], params["bias"] if self.bias else None)

    def step(
        self, params: Tree, projected: jax.Array, recurrent: jax.Array, state: Tree
    ) -> tuple[jax.Array, Tree]:
        """The output and the next state. `recurrent` is `h @ hidden_weight`."""
        raise NotImplementedError


class RNNCell(Cell):
    """Elman's cell: `h' = activation(x @ input_weight + h @ hidden_weight + bias)`.

    Maps `x` of shape `(N, in)` or `(x, h)` to `(h', h')`, each `(N, out)`. The batch axis may be left out.

    >>> cell = jf.RNNCell(1, 1, jf.relu, bias=False)
    >>> params = {"input_weight": np.array([[2.0]]), "hidden_weight": np.array([[0.5]])}
    >>> cell(params, ([3], [4]))[0].tolist()
    [8.0]
    """

    gates: ClassVar[int] = 1
    activation: Activation = tanh

    def step(
        self, params: Tree, projected: jax.Array, recurrent: jax.Array, state: Tree
    ) -> tuple[jax.Array, Tree]:
        h = self.activation(projected + recurrent)
        return h, h


class LSTMCell(Cell):
    """Long short-term memory. With `i, f, g, o` the quarters of the sum
    `x @ input_weight + h @ hidden_weight + bias`:

        c' = sigmoid(f) * c + sigmoid(i) * tanh(g)
        h' = sigmoid(o) * tanh(c')

    Maps `x` of shape `(N, in)` or `(x, (h, c))` to `(h', (h', c'))`, each `(N, out)`.

    >>> cell = jf.LSTMCell(4, 3)
    >>> output, (h, c) = cell(cell.init(0), np.ones((5, 4)))
    >>> output.shape, c.shape
    ((5, 3), (5, 3))
    """

    gates: ClassVar[int] = 4

    def initialstates(self) -> Tree:
        return super().initialstates(), super().initialstates()

    def step(
        self, params: Tree, projected: jax.Array, recurrent: jax.Array, state: Tree
    ) -> tuple[jax.Array, Tree]:
        i, f, g, o = jnp.split(projected + recurrent, 4, axis=-1)
        c = sigmoid(f) * state[1] + sigmoid(i) * tanh(g)
        h = sigmoid(o) * tanh(c)
        return h, (h, c)


class GRUCell(Cell):
    """A gated recurrent unit. With `xr, xz, xn` the thirds of `x @ input_weight + bias`, and `hr, hz, hn`
    those of `h @ hidden_weight`:

        r, z = sigmoid(xr + hr), sigmoid(xz + hz)
        h' = (1 - z) * tanh(xn + r * hn) + z * h

    Maps `x` of shape `(N, in)` or `(x, h)` to `(h', h')`, each `(N, out)`.

    >>> cell = jf.GRUCell(4, 3)
    >>> cell(cell.init(0), np.ones((5, 4)))[0].shape
    (5, 3)
    """

    gates: ClassVar[int] = 3

    def step(
        self, params: Tree, projected: jax.Array, recurrent: jax.Array, state: Tree
    ) -> tuple[jax.Array, Tree]:
        xr, xz, xn = jnp.split(projected, 3, axis=-1)
        hr, hz, hn = jnp.split(recurrent, 3, axis=-1)
        reset, update = sigmoid(xr + hr), sigmoid(xz + hz)
        h = (1 - update) * tanh(xn + reset * hn) + update * state
        return h, h


class GRUv3Cell(Cell):
    """`GRUCell` with the reset gate before the product, as in version 3 of the GRU paper:

        h' = (1 - z) * tanh(xn + (r * h) @ candidate_weight) + z * h

    `candidate_weight` is `(out, out)`. As in Flux, the last third of `hidden_weight` is unused.

    >>> jf.GRUv3Cell(4, 3).init(0)["candidate_weight"].shape
    (3, 3)
    """

    gates: ClassVar[int] = 3

    def setup(self, key: jax.Array, x: Any) -> Tree:
        key, candidate_key = kernels.split(key)
        weight = self.init_recurrent_kernel(candidate_key, (self.out_features, self.out_features))
        return super().setup(key, x) | {"candidate_weight": weight}

    def step(
        self, params: Tree, projected: jax.Array, recurrent: jax.Array, state: Tree
    ) -> tuple[jax.Array, Tree]:
        xr, xz, xn = jnp.split(projected, 3, axis=-1)
        hr, hz, _ = jnp.split(recurrent, 3, axis=-1)
        reset, update = sigmoid(xr + hr), sigmoid(xz + hz)
        h = (1 - update) * tanh(xn + (reset * state) @ params["candidate_weight"]) + update * state
        return h, h
