"""The recurrent layers in plain NumPy."""

import jax
import numpy as np

import jaxflux as jf


def assert_close(got, wanted):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5), got, wanted)


def random_params(layer, rng):
    shapes = jax.eval_shape(lambda: layer.init(0))
    return jax.tree.map(lambda a: rng.normal(0, 0.6, a.shape).astype(np.float32), shapes)


def reference(kind, params, sequence, state):
    """One sequence in NumPy, a gate at a time."""
    n = len(params["hidden_weight"])
    sigmoid = lambda z: 1 / (1 + np.exp(-z))
    h, c = state if kind is jf.LSTM else (state, None)
    outputs = []
    for x in sequence:
        a = (x @ params["input_weight"] + params.get("bias", 0)).reshape(-1, n)
        b = (h @ params["hidden_weight"]).reshape(-1, n)
        if kind is jf.RNN:
            h = np.tanh(a[0] + b[0])
        elif kind is jf.LSTM:
            c = sigmoid(a[1] + b[1]) * c + sigmoid(a[0] + b[0]) * np.tanh(a[2] + b[2])
            h = sigmoid(a[3] + b[3]) * np.tanh(c)
        else:
            r, z = sigmoid(a[:2] + b[:2])
            past = r * b[2] if kind is jf.GRU else (r * h) @ params["candidate_weight"]
            h = z * h + (1 - z) * np.tanh(a[2] + past)
        outputs.append(h)
    return np.reshape(outputs, (-1, n)), (h, c) if kind is jf.LSTM else h
