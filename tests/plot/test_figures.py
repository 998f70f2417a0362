import hypothesis.strategies as st
import matplotlib
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from matplotlib import pyplot
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

import jaxflux as jf

CORNERS = np.array([[0, 0], [1, 0], [0, 2], [1, 2]])
# Class 1 lies right of x1 = 0.25.
EDGE = {"weight": np.array([[4.0], [0.0]]), "bias": np.array([-1.0])}
DRAWINGS = {
    "history": lambda **ax: jf.plot.history({"$\\loss$": [2, 1], "val_loss": [3, 2]}, **ax),
    "points": lambda **ax: jf.plot.points(CORNERS, ["$\\a$", "_b", "_b", "_b"], **ax),
    "boundary": lambda **ax: jf.plot.decision_boundary(jf.Dense(2, 1), EDGE, CORNERS, [0, 1, 0, 1], **ax),
    "confusion": lambda **ax: jf.plot.confusion_matrix([0, 1], [1, 1], labels=["$\\a$", "b"], **ax),
    "network": lambda **ax: jf.plot.network(jf.Dense(2, 1), EDGE, **ax),
}


@pytest.fixture
def ax():
    return Figure().subplots()


def counts(*args, **options):
    return jf.plot.confusion_matrix(*args, **options, ax=Figure().subplots()).images[0].get_array().tolist()


@pytest.mark.parametrize("draw", DRAWINGS.values(), ids=DRAWINGS)
def test_draws_on_the_given_axes_or_on_new_ones_and_changes_no_setting(draw, ax):
    settings, figures = dict(matplotlib.rcParams), pyplot.get_fignums()
    assert draw(ax=ax) is ax and ax.has_data()
    assert pyplot.get_fignums() == figures
    ax.figure.draw_without_rendering()  # Raises if a label is read as a formula.
    new = draw()
    assert new.has_data() and len(pyplot.get_fignums()) == len(figures) + 1
    pyplot.close(new.figure)
    assert dict(matplotlib.rcParams) == settings


def test_history_draws_each_curve_over_epochs_from_one(ax):
    run = jf.Run({}, {}, history={"loss": np.array([3.0, 2.0]), "per_class": np.ones((2, 5))})
    (line,) = jf.plot.history(run, log=True, ax=ax).lines
    assert line.get_xydata().tolist() == [[1, 3], [2, 2]]
    assert (ax.get_yscale(), ax.get_ylabel()) == ("log", "loss")


def test_history_of_several_runs_has_one_colour_and_one_legend_entry_a_name(ax):
    jf.plot.history([{"a": [1, 2], "b": [3, 4]}, {"a": [5], "b": [6]}], ax=ax)
    colours = [line.get_color() for line in ax.lines]
    assert colours[0] == colours[1] != colours[2] == colours[3]
    assert [text.get_text() for text in ax.get_legend().texts] == ["a", "b"]


@given(st.integers(2, 25), st.integers(1, 60))
def test_confusion_matrix_counts_each_pair(size, rows):
    rng = np.random.default_rng([size, rows])
    scores, truth = rng.normal(size=(rows, size)), rng.integers(size, size=rows)
    pairs = list(zip(truth, scores.argmax(axis=1)))
    assert counts(scores, truth) == [[pairs.count((i, j)) for j in range(size)] for i in range(size)]


@pytest.mark.parametrize(
    ("prediction", "target", "options"),
    [
        ([0, 0, 1], [0, 1, 1], {}),
        ([0, 0, 1], [0, 1, 1], {"labels": ["z", "a"]}),
        ([0, 0, 1], [0, 1, 1], {"labels": [True, False]}),
        ([5.0, 5.0, 9.0], [5, 9, 9], {}),
        (["a", "a", "z"], pd.Series(["a", "z", "z"]), {}),
        ([[3, 1], [3, 2], [0, 1]], [[1, 0], [0, 1], [0, 1]], {}),
        ([[3, 1], [3, 2], [0, 1]], ["z", "a", "a"], {"labels": ["z", "a"]}),
        ([[3, 1], [3, 2], [0, 1]], [True, False, False], {"labels": [True, False]}),
        ([[3, 1], [3, 2], [0, 1]], [False, True, True], {}),
        ([[3, 1], [3, 2], [0, 1]], [1, 0, 0], {"labels": [1, 0]}),
        ([[3, 1], [3, 2], [0, 1]], [1, 2, 2], {"labels": range(1, 3)}),
        ([[0.1], [0.4], [0.6]], [[0.0], [1.0], [1.0]], {}),
        ([[0.1], [0.4], [0.6]], [False, True, True], {}),
        ([[0.1], [0.4], [0.6]], ["no", "yes", "yes"], {"labels": ["no", "yes"]}),
        ([[0.1], [0.4], [0.6]], [8, 3, 3], {"labels": [8, 3]}),
        ([[-2.0], [-0.1], [0.2]], [0, 1, 1], {}),
        ([[0.1], [0.8], [0.95]], [0, 1, 1], {"threshold": 0.9}),
    ],
)
def test_confusion_matrix_reads_every_form_of_class(prediction, target, options):
    assert counts(prediction, target, **options) == [[1, 0], [1, 1]]


def test_confusion_matrix_gives_shares_of_each_row_and_keeps_an_empty_class():
    shares = counts([0, 0, 1, 1], [0, 1, 1, 1], labels="abc", normalise=True)
    np.testing.assert_allclose(shares, [[1, 0, 0], [1 / 3, 2 / 3, 0], [0, 0, 0]])


