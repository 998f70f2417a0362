"""Writing a kernel: loops, vectors, and reads and writes that are proved to stay inside their arrays.

A Python `for` over one of these loops runs its body once, and so writes it as the body of a real loop. Every
index carries its least and greatest value, so each read or write is checked as it is written.
"""

import contextlib
import functools
import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .host import Host

# The name of a vector of float32, or a constant one.
Vector = str
# With narrower vectors, a masked write is missing or slow, so part of a vector is written in pieces.
_MASKS_FROM = 16
# Numbers in a line of the cache.
LINE = 16


class OutOfBounds(Exception):
    """A kernel could reach outside an array, which is a fault in jaxflux."""


class Index(NamedTuple):
    name: str
    low: int
    high: int


class View(NamedTuple):
    """A place in an array of `size` numbers, which is between `low` and `high` whenever the code runs."""

    pointer: str
    size: int
    is_output: bool
    low: int = 0
    high: int = 0


def constant(value: Any) -> Index:
    return Index(str(int(value)), int(value), int(value))


class Code:
    """One function. It runs once for each of `parts`, on any thread, with `part` telling which."""

    def __init__(
        self, host: Host, inputs: Sequence[int], outputs: Sequence[int], parts: int, name: str
    ) -> None:
        self.name, self.lanes, self.parts = name, host.lanes, parts
        self.type, self.flags = f"<{host.lanes} x float>", f"<{host.lanes} x i1>"
        self.part = Index("%part", 0, parts - 1)
        self.variables: list[str] = []
        self.lines: list[str] = []
        self.globals: dict[str, None] = {}
        self._numbers, self._tables = itertools.count(), dict[bytes, str]()
        self.inputs = [self._array(str(i), size, False) for i, size in enumerate(inputs)]
        self.outputs = [self._array(str(i), size, True) for i, size in enumerate(outputs)]

    def _array(self, number: str, size: int, is_output: bool) -> View:
        buffers = "%outputs" if is_output else "%inputs"
        buffer = self.value(f"load ptr, ptr {self.value(f'getelementptr ptr, ptr {buffers}, i64 {number}')}")
        data = self.value(f"getelementptr %Buffer, ptr {buffer}, i32 0, i32 3")
        return View(self.value(f"load ptr, ptr {data}"), size, is_output)

    def value(self, instruction: str) -> str:
        self.lines.append(f"{(name := f'%v{next(self._numbers)}')} = {instruction}")
        return name

    def intrinsic(self, name: str, result: str, *arguments: tuple[str, str]) -> str:
        self.globals[f"declare {result} @llvm.{name}({', '.join(kind for kind, _ in arguments)})"] = None
        call = f"call {result} @llvm.{name}({', '.join(map(' '.join, arguments))})"
        if result != "void":
            return self.value(call)
        self.lines.append(call)
        return ""

    def variable(self, start: str, kind: str | None = None) -> Variable:
        self.variables.append(f"{(name := f'%v{next(self._numbers)}')} = alloca {kind or self.type}")
        (variable := Variable(self, name, kind or self.type)).set(start)
        return variable

    # Indices and loops

    def shifted(self, start: Index, index: Index, step: int) -> Index:
        """`start + index * step`."""
        low, high = sorted((index.low * step, index.high * step))
        if start.low + low == start.high + high:
            return constant(start.low + low)
        name = self.value(f"add i64 {start.name}, {self.value(f'mul i64 {index.name}, {step}')}")
        return Index(name, start.low + low, start.high + high)

    def lookup(self, table: Any, index: Index) -> Index:
        table = np.asarray(table, np.int64)
        if not 0 <= index.low <= index.high < len(table):
            raise OutOfBounds(f"{index} in a table of {len(table)}")
        reached = table[index.low : index.high + 1]
        if reached.min() == reached.max():
            return constant(reached[0])
        name = self._tables.setdefault(table.tobytes(), f"@{self.name}.{len(self._tables)}")
        entries = ", ".join(f"i64 {entry}" for entry in table.tolist())
        self.globals[f"{name} = private constant [{len(table)} x i64] [{entries}]"] = None
        place = self.value(f"getelementptr i64, ptr {name}, i64 {index.name}")
        return Index(self.value(f"load i64, ptr {place}"), int(reached.min()), int(reached.max()))

    def divided(self, index: Index, count: int) -> tuple[Index, Index]:
        """The quotient and the remainder of an index that is never negative."""
        if index.low < 0:
            raise OutOfBounds(f"{index} may be negative")
        quotient, remainder = (self.value(f"{kind} i64 {index.name}, {count}") for kind in ("udiv", "urem"))
        return Index(quotient, index.low // count, index.high // count), Index(remainder, 0, count - 1)

    def within(self, index: Index, count: int) -> tuple[str, Index]:
        """Whether the index is from 0 to below `count`; and the index if so, and else 0."""
        is_inside = self.value(f"icmp ult i64 {index.name}, {count}")
        return is_inside, Index(self.value(f"select i1 {is_inside}, i64 {index.name}, i64 0"), 0, count - 1)

    def both(self, *conditions: str) -> str:
        return functools.reduce(lambda a, b: self.value(f"and i1 {a}, {b}"), conditions)

    def equal(self, index: Index, value: int) -> str:
        return self.value(f"icmp eq i64 {index.name}, {value}")

    @contextlib.contextmanager
    def when(self, condition: str) -> Iterator[None]:
        label = f"b{next(self._numbers)}"
        self.lines += [f"br i1 {condition}, label %{label}, label %{label}.end", f"{label}:"]
        yield
        self.lines += [f"br label %{label}.end", f"{label}.end:"]

    def between(self, first: Index, end: Index) -> Iterator[Index]:
        if first.low >= end.high:
            return
        if first.low == first.high == end.low - 1 == end.high - 1:
            yield first
            return
        may_be_empty = first.high >= end.low
        with self.when(self.value(f"icmp slt i64 {first.name}, {end.name}") if may_be_empty else "true"):
            counter, label = self.variable(first.name, "i64"), f"b{next(self._numbers)}"
            self.lines += [f"br label %{label}", f"{label}:"]
            yield (index := Index(counter.get(), first.low, end.high - 1))
            counter.set(following := self.value(f"add nsw i64 {index.name}, 1"))
            goes_on = self.value(f"icmp slt i64 {following}, {end.name}")
            self.lines += [f"br i1 {goes_on}, label %{label}, label %{label}.end", f"{label}.end:"]

    def loop(self, count: int, shared: bool = False) -> Iterator[Index]:
        """From 0 to `count`. If it is `shared`, each part takes its own stretch."""
        parts = self.parts if shared else 1
        ends, part = -(-count * np.arange(parts + 1) // parts), self.part if shared else constant(0)
        return self.between(self.lookup(ends[:-1], part), self.lookup(ends[1:], part))

    def tiles(self, count: int, size: int, shared: bool = False) -> Iterator[tuple[Index, int]]:
        """The start and size of each tile. The body is written again for a shorter last one."""
        whole, rest = divmod(count, size)
        for index in self.loop(whole, shared):
            yield self.shifted(constant(0), index, size), size
        if rest:
            with self.when(self.equal(self.part, self.parts - 1) if shared else "true"):
                yield constant(whole * size), rest

    def walk(self, row: Index, counts: Any, *series: tuple[Any, int]) -> Iterator[list[Index]]:
        """`counts[row]` turns. For each `(starts, step)`, an index goes from `starts[row]` by `step`."""
        if not (taken := np.asarray(counts) > 0).any():
            return
        firsts = [self.lookup(starts, row) for starts, _ in series]
        ends = [np.stack([starts, starts + step * (counts - 1)])[:, taken] for starts, step in series]
        for turn in self.between(constant(0), self.lookup(counts, row)):
            names = (self.shifted(first, turn, step).name for first, (_, step) in zip(firsts, series))
            yield [Index(name, int(end.min()), int(end.max())) for name, end in zip(names, ends)]

    # Memory

    def moved(self, view: View, index: Index | int, stride: int = 1) -> View:
        offset = self.shifted(constant(0), index if isinstance(index, Index) else constant(index), stride)
        if offset.low == offset.high == 0:
            return view
        pointer = self.value(f"getelementptr float, ptr {view.pointer}, i64 {offset.name}")
        return view._replace(pointer=pointer, low=view.low + offset.low, high=view.high + offset.high)

    def among(self, arrays: Sequence[View], index: Index) -> View:
        """One of several whole inputs, or of several whole outputs."""
        is_output = arrays[0].is_output
        numbers = list(map((self.outputs if is_output else self.inputs).index, arrays))
        return self._array(self.lookup(numbers, index).name, min(view.size for view in arrays), is_output)

    def own(self, view: View) -> View:
        """This part's equal share of an output, beyond which it can't reach."""
        size = view.size // self.parts
        return View(self._checked(self.moved(view, self.part, size), 0, size, writes=True), size, True)

    def either(self, condition: str, first: View, second: View, count: int) -> View:
        """So many numbers from `first` if the condition holds, and else from `second`."""
        a, b = (self._checked(view, 0, count) for view in (first, second))
        return View(
            self.value(f"select i1 {condition}, ptr {a}, ptr {b}"),
            count,
            first.is_output and second.is_output,
        )

    def _checked(self, view: View, offset: int, count: int, writes: bool = False) -> str:
        if view.low + offset < 0 or view.high + offset + count > view.size or (writes and not view.is_output):
            raise OutOfBounds(f"{count} numbers at {offset} from {view}")
        return self.moved(view, offset).pointer

    def load(self, view: View, offset: int, count: int) -> Vector:
        """The first `count` lanes from memory, and zeros in the others."""
        pointer = self._checked(view, offset, count)
        if count == self.lanes:
            return self.value(f"load {self.type}, ptr {pointer}, align 4")
        arguments = ("ptr", pointer), ("i32", "4"), (self.flags, self.mask(count)), (self.type, ZERO)
        return self.intrinsic(f"masked.load.v{self.lanes}f32.p0", self.type, *arguments)

    def index_at(self, view: View, count: int) -> Index:
        """An int32 from memory if it is from 0 to below `count`, and else 0."""
        number = self.value(f"load i32, ptr {self._checked(view, 0, 1)}")
        return self.within(Index(self.value(f"sext i32 {number} to i64"), -(2**31), 2**31), count)[1]

    def spread(self, view: View, offset: int) -> Vector:
        """One number from memory, in every lane."""
        return self.splat(self.value(f"load float, ptr {self._checked(view, offset, 1)}"))

    def store(self, vector: Vector, view: View, offset: int, count: int) -> None:
        pointer = self._checked(view, offset, count, writes=True)
        if count == self.lanes:
            self.lines.append(f"store {self.type} {vector}, ptr {pointer}, align 4")
        elif self.lanes < _MASKS_FROM:
            first = self.shuffle(vector, vector, range(count))
            self.lines.append(f"store <{count} x float> {first}, ptr {pointer}, align 4")
        else:
            arguments = (self.type, vector), ("ptr", pointer), ("i32", "4"), (self.flags, self.mask(count))
            self.intrinsic(f"masked.store.v{self.lanes}f32.p0", "void", *arguments)

    def prefetch(self, view: View, offset: int, count: int) -> None:
        """Starts to bring so many numbers into the cache. This is a hint, so it may point anywhere."""
        for start in range(offset, offset + count, LINE):
            arguments = ("ptr", self.moved(view, start).pointer), ("i32", "0"), ("i32", "3"), ("i32", "1")
            self.intrinsic("prefetch.p0", "void", *arguments)

    def clear(self, view: View, count: int) -> None:
        pointer = self._checked(view, 0, count, writes=True)
        arguments = ("ptr", pointer), ("i8", "0"), ("i64", str(4 * count)), ("i1", "false")
        self.intrinsic("memset.p0.i64", "void", *arguments)

    def copy(self, source: View, result: View, count: int) -> None:
        for start, lanes in self.tiles(count, self.lanes):
            self.store(self.load(self.moved(source, start), 0, lanes), self.moved(result, start), 0, lanes)

    # Vectors

    def pieces(self, count: int) -> list[tuple[int, int]]:
        """The offset and the number of lanes of each vector in a run of `count` numbers."""
        return [(start, min(self.lanes, count - start)) for start in range(0, count, self.lanes)]

    def mask(self, count: int) -> str:
        return f"<{', '.join(f'i1 {int(lane < count)}' for lane in range(self.lanes))}>"

    def number(self, value: float) -> Vector:
        return f"splat (float 0x{struct.pack('>d', np.float32(value)).hex()})"

    def splat(self, scalar: str) -> Vector:
        first = self.value(f"insertelement {self.type} poison, float {scalar}, i32 0")
        return self.shuffle(first, first, [0] * self.lanes)

    def shuffle(self, a: Vector, b: Vector, lanes: Sequence[int]) -> Vector:
        order = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        return self.value(f"shufflevector {self.type} {a}, {self.type} {b}, {order}")

    def unzip(self, a: Vector, b: Vector) -> tuple[Vector, Vector]:
        """The even lanes of both, and the odd ones."""
        return self.shuffle(a, b, range(0, 2 * self.lanes, 2)), self.shuffle(
            a, b, range(1, 2 * self.lanes, 2)
        )

    def binary(self, operation: str, a: Vector, b: Vector) -> Vector:
        return self.value(f"{operation} {self.type} {a}, {b}")

    def add(self, a: Vector, b: Vector) -> Vector:
        return self.binary("fadd", a, b)

    def function(self, name: str, *vectors: Vector) -> Vector:
        return self.intrinsic(f"{name}.v{self.lanes}f32", self.type, *((self.type, v) for v in vectors))

    def select(self, condition: str, a: Vector, b: Vector, kind: str | None = None) -> Vector:
        """`a` where the condition holds, which is a flag for each lane unless its `kind` says otherwise."""
        return self.value(f"select {kind or self.flags} {condition}, {self.type} {a}, {self.type} {b}")

    def totals(self, vectors: Sequence[Vector]) -> Vector:
        """Lane `i` is the sum of the lanes of `vectors[i]`."""
        for _ in range(self.lanes.bit_length() - 1):
            pairs = itertools.zip_longest(vectors[::2], vectors[1::2], fillvalue=ZERO)
            vectors = [self.add(*self.unzip(*pair)) for pair in pairs]
        return vectors[0]


ZERO: Vector = "zeroinitializer"


class Stream:
    """Brings an array into the cache from `start` on, `pace` numbers for each step of the work beside it."""

    def __init__(self, code: Code, start: View, pace: float) -> None:
        self.code, self.pace, self._place = code, pace, code.variable(start.pointer, "ptr")

    def advance(self, steps: int) -> None:
        code, count = self.code, self.pace * steps
        code.prefetch(View(place := self._place.get(), 0, False), 0, math.ceil(count))
        self._place.set(code.value(f"getelementptr i8, ptr {place}, i64 {math.ceil(4 * count)}"))


class Variable(NamedTuple):
    """A value that changes in a loop. LLVM keeps it in a register."""

    code: Code
    name: str
    kind: str

    def get(self) -> str:
        return self.code.value(f"load {self.kind}, ptr {self.name}")

    def set(self, value: str) -> None:
        self.code.lines.append(f"store {self.kind} {value}, ptr {self.name}")
