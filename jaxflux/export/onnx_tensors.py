"""An ONNX graph in the making: its nodes, its weights, and tensors that have a batch axis in front."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import helper, numpy_helper

from .graph.nodes import Kind, Node, Shape, compact


class Tensor(NamedTuple):
    """A value of the shape `(batch, *shape)`. Its node may group the same entries otherwise."""

    name: str
    shape: Shape


class Builder:
    """The body of a loop has a builder of its own, which shares the names and weights of `outer`."""

    def __init__(self, real: np.dtype, first_input: str, outer: Builder | None = None) -> None:
        self.real, self.first_input = real, first_input
        self._numbers: Iterator[int] = outer._numbers if outer else itertools.count(1)
        self.weights: dict[Any, Any] = outer.weights if outer else {}
        # The names of the inputs and outputs, which no other tensor may have.
        self.taken: set[str] = outer.taken if outer else set()
        self.tensors: dict[Node, Any] = {}
        self.nodes: list[Any] = []

    def dtype(self, kind: Kind) -> np.dtype:
        return np.dtype({"float": self.real.name, "int": "int64", "bool": "bool"}[kind])

    def new_name(self, stem: str) -> str:
        return next(name for n in self._numbers if (name := f"{stem.lower()}_{n}") not in self.taken)

    def emit(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = self.new_name(operator)
        self.nodes.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def weight(self, value: Any, kind: Kind = "int") -> str:
        array = np.asarray(value, self.dtype(kind))
        key = (kind, array.shape, array.tobytes())
        if key not in self.weights:
            self.weights[key] = numpy_helper.from_array(array, self.new_name("constant"))
        return self.weights[key].name

    def cast(self, name: str, dtype: np.dtype) -> str:
        return self.emit("Cast", name, to=helper.np_dtype_to_tensor_dtype(dtype))

    def batched(self, node: Node, shape: Shape) -> str:
        """The node as `(batch, *shape)`."""
        if node.op == "constant":
            value = compact(node["value"].reshape(shape))
            return self._expand(self.weight(value, node.kind), shape)
        name, held = self.tensors[node]
        return name if held == shape else self.emit("Reshape", name, self.weight([0, *shape]))

    def operand(self, node: Node, shape: Shape) -> str:
        """The node as something that broadcasts to `(batch, *shape)`."""
        if node.op == "constant":
            value = compact(node["value"].reshape(shape))
            return self.weight(value.reshape(list(itertools.dropwhile((1).__eq__, value.shape))), node.kind)
        return self.batched(node, shape)

    def _expand(self, name: str, shape: Shape) -> str:
        batch = self.emit("Shape", self.first_input, end=1)
        return self.emit(
            "Expand", name, self.emit("Concat", batch, self.weight(shape), axis=0) if shape else batch
        )

    def declared(self, name: str, kind: Kind | np.dtype, shape: Shape) -> Any:
        dtype = kind if isinstance(kind, np.dtype) else self.dtype(kind)
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), ["batch", *shape])


def names_read(node: Any) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from names_read(inner)


def needed(nodes: Sequence[Any], outputs: Sequence[str]) -> list[Any]:
    """`nodes` without those that an operator has made needless by doing their work itself."""
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.output):
            kept.append(node)
            wanted.update(names_read(node))
    return kept[::-1]
