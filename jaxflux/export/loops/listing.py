"""The text of generated code: a language's spelling, the weights of a file, and the lines of a function."""

import contextlib
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np

from ..graph.nodes import Kind, Node, Place, Shape, describe
from .indices import ZERO, Index

_VARIABLES, _LINE_WIDTH = "ijklmnpqr", 110
# Stands for a scratch array until it has a name: "@3<" is written there, and "@3>" read.
_SCRATCH = re.compile(r"@(\d+)([<>])")
INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "lt": "<",
    "le": "<=",
    "eq": "==",
    "and": "&&",
    "or": "||",
}


def bare(expression: str) -> str:
    """`expression` without the brackets round the whole of it."""
    depths = itertools.accumulate((char == "(") - (char == ")") for char in expression[:-1])
    return expression[1:-1] if expression.startswith("(") and all(depths) else expression


def _wrapped(line: str) -> list[str]:
    """A long statement, broken after operators between its elements, where Julia too reads on."""
    first, *pieces = re.split(r"(?<=[\])],) |(?<=[\])] \+) ", line) if line.lstrip()[0].isalpha() else [line]
    lines = [first]
    for piece in pieces:
        if len(lines[-1]) + len(piece) < _LINE_WIDTH:
            lines[-1] += f" {piece}"
        else:
            lines.append(" " * (len(line) - len(line.lstrip()) + 4) + piece)
    return lines


def plain_text(text: str) -> str:
    """`text` with nothing that could end a comment, in any of the languages."""
    return re.sub(r"[^A-Za-z0-9 _.,:()\[\]<>'+-]", "_", text)


class Language:
    """A source file in the making. A subclass spells its statements."""

    end: ClassVar[str]
    scope: ClassVar[str]
    terminator: ClassVar[str]
    first_index: ClassVar[int]

    def __init__(self, name: str, real: np.dtype) -> None:
        self.name, self.real = name, real
        self.helpers: dict[str, str] = {}
        self.weights: dict[tuple[Kind, bytes], tuple[str, np.ndarray, str]] = {}

    def loop(self, variable: str, count: int) -> str:
        raise NotImplementedError

    def declare(self, name: str, kind: Kind, size: int) -> str:
        raise NotImplementedError

    def comment(self, text: str) -> str:
        raise NotImplementedError

    def literal(self, value: np.generic, kind: Kind) -> str:
        raise NotImplementedError

    def call(self, function: str, kind: Kind, arguments: Sequence[str]) -> str:
        """A function that isn't an operator, on arguments of the kind `kind`."""
        raise NotImplementedError

    def unread(self, name: str) -> list[str]:
        """What keeps a compiler from warning of a variable that is never read."""
        return []

    def apply(self, function: str, kind: Kind, operands: Sequence[str]) -> str:
        if function in INFIX:
            return f"({operands[0]} {INFIX[function]} {operands[1]})"
        if function == "select":
            return "({} ? {} : {})".format(*operands)
        if function in ("neg", "not"):
            return f"({'-' if function == 'neg' else '!'}{operands[0]})"
        return self.call(function, kind, [bare(operand) for operand in operands])

    def number(self, value: np.generic, kind: Kind) -> str:
        text = self.literal(value, kind)
        return f"({text})" if text.startswith("-") else text

    def element(self, array: str, index: Index) -> str:
        return f"{array}[{index + self.first_index}]"

    def weight(self, value: np.ndarray, kind: Kind, place: Place) -> str:
        """The name of the constant array that holds `value`. Equal arrays are stored once."""
        value = value.astype(self.real) if kind == "float" else value
        shape = " x ".join(str(size) for size in value.shape if size > 1)
        entry = (f"{self.name}_w{len(self.weights) + 1}", value.ravel(), f"{describe(place)}: {shape}")
        return self.weights.setdefault((kind, value.tobytes()), entry)[0]


