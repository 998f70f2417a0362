"""The index formula of a product: its axes, and the windows that slide along some of them."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .code import Code, Index

# The arrays of a product, in the order of every tuple of strides.
OUT, A, B, BIAS = range(4)
Strides = tuple[int, ...]


class Axis(NamedTuple):
    """A stride of 0 means that the array lacks the axis. The one that the result lacks is summed."""

    name: str
    size: int
    strides: Strides


class Run(NamedTuple):
    """So many `terms` from `first`, which the same results of a tile take. `places` are theirs in `a`."""

    first: int
    terms: int
    places: dict[int, int]


class Stretch(NamedTuple):
    """So many `tiles` of `size` results from `first`, each a shifted copy of the one before."""

    first: int
    tiles: int
    size: int
    runs: list[Run]


@dataclasses.dataclass(frozen=True)
class Slide:
    """Result `r` takes term `t` of `b` with `a` at `(r * per_result + t * per_term + offset) / divisor`.

    A term is left out unless that is a whole number below `length`, so padding is never made or read.
    """

    results: int
    terms: int
    length: int
    per_result: int
    per_term: int
    offset: int
    divisor: int = 1
    strides: Strides = ()

    @property
    def term_step(self) -> int:
        return self.divisor // math.gcd(self.divisor, self.per_term)

    @property
    def place_step(self) -> int:
        return self.per_term * self.term_step // self.divisor

    @functools.cached_property
    def table(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each result: how many terms it takes, the first of them, and its place in `a`."""
        starts = np.arange(self.results) * self.per_result + self.offset
        low, high = -starts, (self.length - 1) * self.divisor - starts
        low, high = (low, high) if self.per_term > 0 else (-high, -low)
        first = np.maximum(0, -(-low // abs(self.per_term)))
        last = np.minimum(self.terms - 1, high // abs(self.per_term))
        for _ in range(self.term_step):
            first = first + (is_broken := (starts + first * self.per_term) % self.divisor != 0)
        counts = np.where(is_broken, 0, np.maximum(0, (last - first) // self.term_step + 1))
        return counts, first, (starts + first * self.per_term) // self.divisor

    @property
    def patterns(self) -> int:
        """About how many different sets of terms the results take, by their phase and at the edges."""
        counts, first, _ = self.table
        return self.divisor + len(np.unique((counts * (self.terms + 1) + first)[counts > 0]))

    def walk(self, code: Code, result: Index) -> Iterator[list[Index]]:
        """A loop over the terms of a result, which gives each with its place in `a`."""
        counts, first, places = self.table
        return code.walk(result, counts, (first, self.term_step), (places, self.place_step))

    def stretches(self, tile: int) -> Iterator[Stretch]:
        """The results in tiles. Those of one tile are `divisor` apart, and so share their terms."""
        counts, first, _ = self.table
        terms = list(zip(np.where(counts, first, 0).tolist(), counts.tolist()))
        for phase in range(min(self.divisor, self.results)):
            starts = range(phase, self.results, tile * self.divisor)
            pattern = lambda start: terms[start : start + tile * self.divisor : self.divisor]
            for taken, group in itertools.groupby(starts, pattern):
                start, *others = group
                yield Stretch(start, 1 + len(others), len(taken), list(self._runs(start, taken)))

    def _runs(self, start: int, taken: list[tuple[int, int]]) -> Iterator[Run]:
        spans = {
            i: (first, first + count * self.term_step) for i, (first, count) in enumerate(taken) if count
        }
        for first, end in itertools.pairwise(sorted(set(itertools.chain(*spans.values())))):
            place = (start * self.per_result + first * self.per_term + self.offset) // self.divisor
            places = {
                i: place + i * self.per_result for i, (low, high) in spans.items() if low <= first < high
            }
            if places:
                yield Run(first, (end - first) // self.term_step, places)
