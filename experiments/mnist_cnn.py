"""A small convolutional network learns the digits from only 2,000 images."""

import jaxflux as jf

from . import digits
from .runner import Epochs, Metrics, Report, Seed, experiment, main

MODEL = jf.Chain(
    jf.Conv((2, 2), 1, 16, jf.relu),
    jf.MaxPool((2, 2)),
    jf.Conv((2, 2), 16, 8, jf.relu),
    jf.MaxPool((2, 2)),
    jf.flatten,
    jf.Dense(288, 10),
    jf.softmax,
)


@experiment(test_accuracy=0.8956)
def run(report: Report, *, seed: Seed = 0, epochs: Epochs = 100) -> Metrics:
    """Train two convolutions and a dense layer on the first 2,000 MNIST images, and test on all 10,000."""
    images, labels = jf.datasets.mnist("train")
    test_images, test_labels = jf.datasets.mnist("test")
    x, y = images[:2000], jf.onehotbatch(labels[:2000], range(10))
    print(jf.summary(MODEL, x[:50]), flush=True)

    data = jf.DataLoader((x, y), batch_size=50)
    trained = jf.train(MODEL, MODEL.init(seed), jf.crossentropy, data, jf.Adam(), epochs=epochs)

    scores = jf.predict(MODEL, trained.params, test_images)
    digits.draw(report, trained, test_images, test_labels, scores)
    jf.plot.network(MODEL, trained.params, x, ax=report.axes("network", size=(12, 4.5)))
    return {
        "train_accuracy": jf.accuracy(jf.predict(MODEL, trained.params, x), y),
        "test_accuracy": jf.accuracy(scores, test_labels),
    }


if __name__ == "__main__":
    main(run)
