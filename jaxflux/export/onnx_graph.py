"""Prints the graph of one sample as ONNX operators on a batch: each tensor gets a new first axis."""

import dataclasses
import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ..layers.frames import Route
from .graph.nodes import Graph, Node, Shape, in_order, scan_parts
from .onnx_functions import FUNCTIONS, Value
from .onnx_tensors import Builder, Tensor, names_read, needed
from .ports import entry_name, fresh, ports_of
from .tracing.program import Program
from .tracing.stepping import Step

_OPSET, _IR_VERSION = 19, 9
_SAME_NAME = """add sub mul div neg abs sign floor ceil sqrt pow exp log erf max min and or not
sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"""
_OPERATORS = {
    **{name: name.capitalize() for name in _SAME_NAME.split()},
    "lt": "Less",
    "le": "LessOrEqual",
    "eq": "Equal",
    "select": "Where",
    "rint": "Round",
    "quotient": "Div",
}
_FLOAT32_ONLY = "Conv AveragePool Erf Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh"
_REDUCTIONS = {"add": "ReduceSum", "mul": "ReduceProd", "max": "ReduceMax", "min": "ReduceMin"}


def _skip(*shapes: Shape) -> int:
    """1 where all shapes start with the axis of the single sample, which the batch's axis then replaces."""
    return int(all(shape[:1] == (1,) for shape in shapes))


