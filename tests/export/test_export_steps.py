"""A recurrent model, stepped by its caller, gives what the model gives on the whole sequence."""

import fmpy
import jax.numpy as jnp
import numpy as np
import pytest
from exported import (
    Case,
    call_c,
    including,
    needs_compiler,
    needs_julia,
    normal,
    pointer,
    run_julia,
    simulate,
)
from fmpy.validation import validate_fmu

import jaxflux as jf


class Counter(jf.Layer):
    """A user's cell, whose state doesn't start at zero and whose parts trade places."""

    def initialstates(self):
        return jnp.ones(2), jnp.arange(2.0)

    def forward(self, params, inputs):
        x, (a, b) = inputs
        return a - b, (b + x, a)


X = normal(1, 6, 2)
CASES = {
    **{name: Case(getattr(jf, name)(2, 3), X) for name in ("RNN", "LSTM", "GRU", "GRUv3")},
    "own cell": Case(jf.Recurrence(Counter()), X),
    "causal": Case(
        jf.Chain(jf.Conv((3,), 2, 3, jf.tanh, pad=(2, 0)), jf.Conv((2,), 3, 2, pad=(2, 0), dilation=2)), X
    ),
    "delay and memory": Case(
        jf.Chain(lambda x: jnp.pad(x, ((0, 0), (2, 0), (0, 0)), constant_values=1)[:, :-2], jf.RNN(2, 3)), X
    ),
    "stack": Case(
        jf.Chain(
            jf.Embedding(5, 4),
            jf.SkipConnection(jf.GRU(4, 4), jf.add),
            jf.LayerNorm(4),
            jf.LSTM(4, 3),
            jf.Dense(3, 2),
            jf.softmax,
        ),
        np.array([[0, 4, 2, 2, 1, 3]], np.int32),
    ),
}


def steps(case):
    """The inputs and the right outputs, a row for each time step."""
    return case.x.reshape(6, -1).astype(np.float32), np.reshape(case.outputs[0], (6, -1))


@needs_compiler
@pytest.mark.parametrize("name", CASES)
def test_c_steps_and_starts_again(name, tmp_path):
    (x, expected), library = steps(CASES[name]), CASES[name].library(tmp_path)
    state = np.full(64, np.nan, np.float32)
    for _ in range(2):
        library.net_reset(pointer(state))
        np.testing.assert_allclose(call_c(library.net_step, x, expected.shape[1], state), expected, atol=1e-5)
    assert f"#define NET_STATE_SIZE {np.isfinite(state).sum()}\n" in (tmp_path / "net.h").read_text()


@needs_compiler
@pytest.mark.parametrize("length", [1, 6])
def test_a_classifier_of_sequences_answers_for_the_steps_so_far(length, tmp_path):
    model = jf.Chain(jf.GRU(2, 3), jf.last_step, jf.Dense(3, 2))
    case, state = Case(model, X[:, :length]), np.empty(3, np.float32)
    library, params = case.library(tmp_path), case.arguments[1]
    library.net_reset(pointer(state))
    expected = model[2](params[2], model[0](params[0], X))[0]
    np.testing.assert_allclose(call_c(library.net_step, X[0], 2, state), expected, atol=1e-5)


@needs_compiler
@pytest.mark.parametrize("name", ["LSTM", "stack", "causal"])
def test_the_fmu_takes_a_step_for_each_communication_step(name, tmp_path):
    x, expected = steps(CASES[name])
    path = jf.export.to_fmu(*CASES[name].arguments, tmp_path / "net.fmu", sample_time=1.0)
    assert validate_fmu(str(path)) == []
    assert float(fmpy.read_model_description(str(path)).defaultExperiment.stepSize) == 1
    np.testing.assert_allclose(simulate(path, x, "CoSimulation"), expected, atol=1e-5)


@needs_compiler
def test_a_window_of_past_inputs_starts_full_of_the_first(tmp_path):
    case = Case(jf.Chain(jf.Conv((2,), 2, 3, jf.tanh), jf.flatten, jf.Dense(6, 1)), X[:, :3])
    windows = np.stack([X[0, np.maximum(np.arange(t - 2, t + 1), 0)] for t in range(6)])
    path = jf.export.to_fmu(*case.arguments, tmp_path / "net.fmu", sample_time=1)
    np.testing.assert_allclose(
        simulate(path, X[0], "CoSimulation"), case.model(case.arguments[1], windows), atol=1e-5
    )


@needs_julia
def test_julia_and_engee_step(tmp_path):
    jobs = {}
    for name, case in CASES.items():
        x, path = steps(case)[0].tolist(), jf.export.to_julia(*case.arguments, tmp_path / name / "net.jl")
        jobs[name, "julia"] = f"{including(path)}; state = net_reset(); [net_step(state, x) for x in {x}]"
        # A solver may try other inputs at the same time, and a second run starts from time zero again.
        path = jf.export.to_engee(*case.arguments, tmp_path / name / "block.jl", step=True)
        run = f"[(block(t, zero(x)...), block(t, x...))[2] for (t, x) in enumerate({x})]"
        jobs[name, "engee"] = f"{including(path)}; block = Block(); {run}; {run}"
    for (name, _), got in run_julia(jobs, tmp_path).items():
        np.testing.assert_allclose(got, steps(CASES[name])[1], atol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    ("layers", "x", "message"),
    [
        ((jf.GRU(2, 3), jf.mean_over_time), X, r"mean_over_time at model\[1\] uses other time steps"),
        ((jf.Conv((3,), 2, 2, pad=1), jf.RNN(2, 3)), X, r"Conv at model\[0\] uses other time steps"),
        ((jf.RNN(2, 3), lambda y: y[:, 0]), X[:, :1], r"<lambda> at model\[1\] uses other time steps"),
        ((jf.RNN(2, 3), lambda y: y.sum(1).argmax(1)), X, r"<lambda> at model\[1\] uses other time steps"),
        ((lambda x: x[:, ::-1], jf.RNN(2, 3)), X, "uses other time steps"),
        ((jf.RNN(2, 3), jf.flatten, jf.Dense(18, 1)), X, r"another length: Dense\(18, 1\) at model\[2\]"),
        ((jf.RNN(2, 3),), (X, normal(1, 3)), r"RNN at model\[0\] starts from a state that depends"),
        ((jf.RNN(2, 3),), jf.Padded(X, np.array([6])), r"RNN at model\[0\] gets Padded"),
    ],
)
def test_a_model_that_cannot_be_stepped_is_named(layers, x, message, tmp_path):
    arguments = Case(jf.Chain(*layers), x).arguments
    with pytest.raises(jf.export.ExportError, match=f"{message}.*step=False"):
        jf.export.to_engee(*arguments, tmp_path / "block.jl")
    with pytest.warns(UserWarning, match=message):
        assert "net_step" not in jf.export.to_c(*arguments, tmp_path / "net.c").read_text()


@needs_compiler
def test_step_chooses_the_form(tmp_path):
    case = Case(jf.Chain(jf.GRU(2, 3), jf.mean_over_time), X)
    with pytest.raises(jf.export.ExportError, match="mean_over_time"):
        jf.export.to_c(*case.arguments, tmp_path / "net.c", step=True)
    with pytest.raises(jf.export.ExportError, match="no recurrent layer"):
        jf.export.to_c(jf.relu, {}, X[0], tmp_path / "net.c", step=True)
    path = jf.export.to_fmu(*case.arguments, tmp_path / "net.fmu", step=False)
    case.check(simulate(path, X.reshape(1, -1), "CoSimulation"))
