"""Walks a traced JAX program, through its calls, branches and loops, and builds the graph."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from ...layers.nesting import layers_in
from ...traces.graph import CALLS, scopes_of
from ..graph import building as build
from ..graph.nodes import ExportError, Graph, Node, Origin, Place, current_origin, is_plain, kind_of
from .rules import RULES, select


def new_input(like: Any) -> Node:
    return Node("input", (), like.shape, like.kind if isinstance(like, Node) else kind_of(like.dtype))


class Lowering:
    """`run` gives a program's outputs as nodes. `layers` then holds each layer's last value."""

    def __init__(self) -> None:
        self.layers: dict[Place, Node] = {}

    def run(self, jaxpr: Any, inputs: Sequence[Node], place: Place = ()) -> list[Node]:
        values = dict(zip(jaxpr.constvars, map(_captured, jaxpr.consts)))
        values.update(zip(jaxpr.invars, inputs, strict=True))

        def read(variable: Any) -> Any:
            if isinstance(variable, Literal):
                return build.constant(np.asarray(variable.val, _dtype(variable)))
            return values[variable]

        for equation in _live(jaxpr):
            origin = Origin(equation.primitive.name, place + layers_in(scopes_of(equation)))
            token = current_origin.set(origin)
            try:
                outputs = self._lower(equation, [read(variable) for variable in equation.invars], origin)
            finally:
                current_origin.reset(token)
            values.update(zip(equation.outvars, outputs, strict=True))
            if isinstance(outputs[-1], Node) and outputs[-1].op != "constant":
                for depth in range(len(origin.place), 0, -1):
                    self.layers.pop(origin.place[:depth], None)
                    self.layers[origin.place[:depth]] = outputs[-1]
        return [read(variable) for variable in jaxpr.outvars]

    def _lower(self, equation: JaxprEqn, operands: list[Any], origin: Origin) -> Sequence[Any]:
        name, options = equation.primitive.name, equation.params
        if name in CALLS:
            return self.run(options.get("jaxpr") or options["call_jaxpr"], operands, origin.place)
        if name == "platform_index":
            if None not in options["platforms"]:
                raise origin.refusal("without a `default` branch")
            return [build.constant(options["platforms"].index(None))]
        if name == "cond":
            return self._branch(options["branches"], operands[0], operands[1:], origin.place)
        if name == "scan":
            return self._scan(equation, operands, origin.place)
        known = all(not isinstance(operand, Node) or operand.op == "constant" for operand in operands)
        plain = all(is_plain(_dtype(variable)) for variable in (*equation.invars, *equation.outvars))
        try:
            if name not in RULES or (known and not plain):
                raise origin.refusal()
            outputs = RULES[name](*map(_as_node, operands), **options)
        except ExportError:
            if not known:
                raise
            return _computed_by_jax(equation, operands)
        return [outputs] if isinstance(outputs, Node) else outputs

    def _branch(self, branches: Any, which: Node, operands: list[Node], place: Place) -> Sequence[Node]:
        if which.op == "constant":
            return self.run(branches[int(which["value"])], operands, place)
        results = [self.run(branch, operands, place) for branch in branches]
        return [select(which, *cases) for cases in zip(*results)]

    def _scan(self, equation: JaxprEqn, operands: list[Node], place: Place) -> Sequence[Node]:
        # JAX's own record of the operands' roles is private, but only a sequence loses an axis inside.
        body = equation.params["jaxpr"]
        states = sum(a.aval.ndim == b.aval.ndim for a, b in zip(equation.outvars, body.outvars))  # type: ignore[attr-defined]
        fixed = sum(a.ndim == b.aval.ndim for a, b in zip(operands, body.invars)) - states
        return self.loop(
            equation.params, operands[:fixed], operands[fixed:][:states], operands[fixed + states :], place
        )

    def loop(
        self, options: Any, fixed: list[Node], state: list[Node], sequences: list[Node], place: Place
    ) -> Sequence[Node]:
        """The final state, then the outputs of all steps."""
        if not options["length"]:
            raise current_origin.get().refusal("over no steps")
        varying = [node for node in fixed if node.op != "constant"]
        inputs = [node if node.op == "constant" else new_input(node) for node in fixed]
        inputs += [*map(new_input, state), *(Node("input", (), x.shape[1:], x.kind) for x in sequences)]
        outputs = Lowering().run(options["jaxpr"], inputs, place)
        body = Graph(tuple(node for node in inputs if node.op == "input"), tuple(outputs))
        settings = {"body": body, "fixed": len(varying), "states": len(state)}
        settings |= {name: options[name] for name in ("length", "reverse")}
        scan = Node("scan", (*varying, *state, *sequences), (), "float", settings)
        shapes = [y.shape if i < len(state) else (options["length"], *y.shape) for i, y in enumerate(outputs)]
        return [Node("result", (scan,), shapes[i], y.kind, {"position": i}) for i, y in enumerate(outputs)]


def _live(jaxpr: Any) -> list[JaxprEqn]:
    """The equations that the outputs need. Those without outputs, such as prints, are left out."""
    needed = {variable for variable in jaxpr.outvars if not isinstance(variable, Literal)}
    kept = []
    for equation in reversed(jaxpr.eqns):
        if not needed.isdisjoint(equation.outvars):
            kept.append(equation)
            needed.update(variable for variable in equation.invars if not isinstance(variable, Literal))
    return kept[::-1]


def _captured(value: Any) -> Any:
    """A constant. Random keys and complex numbers stay as they are, for JAX to compute with."""
    dtype = jnp.result_type(value)
    opaque = jnp.issubdtype(dtype, jax.dtypes.extended) or jnp.issubdtype(dtype, jnp.complexfloating)
    return value if opaque else build.constant(np.asarray(value, dtype))


def _dtype(variable: Any) -> Any:
    return variable.aval.dtype


def _as_node(operand: Any) -> Node:
    return operand if isinstance(operand, Node) else build.constant(operand, kind_of(operand.dtype))


def _computed_by_jax(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
    """Any operation at all is fine where it depends only on the parameters."""
    arrays = [
        operand["value"].astype(_dtype(variable)) if isinstance(operand, Node) else operand
        for operand, variable in zip(operands, equation.invars)
    ]
    outputs = equation.primitive.bind(*arrays, **equation.params)
    return [_captured(output) for output in (outputs if equation.primitive.multiple_results else [outputs])]