class Listing:
    """The body of one function. Scratch arrays whose uses don't overlap end up as one.

    `work` counts the elements that one call reads.
    """

    def __init__(self, language: Language) -> None:
        self.language = language
        self.local_sizes: list[tuple[Kind, int]] = []
        self.work = 0
        self._turns = 1
        self._lines: list[str] = []
        self._blocks: list[range] = []
        self._scratch: list[tuple[Kind, int]] = []
        self._depth = self._variables = 0
        self._place: Place = ()

    def write(self, line: str) -> None:
        self._lines.append("    " * self._depth + line)

    def assign(self, target: str, expression: str, operator: str = "=") -> None:
        self.work += self._turns * expression.count("[")
        target = re.sub(r"^(@\d+)>", r"\1<", target)
        self.write(f"{target} {operator} {bare(expression)}{self.language.terminator}")

    def heading(self, place: Place) -> None:
        if place and place != self._place:
            self.write(self.language.comment(describe(place)))
            self._place = place

    @contextlib.contextmanager
    def block(self, opening: str) -> Iterator[None]:
        start = len(self._lines)
        self.write(opening)
        self._depth += 1
        yield
        self._depth -= 1
        self.write(self.language.end)
        self._blocks.append(range(start, len(self._lines)))

    @contextlib.contextmanager
    def loops(self, shape: Shape) -> Iterator[list[Index]]:
        """Nested loops over `shape`, giving their variables."""
        before, position = self._variables, []
        self._turns *= math.prod(shape)
        with contextlib.ExitStack() as stack:
            for size in shape:
                if size == 1:
                    position.append(ZERO)
                    continue
                round_, letter = divmod(self._variables, len(_VARIABLES))
                variable = _VARIABLES[letter] * (round_ + 1)
                self._variables += 1
                stack.enter_context(self.block(self.language.loop(variable, size)))
                position.append(Index.of(variable))
            yield position
        self._variables = before
        self._turns //= math.prod(shape)

    def local(self, name: str, kind: Kind, size: int) -> None:
        self.local_sizes.append((kind, size))
        self.write(self.language.declare(name, kind, size))

    def scratch(self, kind: Kind, size: int) -> str:
        self._scratch.append((kind, size))
        return f"@{len(self._scratch) - 1}>"

    def finish(self, arguments: Sequence[str]) -> list[str]:
        """The lines, after the declarations of the scratch arrays."""
        names: dict[str, str] = {}
        arrays: dict[str, tuple[Kind, int, int]] = {}
        for number, (first, last) in self._lifetimes().items():
            kind, size = self._scratch[int(number)]
            free = [name for name, (other, _, until) in arrays.items() if other == kind and until < first]
            name = min(free, key=lambda name: abs(arrays[name][1] - size), default=f"a{len(arrays) + 1}")
            arrays[name] = kind, max(size, arrays[name][1] if free else 0), last
            names[number] = name
        text = "\n".join(self._lines)
        read = {names[number] for number, use in _SCRATCH.findall(text) if use == ">"}
        read |= {name for name in arguments if re.search(rf"\b{name}\[", text)}
        self.local_sizes += [(kind, size) for kind, size, _ in arrays.values()]
        lines = [self.language.declare(name, kind, size) for name, (kind, size, _) in arrays.items()]
        lines += _SCRATCH.sub(lambda match: names[match[1]], text).splitlines()
        lines += [
            line for name in (*arguments, *arrays) if name not in read for line in self.language.unread(name)
        ]
        return [f"    {part}" for line in lines for part in _wrapped(line)]

    def _lifetimes(self) -> dict[str, tuple[int, int]]:
        """Each scratch array's first and last line. It lives through every loop that it enters or leaves."""
        spans: dict[str, tuple[int, int]] = {}
        for row, line in enumerate(self._lines):
            for number, _ in _SCRATCH.findall(line):
                spans[number] = spans.get(number, (row, row))[0], row
        around: list[list[range]] = [[] for _ in self._lines]
        for block in self._blocks:
            for row in block:
                around[row].append(block)
        return {
            number: (
                min([first, *(block[0] for block in around[first] if last not in block)]),
                max([last, *(block[-1] for block in around[last] if first not in block)]),
            )
            for number, (first, last) in spans.items()
        }


def layout(nodes: Sequence[Node]) -> str:
    """What a flat vector holds, in words."""
    shapes = [" x ".join(str(size) for size in node.shape if size != 1) or "1" for node in nodes]
    kinds = {"float": "values", "int": "whole numbers", "bool": "flags (0 or 1)"}
    return ", then ".join(f"{shape} {kinds[node.kind]}" for shape, node in zip(shapes, nodes))
