"""The progress bar."""

import sys
import time
from collections.abc import Callable
from typing import Any

_QUIET_SECONDS = 1.0


class ProgressBar:
    """With `wanted=None` it appears on a terminal or in a notebook, once the run has lasted a second."""

    def __init__(self, wanted: bool | None, epochs: int) -> None:
        self._epochs = epochs
        self._bar: Any = None
        self._start = time.monotonic()
        self._delay = 0.0 if wanted else _QUIET_SECONDS
        watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        self._enabled = watched if wanted is None else wanted

    def show(self, epochs_done: float, history: Callable[[], dict[str, Any]]) -> None:
        if not self._enabled or time.monotonic() - self._start < self._delay:
            return
        if self._bar is None:
            from tqdm.auto import tqdm

            layout = "{percentage:3.0f}%|{bar}| epoch {n:.1f}/{total} [{elapsed}<{remaining}{postfix}]"
            self._bar = tqdm(total=self._epochs, initial=epochs_done, bar_format=layout)
        latest = {name: f"{v[-1]:.4g}" for name, v in history().items() if v.ndim == 1 and len(v)}
        self._bar.set_postfix(latest, refresh=False)
        self._bar.update(min(epochs_done, self._epochs) - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
