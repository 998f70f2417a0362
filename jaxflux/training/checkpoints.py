"""Saving a run as it goes."""

import math
import time
from typing import Any

import numpy as np

from .. import saving
from ..paths import PathLike, resolve
from ..results import Run, ended_rows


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
    # A row that is still open has other figures at a later step.
    rows = len(losses[0]) if saved.step == run.step and "open_row" in run.cursor else ended_rows(saved)
    if rows == 0 and saved.step and saved.cursor.get("seed") != run.cursor.get("seed"):
        return False
    return np.array_equal(losses[0][:rows], losses[1][:rows], equal_nan=True)
