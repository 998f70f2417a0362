"""Layers that run a cell along a sequence."""

import dataclasses
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from .. import kernels
from ..activation_functions import tanh
from ..arrays import Tree
from ..traces.memory import Memory, remembered
from ..trees import in_state
from .base import Activation, Key, Layer
from .calling import compute_dtype
from .cells import (
    Cell,
    CellOptions,
    GRUCell,
    GRUv3Cell,
    LSTMCell,
    RNNCell,
    batch_state,
    initialstates,
    split_state,
)
from .padded import Padded, aligned, cleared
from .sizes import NoExample, SizeError, check_input

__all__ = ["GRU", "LSTM", "RNN", "GRUv3", "Recurrence"]


def _where_real(is_real: Any, new: Tree, old: Tree) -> Tree:
    """The state stands still in the padding."""
    return (
        new if is_real is None else jax.tree.map(lambda a, b: jnp.where(aligned(is_real, a), a, b), new, old)
    )


def _run_in_halves(cell: Cell, params: Tree, state: Tree, x: jax.Array, mask: Any) -> tuple[Tree, Any]:
    def step(params: Tree, state: Tree, recurrent: jax.Array, inputs: Tree) -> tuple[Tree, Any]:
        y, new_state = cell.step(params, inputs[0], recurrent, state)
        return _where_real(inputs[1], new_state, state), y

    weight, inputs = params["hidden_weight"], (cell.project(params, x), mask)
    is_by_unit = type(cell) in (LSTMCell, GRUCell) or (
        type(cell) is RNNCell and kernels.is_formula(cell.activation)
    )
    if is_by_unit and (result := kernels.run_cell(cell, weight, state, *inputs)):
        return result
    if kernels.is_tuned(x, weight):
        return kernels.recur(step, weight, params, state, inputs)
    return jax.lax.scan(lambda h, now: step(params, h, jax.tree.leaves(h)[0] @ weight, now), state, inputs)


class Recurrent(Layer):
    """Scans `self.cell` over time. The parameters are the cell's own."""

    def setup(self, key: jax.Array, x: Any) -> Tree:
        cell = self._cell
        if isinstance(x, NoExample):
            return cell.setup(key, x)
        x, _, state, time = self._unpack(x)
        first = np.zeros(x.shape[:time] + x.shape[time + 1 :], x.dtype)
        if isinstance(cell, Cell):
            return cell.setup(key, first)
        return cell.init(key, (first, batch_state(self, self._starter, state, x.shape[:time], None)))

    def apply(self, params: Tree, x: Any, *, training: bool = False, key: Key = None) -> tuple[Any, Tree]:
        x, padded, first, time = self._unpack(x)
        first = batch_state(self, self._starter, first, x.shape[:time], compute_dtype(params))
        mask = None if padded is None else padded.mask.T
        y, state, params = self._scan(params, first, x, time, mask, training, key)
        if padded is not None:
            y = jax.tree.map(lambda y: cleared(Padded(y, padded.lengths)), y)
        elif time and not training:
            y = remembered(y, Memory(lambda fixed, _: fixed[1], self._advance), (params, first), x)
        return ((y, state) if vars(self)["return_state"] else y), params

    def _advance(self, state: Tree, position: Any, fixed: Tree, x: jax.Array) -> tuple[Any, Tree]:
        return self._scan(fixed[0], state, x, 1, None, False, None)[:2]

    def _scan(
        self, params: Tree, state: Tree, x: jax.Array, time: int, mask: Any, training: bool, key: Key
    ) -> tuple[Any, Tree, Tree]:
        """The outputs, the last state and the parameters, from a first state."""
        cell = self._cell
        if not jax.typeof(x).sharding.mesh.empty:
            # A loop's state must be spread over the devices from the start as its input will spread it.
            zeros = jnp.zeros_like(x[(slice(None),) * time + (0,) * (x.ndim - time)], bool)
            state = jax.tree.map(lambda a: a + aligned(zeros, a).astype(a.dtype), state)
        # A subclass that writes its own forward or apply has to be run through it.
        in_halves = isinstance(cell, Cell) and (type(cell).forward, type(cell).apply) == (
            Cell.forward,
            Cell.apply,
        )
        if in_halves:
            check_input(self, x, len(params["input_weight"]), axes=("batch", "time", "features")[1 - time :])
            state, y = _run_in_halves(cell, params, state, jnp.moveaxis(x, time, 0), mask)
        else:
            state, y, params = self._run_whole(params, state, jnp.moveaxis(x, time, 0), mask, training, key)
        return jax.tree.map(lambda y: jnp.moveaxis(y, 0, time), y), state, params

    def _run_whole(
        self, params: Tree, state: Tree, x: jax.Array, mask: Any, training: bool, key: Key
    ) -> tuple[Tree, Any, Tree]:
        """Applies any cell at each step, and carries its running statistics along."""
        statistics = jax.tree.map_with_path(
            lambda p, leaf: leaf if training and in_state(p) else None, params
        )
        if mask is not None and jax.tree.leaves(statistics):
            raise SizeError(
                self, "can't train on Padded input: the padding would enter the cell's statistics"
            )

        def updated(statistics: Tree) -> Tree:
            return jax.tree.map(lambda old, new: old if new is None else new, params, statistics)

        def step(carry: Tree, inputs: Tree) -> tuple[Tree, Any]:
            (state, statistics), (x, is_real, key) = carry, inputs
            (y, new_state), new = self._cell.apply(
                updated(statistics), (x, state), training=training, key=key
            )
            statistics = jax.tree.map(lambda n, old: None if old is None else n, new, statistics)
            return (_where_real(is_real, new_state, state), statistics), y

        keys = None if key is None or not training else jax.random.split(key, len(x))
        (state, statistics), y = jax.lax.scan(step, (state, statistics), (x, mask, keys))
        return state, y, updated(statistics)

    def _unpack(self, x: Any) -> tuple[Any, Padded | None, Tree, int]:
        """The sequences, their `Padded` form if they have one, the given state, and the axis of time."""
        x, state = split_state(self, x)
        if isinstance(x, Padded):
            return x.x, x, state, x.lengths.ndim
        check_input(self, x)
        if x.ndim < 2:
            raise SizeError(self, f"expects the axes (batch, time, features), but got shape {x.shape}")
        return x, None, state, int(x.ndim > 2)

    def initialstates(self) -> Tree:
        return initialstates(self._cell)

    @property
    def _starter(self) -> Any:
        """What gives the first state: the cell, unless a subclass has its own."""
        return self._cell if type(self).initialstates is Recurrent.initialstates else self

    @property
    def _cell(self) -> Any:
        return self.cell  # type: ignore[attr-defined]

    @property
    def keeps_integers(self) -> bool:
        return self._cell.traits.keeps_integers


