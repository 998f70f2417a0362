"""The progress bar."""

import time
from collections.abc import Callable
from typing import Any

from ...results import latest_figures
from ...runtime.waiting import is_watched

_QUIET_SECONDS = 1.0


class ProgressBar:
    """With `wanted=None` it appears on a terminal or in a notebook, once the run has lasted a second."""

    def __init__(self, wanted: bool | None, total: int, unit: str) -> None:
        self._total, self._unit = total, unit
        self._bar: Any = None
        self._start = time.monotonic()
        self._delay = 0.0 if wanted else _QUIET_SECONDS
        self._enabled = is_watched() if wanted is None else wanted

    def show(self, done: float, history: Callable[[], dict[str, Any]]) -> None:
        if not self._enabled or time.monotonic() - self._start < self._delay:
            return
        if self._bar is None:
            from tqdm.auto import tqdm

            count = "epoch {n:.1f}" if self._unit == "epoch" else "step {n:.0f}"
            layout = "{percentage:3.0f}%|{bar}| " + count + "/{total} [{elapsed}<{remaining}{postfix}]"
            self._bar = tqdm(total=self._total, initial=done, bar_format=layout)
        self._bar.set_postfix(latest_figures(history()), refresh=False)
        self._bar.update(min(done, self._total) - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
