"""Saving a run as it goes."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import saving
from ..paths import PathLike, resolve
from ..results import Run, ended_rows
from ..runtime.hosts import HostError
from ..runtime.placement import Placement


class Checkpoint:
    """Refuses a file that holds work which the run doesn't: it may hold only an earlier state of that run."""

    def __init__(
        self, path: PathLike, seconds: float, model: Any, earlier: Run | None, home: Placement
    ) -> None:
        # Absolute, as a callback may change the working folder.
        self._path, self._seconds, self._model = resolve(path).absolute(), seconds, model
        self._last_save = -math.inf
        self._hosts, self._is_shared = home.hosts, home.hosts.are_several and home.splits_state
        if self._is_shared:
            saving.shards.require_orbax()
        self._writes = home.is_primary or self._is_shared
        is_taken = home.is_primary and self._path.is_file() and self._path.stat().st_size
        if is_taken and not (earlier and _leads_to(saving.records_in(self._path, model), earlier)):
            raise FileExistsError(
                f"the checkpoint {path} holds "
                f"{'another run, or a later state' if earlier else 'an earlier run'}. "
                "To continue it, pass jf.load(path)[1] in place of the parameters; to start afresh, delete "
                "it or "
                "choose another path"
            )

    @property
    def is_due(self) -> bool:
        """By the first host's clock, where all must write."""
        is_due = time.monotonic() - self._last_save >= self._seconds
        return self._hosts.exchange("the checkpoint", is_due)[0] if self._is_shared else is_due

    def save(self, run: Callable[[], Run], *, alone: bool = False) -> None:
        """`alone`, no other host is waited for."""
        if alone and self._is_shared:
            raise HostError("each host has only a part of the parameters")
        if self._writes:
            saving.save(self._path, self._model, run())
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
