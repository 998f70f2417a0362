"""Decoding against the whole sequence's outputs, and the sampler against its distribution."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxflux as jf

LENGTH, WIDTH = 6, 8
TOKENS = np.random.default_rng(0).integers(7, size=(2, LENGTH))
ATTENTION = jf.MultiHeadAttention(WIDTH, nheads=2, causal=True, return_weights=False)


def text_model(*layers):
    return jf.Chain(jf.Embedding(7, WIDTH), *layers, jf.Dense(jf.auto, 7))


def random_params(model, x):
    random = np.random.default_rng(1)
    shapes = jax.eval_shape(lambda: model.init(0, x))
    draw = lambda p, trains: (random.normal(0, 0.5, p.shape) if trains else np.full(p.shape, 2)).astype(
        p.dtype
    )
    return jax.tree.map(draw, shapes, jf.trainable(shapes))


def in_pieces(model, params, x, cuts, length):
    pieces = [jax.tree.map(lambda a, i=i, j=j: a[:, i:j], x) for i, j in itertools.pairwise(cuts)]
    y, decoder = jf.decode(model, params, pieces[0], length=length)
    outputs = [y]
    for piece in pieces[1:]:
        y, decoder = decoder.step(piece)
        outputs.append(y)
    return np.concatenate(outputs, 1)


class GPT(jf.Composite):
    embed: jf.Layer
    places: jf.Layer
    blocks: tuple
    first_row: int | None = None

    def compose(self, layers, tokens):
        steps, first = tokens.shape[1], self.first_row
        table = layers.places.params["weight"]
        places = layers.places(jnp.arange(steps)) if first is None else table[first : first + steps]
        x = layers.embed(tokens) + places[None]
        for block in layers.blocks:
            x = x + block(x)
        return x @ layers.embed.params["weight"].T


def gpt(rows, first_row=None):
    block = jf.Chain(jf.LayerNorm(WIDTH), ATTENTION, jf.Dropout(0.5))
    return GPT(jf.Embedding(7, WIDTH), jf.Embedding(rows, WIDTH), (block,), first_row)


def rotary_attention(x):
    angles = jnp.arange(x.shape[1], dtype=jnp.float32)[None, :, None] * np.linspace(1, 0.1, 4)[None, None]
    a, b = jnp.split(x, 2, -1)
    turned = jf.vcat(a * jnp.cos(angles) - b * jnp.sin(angles), a * jnp.sin(angles) + b * jnp.cos(angles))
    return jf.dot_product_attention(turned, turned, x, nheads=2, causal=True)[0]


class Total(jf.Layer):
    def initialstates(self):
        return jnp.ones(4)

    def forward(self, params, inputs):
        return sum(inputs), sum(inputs)


MODELS = {
    "chain": text_model(
        jf.add_positions, jf.SkipConnection(ATTENTION, jf.add), jf.BatchNorm(WIDTH, jf.gelu), ATTENTION
    ),
    "looked-up positions": gpt(LENGTH),
    "all of a table": gpt(LENGTH, first_row=0),
    "part of a table": gpt(LENGTH + 3, first_row=2),
    "rotary": text_model(rotary_attention),
    "recurrent": text_model(jf.LSTM(WIDTH, 4), jf.Recurrence(Total())),
}


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_pieces_give_the_whole_sequences_outputs(model):
    params = random_params(model, TOKENS)
    wanted = jax.jit(model)(params, TOKENS)
    np.testing.assert_allclose(in_pieces(model, params, TOKENS, [0, 3, 4, 5, 6], LENGTH), wanted, atol=2e-5)


@settings(max_examples=3)
@given(
    st.integers(1, 2),
    st.integers(1, 2),
    st.lists(st.integers(1, 3), min_size=1, max_size=2),
    st.integers(0, 2),
)
def test_cached_attention_is_numpys_for_any_cuts(rows, heads, counts, spare):
    layer = jf.MultiHeadAttention(4, nheads=heads, causal=True, return_weights=False)
    q, kv = x = tuple(np.random.default_rng(0).normal(size=(2, rows, sum(counts), 4)))
    params = random_params(layer, x)
    q, k, v = (
        (a @ params[name]["weight"]).reshape(rows, -1, heads, 4 // heads)
        for a, name in zip((q, kv, kv), ("query", "key", "value"))
    )
    shares = np.tril(np.exp(np.einsum("nqhd,nkhd->nhqk", q, k) / np.sqrt(4 // heads)))
    wanted = np.einsum("nhqk,nkhd->nqhd", shares / shares.sum(-1, keepdims=True), v).reshape(kv.shape)
    found = in_pieces(layer, params, x, np.cumsum([0, *counts]), sum(counts) + spare)
    np.testing.assert_allclose(found, wanted @ params["output"]["weight"], atol=1e-5)


def steps_of(x):
    return np.arange(x.shape[1], dtype=np.float32)[None, :, None]


REFUSED = {
    "MultiHeadAttention": jf.MultiHeadAttention(WIDTH, nheads=2, return_weights=False),
    "Conv": jf.Conv((3,), WIDTH, WIDTH, pad=1),
    "GroupNorm": jf.GroupNorm(WIDTH, 2),
    "BatchNorm": jf.BatchNorm(WIDTH, track_stats=False),
    "Bidirectional": jf.Bidirectional(jf.RNN(WIDTH, 2)),
    "mean": lambda x: x - x.mean(1, keepdims=True),
    "cumsum": lambda x: x.cumsum(1),
    "reversed": lambda x: x[:, ::-1],
    "rolled": lambda x: jnp.roll(x, 1, 1),
    "first": lambda x: x + x[:, :1],
    "last": lambda x: x[:, -1],
    "length": lambda x: x / x.shape[1],
    "stretched": lambda x: x + steps_of(x) / x.shape[1],
    "end of a table": lambda x: x + jnp.cumsum(jnp.ones((1, 9, 1)), 1)[:, -x.shape[1] :],
    "end of a table as long": lambda x: x + jnp.cumsum(jnp.ones((1, LENGTH, 1)), 1)[:, -x.shape[1] :],
    "other code": lambda x: jnp.sin(x) if x.shape[1] == LENGTH else jnp.cos(x),
    "limit": lambda x: x / 2 if x.shape[1] > 3 else x,
    "capped": lambda x: x * min(x.shape[1], 4),
    "loop": lambda x: jax.lax.fori_loop(0, 2, lambda _, x: x[:, ::-1], x),
    "merged": lambda x: jnp.sin(x.reshape(-1, WIDTH)).reshape(x.shape),
    "vmap": lambda x: jax.vmap(rotary_attention)(x[None])[0],
    "mask": lambda x: jf.dot_product_attention(x, x, x, mask=jf.make_causal_mask(x).T, causal=True)[0],
    "weights": lambda x: x * jf.dot_product_attention(x, x, x, causal=True)[1].max((1, 2))[..., None],
    "across rows": lambda x: jf.dot_product_attention(*[x.swapaxes(0, 1)] * 3, causal=True)[0].swapaxes(0, 1),
}


@pytest.mark.parametrize("layer", REFUSED.values(), ids=REFUSED)
def test_what_mixes_steps_is_refused_by_name(layer):
    model = text_model(layer)
    name = type(layer).__name__ if isinstance(layer, jf.Layer) else "<lambda>"
    with pytest.raises(ValueError, match=rf"{name} at model\[1\] can't be run a step at a time"):
        jf.decode(model, random_params(model, TOKENS), TOKENS[:, :2], length=LENGTH)


def test_a_single_first_step_must_be_computed_like_the_others():
    for model in gpt(LENGTH), gpt(LENGTH, first_row=0), MODELS["rotary"], MODELS["recurrent"]:
        first = lambda params, model=model: jf.decode(model, params, TOKENS[:, :1], length=LENGTH)[0]
        assert jax.eval_shape(first, random_params(model, TOKENS)).shape == (2, 1, 7)
    for function in lambda x: x if x.shape[1] == 1 else 2 * x, lambda x: x * min(x.shape[1], 2):
        with pytest.raises(ValueError, match=r"model\[0\] can't be run a step at a time"):
            jf.decode(jf.Chain(function), ({},), np.ones((1, 1, 2)), length=LENGTH)


def test_a_recurrent_layer_in_training_mode_is_refused():
    class Noisy(Total):
        def apply(self, params, inputs, *, training=False, key=None):
            return (sum(inputs) + training,) * 2, params

    class Always(jf.Composite):
        inner: jf.Layer

        def compose(self, layers, x):
            return layers.inner(x, training=True)

    with pytest.raises(ValueError, match=r"Recurrence at model\['inner'\] can't be run a step at a time"):
        jf.decode(Always(jf.Recurrence(Noisy())), {"inner": {}}, np.ones((1, 2, 4)), length=3)


def test_a_second_decoder_of_a_composite_compiles_nothing(caplog):
    model = GPT(jf.Embedding(7, 2), jf.Embedding(LENGTH, 2), ())
    params = random_params(model, TOKENS)
    wanted = jax.jit(model)(params, TOKENS)
    with jax.log_compiles():
        for compiles in True, False:
            caplog.clear()
            found = in_pieces(model, params, TOKENS, [0, 2, 4], LENGTH)
            assert ("Compiling" in caplog.text) == compiles
    # Within the caller's own program, it is traced.
    traced = jax.jit(lambda: jf.decode(model, params, TOKENS[:, :4], length=LENGTH)[0])()
    np.testing.assert_allclose([found, traced], [wanted[:, :4]] * 2, atol=1e-5)


def test_a_decoder_is_a_value_that_a_scan_can_carry():
    model = text_model(jf.add_positions, ATTENTION)
    params = random_params(model, TOKENS)
    _, decoder = jf.decode(model, params, TOKENS[:, :2], length=LENGTH - 1)
    _, y = jax.lax.scan(lambda decoder, x: decoder.step(x[:, None])[::-1], decoder, TOKENS.T[2:])
    np.testing.assert_allclose(y[:-1, :, 0].swapaxes(0, 1), model(params, TOKENS)[:, 2:-1], atol=1e-5)
    assert np.isnan(y[-1]).all() and decoder.position == 2
    for x, problem in [
        (TOKENS[:, 2:], "6 steps don't fit in a cache of length=5"),
        (TOKENS[:1, :1], r"like those of the first call, int32 \(2, 1\)"),
        (TOKENS[:, 0], r"x\[:, None\]"),
        (TOKENS[:, :1] + 7, "takes indices from 0 to 6"),
        (jf.Padded(TOKENS, [1, 2]), "Padded"),
    ]:
        with pytest.raises((TypeError, ValueError), match=problem):
            decoder.step(x)


def test_greedy_text_is_that_of_recomputing():
    model = gpt(LENGTH)
    params = random_params(model, TOKENS)
    text = np.hstack([TOKENS[:, :2], jf.generate(model, params, TOKENS[:, :2], LENGTH - 1, temperature=0)])
    assert (jax.jit(model)(params, text[:, :-1]).argmax(-1)[:, 1:] == text[:, 2:]).all()
    with pytest.raises(FloatingPointError, match="after 7 tokens.*table of positions"):
        jf.generate(model, params, TOKENS[:, :2], LENGTH, temperature=0)


@pytest.mark.parametrize(("temperature", "top_k", "ending"), [(1.0, None, jf.softmax), (0.5, 2, jf.identity)])
def test_tokens_follow_the_distribution(temperature, top_k, ending):
    logits = np.array([0.0, 1.0, -1.0, 0.5])
    model, params = jf.Chain(jf.Embedding(4, 4), ending), ({"weight": np.tile(logits, (4, 1))}, {})
    draw = lambda key: jf.generate(
        model, params, [[0]] * 100, 100, key=key, temperature=temperature, top_k=top_k
    )
    shares = np.exp(logits / temperature) * (logits >= np.sort(logits)[-(top_k or 4)])
    shares /= shares.sum()
    tokens = draw(0)
    pairs = np.bincount(4 * tokens[:, :-1].ravel() + tokens[:, 1:].ravel(), minlength=16) / 9900
    np.testing.assert_allclose(pairs.reshape(4, 4), np.outer(shares, shares), atol=0.02)
    assert (tokens == draw(0)).all() and (tokens != draw(1)).any()


def test_an_ensemble_is_drawn_from_by_its_mean_probabilities():
    member = lambda share: ({"weight": np.log([[1 - share, share]] * 2)}, {})
    model = jf.Ensemble(jf.Chain(jf.Embedding(2, 2), jf.softmax), 2)
    tokens = jf.generate(model, (member(0.02), member(0.18)), np.zeros((4000, 1), int), 1, key=0)
    assert tokens.mean() == pytest.approx(0.1, abs=0.02)


def test_generate_says_that_it_cannot_be_transformed():
    draw = lambda key: jf.generate(jf.Embedding(4, 4), {"weight": np.eye(4)}, [[0]], 1, key=key)
    with pytest.raises(TypeError, match="repeat the prompt"):
        jax.vmap(draw)(jax.random.split(jax.random.key(0)))


def test_a_changed_global_is_seen():
    model = jf.Chain(jf.Embedding(4, 4), lambda x: x @ np.roll(np.eye(4, dtype=np.float32), shift, 1))
    for shift in 1, 2:
        found = jf.generate(model, ({"weight": np.eye(4)}, {}), [[0]], 2, temperature=0)
        assert found.tolist() == [[shift, 2 * shift % 4]]


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"key": None}, "pass key="),
        ({"temperature": -1}, "temperature must"),
        ({"top_k": 0}, "top_k must"),
        ({"count": 0}, "count must"),
        ({"prompt": [1, 2]}, r"x\[None\]"),
        ({"prompt": np.ones((1, 2, 4))}, "integer tokens"),
        ({"model": jf.Chain(jf.Embedding(4, 4), lambda x: x[..., 0])}, "must give scores"),
        ({"model": jf.Chain(jf.Embedding(4, 4), lambda x: 0.9 * jf.softmax(x) + 0.025)}, "or probabilities"),
    ],
)
def test_generate_names_what_is_wrong(change, problem):
    model = jf.Chain(jf.Embedding(4, 4), jf.identity)
    arguments = {"model": model, "params": ({"weight": np.eye(4)}, {}), "prompt": [[1]], "count": 2, "key": 0}
    with pytest.raises(ValueError, match=problem):
        jf.generate(**arguments | change)
