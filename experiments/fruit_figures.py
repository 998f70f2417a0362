"""The figures of the `fruits` experiment."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import pyplot
from matplotlib.figure import Figure
from matplotlib.widgets import Slider

import jaxflux as jf

from .runner import Report

Function = Callable[..., Any]
FRUITS = {"apples": "firebrick", "bananas": "goldenrod"}


def channels(report: Report, photos: dict[str, tuple[np.ndarray, np.ndarray]]) -> None:
    """Each photo beside its red, green and blue, before and after the background is removed."""
    if not photos:
        return
    grid = {"squeeze": False, "subplot_kw": {"xticks": [], "yticks": []}}
    panels = report.axes("channels", len(photos), 8, size=(12, 1.75 * len(photos) + 0.2), **grid)
    for row, (raw, cleaned) in zip(panels, photos.values()):
        versions = {"raw": raw, "no background": cleaned}
        for axes, (title, image) in zip((row[:4], row[4:]), versions.items()):
            axes[0].imshow(image)
            axes[0].set_title(title, size=10)
            means = jf.images.colour_features(image)
            for ax, name, mask, mean in zip(axes[1:], ("red", "green", "blue"), np.eye(3), means):
                ax.imshow(image * mask[None, None])
                ax.set_title(f"{name} {mean:.3f}", size=10)


def colours(report: Report, apples: pd.DataFrame, bananas: pd.DataFrame) -> None:
    """Green against red and against blue, with lines through each fruit's mean."""
    for ax, other in zip(report.axes("colours", 1, 2, size=(10, 4.2)), ("red", "blue")):
        for (name, colour), rows in zip(FRUITS.items(), (apples, bananas)):
            ax.scatter(rows["green"], rows[other], 10, colour, label=name)
            ax.axvline(rows["green"].mean(), color=colour, linewidth=0.8, linestyle="--")
            ax.axhline(rows[other].mean(), color=colour, linewidth=0.8, linestyle="--", label=f"{name}' mean")
        ax.set(xlabel="green", ylabel=other)
    ax.figure.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)


def by_hand(report: Report, neuron: Function, loss: Function, apples: Any, bananas: Any) -> None:
    """The hand-set neuron, and the surface of the loss."""
    ax = report.axes("hand_set_neuron", size=(6.5, 4))
    _curve(ax, lambda green: neuron(green, 60, 24), apples["green"].values, bananas["green"].values)
    ax.set(title="sigmoid(60 × green − 24)", xlabel="green")
    _surface(report.axes("loss_surface", size=(7, 5.5), subplot_kw={"projection": "3d"}), loss)


def explore(neuron: Function, loss: Function, apples: Any, bananas: Any) -> None:
    """Shows `explorer` until its window is closed."""
    figure = pyplot.figure("Apples and bananas", (11, 5.5))
    sliders = explorer(figure, neuron, loss, apples, bananas)  # noqa: F841  They answer only while held.
    if figure.canvas.required_interactive_framework:
        pyplot.show(block=True)
    else:
        print(f"\nNo sliders: matplotlib's backend {pyplot.get_backend()!r} opens no windows. They need a")
        print("display and a toolkit, such as `pip install PyQt6`. The figures are saved all the same.")
    pyplot.close(figure)


def explorer(figure: Figure, neuron: Function, loss: Function, apples: Any, bananas: Any) -> list[Slider]:
    """The neuron and its place on the loss surface, which follow two sliders."""
    figure.subplots_adjust(left=0.07, right=0.95, bottom=0.25, top=0.92)
    curve, surface = figure.add_subplot(1, 2, 1), figure.add_subplot(1, 2, 2, projection="3d")
    weight = Slider(figure.add_axes((0.15, 0.09, 0.7, 0.04)), "weight", 10, 60, valinit=20, valstep=0.5)
    threshold = Slider(figure.add_axes((0.15, 0.03, 0.7, 0.04)), "threshold", -5, 25, valinit=10, valstep=0.5)
    # The sliders reach the hand-set neuron, so this surface is wider than the saved one.
    _surface(surface, loss, (weight.valmin, weight.valmax), (threshold.valmin, threshold.valmax))
    (marker,) = surface.plot([], [], [], "o", color="red", zorder=10)

    def redraw(_: float = 0) -> None:
        w, b = weight.val, threshold.val
        curve.clear()
        _curve(curve, lambda green: neuron(green, w, b), apples["green"].values, bananas["green"].values)
        curve.set(title=f"sigmoid({w:g} × green − {b:g}): loss {loss(w, b):.4f}", xlabel="green")
        marker.set_data_3d([w], [b], [float(loss(w, b))])  # type: ignore[attr-defined]
        figure.canvas.draw_idle()

    for slider in (weight, threshold):
        slider.on_changed(redraw)
    redraw()
    return [weight, threshold]


def sigmoids(
    report: Report,
    model: jf.Dense,
    before: Any,
    after: Any,
    apples: np.ndarray,
    bananas: np.ndarray,
    features: Sequence[str],
    scaled: bool,
) -> None:
    """The neuron's output before and after training: over its input, or over the weighted sum of several."""
    panels = report.axes("sigmoid", 1, 2, size=(10, 4))
    for ax, params, title in zip(panels, (before, after), ("Before training", "After training")):
        if len(features) == 1:
            _curve(ax, lambda x, params=params: model(params, x[:, None]), apples[:, 0], bananas[:, 0])
            ax.set(title=title, xlabel=features[0] + ", scaled" * scaled)
        else:
            weighted_sum = jf.Dense(len(features), 1)
            sums = [np.ravel(weighted_sum(params, x)) for x in (apples, bananas)]
            _curve(ax, jf.sigmoid, *sums, span=(-5, 5))
            ax.set(title=title, xlabel=f"weighted sum of {', '.join(features)} and the bias")


def _curve(ax: Any, output: Function, *fruits: np.ndarray, span: tuple[float, float] = (0, 1)) -> None:
    reach = np.concatenate([span, *fruits])
    x = np.linspace(reach.min(), reach.max(), 300)
    ax.plot(x, output(x), color="0.3", linewidth=1, label="neuron")
    ax.axhline(0.5, color="0.7", linewidth=0.8, linestyle="--")
    for (name, colour), values in zip(FRUITS.items(), fruits):
        ax.scatter(values, output(values), 16, colour, label=name, zorder=3)
    ax.set(ylim=(-0.05, 1.05), ylabel="output: 0 is an apple, 1 a banana")
    ax.legend(loc="lower right")


def _surface(ax: Any, loss: Function, weights: Any = (10, 30), thresholds: Any = (0, 20)) -> None:
    weight, threshold = np.meshgrid(*(np.linspace(low, high, 41) for low, high in (weights, thresholds)))
    ax.plot_surface(weight, threshold, np.asarray(loss(weight, threshold)), cmap="viridis")
    ax.set(xlabel="weight", ylabel="threshold", zlabel="loss", title="Squared loss on the two mean fruits")
    ax.locator_params(nbins=5)
    ax.view_init(elev=32, azim=20)
    ax.set_box_aspect(None, zoom=0.92)
