import jax
import numpy as np
import optax
import pytest

import jaxflux as jf

nn = pytest.importorskip("flax.linen")
from_flax, to_flax = jf.interop.from_flax, jf.interop.to_flax

KEY = jax.random.key(3)
X = np.random.default_rng(0).normal(1, 2, (8, 4)).astype(np.float32)


def assert_close(got, wanted):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), got, wanted)


def block(x, training):
    x = nn.BatchNorm(use_running_average=not training, momentum=0.5)(nn.Dense(5)(x))
    return nn.Dropout(0.5, deterministic=not training)(x)


class Train(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return block(x, train)


class Training(nn.Module):
    @nn.compact
    def __call__(self, x, *, training=True):
        return block(x, training)


class Deterministic(nn.Module):
    @nn.compact
    def __call__(self, x, deterministic=False):
        return block(x, not deterministic)


class TrainField(nn.Module):
    train: bool = True

    @nn.compact
    def __call__(self, x):
        return block(x, self.train)


@pytest.mark.parametrize("kind", [Train, Training, Deterministic, TrainField])
def test_a_module_gives_flaxs_results_in_both_modes(kind):
    layer = from_flax(kind())
    params, variables = layer.init(KEY, X), Train().init(KEY, X, False)
    assert_close(layer.to_variables(params), variables)
    wanted, changed = Train().apply(variables, X, True, rngs={"dropout": KEY}, mutable="batch_stats")
    y, updated = layer.apply(params, X, training=True, key=KEY)
    assert_close((y, updated["state"]), (wanted, changed))
    assert_close(layer(updated, X), Train().apply(variables | changed, X, False))


@pytest.mark.parametrize("setting", [None, False, True])
def test_a_mode_that_is_both_field_and_argument_follows_ours(setting):
    layer = from_flax(nn.BatchNorm(use_running_average=setting, momentum=0.5))
    params = layer.init(0, X)
    updated = layer.apply(params, X, training=True)[1]
    assert_close(updated["state"]["batch_stats"]["mean"], X.mean(0) / 2)
    assert_close(layer(params, X), X / np.sqrt(1 + 1e-5))


def test_train_takes_the_steps_of_a_flax_loop():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return nn.BatchNorm(use_running_average=not train, momentum=0.5)(nn.Dense(4)(x))

    optimizer = optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1))

    @jax.jit
    def step(variables):
        def loss(weights):
            y, changed = Net().apply(variables | {"params": weights}, X, True, mutable="batch_stats")
            return ((y - X) ** 2).mean(), changed

        grads, changed = jax.grad(loss, has_aux=True)(weights := variables["params"])
        return changed | {"params": jax.tree.map(lambda w, g: w - 0.1 * (g + 0.1 * w), weights, grads)}

    layer, variables = from_flax(Net()), Net().init(KEY, X, False)
    run = jf.train(layer, layer.from_variables(variables), jf.mse, (X, X), optimizer, epochs=2)
    assert_close(layer.to_variables(run.params), step(step(variables)))


def test_several_inputs_indices_and_other_random_streams():
    class Noisy(nn.Module):
        @nn.compact
        def __call__(self, indices, shift, train):
            noise = jax.random.normal(self.make_rng("noise")) if train else 0
            return nn.Embed(3, 4)(indices) + shift + noise

    layer, x = from_flax(Noisy()), (np.arange(8) % 3, X)
    params = layer.init(0, x)
    assert_close(layer(params, x), params["params"]["Embed_0"]["embedding"][x[0]] + X)
    first, second = (layer.apply(params, x, training=True, key=seed)[0] for seed in (0, 1))
    assert not np.allclose(first, second)


def test_a_module_with_a_list_hashes_compares_and_prints():
    build = lambda width: jf.Chain(from_flax(nn.Sequential([nn.Dense(width), nn.relu])))
    assert len({build(2), build(2), build(3)}) == 2
    assert repr(build(2)) == "Chain(from_flax(Sequential(layers=(Dense(features=2), relu))))"


def test_mistakes_with_a_module_are_named():
    class Reserved(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(2, name="state")(x)

    with pytest.raises(ValueError, match="'state' marks what isn't trained"):
        from_flax(Reserved()).init(0, X)
    with pytest.raises(jf.SizeError, match=r"model\.init\(seed, example\)"):
        from_flax(nn.Dense(2)).init(0)
    with pytest.raises(TypeError, match=r"nn\.Dense\(3\)"):
        from_flax(nn.Dense)


MODEL = jf.Chain(jf.Dense(jf.auto, 5), jf.BatchNorm(5), jf.relu, jf.SkipConnection(jf.Dense(5, 5), jf.add))


def test_a_model_takes_the_same_step_in_flax():
    params = MODEL.init(0, X)
    module = to_flax(MODEL, params)
    descend = lambda tree, grads: jax.tree.map(lambda a, g: a - 0.1 * g, tree, grads)

    @jax.jit
    def in_flax(variables):
        def loss(weights):
            y, changed = module.apply(variables | {"params": weights}, X, train=True, mutable="batch_stats")
            return (y**2).mean(), changed

        grads, changed = jax.grad(loss, has_aux=True)(variables["params"])
        variables = changed | {"params": descend(variables["params"], grads)}
        return module.to_params(variables, X), module.apply(variables, X)

    @jax.jit
    def here(params):
        def loss(params):
            y, params = MODEL.apply(params, X, training=True)
            return (y**2).mean(), params

        grads, params = jax.grad(loss, has_aux=True)(params)
        return descend(params, grads), MODEL(descend(params, grads), X)

    variables = module.init(KEY, X, train=True)
    assert_close(module.to_params(variables, X), params)
    assert list(variables["batch_stats"]) == ["1"]
    assert_close(in_flax(variables), here(params))


@pytest.mark.parametrize("mode", [{"train": True}, {"training": True}, {"deterministic": False}], ids=str)
def test_dropout_draws_on_flaxs_stream(mode):
    module = to_flax(jf.Dropout(0.5))
    first, again, other = (
        module.apply({}, X, **mode, rngs={"dropout": jax.random.key(s)}) for s in (0, 0, 1)
    )
    assert_close(first, np.where(first == 0, 0, 2 * X))
    assert np.array_equal(first, again) and not np.array_equal(first, other)
    assert_close(module.apply({}, X), X)


def test_models_nest_in_a_module_and_share_weights_when_called_twice():
    class Outer(nn.Module):
        @nn.compact
        def __call__(self, x):
            shared = to_flax(jf.Dense(4, 4, bias=False))
            return to_flax(jf.Dense(4, 2, bias=False))(shared(shared(x)))

    y, variables = Outer().init_with_output(KEY, X)
    first, second = (variables["params"][f"Jaxflux_{i}"]["weight"] for i in (0, 1))
    assert_close(y, X @ first @ first @ second)
    assert_close(Outer().apply(variables, X), y)


def test_another_models_variables_are_refused():
    with pytest.raises(ValueError, match="lack params/0/bias"):
        to_flax(MODEL).apply({"params": {}}, X)


def test_a_module_that_sows_values_trains():
    class Sowing(nn.Module):
        @nn.compact
        def __call__(self, x):
            self.sow("losses", "size", (y := nn.Dense(1)(x)).sum())
            return y

    model, x = jf.interop.from_flax(Sowing()), np.ones((4, 1))
    assert (
        jf.train(model, model.init(0, x), jf.mse, (x, x), jf.Descent(), epochs=50).history["loss"][-1] < 1e-9
    )
