import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flux_cases import cases
from jax.flatten_util import ravel_pytree
from julia_calls import evaluate

import jaxflux as jf
from jaxflux.optimisers import adam, rules
from jaxflux.optimisers.modifiers import Modifier

CASES = cases("optimisers")
PARAMS = CASES["adam"]["params"]


def stacked(trees):
    return jax.tree.map(lambda *arrays: np.stack(arrays), *trees)


GRADS = stacked(CASES["adam"]["inputs"])


def trajectory(optimizer, params=PARAMS, grads=GRADS):
    def step(carry, grad):
        updates, state = optimizer.update(grad, carry[1], carry[0])
        params = optax.apply_updates(carry[0], updates)
        return (params, state), params

    return jax.jit(lambda: jax.lax.scan(step, (params, optimizer.init(params)), grads)[1])()


def assert_close(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 2e-5, 5e-6, equal_nan=False), actual, expected)


def adagrad_steps(g):
    return 0.05 * g / np.sqrt(0.001 + np.cumsum(g**2, axis=0))


def adamax_steps(grads):
    m = u = 0
    for t, g in enumerate(grads, start=1):
        m, u = 0.8 * m + 0.2 * g, np.maximum(0.95 * u, abs(g) + 0.001)
        yield 0.05 * m / (1 - 0.8**t) / u


# Where optax puts epsilon elsewhere than Flux does.
OWN_STEPS = {"adagrad_custom": adagrad_steps, "adamax_custom": adamax_steps}


@pytest.mark.parametrize("name", CASES)
def test_matches_flux(name):
    case = CASES[name]
    optimizer, grads, expected = evaluate(case["julia"]), stacked(case["inputs"]), stacked(case["output"])
    if steps := OWN_STEPS.get(name):
        expected = jax.tree.map(lambda x, g: x - np.cumsum(list(steps(g)), axis=0), case["params"], grads)
    if isinstance(optimizer, Modifier):
        optimizer = jf.OptimiserChain(optimizer)
    assert_close(trajectory(optimizer, case["params"], grads), expected)


@pytest.mark.parametrize("name", CASES)
def test_is_a_value_with_the_settings_that_flux_has(name):
    optimizer = evaluate(CASES[name]["julia"])
    for twin in (eval(repr(optimizer), vars(jf)), pickle.loads(pickle.dumps(optimizer))):
        assert twin == optimizer and hash(twin) == hash(optimizer)
    assert optimizer != jf.Adam(0.123)
    for setting, value in CASES[name]["hyperparameters"].items():
        if setting != "opts":
            ours = getattr(optimizer, {"eta": "learning_rate", "lambda": "decay"}.get(setting, setting))
            assert ours == pytest.approx(value)


@pytest.mark.parametrize("name", adam.__all__ + rules.__all__)
def test_a_traced_rate_on_a_flat_vector_equals_the_plain_rule(name):
    optimizer = getattr(jf, name)(learning_rate=0.03)
    flat = lambda tree: ravel_pytree(tree)[0]
    assert optimizer.traits.elementwise

    @jax.jit
    def difference(rate):
        traced = dataclasses.replace(optimizer, learning_rate=rate)
        return trajectory(traced, flat(PARAMS), jax.vmap(flat)(GRADS)) - jax.vmap(flat)(trajectory(optimizer))

    assert np.abs(difference(np.float32(0.03))).max() < 1e-5


def test_a_schedule_sets_each_steps_rate():
    actual = trajectory(jf.Descent(optax.linear_schedule(1.0, 0.0, 10)))["bias"]
    rates = np.linspace(1, 0.1, 10)[:, None]
    assert_close(actual, PARAMS["bias"] - np.cumsum(rates * GRADS["bias"], axis=0))


