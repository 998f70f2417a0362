"""Users' text on its way into generated code: it becomes an identifier, or is refused."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from ..paths import PathLike, resolve

_IDENTIFIER = re.compile(r"[A-Za-z][A-Za-z0-9_]*")


def output_path(path: PathLike, suffix: str) -> Path:
    """`path`, which gets `suffix` if it has none."""
    path = resolve(path)
    if path.suffix.lower() not in ("", suffix):
        raise ValueError(f"expected a file name that ends in {suffix}, but got {path.name!r}")
    return path if path.suffix else path.with_suffix(suffix)


def write_file(path: Path, content: str | bytes) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def printable(text: str) -> str:
    return "".join(filter(str.isprintable, text))


def identifier(name: str, role: str, language: str, reserved: Collection[str]) -> str:
    if not isinstance(name, str) or not _IDENTIFIER.fullmatch(name):
        raise ValueError(f"{role} {name!r} must be a letter followed by letters, digits or underscores")
    if name in reserved:
        raise ValueError(f"{role} {name!r} already means something in {language}; choose another")
    return name


def function_name(path: Path, name: str | None, language: str, reserved: Collection[str] = ()) -> str:
    """`name`, or else the file's name made into an identifier: `my net.c` defines `my_net`."""
    if name is not None:
        return identifier(name, "the name", language, reserved)
    name = "_".join(re.findall(r"[A-Za-z0-9_]+", path.stem))
    name = name if name[:1].isalpha() else f"net_{name}".rstrip("_")
    return identifier(name, "the file's name", language, reserved)


def port_names(names: Sequence[str] | None, count: int, role: str, letter: str) -> list[str]:
    """The names of `count` inputs or outputs: those given, or `x1`, `x2`, ..."""
    if names is None:
        return [f"{letter}{number}" for number in range(1, count + 1)]
    names = [names] if isinstance(names, str) else list(names)
    if len(names) != count:
        raise ValueError(f"the model has {count} {role}, but {len(names)} names were given for them")
    for name in names:
        if not isinstance(name, str) or not name or not name.isprintable():
            raise ValueError(f"the names of {role} must be printable text, but one is {name!r}")
    return names


def check_distinct(names: Sequence[str]) -> None:
    seen: set[str] = set()
    for name in names:
        if name in seen:
            raise ValueError(f"two ports are named {name!r}")
        seen.add(name)
