"""SymPy expressions: the graph, evaluated on symbols."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
import sympy

from ..arrays import Tree
from .formula_functions import FUNCTIONS
from .graph.evaluation import Evaluator
from .graph.nodes import ExportError, Graph, Node, compact, in_order, scan_parts
from .names import port_names
from .ports import Given, code_names, ports_of
from .tracing.program import Program
from .tracing.stepping import Step

MAX_TERMS = 100_000


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        return sympy.true if value else sympy.false
    return sympy.Integer(int(value)) if abs(value) < 2**24 and value == int(value) else sympy.Float(value)


def _each(function: Callable[..., Any], *arrays: np.ndarray) -> np.ndarray:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


class _Formulas(Evaluator):
    """Where a node is among `named`, its entries become new symbols, which `definitions` lists."""

    functions = {name: functools.partial(_each, function) for name, function in FUNCTIONS.items()}

    def __init__(self, named: Collection[Node], symbols: Iterator[Any]) -> None:
        self._named, self._symbols = named, symbols
        self.definitions: list[tuple[Any, Any]] = []

    def compute(self, node: Node, inputs: Sequence[Any]) -> Any:
        value = super().compute(node, inputs)
        return _each(self._define, value) if node in self._named else value

    def _define(self, expression: Any) -> Any:
        if expression.is_Atom:
            return expression
        self.definitions.append((next(self._symbols), expression))
        return self.definitions[-1][0]

    def constant(self, node: Node) -> Any:
        return np.broadcast_to(_each(_number, compact(node["value"])), node.shape)

    def pad(self, node: Node, x: np.ndarray) -> Any:
        return _each(sympy.sympify, super().pad(node, x))

    def take(self, node: Node, table: np.ndarray, rows: np.ndarray) -> Any:
        return table[rows.astype(int)]

    def fold(self, function: str, x: np.ndarray, axes: tuple[int, ...]) -> Any:
        x = np.moveaxis(x, axes, range(len(axes)))
        return _each_of_many(FUNCTIONS[function], x.reshape(-1, *x.shape[len(axes) :]))

    def matmul(self, node: Node, a: np.ndarray, b: np.ndarray) -> Any:
        products = a[..., None] * (b if b.ndim == 2 else b[..., None, :, :])
        return self.fold("add", products, (products.ndim - 2,))


def _each_of_many(function: Callable[..., Any], x: np.ndarray) -> np.ndarray:
    """`function(*x[:, i])` for each `i`. One call with all terms is linear, where pair by pair is not."""
    result = np.empty(x.shape[1:], object)
    for position in np.ndindex(result.shape):
        result[position] = function(*x[(slice(None), *position)])
    return result


def _fan_in(node: Node) -> int:
    """How many entries of each input go into one entry of `node`."""
    if node.op == "reduce":
        return node.inputs[0].size // node.size
    if node.op == "matmul":
        return node.inputs[0].shape[-1]
    if node.op == "correlate":
        return math.prod(node.inputs[1].shape[:-1])
    return math.prod(node["window"]) if node.op == "pool" else 1


def _count_terms(graph: Graph, inputs: Sequence[int], named: Collection[Node]) -> tuple[list[int], int]:
    """The numbers and symbols in one entry of each output, and in all definitions together."""
    terms: dict[Node, Any] = dict(zip(graph.inputs, inputs))
    defined = 0
    for node in in_order(graph.outputs):
        sources = [terms[source] for source in node.inputs]
        if node.op == "scan":
            fixed, state, sequences = scan_parts(node, sources)
            for _ in range(node["length"]):
                terms[node], more = _count_terms(node["body"], [*fixed, *state, *sequences], named)
                state, defined = terms[node][: len(state)], defined + more
        elif node.op == "result":
            terms[node] = sources[0][node["position"]]
        elif node.op != "input":
            terms[node] = max(sources) if node.op == "concatenate" else _fan_in(node) * sum(sources) or 1
        if node in named and terms[node] > 1:
            terms[node], defined = 1, defined + terms[node] * node.size
    return [terms[node] for node in graph.outputs], defined


def _all_nodes(graph: Graph) -> Iterator[Node]:
    for node in in_order(graph.outputs):
        yield node
        if node.op == "scan":
            yield from _all_nodes(node["body"])


def _worth_naming(program: Program) -> set[Node]:
    """Each layer's output, each state, and whatever else would be written out more than once."""
    named, seen = set(program.sample.layers.values()) - set(program.graph.outputs), set()
    for node in _all_nodes(program.graph):
        repeats = node.op in ("matmul", "correlate", "broadcast", "scan")
        named |= {source for source in node.inputs if repeats or source in seen}
        named |= set(node["body"].outputs if node.op == "scan" else ())
        seen |= set(node.inputs)
    return {node for node in named if node.kind == "float" and node.op not in ("scan", "input", "constant")}


