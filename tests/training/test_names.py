"""Columns and classes are matched by name wherever both sides have names."""

import json

import fmpy
import numpy as np
import onnx
import pandas as pd
import pytest
from fmpy.validation import validate_fmu
from training_kit import assert_identical

import jaxflux as jf

X = pd.DataFrame(np.random.default_rng(0).normal(size=(24, 2)), columns=["flow [m3/h]", "speed */"])
Y = pd.DataFrame({"head (m)": X.iloc[:, 0], "int": -2 * X.iloc[:, 1]})
MODEL = jf.Dense(2, 2)


def train(data, start=None, **options):
    return jf.train(MODEL, start or MODEL.init(0), jf.mse, data, jf.Descent(0.3), epochs=3, **options)


def turned(*frames):
    return tuple(frame.iloc[:, ::-1] for frame in frames)


@pytest.fixture(scope="module")
def run():
    return train((X, Y))


def test_every_way_in_puts_the_columns_in_order(run):
    expected = MODEL(run.params, X.to_numpy())
    for x in turned(X)[0], X.rename(columns=str.upper).assign(more="text"):
        assert_identical((jf.predict(MODEL, run, x), MODEL(run, x)), (expected, expected))
    assert jf.evaluate(MODEL, run, turned(X, Y), [jf.mse]) == jf.evaluate(MODEL, run, (X, Y), [jf.mse])
    assert jf.r2(*turned(Y), Y) == 1 and jf.mae(*turned(Y), Y) == 0
    with pytest.raises(ValueError, match=r"takes a column 'speed \*/'"):
        jf.predict(MODEL, run, X.set_axis(["flow [m3/h]", "rpm"], axis=1))


@pytest.mark.parametrize(
    "wrap", [lambda batch: batch, lambda batch: jf.DataLoader(batch, 8), lambda batch: [batch] * 2]
)
def test_validation_and_continuing_follow_the_first_names(wrap):
    first = train(wrap((X, Y)), validation=turned(X, Y))
    assert_identical(first.history, train(wrap((X, Y)), validation=(X, Y)).history)
    assert_identical(train(wrap(turned(X, Y)), first).params, train(wrap((X, Y)), first).params)


def test_several_frames_each_keep_their_own_names():
    model = jf.Parallel(jf.add, MODEL, MODEL)
    run = jf.train(model, model.init(0), jf.mse, ((X, Y), Y), jf.Descent())
    assert_identical(jf.predict(model, run, turned(X, Y)), model(run.params, (X.to_numpy(), Y.to_numpy())))


def test_frames_in_a_dict_keep_their_names_in_a_file(tmp_path):
    model = jf.Parallel(jf.subtract, z=MODEL, a=jf.Parallel(jf.subtract, MODEL, MODEL))
    inputs = lambda x, y: {"z": x, "a": (X.to_numpy(), y)}
    data = jf.DataLoader(inputs(X, Y) | {"y": Y}, len(X))
    jf.save(tmp_path / "run", model, jf.train(model, model.init(0), jf.mse, data, jf.Descent()))
    _, run = jf.load(tmp_path / "run")
    assert_identical(model(run, inputs(*turned(X, Y))), model(run.params, inputs(X.to_numpy(), Y.to_numpy())))
    with pytest.raises(ValueError, match=r"frame x\[0\], as it was trained on x\['a'\]\[0\]"):
        model(run, inputs(X, Y)["a"][::-1])


class Both(jf.Composite):
    first: jf.Layer
    second: jf.Layer

    def compose(self, layers, x):
        return layers.first(x["a"]) - layers.second(x["b"])


def test_a_fitted_layer_reads_its_frame_by_name_in_any_branch():
    first, second = jf.Standardise.fit(X), jf.Standardise.fit(Y)
    x, y = (frame.assign(more="text") for frame in turned(X, Y))
    a, b = first.transform(X), second.transform(Y)
    for model, inputs, wanted in [
        (jf.Parallel(jf.subtract, first, jf.Chain(second)), (x, y), a - b),
        (jf.Parallel(jf.subtract, b=second, a=first), {"a": x, "b": y}, b - a),
        (Both(first, second), {"a": x, "b": y}, a - b),
        (jf.SkipConnection(first, jf.add), x, a + X),
    ]:
        np.testing.assert_allclose(model(model.init(0, inputs), inputs), wanted, atol=1e-5)
    with pytest.raises(ValueError, match="fitted to different columns"):
        jf.Parallel(jf.add, first, jf.Standardise.fit(*turned(X))).init(0, X)


