"""Functions that training calls with the run, and when it calls them."""

import math
import time
from collections.abc import Callable, Iterable
from typing import Any

from ..results import Run

Callback = Callable[[Run], Any]

# Within a row, callbacks come no more often than this, and after this many times what a look has cost.
_LEAST_SECONDS, _WORK_A_LOOK = 0.05, 4


class Throttled:
    """One that `catches_up` reads whole rows from the history, and has a `finish` for the last."""

    catches_up = False

    def __init__(self, function: Callable[..., Any], seconds: float) -> None:
        self.function, self.seconds = function, seconds
        self._last_call = -math.inf

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._last_call >= self.seconds

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.is_due:
            return None
        self._last_call = time.monotonic()
        return self.function(*args, **kwargs)

    def finish(self, run: Run) -> None:
        raise NotImplementedError


def throttle(function: Callable[..., Any], seconds: float) -> Throttled:
    """`function`, called the first time and then at most once in `seconds`; other calls do nothing.

    As a callback of `train` it costs nothing in between: the compiled loop runs on over many epochs. Where
    an epoch takes longer than `seconds`, it is also called within the epoch.

    >>> report = jf.throttle(print, 60)
    >>> for number in range(3):
    ...     report(number)
    0
    """
    if not callable(function) or not seconds >= 0:
        raise ValueError(f"throttle takes a function and then seconds, but got {function!r} and {seconds!r}")
    return Throttled(function, seconds)


class Callbacks:
    """The callbacks of one call. All are called at the end of a row, and throttled ones within a long row."""

    def __init__(self, given: Iterable[Callback] | Callback = ()) -> None:
        callbacks = [given] if callable(given) else list(given)
        if not all(callable(one) and not isinstance(one, type) for one in callbacks):
            raise TypeError(f"each callback must be a function of the run, but got {callbacks}")
        throttled = [one for one in callbacks if isinstance(one, Throttled)]
        self._late = [one for one in throttled if one.catches_up]
        self._timed = [one for one in throttled if not one.catches_up]
        # Those that only read come last, and so see what the others have added.
        self._all = sorted(callbacks, key=lambda one: any(one is late for late in self._late))
        self._since: float | None = None
        self._cost: float | None = None

    def __bool__(self) -> bool:
        return bool(self._all)

    @property
    def interval(self) -> float:
        """The seconds after which one may want a look, even within a row."""
        return max(_LEAST_SECONDS, min((one.seconds for one in self._timed), default=math.inf))

    def at_row_end(self) -> list[Callback]:
        return [one for one in self._all if not isinstance(one, Throttled) or one.is_due]

    def within_row(self) -> list[Callback]:
        # The clock starts at the first look, as compiling is no part of a row.
        self._since = self._since or time.monotonic()
        waited = time.monotonic() - self._since
        if waited < max(_LEAST_SECONDS, _WORK_A_LOOK * (self._cost or 0)):
            return []
        return [one for one in self._timed if one.is_due and waited >= one.seconds]

    def restart_clock(self) -> None:
        self._since = time.monotonic()

    def note_cost(self, seconds: float) -> None:
        # The first look compiles.
        self._cost = 0.0 if self._cost is None else seconds

    def finish(self, run: Callable[[], Run]) -> None:
        for one in self._late:
            one.finish(run())
