import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxflux as jf

ENCODINGS = [
    lambda y: y,
    lambda y: y[:, None].astype(np.float32),
    lambda y: np.eye(6)[y],
    lambda y: [f"class {label}" for label in y],
    lambda y: pd.Series(y.astype(str), index=np.arange(len(y))[::-1]),
]


@pytest.mark.parametrize("encode", ENCODINGS)
@given(st.lists(st.integers(5, 40), min_size=1, max_size=6), st.floats(0.15, 0.85), st.integers(0, 99))
def test_every_row_lands_once_and_every_class_has_its_share(encode, counts, share, seed):
    y = np.random.default_rng(seed).permutation(np.repeat(np.arange(len(counts)), counts))
    rows = np.arange(len(y))
    (train_rows, _), (test_rows, test_y) = jf.datasets.split((rows, encode(y)), share, seed=seed)
    assert sorted([*train_rows, *test_rows]) == rows.tolist()
    assert len(test_rows) == round(share * len(y))
    np.testing.assert_array_equal(test_y, encode(y[test_rows]))
    due = np.array(counts) * len(test_rows) / len(y)
    assert (abs(np.bincount(y[test_rows], minlength=len(counts)) - due) < 1).all()


def test_the_seed_decides_and_every_row_has_the_same_chance():
    data = np.arange(20), np.linspace(0, 1, 20)
    picks = [tuple(sorted(jf.datasets.split(data, 5, seed=seed)[1][0])) for seed in [0, *range(400)]]
    assert picks[0] == picks[1]
    assert len(set(picks)) > 380
    np.testing.assert_allclose(np.bincount(np.ravel(picks)) / len(picks), 0.25, atol=0.08)


def test_other_groups_can_be_balanced_in_any_structure():
    frame = pd.DataFrame({"site": ["a"] * 8 + ["b"] * 4, "row": range(12)})
    _, ((part, rows), extra) = jf.datasets.split(
        ((frame, np.arange(12)), {"w": np.arange(12)}), 3, stratify=frame.site
    )
    assert sorted(part.site) == ["a", "a", "b"]
    assert part.row.tolist() == rows.tolist() == extra["w"].tolist()


def test_a_dataset_keeps_its_names_and_acts_as_a_tuple():
    data = jf.datasets.Dataset((np.eye(4), np.array([0, 0, 1, 1])), ["a", "b"], list("wxyz"))
    for part in (*jf.datasets.split(data, 0.5), pickle.loads(pickle.dumps(data))):
        assert (part.classes, part.features) == (data.classes, data.features)
    assert jax.tree.map(np.shape, data) == ((4, 4), (4,))


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ((np.zeros(10), np.zeros(9)), {}, r"same number of rows.*\[10, 9\]"),
        (np.zeros(10), {"test": 1.0}, "between 0 and 1"),
        (np.zeros(10), {"test": 10}, "a part is empty"),
        (np.zeros(2), {"test": 0.1}, "a part is empty"),
        (np.zeros(10), {"stratify": [0, 1]}, "each of the 10 rows"),
    ],
)
def test_bad_input_is_named(data, options, message):
    with pytest.raises(ValueError, match=message):
        jf.datasets.split(data, **options)


def test_the_parts_go_straight_into_training():
    x = np.linspace(-1, 1, 20, dtype=np.float32)[:, None]
    training, test = jf.datasets.split(jf.datasets.Dataset((x, 2 * x + 1)), 4)
    model, batches = jf.Dense(1, 1), jf.DataLoader(training, batch_size=8, shuffle=True)
    run = jf.train(model, model.init(0), jf.mse, batches, jf.Descent(0.3), epochs=50, validation=test)
    assert run.history["val_loss"][-1] < 1e-6


def test_a_split_in_time_order_tests_on_the_last_rows():
    (x, y), (x_test, y_test) = jf.datasets.split((np.arange(10), np.arange(10) % 2), 0.3, shuffle=False)
    assert (x.tolist(), x_test.tolist(), y_test.tolist()) == (list(range(7)), [7, 8, 9], [1, 0, 1])


def test_a_frame_is_balanced_by_a_column_s_name():
    frame = pd.DataFrame({"c": ["a"] * 90 + ["b"] * 10})
    assert jf.datasets.split(frame, 0.2, stratify="c")[1]["c"].value_counts().tolist() == [18, 2]
