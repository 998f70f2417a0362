"""The `Layer` protocol as a user's own layers meet it, and the containers."""

import copy
import dataclasses
import operator
import pickle
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from training_kit import X, Y, assert_close

import jaxflux as jf


class Gain(jf.Layer):
    start: float = 1.0

    def setup(self, key, x):
        return {"gain": jnp.full((1, x.shape[-1]), self.start)}

    def forward(self, params, x):
        return x * params["gain"]


@dataclasses.dataclass(frozen=True)
class Decorated(Gain):
    note: str = ""


class Counter(jf.Layer):
    def __init__(self, by):
        self.by = by

    def setup(self, key, x):
        return {"state": {"calls": jnp.int32(0)}}

    def apply(self, params, x, *, training=False, key=None):
        return x, {"state": {"calls": params["state"]["calls"] + self.by * training}}


def test_users_layers_are_frozen_values():
    assert {Gain(2.0), Gain(2.0), Decorated(2.0), Counter(1), Counter(2)} == {
        Gain(2.0),
        Decorated(2.0),
        Counter(1),
        Counter(2),
    }
    assert (
        repr(jf.Chain(Gain(), Decorated(note="a"), Counter(2)))
        == "Chain(Gain(), Decorated(note='a'), Counter(2))"
    )
    for layer in Gain(), Decorated(), Counter(1), jf.Dense(1, 1):
        with pytest.raises(dataclasses.FrozenInstanceError):
            layer.start = 3


def test_users_layers_train_with_their_state():
    model = jf.Chain(jf.Dense(3, 2), Gain(2.0), Counter(2))
    params = model.init(0, X)
    assert_close(model(params, X), 2 * X @ np.asarray(params[0]["weight"]))
    run = jf.train(model, params, jf.mse, (X, Y), jf.Adam(), epochs=4)
    assert run.params[2]["state"]["calls"] == 8
    assert run.history["loss"][-1] < run.history["loss"][0]
    with pytest.raises(jf.SizeError, match=r"Gain\(2.0\) at model\[1\].*example"):
        model.init(0)


def test_statistics_have_no_gradient():
    model = jf.Chain(jf.BatchNorm(3), jf.Dense(3, 1))
    grads = jax.grad(lambda p: model(p, X + 1).sum())(model.init(0))
    assert all(not leaf.any() for leaf in jax.tree.leaves(grads[0]["state"]))
    assert all(leaf.all() for name, leaf in grads[0].items() if name != "state")


def test_named_chains_keep_their_order():
    model = jf.Chain(z=jf.Dense(3, 4), m=jf.relu, a=jf.Dense(4, 2))
    params = jax.jit(model.init)(jax.random.key(0))
    assert_close(params, model.init(0))
    assert_close(
        model(params, X), np.maximum(X @ np.asarray(params["z"]["weight"]), 0) @ params["a"]["weight"]
    )
    assert (model[0], model["a"], model[-2], len(model)) == (jf.Dense(3, 4), jf.Dense(4, 2), jf.relu, 3)
    assert model[1:] == jf.Chain(m=jf.relu, a=jf.Dense(4, 2)) != jf.Chain(jf.relu, jf.Dense(4, 2))
    with pytest.raises(jf.SizeError, match="same slice"):
        model[1:](params, X)


def test_equal_layers_get_different_weights_and_masks():
    model = jf.Parallel(jf.vcat, jf.Dropout(0.5), jf.Dropout(0.5))
    y, _ = model.apply(model.init(0), np.ones((1, 64)), training=True, key=0)
    assert not np.array_equal(y[:, :64], y[:, 64:])
    first, second = jf.Chain(jf.Dense(3, 3), jf.Dense(3, 3)).init(0)
    assert not np.array_equal(first["weight"], second["weight"])


def test_a_connection_may_be_a_layer_or_an_operator():
    model = jf.SkipConnection(jf.Dense(3, 2), jf.Bilinear((2, 3), 1, bias=False))
    params = model.init(0, X)
    assert_close(
        model(params, X), model.connection(params["connection"], (X @ params["layers"]["weight"], X))
    )
    three = jf.Parallel(operator.add, jf.identity, jf.identity, jf.identity)
    assert_close(three(three.init(0), X), 3 * X)
    bad = jf.Chain(jf.SkipConnection(jf.Dense(3, 2), jf.add))
    with pytest.raises(jf.SizeError, match=r"model\[0\].*\[40, 2\], \[40, 3\]"):
        bad.init(0, X)


def test_a_long_model_prints_as_code_and_can_be_copied():
    block = jf.SkipConnection(
        jf.Dense(jf.auto, 3, partial(jf.leakyrelu, negative_slope=0.2), init=jf.glorot_uniform(gain=2)),
        jnp.add,
    )
    model = jf.Chain(first=block, second=jf.Parallel(jf.vcat, block, jf.tanh), last=jf.softmax)
    assert max(map(len, repr(model).splitlines())) < 100
    for same in (
        eval(repr(model), {**vars(jf), "partial": partial}),
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
    ):
        assert same == model and hash(same) == hash(model)


def test_an_error_in_a_function_says_where():
    model = jf.Chain(jf.Dense(3, 2), jf.Chain(lambda x: x.reshape(7)))
    with pytest.raises(TypeError) as caught:
        model(model.init(0), X)
    assert "in the layer <lambda> at model[1][0]" in caught.value.__notes__


def test_matrix_products_are_float32_unless_the_user_says_otherwise():
    model = jf.Dense(64, 64)
    trace = lambda: str(jax.make_jaxpr(lambda p: model(p, np.ones((64, 64))))(model.init(0)))
    # The form that a GPU or TPU runs.
    with jf.kernels.tuned_for_cpu(False):
        assert "HIGHEST" in trace()
        with jax.default_matmul_precision("bfloat16"):
            assert "HIGHEST" not in trace()


def test_import_is_light_and_changes_nothing():
    code = """
import sys, jax, optax
before, settings = set(sys.modules), dict(jax.config.values)
import jaxflux
new = {name.split(".")[0] for name in sys.modules} - {name.split(".")[0] for name in before}
print(sorted(new - set(sys.stdlib_module_names)), settings.items() <= jax.config.values.items())
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["['jaxflux']", "True"]
