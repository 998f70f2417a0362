"""Seeded, stratified division of data into a training part and a test part."""

from typing import Any

import jax
import numpy as np

from ..arrays import map_arrays
from .dataset import Dataset


def split(
    data: Any, test: float = 0.2, *, seed: int = 0, stratify: Any = True, shuffle: bool = True
) -> tuple[Any, Any]:
    """Shuffles the rows of `data` and gives `(training, test)`, each built as `data` is.

    `data` is `(x, y)`, any other tuple of arrays with a row a sample, or one array or frame. `test` is the
    test part's share, or as an integer its number of rows. Each class of `y` (integers, text, one column or
    one-hot) gets its share of the test part to within one row. `stratify` may instead be an array of the
    groups to balance, a frame's column by name, or False. With `shuffle=False` the rows keep their order, and
    the test part is the last of them, as measurements over time need.

    >>> x, y = np.zeros((100, 3)), np.array([0] * 90 + [1] * 10)
    >>> (x_train, y_train), (x_test, y_test) = jf.datasets.split((x, y), 0.2, seed=1)
    >>> x_train.shape, np.bincount(y_test)
    ((80, 3), array([18,  2]))
    """
    lengths = jax.tree.leaves(map_arrays(len, data))
    if len(set(lengths)) != 1:
        raise ValueError(f"split needs arrays with the same number of rows, but they have {lengths}")
    rows = lengths[0]
    held_out = _test_rows(test, rows)
    if not shuffle:
        if not isinstance(stratify, bool | None):
            raise ValueError("a split in the order of the rows can't balance groups: leave out stratify=")
        return _take(data, np.arange(rows - held_out)), _take(data, np.arange(rows - held_out, rows))
    random = np.random.default_rng(seed)

    # With the classes side by side, in a random order, evenly spaced picks give each its share.
    groups = _groups(data, stratify, rows)
    order = random.permutation(rows)
    order = order[np.argsort(random.permutation(groups.max() + 1)[groups[order]], kind="stable")]
    picks = (np.arange(held_out) * rows + random.integers(rows)) // held_out
    training_rows, test_rows = np.delete(order, picks), order[picks]
    return _take(data, random.permutation(training_rows)), _take(data, random.permutation(test_rows))


def _test_rows(test: float, rows: int) -> int:
    is_count = isinstance(test, int | np.integer)
    if not is_count and not 0 < test < 1:
        raise ValueError(f"test must be a share between 0 and 1 or a whole number of rows, but is {test}")
    count = int(test) if is_count else round(test * rows)
    if not 0 < count < rows:
        raise ValueError(
            f"test={test} would put {count} of the {rows} rows in the test part, so a part is empty"
        )
    return count


def _groups(data: Any, stratify: Any, rows: int) -> np.ndarray:
    """The number of each row's class; all are 0 where there is nothing to balance."""
    none = np.zeros(rows, np.intp)
    if stratify is False or stratify is None:
        return none
    if isinstance(stratify, str):
        if stratify not in getattr(data, "columns", ()):
            raise ValueError(f"stratify={stratify!r} must name a column of the frame that is split")
        stratify = data[stratify]
    if stratify is not True:
        labels = _labels(stratify)
        if labels is None or len(labels) != rows:
            raise ValueError(
                f"stratify needs a label for each of the {rows} rows, but is {np.shape(stratify)}"
            )
    elif isinstance(data, tuple) and len(data) > 1 and not isinstance(data[1], tuple | dict):
        labels = _labels(data[1])
    else:
        labels = None
    return none if labels is None else np.unique(labels, return_inverse=True)[1]


def _labels(target: Any) -> np.ndarray | None:
    """A label a row, where `target` is a vector, one column or one-hot."""
    target = np.asarray(target)
    if target.size == len(target):
        return target.ravel().astype(str) if target.dtype == object else target.ravel()
    if target.ndim == 2 and (target.sum(axis=1) == 1).all():
        return target.argmax(axis=1)
    return None


def _take(data: Any, rows: np.ndarray) -> Any:
    def take(array: Any) -> Any:
        if isinstance(array, list):
            return [array[row] for row in rows]
        return getattr(array, "iloc", array)[rows]

    part = map_arrays(take, data)
    return Dataset(part, data.classes, data.features, data.targets) if isinstance(data, Dataset) else part
