"""Telling the user that a pause is the compiler's."""

import contextlib
import contextvars
import sys
import threading
from collections.abc import Iterator

_QUIET_SECONDS = 1.0
_NOTICE = "jaxflux is compiling..."
# During training, its `progress=`.
shows_progress = contextvars.ContextVar[bool | None]("shows_progress", default=None)


def is_watched() -> bool:
    """Whether the output goes to a terminal or a notebook."""
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Shows a notice if the block lasts over a second, and wipes it afterwards."""
    if not (is_watched() if (wanted := shows_progress.get()) is None else wanted):
        yield
        return
    shown = threading.Event()

    def show() -> None:
        shown.set()
        print(_NOTICE, end="\r", file=sys.stderr, flush=True)

    timer = threading.Timer(_QUIET_SECONDS, show)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        if shown.is_set():
            print(" " * len(_NOTICE), end="\r", file=sys.stderr, flush=True)
