"""A perceptron with one hidden layer reads handwritten digits."""

import jaxflux as jf

from . import digits
from .runner import Epochs, Metrics, Report, Seed, experiment, main

MODEL = jf.Chain(jf.Dense(784, 32, jf.relu), jf.Dense(32, 10), jf.softmax)


def show_loss(run: jf.Run) -> None:
    print(f"step {run.step}: loss {run.history['loss'][-1]:.4f}", flush=True)


@experiment(train_accuracy=0.6455, test_accuracy=0.6488)
def run(report: Report, *, seed: Seed = 0, epochs: Epochs = 200) -> Metrics:
    """Train a 784-32-10 perceptron on MNIST. All 60,000 images are one batch, so an epoch is one step."""
    images, labels = jf.datasets.mnist("train")
    test_images, test_labels = jf.datasets.mnist("test")
    x, y = images.reshape(-1, 784), jf.onehotbatch(labels, range(10))

    callbacks = [jf.throttle(show_loss, 10)]
    trained = jf.train(
        MODEL, MODEL.init(seed), jf.crossentropy, (x, y), jf.Adam(), epochs=epochs, callbacks=callbacks
    )

    scores = jf.predict(MODEL, trained.params, test_images.reshape(-1, 784))
    digits.draw(report, trained, test_images, test_labels, scores)
    return {
        "train_accuracy": jf.accuracy(jf.predict(MODEL, trained.params, x), labels),
        "test_accuracy": jf.accuracy(scores, test_labels),
    }


if __name__ == "__main__":
    main(run)
