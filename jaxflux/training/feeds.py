"""From the `data` argument to batches on the device."""

import dataclasses
import itertools
from collections.abc import Generator, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from ..arrays import Tree, signature
from ..data.loader import DataLoader
from .batches import Batches, Rows, Stack
from .placement import Placement
from .streaming import aligned_empty, prefetch, stack_alike

# A larger memory-mapped array stays on disk, which is what its owner asked for.
_MAPPED_LIMIT = 2**27
# Keeps batch numbers within int32.
_MOST_STEPS = 2**30


class Reader(Protocol):
    """What a kind of job makes of a batch."""

    def convert(self, batch: Any) -> Tree:
        """The batch as arrays of the dtypes that training takes."""

    def check(self, batch: Any, name: str) -> None:
        """Refuses bad values in a batch that need not be converted."""


class Stretch(NamedTuple):
    """The batches numbered from `first` up to `end`."""

    batches: Batches
    first: int
    end: int


class Feed:
    """A source of batches. `example` is the first, and `arrays` is all the data where that is at hand."""

    example: Tree
    arrays: Tree = None
    # None where it isn't known.
    per_epoch: int | None = None
    # Whether a stretch may run on over the end of an epoch.
    spans_epochs = False

    def stretches(self, epoch: int, position: int, end_epoch: int) -> Generator[Stretch, None, None]:
        """From that batch of `epoch` to the epoch's end or, if it spans epochs, up to `end_epoch`."""
        raise NotImplementedError


