"""Bytes by key, in a folder that only the user can write to. Whatever goes wrong is a miss."""

import contextlib
import hashlib
import logging
import os
import stat
import tempfile
from compression import zstd
from pathlib import Path

import jax

from ..paths import cache_root, resolve

MOST_BYTES = 2**28
# A file takes whole blocks of the disk. The folder is measured again once this share of the limit is new.
_BLOCK, _SHARE_BETWEEN_TRIMS = 4096, 1 / 16
_SUFFIX, _PARTIAL = ".entry", ".entry-partial"
_log = logging.getLogger("jaxflux")
# The bytes that this process has written to each folder since it last measured that.
_unmeasured: dict[Path, int] = {}


def folder() -> Path | None:
    """None where the cache is off, or where the user's settings for JAX's own cache take its place."""
    chosen, config = os.environ.get("JAXFLUX_CACHE", ""), jax.config.values
    is_jaxs = config["jax_compilation_cache_dir"] or not config["jax_enable_compilation_cache"]
    if chosen.lower() in ("off", "0", "false", "no") or is_jaxs:
        return None
    try:
        return (resolve(chosen) if chosen else cache_root()) / "compiled"
    except RuntimeError:  # The user has no home folder.
        return None


def read(key: str) -> bytes | None:
    if (place := folder()) is None:
        return None
    try:
        with open(path := place / f"{key}{_SUFFIX}", "rb") as file:
            if not (_is_private(place.stat()) and _is_private(os.fstat(file.fileno()))):
                return None
            checksum, packed = file.read(32), file.read()
    except OSError:
        return None
    if checksum != _checksum(key, packed):
        return None
    with contextlib.suppress(OSError):
        # The entries that were used the longest ago go first.
        os.utime(path)
    return zstd.decompress(packed)


def write(key: str, data: bytes) -> None:
    """Another process sees the whole entry, or none of it."""
    if (place := folder()) is None or len(packed := zstd.compress(data, 1)) > MOST_BYTES // 4:
        return
    try:
        place.mkdir(0o700, parents=True, exist_ok=True)
        if not _is_private(place.stat()):
            raise PermissionError("others may write to it")
        with tempfile.NamedTemporaryFile(dir=place, suffix=_PARTIAL, delete_on_close=False) as file:
            file.write(_checksum(key, packed) + packed)
            file.close()
            os.replace(file.name, place / f"{key}{_SUFFIX}")
        _unmeasured[place] = _unmeasured.get(place, MOST_BYTES) + len(packed) + _BLOCK
        if _unmeasured[place] > MOST_BYTES * _SHARE_BETWEEN_TRIMS:
            _unmeasured[place] = 0
            _trim(place)
    except OSError as error:
        _log.debug("nothing is cached in %s: %s", place, error)


def _checksum(key: str, packed: bytes) -> bytes:
    return hashlib.sha256(key.encode() + packed).digest()


def _is_private(status: os.stat_result) -> bool:
    """An entry holds code that will run. On Windows, the user's own folder is private by itself."""
    if not hasattr(os, "getuid"):
        return True
    return status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _trim(place: Path) -> None:
    """Leaves room for what this process may write before it measures again."""
    entries = []
    for entry in os.scandir(place):
        # Another process may be trimming too.
        with contextlib.suppress(FileNotFoundError):
            if entry.name.endswith((_SUFFIX, _PARTIAL)):
                entries.append((entry.stat().st_mtime_ns, entry.stat().st_size + _BLOCK, entry.path))
    room = MOST_BYTES * (1 - _SHARE_BETWEEN_TRIMS)
    for _, size, path in sorted(entries, reverse=True):
        if (room := room - size) < 0:
            Path(path).unlink(missing_ok=True)
