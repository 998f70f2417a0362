"""Data sets as arrays: the MNIST family, folders of photos, CSV files and tensorflow-datasets."""

from .data.dataset import Dataset, DataUnavailableError
from .data.mnist import fashion_mnist, mnist
from .data.splitting import split
from .data.tables import table

__all__ = [
    "DataUnavailableError",
    "Dataset",
    "fashion_mnist",
    "mnist",
    "split",
    "table",
]