class Resident(Feed):
    """Data that stays on the device, with epochs that are all alike but for their order."""

    per_epoch: int
    spans_epochs = True

    def __init__(self, batches: Batches, example: Tree, arrays: Tree = None) -> None:
        self.batches, self.example, self.arrays = batches, example, arrays
        self.per_epoch = batches.count + batches.has_last

    def stretches(self, epoch: int, position: int, end_epoch: int) -> Generator[Stretch, None, None]:
        most = max(1, _MOST_STEPS // self.per_epoch)
        for start in range(epoch, end_epoch, most):
            yield Stretch(
                self.batches, position * (start == epoch), min(most, end_epoch - start) * self.per_epoch
            )


class Shuffled(Resident):
    """NumPy draws the orders, faster than XLA would, and does so while the device works."""

    def __init__(
        self, rows: Rows, example: Tree, loader: DataLoader, seed: Any, placement: Placement
    ) -> None:
        super().__init__(rows, example, loader.data)
        self.loader, self.seed, self.placement = loader, seed, placement

    def stretches(self, epoch: int, position: int, end_epoch: int) -> Generator[Stretch, None, None]:
        size = self.loader.epochs_in_block
        blocks = range(epoch // size, -(-end_epoch // size))

        def stretch(block: int) -> Stretch:
            epochs = min(size, end_epoch - block * size)
            orders = aligned_empty((np.size(self.seed), size, self.loader.rows), np.dtype(np.int32))
            for seed, own in zip(np.ravel(self.seed), orders):
                self.loader.draw_orders(block, int(seed), own[:epochs])
            placed = self.placement.put(orders)
            first = max(0, (epoch - block * size) * self.per_epoch + position)
            return Stretch(dataclasses.replace(self.batches, orders=placed), first, epochs * self.per_epoch)  # type: ignore[call-arg]

        drawn = (stretch(block) for block in blocks)
        return prefetch(drawn) if len(blocks) > 1 else drawn


class Mixed(Feed):
    """A list of batches of several shapes, on the device as one stack for each shape."""

    def __init__(self, batches: list[Tree], placement: Placement) -> None:
        self.example, self.per_epoch = batches[0], len(batches)
        groups: dict[Any, list[Tree]] = {}
        self.places = []
        for batch in batches:
            group = groups.setdefault(shape := signature(batch), [])
            self.places.append((shape, len(group)))
            group.append(batch)
        self.stacks = {shape: placement.put(_stack(group)) for shape, group in groups.items()}

    def stretches(self, epoch: int, position: int, end_epoch: int) -> Generator[Stretch, None, None]:
        for shape, alike in itertools.groupby(self.places[position:], key=lambda place: place[0]):
            numbers = [number for _, number in alike]
            yield Stretch(self.stacks[shape], numbers[0], numbers[-1] + 1)


class Streamed(Feed):
    """Batches that a thread reads ahead of the device, a few megabytes at a time."""

    def __init__(self, data: Iterable[Any], reader: Reader, seed: int, placement: Placement) -> None:
        self.data, self.reader, self.seed, self.placement = data, reader, seed, placement
        self._begun: Iterator[Any] | None = None
        if isinstance(data, DataLoader):
            self.arrays, self.per_epoch = data.data, len(data)
            first = jax.tree.map(lambda array: array[: data.batch_size], data.data)
        else:
            batches = iter(data)
            first = next(batches, None)
            if first is None:
                raise ValueError("the data is empty: it gave no batches. Is it an iterator that was used up?")
            self._begun = itertools.chain([first], batches)
        self.example = reader.convert(as_batch(first))

    def stretches(self, epoch: int, position: int, end_epoch: int) -> Generator[Stretch, None, None]:
        stacks = stack_alike(self._batches(epoch, position))
        return prefetch(Stretch(self.placement.put(stack), 0, filled) for stack, filled in stacks)

    def _batches(self, epoch: int, position: int) -> Iterator[Tree]:
        if isinstance(self.data, DataLoader):
            yield from map(self.reader.convert, self.data.batches(epoch, self.seed, position))
            return
        batches, self._begun = self._begun or iter(self.data), None
        for number, batch in itertools.islice(enumerate(batches), position, None):
            yield read(self.reader, as_batch(batch), f"batch {number}")


def open_feed(data: Any, reader: Reader, placement: Placement, epochs: int, seed: Any) -> Feed:
    """The fastest feed that suits `data`. Several seeds give each its own order."""
    if isinstance(data, DataLoader):
        return _open_loader(data, reader, placement, seed)
    if is_one_batch(data):
        return _one_batch(read(reader, data, "the data"), placement)
    if isinstance(data, list) and data and fits(data, placement):
        batches = [read(reader, as_batch(batch), f"batch {number}") for number, batch in enumerate(data)]
        return _open_list(batches, placement)
    if isinstance(data, Iterator) and epochs > 1:
        raise ValueError(
            f"the data is an iterator, which is exhausted after one epoch, but epochs={epochs}. "
            "Pass list(data), or an object whose __iter__ starts afresh"
        )
    if not isinstance(data, Iterable):
        raise TypeError(
            f"data must be a tuple, a DataLoader or an iterable of batches, not {type(data).__name__}"
        )
    return Streamed(data, reader, 0, placement)


def is_one_batch(data: Any) -> bool:
    return data is None or isinstance(data, tuple | dict) or hasattr(data, "shape")


def read(reader: Reader, batch: Any, name: str) -> Tree:
    batch = reader.convert(batch)
    reader.check(batch, name)
    return batch


def as_batch(batch: Any) -> Any:
    """PyTorch's loaders give lists of tensors where the data set had tuples."""
    if isinstance(batch, list) and all(
        isinstance(part, list | tuple) or hasattr(part, "shape") for part in batch
    ):
        return tuple(as_batch(part) if _holds_tensors(part) else part for part in batch)
    return batch


def _holds_tensors(part: Any) -> bool:
    return isinstance(part, list) and bool(part) and hasattr(part[0], "detach")


def fits(data: Tree, placement: Placement) -> bool:
    arrays = [
        leaf for leaf in jax.tree.leaves(data) if hasattr(leaf, "shape") and not isinstance(leaf, jax.Array)
    ]
    size = lambda arrays: sum(4 * int(np.prod(array.shape)) for array in arrays)
    return size(arrays) <= placement.data_limit and size(filter(_is_mapped, arrays)) <= _MAPPED_LIMIT


def _is_mapped(array: Any) -> bool:
    return isinstance(array, np.memmap) or (isinstance(array, np.ndarray) and _is_mapped(array.base))


def _one_batch(batch: Tree, placement: Placement) -> Feed:
    placed = placement.put(batch)
    return Resident(Stack(None, placed, 0, True), placed, batch)


def _open_loader(loader: DataLoader, reader: Reader, placement: Placement, seed: Any) -> Feed:
    if not fits(loader.data, placement) and not (np.ndim(seed) and loader.shuffle):
        feed = Streamed(loader, reader, int(np.ravel(seed)[0]), placement)
        reader.check(loader.data, "the data")
        return feed
    data = read(reader, loader.data, "the data")
    if loader.batch_size == loader.rows:
        return _one_batch(data, placement)
    count, remainder = divmod(loader.rows, loader.batch_size)
    rows = Rows(placement.put(data), None, loader.batch_size, count, remainder * loader.partial)
    example = jax.tree.map(lambda a: np.broadcast_to(np.zeros((), a.dtype), (rows.size, *a.shape[1:])), data)
    return (
        Shuffled(rows, example, loader, seed, placement) if loader.shuffle else Resident(rows, example, data)
    )


def _open_list(batches: list[Tree], placement: Placement) -> Feed:
    if len(batches) == 1:
        return _one_batch(batches[0], placement)
    shapes = [signature(batch) for batch in batches]
    if len(set(shapes[:-1])) > 1:
        return Mixed(batches, placement)
    if shapes[-1] == shapes[0]:
        return Resident(placement.put(_stack(batches)), batches[0])
    return Resident(
        placement.put(dataclasses.replace(_stack(batches[:-1]), final=batches[-1], has_last=True)), batches[0]
    )


def _stack(batches: list[Tree]) -> Stack:
    return Stack(jax.tree.map(lambda *arrays: np.stack(arrays), *batches), None, len(batches), False)