class Recurrence(Recurrent):
    """Runs any cell along a sequence: `y[:, t], state = cell((x[:, t], state))`.

    The input is `x` of shape `(N, time, in)` or `(time, in)`, or `Padded(x, lengths)`, alone or in a pair
    with the first state. The output is `(N, time, out)`, or `(outputs, state)` with `return_state`.
    A cell of your own maps `(x, state)` to `(output, state)`, and gives one sample's first state from
    `initialstates(self)`.

    >>> class Total(jf.Layer):
    ...     def initialstates(self):
    ...         return jnp.zeros(1)
    ...     def forward(self, params, inputs):
    ...         x, total = inputs
    ...         return total + x, total + x
    >>> jf.Recurrence(Total())({}, [[1.0], [2.0], [3.0]]).tolist()
    [[1.0], [3.0], [6.0]]
    """

    cell: Layer
    _: KW_ONLY
    return_state: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.cell, Layer) or isinstance(self.cell, Recurrent):
            raise TypeError(f"Recurrence takes a cell, such as LSTMCell(4, 3), but got {self.cell!r}")


class _OfCell(Recurrent, CellOptions):  # type: ignore[override]
    """A `Recurrence` that builds its cell from its own arguments."""

    cell_type: ClassVar[type[Cell]]
    _: KW_ONLY
    return_state: bool = False

    @property
    def cell(self) -> Cell:
        """The cell that makes one step, with the same parameters."""
        fields = dataclasses.fields(self.cell_type)  # type: ignore[arg-type]
        return self.cell_type(**{field.name: getattr(self, field.name) for field in fields})


class RNN(_OfCell):
    """`RNNCell` along a sequence, from `(N, time, in)` to `(N, time, out)`. The state is `h`, `(N, out)`.

    `Recurrence` describes the other inputs: one sequence, a first state, and `Padded`.

    >>> model = jf.RNN(4, 3, jf.relu)
    >>> model(model.init(0), np.ones((2, 5, 4))).shape
    (2, 5, 3)
    """

    cell_type: ClassVar[type[Cell]] = RNNCell
    activation: Activation = tanh


class LSTM(_OfCell):
    """`LSTMCell` along a sequence, from `(N, time, in)` to `(N, time, out)`. The state is `(h, c)`.

    `Recurrence` describes the other inputs: one sequence, a first state, and `Padded`.

    >>> model = jf.LSTM(4, 3, return_state=True)
    >>> outputs, (h, c) = model(model.init(0), np.ones((2, 5, 4)))
    >>> outputs.shape, h.shape
    ((2, 5, 3), (2, 3))
    """

    cell_type: ClassVar[type[Cell]] = LSTMCell


class GRU(_OfCell):
    """`GRUCell` along a sequence, from `(N, time, in)` to `(N, time, out)`. The state is `h`, `(N, out)`.

    `Recurrence` describes the other inputs: one sequence, a first state, and `Padded`.

    >>> model = jf.Chain(jf.GRU(4, 3), jf.last_step)
    >>> model(model.init(0), jf.Padded(np.ones((2, 5, 4)), [5, 2])).shape
    (2, 3)
    """

    cell_type: ClassVar[type[Cell]] = GRUCell


class GRUv3(_OfCell):
    """`GRUv3Cell` along a sequence, from `(N, time, in)` to `(N, time, out)`. The state is `h`, `(N, out)`.

    `Recurrence` describes the other inputs: one sequence, a first state, and `Padded`.

    >>> model = jf.GRUv3(4, 3)
    >>> model(model.init(0), np.ones((5, 4))).shape
    (5, 3)
    """

    cell_type: ClassVar[type[Cell]] = GRUv3Cell
