"""The feeds: data that stays on the device, shuffled or not, and data that is streamed to it."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from ...arrays import Tree, aligned_empty, byte_size, checksum, signature
from ...data.batches import Peekable
from ...data.loader import DataLoader, most_indices
from ...runtime.placement import Placement
from ...runtime.slicing import weighted_by
from .batches import Batches, Rows, Stack
from .streaming import prefetch, stack_alike
from .tape import Tape

# Keeps batch numbers within int32.
_MOST_STEPS = 2**30
# The share of an epoch that may go to rows which only fill its last batch.
_MOST_WASTED = 1 / 16
# At most so many of an iterable's first batches, or so many bytes, are looked at before training.
_PREVIEW_BATCHES, _PREVIEW_BYTES = 512, 2**25


class Reader(Protocol):
    """What a kind of job makes of a batch."""

    def convert(self, batch: Any, rows: int | None = None) -> Tree:
        """The batch as arrays of the dtypes that training takes. A step takes so many `rows` of it."""

    def check(self, batch: Any, name: str, rows: int | None = None) -> None:
        """Refuses bad values in a batch that has been converted, or made ready for this."""

    def ready(self, batch: Any, rows: int | None = None) -> Tree:
        """The batch as `check` takes it, with no copy of its inputs, which might not fit."""


def read(reader: Reader, batch: Any, name: str, rows: int | None = None) -> Tree:
    batch = reader.convert(batch, rows)
    reader.check(batch, name, rows)
    return batch


class Stretch(NamedTuple):
    """The batches numbered from `first` up to `end`."""

    batches: Batches
    first: int
    end: int


class Feed:
    """A source of batches. `example` is shaped like the largest that is known."""

    example: Tree
    # All the data, converted, where that is at hand: a list of batches, or one that stands for a `loader`'s.
    known: list[Tree] | None = None
    loader: DataLoader | None = None
    # None where it isn't known.
    per_epoch: int | None = None
    # Whether a stretch may run on over the end of an epoch.
    spans_epochs = False
    tape: Tape | None = None

    @functools.cached_property
    def opening(self) -> int:
        """A checksum of the epoch's first batch as it is stored, which tells this data from other data."""
        first, loader = self.preview()[0], self.loader
        return checksum(first if loader is None else jax.tree.map(lambda a: a[: loader.batch_size], first))

    def preview(self) -> list[Tree]:
        """`known`, or else the first batches."""
        return self.known or []

    def stretches(self, epoch: int, position: int, end_epoch: int, steps: float) -> Generator[Stretch]:
        """From that batch of `epoch` to the epoch's end or, if it spans epochs, up to `end_epoch`.

        Only the first so many `steps` are needed.
        """
        raise NotImplementedError


