"""The layers that are fitted to a table, against NumPy and pandas."""

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxflux as jf

TABLE = pd.DataFrame(
    {
        "gap (µm)": [1e-6, 2e-6, None, 5e-6],
        "metal": ["steel", "brass", None, "steel"],
        "poles": pd.Categorical([2, 6, 2, 4]),
        "same": 1e9,
    }
)


@given(st.integers(-25, 25), st.floats(-100, 100), st.booleans())
def test_standardising_at_any_size(exponent, offset, is_weighted):
    random = np.random.default_rng(0)
    x, weights = (
        (random.normal(size=(9, 2)) + offset) * 10.0**exponent,
        random.random(9) if is_weighted else None,
    )
    mean = np.average(x, 0, weights)
    expected = (x - mean) / np.sqrt(np.average((x - mean) ** 2, 0, weights))
    layer = jf.Standardise.fit(x, weights)
    np.testing.assert_allclose(layer({}, x), expected, atol=1e-4)
    np.testing.assert_allclose(layer.inverse().transform(layer.transform(x)), x, rtol=1e-9)


def test_a_table_with_gaps_text_and_a_constant():
    start = jf.preprocessing(TABLE)
    sizes = np.array([1, 2, 8 / 3, 5])
    columns = np.c_[
        [[0, 1], [1, 0], [1 / 3, 2 / 3], [0, 1]], pd.get_dummies(TABLE["poles"]), [0] * 4, [0, 0, 1, 0]
    ].astype(float)
    expected = np.c_[(sizes - sizes.mean()) / sizes.std(), columns - columns.mean(0)]
    for table in TABLE, TABLE.iloc[:, ::-1].assign(same=5.0, other="x"), TABLE.to_numpy().tolist():
        np.testing.assert_allclose(start(start.init(0), table), expected, atol=1e-6)
    np.testing.assert_allclose(start(start.init(0), TABLE.iloc[1]), expected[1], atol=1e-6)


def test_an_unseen_category_is_named_or_is_a_gap():
    new = TABLE.assign(metal="tin")
    with pytest.raises(ValueError, match="column 'metal' holds 'tin'"):
        jf.Encode.fit(TABLE)({}, new)
    with pytest.raises(ValueError, match="column 'poles' holds 3"):
        jf.Encode.fit(TABLE)({}, np.array([[0, 0, 3, 0]], "f"))
    with pytest.warns(UserWarning, match="column 'metal' holds 'tin'"):
        assert np.isnan(jf.Encode.fit(TABLE, unseen="gap")({}, new)[:, 1:3]).all()


def test_rare_names_share_one_code_and_numbers_as_text_are_refused():
    names = pd.DataFrame({"name": ["Li"] * 5 + [f"N{n}x{n}" for n in range(20)]})
    assert jf.Encode.fit(names)({}, pd.DataFrame({"name": ["Li", "N1x1", "new"]})).tolist() == [[1], [0], [0]]
    with pytest.raises(ValueError, match=r"column 'age' holds numbers as text, beside '\?'"):
        jf.Encode.fit(pd.DataFrame({"age": [*map(str, range(20)), "?"]}))


@pytest.mark.parametrize("as_text", [False, True])
def test_timestamps_are_right_in_float64_and_named_in_float32(as_text):
    times = pd.Series(pd.date_range("2026-01-01", periods=3, freq="s"))
    start = jf.preprocessing(table := pd.DataFrame({"when": times.astype(str) if as_text else times}))
    with pytest.raises(ValueError, match="column 'when' .* float32 can't resolve"):
        start(start.init(0), table)
    with jax.enable_x64():
        np.testing.assert_allclose(start(start.init(0), table).ravel(), [-(1.5**0.5), 0, 1.5**0.5])


def test_they_never_train_and_are_saved_with_the_model(tmp_path):
    y = pd.DataFrame({"force [kN]": [100.0, 300, 200, 700]})
    model = jf.Chain(jf.preprocessing(TABLE), jf.Dense(jf.auto, 1), jf.Standardise.fit(y).inverse())
    data = jf.DataLoader((TABLE, y), 2, shuffle=True)
    run = jf.train(model, model.init(0, TABLE), jf.mse, data, jf.AdamW(0.02, decay=1e-6), epochs=1500)
    assert [leaf.shape for leaf in jax.tree.leaves(run.params)] == [(1,), (8, 1)]
    jf.save(tmp_path / "net", model, run)
    loaded, run = jf.load(tmp_path / "net")
    assert loaded == model and run.names.outputs[0].unit == "kN"
    np.testing.assert_allclose(jf.predict(loaded, run, TABLE.iloc[:, ::-1]), y, rtol=0.02)


def test_a_later_file_may_spell_a_column_otherwise_but_not_change_its_meaning(tmp_path):
    def read(rows, unit="m"):
        (tmp_path / "t.csv").write_text(f"ok,when,size,depth\n,,[-],[{unit}]\n{rows}")
        return jf.datasets.table(tmp_path / "t.csv")

    encode = jf.Encode.fit(read("TRUE,1970-01-02,10,1\nFALSE,1970-01-03,20,2\n").astype({"size": "category"}))
    later = read("true,NA,20,3\nNA,1970-01-01 00:01,10,4\n").astype({"size": int}).astype({"size": str})
    np.testing.assert_array_equal(encode.transform(later), [[1, np.nan, 0, 1, 3], [np.nan, 60, 1, 0, 4]])
    with pytest.raises(ValueError, match="'depth' was in m in training, but is now in mm"):
        encode.transform(read("TRUE,1970-01-02,10,1\n", "mm"))
    with pytest.raises(ValueError, match="'when' held local times"):
        encode.transform(read("TRUE,1970-01-02T00:00+02:00,10,1\n"))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_column_that_varies_by_rounding_is_constant(dtype):
    column = [dtype(0.3), np.nextafter(dtype(0.3), 1)]
    assert jf.Standardise.fit(np.array([column, [1.7e9, 1.7e9 + 128]], dtype).T).scale == (0, 64)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_categories_that_are_fractions_go_by_value(dtype):
    frame = pd.DataFrame({"k": pd.Categorical([2.0, 0.1, 1.0])})
    encode = jf.Encode.fit(frame)
    for x in frame, frame.to_numpy(dtype):
        for y in encode({}, x), encode.transform(x):
            np.testing.assert_array_equal(y, np.eye(3)[[2, 0, 1]])


def test_categories_are_in_alphabetical_order_whatever_their_case():
    encode = jf.Encode.fit(pd.DataFrame({"k": ["open", "Vortex", "closed"]}))
    assert encode.columns[0].categories == ("closed", "open", "Vortex")


def test_numbered_columns_in_another_order_are_refused():
    frame = pd.DataFrame(np.eye(2))
    with pytest.raises(ValueError, match=r"numbered \[1, 0\]"):
        jf.preprocessing(frame)[0].transform(frame[[1, 0]])
