import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jaxflux as jf
from jaxflux.saving import atomic

# Runs the writer's file by itself, which spares each process the import of JAX.
KILLED_WHILE_WRITING = """
import os, pathlib, runpy, signal, sys
os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
runpy.run_path(sys.argv[1])["write_atomically"](pathlib.Path(sys.argv[2]), lambda new: new.write_text("new"))
"""


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "net[1].safetensors"
    jf.save(path, None, "old")
    return path


def test_kills_leave_the_old_file_and_no_pile_of_partial_ones(path):
    for _ in range(3):
        process = subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING, atomic.__file__, path])
        assert process.returncode == -signal.SIGKILL
        assert jf.load(path)[1] == "old"
        assert len(list(path.parent.iterdir())) == 2
    jf.save(path, None, "new")
    assert list(path.parent.iterdir()) == [path]


def test_a_full_disk_leaves_the_old_file(path, monkeypatch):
    def fail(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space"):
        jf.save(path, None, "new")
    assert jf.load(path)[1] == "old"
    assert list(path.parent.iterdir()) == [path]


def test_writers_and_readers_at_once_see_only_whole_files(path):
    def save_and_load(number):
        jf.save(path, None, {"number": number, "values": np.full(1000 * number + 1, number, np.int32)})
        loaded = jf.load(path)[1]
        return set(np.asarray(loaded["values"]).tolist()) == {loaded["number"]}

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(save_and_load, range(100)))


def test_links_and_permissions_stay_and_folders_are_made(path):
    path.chmod(0o640)
    link = path.with_name("latest")
    link.symlink_to(path)
    jf.save(link, None, "new")
    assert link.is_symlink() and jf.load(path)[1] == "new"
    assert path.stat().st_mode & 0o777 == 0o640
    jf.save(path.parent / "a" / "b", None, 1)
    assert jf.load(path.parent / "a" / "b") == (None, 1)
    (path.parent / "plain").touch()
    assert (path.parent / "a" / "b").stat().st_mode == (path.parent / "plain").stat().st_mode
    with pytest.raises(FileExistsError, match="folder"):
        jf.save(path.parent / "a", None, 1)
