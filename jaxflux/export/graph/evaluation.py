"""What each operation of the graph means, in NumPy. It folds constants, checks models and builds formulas."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .nodes import Graph, Node, compact, in_order, scan_parts

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(np, name)
        for name in (
            *("abs", "sign", "floor", "ceil", "rint", "fmod", "sqrt", "pow", "exp", "expm1", "log", "log1p"),
            *("sin", "cos", "tan", "asin", "acos", "atan", "atan2"),
            *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
        )
    },
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "max": np.maximum,
    "min": np.minimum,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "select": np.where,
    "erf": np.vectorize(math.erf, otypes=[float]),
    "erfc": np.vectorize(math.erfc, otypes=[float]),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "quotient": lambda a, b: (a - np.fmod(a, b)) // b,
    "to_int": lambda x: x.astype(np.int64),
    "to_float": lambda x: x.astype(np.float64),
}


class Evaluator:
    """Has a method for each `op`, from the node and its inputs' values to its own value."""

    functions = FUNCTIONS

    def run(self, graph: Graph, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        values = dict(zip(graph.inputs, inputs, strict=True))
        for node in in_order(graph.outputs):
            if node not in values:
                values[node] = self.compute(node, [values[source] for source in node.inputs])
        return [values[node] for node in graph.outputs]

    def compute(self, node: Node, inputs: Sequence[Any]) -> Any:
        with np.errstate(all="ignore"):
            value = getattr(self, node.op)(node, *inputs)
        return value if node.op == "scan" else np.asarray(value)

    def constant(self, node: Node) -> Any:
        return node["value"]

    def map(self, node: Node, *inputs: np.ndarray) -> Any:
        return np.broadcast_to(self.functions[node["function"]](*map(compact, inputs)), node.shape)

    def reshape(self, node: Node, x: np.ndarray) -> Any:
        return x.reshape(node.shape)

    def transpose(self, node: Node, x: np.ndarray) -> Any:
        return x.transpose(node["order"])

    def broadcast(self, node: Node, x: np.ndarray) -> Any:
        return np.broadcast_to(x, node.shape)

    def slice(self, node: Node, x: np.ndarray) -> Any:
        return x[tuple(slice(r.start, None if r.stop < 0 else r.stop, r.step) for r in node["ranges"])]

    def pad(self, node: Node, x: np.ndarray) -> Any:
        return np.pad(x, node["widths"], constant_values=node["fill"].item())

    def concatenate(self, node: Node, *parts: np.ndarray) -> Any:
        return np.concatenate(parts, node["axis"])

    def take(self, node: Node, table: np.ndarray, rows: np.ndarray) -> Any:
        return table[rows]

    def reduce(self, node: Node, x: np.ndarray) -> Any:
        return self.fold(node["function"], x, node["axes"])

    def matmul(self, node: Node, a: np.ndarray, b: np.ndarray) -> Any:
        return a @ b

    def correlate(self, node: Node, x: np.ndarray, kernel: np.ndarray) -> Any:
        windows, groups = _windows(node, x), node["groups"]

        def share(offset: tuple[int, ...]) -> np.ndarray:
            pairs = zip(np.split(windows[offset], groups, -1), np.split(kernel[offset], groups, -1))
            return np.concatenate([self.matmul(node, a, b) for a, b in pairs], -1)

        return sum(map(share, np.ndindex(node["window"])))

    def pool(self, node: Node, x: np.ndarray) -> Any:
        return self.fold(node["function"], _windows(node, x), tuple(range(x.ndim - 2)))

    def scan(self, node: Node, *inputs: np.ndarray) -> Any:
        fixed, state, sequences = scan_parts(node, inputs)
        steps: list[Any] = [None] * node["length"]
        for t in range(node["length"])[:: -1 if node["reverse"] else 1]:
            outputs = self.run(node["body"], [*fixed, *state, *(x[t, ...] for x in sequences)])
            state, steps[t] = outputs[: len(state)], outputs[len(state) :]
        return [*state, *map(np.stack, zip(*steps))]

    def result(self, node: Node, outputs: list[np.ndarray]) -> Any:
        return outputs[node["position"]]

    def fold(self, function: str, x: np.ndarray, axes: tuple[int, ...]) -> Any:
        return self.functions[function].reduce(x, axes)  # type: ignore[attr-defined]


def _windows(node: Node, x: np.ndarray) -> np.ndarray:
    """`(*window, n, *space, channels)`, as a view of `x`."""
    spans = [(size - 1) * gap + 1 for size, gap in zip(node["window"], node["dilation"])]
    view = sliding_window_view(x, spans, tuple(range(1, x.ndim - 1)))  # type: ignore[call-overload]
    view = np.moveaxis(view, range(x.ndim, view.ndim), range(len(spans)))
    return view[tuple(slice(None, None, step) for step in (*node["dilation"], 1, *node["stride"]))]
