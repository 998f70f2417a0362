"""What holds for every layer."""

import dataclasses
from copy import deepcopy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from layer_examples import EXAMPLES

import jaxflux as jf

every_layer = pytest.mark.parametrize("example", EXAMPLES.values(), ids=EXAMPLES)


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def shapes_of(layer, x):
    return jax.eval_shape(lambda: layer.init(0, x))


def random_params(layer, x):
    random = np.random.default_rng(1)
    return jax.tree.map(lambda p: random.uniform(0.2, 0.8, p.shape).astype(p.dtype), shapes_of(layer, x))


def test_no_public_layer_is_missing():
    public = {value for value in map(vars(jf).get, jf.__all__) if isinstance(value, type)}
    layers = {cls for cls in public if issubclass(cls, jf.Layer)} - {jf.Layer, jf.Composite}
    assert layers == {type(example.layer) for example in EXAMPLES.values()}


@every_layer
def test_is_a_frozen_value_that_prints_as_its_code(example):
    for layer in {example.layer, example.automatic} - {None}:
        for copy in (eval(repr(layer), dict(vars(jf))), deepcopy(layer)):
            assert copy == layer and hash(copy) == hash(layer)
    assert sum(example.layer == other.layer for other in EXAMPLES.values()) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        example.layer.anything = 1


@every_layer
def test_refuses_a_wrong_input_by_name_and_place(example):
    for layer in {example.layer, example.automatic} - {None}:
        with pytest.raises(jf.SizeError, match=r"at model\['inner'\]"):
            jf.Chain(inner=layer)({"inner": random_params(layer, example.x)}, example.wrong)


@every_layer
def test_takes_its_size_from_the_example(example):
    shapes = shapes_of(example.layer, example.x)
    assert shapes_of(example.layer, None) == shapes
    assert (example.automatic is None) == (not jax.tree.leaves(shapes) or flat(example.x).dtype == np.int32)
    if example.automatic is not None:
        assert shapes_of(example.automatic, example.x) == shapes
        with pytest.raises(jf.SizeError, match=r"model.init\(seed, example\)"):
            shapes_of(example.automatic, None)


@every_layer
def test_transformations_agree_in_float64(example):
    layer = example.layer
    with jax.enable_x64():
        widen = lambda a: a.astype(np.float64) if a.dtype == np.float32 else a
        params, x = jax.tree.map(widen, (random_params(layer, example.x), example.x))
        takes_floats = flat(x).dtype == np.float64
        point, unravel = ravel_pytree((params, x if takes_floats else None))
        is_trainable = flat(jax.tree.map(np.full_like, params, jf.trainable(params))) if params else []
        direction = np.random.default_rng(2).normal(size=len(point))
        direction[: len(is_trainable)] *= is_trainable

        def trained(point):
            params, inputs = unravel(point)
            y, _ = layer.apply(params, inputs if takes_floats else x, training=True, key=jax.random.key(0))
            return jnp.sin(ravel_pytree(y)[0]).sum()

        @jax.jit
        def results(point, params, x):
            one_by_one = jax.vmap(lambda row: layer(params, jax.tree.map(lambda a: a[None], row)))(x)
            above, below = jax.vmap(trained)(jnp.stack([point + 1e-6 * direction, point - 1e-6 * direction]))
            slopes = jax.jvp(trained, (point,), (direction,))[1], jax.grad(trained)(point) @ direction
            return layer(params, x), one_by_one, slopes, (above - below) / 2e-6

        y, one_by_one, slopes, difference = jax.device_get(results(point, params, x))
    assert flat(y).dtype == np.float64
    np.testing.assert_allclose(flat(one_by_one), flat(y), atol=1e-12)
    np.testing.assert_allclose(slopes, [difference] * 2, rtol=1e-6, atol=1e-7)
    assert abs(difference) > 1e-4
    single = layer(random_params(layer, example.x), example.x)
    assert flat(single).dtype == np.float32
    np.testing.assert_allclose(flat(single), flat(y), rtol=1e-5, atol=1e-5)


@every_layer
def test_computes_in_bfloat16_with_float32_statistics(example):
    layer, params = example.layer, random_params(example.layer, example.x)

    @jax.jit
    def results(params, x):
        short = jf.bf16(params)
        y, after = layer.apply(short, jf.bf16(x), training=True, key=jax.random.key(0))
        return y, after, layer.apply(params, x, training=True, key=jax.random.key(0))[0]

    y, after, wanted = results(params, example.x)
    assert flat(y).dtype == jnp.bfloat16
    np.testing.assert_allclose(flat(y).astype(np.float32), flat(wanted), rtol=0.05, atol=0.05)
    assert jax.tree.map(lambda p: p.dtype, after) == jax.tree.map(
        lambda trainable: jnp.bfloat16 if trainable else jnp.float32, jf.trainable(params)
    )