class _Printer(Builder):
    """Has a method for each `op`, from the node to its tensor."""

    def run(self, graph: Graph) -> None:
        for node in in_order(graph.outputs):
            if node.op not in ("input", "constant"):
                self.tensors[node] = getattr(self, node.op)(node)

    def map(self, node: Node) -> Tensor:
        function, skip = node["function"], _skip(node.shape)
        shape = node.shape[skip:]
        if logits := _softmax_input(node):
            return Tensor(self.emit("Softmax", self.batched(logits, shape), axis=-1), shape)
        # ONNX broadcasts by itself, as long as some operand has the whole shape.
        whole = any(x.op not in ("broadcast", "constant") for x in node.inputs)
        sources = [x.inputs[0] if whole and x.op == "broadcast" else x for x in node.inputs]
        operands = [self.operand(x, x.shape[skip:]) for x in sources]
        return Tensor(self._apply(node, function, operands), shape)

    def _apply(self, node: Node, function: str, operands: list[str]) -> str:
        match function:
            case "max" if node.kind == "float" and node.inputs[1].is_all(0):
                return self.emit("Relu", operands[0])
            case "select" if node.kind == "bool":
                numbers = [self.cast(case, self.dtype("int")) for case in operands[1:]]
                return self.cast(self.emit("Where", operands[0], *numbers), self.dtype("bool"))
            case "to_int" | "to_float":
                return self.cast(operands[0], self.dtype(node.kind))
            case "fmod":
                return self.emit("Mod", *operands, fmod=1)
        if function in FUNCTIONS:
            return FUNCTIONS[function](Value(self, *operands)).name
        if function not in _OPERATORS:
            raise node.origin.refusal("to ONNX")
        return self.emit(self._loadable(node, _OPERATORS[function]), *operands)

    def _loadable(self, node: Node, operator: str) -> str:
        if self.real == np.float64 and operator in _FLOAT32_ONLY.split():
            raise node.origin.refusal(
                f"to ONNX in float64, in which onnxruntime has no {operator}. Export jf.f32(params)"
            )
        return operator

    def _alike(self, node: Node, keeps_first: bool = True) -> tuple[int, list[str]]:
        """For an operation that keeps the number of axes: how many are skipped, and the inputs."""
        skip = _skip(node.shape, *(x.shape for x in node.inputs)) * keeps_first
        return skip, [self.batched(x, x.shape[skip:]) for x in node.inputs]

    def reshape(self, node: Node) -> Tensor:
        return self.tensors[node.inputs[0]]

    def transpose(self, node: Node) -> Tensor:
        skip, (x,) = self._alike(node, node["order"][0] == 0)
        order = [0, *(axis + 1 - skip for axis in node["order"][skip:])]
        return Tensor(self.emit("Transpose", x, perm=order), node.shape[skip:])

    def broadcast(self, node: Node) -> Tensor:
        skip, (x,) = self._alike(node)
        return Tensor(self.emit("Expand", x, self.weight([1, *node.shape[skip:]])), node.shape[skip:])

    def slice(self, node: Node) -> Tensor:
        skip, (x,) = self._alike(node)
        ranges = enumerate(node["ranges"][skip:], 1)
        rows = [(r.start, r.stop if r.stop >= 0 else -(2**62), axis, r.step) for axis, r in ranges]
        return Tensor(self.emit("Slice", x, *map(self.weight, zip(*rows))), node.shape[skip:])

    def pad(self, node: Node) -> Tensor:
        skip, (x,) = self._alike(node)
        widths = np.transpose([(0, 0), *node["widths"][skip:]]).ravel()
        return Tensor(
            self.emit("Pad", x, self.weight(widths), self.weight(node["fill"], node.kind)), node.shape[skip:]
        )

    def concatenate(self, node: Node) -> Tensor:
        skip, parts = self._alike(node)
        return Tensor(self.emit("Concat", *parts, axis=node["axis"] + 1 - skip), node.shape[skip:])

    def take(self, node: Node) -> Tensor:
        table, rows = node.inputs
        if table.op == "constant":
            skip = _skip(rows.shape)
            name = self.emit(
                "Gather", self.weight(table["value"], table.kind), self.batched(rows, rows.shape[skip:])
            )
            return Tensor(name, node.shape[skip:])
        source = self.batched(table, table.shape)
        if rows.op == "constant":
            return Tensor(self.emit("Gather", source, self.weight(rows["value"]), axis=1), node.shape)
        return Tensor(
            self.emit("GatherND", source, self.batched(rows, (*rows.shape, 1)), batch_dims=1), node.shape
        )

    def reduce(self, node: Node) -> Tensor:
        (x,) = node.inputs
        skip = _skip(x.shape) * (0 not in node["axes"])
        axes = self.weight([axis + 1 - skip for axis in node["axes"]])
        name = self.emit(_REDUCTIONS[node["function"]], self.batched(x, x.shape[skip:]), axes, keepdims=0)
        return Tensor(name, node.shape[skip:])

    def matmul(self, node: Node) -> Tensor:
        a, b = node.inputs
        if b.op == "constant" and b.ndim == 2:
            skip = _skip(a.shape)
            name = self.emit("MatMul", self.batched(a, a.shape[skip:]), self.weight(b["value"], b.kind))
            return Tensor(name, node.shape[skip:])
        shapes = (a.shape, (1,) * (a.ndim - b.ndim) + b.shape)
        operands = [
            self.weight(x["value"], x.kind) if x.op == "constant" else self.batched(x, shape)
            for x, shape in zip(node.inputs, shapes)
        ]
        return Tensor(self.emit("MatMul", *operands), node.shape)

    def _windowed(self, node: Node, x: Node, operator: str, *others: str, **attributes: Any) -> Tensor:
        """ONNX has channels first, and one axis for the batch and the node's own first axis."""
        if node.kind != "float" or x.op == "constant" or x.ndim > 5:
            raise node.origin.refusal("to ONNX, but for floats of the input in up to three dimensions")
        single = x.shape[0] == 1
        name = self.batched(x, x.shape[single:])
        name = name if single else self.emit("Reshape", name, self.weight([-1, *x.shape[1:]]))
        name = self.emit("Transpose", name, perm=[0, x.ndim - 1, *range(1, x.ndim - 1)])
        window = {"kernel_shape": node["window"], "strides": node["stride"], "dilations": node["dilation"]}
        name = self.emit(self._loadable(node, operator), name, *others, **window, **attributes)
        name = self.emit("Transpose", name, perm=[0, *range(2, x.ndim), 1])
        name = name if single else self.emit("Reshape", name, self.weight([-1, *node.shape]))
        return Tensor(name, node.shape[single:])

    def correlate(self, node: Node) -> Tensor:
        x, kernel = node.inputs
        if kernel.op != "constant":
            raise node.origin.refusal("to ONNX with a kernel that depends on the input")
        widths = [(0, 0)] * x.ndim
        if x.op == "pad" and x["fill"] == 0 and x["widths"][0] == x["widths"][-1] == (0, 0):
            x, widths = x.inputs[0], x["widths"]
        weight = self.weight(np.moveaxis(kernel["value"], (-1, -2), (0, 1)), kernel.kind)
        pads = np.transpose(widths[1:-1]).ravel().tolist()
        return self._windowed(node, x, "Conv", weight, group=node["groups"], pads=pads)

    def pool(self, node: Node) -> Tensor:
        (x,) = node.inputs
        if node["function"] == "min":
            raise node.origin.refusal("to ONNX")
        if node["function"] == "max":
            return self._windowed(node, x, "MaxPool")
        mean, shape = self._windowed(node, x, "AveragePool")
        return Tensor(self.emit("Mul", mean, self.weight(math.prod(node["window"]), "float")), shape)

    def scan(self, node: Node) -> list[str]:
        fixed, state, sequences = scan_parts(node, node.inputs)
        body, inner = node["body"], _Printer(self.real, self.first_input, self)
        inner.tensors.update(zip(body.inputs, [self.tensors[x] for x in fixed]))
        changing = body.inputs[len(fixed) :]
        if not sequences:
            # ONNX takes the number of turns from a sequence.
            zeros = np.zeros(node["length"])
            sequences = [Node("constant", (), zeros.shape, "float", {"value": zeros})]
            changing += (Node("input", (), (), "float"),)
        inner.tensors.update({x: Tensor(self.new_name("entry"), x.shape) for x in changing})
        inner.run(body)
        inputs = [inner.declared(inner.tensors[x].name, x.kind, x.shape) for x in changing]
        results = [inner.emit("Identity", inner.batched(y, y.shape)) for y in body.outputs]
        outputs = [inner.declared(name, y.kind, y.shape) for name, y in zip(results, body.outputs)]
        stacked = len(outputs) - len(state)
        attributes = {"scan_input_axes": [1] * len(sequences), "scan_output_axes": [1] * stacked}
        attributes["scan_input_directions"] = [int(node["reverse"])] * len(sequences)
        attributes["scan_output_directions"] = [int(node["reverse"])] * stacked
        names = [self.new_name("scan") for _ in outputs]
        self.nodes.append(
            helper.make_node(
                "Scan",
                [self.batched(x, x.shape) for x in (*state, *sequences)],
                names,
                body=helper.make_graph(needed(inner.nodes, results), self.new_name("step"), inputs, outputs),
                num_scan_inputs=len(sequences),
                **{name: values for name, values in attributes.items() if values},
            )
        )
        return names

    def result(self, node: Node) -> Tensor:
        return Tensor(self.tensors[node.inputs[0]][node["position"]], node.shape)


