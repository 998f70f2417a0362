"""`Regressor` and `Classifier`, from a raw table to a file that a simulator runs."""

import pickle

import fmpy
import numpy as np
import pandas as pd
import pytest
import sympy
from exported import call_onnx, needs_compiler
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator
from training_kit import compilations

import jaxflux as jf
from jaxflux.sklearn import Classifier, Regressor


def pumps(rows, seed):
    random = np.random.default_rng(seed)
    flow, gap = random.uniform(0.01, 0.05, rows), random.uniform(1e-6, 9e-6, rows)
    metal = random.choice(["brass", "steel"], rows)
    head = 4e5 - 1e8 * flow**2 - 5e9 * gap + 2e4 * (metal == "steel")
    return pd.DataFrame({"flow (m3/s)": flow, "gap": gap, "metal": metal}), pd.Series(head, name="head [Pa]")


@pytest.fixture(scope="module")
def fit():
    x, y = pumps(150, 0)
    x.loc[:2, "gap"] = np.nan
    return Regressor().fit(x, y)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Regressor, Classifier])
@pytest.mark.filterwarnings("ignore")
def test_scikit_learn_s_own_checks(kind):
    assert {result["status"] for result in check_estimator(kind())} <= {"passed", "skipped"}


def test_raw_columns_in_any_order_and_after_saving(fit, tmp_path):
    x, y = pumps(50, 1)
    found = fit.predict(x)
    assert found.shape == (50,) and fit.score(x, y) > 0.999
    np.testing.assert_allclose(fit.model_(fit.params_, x)[:, 0], found, rtol=1e-5)
    fit.save(tmp_path / "pump")
    for copy in Regressor.load(tmp_path / "pump"), pickle.loads(pickle.dumps(fit)):
        np.testing.assert_array_equal(copy.predict(x.iloc[:, ::-1]), found)
    with pytest.raises(ValueError, match="holds no Classifier"):
        Classifier.load(tmp_path / "pump")


@needs_compiler
def test_the_exports_agree_with_predict(fit, tmp_path):
    expected = fit.predict(pd.DataFrame({"flow (m3/s)": [0.02], "gap": [3e-6], "metal": ["steel"]}))[0]
    values = {"flow": 0.02, "gap": 3e-6, "metal": 1}
    found = [
        fmpy.simulate_fmu(fit.export(tmp_path / "pump.fmu"), start_values=values)["head"][-1],
        call_onnx(fit.export(tmp_path / "pump.onnx"), np.float32([list(values.values())]))[0].item(),
    ]
    definitions, formula = fit.export(target="sympy", layered=True)
    found.append(
        sympy.lambdify(sympy.symbols(list(values)), formula, cse=lambda y: (definitions, y))(
            *values.values()
        ).item()
    )
    assert found == pytest.approx([expected] * 3, rel=1e-5)
    assert (
        fmpy.read_model_description(tmp_path / "pump.fmu").modelVariables[2].description
        == "0 for brass, 1 for steel"
    )


@needs_compiler
def test_timestamps_take_float64_all_the_way(tmp_path):
    seconds = np.arange(60.0)
    fit = Regressor().fit(pd.DataFrame({"stamp": 1.7e9 + seconds}), np.sin(seconds / 10))
    fit.save(tmp_path / "net")
    path = Regressor.load(tmp_path / "net").export(tmp_path / "net.fmu")
    found = fmpy.simulate_fmu(path, start_values={"stamp": 1.7e9 + 10.5})["y1"][-1]
    assert found == pytest.approx(np.sin(1.05), abs=1e-3) and found == pytest.approx(
        fit.predict([[1.7e9 + 10.5]])[0]
    )


def test_more_folds_compile_nothing_more():
    search = lambda seed: GridSearchCV(
        make_pipeline(Regressor(epochs=5)), {"regressor__hidden": [3, 4]}, cv=3
    ).fit(*pumps(61 + seed, seed))
    search(0)
    with compilations() as found:
        assert search(1).best_score_ > 0.5
    assert not found


def test_a_classifier_of_several_members_with_a_net_of_one_s_own(tmp_path):
    x, y = pumps(300, 0)
    labels, net = np.where(y > 2.8e5, "high", "low"), jf.Chain(jf.Dense(jf.auto, 8, jf.tanh), jf.Dense(8, 2))
    fit = Classifier(model=net, optimizer=jf.Adam(0.05), epochs=60, patience=20, members=2).fit(x, labels)
    fit.save(tmp_path / "net")
    assert Classifier.load(tmp_path / "net").score(x, labels) > 0.95
    np.testing.assert_allclose(fit.model_(fit.params_, x), fit.predict_proba(x), atol=1e-5)
    assert "NET_OUTPUT_LOW 1" in fit.export(tmp_path / "net.c").with_suffix(".h").read_text()


def test_rows_without_weight_bring_no_category_and_a_target_keeps_its_unit():
    x = pd.DataFrame({"b": np.arange(20.0), "k": ["junk", *"xy" * 9, "x"]})
    y = pd.Series(2 * x["b"], name="head (m)")
    fit, without = Regressor().fit(x, y, sample_weight=x["k"] != "junk"), Regressor().fit(x[1:], y[1:])
    np.testing.assert_array_equal(fit.predict(x[1:]), without.predict(x[1:].to_dict("list")))
    with pytest.raises(ValueError, match="was in m in training, but is now in ft"):
        fit.score(x[1:], y[1:].rename("head (ft)"))


def test_idle_inputs_cost_little_with_few_rows():
    x = np.random.default_rng(0).uniform(-1, 1, (600, 20))
    y = np.sin(2 * x[:, 0]) + x[:, 0] * x[:, 1] + x[:, 1]
    assert Regressor().fit(x[:100], y[:100]).score(x[100:], y[100:]) > 0.99
    np.testing.assert_allclose(Regressor().fit(x[:100], np.full(100, 7.0)).predict(x[100:]), 7)


def test_the_best_weights_of_a_refit_take_raw_inputs():
    x = np.random.default_rng(0).uniform(-1, 1, (400, 3))
    y = np.sin(3 * x[:, 0]) + 0.3 * x[:, 1] + 0.05 * np.random.default_rng(1).normal(size=400)
    assert Regressor(patience=5).fit(x[:200], y[:200]).score(x[200:], y[200:]) > 0.98
