"""Three hidden neurons learn exclusive or, which no single straight line can separate."""

from typing import Any, Literal

import numpy as np
import optax

import jaxflux as jf

from .runner import Epochs, Metrics, Report, Seed, experiment, main

CLASSES = [True, False]
Schedule = Literal["constant", "cosine"]


def sample(rng: np.random.Generator, count: int = 1000) -> tuple[np.ndarray, Any]:
    """Points `(count, 2)` in the unit square, and their one-hot classes."""
    x = rng.random((count, 2), dtype=np.float32)
    return x, jf.onehotbatch((x[:, 0] > 0.5) ^ (x[:, 1] > 0.5), CLASSES)


def network(batchnorm: bool = False) -> jf.Chain:
    if batchnorm:
        return jf.Chain(jf.Dense(2, 3, jf.tanh), jf.BatchNorm(3), jf.Dense(3, 2), jf.softmax)
    return jf.Chain(jf.Dense(2, 3, jf.tanh), jf.Dense(3, 2), jf.softmax)


def fit(
    model: jf.Chain,
    x: Any,
    y: Any,
    *,
    seed: int,
    epochs: int,
    restarts: int = 1,
    schedule: Schedule = "constant",
) -> tuple[int, jf.Run]:
    """Trains from `restarts` seeds, starting at `seed`. Gives the best seed and its run."""
    data = jf.DataLoader((x, y), batch_size=64, shuffle=True)
    optimizer = jf.Adam(
        optax.cosine_decay_schedule(0.01, epochs * len(data)) if schedule == "cosine" else 0.01
    )
    options: dict[str, Any] = {"epochs": epochs, "validation": (x, y), "metrics": [jf.accuracy]}
    if restarts == 1:
        return seed, jf.train(model, model.init(seed), jf.crossentropy, data, optimizer, seed=seed, **options)
    runs = jf.train_many(
        model, jf.crossentropy, data, optimizer, seeds=range(seed, seed + restarts), **options
    )
    best = runs.best("val_loss")
    return seed + runs.index(best), best


@experiment(accuracy_before=0.504, accuracy=0.971)
def run(
    report: Report,
    *,
    seed: Seed = 0,
    epochs: Epochs = 5000,
    restarts: int = 1,
    schedule: Schedule = "constant",
    batchnorm: bool = False,
) -> Metrics:
    """Learn (x1 > 0.5) xor (x2 > 0.5) from 1,000 points of the unit square.

    Args:
        restarts: Train from this many starts at once, and keep the one with the lowest loss.
        schedule: Keep the learning rate, or let it fall to zero along a cosine.
        batchnorm: Normalise the hidden layer's outputs.
    """
    rng = np.random.default_rng(seed)
    x, y = sample(rng)
    test_x, test_y = sample(rng)

    model = network(batchnorm)
    best_seed, trained = fit(model, x, y, seed=seed, epochs=epochs, restarts=restarts, schedule=schedule)
    before, after = model.init(best_seed), trained.params

    left, right = report.axes("history", 1, 2, size=(10, 3.6))
    jf.plot.history(trained, "val_loss", ax=left).set(ylabel="loss on all points")
    jf.plot.history(trained, "val_accuracy", ax=right).set(ylabel="accuracy on all points")

    panels = report.axes("predictions", 1, 3, size=(12, 4.2))
    jf.plot.points(x, y, labels=CLASSES, ax=panels[0]).set(title="Truth")
    for ax, params, title in zip(panels[1:], (before, after), ("Before training", "After training")):
        jf.plot.decision_boundary(model, params, x, y, labels=CLASSES, ax=ax).set(title=title)

    jf.plot.network(model, after, ax=report.axes("network", size=(8, 4)))

    return {
        "accuracy_before": jf.accuracy(model(before, x), y),
        "accuracy": jf.accuracy(model(after, x), y),
        "test_accuracy": jf.accuracy(model(after, test_x), test_y),
        "loss": jf.crossentropy(model(after, x), y),
    } | ({"best_seed": best_seed} if restarts > 1 else {})


if __name__ == "__main__":
    main(run)
