"""The figures that the MNIST experiments share."""

from typing import Any

import numpy as np

import jaxflux as jf

from .runner import Report


def draw(report: Report, trained: jf.Run, images: Any, labels: Any, scores: Any) -> None:
    """The history, and for the test set a sample of digits and the confusion matrix."""
    jf.plot.history(trained, "loss", ax=report.axes("history", size=(6.5, 4)))
    draw_predictions(report, images, labels, scores, range(10))


def draw_predictions(report: Report, images: Any, labels: Any, scores: Any, digits: range) -> None:
    predictions = np.asarray(jf.onecold(scores, digits))
    panels = report.axes("digits", 3, 10, size=(10, 3.9), subplot_kw={"xticks": [], "yticks": []})
    for ax, image, label, prediction in zip(panels.flat, images, labels, predictions):
        ax.imshow(image.reshape(28, 28), "gray_r")
        right = prediction == label
        ax.set_title(
            f"{prediction}" if right else f"{prediction} (is {label})", color="k" if right else "tab:red"
        )
    panels[0, 0].figure.suptitle("The first test images, and what the network reads")
    ax = jf.plot.confusion_matrix(scores, labels, labels=digits, ax=report.axes("confusion", size=(6, 6)))
    ax.set(title=f"{len(labels):,} test images")
