"""Where a run is, in epochs, steps and rows of its history, and where a call ends."""

import math
from typing import Any, NamedTuple

import numpy as np


class Place(NamedTuple):
    """Replaced in one assignment, so that Ctrl-C always finds it whole.

    `position` counts the steps within the epoch, and `filled` those within the row.
    """

    state: Any
    epoch: int = 0
    step: int = 0
    position: int = 0
    rows: int = 0
    filled: int = 0
    stopped: bool = False


class Span(NamedTuple):
    """A row ends with each epoch, or else where the run's steps are a multiple of `every`.

    `per_epoch` is None where only the data's end shows it. The loop ends rows by itself if it `closes`.
    """

    end_epoch: float
    end_step: float
    every: int | None
    per_epoch: int | None
    closes: bool

    def is_over(self, at: Place) -> bool:
        return at.stopped or at.epoch >= self.end_epoch or at.step >= self.end_step

    def last_epoch(self, at: Place) -> int:
        """The first epoch that this call doesn't reach, as far as that is known."""
        if self.end_epoch < math.inf:
            return int(self.end_epoch)
        return at.epoch + -(-(at.position + int(self.end_step) - at.step) // (self.per_epoch or 1))

    def left_in_row(self, at: Place) -> float:
        if self.every:
            return self.every - at.step % self.every
        return self.per_epoch - at.position if self.per_epoch else math.inf

    def ends_row(self, at: Place, ends_epoch: bool) -> bool:
        return at.filled > 0 and (at.step % self.every == 0 if self.every else ends_epoch)

    def after(self, at: Place, state: Any, taken: int, stopped: bool) -> tuple[Place, np.ndarray]:
        """The place so many steps later, and the steps at which the loop has ended rows on the way."""
        step, epochs, position, filled = at.step + taken, 0, at.position + taken, at.filled + taken
        ends = np.empty(0, np.int64)
        if self.closes:
            first, length = at.step + int(self.left_in_row(at)), self.every or self.per_epoch
            ends = np.arange(first, step + 1, length, dtype=np.int64)
            filled = step - int(ends[-1]) if len(ends) else filled
        # An epoch whose row the host has yet to end isn't complete.
        if self.per_epoch and (self.closes or self.every):
            epochs, position = divmod(position, self.per_epoch)
        return Place(state, at.epoch + epochs, step, position, at.rows + len(ends), filled, stopped), ends