@pytest.mark.parametrize("model", [jf.Dense(2, 1, jf.sigmoid), jf.Dense(2, 1)], ids=str)
def test_decision_boundary_lies_where_the_class_changes(model, ax):
    jf.plot.decision_boundary(
        model, EDGE, pd.DataFrame(CORNERS, columns=["age", "size"]), [0, 1, 1, 1], ax=ax
    )
    boundary, first, second = ax.collections
    np.testing.assert_allclose(boundary.get_paths()[0].vertices[:, 0], 0.25, atol=0.004)
    regions = ax.images[0].get_array()
    assert (regions[:, 0] == 0).all() and (regions[:, -1] == 1).all()
    assert first.get_offsets().tolist() == [[0, 0]] and len(second.get_offsets()) == 3
    np.testing.assert_allclose(ax.images[0].to_rgba(np.array([1]))[0, :3], second.get_facecolor()[0, :3])
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("age", "size")


def test_decision_boundary_of_a_model_that_sees_one_class_everywhere(ax):
    params = EDGE | {"bias": np.array([900.0])}
    jf.plot.decision_boundary(jf.Dense(2, 1, jf.sigmoid), params, CORNERS, ax=ax)
    assert (ax.images[0].get_array() == 1).all() and not ax.collections


def test_network_draws_each_weight_by_its_sign_and_size(ax):
    jf.plot.network(jf.Dense(2, 2, bias=False), {"weight": np.array([[1.0, -4.0], [2.0, 3.0]])}, ax=ax)
    lines = ax.collections[0]
    assert lines.get_segments()[1].tolist() == [[0, 0.5], [1, -0.5]]  # The first input to the second output.
    assert np.argsort(lines.get_linewidths()).tolist() == [0, 2, 3, 1]
    assert [tuple(rgba[:3]) == to_rgb("tab:blue") for rgba in lines.get_colors()] == [
        False,
        True,
        False,
        False,
    ]


def test_network_takes_nested_wide_branching_and_users_layers(ax):
    class Project(jf.Layer):
        def setup(self, key, x):
            return {"weight": np.ones((x.shape[-1], 3), np.float32)}

        def forward(self, params, x):
            return x @ params["weight"]

    features = jf.Chain(jf.flatten, jf.Parallel(jf.vcat, jf.Dense(jf.auto, 500), jf.identity))
    model, x = jf.Chain(features=features, head=Project()), np.zeros((7, 4, 5))
    jf.plot.network(model, model.init(0, x), x, ax=ax)
    assert [tick.get_text() for tick in ax.get_xticklabels()] == ["4 × 5", "20", "520", "3"]
    assert [len(c.get_segments()) for c in ax.collections if isinstance(c, LineCollection)] == [10 * 3]
    assert len(ax.patches) == 2


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: jf.plot.history({"loss": [1]}, "val_loss"), r"no curve 'val_loss'; it has \['loss'\]"),
        (lambda: jf.plot.history({}), "empty"),
        (lambda: jf.plot.points(np.ones((4, 3)), [0] * 4), r"two features.*\(4, 3\)"),
        (lambda: jf.plot.points([[0, 0], [1, np.nan]], [0, 1]), "row 1"),
        (lambda: jf.plot.decision_boundary(jf.Dense(2, 1), EDGE, CORNERS, [0, 1]), "4 rows.* 2"),
        (lambda: jf.plot.decision_boundary(jf.Dense(2, 1), EDGE, CORNERS, resolution=10**6), "resolution"),
        (lambda: jf.plot.confusion_matrix(np.eye(3), [0, 1, 7]), "7"),
        (lambda: jf.plot.confusion_matrix(np.eye(3), [0, 1]), "3 rows.* 2"),
        (lambda: jf.plot.confusion_matrix(np.eye(3), [0, 1, 1], labels="ab"), "3 classes, but there are 2"),
        (lambda: jf.plot.confusion_matrix(np.eye(2), ["a", "b"]), "labels="),
        (lambda: jf.plot.confusion_matrix([0.2, np.nan], [0, 1]), "row 1 is NaN"),
        (lambda: jf.plot.confusion_matrix(range(10**5), range(10**5)), "at most"),
        (lambda: jf.plot.network(jf.Chain(jf.flatten), ({},)), "pass a batch"),
    ],
)
def test_bad_input_is_named_and_leaves_no_figure(draw, message):
    figures = pyplot.get_fignums()
    with pytest.raises(ValueError, match=message):
        draw()
    assert pyplot.get_fignums() == figures


def test_parity_and_residuals_show_each_output_by_name():
    target, prediction = pd.DataFrame({"head $": [1.0, 2, 3], "power": [5.0, 6, 9]}), [[1, 5], [2, 7], [4, 9]]
    ax = jf.plot.parity(prediction, target, ax=Figure().subplots())
    assert ax.collections[1].get_offsets().tolist() == [[5, 5], [6, 7], [9, 9]]
    assert ax.get_legend().get_texts()[0].get_text() == r"head \$: R² 0.5, RMSE 0.577"
    ax = jf.plot.residuals(prediction, target, over=[10, 20, 30], ax=Figure().subplots())
    assert ax.collections[0].get_offsets().tolist() == [[10, 0], [20, 0], [30, -1]]


def test_residuals_over_text_with_a_gap():
    ax = jf.plot.residuals([1, 2, 4], [1, 2, 3], over=pd.Series(["a", None, "a"]))
    assert ax.collections[0].get_offsets().tolist() == [[0, 0], [1, 0], [0, -1]]
