"""The figures of each epoch."""

from typing import Any

import numpy as np


class History:
    """Grows by doubling, so that showing it to a callback after each epoch copies nothing."""

    def __init__(self, earlier: dict[str, Any]) -> None:
        self._columns = {name: np.array(values) for name, values in earlier.items()}

    def write(self, epoch: int, records: dict[str, np.ndarray]) -> None:
        """Stores the records of the epochs from `epoch` on."""
        for name, values in records.items():
            column = self._columns.get(name, values[:0])
            # A run that goes on in float64 has figures to match.
            dtype = np.promote_types(column.dtype, values.dtype) if len(column) else values.dtype
            self._columns[name] = column.astype(dtype, copy=name not in self._columns)
            self._reserve(name, epoch + len(values))[epoch : epoch + len(values)] = values

    def until(self, epoch: int) -> dict[str, np.ndarray]:
        """One value an epoch for each figure: NaN for epochs that didn't record it."""
        names = sorted(self._columns, key=lambda name: (name.startswith("val_"), not name.endswith("loss")))
        return {name: self._reserve(name, epoch)[:epoch] for name in names}

    def _reserve(self, name: str, epochs: int) -> np.ndarray:
        column = self._columns[name]
        if len(column) < epochs:
            grown = np.full((max(epochs, 2 * len(column)), *column.shape[1:]), np.nan, column.dtype)
            grown[: len(column)] = column
            column = self._columns[name] = grown
        return column
