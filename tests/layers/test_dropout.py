import jax
import numpy as np
import pytest

import jaxflux as jf

ONES = np.ones((40, 50, 30), np.float32)


def trained(layer, x=ONES, seed=0):
    return np.asarray(layer.apply({}, x, training=True, key=jax.random.key(seed))[0])


def test_drops_the_share_p_and_keeps_the_mean():
    y = trained(jf.Dropout(0.2))
    assert np.unique(y).tolist() == [0, 1.25]
    assert (y == 0).mean() == pytest.approx(0.2, abs=0.01)


def test_the_key_decides_the_mask():
    layer = jf.Dropout(0.2)
    assert np.array_equal(trained(layer), trained(layer))
    assert not np.array_equal(trained(layer), trained(layer, seed=1))


def test_each_layer_has_a_mask_of_its_own():
    y, _ = jf.Chain(jf.Dropout(0.5), jf.Dropout(0.5)).apply(({}, {}), ONES, training=True, key=0)
    assert np.mean(y != 0) == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize("axis, varies", [(-1, [False, False, True]), ((0, 2), [True, False, True])])
def test_the_mask_varies_along_axis_alone(axis, varies):
    y = trained(jf.Dropout(0.5, axis=axis))
    assert [np.ptp(y, axis).any() for axis in range(3)] == varies


@pytest.mark.parametrize("kind", [jf.Dropout, jf.AlphaDropout])
def test_nothing_or_everything(kind):
    np.testing.assert_array_equal(trained(kind(0)), ONES)
    np.testing.assert_array_equal(trained(kind(0.5, active=False)), ONES)
    np.testing.assert_array_equal(kind(0.5).apply({}, ONES, key=0)[0], ONES)
    assert not trained(kind(1)).any()
    with pytest.raises(ValueError, match="probability from 0 to 1, but is 50"):
        kind(50)


def test_active_drops_in_inference_given_a_key():
    model = jf.Chain(jf.Dropout(0.5, active=True))
    assert np.mean(model.apply(({},), ONES, key=0)[0] == 0) == pytest.approx(0.5, abs=0.01)
    np.testing.assert_array_equal(model(({},), ONES), ONES)


def test_training_without_a_key_shows_the_right_call():
    with pytest.raises(ValueError, match=r"Dropout\(0.5\) needs .*training=True, key=jax.random.key\(0\)"):
        jf.Chain(jf.Dropout(0.5)).apply(({},), ONES, training=True)


@pytest.mark.parametrize("p", [0.1, 0.6])
def test_alpha_dropout_keeps_mean_and_variance(p):
    y = trained(jf.AlphaDropout(p), np.random.default_rng(0).normal(size=ONES.shape))
    assert (y.mean(), y.var()) == pytest.approx((0, 1), abs=0.03)
    assert np.unique(y, return_counts=True)[1].max() / y.size == pytest.approx(p, abs=0.01)
