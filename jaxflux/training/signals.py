"""Ctrl-C and SIGTERM during a run."""

import contextlib
import ctypes
import itertools
import signal
import threading
from collections.abc import Generator
from typing import Any

import jax

from ..blocks import block


class Terminated(SystemExit):
    """SIGTERM, as an exception, so that the run is saved on the way out."""


@block
def sigterm_as_exception() -> Generator[None]:
    """Raises `Terminated` on SIGTERM, and passes the signal on once the block has been left."""
    previous = signal.getsignal(signal.SIGTERM)
    if threading.current_thread() is not threading.main_thread() or previous is signal.SIG_IGN:
        yield
        return

    def terminate(number: int, _: Any) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise Terminated(128 + number)

    with _passing_on_sigterm(), _handled(signal.SIGTERM, terminate):
        yield


@block
def _passing_on_sigterm() -> Generator[None]:
    previous = signal.getsignal(signal.SIGTERM)
    try:
        yield
    except Terminated:
        if callable(previous):
            previous(signal.SIGTERM, None)
        raise


@block
def signals_deferred(wanted: bool = True) -> Generator[None]:
    """Ctrl-C and SIGTERM wait for the block to end."""
    is_main = wanted and threading.current_thread() is threading.main_thread()
    handlers: dict[int, Any] = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM) if is_main}
    handlers = {number: handler for number, handler in handlers.items() if callable(handler)}
    waiting: list[tuple[int, Any]] = []
    try:
        for number in handlers:
            signal.signal(number, lambda *arguments: waiting.append(arguments))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number, frame in waiting:
            handlers[number](number, frame)


class Notices:
    """On several hosts a signal only leaves a notice, which all heed together, at one and the same step."""

    # JAX wants its sync points numbered without a gap, over the whole life of the process.
    _sync_points = itertools.count(1)

    def __init__(self) -> None:
        self._numbers: list[int] = []

    @block
    def taken(self) -> Generator[None]:
        """A notice that comes too late to be heeded goes on to the earlier handler."""
        is_main = threading.current_thread() is threading.main_thread()
        wanted = [n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) is not signal.SIG_IGN]
        with _passing_on_sigterm(), contextlib.ExitStack() as stack:
            stack.callback(self._pass_on)
            for number in wanted if is_main else ():
                stack.enter_context(_handled(number, lambda number, _: self._numbers.append(number)))
            yield

    def _pass_on(self) -> None:
        for number in set(self._numbers):
            signal.raise_signal(number)

    def pending(self) -> int:
        """The number of a signal, or 0. JAX has noted any SIGTERM that came before the block."""
        from jax.experimental.multihost_utils import reached_preemption_sync_point

        has_service = jax.config.jax_enable_preemption_service  # type: ignore[attr-defined]
        is_preempted = has_service and reached_preemption_sync_point(next(self._sync_points))
        return max([*self._numbers, signal.SIGTERM * is_preempted])

    def heed(self, number: int) -> None:
        if number:
            self._numbers.clear()
            raise KeyboardInterrupt if number == signal.SIGINT else Terminated(128 + number)


@block
def _handled(number: int, handler: Any) -> Generator[None]:
    """Afterwards even a handler that Python doesn't know of is back, as JAX's for SIGTERM is."""
    get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    put = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(("PyOS_setsig", ctypes.pythonapi))
    native, previous = get(number), signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous or signal.SIG_DFL)
        put(number, native)
