"""A folder of photos, with a subfolder a class, as arrays."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

from ..columns.text import composed
from ..cores import available_cores
from ..paths import PathLike, resolve
from . import photos
from .dataset import Dataset, natural_order

# Some of these can't be decoded, but a photo must be named in an error rather than left out.
_PHOTO_SUFFIXES = {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
_PHOTO_SUFFIXES |= {".pgm", ".ppm", ".heic", ".heif", ".avif", ".jxl"}
_SYSTEM_FOLDERS = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN"}
_SAMPLE, _WORTH_THREADS = 16, 80**2

Sides = tuple[int, int]


def image_folder(
    path: PathLike, size: photos.Size | None = None, *, classes: Sequence[str] | None = None
) -> Dataset:
    """The photos under `path`, which has a subfolder for each class, as `(images, labels)`.

    Images are float32 `(N, height, width, 3)` in [0, 1], read as by `jf.images.read` and stretched to `size`:
    one side or `(height, width)`, by default the commonest size. Labels are int32 `(N,)` and index
    `.classes`, the subfolders' names in order. `classes` chooses the subfolders and their order. Hidden
    files, files that aren't images, and files beside the subfolders are passed over.

    >>> import os, tempfile
    >>> from PIL import Image
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     for colour in ["red", "blue"]:
    ...         os.mkdir(f"{folder}/{colour}")
    ...         Image.new("RGB", (64, 48), colour).save(f"{folder}/{colour}/1.png")
    ...     data = jf.datasets.image_folder(folder, size=32)
    >>> images, labels = data
    >>> images.shape, labels, data.classes
    ((2, 32, 32, 3), array([0, 1], dtype=int32), ('blue', 'red'))
    """
    sides = None if size is None else photos.height_and_width(size)
    by_class = _photos_by_class(resolve(path), classes)
    files = [file for members in by_class.values() for file in members]
    labels = np.repeat(np.arange(len(by_class), dtype=np.int32), list(map(len, by_class.values())))
    sample = list(map(photos.upright_size, files[:: -(-len(files) // _SAMPLE)]))
    # Pillow releases the interpreter's lock while it decodes, but for small photos that is over too soon.
    is_large = np.prod(sample, axis=1).mean() >= _WORTH_THREADS
    threads = min(available_cores(), 8) if is_large else 1
    if sides is None and len(set(sample)) == 1 and _fits(len(files), sample[0]):
        # Most likely all have one size, and reading the headers first would take half as long again.
        images, sizes = _read(files, sample[0], threads)
        if (sides := _commonest(sizes)) == sample[0]:
            return Dataset((images, labels), by_class)
        del images
    images, _ = _read(files, sides or _commonest(map(photos.upright_size, files)), threads)
    return Dataset((images, labels), by_class)


def _commonest(sizes: Iterable[Sides]) -> Sides:
    counts = Counter(sizes)
    return min(counts, key=lambda sides: (-counts[sides], sides[0] * sides[1]))


def _bytes(count: int, sides: Sides) -> int:
    return 4 * 3 * count * sides[0] * sides[1]


def _fits(count: int, sides: Sides) -> bool:
    return _bytes(count, sides) <= psutil.virtual_memory().available


def _read(files: list[str], sides: Sides, threads: int) -> tuple[np.ndarray, list[Sides]]:
    """The photos at one size, and the size that each file has."""
    if not _fits(len(files), sides):
        needed, memory = _bytes(len(files), sides), psutil.virtual_memory().available
        raise ValueError(
            f"{len(files):,} photos of {sides[0]} by {sides[1]} pixels need {needed / 1e9:,.1f} GB, "
            f"but {memory / 1e9:.1f} GB of memory is free; pass a smaller size="
        )
    images = np.empty((len(files), *sides, 3), np.float32)

    def fill(file: str, image: np.ndarray) -> Sides:
        pixels, white, own = photos.levels(file, sides)
        np.divide(pixels, white, out=image, dtype=np.float32)
        return own

    if threads == 1:
        return images, list(map(fill, files, images))
    # A fault or Ctrl-C cancels the photos that wait.
    with ThreadPoolExecutor(threads) as pool:
        return images, list(pool.map(fill, files, images))


def _photos_by_class(root: Path, classes: Sequence[str] | None) -> dict[str, list[str]]:
    entries = _visible(root)
    folders = {composed(entry.name): entry.path for entry in entries if entry.is_dir()}
    if len(folders) < sum(entry.is_dir() for entry in entries):
        raise ValueError(
            f"{root} has two subfolders whose names differ only in how an accent is stored; merge them"
        )
    if classes is not None:
        names = list(map(composed, classes))
        if isinstance(classes, str) or len(set(names)) < len(names):
            raise ValueError(f"classes must be a list that names each class once, but is {classes!r}")
        # A small test folder may lack a class, but beside an unlisted subfolder that is more likely a slip.
        absent, unlisted = sorted(set(names) - folders.keys()), sorted(folders.keys() - names)
        if absent and unlisted:
            raise ValueError(f"{root} has no subfolder {absent[0]!r}, but has {unlisted}; check classes=")
        found = {name: list(_photos(folders[name], ())) if name in folders else [] for name in names}
    else:
        found = {name: list(_photos(folder, ())) for name, folder in folders.items()}
        # An empty folder keeps its number, so that a test folder's labels agree with a training folder's.
        # One that holds only other things, such as annotations, is no class.
        found = {name: files for name, files in found.items() if files or not _visible(folders[name])}
        loose = [entry.path for entry in entries if _is_photo(entry)]
        if loose and len(loose) >= sum(map(len, found.values())):
            raise ValueError(f"{loose[0]} is in no class's subfolder; pass the folder that holds the classes")
        _refuse_outer_folder(root, found)
    if not any(found.values()):
        raise ValueError(
            f"{root} has no photos in subfolders; expected files such as {root / 'cat' / '1.jpg'}"
        )
    return found


def _refuse_outer_folder(root: Path, found: dict[str, list[str]]) -> None:
    """In `train/cat` and `test/cat`, or in `pets/cat` alone, the classes lie a level down."""
    filled = {name: files for name, files in found.items() if files}
    parents = {os.path.dirname(file) for files in filled.values() for file in files}
    is_nested = set(map(composed, parents)).isdisjoint(composed(os.path.join(root, name)) for name in filled)
    if filled and is_nested and (len(filled) == 1 or {"train", "training"} & set(map(str.lower, filled))):
        raise ValueError(
            f"the classes seem to lie a level below {root}; pass, say, {root / next(iter(filled))}, "
            f"or classes={list(filled)} if these are the classes"
        )


def _photos(folder: str, parents: tuple[str, ...]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in parents:  # A link that leads back up.
        return
    for entry in _visible(folder):
        if entry.is_dir():
            yield from _photos(entry.path, (*parents, real))
        elif _is_photo(entry):
            yield entry.path


def _visible(folder: PathLike) -> list[os.DirEntry[str]]:
    entries = (
        entry for entry in os.scandir(folder) if entry.name[0] != "." and entry.name not in _SYSTEM_FOLDERS
    )
    return sorted(entries, key=lambda entry: natural_order(composed(entry.name)))


def _is_photo(entry: os.DirEntry[str]) -> bool:
    return os.path.splitext(entry.name)[1].lower() in _PHOTO_SUFFIXES and not entry.is_dir()
