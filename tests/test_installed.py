"""The package as users get it: built, installed outside the checkout, and run from there."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-cache-dir"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]

FROM_TABLE_TO_FMU = """
import fmpy, jaxflux as jf
from jaxflux.sklearn import Regressor
frame = jf.datasets.table("pump.csv")
fit = Regressor().fit(frame.drop(columns="head"), frame["head"])
fit.export("pump.fmu")
print(fmpy.simulate_fmu("pump.fmu")["head"][-1])
"""

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (shutil.which("git") and (ROOT / ".git").exists()), reason="needs a git checkout"),
]


def call(*command, cwd, **variables):
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith(("GIT_", "JAXFLUX_"))
    }
    done = subprocess.run(command, cwd=cwd, env=inherited | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a new repository, so that uncommitted changes count and no old build does."""
    copy = tmp_path_factory.mktemp("repository")
    names = call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0")
    for name in (name for name in names if (ROOT / name).is_file()):
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "--message", "Copy the working tree"]):
        call(*git, *arguments, cwd=copy, GIT_CONFIG_GLOBAL=os.devnull)
    return copy


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    call(*PIP, "wheel", *OFFLINE, repository, cwd=folder)
    (built,) = folder.glob("*.whl")
    return built


def test_the_wheel_holds_every_source_file_and_nothing_outside_jaxflux(repository, wheel):
    def files(folder):
        return call("git", "ls-files", folder, cwd=repository).splitlines()

    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert held == {*files("jaxflux"), *(f"jaxflux/{name}" for name in files("experiments"))}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_experiments_run_with_no_checkout_and_no_data(source, repository, wheel, tmp_path):
    site = tmp_path / "site"
    requirement = wheel if source == "wheel" else f"git+{repository.as_uri()}"
    call(*PIP, "install", *OFFLINE, "--target", site, requirement, cwd=tmp_path)
    assert not (site / "experiments").exists()

    def python(*arguments):
        return call(sys.executable, *arguments, cwd=tmp_path, PYTHONPATH=str(site))

    def metrics(name):
        python("-m", f"jaxflux.experiments.{name}")
        return json.loads((tmp_path / "results" / name / "metrics.json").read_text())

    assert str(site) in python("-c", "import importlib.util as u; print(u.find_spec('jaxflux').origin)")
    assert metrics("fruits")["test_accuracy"] == 1
    if source == "wheel":
        assert metrics("xor")["accuracy"] >= 0.96
        (tmp_path / "pump.csv").write_text(
            "flow,head\n" + "".join(f"{q},{50 - q * q / 100}\n" for q in range(60))
        )
        assert float(python("-c", FROM_TABLE_TO_FMU)) == pytest.approx(50 - 29.5**2 / 100, abs=0.05)
