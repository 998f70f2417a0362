"""Positions in flat arrays, as sums of loop variables."""

import dataclasses
import math
from collections.abc import Sequence

from ..graph.nodes import Shape


@dataclasses.dataclass(frozen=True)
class Index:
    """`factor * variable + ... + offset`."""

    terms: tuple[tuple[str, int], ...] = ()
    offset: int = 0

    @classmethod
    def of(cls, variable: str) -> Index:
        return cls(((variable, 1),))

    def __add__(self, other: Index | int) -> Index:
        if not isinstance(other, Index):
            return Index(self.terms, self.offset + other)
        return Index(self.terms + other.terms, self.offset + other.offset)

    def __mul__(self, factor: int) -> Index:
        return Index(tuple((name, own * factor) for name, own in self.terms), self.offset * factor)

    def __str__(self) -> str:
        parts = [name if factor == 1 else f"{factor} * {name}" for name, factor in self.terms]
        return " + ".join(parts + [str(self.offset)] * (bool(self.offset) or not parts)).replace("+ -", "- ")


ZERO = Index()


def flat(position: Sequence[Index], shape: Shape) -> Index:
    """The place of `position` in row-major order. An axis of length 1 is broadcast."""
    total = ZERO
    for index, size in zip(position, shape, strict=True):
        if size > 1:
            total = total * size + index
    return total


def split_axes(old: Shape, new: Shape) -> list[slice] | None:
    """For each old axis, the new ones that it is cut into; None if the reshaping also joins axes."""
    groups, start = [], 0
    for size in old:
        stop = start
        while math.prod(new[start:stop]) < size and stop < len(new):
            stop += 1
        if math.prod(new[start:stop]) != size:
            return None
        groups.append(slice(start, stop))
        start = stop
    return groups
