"""The machine's C compiler."""

import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path

from ..paths import PathLike, resolve

_SUFFIXES = {"win": ".dll", "darwin": ".dylib", "linux": ".so"}
_SYSTEM = {"win32": "win"}.get(sys.platform, sys.platform)
# The folders of an FMU's binaries, and Zig's names for those platforms.
_PLATFORMS = {
    "win64": "x86_64-windows-gnu",
    "linux64": "x86_64-linux-gnu.2.17",
    "darwin64": "x86_64-macos",
    "aarch64-darwin": "aarch64-macos",
    "aarch64-linux": "aarch64-linux-gnu.2.17",
}
_IS_ARM = platform.machine().lower() in ("arm64", "aarch64")
HOST = (
    f"aarch64-{'windows' if _SYSTEM == 'win' else _SYSTEM}"
    if _IS_ARM
    else f"{_SYSTEM}{sys.maxsize.bit_length() + 1}"
)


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


def find_compiler_for(target: str) -> list[str]:
    """This machine's own compiler for its own platform if it has one, and else Zig's."""
    has_zig = importlib.util.find_spec("ziglang") is not None
    if target == HOST and (has_compiler() or not has_zig or target not in _PLATFORMS):
        return find_compiler()
    if target not in _PLATFORMS:
        raise ValueError(f"there is no platform {target!r}; the choices are {list(_PLATFORMS)}")
    if not has_zig:
        raise ModuleNotFoundError(
            f"a binary for {target} needs a cross-compiler: pip install 'jaxflux[cross]'", name="ziglang"
        )
    return [sys.executable, "-m", "ziglang", "cc", "-target", _PLATFORMS[target], "-s", "-DJAXFLUX_PLAIN"]


def compile_for(target: str, path: Path, flags: Sequence[str], compiler: list[str] | None = None) -> Path:
    system = next((system for system in ("darwin", "win") if system in target), "linux")
    library = path.with_suffix(_SUFFIXES[system])
    command = [
        *(compiler or find_compiler_for(target)),
        "-std=c99",
        "-shared",
        "-fPIC",
        *flags,
        str(path),
        "-o",
        str(library),
        "-lm",
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{shlex.join(command)} failed:\n{result.stderr}")
    return library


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
    library = compile_for(HOST, path, flags, find_compiler())
    return library.replace(library.with_stem(f"{path.stem}-{zlib.crc32(library.read_bytes()):08x}"))
