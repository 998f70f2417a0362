"""The machine's C compiler."""

import os
import shlex
import shutil
import subprocess
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path

from ..paths import PathLike, resolve

LIBRARY_SUFFIX = {"win32": ".dll", "darwin": ".dylib"}.get(sys.platform, ".so")


def _compiler() -> list[str] | None:
    chosen = shlex.split(os.environ.get("CC", ""))
    commands = [chosen] if chosen else [["cc"], ["gcc"], ["clang"]]
    return next((command for command in commands if shutil.which(command[0])), None)


def has_compiler() -> bool:
    """Whether there is a C compiler: the command in `$CC`, or else `cc`, `gcc` or `clang` on the path.

    >>> jf.export.has_compiler() in (True, False)
    True
    """
    return _compiler() is not None


def find_compiler() -> list[str]:
    if command := _compiler():
        return command
    tried = f"$CC is {os.environ['CC']!r}" if os.environ.get("CC") else "tried cc, gcc and clang"
    raise FileNotFoundError(
        f"found no C compiler ({tried}). Install gcc or clang: `apt install gcc` on Debian and Ubuntu, "
        "`xcode-select --install` on macOS, or MinGW-w64 on Windows"
    )


def compile_c(path: PathLike, flags: Sequence[str] = ("-O3",)) -> Path:
    """Compiles the C file at `path` into a shared library beside it, for `ctypes`; gives the library's path.

    The name holds a checksum, because a process that loads one path twice gets the old code again.

    >>> import ctypes, tempfile, pytest
    >>> _ = jf.export.has_compiler() or pytest.skip("needs a C compiler")
    >>> folder = tempfile.TemporaryDirectory()
    >>> path = jf.export.to_c(jf.relu, {}, np.zeros((1, 2)), f"{folder.name}/net.c")
    >>> x, y = (ctypes.c_float * 2)(-1, 3), (ctypes.c_float * 2)()
    >>> _ = ctypes.CDLL(jf.export.compile_c(path)).net(x, y)
    >>> list(y)
    [0.0, 3.0]
    >>> folder.cleanup()
    """
    path = resolve(path).resolve()
    library = path.with_suffix(LIBRARY_SUFFIX)
    command = [*find_compiler(), "-std=c99", "-shared", "-fPIC", *flags, str(path), "-o", str(library), "-lm"]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{shlex.join(command)} failed:\n{result.stderr}")
    return library.replace(library.with_stem(f"{path.stem}-{zlib.crc32(library.read_bytes()):08x}"))
