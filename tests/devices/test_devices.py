"""Several devices and hosts, in processes of their own."""

import os
import signal
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from device_kit import MLP, assert_agree, hosts, job, start

import jaxflux as jf
from jaxflux import cores

SCRIPTS = Path(__file__).parent / "scripts"
PYTEST = "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"


def test_eight_devices(tmp_path):
    process = start(*PYTEST, SCRIPTS / "on_eight_devices.py", log=tmp_path / "log", JAX_NUM_CPU_DEVICES="8")
    assert process.wait(900) == 0, (tmp_path / "log").read_text()


def test_three_hosts(tmp_path):
    with hosts(
        3, *PYTEST, SCRIPTS / "on_three_hosts.py", folder=tmp_path, JAX_NUM_CPU_DEVICES="2"
    ) as processes:
        for host, process in enumerate(processes):
            assert process.wait(900) == 0, (tmp_path / f"{host}.log").read_text()
    # What six devices on three hosts have saved goes on here, on one.
    run = job(start=jf.load(tmp_path / "split")[1], model=MLP, epochs=None, steps=5, every=3)
    assert_agree(run, job(model=MLP, every=3))


def test_an_exception_between_two_calls_leaves_no_host_waiting(tmp_path):
    code = """if True:
    from device_kit import *
    host, _ = join()
    descend = lambda: jf.minimize(lambda p, *_: p**2, 1.0, jf.Descent(), devices="all")
    descend(), 1 / host, descend()
    """
    with hosts(2, "-c", code, folder=tmp_path) as processes:
        assert [process.wait(200) for process in processes] == [1, 1]
    assert "HostError: another host can't be reached" in (tmp_path / "1.log").read_text()


@pytest.mark.slow
def test_ten_kills_and_terminations_at_random_moments(tmp_path):
    rng, steps = np.random.default_rng(int(os.environ.get("JAXFLUX_TEST_SEED", 0))), [0]
    for trial in range(10):
        number, victim = (signal.SIGKILL, signal.SIGTERM)[trial % 2], trial % 3
        with hosts(
            3, SCRIPTS / "until_stopped.py", "split" if trial % 5 > 2 else "whole", folder=tmp_path
        ) as all_:
            logs = lambda: [(tmp_path / f"{host}.log").read_text() for host in range(3)]
            while "training" not in logs()[victim]:
                assert all(process.poll() is None for process in all_), logs()
                time.sleep(0.02)
            time.sleep(rng.uniform(0, 0.4))
            all_[victim].send_signal(number)
            # Well below the 100 seconds after which JAX would end them.
            codes = [process.wait(60) for process in all_]
        steps.append(jf.load(tmp_path / "run")[1].step)
        if number == signal.SIGTERM:
            assert codes == [143] * 3, logs()
            assert all(f"stopped at step {steps[-1]}\n" in log for log in logs()) and steps[-1] > steps[-2]
        else:
            assert 0 not in codes and steps[-1] >= steps[-2]
    saved, options = (
        jf.load(tmp_path / "run")[1],
        {"model": MLP, "epochs": None, "validation": None, "metrics": ()},
    )
    assert len(set(steps)) > 5
    assert_agree(job(start=saved, steps=9, **options), job(steps=saved.step + 9, **options))


@pytest.mark.parametrize(
    "membership, files, expected",
    [
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/a/b", {"a/cpu.max": "400000 100000", "a/b/cpu.max": "max 100000"}, 4),
        ("0::/outside", {"cpu.max": "50000 100000"}, 1),
        (
            "3:cpu,cpuacct:/a",
            {"cpu,cpuacct/cpu.cfs_quota_us": "300", "cpu,cpuacct/cpu.cfs_period_us": "100"},
            3,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 2**31),
    ],
)
def test_the_quota_of_a_container(membership, files, expected, tmp_path, monkeypatch):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cores, "_own_quota", lambda: cores.quota(tmp_path / "membership", tmp_path))
    monkeypatch.setattr(os, "process_cpu_count", lambda: 32)
    assert cores.available_cores() == min(32, expected)


def test_moving_trees():
    loader = jf.cpu(jf.DataLoader((np.ones((4, 2)), np.arange(4)), 3))
    assert loader.data[0].device.platform == "cpu"
    assert [y.tolist() for _, y in loader] == [[0, 1, 2], [3]]
    if jax.default_backend() != "tpu":
        with pytest.raises(RuntimeError, match="no TPU"):
            jf.tpu(loader)
