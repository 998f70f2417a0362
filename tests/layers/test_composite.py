"""`Composite` against the same formulas in NumPy and plain JAX."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from exported import Case, call_c, needs_compiler, random_params
from hypothesis import given, settings
from hypothesis import strategies as st
from recurrences import reference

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


@settings(max_examples=3)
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


def test_a_long_tuple_of_layers_prints_a_line_each():
    for blocks in (jf.Chain([jf.Dense(4, 4)] * 9),), (jf.Dense(4, 4),), ((jf.Dense(4, 4), jf.relu),) * 9:
        code = repr(model := Net(NET.first, blocks))
        assert eval(code, {**vars(jf), "Net": Net}) == model and max(map(len, code.splitlines())) <= 88


def test_inner_layers_can_be_read_and_replaced():
    before = random_params(model := jf.Chain(body=NET), X)
    old = before["body"]
    hidden = np.tanh(dense(old["first"], X))
    found = jf.activations(model, before, X, ("body", "activation"), ("body", "blocks", 0))
    close(found, (hidden, dense(old["blocks"][0], hidden)))

    model, params = jf.replace_layer(model, before, ("body", "blocks", 1), jf.relu, X)
    model, params = jf.replace_layer(model, params, ("body", "last"), jf.Dense(jf.auto, 2), X)
    assert model["body"] == Net(NET.first, (NET.blocks[0], jf.relu), jf.Dense(jf.auto, 2))
    hidden += 0.5 * dense(old["blocks"][0], hidden)
    close(model(params, X), dense(params["body"]["last"], hidden + 0.5 * np.maximum(hidden, 0)))


def test_layers_that_the_constructor_makes_work_but_cannot_be_replaced():
    class Wide(jf.Composite):
        width: int

        def __post_init__(self):
            self.inner = jf.Dense(jf.auto, self.width)

        def compose(self, layers, x):
            return layers.inner(x)

    params = random_params(model := Wide(4), X)
    close(model(params, X), dense(params["inner"], X))
    with pytest.raises(TypeError, match=r"Wide\(4\) can't take relu as its 'inner': replace the whole"):
        jf.replace_layer(model, params, "inner", jf.relu, X)


def test_weight_norms_are_removed():
    normed = Net(jf.WeightNorm(NET.first), (jf.WeightNorm(NET.blocks[0]), NET.blocks[1]), NET.last)
    model, params = jf.remove_weight_norms(normed, before := random_params(normed, X))
    assert model == NET
    close(net(params, X), normed(before, X))


@needs_compiler
def test_exports(tmp_path):
    case = Case(NET, X)
    for found in case.in_onnx(tmp_path), case.in_c(tmp_path):
        close(found, net(case.arguments[1], X))


@needs_compiler
def test_a_recurrent_field_exports_as_a_step(tmp_path):
    case = Case(using(jf.GRU(3, 3), lambda layers, x: x + layers.inner(x)), X[None])
    library, state = case.library(tmp_path, "-O0", step=True), np.zeros(3, np.float32)
    outputs, _ = reference(jf.GRU, case.arguments[1]["inner"], X, np.zeros(3))
    close(call_c(library.net_step, X, 3, state), X + outputs)


def test_training_ties_weights_and_keeps_statistics():
    def autoencoder(layers, x):
        encode, norm = layers.inner
        return norm(encode(x)) @ encode.params["weight"].T

    def plain_loss(encode, norm):
        code = dense(encode, X)
        code = (code - code.mean(0)[None]) / jnp.sqrt(code.var(0) + 1e-5)[None]
        return jnp.mean(((code * norm["scale"][None] + norm["bias"][None]) @ encode["weight"].T - Y) ** 2)

    model = using((jf.Dense(3, 16), jf.BatchNorm(16)), autoencoder)
    encode, norm = before = random_params(model, X)["inner"]
    wanted = jax.tree.map(
        lambda p, g: p - np.asarray(g), before, jax.jit(jax.grad(plain_loss, (0, 1)))(*before)
    )
    code, state = dense(encode, X), norm["state"]
    wanted[1]["state"] = {
        "mean": 0.9 * state["mean"] + 0.1 * code.mean(0),
        "variance": 0.9 * state["variance"] + 0.1 * code.var(0, ddof=1),
    }
    with planned(Plan(tuned=True, packed=True)):
        close(jf.train(model, {"inner": before}, jf.mse, (X, Y), jf.Descent(1.0)).params["inner"], wanted)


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


def test_padded_sequences_take_a_matrix_and_single_numbers():
    how = lambda layers, x: jf.subtract(1, jf.multiply(x @ layers.inner.params["weight"], 0.5))
    model = using(jf.Dense(3, 2), how)
    params = random_params(
        model, padded := jf.Padded(np.where(np.c_[:8] < 5, X, np.nan)[None], np.array([5]))
    )
    close(model(params, padded)[0], np.where(np.c_[:8] < 5, 1 - X @ params["inner"]["weight"] / 2, 0))


def test_layers_that_a_constructor_builds_are_checked_against_a_file(tmp_path):
    with pytest.raises(TypeError, match="Block defines __init__.*__post_init__"):
        type("Block", (jf.Composite,), {"__init__": lambda self: None})

    def block(activation):
        build = lambda self: setattr(self, "inner", jf.Dense(self.width, 2, activation))
        return type("Block", (jf.Composite,), {"__annotations__": {"width": int}, "__post_init__": build})(3)

    jf.save(tmp_path / "net", block(jf.relu), block(jf.relu).init(0))
    jf.load(tmp_path / "net", block(jf.relu))
    with pytest.raises(ValueError, match=r"from inner=Dense\(3, 2, relu\) to Dense\(3, 2, tanh\)"):
        jf.load(tmp_path / "net", block(jf.tanh))


def test_a_bidirectional_field_skips_padding():
    model = using(
        jf.Bidirectional(jf.RNN(jf.auto, 3), connection=jf.add),
        lambda layers, x: jf.mean_over_time(jf.add(x, layers.inner(x))),
    )
    padded = jf.Padded(np.where(np.c_[:8] < 5, X, np.nan)[None], np.array([5]))
    params = random_params(model, padded)
    ahead, _ = reference(jf.RNN, params["inner"]["forward"], X[:5], np.zeros(3))
    behind, _ = reference(jf.RNN, params["inner"]["backward"], X[4::-1], np.zeros(3))
    close(jax.jit(model)(params, padded)[0], (X[:5] + ahead + behind).mean(0))


def test_a_composite_is_a_recurrent_cell():
    class Cell(jf.Composite):
        mix: jf.Layer

        def initialstates(self):
            return jnp.zeros(2)

        def compose(self, layers, inputs):
            return (jf.tanh(layers.mix(jf.vcat(*inputs))),) * 2

    model = jf.Recurrence(Cell(jf.Dense(jf.auto, 2)))
    params, state = random_params(model, X[None]), np.zeros((1, 2))
    wanted = [state := np.tanh(dense(params["mix"], np.hstack([x[None], state]))) for x in X]
    close(jax.jit(model)(params, X[None]), np.stack(wanted, 1))


def test_an_index_out_of_range_is_named_where_a_table_gets_the_input_itself():
    tables = (jf.Embedding(9, 3), jf.Embedding(4, 3))
    model = using(tables, lambda layers, x: layers.inner[0](x["a"] - 10) + layers.inner[1](x["b"]))
    params = random_params(model, x := {"a": np.array([10, 18]), "b": np.array([3, 0])})
    close(
        jf.predict(model, params, x),
        params["inner"][0]["weight"][[0, 8]] + params["inner"][1]["weight"][[3, 0]],
    )
    x["b"][1] = 4
    problem = r"Embedding\(4, 3\) at model\[0\]\['inner'\]\[1\] takes indices from 0 to 3, but got 4 at \[1\]"
    with pytest.raises(jf.SizeError, match=problem):
        jf.train(jf.Chain(model), (params,), jf.mse, (x, X[:2]), jf.Descent())


def test_a_frame_is_read_by_name_where_a_fitted_layer_gets_the_input_itself():
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    scaler = jf.Standardise.fit(frame)
    first = using(scaler, lambda layers, x: layers.inner(x))
    later = using(scaler, lambda layers, x: layers.inner(x[:, ::-1]))
    for model in first, later:
        close(model({"inner": {}}, frame[["c", "b", "a"]]), (X - X.mean(0)) / X.std(0))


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


def test_a_loop_in_training_needs_no_key_where_nothing_is_drawn():
    over_rows = lambda inner: using(inner, lambda layers, x: jax.vmap(layers.inner)(x))
    close(over_rows(jf.tanh).apply({"inner": {}}, X, training=True)[0], np.tanh(X))

    twice = lambda inner: using(inner, lambda layers, x: TRANSFORMS["scan"](layers.inner, x))
    model = over_rows(twice(jf.Dense(3, 3)))
    inner = (params := random_params(model, X))["inner"]["inner"]
    close(model.apply(params, X, training=True, key=KEY)[0], dense(inner, dense(inner, X)))

    noise = lambda layers, x: jax.lax.map(jax.random.normal, jax.random.split(layers.next_key(), 3))
    model = over_rows(using(None, noise))
    with pytest.raises(TypeError, match="same random numbers"):
        model.apply({"inner": {}}, X, training=True, key=KEY)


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
    with pytest.raises(ValueError, match=r"model\['inner'\] has no output to give"):
        jf.activations(model, model.init(0), X, "inner")


@pytest.mark.parametrize(
    ("inner", "how", "problem"),
    [
        (jf.Dense(jf.auto, 2), lambda layers, x: x, r"model\['inner'\] takes a size.*never calls it"),
        (jf.Dense(jf.auto, 2), lambda layers, x: layers.inner.params, "reads its parameters before"),
        ((jf.Dense(2, 2),), lambda layers, x: layers.inner[0](x), r"model\['inner'\]\[0\] expects 2"),
        (jf.Dense(3, 2), lambda layers, x: layers.inner(x, x), "Pass several inputs as a tuple"),
        (jf.Dense(3, 2), lambda layers, x: layers.inner(x, mask=x), r"as in layers.inner\(\(x, mask\)\)"),
        (jf.Dense(3, 2), lambda layers, x: NET.first(x), r"call layers.name\(x\) in place of self.name"),
        ((jf.Dense(3, 2), None), None, "With.inner must be a layer, or a tuple"),
        ({"a": jf.Dense(3, 2)}, None, "With.inner must be a layer, or a tuple"),
        (None, lambda layers, x: jax.random.normal(layers.next_key()), "the call has none"),
        (jf.Chain(jf.relu), lambda layers, x: layers.inner[0](x), r"layers.inner is one layer.*tuple\(chain"),
        (map(jf.Scale, [3, 3]), None, "With.inner is a map, which can be read only once"),
        (None, lambda layers, x: layers.other(x), "no field 'other'. A field needs an annotation"),
        (jf.Dense(jf.auto, 2), lambda layers, x: layers.inner({"a": x}), r"a dict with the keys \['a'\]"),
        (None, lambda layers, x: jf.relu(jf.Padded(x[None], 2)), "a field of the Composite"),
        (None, lambda layers, x: jf.Padded(x, 2) @ x[0], "not an array"),
        (None, lambda layers, x: jf.Padded(x, np.ones(8, int)) @ x.T, "not an array"),
    ],
)
def test_mistakes_are_named(inner, how, problem):
    model = using(inner, how)
    with pytest.raises((AttributeError, TypeError, ValueError), match=problem):
        model(model.init(0, X), X)


def test_reserved_names_and_foreign_parameters_are_refused():
    for name in "state", "training", "init", "next_key":
        with pytest.raises(TypeError, match=f"'{name}' is reserved"):
            type("Block", (jf.Composite,), {"__annotations__": {name: jf.Layer}})
    with pytest.raises(jf.SizeError, match="another model's"):
        NET({"first": NET.init(0)["first"]}, X)
    with pytest.raises(NotImplementedError, match="must define compose"):
        jf.Composite()({}, X)
