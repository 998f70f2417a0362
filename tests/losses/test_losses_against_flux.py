import numpy as np
import pytest
from flux_cases import cases
from julia_calls import output_and_gradients

import jaxflux as jf


@pytest.mark.parametrize("name", cases("losses"))
def test_matches_flux(name):
    case = cases("losses")[name]
    expected = list(case["input_grads"])
    if name == "kldivergence_onehot":
        # Flux has NaN for the target's zeros. There only the cross-entropy's part remains.
        prediction, target = case["inputs"]
        finite = -np.log(prediction) * case["cotangent"] / prediction.shape[1]
        expected[1] = np.where(target == 0, finite, expected[1])
    if name.endswith("_prob_0_1_eps0"):
        # Flux has NaN where a chance of 0 meets a target of 0. The term is 0 nearby, so only others remain.
        p, y = case["inputs"]
        other = (1 - 2 * y) * name.startswith("binary") * case["cotangent"]
        assert np.isnan(expected[0]).any() and (p == y)[np.isnan(expected[0])].all()
        expected[0] = np.where(np.isnan(expected[0]), other, expected[0])
    output, grads = output_and_gradients(case)
    np.testing.assert_allclose(output, case["output"], rtol=2e-5, atol=2e-6)
    for position, grad in grads.items():
        np.testing.assert_allclose(grad, expected[position], rtol=2e-5, atol=2e-6)


def test_every_loss_has_a_case():
    assert {case["julia"].partition("(")[0] for case in cases("losses").values()} == set(jf.losses.__all__)
