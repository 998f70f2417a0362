"""Handing freed memory back. glibc often can't use XLA's aligned blocks again, so a long pass would grow."""

import ctypes
import sys

_BYTES_BETWEEN_TRIMS = 2**26
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


class Trimmer:
    def __init__(self) -> None:
        self._bytes = 0

    def freed(self, count: int) -> None:
        trims, self._bytes = divmod(self._bytes + count, _BYTES_BETWEEN_TRIMS)
        if trims and _trim:
            _trim(0)
