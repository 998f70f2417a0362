"""The one place where a path that a user gave is resolved."""

import os
from pathlib import Path

PathLike = str | os.PathLike[str]


def resolve(path: PathLike) -> Path:
    """`path` as the shell would read it, with `~` for the home folder."""
    return Path(path).expanduser()


def cache_root() -> Path:
    """Where downloads and compiled code are kept."""
    return resolve(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "jaxflux"
