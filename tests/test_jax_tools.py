"""JAX's tools work on our models, and JAX's changes don't stop training."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import jet
from layer_examples import EXAMPLES
from training_kit import (
    CLASSES,
    CLASSIFIER,
    STATEFUL,
    X,
    Y,
    assert_close,
    output_of,
    plain_loop,
    start_python,
)

import jaxflux as jf
from jaxflux.runtime import compiler


def healthy():
    options = {"validation": (X, CLASSES), "metrics": [jf.accuracy], "patience": 3, "plateau": jf.Plateau()}
    data = jf.DataLoader((X, np.where(np.arange(40) < 35, CLASSES, -1), np.arange(40) < 35), 16, shuffle=True)
    run = jf.train(STATEFUL, STATEFUL.init(0), jf.logitcrossentropy, data, jf.Momentum(), epochs=2, **options)
    return run.params, run.history, jf.predict(STATEFUL, run, X)


@pytest.mark.parametrize("eager", [False, True])
def test_debugging_modes_change_nothing_and_raise_no_false_alarm(eager):
    expected = healthy()
    with jax.disable_jit(eager), jax.debug_nans(True):
        assert_close(healthy(), expected)
        masked = jax.grad(jf.logitcrossentropy)(
            jnp.zeros((2, 3)), jnp.array([0, -1]), weights=jnp.array([1, 0])
        )
    assert_close(masked, np.array([[-2, 1, 1], [0, 0, 0]]) / 3)


def test_without_jit_a_layer_sees_values():
    seen = []

    def watch(x):
        if not isinstance(x, jax.core.Tracer):
            seen.append(float(x.sum()))
        return x

    model = jf.Chain(watch, CLASSIFIER)
    with jax.disable_jit():
        jf.train(model, model.init(0), jf.mse, jf.DataLoader((X, Y), 20), jf.Descent())
    assert_close(seen, [X[:20].sum(), X[20:].sum()])


@pytest.mark.parametrize(
    ("layer", "place"),
    [(jnp.log, "the layer log"), (lambda x: jnp.sqrt(0 * x), "the gradient of the layer <lambda>")],
)
def test_debug_nans_names_the_layer(layer, place):
    model = jf.Chain(jf.Dense(3, 3), jf.Chain(layer), CLASSIFIER)
    with jax.debug_nans(True):
        with pytest.raises(jf.DivergenceError, match=place + r" at model\[1\]\[0\]"):
            jf.train(model, model.init(0), jf.mse, jf.DataLoader((X, Y), 16), jf.Adam())
        if layer is jnp.log:
            with pytest.raises(FloatingPointError, match=r"log at model\[1\]\[0\]"):
                jf.predict(model, model.init(0), X)


@pytest.mark.parametrize("example", EXAMPLES.values(), ids=EXAMPLES)
def test_every_layer_exports_with_a_symbolic_batch(example):
    params = example.layer.init(0, example.x)
    function = jax.jit(lambda x: example.layer(params, x))
    [rows] = jax.export.symbolic_shape("rows")
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct((rows, *a.shape[1:]), a.dtype), example.x)
    assert_close(jax.export.export(function)(shapes).call(example.x), function(example.x))


def test_gradients_for_each_sample():
    model, x = jf.Dense(3, 2), X[:20].reshape(5, 4, 3)
    each = lambda f: jax.jit(jax.vmap(jax.grad(lambda p, x: (f(p, x[None]) ** 2).sum()), (None, 0)))(
        model.init(0), x
    )
    assert_close(each(model), each(lambda p, x: x @ p["weight"] + p["bias"][None, None]))


def test_a_plain_program_holds_only_jaxs_own_operations():
    model, x = jf.Chain(jf.Conv((3, 3), 1, 4), jf.MaxPool((2, 2)), jf.flatten), np.ones((32, 8, 8, 1), "f")
    lowered = lambda: jax.jit(jax.grad(lambda p: model(p, x).sum())).lower(model.init(0)).as_text()
    with jf.plain():
        assert "convolution" in lowered() and "optimization_barrier" not in lowered()


@pytest.mark.parametrize(
    "layer", [jf.Dense(3, 3, jf.softplus), jf.LayerNorm(3, jf.relu), jf.GRU(3, 3), jf.softmax, jf.celu]
)
def test_taylor_mode(layer):
    model, x = jf.Chain(jf.Dense(3, 3, jf.tanh), layer), jnp.asarray(X[:4])
    function, way = lambda x: model(model.init(0), x), jnp.ones_like(x)
    expected = jax.jvp(lambda x: jax.jvp(function, (x,), (way,))[1], (x,), (way,))
    with jf.plain():
        assert_close(tuple(jet.jet(function, (x,), ((way, 0 * way),))[1]), expected, 1e-4)


def test_training_goes_on_without_what_jax_has_removed():
    code = """
        from jaxlib import xla_client
        from jaxflux.runtime.plan import Plan, planned
        jax.devices()
        del xla_client.make_cpu_client
        sys.modules["jax.experimental.xla_metadata"] = None
        compile = jax.stages.Lowered.compile
        renamed = lambda options: options and {name.replace("cpu", "gone"): v for name, v in options.items()}
        jax.stages.Lowered.compile = lambda self, options=None: compile(self, renamed(options))
        for cores in 0, 2:
            with planned(Plan(tuned=True, packed=True, cores=cores)):
                run = jf.train(CLASSIFIER, CLASSIFIER.init(0), jf.mse, (X, Y), jf.Descent(), epochs=3)
            print(run.history["loss"][-1])
    """
    expected = plain_loop(CLASSIFIER, CLASSIFIER.init(0), jf.mse, [(X, Y)] * 3, optax.sgd(0.1))[1][-1]
    assert_close(list(map(float, output_of(start_python(code)).split())), [expected] * 2)


def test_the_users_flags_win():
    code = """
        compile, given = jax.stages.Lowered.compile, set()
        jax.stages.Lowered.compile = lambda self, own={}: given.update(own) or compile(self, own)
        jf.train(STATEFUL, STATEFUL.init(0), jf.mse, jf.DataLoader((X, Y), 16, shuffle=True), jf.Adam())
        print(*given)
    """
    flags = "--xla_cpu_prefer_vector_width=256 --xla_disable_hlo_passes=cse"
    given = output_of(start_python(code, XLA_FLAGS=flags)).split()
    assert "xla_backend_optimization_level" in given and not any(name in flags for name in given)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU's loop is ever one kernel")
def test_a_deep_narrow_loop_is_not_compiled_as_one_kernel(monkeypatch):
    answers, fits = [], compiler._fits_one_kernel
    monkeypatch.setattr(compiler, "_fits_one_kernel", lambda *args: answers.append(fits(*args)))
    for depth, expected in (2, True), (40, False):
        model = jf.Chain(*[jf.Dense(3, 3, jf.softsign)] * depth)
        jf.train(model, model.init(0), jf.mse, (X, X), jf.Adam())
        assert answers[-1] == expected


@pytest.mark.parametrize("plan", [jf.plain, contextlib.nullcontext])
def test_a_layer_norm_s_gradient_survives_the_compiler(plan):
    """JAX 0.12.2 gets it wrong under `jit` when it is written in the usual way, as `by_hand` is."""

    def by_hand(x):
        deviations = x - x.mean(-1, keepdims=True)
        return deviations * jax.lax.rsqrt(jnp.square(deviations).mean(-1, keepdims=True) + 1e-5)

    x, scale = np.random.default_rng(0).normal(size=(2, 4096, 64)).astype("f")
    gradient = lambda norm: jax.grad(lambda x: jnp.sin(norm(x) * scale).sum())
    expected = gradient(by_hand)(x)
    with plan():
        ours = jax.jit(gradient(lambda x: jf.LayerNorm(64, affine=False)({}, x)))(x)
        run = jf.minimize(lambda x, *_: jnp.sin(by_hand(x) * scale).sum(), x, jf.Descent(1.0))
    np.testing.assert_allclose([ours, x - run.params], [expected] * 2, atol=1e-4)
