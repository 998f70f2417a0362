"""Loaders whose batches are dicts or hold dicts, as PyTorch's give them."""

import collections

import jax
import numpy as np
import pytest
from training_kit import LINE, X, Y, assert_close

import jaxflux as jf

# Both compute what LINE does.
PARTS = jf.Chain(lambda x: jf.vcat(x["a"], *x["b"]), LINE)
INPUTS = {"a": X[:, :1], "b": (X[:, 1:2], X[:, 2:])}
DATA = {
    "one input": (LINE, {"image": X, "label": Y}),
    "several inputs": (PARTS, INPUTS | {"targets": Y}),
    "a dict of inputs": (PARTS, (INPUTS, Y)),
    "a named tuple": (LINE, collections.namedtuple("Sample", "x y")(X, Y)),
}


class Tensor:
    """As much of PyTorch's as jaxflux uses."""

    __torch_function__ = None

    def __init__(self, array):
        self.shape, self._array = array.shape, array

    def is_floating_point(self):
        return True

    def element_size(self):
        return self._array.itemsize

    def numpy(self, *, force):
        return self._array


class Imitation:
    """Tuples become lists, as in PyTorch's loaders, and dicts another mapping, as in Hugging Face's."""

    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return map(self.collated, jf.DataLoader(self.data, 20))

    def collated(self, part):
        if isinstance(part, dict):
            return collections.UserDict({name: self.collated(entry) for name, entry in part.items()})
        if isinstance(part, tuple):
            return getattr(part, "_make", list)(map(self.collated, part))
        return Tensor(part)


def pytorch(data):
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    return torch.utils.data.DataLoader([jax.tree.map(lambda a, n=n: a[n], data) for n in range(len(X))], 20)


def results(model, data):
    start = LINE.init(0) if model is LINE else ({}, LINE.init(0))
    run = jf.train(model, start, jf.mse, data, jf.Descent(0.1), epochs=2, validation=data)
    figures = jf.evaluate(model, run, data, [jf.mae])
    return jax.tree.leaves(run.params), run.history, figures, jf.predict(model, run, data)


@pytest.fixture(scope="module")
def expected():
    return results(LINE, jf.DataLoader((X, Y), 20))


@pytest.mark.parametrize("loader", [Imitation, pytorch])
@pytest.mark.parametrize("model, data", DATA.values(), ids=DATA)
def test_a_loader_trains_evaluates_and_predicts(model, data, loader, expected):
    assert_close(results(model, loader(data)), expected)


def test_tensors_that_numpy_cannot_read_are_converted():
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    x, params = 1 * torch.tensor(X, dtype=torch.bfloat16, requires_grad=True), LINE.init(0)
    expected = LINE(params, x.detach().float().numpy())
    assert_close(jf.predict(LINE, params, iter([{"x": x}])), expected)
    assert_close(jf.predict(LINE, params, x), expected)


def test_our_own_loader_takes_a_dict(expected):
    assert_close(results(LINE, jf.DataLoader({"x": X, "y": Y}, 20)), expected)


def test_a_dict_may_hold_weights():
    params, weights = LINE.init(0), np.arange(len(X)) % 3
    figure = lambda data: jf.evaluate(LINE, params, data, [jf.mse])
    assert figure({"weights": weights, "y": Y, "x": X}) == figure((X, Y, weights)) != figure((X, Y))


@pytest.mark.parametrize("data", [X, (X,), {"image": X}, (X, Y)], ids=["array", "tuple", "dict", "pair"])
def test_predict_needs_no_targets(data):
    assert_close(jf.predict(LINE, LINE.init(0), Imitation(data)), LINE(LINE.init(0), X))


def test_what_is_unclear_is_refused():
    params = LINE.init(0)
    with pytest.raises(TypeError, match=r"one of the keys .*'label'.* but has \['image', 'digit'\]"):
        jf.evaluate(LINE, params, [{"image": X, "digit": Y}], [jf.mse])
    with pytest.raises(TypeError, match=r"the targets \['y', 'label'\]"):
        jf.evaluate(LINE, params, [{"x": X, "y": X, "label": Y}], [jf.mse])
    with pytest.raises(TypeError, match="third entry .* weights, but holds text such as 'a.png'"):
        jf.evaluate(LINE, params, [(X[:1], Y[:1], ("a.png",))], [jf.mse])
    with pytest.raises(ValueError, match="the data is empty"):
        jf.predict(LINE, params, iter([]))
    with pytest.raises(ValueError, match="call predict for each batch"):
        jf.predict(jf.relu, {}, iter([X, Y]))


class Siamese(jf.Composite):
    encoder: jf.Layer

    def compose(self, layers, x):
        return (layers.encoder(x[0]) - layers.encoder(x[1])).sum(-1, keepdims=True)


OTHER, EITHER = X[::-1], jf.Parallel(jf.subtract, x=LINE, y=LINE)
BY_KEYS = jf.Chain(lambda x: x["x"] - x["y"], LINE)


@pytest.mark.parametrize(
    "model, data, x",
    [
        (Siamese(LINE), (X, OTHER), (X, OTHER)),
        (Siamese(LINE), (X, OTHER, Y), (X, OTHER)),
        (BY_KEYS, {"x": X, "y": OTHER, "weights": Y}, {"x": X, "y": OTHER}),
        (EITHER, (X, Y), X),
        (EITHER, ((X, OTHER),), (X, OTHER)),
        (EITHER, ((X, OTHER), Y), (X, OTHER)),
    ],
)
def test_predict_gives_the_model_the_entries_that_it_takes(model, data, x):
    params = model.init(0)
    for loader in jf.DataLoader(data, 20), Imitation(data):
        assert_close(jf.predict(model, params, loader), model(params, x))


@pytest.mark.parametrize(
    "data",
    [(X, OTHER), (X, OTHER, Y), {"x": X, "y": OTHER}, collections.namedtuple("Two", "a b")(X, OTHER)],
)
def test_predict_never_guesses_whether_an_entry_is_an_input(data):
    with pytest.raises(ValueError, match=r"takes batch\[.* as well as .* tuples of one entry"):
        jf.predict(EITHER, EITHER.init(0), Imitation(data))


def test_a_run_that_knows_its_inputs_settles_which_they_are():
    pd = pytest.importorskip("pandas", reason="needs pandas")
    frames = pd.DataFrame(X, columns=list("abc")), pd.DataFrame(OTHER, columns=list("def"))
    run = jf.train(EITHER, EITHER.init(0), jf.mse, (frames, Y), jf.Descent(0.1))
    assert_close(jf.predict(EITHER, run, iter([frames])), EITHER(run.params, (X, OTHER)))


def test_predict_takes_a_list_of_dicts():
    params = LINE.init(0)
    assert_close(jf.predict(LINE, params, list(jf.DataLoader({"x": X, "y": Y}, 20))), LINE(params, X))


@pytest.mark.parametrize(
    "x, message",
    [
        ([{"x": X, "idx": Y}], r"for key in \['x', 'idx'\]}: Dense.* got a dict"),
        ([{"x": X[:1], "name": ["a.png"]}], "the entry 'name' .* text such as 'a.png'"),
        (jf.DataLoader({"x": X[:1], "name": ["a.png"]}), "the entry 'name' .* text such as 'a.png'"),
        ({"x": X, "y": Y}, r"keys \['x', 'y'\] went to the model whole.* only its inputs"),
    ],
)
def test_an_entry_that_is_no_input_is_named(x, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jf.predict(LINE, LINE.init(0), x)
