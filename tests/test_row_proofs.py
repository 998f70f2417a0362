"""The proofs that rows are independent and that a loss is a mean, against what the numbers do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from layer_examples import EXAMPLES
from training_kit import assert_close

import jaxflux as jf
from jaxflux.arrays import signature
from jaxflux.layers.facts import INFERENCE, TRAINING, rows_are_independent
from jaxflux.layers.nesting import as_layer
from jaxflux.losses.traits import CLASSES, SEQUENCES, SIGNS, declared, is_mean

# As many rows as columns, so that no shape gives a mistake away.
X = np.random.default_rng(0).normal(size=(6, 6)).astype("float32")
TABLE = jnp.arange(36.0).reshape(6, 6)


def is_proved(model, params, x, mode=INFERENCE):
    return rows_are_independent(as_layer(model), signature(params), signature(x), [2, 4], mode)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.reshape(len(x), 2, -1).swapaxes(1, 2).reshape(len(x), -1),
        lambda x: jnp.tanh(x.reshape(-1, 3)).reshape(-1, 6),
        lambda x: (TABLE @ x.T).T + jnp.ones((len(x), 1)) + np.zeros((len(x), 6)),
        lambda x: jax.nn.softmax(x) * jnp.sort(x).cumsum(1)[:, ::-1],
        lambda x: jnp.take_along_axis(x, x.argmax(1)[:, None], 1) + TABLE[x.argmin(1)],
        lambda x: jnp.pad(x.at[:, 1].set(0), ((0, 0), (1, 2)), "edge")[:, [0, 3]],
        lambda x: lax.scan(lambda h, column: (h / 2 + column,) * 2, jnp.zeros(len(x)), x.T)[1].T,
        lambda x: jax.vmap(lambda row: jnp.outer(row, row).sum(0) / jnp.linalg.norm(row))(x),
        lambda x: jnp.concatenate([abs(jnp.fft.rfft(x)), lax.top_k(x, 2)[0]], 1),
    ],
)
def test_functions_that_keep_rows_apart(function):
    assert is_proved(function, {}, X) and is_proved(function, {}, X, TRAINING)
    assert_close(
        np.concatenate([function(jnp.array(X[:4])), function(jnp.array(X[4:]))]), function(jnp.array(X))
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / x.max(),
        lambda x: jnp.where(x.max() > 1e9, x / 255, x),
        lambda x: x / len(x),
        lambda x: x if len(x) < 5 else 2 * x,
        lambda x: x + jnp.arange(len(x))[:, None],
        lambda x: x + np.arange(len(x))[:, None],
        lambda x: x + TABLE[: len(x)],
        lambda x: x[::-1],
        lambda x: x.cumsum(0),
        lambda x: jnp.sort(x, 0),
        lambda x: jnp.roll(x, 1, 0),
        lambda x: x.T,
        lambda x: x.reshape(6, -1).T,
        lambda x: x @ x.T @ x,
        lambda x: x[x[:, 0].argsort()],
        lambda x: x[x.argmax(1) % 2],
        lambda x: x.at[0].set(0),
        lambda x: jnp.zeros_like(x).at[x.argmax(1) % 2].add(x),
        lambda x: jnp.pad(x, ((1, 0), (0, 0)))[:-1],
        lambda x: lax.scan(lambda h, row: (h + row,) * 2, jnp.zeros(6), x)[1],
        lambda x: lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, x),
        lambda x: lax.reduce_window(x, 0.0, lax.add, (3, 1), (1, 1), "SAME"),
        lambda x: lax.conv(x.T[None], jnp.ones((6, 6, 3)), (1,), "SAME")[0].T,
        lambda x: abs(jnp.fft.fft2(x)),
        lambda x: x + jax.random.normal(jax.random.key(0), x.shape),
        lambda x: jax.pure_callback(lambda a: a - a.mean(), jax.ShapeDtypeStruct(x.shape, x.dtype), x),
    ],
)
def test_functions_that_dont(function):
    assert not is_proved(function, {}, X)


def test_a_rule_for_a_derivative_may_mix_rows_too():
    @jax.custom_jvp
    def centred_slope(x):
        return x

    centred_slope.defjvp(lambda primals, tangents: (primals[0], tangents[0] - tangents[0].mean()))
    model = jf.Chain(jf.Dense(6, 2), centred_slope)
    assert is_proved(model, model.init(0), X) and not is_proved(model, model.init(0), X, TRAINING)


def test_a_declaration_covers_only_what_has_no_rule_and_only_its_own_class():
    class Picks(jf.Layer):
        mixes_samples = False

        def forward(self, params, x):
            return x[jnp.arange(len(x)), x.argmax(1)]

    class Changed(Picks):
        def forward(self, params, x):
            return super().forward(params, x) + jnp.arange(len(x))

    class Mistaken(Picks):
        mixes_samples = False

        def forward(self, params, x):
            return x - x.mean()

    assert [is_proved(kind(), {}, X) for kind in (Picks, Changed, Mistaken)] == [True, False, False]


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", EXAMPLES)
def test_each_layers_traits_hold(name, training):
    layer = EXAMPLES[name].layer
    x = jax.tree.map(
        lambda a: np.concatenate([a, a[:, ::-1], np.roll(a, 1, 1) // 2 if a.dtype.kind == "i" else a / 2]),
        EXAMPLES[name].x,
    )
    params = layer.init(0, x)
    apply = lambda x: layer.apply(params, x, training=training, key=jax.random.key(0))[0]
    parts = [apply(jax.tree.map(lambda a, rows=rows: a[rows], x)) for rows in (slice(4), slice(4, 6))]
    pairs = zip(*map(jax.tree.leaves, (apply(x), jax.tree.map(lambda *a: np.concatenate(a), *parts))))
    are_apart = all(np.allclose(whole, joined, atol=1e-5) for whole, joined in pairs)
    assert is_proved(layer, params, x, TRAINING if training else INFERENCE) == are_apart

    if not layer.traits.keeps_integers:
        whole_numbers = jax.tree.map(lambda a: (3 * a).astype(int), x)
        assert_close(apply(whole_numbers), apply(jax.tree.map(np.float32, whole_numbers)))
    if layer.traits.stepwise:
        # Whatever the other steps hold, and with the same masks, the first step's output is the same.
        steps = np.stack([x, x[::-1]], 1) if x.ndim == 2 and x.dtype.kind == "f" else x
        changed = np.concatenate([steps[:, :1], steps[::-1, 1:]], 1)
        assert_close(apply(changed)[:, 0], apply(steps)[:, 0])


@pytest.mark.parametrize("name", sorted(set(jf.losses.__all__) - {"label_smoothing"}))
def test_each_losss_traits_hold(name):
    loss, traits = getattr(jf, name), declared(getattr(jf, name))
    p, y, weights = jax.nn.softmax(X.reshape(6, 2, 3)), np.float32(X.reshape(6, 2, 3) > 0), np.arange(6.0)
    y = {SIGNS: 2 * y - 1, CLASSES: y.argmax(-1), SEQUENCES: y.argmax(-1)[:, :1] % 2}.get(traits.labels, y)
    parts = [loss(p[rows], y[rows], weights=weights[rows]) for rows in (slice(4), slice(4, 6))]
    assert traits.is_mean == np.isclose(np.average(parts, weights=[6, 9]), loss(p, y, weights=weights), 1e-5)


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (lambda a, b: jnp.mean((a - b) ** 2), True),
        (lambda a, b: 3 * jnp.sum(abs(a - b)) / len(a) + a[:, 0].mean() - 1, True),
        (lambda a, b: jf.mse(a, b) + 0.1 * jf.mae(a, b), True),
        (lambda a, b: jf.huber_loss(a, b, delta=2), True),
        (lambda a, b: jnp.sum((a - b) ** 2), False),
        (lambda a, b: jnp.sqrt(jf.mse(a, b)), False),
        (lambda a, b: jf.mse(a, b) * jf.mae(a, b), False),
        (lambda a, b: jf.mse(a - a.mean(), b), False),
        (lambda a, b: jnp.sum(a - b) / (len(a) - 1), False),
        (lambda a, b: jf.logitcrossentropy(a, abs(b), axis=0), False),
        (lambda a, b: jnp.max(a - b), False),
    ],
)
def test_a_users_loss_is_a_mean_only_if_it_is(loss, expected):
    a, b = X, X**2
    assert is_mean(loss, signature((a, b)), 4) == expected
    assert np.isclose((2 * loss(a[:4], b[:4]) + loss(a[4:], b[4:])) / 3, loss(a, b), 1e-5) == expected
