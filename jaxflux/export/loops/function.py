"""Writes a graph as loops over flat arrays, for C and for Julia."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from ..graph.nodes import Graph, Kind, Node, Place, compact, in_order, scan_parts
from ..tracing.stepping import Step
from .elements import Position, Value, Writer
from .indices import ZERO, Index, flat, split_axes
from .listing import Language

# A longer expression is stored, which keeps the lines readable.
_MOST_OPERATIONS = 6


class Function(Writer):
    """Has a method for each `op`, from the node and its inputs' values to its own value."""

    def __init__(self, language: Language) -> None:
        super().__init__(language)
        self._results: set[tuple[Node, int]] = set()

    def write(self, step: Step, arguments: Sequence[str]) -> list[str]:
        """The lines that compute `y` from `x`, and bring `state` up to date."""
        state = self._ports("state", step.state)
        sources = zip(self._ports("x", step.inputs) + state, step.inputs + step.state)
        graph = Graph(step.inputs + step.state, step.outputs + step.next_state)
        results = self._run(graph, [self._convert(port, node.kind) for port, node in sources])
        results = [self._convert(value, "float") for value in results]
        for port, value in zip(self._ports("y", step.outputs), results):
            self.copy(value, port)
        self.replace(state, results[len(step.outputs) :])
        return self.listing.finish(arguments)

    def write_reset(self, step: Step) -> list[str]:
        for port, node in zip(self._ports("state", step.state), step.start):
            self.copy(self._convert(self.constant(node), "float"), port)
        return self.listing.finish(["state"])

    def _ports(self, array: str, nodes: Sequence[Node]) -> list[Value]:
        offsets = [sum(node.size for node in nodes[:i]) for i in range(len(nodes))]
        return [self.in_memory(array, ZERO + start, n.shape, "float") for start, n in zip(offsets, nodes)]

    def _convert(self, x: Value, kind: Kind) -> Value:
        if x.kind == kind:
            return x
        at = lambda position: self.language.apply(f"to_{kind}", x.kind, [x.at(position)])
        return dataclasses.replace(x, kind=kind, at=at, memory=None, operations=x.operations + 1)

    def _run(self, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
        nodes = in_order(graph.outputs)
        self._results |= {(node.inputs[0], node["position"]) for node in nodes if node.op == "result"}
        uses = collections.Counter([*graph.outputs, *(source for node in nodes for source in node.inputs)])
        values: dict[Node, Any] = dict(zip(graph.inputs, inputs, strict=True))
        for node in nodes:
            if node.op not in ("input", "constant"):
                operands = [values.get(x) or self.constant(x, node.origin.place) for x in node.inputs]
                values[node] = getattr(self, node.op)(node, *operands)
            if node.op not in ("scan", "constant") and (
                uses[node] > 1 or values[node].operations > _MOST_OPERATIONS
            ):
                values[node] = self.settled(values[node])
        return [values.get(node) or self.constant(node) for node in graph.outputs]

    def _view(self, node: Node, x: Value, source: Callable[[Position], Position]) -> Value:
        x = self.unordered(x)
        at = lambda position: x.at(source(position))
        return Value(node.shape, node.kind, at, node.origin.place, x.operations)

    def constant(self, node: Node, place: Place = ()) -> Value:
        value = compact(node["value"])
        if value.size <= 1:
            return Value(node.shape, node.kind, lambda _: self.language.number(value.flat[0], node.kind))
        name = self.language.weight(value, node.kind, place)
        stored = self.in_memory(name, ZERO, value.shape, node.kind)
        return stored if value.shape == node.shape else Value(node.shape, node.kind, stored.at)

    def map(self, node: Node, *inputs: Value) -> Value:
        if node["function"] in ("max", "min") and node.inputs[1].op == "constant":
            # With the constant first, the compiler drops the test for NaN.
            inputs = inputs[::-1]
        lead = next((x for x in inputs if x.totals), inputs[0])
        operands = [x if x is lead else self.unordered(x) for x in inputs]
        at = lambda position: self.language.apply(
            node["function"], inputs[-1].kind, [x.at(position) for x in operands]
        )
        operations = 1 + sum(x.operations for x in operands)
        place = lead.place if lead.totals else node.origin.place
        return Value(node.shape, node.kind, at, place, operations, None, lead.totals)

    def reshape(self, node: Node, x: Value) -> Value:
        groups = split_axes(x.shape, node.shape)
        if groups is None or x.memory or x.totals:
            array, start = x.memory or self.stored(x).memory or ("", ZERO)
            return self.in_memory(array, start, node.shape, node.kind)
        return self._view(node, x, lambda position: [flat(position[g], node.shape[g]) for g in groups])

    def transpose(self, node: Node, x: Value) -> Value:
        return self._view(
            node, x, lambda position: [position[node["order"].index(i)] for i in range(node.ndim)]
        )

    def broadcast(self, node: Node, x: Value) -> Value:
        source = lambda position: [index if size > 1 else ZERO for index, size in zip(position, x.shape)]
        return self._view(node, self.settled(x), source)

    def slice(self, node: Node, x: Value) -> Value:
        return self._view(
            node, x, lambda position: [i * r.step + r.start for i, r in zip(position, node["ranges"])]
        )

    def pad(self, node: Node, x: Value) -> Value:
        y, fill = self.new(node.shape, node.kind), self.language.number(node["fill"][()], node.kind)
        self.copy(Value(node.shape, node.kind, lambda _: fill, node.origin.place), y)
        self.copy(x, y, [before for before, _ in node["widths"]])
        return y

    def concatenate(self, node: Node, *parts: Value) -> Value:
        y, offsets = self.new(node.shape, node.kind), [0] * node.ndim
        for part in parts:
            self.copy(part, y, offsets)
            offsets[node["axis"]] += part.shape[node["axis"]]
        return y

    def take(self, node: Node, table: Value, rows: Value) -> Value:
        table, rows, split = self.settled(table), self.settled(rows), len(rows.shape)
        at = lambda position: table.at([Index.of(rows.at(position[:split])), *position[split:]])
        return Value(node.shape, node.kind, at, node.origin.place, 1)

    def reduce(self, node: Node, x: Value) -> Value:
        x, axes = self.settled(x), node["axes"]

        def term(position: Position, inner: Position, _: Index) -> str:
            kept, folded = iter(position), iter(inner)
            return x.at([next(folded if axis in axes else kept) for axis in range(len(x.shape))])

        return self.fold(node, tuple(x.shape[axis] for axis in axes), term)

    def matmul(self, node: Node, a: Value, b: Value) -> Value:
        a, b = self.settled(a), self.settled(b)

        def term(position: Position, inner: Position, _: Index) -> str:
            batch = position[: len(b.shape) - 2]
            return f"{a.at([*position[:-1], *inner])} * {b.at([*batch, *inner, position[-1]])}"

        return self.fold(node, a.shape[-1:], term)

    def correlate(self, node: Node, x: Value, kernel: Value) -> Value:
        x, kernel = self.settled(x), self.settled(kernel)

        def term(position: Position, inner: Position, group: Index) -> str:
            channel = group * kernel.shape[-2] + inner[-1]
            return (
                f"{x.at([*_in_window(node, position, inner), channel])} * {kernel.at([*inner, position[-1]])}"
            )

        return self.fold(node, kernel.shape[:-1], term)

    def pool(self, node: Node, x: Value) -> Value:
        x = self.settled(x)
        term = lambda position, inner, _: x.at([*_in_window(node, position, inner), position[-1]])
        return self.fold(node, node["window"], term)

    def scan(self, node: Node, *inputs: Value) -> dict[int, Value]:
        fixed, start, sequences = scan_parts(node, inputs)
        fixed, sequences = [self.settled(x) for x in fixed], [self.settled(x) for x in sequences]
        state, body, length = [self.stored(x) for x in start], node["body"], node["length"]
        kept = {i: y for i, y in enumerate(body.outputs) if i >= len(state) and (node, i) in self._results}
        stacks = {i: self.new((length, *y.shape), y.kind) for i, y in kept.items()}
        self.listing.heading(node.origin.place)
        with self.listing.loops((length,)) as (turn,):
            t = turn * -1 + (length - 1) if node["reverse"] else turn
            entries = [_entry(x, t) for x in sequences]
            graph = Graph(body.inputs, (*body.outputs[: len(state)], *kept.values()))
            results = self._run(graph, [*fixed, *state, *entries])
            for stack, value in zip(stacks.values(), results[len(state) :]):
                self.copy(value, _entry(stack, t))
            self.replace(state, results[: len(state)])
        return dict(enumerate(state)) | stacks

    def result(self, node: Node, outputs: dict[int, Value]) -> Value:
        return outputs[node["position"]]


def _entry(x: Value, t: Index) -> Value:
    return Value(x.shape[1:], x.kind, lambda position: x.at([t, *position]))


def _in_window(node: Node, position: Position, inner: Position) -> list[Index]:
    moves = zip(position[1:-1], node["stride"], inner, node["dilation"])
    return [position[0], *(index * stride + offset * gap for index, stride, offset, gap in moves)]
