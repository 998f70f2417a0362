"""Replacing, slicing and reading the layers of a model, and routing inputs to them by name."""

import functools
import operator

import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from exported import Case, random_params
from hypothesis import given, settings

import jaxflux as jf

X = np.random.default_rng(0).normal(size=(5, 2)).astype(np.float32)
# The names are not in the order in which JAX sorts a dict.
MODEL = jf.Chain(
    stem=jf.Dense(2, 3),
    body=jf.SkipConnection(jf.Chain(jf.Dense(3, 4), jf.tanh, jf.Dense(jf.auto, 3)), jf.add),
    head=jf.Dense(3, 7),
)
PARAMS = random_params(MODEL, X)
SQUARE, NEW = jf.Dense(2, 2), jf.Dense(jf.auto, 2, bias=False)
close = functools.partial(np.testing.assert_allclose, atol=1e-5)


def affine(params, x):
    return x @ np.asarray(params["weight"]) + np.asarray(params.get("bias", 0))


def at(tree, path):
    return functools.reduce(operator.getitem, path, tree)


STEM = affine(PARAMS["stem"], X)
HIDDEN = np.tanh(affine(PARAMS["body"]["layers"][0], STEM))
BODY = affine(PARAMS["body"]["layers"][2], HIDDEN) + STEM


class Pair(jf.Layer):
    first: jf.Layer
    second: jf.Layer

    def children(self):
        return {"first": self.first, "second": self.second}

    def setup(self, key, x):
        return {name: layer.init(key, x) for name, layer in self.children().items()}

    def forward(self, params, x):
        return self.first(params["first"], x) + self.second(params["second"], x)


def test_a_new_head_is_sized_seeded_and_the_only_change():
    model, run = jf.replace_layer(MODEL, jf.Run(PARAMS, None), -1, NEW, X, seed=3)
    params = run.params
    assert model == jf.Chain(stem=MODEL["stem"], body=MODEL["body"], head=NEW)
    assert params["stem"] is PARAMS["stem"] and params["body"] is PARAMS["body"]
    assert PARAMS["head"]["weight"].shape == (3, 7)
    close(params["head"]["weight"], model.init(3, X)["head"]["weight"])
    close(model(params, X), affine(params["head"], BODY))
    _, short = jf.replace_layer(MODEL, jf.bf16(PARAMS), "head", NEW, X)
    assert short["head"]["weight"].dtype == jnp.bfloat16


# Each builds a model round a layer, beside an equal one that must stay, and gives the key of its place.
HOLDERS = [
    (lambda layer: jf.Chain(SQUARE, layer, jf.relu), 1),
    (lambda layer: jf.Parallel(jf.add, z=SQUARE, a=layer), "a"),
    (lambda layer: jf.Parallel(layer, SQUARE), 1),
    (lambda layer: jf.Maxout(layer, SQUARE), 0),
    (lambda layer: jf.SkipConnection(layer, jf.add), "layers"),
    (lambda layer: Pair(SQUARE, layer), "second"),
]


@settings(max_examples=6)
@given(st.permutations(HOLDERS), st.integers(1, len(HOLDERS)))
def test_replacing_gives_the_model_that_one_would_have_built(holders, depth):
    builders, path = zip(*holders[:depth])
    built = lambda layer: functools.reduce(lambda inner, build: build(inner), builders[::-1], layer)
    before = random_params(built(SQUARE), X)
    model, params = jf.replace_layer(built(SQUARE), before, path, NEW, X)
    assert model == built(NEW)
    assert jax.tree.map(np.shape, at(params, path)) == {"weight": (2, 2)}
    ids = lambda tree: set(map(id, jax.tree.leaves(tree)))
    assert ids(params) - ids(at(params, path)) == ids(before) - ids(at(before, path))
    assert jax.tree.structure(params) == jax.tree.structure(jax.eval_shape(lambda: model.init(0, X)))


def test_a_function_a_direction_and_a_normed_weight_can_be_replaced():
    model, params = jf.replace_layer(MODEL, PARAMS, ("body", 0), jf.identity, X)
    assert model["body"] == jf.SkipConnection(jf.identity, jf.add)
    close(model(params, X), affine(PARAMS["head"], 2 * STEM))
    both = jf.Bidirectional(jf.RNN(2, 1))
    model, _ = jf.replace_layer(both, random_params(both, X), "forward", jf.RNN(2, 3), X)
    assert model == jf.Bidirectional(jf.RNN(2, 3), jf.RNN(2, 1))
    normed = jf.WeightNorm(SQUARE)
    model, params = jf.replace_layer(normed, random_params(normed, X), 0, jf.Dense(2, 3, init=jf.ones32), X)
    close(model(params, X), X @ np.ones((2, 3)))


