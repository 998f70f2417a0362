"""The history as a log for TensorBoard."""

import contextlib
import itertools
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ..paths import PathLike, resolve
from ..results import Run, columns_of, ended_rows, row_steps
from .callbacks import Throttled

_SECONDS_BETWEEN_WRITES = 5.0


class TensorBoard(Throttled):
    """A callback that writes each figure of the history, against the step, into a folder.

    It writes what is new every few seconds and when training ends, so the compiled loop runs on in between.
    Each run gets the next numbered subfolder, with its whole history. `write(run)` logs a run that has
    already ended. It needs `pip install tensorboardX`.

    >>> import tempfile
    >>> log = jf.TensorBoard(tempfile.mkdtemp())
    >>> run = jf.minimize(lambda p, batch, key: p**2, 1.0, jf.Descent(), steps=50, every=10, callbacks=log)
    >>> [path.name for path in log.folder.iterdir()]
    ['1']
    """

    catches_up = True

    def __init__(self, folder: PathLike) -> None:
        try:
            from tensorboardX import SummaryWriter
        except ModuleNotFoundError as error:
            error.add_note("jf.TensorBoard needs it: pip install tensorboardX")
            raise
        super().__init__(self._append, _SECONDS_BETWEEN_WRITES)
        self.folder, self._open = resolve(folder).absolute(), SummaryWriter
        self.folder.mkdir(parents=True, exist_ok=True)
        self._writer: Any = None
        self._subfolder: Path | None = None
        # The run's seed and the losses of its rows so far, which tell whether a run continues the log.
        self._seed, self._written, self._step = -1, np.empty(0), 0

    def write(self, run: Run) -> None:
        """Writes the rows that this object hasn't written yet, and closes the file."""
        try:
            self._append(run)
        finally:
            self._close()

    finish = write

    def _append(self, run: Run) -> None:
        losses, steps, first = run.history["loss"], row_steps(run), len(self._written)
        if not len(losses) or jax.process_index():
            return
        seed = int(run.cursor.get("seed", 0))
        if seed != self._seed or run.step < self._step or not np.array_equal(losses[:first], self._written):
            self._subfolder, first = self._new_subfolder(), 0
        if self._writer is None:
            # Files are named by the second, so two in one second need a suffix.
            suffix = f".{time.time_ns()}"
            self._writer = self._open(str(self._subfolder), flush_secs=1, filename_suffix=suffix)
        for name, values in columns_of(run.history).items():
            for row in first + np.flatnonzero(~np.isnan(values[first:] + steps[first:])):
                if name != "step":
                    self._writer.add_scalar(name, float(values[row]), int(steps[row]))
        self._seed, self._written, self._step = seed, losses[: ended_rows(run)].copy(), run.step

    def _close(self) -> None:
        if self._writer is not None:
            self._writer.close()
        self._writer = None

    def _new_subfolder(self) -> Path:
        self._close()
        # TensorBoard would join two runs in one folder into one curve.
        for number in itertools.count(1):
            with contextlib.suppress(FileExistsError):
                (path := self.folder / str(number)).mkdir()
                break
        return path