def test_what_is_elementwise():
    class Mine(jf.Adam):
        def transformation(self):
            return optax.lamb(0.1)

    assert jf.OptimiserChain(jf.AccumGrad(2), jf.ClipGrad(), jf.WeightDecay(), jf.Adam()).traits.elementwise
    for member in (jf.ClipNorm(), optax.lamb(0.1), Mine(), jf.OptimiserChain(jf.ClipNorm())):
        assert not jf.OptimiserChain(member, jf.Adam()).traits.elementwise


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.chain(jf.ClipGrad(1), jf.Adam(0.1)),
        optax.chain(jf.ClipGrad(1), optax.adam(0.1)),
        jf.OptimiserChain(optax.clip(1), jf.Adam(0.1)),
        jf.OptimiserChain(jf.ClipGrad(1), optax.adam(0.1)),
        jf.OptimiserChain(optax.clip(1), optax.adam(0.1)),
        jf.OptimiserChain(jf.OptimiserChain(jf.ClipGrad(1)), optax.adam(0.1)),
        jf.OptimiserChain(jf.ClipGrad(1), jf.Adam(0.2), jf.Descent(0.5)),
        jf.OptimiserChain(jf.ClipGrad(1), jf.Adam(0.2), optax.scale(0.5)),
        optax.chain(optax.clip(1), optax.inject_hyperparams(jf.Adam)(learning_rate=0.1)),
        optax.multi_transform({"all": jf.OptimiserChain(jf.ClipGrad(1), jf.Adam(0.1))}, "all"),
    ],
)
def test_ours_and_optax_mix_without_a_change_of_sign(optimizer):
    assert_close(trajectory(optimizer), trajectory(optax.chain(optax.clip(1), optax.adam(0.1))))


@pytest.mark.parametrize("rule", [jf.Adam(0.05), optax.adam(0.05)])
def test_decay_after_a_rule_shrinks_the_weights(rule):
    actual = trajectory(jf.OptimiserChain(rule, jf.WeightDecay(0.1)))
    assert_close(actual, stacked(CASES["adamw_decay_uncoupled"]["output"]))


def test_works_under_a_mask_and_in_a_flax_train_state():
    train_state = pytest.importorskip("flax.training.train_state")
    optimizer = optax.masked(jf.Descent(0.5), {"a": True, "b": False})
    for tx, expected in [(optimizer, {"a": 0, "b": 3}), (jf.Descent(0.5), {"a": 0, "b": 0})]:
        state = train_state.TrainState.create(apply_fn=None, params={"a": 1.0, "b": 1.0}, tx=tx)
        assert jax.jit(lambda s: s.apply_gradients(grads={"a": 2.0, "b": 2.0}))(state).params == expected


def test_extra_arguments_reach_the_members_that_want_them():
    init, update = jf.OptimiserChain(jf.ClipGrad(), optax.polyak_sgd(max_learning_rate=9))
    x = jnp.array([2.0])
    assert update(x, init(x), x, value=1.0)[0].tolist() == [-0.5]


def test_clipnorm_of_huge_zero_and_infinite_gradients():
    clip = lambda gradient, **options: jf.ClipNorm(5, **options).update(jnp.array(gradient), ())[0]
    assert_close(clip([3e30, 4e30]), np.array([3, 4]))
    assert_close(clip([3.0, -10.0], p=np.inf), np.array([1.5, -5]))
    assert clip([0.0, 0.0]).tolist() == [0, 0]
    assert np.isnan(clip([np.inf, 1], throw=False)).all()
    with pytest.raises(FloatingPointError, match="no finite norm"):
        clip([np.inf, 1])


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("Adam(-0.1)", "learning_rate must be finite and at least 0, but is -0.1"),
        ("Adam(float('nan'))", "learning_rate"),
        ("Adam('0.1')", "must be a number"),
        ("Adam([0.1, 0.2])", "must be a number"),
        ("Adam(0.1, 0.9)", "beta must be two numbers"),
        ("Adam(0.1, (0.9, 1))", "beta must be at least 0 and below 1"),
        ("Momentum(0.1, 1.5)", "rho"),
        ("AdamW(decay=-1)", "decay"),
        ("ClipNorm(0)", "omega must be positive"),
        ("AccumGrad(0)", "positive integer"),
        ("Rprop(lambda step: 0.1)", "schedule"),
        ("Rprop(gamma=(2, 1))", "gamma"),
        ("Lion(beta=(0.5, 0))", r"beta\[1\]"),
        ("OptimiserChain(Adam)", "takes optimisers"),
    ],
)
def test_bad_settings_are_refused(code, message):
    with pytest.raises((TypeError, ValueError), match=message):
        eval(code, vars(jf))


def test_training_refuses_a_modifier_alone():
    with pytest.raises(TypeError, match=r"OptimiserChain\(ClipGrad\(\), "):
        jf.minimize(lambda params, batch, key: params["bias"].sum(), PARAMS, jf.ClipGrad())
