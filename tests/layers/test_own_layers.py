"""A layer of one's own, or a subclass of ours, is as good as ours."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from drawn_jobs import Wrapper
from layer_examples import EXAMPLES
from training_kit import LINE, X, Y, assert_close, assert_identical

import jaxflux as jf

every_layer = pytest.mark.parametrize("example", EXAMPLES.values(), ids=EXAMPLES)
PADDED = jf.Padded(X[:12].reshape(3, 4, 3), np.array([4, 1, 2]))


def subclass_of(layer, **members):
    args, kwargs = layer.arguments()
    return type("Mine", (type(layer),), members)(*args, **kwargs)


@every_layer
def test_a_subclass_is_called_and_inherits_no_shortcut_if_it_changes_anything(example):
    base, params = example.layer, example.layer.init(0, example.x)
    x = jax.tree.map(lambda a: a if base.traits.keeps_integers else (9 * abs(a)).astype("uint8"), example.x)
    same = subclass_of(base)
    assert same.traits == base.traits
    assert_close(same(params, x), base(params, x))

    def forward(self, params, x):
        return jax.tree.map(lambda y: y + 1, super(type(self), self).forward(params, x))

    changed = subclass_of(base, forward=forward, __module__="jaxflux.layers.dense")
    assert not changed.traits.stepwise and changed.split_activation() == (changed, None)
    assert_close(jf.Chain(changed)((params,), x), jax.tree.map(lambda y: y + 1, base(params, x)))


def test_a_subclass_keeps_its_parents_apply_and_gives_its_own_first_state():
    class Triple(jf.Dense):
        def apply(self, params, x, **mode):
            return 3 * super().apply(params, x, **mode)[0], params

    class Shifted(Triple):
        def forward(self, params, x):
            return super().forward(params, x) + 1

    assert_close(Shifted(3, 2)(LINE.init(0), X), 3 * (LINE(LINE.init(0), X) + 1))
    base = jf.GRU(3, 2)
    mine = subclass_of(base, initialstates=lambda self: jnp.ones(2))
    assert_close(mine(base.init(0), X), base(base.init(0), (X, np.ones(2))))


def test_a_wrapper_that_drops_new_statistics_is_refused():
    class Forgetful(Wrapper):
        def apply(self, params, x, **mode):
            return self.inner.apply(params, x, **mode)[0], params

    model = jf.Chain(Forgetful(jf.Chain(jf.BatchNorm(3))), LINE)
    with pytest.raises(TypeError, match="drops the new running statistics"):
        jf.train(model, model.init(0), jf.mse, (X, Y), jf.Descent())
    assert jf.train(model, model.init(0), jf.mse, (X, Y), jf.Descent(), frozen=[0]).step == 1


def test_a_call_that_would_be_ignored_is_refused():
    with pytest.raises(TypeError, match="name it forward"):
        subclass_of(LINE, __call__=lambda self, params, x: x)


class Residual(jf.Layer):
    inner: jf.Layer

    def setup(self, key, x):
        return self.inner.init(key, x)

    def forward(self, params, x):
        return x + self.inner(params, x)


class Meant(Residual):
    def forward(self, params, x):
        return x + self.inner.apply(params, x, training=False)[0]


@pytest.mark.parametrize(
    "inner", [jf.BatchNorm(3), jf.Dropout(0.5), jf.Chain(jf.Dense(3, 3), Wrapper(jf.Dropout(0.5)))]
)
def test_an_inner_layer_is_never_silently_in_inference_mode(inner):
    def first_loss(block, **options):
        model = jf.Chain(block, LINE)
        run = jf.train(model, model.init(0), jf.mse, (X, Y), jf.Descent(), **options)
        return run.history["loss"][0], jf.mse(model(model.init(0), X), Y)

    with pytest.raises(TypeError, match="acts differently in training"):
        first_loss(Residual(inner))
    assert_close(*first_loss(Residual(inner), frozen=[0]))
    assert_close(*first_loss(Meant(inner)))
    assert_close(
        *first_loss(Residual(jf.Chain(jf.GRUCell(3, 3), lambda y: y[0], jf.Dropout(0.5, active=False))))
    )


@pytest.mark.parametrize(
    "wrap",
    [
        Wrapper,
        lambda layer: Wrapper(Wrapper(layer)),
        lambda layer: jf.Maxout(layer),
        lambda layer: jf.Chain(layer, lambda y: jf.vcat(y, jf.add(y, y))),
        lambda layer: jf.WeightNorm(layer, "input_weight"),
    ],
)
def test_lengths_pass_through_any_wrapper(wrap):
    model = jf.Chain(wrap(jf.LSTM(3, 2)), functools.partial(jf.leakyrelu, negative_slope=0.5), jf.last_step)
    params = model.init(0)
    alone = [model(params, x[None, :length])[0] for x, length in zip(*PADDED)]
    assert_close(model(params, PADDED), np.stack(alone))


def test_an_activation_that_mixes_steps_doesnt_count_the_padding():
    model = jf.Dense(3, 2, lambda y: y * y)
    assert_close(model(model.init(0), PADDED)[1, :1], model(model.init(0), PADDED.x[1, :1]))
    with pytest.raises(jf.SizeError, match="mixes time steps"):
        jf.Dense(3, 2, functools.partial(jf.softmax, axis=1))(model.init(0), PADDED)


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda a: jf.Dense(4, 8, a), (8, 4)),
        (lambda a: jf.Conv((2, 2), 1, 8, a), (8, 3, 3, 1)),
        (lambda a: jf.BatchNorm(8, a), (8, 8)),
    ],
)
def test_an_activation_sees_the_channels_last(build, shape):
    slopes = np.linspace(0, 1, 8, dtype="f").reshape((1,) * (len(shape) - 1) + (8,))
    x, layer = (
        np.random.default_rng(0).normal(size=shape),
        build(functools.partial(jf.leakyrelu, negative_slope=slopes)),
    )
    before = build(jf.identity)(layer.init(0), x)
    assert_close(layer(layer.init(0), x), np.where(before > 0, before, slopes * before))


@every_layer
def test_parameters_that_contradict_a_layer_are_blamed(example):
    model, params = jf.Chain(inner=example.layer), example.layer.init(0, example.x)
    wrong = jax.tree.map(lambda a: jnp.concatenate([a, a], -1), params) or {"spare": jnp.ones(1)}
    with pytest.raises(jf.SizeError, match=r"model\['inner'\].* got parameters that don't fit it"):
        model({"inner": wrong}, example.x)


def test_a_weight_in_pytorchs_layout_and_a_users_layers_parameters_are_blamed():
    class Offset(jf.Layer):
        def setup(self, key, x):
            return {"offset": jnp.zeros((1, 3))}

        def forward(self, params, x):
            return x + params["offset"]

    for layer, params in (
        (LINE, jax.tree.map(jnp.transpose, LINE.init(0))),
        (Offset(), {"offset": jnp.ones((1, 1))}),
    ):
        with pytest.raises(jf.SizeError, match="got parameters that don't fit it"):
            layer(params, X)


def test_arrays_among_the_arguments_are_saved_and_compared(tmp_path):
    class Shift(jf.Layer):
        mean: object

        def forward(self, params, x):
            return x - self.mean

    jf.save(tmp_path / "own", Shift(np.arange(3.0)), {})
    jf.load(tmp_path / "own", Shift(jnp.arange(3.0)))
    with pytest.raises(ValueError, match="doesn't fit the model"):
        jf.load(tmp_path / "own", Shift(np.zeros(3)))
    model = jf.Parallel(
        tuple, LINE, functools.partial(jf.leakyrelu, negative_slope=np.float32([[0, 0.5, 1]]))
    )
    jf.save(tmp_path / "ours", model, params := model.init(0))
    loaded, loaded_params = jf.load(tmp_path / "ours")
    assert_identical(
        loaded(loaded_params, X), (LINE(params[0], X), np.where(X > 0, X, X * np.float32([0, 0.5, 1])))
    )


def test_small_weights_and_windows_in_the_padding():
    small = jf.WeightNorm(jf.Dense(3, 1, init=lambda key, shape: jnp.full(shape, 1e-6)))
    assert small(small.init(0), np.ones(3)).item() == pytest.approx(3e-6, rel=1e-5, abs=0)
    for pool in jf.MaxPool((2,), pad=(2, 0)), jf.MaxPool((2,), pad=(0, 2)):
        with pytest.raises(jf.SizeError, match="wholly in the padding"):
            pool({}, np.ones((1, 4, 1)))


@pytest.mark.parametrize("options", [{}, {"microbatch": 1000}])
@pytest.mark.filterwarnings("ignore:microbatch")
def test_a_rule_for_a_weight_s_gradient_gets_that_of_the_whole_batch(options):
    clipped = jax.custom_vjp(lambda w: w)
    clipped.defvjp(lambda w: (w, None), lambda _, g: (jnp.clip(g, -1e-4, 1e-4),))
    forward = lambda self, p, x: jf.Dense.forward(self, {**p, "weight": clipped(p["weight"])}, x)
    model = jf.Chain(jf.Dense(64, 64, jf.tanh), subclass_of(jf.Dense(64, 64), forward=forward))
    x, y = np.random.default_rng(0).normal(size=(2, 6000, 64)).astype("f")
    run = jf.train(model, params := model.init(0), jf.mse, (x, y), jf.Descent(1.0), **options)
    expected = jax.grad(lambda p: jnp.mean((model(p, x) - y) ** 2))(params)[1]["weight"]
    np.testing.assert_allclose(params[1]["weight"] - run.params[1]["weight"], expected, atol=1e-6)


def test_a_field_that_is_assigned_without_an_annotation_is_refused():
    with pytest.raises(TypeError, match="momentum would have no effect"):
        subclass_of(jf.BatchNorm(2), momentum=0.5)
    assert (
        type("Fast", (jf.BatchNorm,), {"momentum": 0.5, "__annotations__": {"momentum": float}})(2).momentum
        == 0.5
    )


@pytest.mark.parametrize(
    "layer", [jf.LayerNorm(3), jf.Scale(3), jf.Chain(jf.relu), jf.Parallel(jf.add, jf.tanh)]
)
def test_a_subclass_adds_a_field_to_any_constructor(layer):
    class Gained(type(layer)):
        gain: float = 2.0

        def apply(self, params, x, *, training=False, key=None):
            return self.gain * super().apply(params, x)[0], params

    args, params = layer.arguments()[0], layer.init(0)
    assert_close(
        [Gained(*args)(params, X), Gained(*args, gain=3)(params, X)], [n * layer(params, X) for n in (2, 3)]
    )
    assert repr(Gained(*args, gain=3)).endswith("gain=3)") and Gained(*args, gain=3) != Gained(*args)


def test_apply_may_assign_to_its_parameters_and_the_caller_s_stay_as_they_were():
    class Block(jf.Layer):
        def setup(self, key, x):
            return {"norm": jf.BatchNorm(3).init(key)}

        def apply(self, params, x, *, training=False, key=None):
            y, params["norm"] = jf.BatchNorm(3).apply(params["norm"], x, training=training)
            return y, params

    _, new = Block().apply(params := Block().init(0), X, training=True)
    assert_close(new["norm"]["state"]["mean"], 0.1 * X.mean(0))
    assert_identical(params, Block().init(0))


def test_a_weight_norm_that_computes_something_else_is_not_removed():
    doubled = lambda self, p, x, **_: (2 * jf.WeightNorm.apply(self, p, x)[0], p)
    model = jf.Chain(subclass_of(jf.WeightNorm(jf.Dense(3, 2)), apply=doubled))
    plain, params = jf.remove_weight_norms(model, model.init(0))
    assert_close(plain(params, X), model(model.init(0), X))


def test_loading_refuses_another_slice_or_an_edited_default(tmp_path):
    def columns(default):
        class Columns(jf.Layer):
            which: object = default

        return Columns

    first, second = columns((0, 1)), columns((1, 2))
    for saved, other in (
        (first(slice(1)), first(slice(3))),
        (first(), second()),
        (first(range(1)), first(range(2))),
    ):
        jf.save(tmp_path / "model", saved, {})
        assert jf.load(tmp_path / "model", saved)[0] is saved
        with pytest.raises(ValueError, match="doesn't fit the model"):
            jf.load(tmp_path / "model", other)


def test_annotations_may_name_what_only_a_type_checker_imports(tmp_path):
    class Times(jf.Layer):
        factor: Number  # noqa: F821

        def forward(self, params: Weights, x: Rows):  # noqa: F821
            return self.factor * x

    class Block(jf.Composite):
        inner: Later  # noqa: F821

        def compose(self, layers, x):
            return layers.inner(x)

    def error(prediction: Rows, target: Rows, **others):  # noqa: F821
        return abs(prediction - target).mean()

    model, data = Block(Times(2.0)), (np.ones((4, 1)), np.zeros((4, 1)))
    params = model.init(0, data[0])
    assert repr(model.inner) == "Times(2.0)"
    assert jf.evaluate(model, params, data, [error]) == {"error": 2}
    jf.save(tmp_path / "block.safetensors", model, params)
