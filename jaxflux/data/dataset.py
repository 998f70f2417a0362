"""What the readers of data give, and what they raise when there is none."""

import re
from collections.abc import Iterable
from typing import Any, Self

import jax

from ..columns.matching import is_frame


class DataUnavailableError(FileNotFoundError):
    """A data set is not on this machine and couldn't be downloaded. The message says what to put where.

    >>> issubclass(jf.datasets.DataUnavailableError, FileNotFoundError)
    True
    """


@jax.tree_util.register_pytree_node_class
class Dataset(tuple[Any, Any]):
    """The tuple `(x, y)`, with a row a sample, that also remembers its names.

    `classes[i]` is the name of class `i`, and `features[j]` and `targets[j]` those of column `j` of a
    table's `x` and `y`. Each is empty where it doesn't apply.

    >>> data = jf.datasets.Dataset((np.eye(2), np.array([1, 0])), classes=["apple", "banana"])
    >>> x, y = data
    >>> data.classes[y[0]]
    'banana'
    """

    classes: tuple[str, ...]
    features: tuple[str, ...]
    targets: tuple[str, ...]

    def __new__(
        cls,
        arrays: Iterable[Any],
        classes: Iterable[str] = (),
        features: Iterable[str] = (),
        targets: Iterable[str] = (),
    ) -> Self:
        self = super().__new__(cls, arrays)
        self.classes, self.features, self.targets = tuple(classes), tuple(features), tuple(targets)
        return self

    def tree_flatten(self) -> tuple[tuple[Any, ...], None]:
        return tuple(self), None

    @classmethod
    def tree_unflatten(cls, _: None, arrays: Iterable[Any]) -> Self:
        # The names stay behind, so that they never make JAX compile again.
        return cls(arrays)


def has_names(batch: Any) -> bool:
    if isinstance(batch, Dataset) and (batch.features or batch.classes):
        return True
    parts = tuple(batch.values()) if isinstance(batch, dict) else batch
    return is_frame(batch) or (isinstance(parts, tuple) and any(map(has_names, parts)))


def natural_order(name: str) -> tuple[list[Any], str]:
    """A sorting key that ignores letter case and puts "class 2" before "class 10"."""
    parts = re.split(r"([0-9]+)", name.casefold())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], name
