"""Julia that needs no package."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..arrays import Tree
from ..paths import PathLike
from .graph.evaluation import FUNCTIONS
from .graph.nodes import Kind, Node
from .loops.function import Function
from .loops.listing import Language, layout, plain_text
from .names import function_name, output_path, write_file
from .ports import Port, landmarks, listings
from .tracing.program import Program, total_size
from .tracing.stepping import Step, step_form

_KEYWORDS = """
baremodule begin break catch const continue do else elseif end export false finally for function global if
import in isa let local macro module quote return struct true try using where while abstract mutable
primitive public ccall cglobal"""
KEYWORDS = frozenset(_KEYWORDS.split())
# What the generated code takes from Julia, and would lose to a function of the same name.
_USED = """Base Core Main eval include Vector Float32 Float64 Int Bool NaN Inf undef size
throw DimensionMismatch parse split collect isfinite isinteger round trunc rem zeros"""
RESERVED = KEYWORDS | {*_USED.split(), *FUNCTIONS}

# Julia throws outside a function's domain, where JAX gives NaN.
_DOMAINS = {
    **dict.fromkeys(("sqrt", "log"), "a >= 0"),
    **dict.fromkeys(("sin", "cos", "tan"), "isfinite(a)"),
    **dict.fromkeys(("asin", "acos", "atanh"), "abs(a) <= 1"),
    "log1p": "a >= -1",
    "acosh": "a >= 1",
}
_HELPERS = {
    **{name: f"(a) = {domain} ? {name}(a) : {{T}}(NaN)" for name, domain in _DOMAINS.items()},
    # Base has no erf, but the maths library that comes with Julia does.
    **{f: f"(a) = {{T}}(ccall((:{f}, Base.Math.libm), Float64, (Float64,), a))" for f in ("erf", "erfc")},
    "pow": "(a, b) = a < 0 && !isinteger(b) ? {T}(NaN) : a^b",
    "sigmoid": "(a) = a < 0 ? exp(a) / (1 + exp(a)) : 1 / (1 + exp(-a))",
    "to_int": "(a) = a > -2^31 ? trunc(Int, min(Float64(a), 2^31 - 1)) : -2^31",
}
_RENAMED = {"rint": "round", "fmod": "rem", "atan2": "atan", "quotient": "div"}
# Longer arrays are parsed from text, since Julia would compile a literal element by element.
_LONGEST_LITERAL = 256


class Julia(Language):
    end, scope, terminator, first_index = "end", "let", "", 1

    def type(self, kind: Kind) -> str:
        return {"float": self.real.name.capitalize(), "int": "Int", "bool": "Bool"}[kind]

    def loop(self, variable: str, count: int) -> str:
        return f"for {variable} in 0:{count - 1}"

    def declare(self, name: str, kind: Kind, size: int) -> str:
        return f"{name} = Vector{{{self.type(kind)}}}(undef, {size})"

    def comment(self, text: str) -> str:
        return f"# {plain_text(text)}"

    def literal(self, value: Any, kind: Kind) -> str:
        text = self._digits(value, kind)
        if kind == "float" and not np.isfinite(self.real.type(value)):
            return f"{self.type(kind)}({text})"
        if kind == "float" and self.real == np.float32:
            return text.replace("e", "f") if "e" in text else f"{text}f0"
        return text

    def _digits(self, value: Any, kind: Kind) -> str:
        if kind != "float":
            return str(value).lower()
        return str(self.real.type(value)).replace("inf", "Inf").replace("nan", "NaN")

    def call(self, function: str, kind: Kind, arguments: Sequence[str]) -> str:
        if function == "to_bool":
            return f"({arguments[0]} != 0)"
        callee = self.type("float") if function == "to_float" else _RENAMED.get(function, function)
        if function in _HELPERS:
            callee = f"{self.name}_{function}"
            self.helpers[function] = callee + _HELPERS[function].format(T=self.type("float"))
        return f"{callee}({', '.join(arguments)})"

    def preamble(self) -> list[str]:
        """The weights and helpers that the functions written so far use."""
        parts = []
        for (kind, _), (name, values, note) in self.weights.items():
            short = values.size <= _LONGEST_LITERAL
            numbers = [self.literal(v, kind) + "," if short else self._digits(v, kind) for v in values]
            rows = "".join(f"    {' '.join(numbers[i : i + 7])}\n" for i in range(0, len(numbers), 7))
            array = (
                f"{self.type(kind)}[\n{rows}]" if short else f'parse.({self.type(kind)}, split("\n{rows}"))'
            )
            parts.append(f"{self.comment(note)}\nconst {name} = {array}")
        return [*parts, *(["\n".join(self.helpers.values())] if self.helpers else [])]


def string_literal(text: str) -> str:
    """`text` as a Julia string of printable ASCII, in which nothing is interpolated."""
    escaped = (
        "\\" + char if char in '\\"$' else char if " " <= char <= "~" else f"\\U{ord(char):08x}"
        for char in text
    )
    return f'"{"".join(escaped)}"'


def port_notes(roles: Mapping[str, Sequence[Port]]) -> list[str]:
    """A comment that lists the values in order, where the data had names."""
    lines = [
        f"# {role.capitalize()} {place + 1}: {port.caption}\n"
        for role, ports in roles.items()
        for place, port in landmarks(ports).items()
    ]
    return ["".join(lines)] * bool(lines)


class Source:
    """A Julia file, to which functions are added one by one."""

    def __init__(self, name: str, real: np.dtype) -> None:
        self._language, self._name = Julia(name, real), name
        self.real = self._language.type("float")
        self._definitions: list[str] = []

    def add_whole(self, form: Step) -> None:
        opening = [f"x = collect({self.real}, x)", self._check("x", form.inputs)]
        opening.append(self._language.declare("y", "float", total_size(form.outputs)))
        note = f"Computes one sample. x: {layout(form.inputs)}. Gives {layout(form.outputs)}."
        self._add("(x)", note, opening, Function(self._language).write(form, []), "y")

    def add_step(self, step: Step) -> None:
        size, reset = total_size(step.state), Function(self._language).write_reset(step)
        note = "Starts a sequence, in a new state or in the vector that is given."
        self._add(f"_reset(state::Vector = {self.real}[])", note, [f"resize!(state, {size})"], reset, "state")
        opening = [f"x = collect({self.real}, x)", "Base.require_one_based_indexing(state, y)"]
        opening += [
            self._check(*pair) for pair in (("state", step.state), ("x", step.inputs), ("y", step.outputs))
        ]
        note = (
            f"Computes one time step, and updates state. x: {layout(step.inputs)}. y: {layout(step.outputs)}."
        )
        signature = f"_step(state, x, y = zeros({self.real}, {total_size(step.outputs)}))"
        self._add(signature, note, opening, Function(self._language).write(step, []), "y")

    def _check(self, array: str, nodes: Sequence[Node]) -> str:
        size = total_size(nodes)
        # A matrix is refused: Julia's order of its entries is not the row-major one.
        message = f"{array} must be a flat vector of {size} values"
        return f'size({array}) == ({size},) || throw(DimensionMismatch("{message}"))'

    def _add(self, signature: str, note: str, opening: list[str], lines: list[str], result: str) -> None:
        body = [*opening, "@inbounds begin", *lines, "end", f"return {result}"]
        head = [f"# {note}", f"function {self._name}{signature}"]
        self._definitions.append("\n".join([*head, *(f"    {line}" for line in body), "end"]))

    def code(self) -> str:
        opening = "# A neural network, written by jaxflux. Arrays are flat, in row-major order."
        return "\n\n".join([opening, *self._language.preamble(), *self._definitions]) + "\n"


def to_julia(
    model: Any,
    params: Tree,
    example: Any,
    path: PathLike,
    *,
    name: str | None = None,
    step: bool | None = None,
) -> Path:
    """Writes `net.jl`, which defines `net(x)` from one flat sample to a flat vector; gives the path.

    The order of the values, `name` and `step` are those of `to_c`. A recurrent model also gets
    `state = net_reset()`, or `net_reset(state)`, and `y = net_step(state, x)`, or `net_step(state, x, y)`.

    >>> import tempfile
    >>> model = jf.Dense(2, 3, jf.tanh)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = jf.export.to_julia(model, model.init(0), np.zeros((1, 2)), f"{folder}/net.jl")
    ...     "function net(x)" in path.read_text()
    True
    """
    path = output_path(path, ".jl")
    name = function_name(path, name, "Julia", RESERVED)
    program = Program(model, params, example)
    source = Source(name, program.real)
    source.add_whole(Step(*program.graph))
    if stepped := step_form(program, step, optional=True):
        source.add_step(stepped)
    return write_file(path, "\n".join([*port_notes(listings(program, stepped)), source.code()]))
