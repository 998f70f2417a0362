"""From the `data` argument to batches on the device, through the fastest feed that suits it."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from ...arrays import Tree, as_array, byte_size, count_rows, map_arrays, signature, snapshot, to_dtype
from ...data.batches import NoBatches, Peekable, as_batch, is_one_batch, is_plain
from ...data.checks import SAME_DATA, check_finite, check_own_rows
from ...data.loader import DataLoader
from ...data.per_host import PerHost
from ...runtime.placement import Placement
from .batches import Rows, Stack
from .per_host import Joined
from .sources import (
    Feed,
    Mixed,
    Reader,
    Resident,
    Shuffled,
    Streamed,
    largest,
    own_batches,
    read,
    rounded_up,
    stack,
)
from .tape import Tape

_FEW_BYTES = 2**12
# A larger memory-mapped array stays on disk, which is what its owner asked for.
_MAPPED_LIMIT = 2**27


class AnyBatch:
    """The reader for `minimize`: a batch is any tree of arrays."""

    def __init__(self) -> None:
        # The columns of the first frame that was seen at each place in a batch.
        self.names: dict[Any, list[Any]] = {}

    def convert(self, batch: Any, rows: int | None = None) -> Tree:
        return map_arrays(lambda leaf: to_dtype(as_array(leaf), None, True), self._aligned(batch))

    def learn_names(self, data: Any) -> Any:
        """`data`, with the frames that a loader was made from aligned as those of a batch are."""
        is_named = is_plain(data, DataLoader) and data.named is not None
        return data.holding(self._aligned(data.named)) if is_named else data

    def _aligned(self, batch: Any) -> Any:
        def align(place: Any, part: Any) -> Any:
            if not hasattr(part, "columns"):
                return part
            first = self.names.setdefault(place, own := list(part.columns))
            if set(own) != set(first):
                raise ValueError(f"a frame has the columns {own}, but the first in its place had {first}")
            return part if own == first else part[first]

        return jax.tree.map_with_path(align, batch, is_leaf=lambda node: isinstance(node, list))

    def check(self, batch: Any, name: str, rows: int | None = None) -> None:
        check_finite(batch, name)

    def ready(self, batch: Any, rows: int | None = None) -> Tree:
        return batch


def open_feed(data: Any, reader: Reader, placement: Placement, epochs: int | None, seed: Any) -> Feed:
    """Several seeds give each its own order."""
    if isinstance(data, PerHost):
        return Joined(lambda: _open_own(data, reader, placement, epochs, seed), reader, placement)  # type: ignore[arg-type]
    feed = _open_shared(data, reader, placement, epochs, seed)
    if placement.hosts.are_several:
        order = feed.loader and (feed.loader.rows, feed.loader.shuffle, feed.loader.seed)
        about = type(feed).__name__, signature(feed.example).arrays, feed.per_epoch, feed.opening, order
        placement.hosts.require_same("their data", about, SAME_DATA)
    return feed


def _open_own(own: PerHost, reader: Reader, placement: Placement, epochs: int | None, seed: Any) -> Streamed:
    if isinstance(own.batches, list) and not own.batches:
        raise NoBatches
    data = reader.learn_names(own.data)
    if not is_plain(data, DataLoader):
        return _open_stream([data] if is_one_batch(data) else data, reader, placement, epochs)
    if np.ndim(seed) and data.shuffle:
        raise ValueError("members can't each shuffle data that is per host: give every host all the data")
    return _streamed_loader(data, reader, Placement(placement.platform), seed)


def _open_shared(data: Any, reader: Reader, placement: Placement, epochs: int | None, seed: Any) -> Feed:
    if is_plain(data, DataLoader):
        return _open_loader(data, reader, placement, seed)
    if is_one_batch(data):
        return _one_batch(read(reader, data, "the data"), placement)
    if is_plain(data, list) and data and fits(data, placement):
        batches = [read(reader, as_batch(batch), f"batch {number}") for number, batch in enumerate(data)]
        return _open_list(batches, placement)
    return _open_stream(data, reader, placement, epochs)


def _open_stream(data: Any, reader: Reader, placement: Placement, epochs: int | None) -> Streamed:
    if isinstance(data, Iterator | Tape) and (epochs or 0) > 1:
        raise ValueError(
            f"the data is an iterator, which is exhausted after one epoch, but epochs={epochs}. "
            "Pass list(data) or an object whose __iter__ starts afresh, or count in steps="
        )
    if isinstance(data, Iterator | Tape):
        return Streamed(data if isinstance(data, Tape) else Tape(data), reader, 0, placement)
    if not isinstance(data, Iterable):
        raise TypeError(
            f"data must be a tuple, a DataLoader or an iterable of batches, not {type(data).__name__}"
            + ". To get a generator's batches, call it" * callable(data)
        )
    return Streamed(data if isinstance(data, Peekable) else Peekable(data), reader, 0, placement)


def fits(data: Tree, placement: Placement) -> bool:
    arrays = [
        leaf for leaf in jax.tree.leaves(data) if hasattr(leaf, "shape") and not isinstance(leaf, jax.Array)
    ]
    size = lambda arrays: sum(4 * int(np.prod(array.shape)) for array in arrays)
    return size(arrays) <= placement.data_limit and size(filter(_is_mapped, arrays)) <= _MAPPED_LIMIT


def _is_mapped(array: Any) -> bool:
    return isinstance(array, np.memmap) or (isinstance(array, np.ndarray) and _is_mapped(array.base))


def _one_batch(batch: Tree, placement: Placement) -> Feed:
    batch = snapshot(batch)
    return Resident(Stack(None, batch, 0, True).placed(placement), batch, [batch])


def _open_loader(loader: DataLoader, reader: Reader, placement: Placement, seed: Any) -> Feed:
    if not fits(loader.data, placement) and not (np.ndim(seed) and loader.shuffle):
        return _streamed_loader(loader, reader, placement, seed)
    if placement.shares > 1:
        return _spread_loader(loader, reader, placement, seed)
    data = read(reader, loader.data, "the data", loader.batch_size)
    if loader.batch_size == loader.rows:
        return _one_batch(data, placement)
    remainder = loader.rows % loader.batch_size * loader.partial
    placed, data = _with_spare_rows(data)
    rows = Rows(placed, None, np.int32(loader.rows), loader.batch_size, remainder)
    # A program takes a few numbers to the default device faster by itself.
    rows = placement.put_whole(rows) if placement.ids or byte_size(placed) > _FEW_BYTES else rows
    example = signature(data).abstract(rows.size)
    if loader.shuffle:
        return Shuffled(rows, example, data, loader, seed, placement)
    return Resident(rows, example, [data], loader)


def _streamed_loader(loader: DataLoader, reader: Reader, placement: Placement, seed: Any) -> Streamed:
    return _unconverted(
        Streamed(loader, reader, int(np.ravel(seed)[0]), placement), loader, reader, placement
    )


def _unconverted[Kind: Feed](feed: Kind, loader: DataLoader, reader: Reader, placement: Placement) -> Kind:
    """`feed`, which knows the loader's data without holding it. Each host checks its share."""
    feed.known, feed.convert = [reader.ready(loader.data, loader.batch_size)], reader.convert
    check_own_rows(
        functools.partial(reader.check, rows=loader.batch_size), feed.known[0], "the data", placement
    )
    return feed


