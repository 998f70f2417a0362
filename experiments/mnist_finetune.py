"""Sizes without arithmetic, a network that branches, and fine-tuning: learn 0 to 4, and then 5 to 9."""

from typing import Any

import jax
import numpy as np

import jaxflux as jf

from . import digits
from .runner import Epochs, Metrics, Report, Seed, experiment, main

FEATURES = jf.Chain(
    # Two branches look at the image through windows of two sizes, and their channels are joined.
    jf.Parallel(
        jf.vcat,
        jf.Conv((3, 3), jf.auto, 8, jf.relu, pad=jf.SamePad()),
        jf.Conv((5, 5), jf.auto, 8, jf.relu, pad=jf.SamePad()),
    ),
    jf.MaxPool((4, 4)),
    jf.SkipConnection(jf.Conv((3, 3), jf.auto, 16, jf.relu, pad=jf.SamePad()), jf.add),
    jf.flatten,
)
MODEL = jf.Chain(features=FEATURES, head=jf.Dense(jf.auto, 5), probabilities=jf.softmax)
OLD, NEW = range(5), range(5, 10)


def select(data: tuple[Any, Any], classes: range, count: int | None = None) -> tuple[Any, Any]:
    """The first `count` images of these digits, and their one-hot labels."""
    images, labels = data
    rows = np.flatnonzero(np.isin(labels, classes))[:count]
    return images[rows], jf.onehotbatch(labels[rows], classes)


@experiment()
def run(report: Report, *, seed: Seed = 0, epochs: Epochs = 10) -> Metrics:
    """Train a branching network on the digits 0 to 4, freeze its features, and fit a new head on 5 to 9."""
    train, test = jf.datasets.mnist("train"), jf.datasets.mnist("test")

    def fit(params: Any, classes: range, frozen: list[str]) -> jf.Run:
        data = jf.DataLoader(select(train, classes, 3000), batch_size=50, shuffle=True)
        options: dict[str, Any] = {"epochs": epochs, "frozen": frozen, "seed": seed}
        return jf.train(MODEL, params, jf.crossentropy, data, jf.Adam(0.003), **options)

    # `init` takes each `auto` size from an example.
    example = train[0][:50]
    print(jf.summary(MODEL, example), flush=True)
    first = fit(MODEL.init(seed, example), OLD, frozen=[])

    # Parameters are a plain dict: keep the features, and take the rest from a fresh start.
    start = MODEL.init(seed + 1, example) | {"features": first.params["features"]}
    second = fit(start, NEW, frozen=["features"])

    (old_x, old_y), (new_x, new_y) = select(test, OLD), select(test, NEW)
    scores = jf.predict(MODEL, second.params, new_x)
    left, right = report.axes("history", 1, 2, size=(10, 3.8), sharey=True)
    jf.plot.history(first, "loss", ax=left).set(title="Digits 0 to 4: all layers learn")
    jf.plot.history(second, "loss", ax=right).set(title="Digits 5 to 9: only the new head learns")
    digits.draw_predictions(report, new_x, jf.onecold(new_y, NEW), scores, NEW)
    return {
        "pretrain_accuracy": jf.accuracy(jf.predict(MODEL, first.params, old_x), old_y),
        "accuracy_before": jf.accuracy(jf.predict(MODEL, start, new_x), new_y),
        "test_accuracy": jf.accuracy(scores, new_y),
        "features_unchanged": jax.tree.all(
            jax.tree.map(np.array_equal, first.params["features"], second.params["features"])
        ),
    }


if __name__ == "__main__":
    main(run)