def _symbol_names(program: Program, given: Given) -> list[str]:
    form = Step(*program.graph)
    ports, _ = ports_of(program, form)
    if given is None and not (program.model._columns or any(port.entry for port in ports)):
        return port_names(None, len(ports), "inputs", "x")
    # Symbols have no order, so the data's own names may come in any.
    if isinstance(given, list | tuple) and sorted(map(str, given)) == sorted(port.name for port in ports):
        is_named = all(port.entry or port.column.name for port in ports)
        given = [port.name for port in ports] if is_named else given
    return code_names(ports_of(program, form, given)[0], given, "the symbol", "SymPy", ())


def to_sympy(
    model: Any,
    params: Tree,
    example: Any,
    *,
    inputs: Given = None,
    layered: bool = False,
    max_terms: int = MAX_TERMS,
) -> Any:
    """One sample's outputs as a column `sympy.Matrix` over the symbols `x1`, `x2`, ..., or those in `inputs`.

    A model that starts with a layer that was fitted to a frame has the columns' names as its symbols, and one
    that takes a dict has its keys.

    With `layered=True` it gives `(definitions, outputs)`, as `sympy.cse` does: a list of
    `(symbol, expression)` for the values `h1`, `h2`, ... inside the model, and the outputs in terms of them.
    That form grows with the number of operations, and the single expression with the product of the layers'
    widths. A result of more than `max_terms` numbers and symbols is refused before any of it is built.

    >>> params = {"weight": np.array([[2.0], [-0.5]]), "bias": np.array([1.0])}
    >>> jf.export.to_sympy(jf.Dense(2, 1, jf.tanh), params, np.zeros((1, 2)))
    Matrix([[tanh(2*x1 - 0.5*x2 + 1)]])
    """
    program = Program(model, params, example)
    graph = program.graph
    for node in _all_nodes(graph):
        indexes = node.op == "take" and node.inputs[1].op != "constant"
        if indexes or (node.op == "map" and node["function"] not in FUNCTIONS):
            raise node.origin.refusal("to SymPy")
    names = _symbol_names(program, inputs)

    named = _worth_naming(program) if layered else set()
    per_entry, defined = _count_terms(graph, [1] * len(graph.inputs), named)
    terms = defined + sum(count * node.size for count, node in zip(per_entry, graph.outputs))
    if terms > max_terms:
        remedy = "Raise max_terms, or export code" if layered else "Pass layered=True for a formula a layer"
        size = f"{terms:,}" if terms < 10**9 else "over a billion"
        raise ExportError(f"the formula would have {size} terms, and max_terms is {max_terms:,}. {remedy}")

    symbols, arrays = map(sympy.Symbol, names), []
    for node in graph.inputs:
        array = np.array(list(itertools.islice(symbols, node.size)), object).reshape(node.shape)
        arrays.append(_each(lambda x: sympy.Ne(x, 0), array) if node.kind == "bool" else array)
    formulas = _Formulas(named, sympy.numbered_symbols("h", start=1, exclude=list(map(sympy.Symbol, names))))
    entries = [
        FUNCTIONS["select"](entry, 1, 0) if node.kind == "bool" else entry
        for node, array in zip(graph.outputs, formulas.run(graph, arrays))
        for entry in array.flat
    ]
    return (formulas.definitions, sympy.Matrix(entries)) if layered else sympy.Matrix(entries)
