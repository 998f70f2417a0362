"""Functions that training calls after an epoch."""

import math
import time
from collections.abc import Callable
from typing import Any


class Throttled:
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


def throttle(function: Callable[..., Any], seconds: float) -> Throttled:
    """`function`, called the first time and then at most once in `seconds`; other calls do nothing.

    As a callback of `train` it costs nothing in between: the compiled loop runs on over many epochs.

    >>> report = jf.throttle(print, 60)
    >>> for number in range(3):
    ...     report(number)
    0
    """
    if not callable(function) or not seconds >= 0:
        raise ValueError(f"throttle takes a function and then seconds, but got {function!r} and {seconds!r}")
    return Throttled(function, seconds)


def is_due(callback: Callable[..., Any]) -> bool:
    return not isinstance(callback, Throttled) or callback.is_due
