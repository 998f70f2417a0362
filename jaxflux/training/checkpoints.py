"""Saving a run as it goes, and when it is told to end."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import saving
from ..paths import PathLike, resolve
from ..results import Run


class Terminated(SystemExit):
    """SIGTERM, as an exception, so that the run is saved on the way out."""


class Checkpoint:
    """Refuses a file that holds work which the run doesn't: it may hold only an earlier state of that run."""

    def __init__(self, path: PathLike, seconds: float, model: Any, earlier: Run | None) -> None:
        # Absolute, as a callback may change the working folder.
        self._path, self._seconds, self._model = resolve(path).absolute(), seconds, model
        self._last_save = -math.inf
        is_taken = self._path.is_file() and self._path.stat().st_size
        if is_taken and not (earlier and _leads_to(saving.load(self._path, model)[1], earlier)):
            raise FileExistsError(
                f"the checkpoint {path} holds "
                f"{'another run, or a later state' if earlier else 'an earlier run'}. "
                "To continue it, pass jf.load(path)[1] in place of the parameters; to start afresh, delete "
                "it or "
                "choose another path"
            )

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._last_save >= self._seconds

    def save(self, run: Run) -> None:
        saving.save(self._path, self._model, run)
        self._last_save = time.monotonic()


def _leads_to(saved: Any, run: Run) -> bool:
    if not isinstance(saved, Run) or saved.step > run.step:
        return False
    losses = [np.asarray(one.history.get("loss", ()), np.float32) for one in (saved, run)]
    return np.array_equal(losses[0], losses[1][: len(losses[0])], equal_nan=True)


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
