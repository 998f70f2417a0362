"""Writes a graph as loops over flat arrays, for C and for Julia.

Element-wise operations and changes of shape stay expressions until something needs them in memory, so a
product, its bias and its activation share one loop nest. Sums keep the last axis innermost, with an
accumulator for each entry: compilers vectorise that without reordering any addition.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

from .array_rules import identity
from .graph import Graph, Kind, Node, Place, Shape, compact, in_order, scan_parts
from .indices import ZERO, Index, flat, split_axes
from .listing import Language, Listing
from .stepping import Step

Position = Sequence[Index]
# A longer expression is stored, which keeps the lines readable.
_MOST_OPERATIONS = 6


@dataclasses.dataclass(frozen=True)
class Value:
    """An array as the code for any one of its elements."""

    shape: Shape
    kind: Kind
    at: Callable[[Position], str]
    place: Place = ()
    operations: int = 0
    # Where the elements lie in order, if they do.
    memory: tuple[str, Index] | None = None
    # Fills `total` for a position on all axes but the last. `at` holds only after that.
    accumulate: Callable[[Position], None] | None = None
    total_kind: Kind = "float"


class Function:
    """Has a method for each `op`, from the node and its inputs' values to its own value."""

    def __init__(self, language: Language) -> None:
        self.language, self.listing = language, Listing(language)
        self._results: set[tuple[Node, int]] = set()

    def write(self, step: Step, arguments: Sequence[str]) -> list[str]:
        """The lines that compute `y` from `x`, and bring `state` up to date."""
        state = self._ports("state", step.state)
        sources = zip(self._ports("x", step.inputs) + state, step.inputs + step.state)
        graph = Graph(step.inputs + step.state, step.outputs + step.next_state)
        results = self._run(graph, [self._convert(port, node.kind) for port, node in sources])
        results = [self._convert(value, "float") for value in results]
        for port, value in zip(self._ports("y", step.outputs), results):
            self._copy(value, port)
        self._replace(state, results[len(step.outputs) :])
        return self.listing.finish(arguments)

    def write_reset(self, step: Step) -> list[str]:
        for port, node in zip(self._ports("state", step.state), step.start):
            self._copy(self._convert(self.constant(node), "float"), port)
        return self.listing.finish(["state"])

    def _ports(self, array: str, nodes: Sequence[Node]) -> list[Value]:
        offsets = [sum(node.size for node in nodes[:i]) for i in range(len(nodes))]
        return [self._in_memory(array, ZERO + start, n.shape, "float") for start, n in zip(offsets, nodes)]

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
                values[node] = self._settled(values[node])
        return [values.get(node) or self.constant(node) for node in graph.outputs]

    def _in_memory(self, array: str, start: Index, shape: Shape, kind: Kind) -> Value:
        at = lambda position: self.language.element(array, start + flat(position, shape))
        return Value(shape, kind, at, memory=(array, start))

    def _new(self, shape: Shape, kind: Kind) -> Value:
        return self._in_memory(self.listing.scratch(kind, math.prod(shape)), ZERO, shape, kind)

    def _copy(self, x: Value, target: Value, offsets: Sequence[int] = ()) -> None:
        def assign(position: Position) -> None:
            moved = [index + offset for index, offset in zip(position, offsets)] if offsets else position
            self.listing.assign(target.at(moved), x.at(position))

        if not math.prod(x.shape):
            return
        self.listing.heading(x.place)
        if x.accumulate is None:
            with self.listing.loops(x.shape) as position:
                assign(position)
            return
        with self.listing.block(self.language.scope):
            self.listing.local("total", x.total_kind, math.prod(x.shape[-1:]))
            with self.listing.loops(x.shape[:-1]) as outer:
                x.accumulate(outer)
                with self.listing.loops(x.shape[-1:]) as last:
                    assign([*outer, *last])

    def _stored(self, x: Value) -> Value:
        target = self._new(x.shape, x.kind)
        self._copy(x, target)
        return target

    def _settled(self, x: Value) -> Value:
        """`x`, such that reading an element computes nothing."""
        return self._stored(x) if x.operations else x

    def _unordered(self, x: Value) -> Value:
        """`x`, such that its elements can be read in any order."""
        return self._stored(x) if x.accumulate else x

    def _replace(self, state: Sequence[Value], new: Sequence[Value]) -> None:
        """Every part of the new state is computed before any of the old one is lost."""
        arrays = {old.memory[0] for old in state if old.memory}
        new = [x if x.memory and x.memory[0] not in arrays else self._stored(x) for x in new]
        for old, value in zip(state, new):
            self._copy(value, old)

    def _view(self, node: Node, x: Value, source: Callable[[Position], Position]) -> Value:
        x = self._unordered(x)
        at = lambda position: x.at(source(position))
        return Value(node.shape, node.kind, at, node.origin.place, x.operations)

    def _total(
        self, node: Node, function: str, over: Shape, term: Callable[..., str], groups: int = 1
    ) -> Value:
        """Folds `term(position, inner, group)` over the positions `inner` of the shape `over`."""
        width, element = math.prod(node.shape[-1:]), self.language.element

        def accumulate(outer: Position) -> None:
            with self.listing.loops((width,)) as (column,):
                start = self.language.number(identity(function, node.kind), node.kind)
                self.listing.assign(element("total", column), start)
            with self.listing.loops((*over, groups, width // groups)) as (*inner, group, member):
                column = flat([group, member], (groups, width // groups))
                total, new = element("total", column), term([*outer, column][: node.ndim], inner, group)
                if function == "add":
                    self.listing.assign(total, new, "+=")
                else:
                    self.listing.assign(total, self.language.apply(function, node.kind, [total, new]))

        at = lambda position: element("total", position[-1] if position else ZERO)
        return Value(node.shape, node.kind, at, node.origin.place, 1, None, accumulate, node.kind)

    def constant(self, node: Node, place: Place = ()) -> Value:
        value = compact(node["value"])
        if value.size <= 1:
            return Value(node.shape, node.kind, lambda _: self.language.number(value.flat[0], node.kind))
        name = self.language.weight(value, node.kind, place)
        stored = self._in_memory(name, ZERO, value.shape, node.kind)
        return stored if value.shape == node.shape else Value(node.shape, node.kind, stored.at)

    def map(self, node: Node, *inputs: Value) -> Value:
        lead = next((x for x in inputs if x.accumulate), inputs[0])
        operands = [x if x is lead else self._unordered(x) for x in inputs]
        at = lambda position: self.language.apply(
            node["function"], inputs[-1].kind, [x.at(position) for x in operands]
        )
        operations = 1 + sum(x.operations for x in operands)
        place = lead.place if lead.accumulate else node.origin.place
        return Value(node.shape, node.kind, at, place, operations, None, lead.accumulate, lead.total_kind)

    def reshape(self, node: Node, x: Value) -> Value:
        groups = split_axes(x.shape, node.shape)
        if groups is None or x.memory or x.accumulate:
            array, start = x.memory or self._stored(x).memory or ("", ZERO)
            return self._in_memory(array, start, node.shape, node.kind)
        return self._view(node, x, lambda position: [flat(position[g], node.shape[g]) for g in groups])

    def transpose(self, node: Node, x: Value) -> Value:
        return self._view(
            node, x, lambda position: [position[node["order"].index(i)] for i in range(node.ndim)]
        )

    def broadcast(self, node: Node, x: Value) -> Value:
        source = lambda position: [index if size > 1 else ZERO for index, size in zip(position, x.shape)]
        return self._view(node, self._settled(x), source)

    def slice(self, node: Node, x: Value) -> Value:
        return self._view(
            node, x, lambda position: [i * r.step + r.start for i, r in zip(position, node["ranges"])]
        )

    def pad(self, node: Node, x: Value) -> Value:
        y, fill = self._new(node.shape, node.kind), self.language.number(node["fill"][()], node.kind)
        self._copy(Value(node.shape, node.kind, lambda _: fill, node.origin.place), y)
        self._copy(x, y, [before for before, _ in node["widths"]])
        return y

    def concatenate(self, node: Node, *parts: Value) -> Value:
        y, offsets = self._new(node.shape, node.kind), [0] * node.ndim
        for part in parts:
            self._copy(part, y, offsets)
            offsets[node["axis"]] += part.shape[node["axis"]]
        return y

    def take(self, node: Node, table: Value, rows: Value) -> Value:
        table, rows, split = self._settled(table), self._settled(rows), len(rows.shape)
        at = lambda position: table.at([Index.of(rows.at(position[:split])), *position[split:]])
        return Value(node.shape, node.kind, at, node.origin.place, 1)

    def reduce(self, node: Node, x: Value) -> Value:
        x, axes = self._unordered(x), node["axes"]

        def term(position: Position, inner: Position, _: Index) -> str:
            kept, folded = iter(position), iter(inner)
            return x.at([next(folded if axis in axes else kept) for axis in range(len(x.shape))])

        return self._total(node, node["function"], tuple(x.shape[axis] for axis in axes), term)

    def matmul(self, node: Node, a: Value, b: Value) -> Value:
        a, b = self._settled(a), self._settled(b)

        def term(position: Position, inner: Position, _: Index) -> str:
            batch = position[: len(b.shape) - 2]
            return f"{a.at([*position[:-1], *inner])} * {b.at([*batch, *inner, position[-1]])}"

        return self._total(node, "add", a.shape[-1:], term)

    def correlate(self, node: Node, x: Value, kernel: Value) -> Value:
        x, kernel = self._settled(x), self._settled(kernel)

        def term(position: Position, inner: Position, group: Index) -> str:
            channel = group * kernel.shape[-2] + inner[-1]
            return (
                f"{x.at([*_in_window(node, position, inner), channel])} * {kernel.at([*inner, position[-1]])}"
            )

        return self._total(node, "add", kernel.shape[:-1], term, node["groups"])

    def pool(self, node: Node, x: Value) -> Value:
        x = self._settled(x)
        term = lambda position, inner, _: x.at([*_in_window(node, position, inner), position[-1]])
        return self._total(node, node["function"], node["window"], term)

    def scan(self, node: Node, *inputs: Value) -> dict[int, Value]:
        fixed, start, sequences = scan_parts(node, inputs)
        fixed, sequences = [self._settled(x) for x in fixed], [self._settled(x) for x in sequences]
        state, body, length = [self._stored(x) for x in start], node["body"], node["length"]
        kept = {i: y for i, y in enumerate(body.outputs) if i >= len(state) and (node, i) in self._results}
        stacks = {i: self._new((length, *y.shape), y.kind) for i, y in kept.items()}
        self.listing.heading(node.origin.place)
        with self.listing.loops((length,)) as (turn,):
            t = turn * -1 + (length - 1) if node["reverse"] else turn
            entries = [_entry(x, t) for x in sequences]
            graph = Graph(body.inputs, (*body.outputs[: len(state)], *kept.values()))
            results = self._run(graph, [*fixed, *state, *entries])
            for stack, value in zip(stacks.values(), results[len(state) :]):
                self._copy(value, _entry(stack, t))
            self._replace(state, results[: len(state)])
        return dict(enumerate(state)) | stacks

    def result(self, node: Node, outputs: dict[int, Value]) -> Value:
        return outputs[node["position"]]


def _entry(x: Value, t: Index) -> Value:
    return Value(x.shape[1:], x.kind, lambda position: x.at([t, *position]))


def _in_window(node: Node, position: Position, inner: Position) -> list[Index]:
    moves = zip(position[1:-1], node["stride"], inner, node["dilation"])
    return [position[0], *(index * stride + offset * gap for index, stride, offset, gap in moves)]
