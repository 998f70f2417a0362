import collections
import dataclasses
import functools
import json
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from layer_examples import EXAMPLES

import jaxflux as jf
from jaxflux import Run

MODEL = jf.Chain(jf.Dense(2, 3, jf.relu), jf.BatchNorm(3), jf.softmax)


def ones_for(model, example=None):
    shapes = jax.eval_shape(lambda key: model.init(key, example), 0)
    return jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), shapes)


PARAMS = ones_for(MODEL)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.safetensors"


def bits(leaf):
    if not hasattr(leaf, "dtype"):
        return repr(leaf)
    is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return str(leaf.dtype), leaf.shape, np.asarray(jax.random.key_data(leaf) if is_key else leaf).tobytes()


def assert_identical(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert list(map(bits, jax.tree.leaves(actual))) == list(map(bits, jax.tree.leaves(expected)))


def rewrite(path, **changes):
    with safetensors.safe_open(path, "numpy") as file:
        header = file.metadata()
    safetensors.numpy.save_file(safetensors.numpy.load_file(path), path, header | changes)


@pytest.mark.parametrize("name", EXAMPLES)
def test_every_layer_comes_back_equal_and_refuses_other_shapes(name, path):
    example = EXAMPLES[name]
    model = example.automatic or example.layer
    params = ones_for(example.layer, example.x)
    jf.save(path, model, params)
    loaded, loaded_params = jf.load(path)
    assert loaded == model
    assert_identical(loaded_params, params)
    with pytest.raises(ValueError, match="don't fit"):
        jf.save(path, model, jax.tree.map(lambda x: x[None], params) or {"extra": np.ones(1)})


def test_names_partials_and_settings_come_back(path):
    model = jf.Chain(
        z=jf.Dense(2, 2, functools.partial(jf.leakyrelu, negative_slope=0.2), init=jf.glorot_normal(gain=2)),
        a=jf.Dense(2, 2, init=jf.truncated_normal(hi=np.inf), bias=False),
        args=functools.partial(jf.softmax, axis=(0, 1)),
    )
    jf.save(path, model, ones_for(model))
    assert jf.load(path)[0] == model
    assert jf.load(str(path), model)[0] is model


def test_a_whole_run_comes_back_bit_for_bit(path):
    optimizer = optax.chain(
        optax.masked(jf.OptimiserChain(jf.AccumGrad(2), jf.AMSGrad()), jf.trainable(PARAMS)),
        optax.inject_hyperparams(optax.sgd)(optax.constant_schedule(0.1)),
        optax.lbfgs(),
    )
    random = np.random.default_rng(0)
    run = Run(
        params=jax.tree.map(lambda x: random.normal(size=x.shape).astype(jnp.bfloat16), PARAMS),
        opt_state=(jax.jit(optimizer.init)(PARAMS), jax.random.key(3), jax.random.key(4, impl="rbg")),
        epoch=10**6,
        step=2**40,
        history={"loss": random.random(10**6), "val_a/b": np.float32([np.nan, -0.0]), "none": np.zeros(0)},
        best_params=PARAMS,
        cursor={"seed": np.array(2**40), "key": np.uint32([1, 2])},
        diverged=True,
    )
    jf.save(path, MODEL, run)
    model, loaded = jf.load(path)
    assert model == MODEL
    assert_identical(loaded, run)
    assert list(loaded.history) == list(run.history)
    on_device = jax.tree.leaves((loaded.params, loaded.opt_state, loaded.best_params))
    assert all(isinstance(leaf, jax.Array) for leaf in on_device if hasattr(leaf, "dtype"))
    assert {type(leaf) for leaf in jax.tree.leaves((loaded.history, loaded.cursor))} == {np.ndarray}
    jf.save(path, None, dataclasses.replace(run, best_params=None, history={}))
    assert_identical(jf.load(path), (None, dataclasses.replace(run, best_params=None, history={})))


DTYPES = ["bool", "uint8", "int32", "int64", "float16", "float32", "float64", "complex64", "complex128"]
ARRAYS = arrays.arrays(st.sampled_from(DTYPES), arrays.array_shapes(min_dims=0, min_side=0, max_side=3))
TREES = st.recursive(
    ARRAYS | ARRAYS.map(np.transpose) | st.none() | st.floats() | st.integers() | st.text(max_size=3),
    lambda trees: (
        st.lists(trees, max_size=3)
        | st.lists(trees, max_size=3).map(tuple)
        | st.dictionaries(st.text("a/0'", max_size=2), trees, max_size=3)
        | st.dictionaries(st.integers(0, 3), trees, max_size=3).map(collections.OrderedDict)
    ),
)


@given(trees=st.tuples(TREES, TREES, TREES))
def test_any_tree_comes_back(trees, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / "tree.safetensors"
    jf.save(path, None, trees)
    assert_identical(jf.load(path), (None, trees))


def test_awkward_arrays(path):
    grid = np.arange(12, dtype=np.float32).reshape(3, 4)
    tree = {"a/b": grid.T, "a": {"b": grid[::2, ::-1]}, "c": np.broadcast_to(grid[0], (2, 4))}
    tree |= {"wide": np.float64(0.1), "tiny": grid.astype(jnp.float8_e4m3fn), "complex": np.complex64(1j)}
    jf.save(path, None, tree | {"swapped": grid.astype(">f4")})
    assert_identical(jf.load(path)[1], tree | {"swapped": grid})
    with jax.enable_x64():
        wide = jf.load(path)[1]["wide"]
        assert isinstance(wide, jax.Array) and float(wide) == 0.1


def test_an_unknown_named_tuple_keeps_its_name_and_fields(path):
    class Mine(NamedTuple):
        count: int
        total: float

    jf.save(path, None, Mine(1, 2.5))
    first, second = jf.load(path)[1], jf.load(path)[1]
    assert repr(first) == "Mine(count=1, total=2.5)"
    assert type(first) is type(second)


class Shift(jf.Layer):
    width: int

    def setup(self, key, x):
        return {"offset": jnp.zeros((self.width, x.shape[-1]))}


def test_a_model_with_code_of_its_own_is_passed_in_and_checked(path):
    model = jf.Chain(jf.Dense(2, 3, jnp.sin), Shift(1), lambda x: x)
    params = (PARAMS[0], {"offset": np.ones((1, 3), np.float32)}, {})
    jf.save(path, model, params)
    with pytest.raises(ValueError, match=r"net.safetensors holds a model with sin.*jf.load\(path, model\)"):
        jf.load(path)
    assert_identical(jf.load(path, jf.Chain(model[0], Shift(1), lambda y: y))[1], params)
    with pytest.raises(ValueError, match=r"file has Shift\(1\) where the model has Shift\(2\)"):
        jf.load(path, jf.Chain(model[0], Shift(2), model[2]))
    with pytest.raises(ValueError, match=r"Dense\(2, 3, sin\) where the model has Dense\(2, 3, cos\)"):
        jf.load(path, jf.Chain(jf.Dense(2, 3, jnp.cos), Shift(1), model[2]))


def test_another_models_file_is_refused_with_the_shapes(path):
    other = jf.Chain(jf.Dense(5, 3, jf.relu), jf.BatchNorm(3), jf.softmax)
    for model in (MODEL, None):
        jf.save(path, model, PARAMS)
        with pytest.raises(ValueError, match=r"net.safetensors.*\[0\]\['weight'\] is \(2, 3\).* \(5, 3\)"):
            jf.load(path, other)


def test_the_order_of_named_layers_matters(path):
    model = jf.Chain(a=jf.Dense(2, 2), b=jf.Dense(2, 2))
    jf.save(path, model, ones_for(model))
    with pytest.raises(ValueError, match="the file has Chain"):
        jf.load(path, jf.Chain(b=jf.Dense(2, 2), a=jf.Dense(2, 2)))


@pytest.mark.parametrize(
    ("model", "params", "message"),
    [
        (jf.Dense(jf.auto, 4), PARAMS[0], r"is \(2, 3\), but should be \(auto, 4\)"),
        (jf.Dense(2, 3, bias=False), PARAMS[0], r"'bias'\] is \(3,\), but should be absent"),
        (MODEL, PARAMS[:2], r"entries \[0, 1\], but the layers are \[0, 1, 2\]"),
        (jf.Chain(Shift(1), jf.Dense(2, 4)), ({}, PARAMS[0]), r"params\[1\]\['weight'\] is \(2, 3\)"),
        (jf.Dense(2, 4), Run(PARAMS[0], ()), "don't fit"),
        (PARAMS, MODEL, "takes a path, the model"),
        (None, {"a": [print]}, "builtin_function_or_method at params/a/0"),
        (None, {"a": np.array(["text"])}, "not numbers"),
    ],
)
def test_what_does_not_fit_is_refused_before_anything_is_written(model, params, message, path):
    with pytest.raises((TypeError, ValueError), match=message):
        jf.save(path, model, params)
    assert list(path.parent.iterdir()) == []


@pytest.mark.parametrize(
    "activation",
    [
        *({"name": name} for name in ["save", "train", "summary", "Dense", "print", "__class__"]),
        {"call": "save", "args": ["written", None, 1], "kwargs": {}},
        {"call": "ones32", "args": [0, 1], "kwargs": {}},
        {"call": "partial", "args": [{"name": "save"}, "written", None], "kwargs": {}},
    ],
)
def test_a_file_can_name_nothing_but_layers_and_their_functions(activation, path, monkeypatch):
    monkeypatch.chdir(path.parent)
    jf.save(path, MODEL[0], PARAMS[0])
    rewrite(path, model=json.dumps({"call": "Dense", "args": [2, 3, activation], "kwargs": {}}))
    with pytest.raises(ValueError, match="net.safetensors"):
        jf.load(path)
    assert list(path.parent.iterdir()) == [path]


def test_a_named_tuples_module_is_never_imported(path, capsys):
    jf.save(path, None, ())
    rewrite(path, tree=json.dumps({"namedtuple": "s", "module": "this", "fields": {"a": 1}}))
    assert jf.load(path)[1].a == 1
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-4]), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:40]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: path.write_text("x,y\n1,2\n3,4\n"), "not a safetensors file"),
        (lambda path: safetensors.numpy.save_file({"w": np.ones(2)}, path), "jf.save didn't write it"),
        (lambda path: rewrite(path, version="3"), "version 3.*upgrade"),
        (lambda path: rewrite(path, tree="{"), "damaged"),
        (lambda path: rewrite(path, tree='{"array": "lost"}'), "damaged.*lost"),
        (lambda path: rewrite(path, model="3"), "damaged"),
        (lambda path: path.unlink(), ""),
    ],
)
def test_a_bad_file_is_named(damage, message, path):
    jf.save(path, MODEL, PARAMS)
    damage(path)
    with pytest.raises((ValueError, FileNotFoundError), match=f"net.safetensors.*{message}"):
        jf.load(path)


def test_loaded_arrays_outlive_their_file(path):
    jf.save(path, MODEL, PARAMS)
    params = jf.load(path)[1]
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert_identical(params, PARAMS)


def test_orbax_takes_our_trees_as_they_are(tmp_path):
    orbax = pytest.importorskip("orbax.checkpoint")
    model = jf.Chain(jf.Parallel(jf.add, main=MODEL, shortcut=jf.Dense(2, 3)), jf.Dropout(0.1), jf.tanh)
    params = model.init(0)
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "orbax", params)
        checkpointer.wait_until_finished()
        assert_identical(checkpointer.restore(tmp_path / "orbax", model.init(1)), params)
