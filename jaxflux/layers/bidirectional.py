"""Two recurrent layers that read a sequence in opposite directions."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any, Self

import jax
import jax.numpy as jnp

from ..arrays import Tree
from .base import Layer
from .cells import initialstates, split_state
from .connections import as_connection, connect, connection_child, vcat
from .nesting import Container, Name
from .padded import Padded, aligned
from .recurrent import Recurrent
from .sizes import SizeError

__all__ = ["Bidirectional"]


class Bidirectional(Container):
    """`connection(layer(x), reverse(backward(reverse(x))))`: each step's output sees the whole sequence.

    `backward` is by default a second `layer`, with weights of its own. The parameters are
    `{"forward": ..., "backward": ...}`. With `vcat`, `(N, time, in)` gives `(N, time, 2 * out)`. A `Padded`
    sequence is read backwards from its last real step. The state is a pair, with an entry a direction.

    >>> model = jf.Bidirectional(jf.GRU(4, 3))
    >>> params = model.init(0)
    >>> list(params), model(params, jf.Padded(np.ones((2, 5, 4)), [5, 2])).shape
    (['forward', 'backward'], (2, 5, 6))
    """

    layer: Layer
    backward: Layer | None = None
    _: KW_ONLY
    connection: Any = vcat

    def __post_init__(self) -> None:
        self.connection = as_connection(self.connection)
        if self.backward == self.layer:
            self.backward = None
        directions = [self.layer] if self.backward is None else [self.layer, self.backward]
        for layer in directions:
            if not isinstance(layer, Recurrent):
                raise TypeError(
                    "Bidirectional takes a recurrent layer, such as LSTM(4, 3) or Recurrence(cell), "
                    f"but got {layer!r}"
                )
        if len({vars(layer)["return_state"] for layer in directions}) > 1:
            raise ValueError("Bidirectional: give return_state=True to both directions or to neither")

    def children(self) -> dict[Any, Layer]:
        directions: dict[Any, Layer] = {"forward": self.layer, "backward": self.backward or self.layer}
        return directions | connection_child(self.connection, "connection")

    def _with_children(self, children: dict[Any, Layer]) -> Self:
        forward, backward, *connection = (child._as_written for child in children.values())
        checked = Bidirectional(forward, backward, connection=next(iter(connection), self.connection))
        return self._with_fields(**vars(checked)["_fields"])

    def initialstates(self) -> Tree:
        return initialstates(self.layer), initialstates(self.backward or self.layer)

    def entries(self, x: Any) -> list[tuple[Name, Any]]:
        x, states = split_state(self, x)
        if states is None:
            return [("forward", x), ("backward", x)]
        if type(states) is not tuple or len(states) != 2:
            shapes = jax.tree.map(jnp.shape, states)
            raise SizeError(self, f"expects a pair of states, (forward, backward), but got shape {shapes}")
        return [("forward", (x, states[0])), ("backward", (x, states[1]))]

    def wire(self, run: Callable[[Name, Any], Any], x: Any) -> Any:
        (_, first), (_, second) = self.entries(x)
        forward = run("forward", first)
        sequences, state = split_state(self, second)
        backward = run("backward", _reversed(sequences) if state is None else (_reversed(sequences), state))
        if not vars(self.layer)["return_state"]:
            return connect(self, run, [forward, _reversed(backward, sequences)])
        outputs = connect(self, run, [forward[0], _reversed(backward[0], sequences)])
        return outputs, (forward[1], backward[1])


def _reversed(sequences: Any, like: Any = None) -> Any:
    """Each sequence's real steps in reverse order. `like` is the input, where these are a cell's outputs."""
    like = sequences if like is None else like

    def reverse(x: Any) -> Any:
        if not isinstance(x, Padded):
            return jnp.flip(x, int(like.ndim > 2))
        time = x.lengths.ndim
        count = x.x.shape[time]
        steps = jnp.broadcast_to(jnp.arange(count), x.x.shape[: time + 1])
        lengths = jnp.minimum(x.lengths, count)[..., None]
        sources = jnp.where(steps < lengths, lengths - 1 - steps, steps)
        return Padded(jnp.take_along_axis(x.x, aligned(sources, x.x), time), x.lengths)

    return jax.tree.map(reverse, sequences, is_leaf=lambda node: isinstance(node, Padded))
