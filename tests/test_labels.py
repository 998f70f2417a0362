import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxflux as jf

LABELS = st.lists(
    st.integers(-5, 5) | st.text("ab1", max_size=2) | st.none() | st.tuples(st.integers(0, 2), st.booleans()),
    min_size=1,
    max_size=6,
    unique=True,
)


@given(LABELS, st.lists(st.integers(0, 99), max_size=8))
def test_onecold_undoes_onehotbatch(labels, draws):
    positions = [draw % len(labels) for draw in draws]
    values = [labels[position] for position in positions]
    rows = jf.onehotbatch(values, labels)
    assert rows.dtype == np.float32
    np.testing.assert_array_equal(rows, np.eye(len(labels))[positions])
    assert jf.onecold(rows, labels).tolist() == values


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        (np.array([False, True]), [True, False]),
        (jnp.array([7, 3]), np.array([3, 7])),
        (np.array([1.0, 0.0]), range(2)),
        (np.array([0.2, 0.1], np.float32), [0.1, 0.2]),
        (pd.Series(["b", "a"], index=[5, 9], dtype="category"), pd.Index(["a", "b"])),
        ("ba", "ab"),
        (iter([1, 0]), jnp.arange(2)),
        ([1, "1"], ["1", 1]),
    ],
)
def test_values_and_labels_of_any_kind(values, labels):
    assert jf.onehotbatch(values, labels).tolist() == [[0, 1], [1, 0]]


def test_values_of_any_rank_and_number():
    values = np.random.default_rng(0).integers(0, 3, (1000, 500, 2))
    np.testing.assert_array_equal(jf.onehotbatch(values, range(3)), values[..., None] == np.arange(3))
    assert jf.onehot((1, 2), [(0, 0), (1, 2)]).tolist() == [0, 1]
    assert jf.onehot(jnp.int32(5), [0, 1], default=0).tolist() == [1, 0]
    assert jf.onecold([0.1, 0.9], ["a", "b"]) == "b"


def test_under_jit():
    @jax.jit
    def encode(values):
        rows = jf.onehotbatch(values, [4, 2], default=2)
        return jf.onehotbatch(values, [4, 2]), rows, jf.onecold(rows)

    strict, lenient, classes = encode(np.array([4, 2, 9]))
    np.testing.assert_array_equal(strict, [[1, 0], [0, 1], [np.nan, np.nan]])
    np.testing.assert_array_equal(lenient, [[1, 0], [0, 1], [0, 1]])
    assert classes.tolist() == [0, 1, 1]


SCORES = np.array([[0.1, 0.7, 0.2], [0.5, 0.2, 0.3], [0.1, 0.1, 0.8], [0.6, 0.3, 0.1]], np.float32)
CLASSES = np.array([1, 0, 2, 2])


@pytest.mark.parametrize(
    ("prediction", "target", "options", "expected"),
    [
        (SCORES, CLASSES, {}, 0.75),
        (SCORES, CLASSES.astype(np.float64), {}, 0.75),
        (SCORES, np.eye(3, dtype=bool)[CLASSES], {}, 0.75),
        (SCORES, np.eye(3)[CLASSES] * 0.7 + 0.1, {}, 0.75),
        (SCORES, CLASSES, {"weights": np.array([1, 1, 1, 3])}, 0.5),
        (
            SCORES.reshape(2, 2, 3),
            np.array([[1, 1], [2, -1]]),
            {"weights": np.array([[1, 1], [1, 0]])},
            2 / 3,
        ),
        (SCORES[:, :1], np.array([0, 0, 1, 1]), {}, 0.75),
        (SCORES[:, 0], np.array([[0], [0], [1], [1]]), {}, 0.75),
        (SCORES[:, :1] - 0.4, np.array([[False], [True], [False], [True]]), {"threshold": 0}, 1),
        (np.full((4, 3), np.nan), np.zeros(4, int), {}, 0),
    ],
)
def test_accuracy(prediction, target, options, expected):
    assert jf.accuracy(prediction, target, **options) == pytest.approx(expected)
    assert jax.jit(jf.accuracy)(prediction, target, **options) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("prediction", "target", "message"),
    [
        (SCORES, np.array([1, 0, 3, 2]), "class 3 at index 2"),
        (SCORES[:, 0], CLASSES, "got 2 at index 2"),
        (SCORES, np.ones((4, 3)), "sums to 3"),
    ],
)
def test_a_bad_target_is_an_error_or_nan_when_traced(prediction, target, message):
    with pytest.raises(ValueError, match=message):
        jf.accuracy(prediction, target)
    assert np.isnan(jax.jit(jf.accuracy)(prediction, target))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jf.onehotbatch([3, 10], range(10)), "value 10 at index 1"),
        (lambda: jf.onehotbatch([np.nan], [0, 1]), "value nan"),
        (lambda: jf.onehotbatch([1], [1, 2, 1]), "label 1 is listed more than once"),
        (lambda: jf.onehotbatch([1], [1, 2], default=3), "default 3"),
        (lambda: jf.onehotbatch(["a"], {"a", "b"}), "sorted"),
        (lambda: jf.onehotbatch([1], 10), r"range\(10\)"),
        (lambda: jf.onehot([1, 2], [1, 2]), "onehotbatch"),
        (lambda: jf.onecold(SCORES, "abcd"), "4 labels for 3 classes"),
        (lambda: jf.onecold([[0, 1], [np.nan, 1]]), "nan at index 1, 0"),
        (lambda: jf.accuracy(SCORES, CLASSES[:, None]), r"\(4, 3\).*\(4, 1\).*reshape\(4,\)"),
        (lambda: jf.accuracy(SCORES, CLASSES[:3]), r"\(4, 3\).*\(3,\)"),
        (lambda: jf.accuracy(SCORES, SCORES.T), "transpose"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("count", [41, 330])
def test_a_perfect_accuracy_is_exactly_one(count):
    ones = np.ones(count)
    assert jf.accuracy(ones, ones) == jax.jit(jf.accuracy)(ones, ones) == 1
    assert jax.jit(jf.accuracy)(ones, ones, weights=ones) == 1
    assert (jax.jit(jax.vmap(jf.accuracy))(ones[None], ones[None]) == 1).all()
