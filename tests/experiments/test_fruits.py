import csv
import json

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from PIL import Image

import jaxflux as jf
from experiments import fruit_figures, fruit_photos, fruits

FIGURES = {"colours", "hand_set_neuron", "loss_surface", "sigmoid"}
RED, YELLOW = (150, 20, 30), (200, 190, 40)


@pytest.fixture
def no_photos(monkeypatch):
    monkeypatch.delenv("JAXFLUX_DATA", raising=False)


@pytest.fixture
def unsaved_figures(monkeypatch):
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)


def photo(path, colour):
    """A fruit of one colour that fills half of a white photo."""
    image = Image.new("RGB", (8, 6), "white")
    image.paste(colour, (0, 0, 4, 6))
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, "PNG")
    return path


def assert_the_articles_neuron(metrics):
    assert [metrics["weight"], metrics["bias"]] == pytest.approx([9.473, -3.713], abs=0.005)
    assert metrics["loss"] == pytest.approx(0.0926, abs=2e-4)
    assert metrics["accuracy"] == metrics["test_accuracy"] == metrics["yellow_apples_as_bananas"] == 1


def test_the_real_photos_give_the_articles_figures_and_the_shipped_table(real_data, tmp_path, capsys):
    apple = real_data("fruits-360") / "Training/Apple Braeburn/100_100.jpg"
    metrics = fruits.run(classify=[apple], out=tmp_path)
    assert_the_articles_neuron(metrics)
    assert metrics["classified"] == {str(apple): {"fruit": "apple", "confidence": pytest.approx(68, abs=1)}}
    assert (
        f"{apple}: apple, {metrics['classified'][str(apple)]['confidence']:.0f}%" in capsys.readouterr().out
    )
    for name, published in fruit_photos.PUBLISHED_MEANS.items():
        means = metrics["sample_means"][name]
        np.testing.assert_allclose([means["raw"], means["background_removed"]], published, atol=0.002)
    assert {path.stem for path in tmp_path.glob("*.png")} == FIGURES | {"channels"}
    remade, shipped = pd.read_csv(tmp_path / "colours.csv"), pd.read_csv(fruit_photos.SHIPPED_TABLE)
    pd.testing.assert_frame_equal(remade, shipped, atol=0.002)
    assert [sum(remade["folder"] == f"Training/{name}") for name in ("Apple Braeburn", "Banana")] == [
        300,
        300,
    ]


def test_it_runs_with_no_photos_and_no_display(no_photos, tmp_path, capsys):
    assert_the_articles_neuron(fruits.run(explore=True, out=tmp_path))
    assert {path.stem for path in tmp_path.glob("*.png")} == FIGURES
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("shipped table", "No sliders", "25%", "9.5790"))


@pytest.mark.parametrize(
    "options",
    [
        {"features": ["green", "blue"]},
        {"features": ["hue", "saturation", "value"], "scale": True},
        {"scale": True},
    ],
    ids=str,
)
def test_more_inputs_and_scaling_lower_the_loss(options, no_photos, unsaved_figures, tmp_path):
    paths = [photo(tmp_path / "red.png", RED), photo(tmp_path / "yellow.png", YELLOW)]
    metrics = fruits.run(**options, classify=paths, out=tmp_path)
    assert metrics["loss"] < 0.08 and metrics["accuracy"] >= 0.99
    assert np.size(metrics["weight"]) == len(options.get("features", ["green"]))
    assert metrics["classified"][str(paths[1])]["fruit"] == "banana"


def test_a_users_own_photos_whatever_their_names(unsaved_figures, tmp_path):
    names = ["=1+1.PNG", '-2,"a";=3.png', "@é.png"]
    for name in names:
        photo(tmp_path / "Training/Apple Braeburn" / name, RED)
    photo(tmp_path / "Training/Banana/one.png", YELLOW)
    for stray in (".DS_Store", "._one.png", "notes.txt"):
        (tmp_path / "Training/Banana" / stray).write_text("no photo")

    metrics = fruits.run(images=tmp_path, out=tmp_path / "out")
    assert metrics["accuracy"] == 1 and "test_accuracy" not in metrics
    assert json.loads((tmp_path / "out/metrics.json").read_text())["settings"]["images"] == str(tmp_path)
    with open(tmp_path / "out/colours.csv", encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file, quoting=csv.QUOTE_NONNUMERIC))
    assert [row["photo"] for row in rows[:3]] == [f"Training/Apple Braeburn/{name}" for name in sorted(names)]
    assert (rows[0]["height"], rows[0]["width"]) == (6, 8)
    assert rows[0]["green"] == pytest.approx((20 + 128) / 2 / 255, abs=1e-5)


def test_a_folder_without_photos_is_an_error_and_the_shipped_table_does_not_stand_in(tmp_path):
    with pytest.raises(jf.datasets.DataUnavailableError, match="no JPEG or PNG photos in .*Apple Braeburn"):
        fruits.run(images=tmp_path, out=tmp_path)


@pytest.mark.parametrize("features", [[], ["green", "green"], ["purple"], "green"], ids=str)
def test_bad_features_are_refused(features, no_photos, tmp_path):
    with pytest.raises(ValueError, match="features"):
        fruits.run(features=features, out=tmp_path)


def test_the_sliders_move_the_neuron_and_its_place_on_the_surface():
    figure, rows = Figure(), pd.DataFrame({"green": [0.2, 0.5]})
    weight, threshold = fruit_figures.explorer(figure, fruits.neuron, np.multiply, rows, rows)
    weight.set_val(60)
    threshold.set_val(24)
    green, output = figure.axes[0].lines[0].get_data()
    np.testing.assert_allclose(output, 1 / (1 + np.exp(24 - 60 * green)), atol=1e-5)
    assert np.ravel(figure.axes[1].lines[0].get_data_3d()).tolist() == [60, 24, 60 * 24]
