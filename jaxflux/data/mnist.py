"""MNIST and Fashion-MNIST, from a user's copy or a verified download."""

import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..paths import PathLike, cache_root, resolve
from . import catalogue, idx
from .dataset import Dataset, DataUnavailableError

_FILES = {
    "train": ("train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"),
    "test": ("t10k-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte.gz"),
}
_CLOTHES = [
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
]


class _Contents(NamedTuple):
    """A split's size and CRC-32 sums. They are of the data, so they hold whatever compressed it."""

    rows: int
    images: int
    labels: int
    first_image: int


class _Set(NamedTuple):
    name: str
    title: str
    classes: list[str]
    splits: dict[str, _Contents]


_SETS = {
    "mnist": _Set(
        "mnist",
        "MNIST",
        list("0123456789"),
        {
            "train": _Contents(60_000, 0xF3639B56, 0xBA07E8EF, 0x90A92752),
            "test": _Contents(10_000, 0xE4CA5F57, 0xEE8604D9, 0x7EB3CD06),
        },
    ),
    "fashion_mnist": _Set(
        "fashion_mnist",
        "Fashion-MNIST",
        _CLOTHES,
        {
            "train": _Contents(60_000, 0xAE65DCCD, 0x2ED6E46A, 0xF270BEB5),
            "test": _Contents(10_000, 0x12728439, 0x242BC73F, 0x52830860),
        },
    ),
}


def mnist(split: str = "train", data_dir: PathLike | None = None) -> Dataset:
    """Handwritten digits (LeCun, Cortes and Burges), as `(images, labels)`.

    Images are float32 `(N, 28, 28, 1)` in [0, 1] and labels int32 `(N,)`; N is 60,000 for "train" and 10,000
    for "test". A copy is looked for in `data_dir`, under `$JAXFLUX_DATA` and in the cache, each with its
    subfolder `mnist`. Without one, the files are downloaded to `data_dir` or else to the cache.

    >>> images, labels = jf.datasets.mnist("test")  # doctest: +SKIP
    >>> images.shape, labels[:3]  # doctest: +SKIP
    ((10000, 28, 28, 1), array([7, 2, 1], dtype=int32))
    """
    return _load(_SETS["mnist"], split, data_dir)


def fashion_mnist(split: str = "train", data_dir: PathLike | None = None) -> Dataset:
    """Ten kinds of clothing (Xiao, Rasul and Vollgraf), in the shapes and from the places of `mnist`.

    The subfolder is `fashion_mnist`.

    >>> data = jf.datasets.fashion_mnist("test")  # doctest: +SKIP
    >>> images, labels = data  # doctest: +SKIP
    >>> data.classes[labels[0]]  # doctest: +SKIP
    'Ankle boot'
    """
    return _load(_SETS["fashion_mnist"], split, data_dir)


def _load(wanted: _Set, split: str, data_dir: PathLike | None) -> Dataset:
    if split not in _FILES:
        raise ValueError(f"{wanted.title} has the splits 'train' and 'test', but got {split!r}")
    roots = [resolve(root) for root in (data_dir, os.environ.get("JAXFLUX_DATA"), cache_root()) if root]
    passed_over: list[str] = []
    for root in roots:
        if data := _find(wanted, split, root, passed_over):
            return data

    root = roots[0] if data_dir else roots[-1]
    folder = root if idx.is_named(root.name, wanted.name) else root / wanted.name
    try:
        if os.environ.get("JAXFLUX_OFFLINE"):
            raise OSError("JAXFLUX_OFFLINE is set")
        catalogue.download(wanted.name, _FILES[split], folder)
        if data := _find(wanted, split, folder, passed_over):
            return data
        raise OSError("the download holds other data")
    except OSError as error:
        raise DataUnavailableError(
            f"{wanted.title} is not on this machine, and the download failed: {error}.\n"
            f"Put {', '.join(_FILES['train'] + _FILES['test'])} (zipped or not) in {folder}, "
            f"or in $JAXFLUX_DATA/{wanted.name}, or pass their folder as data_dir."
            + "".join(f"\n{note}." for note in dict.fromkeys(passed_over))
        ) from None


def _find(wanted: _Set, split: str, root: Path, passed_over: list[str]) -> Dataset | None:
    """The first whole copy under `root`. Other things that were found are noted in `passed_over`."""
    for folder in _folders(root, wanted.name):
        for files in idx.copies(folder, wanted.name, split):
            if len(files) == 1:
                passed_over += [f"{file.place} lacks its partner" for file in files.values()]
            if len(files) < 2:
                continue
            images, labels = idx.read(files["images"], (28, 28)), idx.read(files["labels"], ())
            found = _recognise(images) or wanted
            if found is not wanted:
                passed_over.append(f"{files['images'].place} is {found.title}, not {wanted.title}")
                continue
            _check(wanted, split, files, images, labels)
            pixels = np.divide(images[..., None], 255, dtype=np.float32)
            return Dataset((pixels, labels.astype(np.int32)), wanted.classes)
    return None


def _folders(root: Path, name: str) -> Iterator[Path]:
    """The set's subfolder in any spelling, such as torchvision's `FashionMNIST/raw`, and then `root`."""
    subfolders = sorted(root.iterdir()) if root.is_dir() else []
    for folder in [*(path for path in subfolders if idx.is_named(path.name, name)), root]:
        yield from (folder, folder / "raw")


def _recognise(images: np.ndarray) -> _Set | None:
    """Both sets use the same file names, so only the pictures tell them apart."""
    first = zlib.crc32(images[0].data)
    matches = (
        known for known in _SETS.values() for part in known.splits.values() if part.first_image == first
    )
    return next(matches, None)


def _check(
    wanted: _Set, split: str, files: dict[str, idx.IdxFile], images: np.ndarray, labels: np.ndarray
) -> None:
    if len(images) != len(labels):
        raise ValueError(
            f"{files['images'].place} has {len(images):,} images, "
            f"but {files['labels'].place} has {len(labels):,} labels"
        )
    if labels.max() >= len(wanted.classes):
        raise idx.damaged(files["labels"], f"it holds the label {labels.max()}")
    # Files of another size than the published ones are a user's own selection, for which there are no sums.
    if any(len(images) == part.rows for part in wanted.splits.values()):
        published = wanted.splits[split]
        for kind, array, checksum in (
            ("images", images, published.images),
            ("labels", labels, published.labels),
        ):
            if zlib.crc32(array.data) != checksum:
                raise idx.damaged(files[kind], f"it doesn't hold {wanted.title}'s published {split} {kind}")
