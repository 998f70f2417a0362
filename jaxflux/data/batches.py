"""The forms that a `data` argument takes: one batch, a `DataLoader`, or any iterable of batches."""

import copy
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ..arrays import from_torch, is_tensor
from ..layers.padded import Padded
from .dataset import Dataset
from .loader import DataLoader

# The keys under which a batch that is a dict holds its targets, and the weights of its rows.
_TARGETS = ("y", "label", "labels", "target", "targets")
_WEIGHTS = ("weights", "sample_weight")


def is_one_batch(data: Any) -> bool:
    return data is None or isinstance(data, tuple | dict) or hasattr(data, "shape")


def is_plain(data: Any, kind: Any) -> bool:
    """Whether `data` is a `DataLoader` or a list, as `kind` says, and no subclass gives other batches."""
    is_same = lambda name: getattr(type(data), name, None) is getattr(kind, name, None)
    return isinstance(data, kind) and all(map(is_same, ("__iter__", "batches")))


def is_at_hand(data: Any) -> bool:
    """Whether the arrays of `data` can be looked at without using any of it up."""
    return is_one_batch(data) or is_plain(data, DataLoader) or is_plain(data, list)


def is_loader(data: Any) -> bool:
    """Whether `data` gives batches, and can't be taken for an array or a tree of arrays."""
    if isinstance(data, list) and data and isinstance(data[0], Mapping):
        # A table's rows are dicts too, but of single values.
        return any(getattr(entry, "ndim", 0) for entry in data[0].values())
    is_tree = hasattr(data, "__getitem__") and hasattr(data, "__len__") or hasattr(data, "__array__")
    return isinstance(data, Iterable) and not (is_tree or is_one_batch(data))


def as_batch(batch: Any) -> Any:
    """PyTorch's loaders give lists of tensors where the data set had tuples, and any kind of mapping."""
    is_part = lambda part: isinstance(part, list | tuple | Mapping) or hasattr(part, "shape")
    return _as_tree(tuple(batch) if isinstance(batch, list) and all(map(is_part, batch)) else batch)


def _as_tree(part: Any) -> Any:
    if not _holds_tensors(part):
        return from_torch(part)
    if isinstance(part, Mapping):
        return {name: _as_tree(entry) for name, entry in part.items()}
    return getattr(part, "_make", tuple)(map(_as_tree, part))


def _holds_tensors(part: Any) -> bool:
    if isinstance(part, Mapping):
        entries: Iterable[Any] = part.values()
    else:
        entries = part[:1] if isinstance(part, list) else part if isinstance(part, tuple) else ()
    return any(is_tensor(entry) or _holds_tensors(entry) for entry in entries)


def as_parts(batch: Any) -> tuple[Any, ...]:
    """`(x, y)` or `(x, y, weights)`, from such a tuple or from a dict."""
    if isinstance(batch, Mapping):
        x, targets, weights = _sorted_entries(batch)
        if not targets:
            raise TypeError(
                f"a batch that is a dict needs its targets under one of the keys {list(_TARGETS)}, but has "
                f"{list(batch)}. Rename that entry, or give tuples (x, y)"
            )
        return x, *targets, *weights
    if not isinstance(batch, tuple) or len(batch) not in (2, 3):
        found = f"a tuple of {len(batch)}" if isinstance(batch, tuple) else type(batch).__name__
        raise TypeError(f"a batch must be a tuple (x, y) or (x, y, weights), or a dict, but got {found}")
    if len(batch) == 3:
        _refuse_text(batch[2], "the third entry of a batch counts as weights")
    return batch[:2] if batch[-1] is None else batch


def readings_of(batch: Any) -> dict[str, Any]:
    """What the inputs of a batch may be, each under the code that gives it. The first is as for training."""
    if isinstance(batch, Mapping):
        _sorted_entries(batch)
        others = [name for name in batch if name in _TARGETS + _WEIGHTS]
        inputs = [name for name in batch if name not in others]
        choices = [inputs + list(more) for n in range(3) for more in itertools.combinations(others, n)]
        return {
            f"batch[{names[0]!r}]" if len(names) == 1 else f"{{key: batch[key] for key in {names}}}": (
                _entries(batch, names)
            )
            for names in choices
        }
    if not isinstance(batch, tuple) or isinstance(batch, Padded) or not batch:
        return {"batch": batch}
    if isinstance(batch, Dataset):
        return {"batch[0]": batch[0]}
    several = {f"tuple(batch[:{count}])": batch[:count] for count in range(2, len(batch) + 1)}
    return {"batch[0]": batch[0]} | several | ({"batch": batch} if hasattr(batch, "_fields") else {})


def has_targets(x: Any) -> bool:
    return isinstance(x, Mapping) and any(name in x for name in _TARGETS)


def _entries(batch: Mapping[Any, Any], names: list[Any]) -> Any:
    return batch[names[0]] if len(names) == 1 else {name: batch[name] for name in names}


def _sorted_entries(batch: Mapping[Any, Any]) -> tuple[Any, list[Any], list[Any]]:
    """The inputs, and the targets and the weights if there are any. Several inputs stay a dict."""
    inputs = [name for name in batch if name not in _TARGETS + _WEIGHTS]
    targets, weights = ([name for name in batch if name in names] for names in (_TARGETS, _WEIGHTS))
    if not inputs or len(targets) > 1 or len(weights) > 1:
        raise TypeError(
            "a batch that is a dict needs inputs, and at most one entry of targets and one of weights, but "
            f"has the inputs {inputs}, the targets {targets} and the weights {weights}. Give tuples (x, y)"
        )
    for name in inputs if len(inputs) > 1 else ():
        _refuse_text(batch[name], f"the entry {name!r} of a batch counts as an input")
    return _entries(batch, inputs), [batch[name] for name in targets], [batch[name] for name in weights]


def _refuse_text(entry: Any, role: str) -> None:
    values = entry.flat if isinstance(entry, np.ndarray) else entry if isinstance(entry, list | tuple) else ()
    if isinstance(first := next(iter(values), None), str | os.PathLike):
        raise TypeError(f"{role}, but holds text such as {str(first)!r}: leave it out of the batches")


def whole_batches(data: Any) -> Iterable[Any]:
    """`data` as batches that are as large as possible, since order and batch size don't change a figure."""
    if is_plain(data, DataLoader):
        return [data.data if data.named is None else data.named]
    return [data] if is_one_batch(data) else map(as_batch, data)


def repeatable(data: Any) -> Any:
    """`data`, or a list in place of an iterator. Each batch is copied, as a source may reuse its buffers."""
    return list(map(copy.deepcopy, data)) if isinstance(data, Iterator) else data


class NoBatches(ValueError):
    def __str__(self) -> str:
        return "the data is empty: it gave no batches. Is it an iterator that was used up?"


def check_not_empty(batches: list[Any]) -> None:
    if not batches:
        raise NoBatches


class Peekable:
    """An iterable of batches, whose first few can be looked at and are still given by the first pass."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self._batches = batches
        self._begun: Iterator[Any] | None = iter(batches)
        self._seen: list[Any] = []

    def peek(self, count: int) -> list[Any]:
        more = itertools.islice(self._begun or (), max(0, count - len(self._seen)))
        self._seen += (copy.deepcopy(as_batch(batch)) for batch in more)
        check_not_empty(self._seen)
        return self._seen[:count]

    def __iter__(self) -> Iterator[Any]:
        begun, seen, self._begun, self._seen = self._begun, self._seen, None, []
        return map(as_batch, self._batches if begun is None else itertools.chain(seen, begun))
