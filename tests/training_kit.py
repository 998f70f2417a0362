"""What the training tests share: small problems, a plain loop to compare with, a count of compilations."""

import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import numpy as np
import optax

import jaxflux as jf
from jaxflux.arrays import is_key

CLASSIFIER = jf.Chain(jf.Dense(3, 5, jf.tanh), jf.Dense(5, 2))
STATEFUL = jf.Chain(jf.Dense(3, 6), jf.BatchNorm(6, jf.relu), jf.Dropout(0.25), jf.Dense(6, 2))
LINE = jf.Dense(3, 2)


def problem(rows=40, seed=0):
    """Inputs, their classes, and those one-hot."""
    x = np.random.default_rng(seed).normal(size=(rows, 3)).astype("float32")
    classes = (x[:, 0] * x[:, 1] > 0).astype("int32")
    return x, classes, np.eye(2, dtype="float32")[classes]


X, CLASSES, Y = problem()


def plain_loop(model, params, loss, batches, optimizer):
    """The final parameters and each step's loss, by `jax.grad` and optax alone."""
    optimizer = optax.masked(optimizer, jf.trainable(params))

    @jax.jit
    def step(params, state, x, *truth):
        def objective(params):
            output, params = model.apply(params, x, training=True)
            return loss(output, *truth), params

        (value, params), grads = jax.value_and_grad(objective, has_aux=True)(params)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    state, losses = optimizer.init(params), []
    for batch in batches:
        params, state, value = step(params, state, *batch)
        losses.append(float(value))
    return params, np.array(losses)


def assert_close(actual, expected, tolerance=2e-5):
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance), actual, expected
    )


def assert_identical(actual, expected):
    plain = lambda tree: jax.tree.map(lambda a: jax.random.key_data(a) if is_key(a) else a, tree)
    jax.tree.map(np.testing.assert_array_equal, plain(actual), plain(expected))


def assert_same_run(actual, expected):
    assert (actual.epoch, actual.step) == (expected.epoch, expected.step)
    parts = lambda run: (
        run.params,
        jax.tree.leaves(run.opt_state),
        run.history,
        run.best_params,
        run.ema_params,
    )
    assert_identical(parts(actual), parts(expected))


@contextlib.contextmanager
def compilations():
    """Gives a list that gains an entry for each program that XLA compiles."""
    found = []

    def listen(event, seconds, **_):
        if event.endswith("backend_compile_duration"):
            found.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield found
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def start_python(code, *args, **environment):
    """A new process that runs `code` with this module's names at hand."""
    tests = Path(__file__).parent
    paths = os.pathsep.join([str(tests.parent), str(tests), os.environ.get("PYTHONPATH", "")])
    environment = {**os.environ, "PYTHONPATH": paths, "JAX_PLATFORMS": "cpu", **environment}
    command = [sys.executable, "-c", "from training_kit import *\n" + textwrap.dedent(code), *map(str, args)]
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def output_of(process):
    try:
        output, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output
