import re

import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from recurrences import assert_close, random_params, reference

import jaxflux as jf

LAYERS = [jf.RNN, jf.LSTM, jf.GRU, jf.GRUv3]


@pytest.mark.parametrize("kind", LAYERS)
@settings(max_examples=5)
@given(
    st.lists(st.integers(0, 4), min_size=1, max_size=3), st.integers(1, 3), st.integers(1, 3), st.booleans()
)
def test_each_padded_sequence_runs_as_if_alone(kind, lengths, features, width, bias):
    rng = np.random.default_rng(0)
    layer, lengths = kind(features, width, bias=bias, return_state=True), [3, *lengths]
    params = random_params(layer, rng)
    x = rng.normal(size=(len(lengths), 4, features))
    x[np.arange(4) >= np.c_[lengths]] = np.nan
    start = jax.tree.map(lambda _: rng.normal(size=(len(lengths), width)), jf.initialstates(layer))
    outputs, state = jax.device_get(layer(params, (jf.Padded(x, lengths), start)))
    for i, length in enumerate(lengths):
        row = lambda tree, i=i: jax.tree.map(lambda a: a[i], tree)
        assert_close((outputs[i, :length], row(state)), reference(kind, params, x[i, :length], row(start)))
        assert not outputs[i, length:].any()


@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer_its_cell_and_its_pieces_agree(kind):
    rng = np.random.default_rng(1)
    layer = kind(3, 2, return_state=True)
    params, x = random_params(layer, rng), rng.normal(size=(2, 4, 3)).astype(np.float32)

    @jax.jit
    def ways(x):
        head, state = layer(params, x[:, :3])
        tail, last = layer(params, (x[:, 3:], state))
        return (
            layer(params, x),
            (jnp.concatenate([head, tail], 1), last),
            jax.vmap(lambda one: layer(params, one))(x),
            jf.Recurrence(layer.cell, return_state=True)(params, (x, jf.initialstates(layer.cell))),
            layer.cell(params, (x[:, 3], state)),
        )

    whole, *others, one_step = ways(x)
    assert_close(whole[0][1], reference(kind, params, x[1], jax.device_get(jf.initialstates(layer)))[0])
    assert_close(others, [whole] * 3)
    assert_close(one_step, (whole[0][:, 3], whole[1]))


def test_options_reach_the_parameters():
    ones, twos = (lambda key, shape, value=value: jnp.full(shape, value) for value in (1.0, 2.0))
    layer = jf.GRUv3(jf.auto, 2, init_kernel=ones, init_recurrent_kernel=twos, bias=False)
    wanted = {
        "input_weight": np.ones((5, 6)),
        "hidden_weight": np.full((2, 6), 2),
        "candidate_weight": np.full((2, 2), 2),
    }
    assert_close(layer.init(0, np.zeros((3, 4, 5))), wanted)
    assert_close(layer.cell.init(0, (np.zeros((3, 5)), np.zeros((3, 2)))), wanted)
    relu = jf.RNN(1, 1, jf.relu, init_kernel=ones, init_recurrent_kernel=twos)
    assert relu(relu.init(0), [[1], [1], [-9]]).tolist() == [[1], [3], [0]]


def test_time_is_one_scan_with_one_product_a_step():
    layer = jf.LSTM(3, 2)
    with jf.kernels.tuned_for_cpu(False):
        program = str(jax.make_jaxpr(layer)(layer.init(0), np.zeros((5, 1000, 3), np.float32)))
    assert program.count("scan[") == 1
    assert sorted(re.findall(r"f32\[([\d,]+)\] = dot_general", program)) == ["1000,5,8", "5,8"]


def test_the_state_takes_the_parameters_dtype():
    layer, x = jf.LSTM(3, 2, return_state=True), jf.Padded(np.ones((2, 4, 3), int), np.array([4, 1]))
    result = jax.eval_shape(layer, jf.bf16(layer.init(0)), x)
    assert {leaf.dtype for leaf in jax.tree.leaves(result)} == {jnp.dtype("bfloat16")}


