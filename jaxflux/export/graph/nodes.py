"""The shared form that every target prints: a graph of a dozen kinds of array operation.

| `op`          | inputs          | meaning                                                                |
| ------------- | --------------- | ---------------------------------------------------------------------- |
| `input`       |                 |                                                                        |
| `constant`    |                 | `value`; a broadcast axis has stride zero and takes no space           |
| `map`         | 1 to 3, alike   | `function`, element by element                                         |
| `reshape`, `transpose`, `broadcast`, `slice`, `pad`, `concatenate`: as in NumPy                          |
| `take`        | table, rows     | `table[rows]`, with every row in range                                 |
| `reduce`      | x               | `function` (add, mul, max or min) over `axes`                          |
| `matmul`      | a, b            | `a @ b`, where `b` is a matrix or has the leading axes of `a`          |
| `correlate`   | x, kernel       | `(n, *space, in)` with `(*window, in // groups, out)`, unpadded        |
| `pool`        | x               | `function` over each window of `(n, *space, channels)`, unpadded       |
| `scan`        | fixed, state, x | runs `body` along the first axis; a `result` picks one of its outputs  |
"""

import contextvars
import dataclasses
import math
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

from ...layers.sizes import describe_place

Shape = tuple[int, ...]
Kind = Literal["float", "int", "bool"]
# The (name, title) of each layer on the way from the model down to one of its parts.
Place = tuple[tuple[str, str], ...]


class ExportError(ValueError):
    """The model holds something that the target can't express. The message names it, and its layer.

    >>> model = jf.Chain(jf.Dense(2, 3), jnp.sort)
    >>> try:
    ...     jf.export.to_sympy(model, model.init(0), np.zeros((1, 2)))
    ... except jf.export.ExportError as error:
    ...     print(error)
    the operation `sort` in sort at model[1] can't be exported
    """


def describe(place: Place) -> str:
    """A layer as messages name it: `Dense at model[1][0]`."""
    if not place:
        return "the model"
    names = tuple(int(name) if name.isdecimal() else name for name, _ in place)
    return f"{place[-1][1]} at {describe_place(names)}"


class Origin(NamedTuple):
    """The JAX operation that a node came from, and the layer that used it."""

    operation: str = ""
    place: Place = ()

    def refusal(self, detail: str = "") -> ExportError:
        where = f"the operation `{self.operation}` in {describe(self.place)}"
        return ExportError(f"{where} can't be exported {detail}".strip())


current_origin = contextvars.ContextVar("origin", default=Origin())  # noqa: B039


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One array. `node["axes"]` reads an option."""

    op: str
    inputs: tuple[Node, ...]
    shape: Shape
    kind: Kind
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    origin: Origin = dataclasses.field(default_factory=current_origin.get)

    def __getitem__(self, option: str) -> Any:
        return self.options[option]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def applies(self, function: str) -> bool:
        return self.op == "map" and self["function"] == function

    def is_all(self, number: float) -> bool:
        return self.op == "constant" and bool(np.all(compact(self["value"]) == number))


class Graph(NamedTuple):
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]


def in_order(outputs: Iterable[Node]) -> list[Node]:
    """The nodes that `outputs` need, each after its inputs. All others are dead code."""
    done: dict[Node, None] = {}
    stack = list(outputs)[::-1]
    while stack:
        if waiting := [node for node in stack[-1].inputs if node not in done]:
            stack += waiting[::-1]
        else:
            done[stack.pop()] = None
    return list(done)


def scan_parts(scan: Node, values: Any) -> tuple[Any, Any, Any]:
    """`values`, one for each input of `scan`, as the fixed ones, the state and the sequences."""
    first, last = scan["fixed"], scan["fixed"] + scan["states"]
    return values[:first], values[first:last], values[last:]


def is_plain(dtype: Any) -> bool:
    """Whether the targets have this type. Shorter ones round or wrap in ways that theirs would not."""
    return str(dtype) in ("float32", "float64", "int32", "int64", "bool")


def kind_of(dtype: Any) -> Kind:
    if dtype == np.bool_:
        return "bool"
    if jnp.issubdtype(dtype, jnp.floating):
        return "float"
    if jnp.issubdtype(dtype, jnp.integer):
        return "int"
    raise current_origin.get().refusal(f"with values of type {dtype}")


def compact(value: np.ndarray) -> np.ndarray:
    """`value` with each broadcast axis cut back to one entry."""
    return value[(..., *(slice(None) if stride else slice(1) for stride in value.strides))]
