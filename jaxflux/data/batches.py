"""The forms that a `data` argument takes: one batch, a `DataLoader`, or any iterable of batches."""

import copy
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from .loader import DataLoader


def is_one_batch(data: Any) -> bool:
    return data is None or isinstance(data, tuple | dict) or hasattr(data, "shape")


def is_plain(data: Any, kind: Any) -> bool:
    """Whether `data` is a `DataLoader` or a list, as `kind` says, and no subclass gives other batches."""
    is_same = lambda name: getattr(type(data), name, None) is getattr(kind, name, None)
    return isinstance(data, kind) and all(map(is_same, ("__iter__", "batches")))


def is_at_hand(data: Any) -> bool:
    """Whether the arrays of `data` can be looked at without using any of it up."""
    return is_one_batch(data) or is_plain(data, DataLoader) or is_plain(data, list)


def as_batch(batch: Any) -> Any:
    """PyTorch's loaders give lists of tensors where the data set had tuples."""
    if isinstance(batch, list) and all(
        isinstance(part, list | tuple) or hasattr(part, "shape") for part in batch
    ):
        return tuple(as_batch(part) if _holds_tensors(part) else part for part in batch)
    return batch


def _holds_tensors(part: Any) -> bool:
    return isinstance(part, list) and bool(part) and hasattr(part[0], "detach")


def whole_batches(data: Any) -> Iterable[Any]:
    """`data` as batches that are as large as possible, since order and batch size don't change a figure."""
    if is_plain(data, DataLoader):
        return [data.data if data.named is None else data.named]
    return [data] if is_one_batch(data) else map(as_batch, data)


def repeatable(data: Any) -> Any:
    """`data`, or a list in place of an iterator. Each batch is copied, as a source may reuse its buffers."""
    return list(map(copy.deepcopy, data)) if isinstance(data, Iterator) else data


class Peekable:
    """An iterable of batches, whose first few can be looked at and are still given by the first pass."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self._batches = batches
        self._begun: Iterator[Any] | None = iter(batches)
        self._seen: list[Any] = []

    def peek(self, count: int) -> list[Any]:
        more = itertools.islice(self._begun or (), max(0, count - len(self._seen)))
        self._seen += (copy.deepcopy(as_batch(batch)) for batch in more)
        if not self._seen:
            raise ValueError("the data is empty: it gave no batches. Is it an iterator that was used up?")
        return self._seen[:count]

    def __iter__(self) -> Iterator[Any]:
        begun, seen, self._begun, self._seen = self._begun, self._seen, None, []
        return map(as_batch, self._batches if begun is None else itertools.chain(seen, begun))
