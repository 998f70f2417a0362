"""Saving a run as it goes, and when it is told to end."""

import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .. import saving
from .run import Run


class Terminated(SystemExit):
    """SIGTERM, as an exception, so that the run is saved on the way out."""


class Checkpoint:
    def __init__(self, path: str | os.PathLike[str], seconds: float, model: Any, *, continues: bool) -> None:
        self._path, self._seconds, self._model = Path(path), seconds, model
        self._last_save = -math.inf
        if not (self._path.is_file() and self._path.stat().st_size):
            return
        if continues:
            # Refuses a file that holds another model.
            saving.load(path, model)
        else:
            raise FileExistsError(
                f"the checkpoint {path} holds an earlier run. To continue it, pass jf.load(path)[1] in place "
                "of the parameters; to start afresh, delete it or choose another path"
            )

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._last_save >= self._seconds

    def save(self, run: Run) -> None:
        saving.save(self._path, self._model, run)
        self._last_save = time.monotonic()


@contextlib.contextmanager
def sigterm_as_exception() -> Iterator[None]:
    """Raises `Terminated` on SIGTERM, and passes the signal on once the block has been left."""
    previous = signal.getsignal(signal.SIGTERM)
    if threading.current_thread() is not threading.main_thread() or previous is signal.SIG_IGN:
        yield
        return

    def terminate(number: int, _: Any) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise Terminated(128 + number)

    signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    except Terminated:
        if callable(previous):
            previous(signal.SIGTERM, None)
        raise
    finally:
        signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)