@pytest.mark.parametrize(
    "model, path, layer, error, message",
    [
        (MODEL, "stem", NEW, jf.SizeError, r"Dense\(3, 4\) at model\['body'\]\['layers'\]\[0\] expects 3"),
        (MODEL, (1, 0, 0), NEW, jf.SizeError, r"(?s)\[2\] expects 4 .* new layer at model\['body'\]"),
        (MODEL, "haed", NEW, KeyError, "no layer 'haed': its layers are .'stem', 'body', 'head'."),
        (MODEL, ("head", 0), NEW, KeyError, r"Dense\(3, 7\), which holds no layers"),
        (MODEL, ["head"], NEW, TypeError, "a name, a position or a tuple"),
        (jf.Ensemble(SQUARE, 2), 0, NEW, TypeError, "all one model"),
        (jf.Parallel(SQUARE, SQUARE), 1, jf.relu, TypeError, "can't take relu as its 1"),
        (jf.Bidirectional(jf.RNN(2, 1)), "backward", NEW, TypeError, "takes a recurrent layer"),
    ],
)
def test_a_replacement_that_cannot_work_is_refused(model, path, layer, error, message):
    with pytest.raises(error, match=message):
        jf.replace_layer(model, random_params(model, X), path, layer, X)


def test_another_models_parameters_are_refused():
    with pytest.raises(ValueError, match=r"don't fit the model: params has the entries \['stem'\]"):
        jf.replace_layer(MODEL, {"stem": PARAMS["stem"]}, "head", NEW, X)


def test_a_chain_is_sliced_by_name():
    front, front_params = MODEL.slice(PARAMS, stop="head")
    assert front == MODEL[:"head"] == MODEL[:2] and MODEL["body":-1] == jf.Chain(body=MODEL["body"])
    close(front(front_params, X), BODY)
    back, run = MODEL.slice(jf.Run(PARAMS, None), "head")
    back_params = run.params
    close(back(back_params, BODY), affine(PARAMS["head"], BODY))
    with pytest.raises(KeyError, match="no layer is named 'neck'"):
        MODEL.slice(PARAMS, "neck")
    with pytest.raises(jf.SizeError, match="another model's"):
        MODEL.slice(back_params, "head")


def test_nested_activations_are_read_by_path():
    outputs = jax.jit(lambda x: jf.activations(MODEL, PARAMS, x, ("body", "layers", -2), "stem", 1))(X)
    for got, wanted in zip(outputs, [HIDDEN, STEM, BODY], strict=True):
        close(got, wanted)
    hidden = Pair(SQUARE, SQUARE)
    with pytest.raises(TypeError, match=r"model\['first'\] is hidden, because Pair calls its layers itself"):
        jf.activations(hidden, random_params(hidden, X), X, "first")


TOWERS = jf.Parallel(jf.vcat, word=jf.Embedding(4, 1), size=jf.Chain(lambda x: x / 2, jf.Dense(2, 1)))
INPUTS = {"size": X, "word": np.array([3, 0, 1, 1, 2], np.int32)}


def test_a_dict_of_inputs_is_routed_by_name(tmp_path):
    case = Case(TOWERS, INPUTS)
    params = case.arguments[1]
    wanted = np.hstack([params["word"]["weight"][INPUTS["word"]], affine(params["size"][1], X / 2)])
    close(TOWERS(params, INPUTS), wanted)
    close(case.in_onnx(tmp_path), wanted)
    run = jf.train(TOWERS, params, jf.mse, (INPUTS, X), jf.Descent())
    close(run.history["loss"], [np.mean((wanted - X) ** 2)])
    with pytest.raises(jf.SizeError, match=r"keys \['word', 'size'\], but got \['size', 'wrod'\]"):
        TOWERS(params, {"size": X, "wrod": INPUTS["word"]})
    with pytest.raises(jf.SizeError, match=r"at model\['word'\]"):
        TOWERS(params, INPUTS | {"word": np.arange(5)})


def test_a_routed_branch_may_have_named_branches_of_its_own():
    inner = jf.Parallel(jf.subtract, p=jf.relu, q=jf.tanh)
    model = jf.Parallel(jf.add, a=inner, b=inner)
    wanted = np.maximum(X, 0) - np.tanh(X) + np.maximum(-X, 0) - np.tanh(2 * X)
    close(model(model.init(0), {"a": X, "b": {"p": -X, "q": 2 * X}}), wanted)


def test_a_branch_that_begins_with_identity_gets_its_entry():
    x = {"a": X, "b": -X}
    close(jf.Parallel(jf.vcat, b=jf.identity, a=jf.identity)({"a": {}, "b": {}}, x), np.hstack([-X, X]))
    model = jf.Parallel(jf.add, a=jf.Chain(jf.identity, lambda x: 3 * x), b=lambda x: x)
    close(model(model.init(0), x), 2 * X)
    with pytest.raises(TypeError, match="begin one with jf.identity"):
        jf.Parallel(jf.add, a=lambda x: x / 2, b=lambda x: x / 2).init(0, x)


def test_branches_that_all_pick_for_themselves_get_the_whole_dict():
    model = jf.Parallel(jf.subtract, a=jf.Chain(operator.itemgetter("b"), jf.relu), b=lambda d: d["a"])
    for x in {"a": X, "b": -X}, {"a": X, "b": -X, "c": X}:
        close(model(model.init(0), x), np.maximum(-X, 0) - X)
