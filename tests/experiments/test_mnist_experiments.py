import os

import jax
import pytest

from experiments import mnist_cnn, mnist_device, mnist_finetune, mnist_mlp

FIGURES = {"digits", "history", "confusion"}


@pytest.fixture(autouse=True)
def _needs_mnist(real_data):
    real_data("mnist")


def figures(folder):
    return {path.stem for path in folder.glob("*.png")}


@pytest.mark.slow
def test_mlp_reaches_its_accuracy(tmp_path, capsys):
    metrics = mnist_mlp.run(out=tmp_path)
    assert metrics["test_accuracy"] >= 0.91 and metrics["train_accuracy"] >= 0.91
    assert figures(tmp_path) == FIGURES
    assert "0.6488" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.skipif(
    jax.default_backend() == "cpu" and "JAXFLUX_LONG" not in os.environ,
    reason="it is meant for an accelerator, and takes minutes on a CPU: set JAXFLUX_LONG=1",
)
def test_device_reaches_its_accuracy_and_reads_the_first_digit(tmp_path):
    metrics = mnist_device.run(out=tmp_path)
    assert metrics["test_accuracy"] >= 0.96 and metrics["first_prediction"] == 7


def test_a_short_device_run_says_where_it_trains(tmp_path, capsys):
    metrics = mnist_device.run(epochs=20, device="cpu", out=tmp_path)
    printed = capsys.readouterr().out
    assert "Training on the CPU" in printed and "cpu:0" in printed and ": loss " in printed
    assert metrics["test_accuracy"] > 0.5 and metrics["first_prediction"] == 7
    assert figures(tmp_path) == FIGURES


def test_cnn_reaches_its_accuracy(tmp_path):
    assert mnist_cnn.run(out=tmp_path)["test_accuracy"] >= 0.90
    assert figures(tmp_path) == FIGURES | {"network"}


def test_frozen_features_serve_new_digits(tmp_path):
    metrics = mnist_finetune.run(epochs=2, out=tmp_path)
    assert metrics["features_unchanged"] is True
    assert metrics["pretrain_accuracy"] >= 0.95
    assert metrics["accuracy_before"] < 0.4 and metrics["test_accuracy"] >= 0.9
    assert figures(tmp_path) == FIGURES
