"""Reading a safetensors file."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Header = dict[str, str]


def read_tensors(
    path: Path, check: Callable[[Path, Header], None] = lambda *_: None
) -> tuple[Header, dict[str, Any]]:
    """The header and the arrays. `check` sees the header before any array is read."""
    import safetensors

    # Python's own errors for a missing file or a folder name the path.
    path.open("rb").close()
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            header = file.metadata() or {}
            check(path, header)
            return header, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except AttributeError as error:
        if error.obj is not np:
            raise
        raise ValueError(f"{path} holds arrays of {error.name}, which NumPy doesn't have") from None
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated, damaged or not a safetensors file: {error}") from None