def test_surgery_on_a_run_keeps_the_names_that_still_hold(run):
    model = jf.Chain(MODEL, MODEL, jf.identity)
    run = jf.Run((run.params, run.params, {}), None, names=run.names)
    ends = lambda pair: (pair[1].names.inputs, pair[1].names.outputs)
    inputs, outputs = run.names.inputs, run.names.outputs
    assert ends(model.slice(run, stop=1)) == (inputs, ()) and ends(model.slice(run, 1)) == ((), outputs)
    assert ends(jf.replace_layer(model, run, 0, MODEL, X)) == (inputs, outputs)
    assert ends(jf.replace_layer(model, run, 2, lambda y: y[:, :1], X)) == (inputs, ())
    tuned, start = jf.replace_layer(model, run, 1, MODEL, X)
    fit = lambda start, x: jf.train(tuned, start, jf.mse, (x, X), jf.Adam())
    assert_identical((again := fit(start, *turned(X))).params, fit(start.params, X).params)
    assert [column.name for column in again.names.outputs] == list(X)


def test_a_test_file_that_lacks_a_class_renumbers_none(tmp_path):
    (tmp_path / "all.csv").write_text("u,v,kind\n1,0,ant\n0,1,bee\n")
    (tmp_path / "some.csv").write_text("v,u,kind\n1,0,Bee\n")
    training, test = (jf.datasets.table(tmp_path / name, target="kind") for name in ("all.csv", "some.csv"))
    options = {"epochs": 20, "validation": test, "metrics": [jf.accuracy]}
    run = jf.train(
        MODEL, MODEL.init(0), jf.logitcrossentropy, jf.DataLoader(training, 2), jf.Adam(0.5), **options
    )
    assert run.history["val_accuracy"][-1] == jf.evaluate(MODEL, run, test, [jf.accuracy])["accuracy"] == 1
    with pytest.raises(ValueError, match="has a class 'cat'"):
        jf.evaluate(MODEL, run, jf.datasets.Dataset(test, ["cat"]), [jf.accuracy])


def test_names_units_and_ranges_reach_each_export(run, tmp_path):
    jf.save(tmp_path / "run", MODEL, run)
    arguments, flow = (*jf.load(tmp_path / "run"), X), X.iloc[:, 0]
    path = jf.export.to_fmu(*arguments, tmp_path / "net.fmu", binary=False)
    assert validate_fmu(str(path)) == []
    ports = fmpy.read_model_description(str(path)).modelVariables
    assert [(one.name, one.unit) for one in ports] == [
        ("flow", "m3/h"),
        ("speed */", None),
        ("head", "m"),
        ("int", None),
    ]
    assert np.float64([ports[0].min, ports[0].start, ports[0].max]) == pytest.approx(
        [flow.min(), flow.mean(), flow.max()]
    )
    header = jf.export.to_c(*arguments, tmp_path / "net.c").with_suffix(".h").read_text()
    assert (
        "#define NET_INPUT_SPEED 1 /* speed _/, trained from" in header
        and "NET_OUTPUT_HEAD 0 /* head, in m" in header
    )
    assert "(t::Real, flow, speed)" in jf.export.to_engee(*arguments, tmp_path / "block.jl").read_text()
    notes = {
        one.key: json.loads(one.value)
        for one in onnx.load(jf.export.to_onnx(*arguments, tmp_path / "net.onnx")).metadata_props
    }
    assert [(one["name"], one["unit"]) for one in notes["outputs"]] == [("head", "m"), ("int", None)]


def test_letter_case_can_make_another_unit():
    scaler = jf.Standardise.fit(pd.DataFrame({"P (mW)": [1.0, 3.0]}))
    assert scaler.transform(pd.DataFrame({"p (mW)": [3.0]})).tolist() == [[1]]
    with pytest.raises(ValueError, match="was in mW in training, but is now in MW"):
        scaler.transform(pd.DataFrame({"P (MW)": [3.0]}))
