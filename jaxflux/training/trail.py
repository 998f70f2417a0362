"""The way back to the last good state, for a loop that overwrites the only one on the device.

It is a spare state, which takes no room on the device, and the calls that have been made since. They are
made again only after a divergence or an error.
"""

import time
from collections.abc import Callable
from typing import Any

from ..arrays import byte_size
from ..runtime.shares import set_aside
from .loop.place import Place

# A new spare is due after so many seconds of training, and so many times as long as the last one took.
_LEAST_SECONDS, _WORK_A_COPY = 5.0, 50
# It is also due once the batches that are kept outweigh both this and the state.
_KEPT_BYTES = 2**26

# From a state to the next; None if that isn't finite.
Call = Callable[[Any], Any]


class Trail:
    def __init__(self, spare: Callable[[], Any], at: Place, cost: float = 0.0) -> None:
        """`spare()` makes the state that `at` has now."""
        self._spare, self._start, self._cost = spare, at._replace(state=None), cost
        self._calls: list[tuple[Call, Place]] = []
        self._room, self._seconds = max(_KEPT_BYTES, byte_size(at.state)), 0.0

    @classmethod
    def from_copy(cls, at: Place) -> Trail:
        started = time.perf_counter()
        return cls(set_aside(at.state), at, time.perf_counter() - started)

    @property
    def is_empty(self) -> bool:
        return not self._calls

    @property
    def is_long(self) -> bool:
        return self._room < 0 or self._seconds > max(_LEAST_SECONDS, _WORK_A_COPY * self._cost)

    def hold(self, size: int) -> None:
        """Counts so many bytes of batches, which the coming calls keep alive."""
        self._room -= size

    def add(self, call: Call, at: Place, seconds: float = 0.0) -> None:
        self._calls.append((call, at._replace(state=None)))
        self._seconds += seconds

    def retrace(self, own: Callable[[Any], Any], at: Place) -> Place:
        """`at` with its state made again. `own(spare)` gives one that may be overwritten.

        A GPU may round otherwise the second time. If it then diverges sooner, this gives an earlier place.
        """
        state = own(self._spare())
        for number, (call, _) in enumerate(self._calls):
            if (state := call(state)) is None:
                del self._calls[number:]
                return self.retrace(own, self._calls[-1][1] if self._calls else self._start)
        return at._replace(state=state)
