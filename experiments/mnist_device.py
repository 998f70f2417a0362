"""The perceptron of `mnist_mlp`, trained ten times as long on the best device, and used on the CPU."""

import jax

import jaxflux as jf

from . import digits
from .mnist_mlp import MODEL, show_loss
from .runner import Epochs, Metrics, Report, Seed, experiment, main


@experiment(first_prediction=7)
def run(report: Report, *, seed: Seed = 0, epochs: Epochs = 2000) -> Metrics:
    """Move MNIST and a perceptron to a GPU or TPU if there is one, train there, and bring the result back."""
    found = dict.fromkeys([*jax.local_devices(), *jax.local_devices(backend="cpu")])
    print(f"Devices: {', '.join(f'{d.platform}:{d.id} ({d.device_kind})' for d in found)}")
    print(f"Training on the {report.device.platform.upper()}", flush=True)
    to_device = {"cpu": jf.cpu, "gpu": jf.gpu, "tpu": jf.tpu}[report.device.platform]

    images, labels = jf.datasets.mnist("train")
    test_images, test_labels = jf.datasets.mnist("test")

    # A model holds no arrays, so to move it is to move its parameters.
    params = to_device(MODEL.init(seed))
    x, y = to_device((images.reshape(-1, 784), jf.onehotbatch(labels, range(10))))
    callbacks = [jf.throttle(show_loss, 10)]
    trained = jf.train(MODEL, params, jf.crossentropy, (x, y), jf.Adam(), epochs=epochs, callbacks=callbacks)
    train_accuracy = jf.accuracy(jf.predict(MODEL, trained.params, x), labels)

    params, test_x = jf.cpu((trained.params, test_images.reshape(-1, 784)))
    scores = MODEL(params, test_x)
    digits.draw(report, trained, test_images, test_labels, scores)
    return {
        "first_prediction": jf.onecold(scores[0]),
        "train_accuracy": train_accuracy,
        "test_accuracy": jf.accuracy(scores, test_labels),
    }


if __name__ == "__main__":
    main(run)
