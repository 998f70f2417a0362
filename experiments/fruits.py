"""Apples against bananas: from photos to a table of colours, a neuron set by hand, and one that learns."""

from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import numpy as np
import pandas as pd
import tyro

import jaxflux as jf

from . import fruit_figures, fruit_photos
from .fruit_photos import APPLES, BANANAS, TEST_APPLES, TEST_BANANAS, YELLOW_APPLES
from .runner import Epochs, Metrics, Report, Seed, experiment, main

Feature = Literal["red", "green", "blue", "hue", "saturation", "value"]


def clean(photo: np.ndarray) -> np.ndarray:
    """The white background would drown the fruit's colours, so it turns grey: 0.5, as 8 bits hold it."""
    return jf.images.remove_background(photo, threshold=0.8, fill=128 / 255)


def measure(photo: np.ndarray) -> dict[str, Any]:
    """A photo's size and mean colours."""
    fruit = clean(photo)
    return {
        "height": photo.shape[0],
        "width": photo.shape[1],
        **dict(zip(["red", "green", "blue"], jf.images.colour_features(fruit))),
        **dict(zip(["hue", "saturation", "value"], jf.images.colour_features(fruit, "hsv"))),
    }


def truth(rows: pd.DataFrame) -> np.ndarray:
    """0 for an apple and 1 for a banana, as a column."""
    return rows[["folder"]].isin([BANANAS, TEST_BANANAS]).to_numpy(np.float32)


def neuron(green: Any, weight: Any, threshold: Any) -> Any:
    """Near 0 for an apple and near 1 for a banana, if the weight and the threshold are well chosen."""
    return jf.sigmoid(weight * green - threshold)


@experiment(weight=9.579, bias=-3.754, loss=0.0915, accuracy=1.0)
def run(
    report: Report,
    *,
    seed: Seed = 0,
    epochs: Epochs = 7000,
    features: tuple[Feature, ...] = ("green",),
    scale: bool = False,
    classify: Annotated[tuple[Path, ...], tyro.conf.arg(metavar="PHOTO [PHOTO ...]")] = (),
    explore: bool = False,
    images: Annotated[Path | None, tyro.conf.arg(metavar="DIR")] = None,
) -> Metrics:
    """Tell apples from bananas by the mean colours of their photos, with a single neuron.

    Args:
        features: The neuron's inputs.
        scale: Stretch each input so that the training photos span 0 to 1.
        classify: Photos of a fruit on white, to be named by the trained neuron.
        explore: Open the hand-set neuron and its loss in a window, with sliders.
        images: The Fruits-360 folder. By default $JAXFLUX_DATA/fruits-360, or else the shipped table.
    """
    if not features or len(set(features) & set(get_args(Feature))) < len(features):
        raise ValueError(f"features must be some of {get_args(Feature)}, each once, but are {features!r}")

    # 1. Features: a row for each photo, written as CSV and read back.
    root = fruit_photos.find(images)
    fruit_photos.write_table(report.out / "colours.csv", root, measure)
    table = jf.datasets.table(report.out / "colours.csv")
    train, test = (table[table["folder"].isin(f)] for f in ([APPLES, BANANAS], [TEST_APPLES, TEST_BANANAS]))
    apples, bananas = (train[train["folder"] == folder] for folder in (APPLES, BANANAS))
    for name, rows in (("Apples", apples), ("Bananas", bananas)):
        print(f"\n{name}\n{rows.describe().round(3).to_string()}")
    samples = {name: (photo, clean(photo)) for name, photo in fruit_photos.samples(root).items()}
    fruit_figures.channels(report, samples)
    fruit_figures.colours(report, apples, bananas)

    # 2. A neuron set by hand, and a loss that scores any setting on the mean apple and the mean banana.
    def two_point_loss(weight: Any, threshold: Any) -> Any:
        apple, banana = (neuron(rows["green"].mean(), weight, threshold) for rows in (apples, bananas))
        return (0 - apple) ** 2 + (1 - banana) ** 2

    by_hand = neuron(train[["green"]].to_numpy(), weight=60, threshold=24)
    metrics: Metrics = {"hand_set_accuracy": jf.accuracy(by_hand, truth(train))}
    fruit_figures.by_hand(report, neuron, two_point_loss, apples, bananas)
    if explore:
        fruit_figures.explore(neuron, two_point_loss, apples, bananas)

    # 3. The same neuron finds its own setting, from the article's start. Further weights start at random.
    def inputs(rows: pd.DataFrame) -> np.ndarray:
        values = rows[list(features)].to_numpy()
        return jf.images.min_max_scale(values, reference=train[list(features)]) if scale else values

    model = jf.Dense(len(features), 1, jf.sigmoid)
    start = {"weight": model.init(seed)["weight"].at[0].set(0.3373), "bias": np.full(1, 0.8430, np.float32)}
    x, y = inputs(train), truth(train)
    params = jf.train(model, start, jf.mse, (x, y), jf.Descent(0.1), epochs=epochs).params
    fruit_figures.sigmoids(report, model, start, params, inputs(apples), inputs(bananas), features, scale)

    metrics["weight"], metrics["bias"] = params["weight"].squeeze(), params["bias"].squeeze()
    metrics["loss"] = jf.mse(model(params, x), y)
    metrics["accuracy"] = jf.accuracy(model(params, x), y)
    if len(test):
        metrics["test_accuracy"] = jf.accuracy(model(params, inputs(test)), truth(test))
    if len(yellow := table[table["folder"] == YELLOW_APPLES]):
        metrics["yellow_apples_as_bananas"] = np.mean(np.asarray(model(params, inputs(yellow))) > 0.5)

    # 4. New photos: the further the output is from 0.5, the surer the neuron.
    metrics["classified"] = {}
    for path in classify:
        output = model(params, inputs(pd.DataFrame([measure(jf.images.read(path))]))).item()
        fruit, confidence = "banana" if output > 0.5 else "apple", 200 * abs(0.5 - output)
        metrics["classified"][str(path)] = {"fruit": fruit, "confidence": confidence}
        print(f"{path}: {fruit}, {confidence:.0f}%")
    return metrics | {"sample_means": fruit_photos.mean_colours(samples)}


if __name__ == "__main__":
    main(run)
