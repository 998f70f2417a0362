"""A CSV file as arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from .dataset import Dataset, PathLike, natural_order


def table(path: PathLike, *, features: Sequence[str] | None = None, target: str | None = None) -> Any:
    """A CSV file as a pandas frame or, with `target`, as `(x, y)`.

    `x` is float32 `(N, features)`. A text target gives int32 `(N,)` and `.classes`, a numeric one `(N, 1)`.
    """
    frame = pd.read_csv(path)
    if target is None:
        return frame if features is None else frame[list(features)]
    names = list(features or frame.columns.drop(target))
    x = frame[names].to_numpy(np.float32)
    if pd.api.types.is_numeric_dtype(frame[target]):
        return Dataset((x, frame[[target]].to_numpy(np.float32)), features=names)
    classes = sorted(frame[target].unique(), key=natural_order)
    return Dataset((x, pd.Index(classes).get_indexer(frame[target]).astype(np.int32)), classes, names)
