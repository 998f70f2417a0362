"""What one process leaves on the disk for the next. Whatever happens to it, only time may be lost."""

import json
import os
import shutil
import subprocess
import sys
from compression import zstd
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxflux as jf
from jaxflux import kernels
from jaxflux.cache import keys, store
from jaxflux.runtime import programs
from jaxflux.runtime.placement import Placement

SCRIPT = """
import json, os, jax, numpy as np, jaxflux as jf
compiled = []
jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: compiled.append(name))
before = dict(jax.config.values)
x = np.random.default_rng(0).random((70, 8, 8, 1), np.float32)
y, weights = (x.mean((1, 2, 3)) > 0.5).astype(np.int32), np.repeat(np.float32([0.123, 7.89]), 35)
model = jf.Chain(jf.Conv((3, 3), 1, 8, jf.relu), jf.flatten, jf.Dense(288, 2))
{work}
assert dict(jax.config.values) == before
print(json.dumps([sum("backend_compile" in name for name in compiled), np.ravel(result).tolist()]))
"""
TRAINING = """
run = jf.train(model, model.init(0), jf.logitcrossentropy, jf.DataLoader((x, y), 32), jf.Adam(), epochs=2)
result = [*np.ravel(output := model(run.params, x)), float(jf.accuracy(output, y))]
for array in output, *jax.tree.leaves(run.params):
    assert jax.typeof(array) == jax.typeof(np.asarray(array))
"""
CALLING = "result = model(model.init(0), x)"


