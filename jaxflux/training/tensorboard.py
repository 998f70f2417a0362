"""The history as a log for TensorBoard."""

import time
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
    The folder shows one run: its whole history, in place of any that it showed before. `write(run)` logs a
    run that has already ended. It needs `pip install tensorboardX`.

    >>> import tempfile
    >>> log = jf.TensorBoard(tempfile.mkdtemp())
    >>> run = jf.minimize(lambda p, batch, key: p**2, 1.0, jf.Descent(), steps=50, every=10, callbacks=log)
    >>> [path.name[:19] for path in log.folder.iterdir()]
    ['events.out.tfevents']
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
        # The losses of the rows that have been written, which tell whether a run continues them.
        self._written = np.empty(0)

    def write(self, run: Run) -> None:
        """Writes the rows that this object hasn't written yet, and closes the file."""
        try:
            self._append(run)
        finally:
            if self._writer is not None:
                self._writer.close()
            self._writer = None

    finish = write

    def _append(self, run: Run) -> None:
        losses, steps, first = run.history["loss"], row_steps(run), len(self._written)
        if not np.array_equal(losses[:first], self._written):
            first = 0
        if first == len(losses) or jax.process_index():
            return
        if self._writer is None:
            # Files are named by the second, so two in one second need a suffix.
            suffix, purge = f".{time.time_ns()}", None if first else 0
            self._writer = self._open(
                str(self.folder), purge_step=purge, flush_secs=1, filename_suffix=suffix
            )
        for name, values in columns_of(run.history).items():
            for row in first + np.flatnonzero(~np.isnan(values[first:] + steps[first:])):
                if name != "step":
                    self._writer.add_scalar(name, float(values[row]), int(steps[row]))
        self._written = losses[: ended_rows(run)].copy()
