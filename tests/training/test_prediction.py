import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from training_kit import CLASSES, LINE, STATEFUL, X, Y, assert_close, compilations, plain_loop, problem

import jaxflux as jf
from jaxflux.runtime.plan import Plan, planned


@given(st.integers(1, 200))
def test_slices_give_every_row_once(rows):
    x, params = problem(rows)[0], LINE.init(0)
    assert_close(jf.predict(LINE, params, x, batch_size=16), x @ np.asarray(params["weight"]))


def test_a_mapped_file_is_read_in_slices_with_one_compilation(tmp_path):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "uint8", (300_000, 100))
    x[:] = np.arange(300_000)[:, None] % 7
    model = jf.Dense(100, 1)
    params = model.init(0)
    jf.predict(model, params, x[:100_000])
    tracemalloc.start()
    with compilations() as compiled:
        y = jf.predict(model, params, x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert compiled == [] and peak < x.size
    assert_close(y[:, 0], x[:, 0] * np.asarray(params["weight"]).sum())


def test_one_long_vector_and_several_inputs_and_outputs():
    model, x = jf.Dense(100, 2), np.arange(100.0) / 100
    assert_close(jf.predict(model, model.init(0), x), x @ np.asarray(model.init(0)["weight"]))
    model = jf.Parallel(lambda a, b: (a, b), LINE, STATEFUL)
    params = model.init(0)
    assert_close(
        jf.predict(model, params, (X, -X), batch_size=16), (LINE(params[0], X), STATEFUL(params[1], -X))
    )


def test_evaluate_weighs_rows_and_checks_classes():
    params = LINE.init(0)
    right = np.asarray(LINE(params, X)).argmax(1) == CLASSES
    weights = np.arange(40) % 2
    figures = jf.evaluate(LINE, params, jf.DataLoader((X, CLASSES, weights), 7), {"right": jf.accuracy})
    assert figures == {"right": pytest.approx(right[1::2].mean())}
    with pytest.raises(ValueError, match="2"):
        jf.evaluate(LINE, params, (X, CLASSES + 1), [jf.logitcrossentropy])


def test_evaluate_takes_batches_of_sequences_of_different_lengths():
    params = LINE.init(0)
    batches = [
        (X[:10].reshape(2, 5, 3), Y[:10].reshape(2, 5, 2)),
        (X[10:].reshape(3, 10, 3), Y[10:].reshape(3, 10, 2)),
    ]
    assert_close(
        jf.evaluate(LINE, params, batches, [jf.mse])["mse"], np.mean((np.asarray(LINE(params, X)) - Y) ** 2)
    )


@pytest.mark.parametrize(
    "layer", [jf.LSTM(2, 2), jf.GRU(2, 2), jf.MultiHeadAttention(2, nheads=1, return_weights=False)]
)
@planned(Plan(tuned=True, packed=True, cores=2, gradient_rows=64, inference_rows=64))
def test_one_long_sequence_is_never_cut_along_time(layer):
    model, x = jf.Chain(layer, jf.Dense(2, 2)), np.random.default_rng(0).normal(size=(600, 2)).astype("f")
    params = model.init(0)
    assert_close(jf.predict(model, params, x), model(params, x))
    expected = plain_loop(model, params, jf.mse, [(x, x)], jf.Descent(1.0))[0]
    assert_close(jf.train(model, params, jf.mse, (x, x), jf.Descent(1.0)).params, expected)
