"""The benchmarks' own arithmetic and reports. Nothing here is timed."""

import dataclasses
import importlib

import numpy as np
import pytest

from benchmarks import measuring, report, sweep
from benchmarks.frameworks import FRAMEWORKS
from benchmarks.frameworks.ours import LOSSES
from benchmarks.workloads import NAMED


def test_operations_are_counted_as_by_hand():
    assert NAMED["mlp_full"].flops_per_row == 2 * (2 * 784 * 32 + 3 * 32 * 10)
    assert NAMED["cnn"].flops_per_row == 2 * (2 * 27 * 27 * 16 * 4 + 3 * 12 * 12 * 8 * 64 + 3 * 2880)


def test_a_sweep_follows_from_its_seed():
    first, again, other = map(sweep.workload, ["conv2d-1-0", "conv2d-1-0", "conv2d-2-0"])
    assert first == again and first.model != other.model


@pytest.mark.parametrize("framework", ["jaxflux", "linen"])
def test_a_framework_learns_its_job(framework):
    job = dataclasses.replace(NAMED["mlp_mini"], rows=256)
    x, y = job.data()
    trainer = importlib.import_module(f"benchmarks.frameworks.{FRAMEWORKS[framework][0]}").prepare(
        job, x, y, "cpu"
    )
    trainer.reset()
    trainer.fit(30)
    assert LOSSES[job.loss](np.asarray(trainer.predict(x)), y) < 0.1


def test_the_report_names_ratios_strays_and_missing_peers(monkeypatch, tmp_path):
    monkeypatch.setitem(FRAMEWORKS, "equinox", ("not_there", {}))
    figures = {"job": "xor", "cold": 1, "peak_bytes": 1e6, "flops": 1e9, "loss_before": 1}
    results = [
        figures | {"framework": name, "warm": warm, "loss": loss}
        for name, warm, loss in [("jaxflux", 2, 0.1), ("pytorch", 5, 0.12), ("linen", 8, 0.9)]
    ] + measuring.measure("equinox", ["xor"], "cpu")
    machine = {"device": "a CPU", "matrix_rate": 1e9, "versions": {}}
    text = report.tables(machine, results, details=True)
    assert "| xor | 2 | 5 | 8 | - | 2.5 | 4 |" in text
    assert "not comparable: xor in linen\n" in text and "equinox won't import" in text
    report.chart(machine, results, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").stat().st_size > 5000
