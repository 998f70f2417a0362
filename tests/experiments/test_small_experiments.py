import numpy as np
import pytest

import jaxflux as jf
from experiments import regression, xor


@pytest.mark.parametrize("seed", [0, 1])
def test_regression_reaches_the_least_squares_line(seed, tmp_path):
    metrics = regression.run(seed=seed, out=tmp_path)
    (slope, intercept), (loss,), *_ = np.polyfit(regression.X[:, 0], regression.Y[:, 0], 1, full=True)
    found = [metrics[name] for name in ("slope", "intercept", "loss")]
    assert found == pytest.approx([slope, intercept, loss], abs=1e-4)
    assert found == pytest.approx([0.3355, 1.1291, 3.2088], abs=0.01)
    assert metrics["article_loss"] > loss + 0.1
    assert (tmp_path / "lines.png").exists()


def test_xor_samples_are_labelled_true_first():
    x, y = xor.sample(np.random.default_rng(0))
    np.testing.assert_array_equal(y[:, 0], (x[:, 0] - 0.5) * (x[:, 1] - 0.5) < 0)


def test_xor_reaches_the_published_accuracy(tmp_path):
    metrics = xor.run(out=tmp_path)
    assert 0.35 < metrics["accuracy_before"] < 0.65
    assert metrics["accuracy"] >= 0.96 and metrics["test_accuracy"] >= 0.94
    assert {path.stem for path in tmp_path.glob("*.png")} == {"history", "predictions", "network"}


def test_xor_with_all_remedies_at_once(tmp_path):
    metrics = xor.run(seed=5, epochs=300, restarts=3, schedule="cosine", batchnorm=True, out=tmp_path)
    assert metrics["accuracy"] >= 0.9 and metrics["best_seed"] in (5, 6, 7)


def test_restarts_keep_the_best_of_the_single_runs():
    model, (x, y) = xor.network(), xor.sample(np.random.default_rng(0))
    losses = {s: xor.fit(model, x, y, seed=s, epochs=20)[1].history["val_loss"][-1] for s in (4, 5, 6)}
    seed, best = xor.fit(model, x, y, seed=4, epochs=20, restarts=3)
    assert seed == min(losses, key=losses.get)
    assert best.history["val_loss"][-1] == pytest.approx(losses[seed], rel=1e-3)


def test_the_cosine_schedule_brings_training_to_rest():
    model, (x, y) = xor.network(), xor.sample(np.random.default_rng(0))

    def last_change(schedule):
        run = xor.fit(model, x, y, seed=0, epochs=20, schedule=schedule)[1]
        return abs(np.diff(run.history["val_loss"])[-1])

    assert last_change("cosine") < last_change("constant") / 20


def test_the_batchnorm_option_adds_the_layer():
    assert jf.BatchNorm(3) in xor.network(batchnorm=True) and jf.BatchNorm(3) not in xor.network()