def in_a_process(work, before="", **variables):
    """How many programs XLA compiled, and the result."""
    environment = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    environment |= {name: str(value) for name, value in variables.items()}
    command = [sys.executable, "-W", "error", "-c", before + SCRIPT.format(work=work)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


def entries(folder):
    return sorted(path for path in Path(folder).rglob("*") if path.is_file())


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXFLUX_CACHE", str(tmp_path))
    return tmp_path / "compiled"


@pytest.fixture(scope="module")
def uncached():
    model = jf.Chain(jf.Conv((3, 3), 1, 8, jf.relu), jf.flatten, jf.Dense(288, 2))
    return np.ravel(model(model.init(0), np.random.default_rng(0).random((70, 8, 8, 1), np.float32))).tolist()


def test_two_processes_fill_the_default_folder_at_once_and_damage_is_mended(tmp_path):
    run = lambda _=None: in_a_process(TRAINING, HOME=tmp_path)
    with ThreadPoolExecutor() as pool:
        (count, first), (_, second) = pool.map(run, range(2))
    # The first state, the loop, the call and the accuracy.
    assert count <= 4 and first == second
    assert run() == [0, first]

    files = entries(tmp_path / ".cache" / "jaxflux" / "compiled")
    assert not any(path.stat().st_mode & 0o077 for path in [files[0].parent, *files])
    for number, (path, data) in enumerate([(path, path.read_bytes()) for path in files]):
        flipped = data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]
        path.write_bytes([b"", data[: len(data) // 2], flipped, files[0].read_bytes()][number % 4])
    assert run() == [4, first]
    assert run() == [0, first]


def test_a_full_disk_leaves_no_part_of_an_entry(tmp_path, uncached):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (40, 40))"
    assert in_a_process(CALLING, limit, JAXFLUX_CACHE=tmp_path, PYTHONDONTWRITEBYTECODE=1) == [1, uncached]
    assert entries(tmp_path) == []


def test_a_home_that_takes_no_files(tmp_path, uncached):
    # No folder can be made in a file, even by the administrator.
    (tmp_path / "home").touch()
    assert in_a_process(CALLING, HOME=tmp_path / "home") == [1, uncached]


def test_the_users_settings_for_jaxs_cache_win(tmp_path, uncached):
    settings = {
        "JAX_COMPILATION_CACHE_DIR": tmp_path / "own",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
    }
    assert in_a_process(CALLING, HOME=tmp_path, **settings)[1] == uncached
    assert entries(tmp_path) == entries(tmp_path / "own") != []


def test_the_users_code_is_never_stale_and_the_data_is_never_stored(tmp_path):
    work = """
secret, scale = np.float32([1234.5678, 8765.4321]), float(os.environ["SCALE"])
net = jf.Chain(jf.flatten, jf.Dense(64, 2), lambda y: scale * y + secret[None])
data = jf.DataLoader((x, y, weights), 5)
run = jf.train(net, net.init(0), jf.logitcrossentropy, data, jf.Descent(1e-9), class_weights=[0.321, 4.56])
result = [jf.predict(net, run.params, x), scale * x.reshape(70, 64) @ run.params[1]["weight"] + secret[None]]
"""
    for scale in 100, 200:
        found, expected = np.reshape(in_a_process(work, JAXFLUX_CACHE=tmp_path, SCALE=scale)[1], (2, -1))
        np.testing.assert_allclose(found, expected, rtol=1e-5)
    stored = b"".join(zstd.decompress(path.read_bytes()[32:]) for path in entries(tmp_path))
    x = np.random.default_rng(0).random((70, 64), np.float32)
    mean_weight = np.mean(np.repeat([0.123, 7.89], 35) * np.where(x.mean(1) > 0.5, 4.56, 0.321))
    private = np.float32(
        [1234.5678, 8765.4321, 0.123, 7.89, 0.321, 4.56, mean_weight, 1 / mean_weight, *x[0]]
    )
    assert len(stored) > 10_000 and not [number for number in private if number.tobytes() in stored]


@pytest.mark.parametrize(
    "patch", ["jf.Dense.forward = lambda _, p, x: x", "jf.Chain.convert = jf.Layer.convert"]
)
def test_patched_code_stores_no_program(tmp_path, patch):
    in_a_process(f"{patch}\n{CALLING}", JAXFLUX_CACHE=tmp_path)
    # A kernel is known by the hash of its whole code.
    assert all(path.name.startswith("jaxflux_") for path in entries(tmp_path))


def test_one_setting_turns_it_off(folder, monkeypatch):
    store.write("key", b"value")
    assert store.read("key") == b"value"
    monkeypatch.setenv("JAXFLUX_CACHE", "off")
    monkeypatch.chdir(folder)
    store.write("other", b"value")
    assert store.read("key") is None and keys.key_of(1) is None and len(entries(folder)) == 1


def test_what_others_could_have_written_is_never_read(folder):
    store.write("key", b"value")
    for path, mode in (folder, 0o777), (entries(folder)[0], 0o666):
        path.chmod(mode)
        assert store.read("key") is None
        path.chmod(0o700)
        assert store.read("key") == b"value"


def test_the_size_is_bounded_and_what_is_in_use_stays(folder, monkeypatch):
    monkeypatch.setattr(store, "MOST_BYTES", 10**6)
    rng = np.random.default_rng(0)
    folder.mkdir(0o700)
    (folder / "notes.txt").write_text("not an entry")
    for number in range(100):
        store.write(str(number), rng.bytes(30_000))
        os.utime(folder / f"{number}.entry", (number, number))
        assert store.read("0") and sum(path.stat().st_size for path in entries(folder)) <= 10**6
    assert store.read("99") and not store.read("1") and (folder / "notes.txt").exists()


def test_a_key_follows_the_code_the_versions_the_processor_and_the_settings(folder, tmp_path, monkeypatch):
    package = shutil.copytree(Path(jf.__file__).parent / "cache", tmp_path / "package" / "cache")
    monkeypatch.setattr(keys, "__file__", str(package / "keys.py"))
    monkeypatch.setattr(keys, "_installation", keys._installation.__wrapped__)
    monkeypatch.setattr(keys, "is_patched", lambda: False)
    monkeypatch.setattr(keys, "_IMPORTED", float("inf"))
    found = [keys.key_of(jf.Dense(2, 3))]
    assert keys.key_of(jf.Dense(2, 3)) == found[0]
    host = kernels.find_host()
    for change in (
        lambda: (package / "store.py").write_text("other code"),
        lambda: monkeypatch.setattr(jax, "__version__", "0.0.1"),
        lambda: monkeypatch.setattr(kernels, "find_host", lambda: host._replace(features="+sse2")),
        lambda: monkeypatch.setattr(keys, "available_cores", lambda: 1000),
        lambda: monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true"),
    ):
        change()
        found.append(keys.key_of(jf.Dense(2, 3)))
    with jax.enable_x64():
        found.append(keys.key_of(jf.Dense(2, 3)))
    found += map(keys.key_of, [jf.Dense(2, 3, jf.relu), 1, 1.0, True, (1,), [1]])
    assert None not in found and len(set(found)) == len(found)
    # A function of the user's has no name that vouches for its code.
    assert keys.key_of(jf.Dense(2, 3, lambda x: x)) is None
    # Nor have files that changed under the running process.
    monkeypatch.setattr(keys, "_IMPORTED", 0)
    assert keys.key_of(1) is None


def test_programs_that_read_other_arguments_in_the_same_way_are_told_apart(folder):
    given = {"a": np.float32([1, 2]), "b": np.float32([10, 20])}
    for name, expected in ("a", [1, 4]), ("b", [100, 400]):
        squares = lambda params, name=name: params[name] ** 2
        assert programs.program(squares, (given,), Placement("cpu"), False)(given).tolist() == expected
    for model in jf.Dense(2, 1), jf.Chain(jf.Dense(2, 3), jf.Dense(3, 1)):
        data = jf.DataLoader((np.ones((4, 2)), np.ones((4, 1))), 1)
        assert jf.train(model, model.init(0), jf.mse, data, jf.Adam(), steps=3).history["step"].tolist() == [
            3
        ]
