import importlib
import json
import sys
from pathlib import Path

import jax
import pytest

import jaxflux as jf
from experiments import __main__ as everything
from experiments import regression, runner, xor


def command(monkeypatch, run, *arguments):
    monkeypatch.setattr(sys, "argv", ["experiment", *map(str, arguments)])
    runner.main(run)


def test_every_experiment_is_in_the_list():

    modules = [path.stem for path in Path(runner.__file__).parent.glob("[!_]*.py")]
    found = {name for name in modules if hasattr(importlib.import_module(f"experiments.{name}"), "run")}
    assert {run.name for run in everything.EXPERIMENTS} == found


@pytest.mark.parametrize("run", [*everything.EXPERIMENTS, everything.run], ids=lambda run: run.__module__)
def test_help_lists_the_common_options(run, monkeypatch, capsys):
    with pytest.raises(SystemExit) as stop:
        command(monkeypatch, run, "--help")
    text = capsys.readouterr().out
    assert stop.value.code == 0
    assert all(option in text for option in ("--device", "--seed", "--epochs", "--out"))


def test_the_record_holds_metrics_settings_device_versions_and_seconds(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    command(monkeypatch, regression.run, "--seed", 3, "--epochs", 2, "--device", "cpu")
    record = json.loads((tmp_path / "results/regression/metrics.json").read_text())
    assert record["settings"] == {"seed": 3, "epochs": 2}
    assert (
        record["device"] == "cpu" and record["versions"]["jax"] == jax.__version__ and record["seconds"] > 0
    )
    assert f"{record['article_loss']:.4f}" in capsys.readouterr().out
    assert regression.run(seed=3, epochs=2).items() <= record.items()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--epochs", 0], "epochs must be a whole number from 1"),
        (["--restarts", -2], "restarts must be a whole number from 1"),
        (["--seed", -1], "seed must be a whole number from 0"),
        (["--device", "gpu" if jax.default_backend() == "tpu" else "tpu"], "JAX finds no [GT]PU"),
    ],
)
def test_a_bad_option_ends_in_one_message_before_any_work(arguments, message, tmp_path, monkeypatch):
    with pytest.raises(SystemExit, match=message):
        command(monkeypatch, xor.run, "--out", tmp_path / "out", *arguments)
    assert not (tmp_path / "out").exists()


def test_the_function_refuses_what_the_command_line_would(tmp_path):
    with pytest.raises(ValueError, match="schedule must be one of .*'cosine'"):
        xor.run(schedule="linear", out=tmp_path)
    with pytest.raises(TypeError, match="epoch"):
        xor.run(epoch=3, out=tmp_path)


def test_experiments_without_data_are_listed_as_not_run_with_the_remedy(tmp_path, monkeypatch, capsys):
    def unavailable(*_):
        raise jf.datasets.DataUnavailableError("Put the four files in the folder.")

    chosen = [run for run in everything.EXPERIMENTS if run.name.startswith("mnist")] + [regression.run]
    monkeypatch.setattr(jf.datasets, "mnist", unavailable)
    monkeypatch.setattr(everything, "EXPERIMENTS", chosen)
    command(monkeypatch, everything.run, "--out", tmp_path, "--epochs", 2)

    table = capsys.readouterr().out.split("== all experiments ==")[1]
    rows = [line.split() for line in table.splitlines()]
    assert all([run.name, "not", "run"] in rows for run in chosen[:-1])
    assert ["regression", "slope", "0.3355"] in rows
    assert table.count("Put the four files in the folder.") == 1
    assert [path.parent.name for path in tmp_path.glob("*/metrics.json")] == ["regression"]
