"""The feed for data of which each host has its own part. A batch is the hosts' next batches, joined."""

import contextlib
import itertools
from collections.abc import Callable, Generator
from typing import Any

import jax
import numpy as np

from ...arrays import Tree, count_rows, signature, snapshot
from ...data.batches import NoBatches
from ...runtime.spread import Spread
from ...traces.formulas import combine
from .batches import Stack
from .sources import Feed, Reader, Streamed, Stretch, made
from .streaming import prefetch, stack_size, until_failure

# Each array's shape and dtype; None for a host that has run out.
Arrays = tuple[tuple[tuple[int, ...], Any], ...] | None


class Joined(Feed):
    """The hosts tell each other only the shapes of their batches."""

    def __init__(self, open_own: Callable[[], Streamed], reader: Reader, placement: Spread) -> None:
        self._placement, self._hosts, self._own = placement, placement.hosts, None
        # In turn, so that each puts its columns and classes in the order of those before.
        for turn in range(len(self._hosts.numbers)):
            if turn == self._hosts.own:
                with contextlib.suppress(NoBatches):
                    self._own = open_own()
            reader.names = self._hosts.exchange("the data's names", reader.names)[turn]
        self.tape = self._own.tape if self._own else None
        if not (examples := self._gathered([self._own.example] if self._own else [])):
            raise NoBatches
        self.example = examples[0] if self._own else reader.convert(examples[0])
        self._structure = jax.tree.structure(self.example)
        self.opening = combine(*self._hosts.exchange("the first batch", self._own_opening))
        self.is_iterator = any(self._hosts.exchange("the kind of data", self.tape is not None))

    @property
    def _own_opening(self) -> int:
        return self._own.opening if self._own else 0

    def preview(self) -> list[Tree]:
        return self._gathered(self._own.first_batches() if self._own else [])

    def _gathered(self, own: list[Tree]) -> list[Tree]:
        found = self._hosts.exchange("a look at the data", jax.tree.map(np.asarray, own))
        joined = []
        for parts in itertools.zip_longest(*found):
            parts = tuple(part for part in parts if part is not None)
            _rows_and_shapes([signature(part).arrays for part in parts])
            joined.append(jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts))
        return joined

    def stretches(self, epoch: int, position: int, end_epoch: int, steps: float) -> Generator[Stretch]:
        size, most = stack_size(self.example), self.most_batches(steps)
        own = self._own.batches(epoch, position, may_end_before=True) if self._own else iter(())
        failure: list[Exception] = []
        good = until_failure(map(_checked_copy, itertools.islice(own, most)), failure)
        with contextlib.closing(prefetch(itertools.batched(good, size, strict=False))) as ahead:
            while True:
                batches = next(ahead, ())
                fails = len(batches) < size and bool(failure)
                about = [signature(batch).arrays for batch in batches], self._own_opening, fails
                shapes, openings, failures = zip(*self._hosts.exchange("the next batches", about))
                usable = min((len(each) for each, fails in zip(shapes, failures) if fails), default=size)
                self.opening, left = combine(*openings), iter(batches)
                for each, alike in itertools.groupby(list(itertools.zip_longest(*shapes))[:usable]):
                    count = len(list(alike))
                    yield self._stretch(list(itertools.islice(left, count)), count, size, each)
                if fails:
                    raise failure.pop()
                if not any(shapes) and not any(failures):
                    return

    def _stretch(self, batches: list[Tree], count: int, size: int, each: tuple[Arrays, ...]) -> Stretch:
        rows, shapes = _rows_and_shapes(each)
        arrays = [np.zeros((size, rows[self._hosts.own], *shape), dtype) for shape, dtype in shapes]
        for number, batch in enumerate(batches):
            for stack, array in zip(arrays, jax.tree.leaves(batch)):
                stack[number] = array
        stacked = jax.tree.unflatten(self._structure, arrays)
        put = lambda: Stack(self._placement.put_own_rows(stacked, 1, rows), None, size, False)
        return made(put, 0, count, stacked)


def _checked_copy(batch: Tree) -> Tree:
    count_rows(batch)
    return snapshot(batch)


def _rows_and_shapes(each: Any) -> tuple[list[int], Any]:
    """How many rows each host has in a batch, and the shapes and dtypes of one row."""
    kinds = {tuple((shape[1:], dtype) for shape, dtype in arrays) for arrays in each if arrays}
    if len(kinds) > 1:
        found = [arrays and [f"{dtype}{list(shape)}" for shape, dtype in arrays] for arrays in each]
        raise ValueError(
            f"the hosts' batches for one step may differ only in their number of rows, but are {found}. "
            "Pad sequences to a length that is the same on all hosts"
        )
    return [arrays[0][0][0] if arrays else 0 for arrays in each], kinds.pop()
