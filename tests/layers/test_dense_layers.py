import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxflux as jf

batch_axes = st.lists(st.integers(1, 3), max_size=3)


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


@given(batch_axes)
def test_dense_and_bilinear_act_on_the_last_axis_at_any_rank(batch):
    x, y, weight, bias = normal(*batch, 4), normal(*batch, 3), normal(4, 3, 2), normal(2)
    got = jf.Dense(4, 2)({"weight": weight[:, 0], "bias": bias}, x)
    np.testing.assert_allclose(got, x @ weight[:, 0] + bias, atol=1e-5)
    got = jf.Bilinear((4, 3), 2)({"weight": weight, "bias": bias}, (x, y))
    np.testing.assert_allclose(got, np.einsum("...i,ijo,...j->...o", x, weight, y) + bias, atol=1e-5)


def test_bilinear_starts_with_fluxs_spread():
    weight = jf.Bilinear((20, 30), 10).init(0)["weight"]
    assert np.abs(weight).max() == pytest.approx(np.sqrt(6 / (10 * (20 + 30))), rel=0.01)


def test_bilinear_does_not_broadcast_one_batch_against_another():
    with pytest.raises(jf.SizeError, match=r"same batch axes, but got \(5, 2\) and \(1, 2\)"):
        jf.Bilinear(2, 1).init(0, (np.ones((5, 2)), np.ones((1, 2))))


def test_a_scale_of_size_one_fits_any_length():
    x, params = normal(2, 3, 4), {"scale": normal(3, 1), "bias": normal(3, 1) ** 2}
    np.testing.assert_allclose(jf.Scale(3, 1)(params, x), x * params["scale"] + params["bias"], atol=1e-6)


@pytest.mark.parametrize("kind", [jf.Scale, jf.LayerNorm])
def test_a_shape_is_several_sizes_or_one_tuple(kind):
    layer = kind(4, 3, jf.relu)
    assert layer == kind((4, 3), jf.relu) == kind([4, 3], activation=jf.relu)
    assert layer.split_activation() == (kind(4, 3), jf.relu)


def test_every_parameter_is_a_jax_array():
    model = jf.Chain(jf.Dense(2, 2), jf.Scale(2), jf.BatchNorm(2), jf.LayerNorm(2), jf.GroupNorm(2, 1))
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(model.init(0)))
