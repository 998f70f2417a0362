"""An iterator of batches, which can be read only once, and yet loses none between two calls of `train`."""

import copy
import itertools
import threading
from collections.abc import Iterator
from typing import Any

from ...data.batches import as_batch, check_not_empty
from ...data.per_host import PerHost
from ...results import Run

_END = object()


class Tape:
    """Keeps the batches that were read ahead until they have been trained on.

    It goes with the `Run`, in memory only, so that the same iterator continues where training stopped.
    """

    def __init__(self, source: Iterator[Any]) -> None:
        self._source, self._iterator = source, iter(source)
        # The first batches stay, as they are what each call plans by.
        self._head: list[Any] = []
        self._kept: dict[int, Any] = {}
        # So many batches have been read, and so many released. A position plus `_shift` is a number.
        self.count = self._released = self._shift = 0
        # A thread of an interrupted call may still be reading.
        self._lock = threading.Lock()

    def go_with(self, run: Run) -> None:
        vars(run)["_tape"] = self

    @staticmethod
    def or_else(data: Any, run: Run | None) -> Any:
        """The run's tape if `data` is its iterator, and otherwise `data`."""
        if isinstance(data, PerHost):
            return PerHost(Tape.or_else(data.data, run))
        tape = vars(run).get("_tape") if run else None
        return tape if tape is not None and tape._source is data else data

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def peek(self, count: int) -> list[Any]:
        while len(self._head) < count and not self._released:
            if (batch := self._batch(len(self._head))) is _END:
                break
            self._head.append(batch)
        check_not_empty(self._head)
        return self._head[:count]

    def batches(self, position: int) -> Iterator[Any]:
        """From that position on or, if that is gone, from the first batch that no run has trained on."""
        self._shift = max(self._shift, self._released - position)
        self.release(position)
        batches = map(self._batch, itertools.count(self._released))
        return itertools.takewhile(lambda batch: batch is not _END, batches)

    def release(self, position: int) -> None:
        """Forgets the batches before that position."""
        first, self._released = self._released, position + self._shift
        for number in range(first, min(self._released, self.count)):
            self._kept.pop(number, None)

    def _batch(self, number: int) -> Any:
        with self._lock:
            while self.count <= number and (batch := next(self._iterator, _END)) is not _END:
                if self.count >= self._released:
                    # A source may use its buffers again.
                    self._kept[self.count] = copy.deepcopy(as_batch(batch))
                self.count += 1
            return self._kept.get(number, _END)
