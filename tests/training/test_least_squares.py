"""Levenberg-Marquardt against closed forms and SciPy, and stopping once a run has converged."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import least_squares
from training_kit import assert_same_run

import jaxflux as jf

RANDOM = np.random.default_rng(0)
X, Y, WEIGHTS = RANDOM.normal(size=(700, 3)), RANDOM.normal(size=(700, 2)), RANDOM.random(700)
LINE = jf.Dense(3, 2)


@pytest.mark.parametrize(("penalty", "dtype", "tolerance"), [(0, np.float32, 1e-4), (0.3, np.float64, 1e-9)])
def test_a_weighted_linear_fit_is_ridge_regression(penalty, dtype, tolerance):
    weights, y = np.r_[0, WEIGHTS[1:]], np.r_[[[np.nan, np.inf]], Y[1:]]
    with jax.enable_x64(dtype == np.float64):
        run = jf.train(
            LINE,
            LINE.init(0),
            jf.mse,
            (X, y, weights),
            jf.LevenbergMarquardt(penalty),
            epochs=12,
            compute_dtype=dtype,
        )
    design = np.c_[X, np.ones(len(X))]
    scaled = design.T * weights / (2 * weights.sum())
    expected = np.linalg.solve(scaled @ design + penalty * np.eye(4), scaled @ Y)
    np.testing.assert_allclose(
        np.vstack([run.params["weight"], run.params["bias"]]), expected, atol=tolerance
    )


@pytest.mark.parametrize("unit", [1e-9, 1e6])
def test_residuals_in_any_unit_reach_scipy_s_minimum(unit):
    t = np.linspace(0, 4, 30)
    y = 3 * np.exp(-0.7 * t) + 0.05 * np.cos(9 * t)
    residuals = lambda p, *_: {"fit": unit * (p["a"] * jnp.exp(-p["k"] * t) - y), "prior": unit * p["k"] / 9}
    run = jf.minimize(residuals, {"a": 1.0, "k": 3.0}, jf.LevenbergMarquardt(), epochs=500, tolerance=1e-6)
    exact = least_squares(lambda p: np.r_[p[0] * np.exp(-p[1] * t) - y, p[1] / 9], [1, 3])
    np.testing.assert_allclose([run.params["a"], run.params["k"]], exact.x, rtol=3e-4)
    assert run.epoch < 50 and run.history["loss"][-1] == pytest.approx(
        2 * exact.cost / 31 * unit**2, rel=1e-4
    )


def test_parameters_of_very_different_sizes():
    u = np.linspace(77, 760, 14)
    residuals = lambda p, *_: p[0] * (1 - jnp.exp(-p[1] * u)) - 239 * (1 - np.exp(-5.5e-4 * u))
    run = jf.minimize(residuals, jnp.array([500, 1e-4]), jf.LevenbergMarquardt(), epochs=200, tolerance=1e-4)
    np.testing.assert_allclose(run.params, [239, 5.5e-4], rtol=1e-3)
    x, line = np.linspace(0, 1e6, 30)[:, None], jf.Dense(1, 1)
    run = jf.train(
        line, line.init(0), jf.mse, (x, 3 + 2e-6 * x), jf.LevenbergMarquardt(), epochs=200, tolerance=1e-4
    )
    assert run.params["bias"].item() == pytest.approx(3, rel=1e-4)


def test_rows_that_depend_on_each_other_and_a_frozen_layer():
    model = jf.Chain(jf.Dense(3, 3), lambda x: x - x.mean(0, keepdims=True), jf.Dense(3, 2, bias=False))
    params = model.init(0)
    run = jf.train(model, params, jf.mse, (X[:40], Y[:40]), jf.LevenbergMarquardt(), epochs=25, frozen=[0])
    features = np.float64(model[:2](params[:2], X[:40]))
    np.testing.assert_allclose(
        features @ run.params[2]["weight"], features @ np.linalg.lstsq(features, Y[:40])[0], atol=2e-3
    )


def test_the_automatic_penalty_ignores_noise_and_a_run_continues_exactly(tmp_path):
    x, model = np.linspace(-2, 2, 60)[:, None], jf.Chain(jf.Dense(1, 20, jf.tanh), jf.Dense(20, 1))
    data = x, np.sin(x) + 0.3 * X[:60, :1]
    train = lambda start, penalty, epochs: jf.train(
        model, start, jf.mse, data, jf.LevenbergMarquardt(penalty), epochs=epochs
    )
    held, free = (train(model.init(0), penalty, 200) for penalty in ("auto", 0))
    assert jf.rmse(model(held, x), np.sin(x)) < min(0.3 / 2, 0.7 * jf.rmse(model(free, x), np.sin(x)))
    jf.save(tmp_path / "run", model, train(model.init(0), "auto", 7))
    assert_same_run(train(jf.load(tmp_path / "run")[1], "auto", 193), held)


@pytest.mark.parametrize(
    ("model", "loss", "optimizer", "message"),
    [
        (
            jf.Chain(jf.Dense(3, 900), jf.Dense(900, 2)),
            jf.mse,
            jf.LevenbergMarquardt(),
            "at most 5,000, but 5,402",
        ),
        (jf.Chain(LINE, jf.BatchNorm(2)), jf.mse, jf.LevenbergMarquardt(), "running statistics"),
        (LINE, jf.mae, jf.LevenbergMarquardt(), "jf.mse and no other"),
        (LINE, jf.mse, jf.OptimiserChain(jf.ClipNorm(), jf.LevenbergMarquardt()), "by itself"),
    ],
)
def test_what_it_can_t_do_is_refused(model, loss, optimizer, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jf.train(model, model.init(0), loss, (X, Y), optimizer)


def test_a_run_stops_after_ten_calm_epochs_wherever_it_is_cut():
    train = lambda start, epochs: jf.train(
        LINE, start, jf.mse, (X, Y), jf.Descent(0.1), epochs=epochs, tolerance=1e-4
    )
    run = train(LINE.init(0), 1000)
    losses = run.history["loss"]
    assert run.epoch < 200 and losses[-11] - losses[-1] <= 1e-4 * losses[-1] < losses[-30] - losses[-1]
    assert_same_run(train(train(LINE.init(0), run.epoch - 4), 1000), run)
