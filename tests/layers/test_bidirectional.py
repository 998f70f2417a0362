import hypothesis.strategies as st
import jax
import numpy as np
import pytest
from exported import Case, needs_compiler
from hypothesis import given, settings
from recurrences import assert_close, random_params, reference

import jaxflux as jf

X = np.random.default_rng(0).normal(size=(3, 4, 2)).astype(np.float32)
PADDED = jf.Padded(X, np.array([4, 0, 2], np.int32))


def both_ways(kinds, params, sequence, states):
    ahead, first = reference(kinds[0], params["forward"], sequence, states[0])
    behind, second = reference(kinds[1], params["backward"], sequence[::-1], states[1])
    return np.hstack([ahead, behind[::-1]]), (first, second)


@pytest.mark.parametrize("kinds", [(jf.LSTM, jf.LSTM), (jf.RNN, jf.GRU)], ids=["LSTM", "RNN and GRU"])
@settings(max_examples=3)
@given(st.lists(st.integers(0, 4), max_size=2), st.integers(1, 3), st.integers(1, 3))
def test_each_padded_sequence_runs_as_if_alone(kinds, lengths, features, width):
    rng, lengths = np.random.default_rng(0), [3, 0, *lengths]
    layer = jf.Bidirectional(*(kind(features, width, return_state=True) for kind in kinds))
    params, x = random_params(layer, rng), rng.normal(size=(len(lengths), 4, features))
    x[np.arange(4) >= np.c_[lengths]] = np.nan
    start = jax.tree.map(lambda _: rng.normal(size=(len(lengths), width)), jf.initialstates(layer))
    outputs, states = jax.device_get(layer(params, (jf.Padded(x, lengths), start)))
    for i, length in enumerate(lengths):
        row = lambda tree, i=i: jax.tree.map(lambda a: a[i], tree)
        assert_close((outputs[i, :length], row(states)), both_ways(kinds, params, x[i, :length], row(start)))
        assert not outputs[i, length:].any()


def test_every_form_of_input_gives_the_same():
    layer = jf.Bidirectional(jf.GRU(2, 3), connection=jf.add)
    params = random_params(layer, np.random.default_rng(1))
    joined, _ = both_ways([jf.GRU] * 2, params, X[0], np.zeros((2, 3)))

    @jax.jit
    def ways(length):
        one, too_long = jf.Padded(X[0], length), jf.Padded(X[:1], length[None] + 5)
        return [layer(params, X)[0], layer(params, X[0]), layer(params, one), layer(params, too_long)[0]]

    assert_close(ways(np.int32(4)), [joined[:, :3] + joined[:, 3:]] * 4)


def test_padding_changes_no_step_of_training():
    model = jf.Chain(jf.Bidirectional(jf.RNN(2, 1)), jf.mean_over_time)
    params, y = random_params(model, np.random.default_rng(2)), np.ones((1, 2), np.float32)
    padded = jf.Padded(np.where(np.c_[:4] < 2, X[:1], np.nan), [2])
    grads = jax.jit(jax.grad(lambda params: jf.mse(model(params, X[:1, :2]), y)))(params)
    run = jf.train(model, params, jf.mse, (padded, y), jf.Descent(1.0))
    assert_close(run.params, jax.tree.map(np.subtract, params, grads))


@needs_compiler
def test_whole_sequences_export_and_single_steps_are_refused(tmp_path):
    layer = jf.Bidirectional(jf.RNN(2, 1))
    padded = Case(layer, PADDED)
    padded.check(padded.in_onnx(tmp_path))
    padded.check(padded.in_c(tmp_path, step=False))
    with pytest.raises(jf.export.ExportError, match="no step form.*other time steps"):
        jf.export.to_c(*Case(layer, X).arguments, tmp_path / "step.c", step=True)


def test_what_it_cannot_use_is_refused():
    with pytest.raises(TypeError, match=r"recurrent layer.*but got LSTMCell\(2, 3\)"):
        jf.Bidirectional(jf.LSTMCell(2, 3))
    with pytest.raises(ValueError, match="both directions or to neither"):
        jf.Bidirectional(jf.GRU(2, 3), jf.GRU(2, 3, return_state=True))
    with pytest.raises(jf.SizeError, match=r"pair of states, \(forward, backward\), but got shape \(3, 3\)"):
        jf.Bidirectional(jf.GRU(2, 3)).init(0, (X, np.zeros((3, 3))))
