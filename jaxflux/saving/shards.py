"""Arrays that are split over hosts. With Orbax each host writes its own parts, in a folder beside the file.

Each save has a new subfolder, which the file names. So replacing the file replaces the whole at once.
"""

import contextlib
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from ..runtime.hosts import Hosts

_PREFIX = "save-"


def require_orbax() -> Any:
    try:
        import orbax.checkpoint
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "arrays that are split over hosts are saved with Orbax: install jaxflux with its [hosts] extra"
        ) from error
    return orbax.checkpoint


def write(path: Path, arrays: dict[str, jax.Array], hosts: Hosts) -> dict[str, Any]:
    """Gives the entry for the file, once all hosts have written."""
    if len(hosts.numbers) < jax.process_count():
        raise ValueError(f"Orbax needs all hosts, but the arrays are split over only {hosts.numbers}")
    orbax, name = require_orbax(), hosts.exchange("a name to save under", _PREFIX + uuid.uuid4().hex)[0]
    folder = _folder(path) / name
    if hosts.own == 0:
        folder.mkdir(parents=True)
    hosts.exchange("the folder for the shards")
    if not folder.is_dir():
        raise FileNotFoundError(f"this host can't see {folder}: save on a file system that all hosts share")
    with hosts.in_step("writing the shards"), jax.set_mesh(None):
        numbered = {str(number): array for number, array in enumerate(arrays.values())}
        orbax.Checkpointer(orbax.StandardCheckpointHandler()).save(folder / "arrays", numbered)
    return {"folder": name, "arrays": [[name, a.shape, a.dtype.name] for name, a in arrays.items()]}


def shapes_in(entry: dict[str, Any]) -> dict[str, Any]:
    return {name: jax.ShapeDtypeStruct(tuple(shape), dtype) for name, shape, dtype in entry["arrays"]}


def read(path: Path, entry: dict[str, Any], sharding_for: Callable[[tuple[int, ...]], Any]) -> dict[str, Any]:
    orbax, shapes = require_orbax(), shapes_in(entry)
    if not (folder := _folder(path) / Path(entry["folder"]).name / "arrays").is_dir():
        raise FileNotFoundError(f"{path} keeps its sharded arrays in {folder}, which is missing")
    if wide := {a.dtype.name for a in shapes.values() if jax.dtypes.canonicalize_dtype(a.dtype) != a.dtype}:
        raise RuntimeError(f'{path} holds {wide.pop()}: set jax.config.update("jax_enable_x64", True) first')
    wanted = {str(i): a.update(sharding=sharding_for(a.shape)) for i, a in enumerate(shapes.values())}
    with jax.set_mesh(None):
        found = orbax.Checkpointer(orbax.StandardCheckpointHandler()).restore(folder, wanted)
    return {name: found[str(number)] for number, name in enumerate(shapes)}


def remove_all_but(path: Path, entry: dict[str, Any] | None) -> None:
    """Removes the shards of earlier saves, and of saves that were cut short."""
    for folder in _folder(path).glob(_PREFIX + "?" * 32):
        if entry is None or folder.name != entry["folder"]:
            shutil.rmtree(folder, ignore_errors=True)
            with contextlib.suppress(OSError):
                folder.parent.rmdir()


def _folder(path: Path) -> Path:
    return (path := path.resolve()).with_name(f"{path.name}.shards")
