"""`Composite` against the same formulas in NumPy and plain JAX."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from exported import Case, needs_compiler
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxflux as jf
from jaxflux.arrays import signature
from jaxflux.layers.facts import TRAINING, rows_are_independent
from jaxflux.runtime.plan import Plan, planned

X, Y = np.random.default_rng(0).normal(size=(2, 8, 3)).astype(np.float32)
KEY = jax.random.key(0)


class Net(jf.Composite):
    first: jf.Layer
    blocks: tuple = ()
    last: jf.Layer | None = None
    activation: object = jf.tanh
    scale: float = 0.5

    def compose(self, layers, x):
        x = layers.activation(layers.first(x))
        for block in layers.blocks:
            x = x + layers.scale * block(x)
        return layers.last(x) if layers.last else x


class With(jf.Composite):
    """Runs `how[0](layers, x)`."""

    inner: object
    how: dict

    def compose(self, layers, x):
        return self.how[0](layers, x)


def using(inner, how):
    return With(inner, {0: how})


def dense(params, x):
    return x @ params["weight"] + params["bias"][None]


def net(params, x, xp=np):
    x = xp.tanh(dense(params["first"], x))
    for block in params.get("blocks", ()):
        x = x + 0.5 * dense(block, x)
    return dense(params["last"], x) if "last" in params else x


def close(a, b, tolerance=1e-5):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=tolerance, rtol=tolerance), a, b)


NET = Net(jf.Dense(3, 4), (jf.Dense(4, 4), jf.Dense(4, 4)), jf.Dense(4, 3))


@settings(max_examples=5)
@given(st.integers(1, 4), st.integers(1, 4), st.integers(0, 3), st.booleans())
def test_sizes_come_from_the_first_call_and_values_from_compose(inputs, width, depth, has_last):
    def build(size):
        blocks = [jf.Dense(size(width), width)] * depth
        return Net(jf.Dense(size(inputs), width), blocks, jf.Dense(size(width), 2) if has_last else None)

    x, model = np.random.default_rng(0).normal(size=(5, inputs)), build(lambda _: jf.auto)
    params = model.init(0, x)
    close(params, build(int).init(0), 0)
    close(model(params, x), net(params, x))
    assert len({block["weight"].tobytes() for block in params.get("blocks", ())}) == depth


def test_is_a_value_that_prints_summarises_and_saves(tmp_path):
    assert eval(repr(NET), {**vars(jf), "Net": Net}) == NET
    rows = [line.split() for line in jf.summary(NET, X).splitlines()]
    assert ["1:", "Dense(4,", "4)", "(8,", "4)", "20"] in rows and rows[-1][0] == "71"
    jf.save(tmp_path / "net.safetensors", NET, params := NET.init(0))
    close(jf.load(tmp_path / "net.safetensors", NET)[1], params, 0)
    with pytest.raises(ValueError, match="0.25"):
        jf.load(tmp_path / "net.safetensors", NET._with_fields(scale=0.25))


def test_children_can_be_replaced():
    children = NET.children()
    assert list(children) == ["first", "blocks", "last", "activation"] and NET._with_children(children) == NET
    blocks = children["blocks"]._with_children({0: jf.Scale(4), 1: jf.relu})
    assert NET._with_children(children | {"blocks": blocks}) == Net(
        NET.first, (jf.Scale(4), jf.relu), NET.last
    )
    normed = Net(jf.WeightNorm(NET.first), (jf.WeightNorm(NET.blocks[0]), NET.blocks[1]), NET.last)
    model, params = jf.remove_weight_norms(normed, before := normed.init(0))
    assert model == NET
    close(net(params, X), normed(before, X))


@needs_compiler
def test_exports(tmp_path):
    case = Case(NET, X)
    for found in case.in_onnx(tmp_path), case.in_c(tmp_path):
        close(found, net(case.arguments[1], X))


@pytest.mark.parametrize("plan", [Plan(), Plan(tuned=True, packed=True, gradient_rows=4, cores=2)])
def test_trains_and_freezes_as_plain_descent_does(plan):
    params = wanted = NET.init(0)
    slope = jax.jit(jax.grad(lambda params: jnp.mean((net(params, X, jnp) - Y) ** 2)))
    for _ in range(3):
        new = jax.tree.map(lambda p, g: p - 0.1 * np.asarray(g), jax.device_get(wanted), slope(wanted))
        wanted = new | {"first": params["first"], "blocks": (new["blocks"][0], params["blocks"][1])}
    with planned(plan):
        run = jf.train(
            NET, params, jf.mse, (X, Y), jf.Descent(0.1), epochs=3, frozen=["first", ("blocks", 1)]
        )
    close(run.params, wanted)


def test_rows_are_apart_only_where_the_trace_proves_it():
    centred = using(jf.Dense(3, 3), lambda layers, x: layers.inner(x - x.mean(0, keepdims=True)))
    for model, wanted in (NET, True), (centred, False):
        assert rows_are_independent(model, signature(model.init(0)), signature(X), [4], TRAINING) == wanted


def test_no_program_goes_stale():
    def build():
        class Scaled(jf.Composite):
            inner: jf.Layer

            def compose(self, layers, x):
                return factor * layers.inner(x)

        return Scaled(jf.Dense(3, 3))

    first = build()
    params = first.init(0)
    for factor, model in (1.0, first), (2.0, first), (3.0, build()):
        close(jf.predict(model, params, X), factor * dense(params["inner"], X))
        close(jf.Chain(model)((params,), X), factor * dense(params["inner"], X))


def test_two_calls_share_weights_and_pass_statistics_on():
    model = using((jf.BatchNorm(3),), lambda layers, x: layers.inner[0](x) + layers.inner[0](x + 1))
    _, params = model.apply(model.init(0), X, training=True)
    close(params["inner"][0]["state"]["mean"], 0.9 * 0.1 * X.mean(0) + 0.1 * (X.mean(0) + 1))


def test_every_call_and_draw_gets_its_own_key():
    def draws(layers, x):
        noise = [jax.random.normal(layers.next_key(), x.shape) for _ in range(2 * layers.training)]
        return layers.inner(x), layers.inner(x), *noise

    model, x = using(jf.Dropout(0.5), draws), np.ones(64)
    runs = [model.apply(model.init(0, x), x, training=True, key=seed)[0] for seed in (0, 1, 0)]
    assert len({y.tobytes() for y in runs[0] + runs[1]}) == 8
    close(runs[0], runs[2], 0)
    close(model(model.init(0), x), (x, x))


def test_tied_weights_get_both_gradients():
    model = using(jf.Embedding(5, 3), lambda layers, x: layers.inner(x) @ layers.inner.params["weight"].T)
    x = np.array([[0, 4, 2]])
    params = model.init(0, x)
    found = jax.jit(jax.grad(lambda params: jnp.sin(model(params, x)).sum()))(params)["inner"]["weight"]
    close(found, jax.jit(jax.grad(lambda w: jnp.sin(w[x] @ w.T).sum()))(params["inner"]["weight"]))


def test_several_inputs_and_padded_sequences():
    model = using(jf.Bilinear(jf.auto, 2, bias=False), lambda layers, x: layers.inner((x[1], x[0])))
    params = model.init(0, (X, Y[:, :2]))
    close(model(params, (X, Y[:, :2])), jf.Bilinear((2, 3), 2, bias=False)(params["inner"], (Y[:, :2], X)))
    model = using(jf.Dense(jf.auto, 3), lambda layers, x: jf.last_step(jf.add(x, layers.inner(x))))
    params = model.init(0, padded := jf.pad_sequences([X[:3], X[3:5]]))
    close(model(params, padded), X[[2, 4]] + dense(params["inner"], X[[2, 4]]))


TRANSFORMS = {
    "scan": lambda f, x: jax.lax.scan(lambda x, _: (f(x), None), x, length=2)[0],
    "fori_loop": lambda f, x: jax.lax.fori_loop(0, 2, lambda _, x: f(x), x),
    "jvp": lambda f, x: jax.jvp(f, (x,), (x,))[1],
    "vmap": lambda f, x: jax.vmap(f)(jnp.stack([x, 2 * x]))[1],
    "checkpoint": lambda f, x: jax.checkpoint(f)(x),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_layers_work_inside_jax_transformations_or_are_refused(transform):
    within = lambda inner: using(inner, lambda layers, x: transform(layers.inner, x))
    model = within(jf.Dense(jf.auto, 3))
    with jax.checking_leaks() if transform is TRANSFORMS["scan"] else contextlib.nullcontext():
        params = model.init(0, X)
    found = lambda params: jnp.sin(model.apply(params, X, training=True, key=KEY)[0]).sum()
    wanted = lambda params: jnp.sin(transform(lambda x: dense(params["inner"], x), jnp.asarray(X))).sum()
    close(*jax.jit(lambda p: [jax.value_and_grad(f)(p) for f in (found, wanted)])(params), 1e-4)
    assert "12 trainable" in jf.summary(model, X)
    for inner, problem in (jf.BatchNorm(3), "running statistics"), (jf.Dropout(0.5), "same random numbers"):
        with pytest.raises(TypeError, match=f"With calls layers.inner inside a loop.*{problem}"):
            within(inner).apply(within(inner).init(0, X), X, training=True, key=KEY)
    with pytest.raises(TypeError, match="each pass would get the same key"):
        using(None, lambda layers, x: transform(lambda x: (layers.next_key(), x)[1], x)).init(0, X)


def test_a_loop_may_bring_its_own_keys_or_only_read_statistics():
    def loop(layers, x):
        step = lambda _, key: (None, layers.inner[0](layers.inner[1](x, training=False), key=key))
        return jax.lax.scan(step, None, jax.random.split(layers.next_key(), 3))[1]

    model = using((jf.Dropout(0.5), jf.BatchNorm(3, eps=0)), loop)
    y, after = model.apply(params := model.init(0, X), X, training=True, key=KEY)
    close(after, params, 0)
    close(y, np.where(y == 0, 0, 2 * X[None]))
    assert len({mask.tobytes() for mask in np.asarray(y) == 0}) == 3


def test_a_field_that_inference_never_calls():
    model = using(jf.Dense(jf.auto, 2), lambda layers, x: layers.inner(x) if layers.training else x)
    assert model.init(0, X)["inner"]["weight"].shape == (3, 2)
    model = using(jf.Dense(5, 2), lambda layers, x: x)
    close(model.init(0, X), model.init(0), 0)
    assert jf.activations(model, model.init(0), X) == (None,)


@pytest.mark.parametrize(
    ("inner", "how", "problem"),
    [
        (jf.Dense(jf.auto, 2), lambda layers, x: x, r"model\['inner'\] takes a size.*never calls it"),
        (jf.Dense(jf.auto, 2), lambda layers, x: layers.inner.params, "reads its parameters before"),
        ((jf.Dense(2, 2),), lambda layers, x: layers.inner[0](x), r"model\['inner'\]\[0\] expects 2"),
        (jf.Dense(3, 2), lambda layers, x: layers.inner(x, x), "pass several as a tuple"),
        ((jf.Dense(3, 2), None), None, "With.inner must be a layer, or a tuple"),
        ({"a": jf.Dense(3, 2)}, None, "With.inner must be a layer, or a tuple"),
        (None, lambda layers, x: jax.random.normal(layers.next_key()), "the call has none"),
    ],
)
def test_mistakes_are_named(inner, how, problem):
    model = using(inner, how)
    with pytest.raises((TypeError, ValueError), match=problem):
        model(model.init(0, X), X)


def test_reserved_names_and_foreign_parameters_are_refused():
    for name in "state", "training", "init", "next_key":
        with pytest.raises(TypeError, match=f"'{name}' is reserved"):
            type("Block", (jf.Composite,), {"__annotations__": {name: jf.Layer}})
    with pytest.raises(jf.SizeError, match="another model's"):
        NET({"first": NET.init(0)["first"]}, X)
    with pytest.raises(NotImplementedError, match="must define compose"):
        jf.Composite()({}, X)
