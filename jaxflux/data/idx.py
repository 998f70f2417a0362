"""Finding and reading MNIST's IDX files, however they were named and compressed."""

import bz2
import gzip
import io
import lzma
import math
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

MAX_BYTES = 2**30
_NAME = re.compile(
    r"(train|t10k|test)[-_.](images|labels)[-_.]idx[13][-_.]ubyte(\.(gz|gzip|bz2|xz|lzma|zip))*"
)
_ARCHIVE = re.compile(r"(\w.*?)\.(zip|tar|tgz|tar\.(gz|bz2|xz))")
_DAMAGE = (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError)


class IdxFile(NamedTuple):
    """A file on disk or in an archive."""

    place: str
    read_bytes: Callable[[], bytes]


def is_named(stem: str, name: str) -> bool:
    """Whether a folder or archive bears a set's name, as "Fashion-MNIST (1)" bears "fashion_mnist"."""
    return re.sub("[^a-z]|data(set)?", "", stem.lower()) == name.replace("_", "")


def copies(folder: Path, name: str, split: str) -> Iterator[dict[str, IdxFile]]:
    """The files of `split` by kind, "images" or "labels": first those in `folder`, then each archive's."""
    entries = sorted(folder.iterdir()) if folder.is_dir() else []
    loose: dict[str, IdxFile] = {}
    for entry in entries:
        if kind := _kind(entry.name, split):
            # Some unzippers put each file in a folder of the same name.
            for file in sorted(entry.iterdir()) if entry.is_dir() else [entry]:
                if _kind(file.name, split):
                    loose.setdefault(kind, IdxFile(str(file), file.read_bytes))
    yield loose
    for entry in entries:
        archive = _ARCHIVE.fullmatch(entry.name.lower())
        if archive and entry.is_file() and (is_named(archive[1], name) or is_named(folder.name, name)):
            try:
                members = list(_members(entry, split))
            except _DAMAGE as error:
                raise ValueError(f"{entry} is damaged ({error}); replace it or delete it") from error
            for parent in dict.fromkeys(Path(member).parent for member, _ in members):
                yield {
                    _kind(member, split): IdxFile(f"{member} in {entry}", partial(bytes, content))
                    for member, content in members
                    if Path(member).parent == parent
                }


def read(file: IdxFile, sample_shape: tuple[int, ...]) -> np.ndarray:
    """The file's samples, as uint8 `(N, *sample_shape)`."""
    try:
        content = _decompress(file.read_bytes())
    except _DAMAGE as error:
        raise damaged(file, str(error)) from error
    start = 8 + 4 * len(sample_shape)
    if content[:4] != bytes([0, 0, 8, 1 + len(sample_shape)]) or len(content) < start:
        raise damaged(file, f"it starts with {content[:15]!r}, which isn't this file's IDX header")
    shape = tuple(np.frombuffer(content[4:start], ">u4").tolist())
    if shape[1:] != sample_shape or not shape[0]:
        raise damaged(file, f"its header gives the shape {shape}")
    if len(content) - start != math.prod(shape):
        raise damaged(file, f"it has {len(content) - start:,} bytes of data, not {math.prod(shape):,}")
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)


def damaged(file: IdxFile, reason: str) -> ValueError:
    return ValueError(f"{file.place} is truncated or corrupt ({reason}); replace it or delete it")


def _kind(name: str, split: str) -> str:
    match = _NAME.fullmatch(Path(name).name.lower())
    return match[2] if match and (match[1] == "train") == (split == "train") else ""


def _members(path: Path, split: str) -> Iterator[tuple[str, bytes]]:
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as zipped:
            for entry in zipped.infolist():
                if not entry.is_dir() and _kind(entry.filename, split):
                    yield entry.filename, _read_all(zipped.open(entry))
    else:
        with tarfile.open(path) as tarred:
            for member in tarred:
                if _kind(member.name, split) and (stream := tarred.extractfile(member)):
                    yield member.name, _read_all(stream)


def _open_zipped(stream: IO[bytes]) -> IO[bytes]:
    zipped = zipfile.ZipFile(stream)
    files = [name for name in zipped.namelist() if not name.endswith("/") and "__MACOSX" not in name]
    if len(files) != 1:
        raise OSError(f"it holds {len(files)} files, not one")
    return zipped.open(files[0])


_OPENERS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x5d\x00\x00": lzma.open,
    b"PK\x03\x04": _open_zipped,
}


def _decompress(content: bytes) -> bytes:
    # The first bytes decide, not the name: browsers unzip a file and keep ".gz", or zip it a second time.
    for _ in range(2):
        for magic, opener in _OPENERS.items():
            if content.startswith(magic):
                content = _read_all(opener(io.BytesIO(content)))
                break
    return content


def _read_all(stream: IO[bytes]) -> bytes:
    with stream:
        content = stream.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise OSError(f"it unpacks to more than {MAX_BYTES:,} bytes")
    return content
