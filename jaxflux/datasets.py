"""Data sets as arrays: the MNIST family, folders of photos, tables and tensorflow-datasets."""

from typing import TYPE_CHECKING, Any

from .data import catalogue
from .data.dataset import Dataset, DataUnavailableError
from .data.folders import image_folder
from .data.mnist import fashion_mnist, mnist
from .data.splitting import split
from .paths import PathLike

if TYPE_CHECKING:
    from .data.tables import table

__all__ = [
    "DataUnavailableError",
    "Dataset",
    "fashion_mnist",
    "image_folder",
    "load",
    "mnist",
    "split",
    "table",
]


def load(name: str, split: str = "train", data_dir: PathLike | None = None) -> Any:
    """A split of any tensorflow-datasets set, such as "train" or "train[:10%]", in memory.

    Gives `(x, y)` where the set names its input and target, or else a dict of all its features. Each has a
    row a sample: pictures are float32 in [0, 1], labels int32 with their names in `.classes`, and a feature
    whose shape varies is a list. The set is prepared once, in `data_dir` or else where tensorflow-datasets
    keeps its sets. That step may need TensorFlow, but never does for "mnist" and "fashion_mnist".

    >>> measurements, species = jf.datasets.load("iris", "train")  # doctest: +SKIP
    >>> measurements.shape, species.shape  # doctest: +SKIP
    ((150, 4), (150,))
    """
    readers = {"mnist": mnist, "fashion_mnist": fashion_mnist}
    if name not in readers:
        return catalogue.load(name, split, data_dir)
    if split in ("train", "test"):
        return readers[name](split, data_dir)
    return catalogue.select(split, {part: readers[name](part, data_dir) for part in ("train", "test")})


# A type checker that saw this would accept any misspelt name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        # Importing pandas takes longer than reading MNIST, so it waits until a table is wanted.
        if name == "table":
            from .data.tables import table

            return table
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