class Resident(Feed):
    """Data that stays on the device, with epochs that are all alike but for their order."""

    per_epoch: int
    spans_epochs = True

    def __init__(self, batches: Batches, example: Tree, known: list[Tree], loader: Any = None) -> None:
        self.batches, self.example, self.known, self.loader = batches, example, known, loader
        self.per_epoch = len(loader) if loader else batches.count + batches.has_last

    def fill_last_batch(self, is_separable: Any) -> None:
        """Fills a short last batch with rows of no weight, if that changes nothing and wastes little."""
        rows = self.batches
        if not (isinstance(rows, Rows) and self.loader and rows.has_last):
            return
        if rows.size - rows.last_size > self.loader.rows * _MOST_WASTED:
            return
        weighted = jax.eval_shape(weighted_by, np.ones(rows.size, bool), self.example)
        may_mask = len(weighted) == len(self.example) or is_separable.takes_masks
        if may_mask and is_separable(signature(weighted), (rows.last_size,)):
            self.batches = dataclasses.replace(rows, last_size=0, fills=True)

    def stretches(self, epoch: int, position: int, end_epoch: int, steps: float) -> Generator[Stretch]:
        most = max(1, _MOST_STEPS // self.per_epoch)
        for start in range(epoch, end_epoch, most):
            yield Stretch(
                self.batches, position * (start == epoch), min(most, end_epoch - start) * self.per_epoch
            )


class Shuffled(Resident):
    """NumPy draws the orders, faster than XLA would, and does so while the device works."""

    loader: DataLoader

    def __init__(
        self, rows: Rows, example: Tree, data: Tree, loader: DataLoader, seed: Any, placement: Placement
    ) -> None:
        super().__init__(rows, example, [data], loader)
        self.seed, self.placement = seed, placement

    def stretches(self, epoch: int, position: int, end_epoch: int, steps: float) -> Generator[Stretch]:
        size, rows = self.loader.epochs_in_block, self.loader.rows
        blocks = range(epoch // size, -(-end_epoch // size))

        def stretch(block: int) -> Stretch:
            epochs = min(size, end_epoch - block * size)
            orders = aligned_empty((np.size(self.seed), most_indices(rounded_up(rows))), np.dtype(np.int32))
            for seed, own in zip(np.ravel(self.seed), orders):
                self.loader.draw_orders(block, int(seed), own[: epochs * rows].reshape(epochs, rows))
            placed = self.placement.put(orders)
            first = max(0, (epoch - block * size) * self.per_epoch + position)
            return Stretch(dataclasses.replace(self.batches, orders=placed), first, epochs * self.per_epoch)  # type: ignore[call-arg]

        drawn = (stretch(block) for block in blocks)
        return prefetch(drawn) if len(blocks) > 1 else drawn


class Mixed(Feed):
    """A list of batches of several shapes, on the device as one stack for each shape."""

    def __init__(self, batches: list[Tree], placement: Placement) -> None:
        self.example, self.known, self.per_epoch = largest(batches), batches, len(batches)
        groups: dict[Any, list[Tree]] = {}
        self.places = []
        for batch in batches:
            group = groups.setdefault(shape := signature(batch), [])
            self.places.append((shape, len(group)))
            group.append(batch)
        self.stacks = {shape: placement.put(stack(group)) for shape, group in groups.items()}

    def stretches(self, epoch: int, position: int, end_epoch: int, steps: float) -> Generator[Stretch]:
        for shape, alike in itertools.groupby(self.places[position:], key=lambda place: place[0]):
            numbers = [number for _, number in alike]
            yield Stretch(self.stacks[shape], numbers[0], numbers[-1] + 1)


class Streamed(Feed):
    """Batches that a thread reads ahead of the device, a few megabytes at a time."""

    def __init__(
        self, data: DataLoader | Peekable | Tape, reader: Reader, seed: int, placement: Placement
    ) -> None:
        self.data, self.reader, self.seed, self.placement = data, reader, seed, placement
        if isinstance(data, DataLoader):
            self.loader, self.per_epoch = data, len(data)
            self.example = reader.convert(jax.tree.map(lambda array: array[: data.batch_size], data.data))
            return
        self.tape = data if isinstance(data, Tape) else None
        self.example = read(reader, data.peek(1)[0], "batch 0")
        self.opening = checksum(self.example)
        if signature(self.example).rows == 1:
            self.example = largest(self.preview())

    def preview(self) -> list[Tree]:
        if isinstance(self.data, DataLoader):
            return super().preview()
        count = min(_PREVIEW_BATCHES, 1 + _PREVIEW_BYTES // (1 + byte_size(self.example)))
        return [
            read(self.reader, batch, f"batch {number}") for number, batch in enumerate(self.data.peek(count))
        ]

    def stretches(self, epoch: int, position: int, end_epoch: int, steps: float) -> Generator[Stretch]:
        # One batch more shows whether the epoch ends with the steps, but an iterator would lose it.
        most = None if steps == math.inf else int(steps) + (self.tape is None)
        stacks = stack_alike(itertools.islice(self._batches(epoch, position), most))
        return prefetch(Stretch(self.placement.put(stack), 0, filled) for stack, filled in stacks)

    def _batches(self, epoch: int, position: int) -> Iterator[Tree]:
        if isinstance(self.data, DataLoader):
            yield from map(self.reader.convert, self.data.batches(epoch, self.seed, position))
            return
        if isinstance(self.data, Tape):
            batches, count = self.data.batches(position), 0
        else:
            batches = iter(self.data)
            count = sum(1 for _ in itertools.islice(batches, position))
        for number, batch in enumerate(batches, position):
            batch = read(self.reader, batch, f"batch {number}")
            if number == 0 and self.tape is None:
                self.opening = checksum(batch)
            yield batch
        if (count := self.tape.count if self.tape else count) < position:
            raise ValueError(
                f"the run stopped after {position} batches of an epoch, but this data has only {count}. "
                "To go on with other data, pass run.params in place of the run"
            )


def rounded_up(rows: int) -> int:
    """To five significant bits, which adds at most a sixteenth."""
    unit = 1 << max(0, rows.bit_length() - 5)
    return -(-rows // unit) * unit


def largest(batches: list[Tree]) -> Tree:
    return max(batches, key=lambda batch: signature(batch).rows or 0)


def stack(batches: list[Tree]) -> Stack:
    return Stack(jax.tree.map(lambda *arrays: np.stack(arrays), *batches), None, len(batches), False)
