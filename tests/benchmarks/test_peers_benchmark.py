"""The benchmarks' own arithmetic and reports. Nothing here is timed."""

import dataclasses
import functools
import importlib
import operator

import jax
import numpy as np
import pytest

import jaxflux as jf
from benchmarks import measuring, report, sweep, whole_scripts
from benchmarks.frameworks import FRAMEWORKS, Framework
from benchmarks.frameworks.ours import LOSSES
from benchmarks.real_models import REAL
from benchmarks.structure import forward
from benchmarks.workloads import NAMED
from jaxflux.layers.nesting import as_layer
from jaxflux.traces.formulas import formula_of
from jaxflux.traces.graph import trace


def test_operations_are_counted_as_by_hand():
    assert NAMED["mlp_full"].flops_per_row == 2 * (2 * 784 * 32 + 3 * 32 * 10)
    assert NAMED["cnn"].flops_per_row == 2 * (2 * 27 * 27 * 16 * 4 + 3 * 12 * 12 * 8 * 64 + 3 * 2880)


def test_the_real_models_have_their_published_sizes():
    weights = lambda job: sum(
        a.size for a in jax.tree.leaves(jax.eval_shape(job.model.init, 0)) if a.ndim > 1
    )
    # He et al. give 0.27 million weights and 41 million multiplications for ResNet-20.
    assert (
        round(weights(REAL["resnet20"]), -4) == 270_000 and round(REAL["resnet20"].flops_per_row / 6e6) == 41
    )
    assert round(weights(REAL["resnet18"]), -5) == 11_200_000


@pytest.mark.parametrize("family", ["residual", "unet", "depthwise", "dilated", "transformer", "stacked"])
def test_a_peer_is_given_each_layer_of_a_deep_model_in_its_place(family):
    job = sweep.workload(f"{family}-1-0")
    params, x = jax.eval_shape(job.model.init, 0), jax.ShapeDtypeStruct((2, *job.sample), "float32")

    def by_parts(params, x):
        own = lambda part: functools.reduce(operator.getitem, part.path, params)
        return forward(job.model, job.sample, lambda part, x: as_layer(part.layer)(own(part), x), x, jf.vcat)

    assert formula_of(trace(by_parts, params, x)[0]) == formula_of(trace(job.model, params, x)[0])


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


def test_a_whole_script_does_the_job_that_is_timed_warm():
    x, y = (job := NAMED["perceptron"]).data()
    params = job.model.init(0)[0]
    weight, bias = float(params["weight"][0, 0]), 0.0
    for _ in range(job.epochs):
        output = 1 / (1 + np.exp(-(weight * x + bias)))
        slope = 2 * (output - y) * output * (1 - output)
        weight, bias = weight - job.rate * np.mean(slope * x), bias - job.rate * np.mean(slope)
    for name in "jaxflux", "linen":
        found = whole_scripts.time_scripts(name, "perceptron", "cpu")["script_loss"]
        assert found == pytest.approx(np.mean((output - y) ** 2), rel=0.01)
    assert all(None not in map(whole_scripts.described, job.model) for job in NAMED.values())


def test_the_report_names_ratios_strays_and_missing_peers(monkeypatch, tmp_path):
    monkeypatch.setitem(FRAMEWORKS, "equinox", Framework("not_there"))
    figures = {"job": "xor", "cold": 1, "peak_bytes": 1e6, "flops": 1e9, "loss_before": 1}
    results = [
        figures | {"framework": name, "warm": warm, "loss": loss}
        for name, warms, loss in [("jaxflux", [9, 2, 1], 0.1), ("pytorch", [5], 0.12), ("linen", [8, 8], 0.9)]
        for warm in warms
    ] + measuring.measure("equinox", ["xor"], "cpu")
    results += [
        {"job": "xor", "framework": name, "first_run": first, "later_run": later}
        for name, first, later in [("jaxflux", 4, 1), ("pytorch", 6, 7), ("linen", 8, 3)]
    ]
    machine = {"device": "a CPU", "matrix_rate": 1e9, "versions": {}}
    text = report.tables(machine, results, details=True)
    assert "| xor | 2 | 5 | 8 | - | 2.5 | 4 |" in text
    assert "| xor | 4 | 6 | 8 | 1.5 | 2 |" in text and "| xor | 1 | 7 | 3 | 3 | 3 |" in text
    assert "not comparable: xor in linen\n" in text and "equinox won't import" in text
    report.chart(machine, results, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").stat().st_size > 5000