def _softmax_input(node: Node) -> Node | None:
    """`z`, where `node` is `softmax(z)` along the last axis, which runtimes have as one operator."""

    def over_last_axis(spread: Node, function: str, x: Node) -> bool:
        if spread.op != "broadcast" or spread.inputs[0].shape != (*x.shape[:-1], 1):
            return False
        total = spread.inputs[0].inputs[0] if spread.inputs[0].op == "reshape" else spread
        return (
            total.op == "reduce"
            and total.inputs == (x,)
            and total.options == {"function": function, "axes": (x.ndim - 1,)}
        )

    if node.applies("div") and (powers := node.inputs[0]).applies("exp") and powers.inputs[0].applies("sub"):
        logits, largest = powers.inputs[0].inputs
        if over_last_axis(node.inputs[1], "add", powers) and over_last_axis(largest, "max", logits):
            return logits
    return None


def _tensor_names(routes: Sequence[Route], letter: str, taken: set[str]) -> list[str]:
    numbered = [letter] if len(routes) == 1 else [f"{letter}{number + 1}" for number in range(len(routes))]
    return [fresh(entry_name(route) or default, taken) for route, default in zip(routes, numbered)]


def build_model(program: Program) -> Any:
    graph = program.graph
    taken: set[str] = set()
    x_names = _tensor_names(program.input_routes, "x", taken)
    y_names = _tensor_names(program.sample.output_routes, "y", taken)
    printer, inputs = _Printer(program.real, x_names[0]), []
    printer.taken |= taken
    for name, node, dtype in zip(x_names, graph.inputs, program.given_dtypes):
        narrow = node.kind == "int" and dtype != np.int64
        inputs.append(printer.declared(name, dtype if narrow else node.kind, node.shape[1:]))
        printer.tensors[node] = Tensor(
            printer.cast(name, printer.dtype("int")) if narrow else name, node.shape[1:]
        )
    printer.run(graph)
    outputs = []
    for name, node, shape in zip(y_names, graph.outputs, program.output_shapes):
        printer.nodes.append(helper.make_node("Identity", [printer.batched(node, shape)], [name]))
        outputs.append(printer.declared(name, node.kind, shape))
    nodes = needed(printer.nodes, y_names)
    read = {name for node in nodes for name in names_read(node)}
    weights = [weight for weight in printer.weights.values() if weight.name in read]
    model = helper.make_model(
        helper.make_graph(nodes, "net", inputs, outputs, weights),
        producer_name="jaxflux",
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
    )
    for role, ports in zip(("inputs", "outputs"), ports_of(program, Step(*graph))):
        if any(port.column.name for port in ports):
            entries = [dataclasses.asdict(port.column) | {"name": port.name} for port in ports]  # type: ignore[call-overload]
            model.metadata_props.add(key=role, value=json.dumps(entries))
    onnx.checker.check_model(model)
    return model
