"""The parts of a model that takes over another library's weights: calls of layers, and the arrays between."""

import dataclasses
from typing import Any

import jax

from ..arrays import Tree
from ..layers import Layer
from ..layers.nesting import Place, label
from ..layers.sizes import describe_place


@dataclasses.dataclass(eq=False)
class Signal:
    """An array that passes from one layer to another."""

    shape: tuple[int, ...]
    dtype: Any


@dataclasses.dataclass(eq=False)
class Step:
    layer: Layer
    place: Place
    state: Tree  # What the other library holds for the layer.
    params: Tree  # Only the shapes, as `init` gives them.
    x: Tree = None
    y: Tree = None

    @property
    def inputs(self) -> list[Signal]:
        return jax.tree.leaves(self.x)

    @property
    def outputs(self) -> list[Signal]:
        return jax.tree.leaves(self.y)

    @property
    def title(self) -> str:
        return label(self.layer) + (f" at {describe_place(self.place)}" if self.place else "")

    def refusal(self, problem: str) -> ValueError:
        return ValueError(f"{self.title} {problem}")


def signals(arrays: Tree) -> Tree:
    return jax.tree.map(lambda array: Signal(array.shape, array.dtype), arrays)


def as_place(path: tuple[Any, ...]) -> Place:
    """A path in a tree of parameters, as its names and positions."""
    return tuple(getattr(entry, "key", getattr(entry, "idx", getattr(entry, "name", None))) for entry in path)  # type: ignore[misc]
