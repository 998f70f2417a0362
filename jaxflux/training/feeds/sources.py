"""The feeds: data that stays on the device, shuffled or not, and data that is streamed to it."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from ...arrays import Tree, aligned_empty, byte_size, checksum, signature, snapshot
from ...data.batches import Peekable
from ...data.checks import pieces
from ...data.loader import DataLoader, most_indices
from ...runtime.placement import Placement
from ...runtime.slicing import weighted_by
from .batches import Batches, Rows, Stack
from .streaming import prefetch, stack_alike, stack_size
from .tape import Tape

# Keeps batch numbers within int32.
_MOST_STEPS = 2**30
# The share of an epoch that may go to rows which only fill its last batch.
_MOST_WASTED = 1 / 16
# At most so many of an iterable's first batches, or so many bytes, are looked at before training.
_PREVIEW_BATCHES, _PREVIEW_BYTES = 512, 2**25


class Reader(Protocol):
    """What a kind of job makes of a batch. `names` is what it has learnt of the columns."""

    names: Any

    def learn_names(self, data: Any) -> Any:
        """`data`, with any columns that have names in the order of those that are known."""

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
    """The batches numbered from `first` up to `end`.

    Batches that don't stay on the device come with a way to make them again, from `size` bytes on the host.
    """

    batches: Batches
    first: int
    end: int
    make_again: Callable[[], Batches] | None = None
    size: int = 0


def made(make: Callable[[], Batches], first: int, end: int, source: Tree) -> Stretch:
    return Stretch(make(), first, end, make, byte_size(source))


def own_batches(
    loader: DataLoader, reader: Reader, placement: Placement, rows: np.ndarray, room: int
) -> tuple[Callable[[], Tree], Tree]:
    """Reads this host's part of the batches with these `rows`. Gives a way to place them, and that part.

    They form a stack with `room` for so many.
    """
    (count, size), own = rows.shape, placement.own_rows(rows.shape[1])
    part = reader.convert(loader.take(rows[:, own].ravel()), loader.batch_size)
    part = jax.tree.map(lambda a: a.reshape(count, -1, *a.shape[1:]), part)
    part = part if room == count else snapshot(jax.tree.map(np.asarray, part), room)
    return lambda: placement.put_rows(part, 1, own.start, size), part


class Feed:
    """A source of batches. `example` is shaped like the largest that is known."""

    example: Tree
    # All the data, converted, where that is at hand: a list of batches, or one that stands for a `loader`'s.
    known: list[Tree] | None = None
    loader: DataLoader | None = None
    # What converts a loader's rows, if those that are `known` are only ready to be checked.
    convert: Callable[[Tree], Tree] | None = None
    # None where it isn't known.
    per_epoch: int | None = None
    # Whether a stretch may run on over the end of an epoch.
    spans_epochs = False
    tape: Tape | None = None

    @functools.cached_property
    def is_iterator(self) -> bool:
        """Whether the data can be read only once."""
        return self.tape is not None

    def most_batches(self, steps: float) -> int | None:
        # One batch more shows whether the epoch ends with the steps, but an iterator would lose it.
        return None if steps == math.inf else int(steps) + (not self.is_iterator)

    def checksum(self) -> int:
        """That of all the data which is `known`, converted."""
        if self.loader is None or self.convert is None:
            return checksum(self.known)
        total, data = 0, self.loader.data
        for place in range(len(jax.tree.leaves(self.example))):
            for rows in pieces(max(jax.tree.leaves(data), key=np.size)):
                piece = self.convert(jax.tree.map(lambda a, rows=rows: a[rows], data))
                total = checksum(jax.tree.leaves(piece)[place], total)
        return total

    @functools.cached_property
    def opening(self) -> int:
        """A checksum of the epoch's first batch as it is stored, which tells this data from other data."""
        first, loader = self.preview()[0], self.loader
        if loader is not None:
            first = jax.tree.map(lambda a: a[: loader.batch_size], loader.data if self.convert else first)
        return checksum(self.convert(first) if self.convert else first)

    def opens_with(self, opening: Any) -> bool:
        if opening == self.opening or not (self.loader and self.known):
            return opening == self.opening
        # Earlier files have the checksum of a streamed loader's inputs before they are converted.
        size = self.loader.batch_size
        return opening == checksum(jax.tree.map(lambda a: a[:size], self.known[0]))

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
            first = max(0, (epoch - block * size) * self.per_epoch + position)
            put = lambda: dataclasses.replace(self.batches, orders=self.placement.put_whole(orders))  # type: ignore[call-arg]
            return made(put, first, epochs * self.per_epoch, orders)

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
        self.stacks = {shape: stack(group).placed(placement) for shape, group in groups.items()}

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
        return super().preview() if self.loader else self.first_batches()

    def first_batches(self) -> list[Tree]:
        count = min(_PREVIEW_BATCHES, 1 + _PREVIEW_BYTES // (1 + byte_size(self.example)))
        if isinstance(self.data, DataLoader):
            return list(itertools.islice(self.batches(0, 0), count))
        return [
            read(self.reader, batch, f"batch {number}") for number, batch in enumerate(self.data.peek(count))
        ]

    def stretches(self, epoch: int, position: int, end_epoch: int, steps: float) -> Generator[Stretch]:
        if self.loader and self.placement.hosts.are_several:
            return prefetch(self._own_stretches(self.loader, epoch, position))
        stacks = stack_alike(itertools.islice(self.batches(epoch, position), self.most_batches(steps)))
        return prefetch(
            made(functools.partial(stack.placed, self.placement), 0, filled, stack)
            for stack, filled in stacks
        )

    def _own_stretches(self, loader: DataLoader, epoch: int, position: int) -> Iterator[Stretch]:
        size, full = stack_size(self.example), loader.rows // loader.batch_size
        groups = [range(first, min(first + size, full)) for first in range(position, full, size)]
        for numbers in filter(None, [*groups, range(max(position, full), len(loader))]):
            room, rows = size if numbers.start < full else 1, loader.rows_in(numbers, epoch, self.seed)
            put, part = own_batches(loader, self.reader, self.placement, rows, room)
            yield made(lambda put=put, room=room: Stack(put(), None, room, False), 0, len(numbers), part)  # type: ignore[misc]

    def batches(self, epoch: int, position: int, *, may_end_before: bool = False) -> Iterator[Tree]:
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
        if (count := self.tape.count if self.tape else count) < position and not may_end_before:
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
