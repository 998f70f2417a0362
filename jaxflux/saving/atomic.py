"""Replacing a file so that a crash at any moment leaves the old one or the new one."""

import contextlib
import errno
import glob
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path


def write_atomically(path: Path, write: Callable[[Path], object]) -> None:
    """Has `write` fill a new file, which then takes the place of `path`."""
    path = path.resolve()
    if path.exists() and not path.is_file():
        raise FileExistsError(errno.EEXIST, "can't save over a folder or a device", str(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    with _alone_in(path.parent):
        # A killed writer can't tidy up, so the next one does.
        for stale in path.parent.glob(f".{glob.escape(path.name)}.????????.partial"):
            shutil.rmtree(stale, ignore_errors=True)
        # A folder, so that it also holds any temporary file that `write` makes for itself.
        with tempfile.TemporaryDirectory(".partial", f".{path.name}.", path.parent) as folder:
            new = Path(folder) / path.name
            new.touch()
            permissions = (path if path.exists() else new).stat().st_mode
            write(new)
            with new.open("r+b") as file:
                os.fsync(file.fileno())
            with contextlib.suppress(PermissionError):  # Not every file system has permissions.
                new.chmod(permissions)
            new.replace(path)


@contextlib.contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Makes other writers wait, and afterwards puts the rename on the disk, where the file system can.

    Where it can't, a writer whose partial file another one removed fails; the file is still whole.
    """
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
        with contextlib.suppress(OSError):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