class Leaky(jf.Layer):
    def initialstates(self):
        return {"level": jnp.ones(1), "steps": jnp.zeros((), int)}

    def setup(self, key, inputs):
        return {"weight": jnp.full((inputs[0].shape[-1], 1), 2.0)}

    def forward(self, params, inputs):
        x, state = inputs
        level = state["level"] / 2 + x @ params["weight"]
        return level, {"level": level, "steps": state["steps"] + 1}


def test_a_users_cell_with_a_tree_as_its_state():
    layer, x = jf.Recurrence(Leaky(), return_state=True), jf.Padded(np.ones((2, 3, 1)), [3, 1])
    outputs, state = layer(layer.init(0, x), x)
    assert outputs[..., 0].tolist() == [[2.5, 3.25, 3.625], [2.5, 0, 0]]
    assert state["level"].tolist() == [[3.625], [2.5]] and state["steps"].tolist() == [3, 1]


class Counting(jf.Layer):
    def setup(self, key, inputs):
        return {"state": {"calls": jnp.zeros(())}}

    def apply(self, params, inputs, *, training=False, key=None):
        x, state = inputs
        y = jf.Dropout(0.5).apply({}, x, training=training, key=key)[0]
        return (y, state), {"state": {"calls": params["state"]["calls"] + training}}


def test_a_users_cell_gets_a_key_a_step_and_keeps_its_statistics():
    layer, x = jf.Recurrence(Counting()), (np.ones((1, 3, 40)), np.zeros((1, 1)))
    params = layer.init(0, x)
    y, updated = layer.apply(params, x, training=True, key=0)
    assert updated["state"]["calls"] == 3 and len(np.unique(y[0], axis=0)) == 3
    assert (layer(params, x) == 1).all()
    with pytest.raises(TypeError, match="define initialstates"):
        layer(params, x[0])
    with pytest.raises(jf.SizeError, match="padding would enter"):
        layer.apply(params, (jf.Padded(x[0], [2]), x[1]), training=True, key=0)


def test_a_subclass_of_our_cell_runs_its_own_forward():
    class Doubled(jf.GRUCell):
        def forward(self, params, x):
            y, state = super().forward(params, x)
            return 2 * y, state

    params, x = jf.GRU(3, 2).init(0), np.ones((2, 4, 3))
    assert_close(jf.Recurrence(Doubled(3, 2))(params, x), 2 * jf.GRU(3, 2)(params, x))


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.ones((2, 5, 4)), r"LSTM\(3, 2\) at model\[0\] expects 3 features on the last axis, but got 4"),
        (np.ones((3, 5, 7)), "transpose"),
        (np.ones(3), r"\(batch, time, features\)"),
        (np.ones((2, 2, 5, 3)), r"\(batch, time, features\)"),
        (jf.Padded(np.ones((2, 3)), [3, 1]), r"\(batch, time, features\)"),
        ((np.ones((4, 5, 3)), np.ones((4, 2))), r"state of shape \(\(4, 2\), \(4, 2\)\), but got \(4, 2\)"),
        ((np.ones((4, 5, 3)), (np.ones((4, 2)), np.ones((4, 1)))), r"but got \(\(4, 2\), \(4, 1\)\)"),
        ((np.ones((4, 5, 3)), np.ones((4, 2)), np.ones((4, 2))), "but got 3 inputs"),
    ],
)
def test_wrong_input_is_named(x, message):
    model = jf.Chain(jf.LSTM(3, 2))
    with pytest.raises(jf.SizeError, match=message):
        model(model.init(0), x)


def test_wrong_arguments_are_named():
    with pytest.raises(TypeError, match="takes a cell"):
        jf.Recurrence(jf.LSTM(3, 2))
    with pytest.raises(TypeError, match="activation must be a function"):
        jf.RNN(3, 2, "relu")
    with pytest.raises(jf.SizeError, match=r"GRU\(auto, 2\) takes a size from its input"):
        jf.GRU(jf.auto, 2).init(0)