def _spread_loader(loader: DataLoader, reader: Reader, placement: Placement, seed: Any) -> Feed:
    """Each device holds a share of each batch or, where the batches change, of all rows."""
    size, (full, remainder) = loader.batch_size, divmod(loader.rows, loader.batch_size)
    example = reader.convert(loader.take(np.arange(size)))
    remainder *= loader.partial
    feed: Feed
    if loader.shuffle and size < loader.rows:
        room = rounded_up(loader.rows) + -rounded_up(loader.rows) % placement.shares
        own = placement.own_rows(loader.rows, room)
        part = reader.convert(jax.tree.map(lambda array: array[own], loader.data), size)
        data, count = placement.put_rows(part, 0, own.start, room), placement.put_whole(np.int32(loader.rows))
        feed = Shuffled(Rows(data, None, count, size, remainder), example, None, loader, seed, placement)
    else:
        rows, final = np.arange(full * size).reshape(full, size), None
        put, _ = own_batches(loader, reader, placement, rows, full)
        if remainder:
            final = placement.put_rows(
                reader.convert(jax.tree.map(lambda a: a[-remainder:], loader.data), size)
            )
        feed = Resident(Stack(put(), final, full, remainder > 0), example, [], loader)
    return _unconverted(feed, loader, reader, placement)


def _with_spare_rows(data: Tree) -> tuple[Tree, Tree]:
    """Copies of the NumPy arrays with a round number of rows, and views of the real rows."""
    rows = count_rows(data)
    if not all(isinstance(array, np.ndarray) for array in jax.tree.leaves(data)):
        return (data := snapshot(data)), data
    longer = snapshot(data, rounded_up(rows))
    return longer, jax.tree.map(lambda array: array[:rows], longer)


def _open_list(batches: list[Tree], placement: Placement) -> Feed:
    if len(batches) == 1:
        return _one_batch(batches[0], placement)
    shapes = [signature(batch) for batch in batches]
    if len(set(shapes[:-1])) > 1:
        return Mixed(batches, placement)
    if shapes[-1] == shapes[0]:
        return Resident(stack(batches).placed(placement), batches[0], batches)
    stacked = dataclasses.replace(stack(batches[:-1]), final=snapshot(batches[-1]), has_last=True)
    return Resident(stacked.placed(placement), largest(batches), batches)
