import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxflux as jf

KERNEL = (3, 3, 20, 50)  # fan_in 180, fan_out 450
MATRIX = (30, 40)


def within(bound):
    return stats.uniform(-bound, 2 * bound)


@pytest.mark.parametrize(
    ("init", "shape", "distribution"),
    [
        (jf.glorot_uniform, KERNEL, within((6 / 630) ** 0.5)),
        (jf.glorot_uniform(gain=2), MATRIX, within(2 * (6 / 70) ** 0.5)),
        (jf.glorot_normal(gain=3), KERNEL, stats.norm(0, 3 * (2 / 630) ** 0.5)),
        (jf.kaiming_uniform, KERNEL, within((6 / 180) ** 0.5)),
        (jf.kaiming_uniform, (2000,), within(6**0.5)),
        (jf.kaiming_normal, KERNEL, stats.norm(0, (2 / 180) ** 0.5)),
        (jf.lecun_normal, KERNEL, stats.norm(0, 180**-0.5)),
        (jf.truncated_normal, KERNEL, stats.truncnorm(-2, 2)),
        (jf.truncated_normal(mean=1, std=2, lo=0, hi=5), KERNEL, stats.truncnorm(-0.5, 2, 1, 2)),
        (jf.rand32, KERNEL, stats.uniform()),
        (jf.randn32, KERNEL, stats.norm()),
    ],
)
def test_has_the_distribution_that_flux_has(init, shape, distribution):
    weight = np.asarray(init(jax.random.key(1), shape))
    low, high = distribution.support()
    assert weight.shape == shape
    assert low <= weight.min() and weight.max() <= high
    assert stats.kstest(weight.ravel(), distribution.cdf).pvalue > 0.001
    assert weight.std() == pytest.approx(distribution.std(), rel=0.04)


@pytest.mark.parametrize("name", jf.initialisers.__all__)
def test_gives_float32_in_64_bit_mode(name):
    init = jf.sparse_init(sparsity=0.5) if name == "sparse_init" else getattr(jf, name)
    with jax.enable_x64():
        weight = jax.eval_shape(lambda key: init(key, MATRIX), jax.random.key(0))
    assert (weight.shape, weight.dtype) == (MATRIX, np.float32)


@pytest.mark.parametrize("shape", [(3, 5), (2, 2, 3, 4), (6,)])
def test_orthogonal(shape):
    weight = np.asarray(jax.jit(lambda key: jf.orthogonal(key, shape, gain=2))(0))
    singular_values = np.linalg.svd(weight.reshape(-1, shape[-1]), compute_uv=False)
    np.testing.assert_allclose(singular_values, 2, rtol=1e-5)


def test_sparse_init_has_other_zeros_for_each_input():
    weight = np.asarray(jf.sparse_init(0, MATRIX, sparsity=0.26, std=2))
    assert ((weight == 0).sum(axis=1) == 11).all()
    assert len(np.unique(weight == 0, axis=0)) == 30
    assert weight[weight != 0].std() == pytest.approx(2, rel=0.1)


def test_identity_init_makes_layers_pass_their_input_on():
    x = np.random.default_rng(0).normal(size=(1, 4, 4, 2)).astype(np.float32)
    model = jf.Chain(
        jf.Conv((3, 5), 2, 3, pad=jf.SamePad(), init=jf.identity_init),
        jf.Dense(3, 2, init=jf.identity_init(gain=2)),
    )
    np.testing.assert_allclose(model(model.init(0), x), 2 * x, rtol=1e-6)
    assert jf.identity_init(0, 3).tolist() == [0, 0, 0]
    assert np.argwhere(jf.identity_init(0, (3, 4, 1, 1), shift=(1, -1))).tolist() == [[2, 0, 0, 0]]


def test_settings_compare_and_pickle():
    layer = jf.Dense(2, 3, init=jf.glorot_uniform(gain=2))
    assert layer == jf.Dense(2, 3, init=jf.glorot_uniform(gain=2)) == pickle.loads(pickle.dumps(layer))
    assert layer != jf.Dense(2, 3, init=jf.glorot_uniform(gain=3))
    assert jf.glorot_uniform() is jf.glorot_uniform


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jf.glorot_uniform(gian=2), "gian"),
        (lambda: jf.glorot_uniform((3, 4)), "a key and a shape"),
        (lambda: jf.sparse_init(0, (3,), sparsity=0.5), "needs a matrix"),
        (lambda: jf.sparse_init(0, (3, 3), sparsity=2), "sparsity=2"),
        (lambda: jf.truncated_normal(0, (3,), lo=3), "lo < hi"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("shape", [(), (0, 2), (3, 5), (200, 200)])
def test_the_numbers_are_those_of_jax_traced_or_not(shape):
    key = jax.random.key(5)
    traced, expected = jax.jit(lambda key: (jf.rand32(key, shape), jax.random.uniform(key, shape)))(key)
    np.testing.assert_array_equal(traced, expected, strict=True)
    np.testing.assert_array_equal(jf.rand32(key, shape), expected, strict=True)


@pytest.mark.parametrize("init", [jf.glorot_uniform, jf.kaiming_normal])
def test_the_type_of_a_gain_changes_nothing(init):
    for gain in np.float16(2), jnp.bfloat16(2):
        np.testing.assert_array_equal(init(0, (7, 13), gain=gain), init(0, (7, 13), gain=2.0))
