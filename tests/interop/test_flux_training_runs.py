"""Whole training runs from Flux's starting weights must end where Flux's did."""

import jax
import numpy as np
import pytest
from flux_cases import cases

import jaxflux as jf

CNN = jf.Chain(jf.Conv((3, 3), 1, 4, jf.relu), jf.MaxPool((2, 2)), jf.flatten, jf.Dense(80, 3), jf.softmax)
RUNS = {
    # On batches of one value, the mean squared error is Flux's sum of squares.
    "regression": (jf.Dense(1, 1), jf.mse, jf.Adam()),
    "xor": (jf.Chain(jf.Dense(2, 3, jf.tanh), jf.Dense(3, 2), jf.softmax), jf.crossentropy, jf.Adam(0.01)),
    "cnn": (CNN, jf.crossentropy, jf.Adam()),
}


@pytest.mark.parametrize("name", cases("training"))
def test_training_follows_flux(name):
    case, (model, loss, optimiser) = cases("training")[name], RUNS[name]
    x, y = (np.moveaxis(array, -1, 0).astype(np.float32) for array in case["inputs"])
    start, end = (jf.interop.params_from_flux(model, case[key], x) for key in ("params", "final_params"))
    data = jf.DataLoader((x, y), batch_size=case["batchsize"])
    run = jf.train(model, start, loss, data, optimiser, epochs=case["epochs"])

    sizes = np.diff([*range(0, len(x), case["batchsize"]), len(x)])
    by_epoch = np.average(case["losses"].reshape(case["epochs"], -1), axis=1, weights=sizes)
    assert run.step == case["steps"]
    np.testing.assert_allclose(run.history["loss"], by_epoch, atol=5e-5)
    jax.tree.map(lambda got, wanted: np.testing.assert_allclose(got, wanted, atol=2e-5), run.params, end)
    np.testing.assert_allclose(model(run.params, x), case["output"].T, atol=5e-5)
