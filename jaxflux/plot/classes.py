"""What a classifier gets right and wrong."""

from collections.abc import Iterable
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap

from ..arrays import Tree
from ..labels import onecold, onehotbatch
from ..layers.nesting import as_layer
from .canvas import axes_or_new, literal

# With more classes than this, counts and names no longer fit in their cells or in a legend.
_MOST_NAMED = 20
_MOST_CLASSES = 5000


def points(x: Any, y: Any, *, labels: Iterable[Any] | None = None, ax: Axes | None = None) -> Axes:
    """The points `x`, `(N, 2)`, in the colour of their class `y`. Classes are as in `confusion_matrix`.

    >>> ax = jf.plot.points([[0, 0], [1, 1], [1, 0]], ["cat", "cat", "dog"])
    >>> [(dots.get_label(), len(dots.get_offsets())) for dots in ax.collections]
    [('cat', 2), ('dog', 1)]
    """
    plane = _plane(x)
    names, (classes,) = _classes(labels, None, y)
    _check_lengths(plane, classes)
    ax = axes_or_new(ax)
    _draw_points(ax, plane, classes, names)
    return _frame(ax, x)


def decision_boundary(
    model: Any,
    params: Tree,
    x: Any,
    y: Any = None,
    *,
    labels: Iterable[Any] | None = None,
    threshold: float | None = None,
    resolution: int = 300,
    ax: Axes | None = None,
) -> Axes:
    """The plane round the points `x`, `(N, 2)`, shaded by the model's class, with the points in theirs, `y`.

    The model is run on `resolution` squared points. Classes and `threshold` are as in `confusion_matrix`.

    >>> model = jf.Chain(jf.Dense(2, 2), jf.softmax)
    >>> ax = jf.plot.decision_boundary(model, model.init(0), [[0, 0], [1, 1]], [0, 1], resolution=50)
    >>> ax.images[0].get_array().shape
    (50, 50)
    """
    plane = _plane(x)
    if not 2 <= resolution <= 2000:
        raise ValueError(f"resolution must be from 2 to 2000, but is {resolution}")
    across, up = (np.linspace(low, high, resolution) for low, high in _limits(plane))
    grid = np.stack(np.meshgrid(across, up), axis=-1).reshape(-1, 2)
    scores = np.asarray(as_layer(model)(params, grid))
    names, (regions, *truth) = _classes(labels, threshold, scores, *([] if y is None else [y]))
    _check_lengths(plane, *truth)

    ax = axes_or_new(ax)
    regions, shades = regions.reshape(resolution, resolution), ListedColormap(_colours(len(names)))
    extent = (across[0], across[-1], up[0], up[-1])
    style: dict[str, Any] = {"alpha": 0.2, "origin": "lower", "aspect": "auto", "interpolation": "nearest"}
    ax.imshow(regions, shades, vmin=-0.5, vmax=len(names) - 0.5, extent=extent, **style)
    for index in np.unique(regions)[1:]:
        ax.contour(across, up, regions == index, [0.5], colors="0.25", linewidths=1)
    if truth:
        _draw_points(ax, plane, truth[0], names)
    return _frame(ax, x)


def confusion_matrix(
    prediction: Any,
    target: Any,
    *,
    labels: Iterable[Any] | None = None,
    normalise: bool = False,
    threshold: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """How often each true class (a row) got each prediction (a column); with `normalise`, as a row's share.

    Either argument is scores or one-hot rows `(N, classes)`, or classes `(N,)`. `labels` names the classes
    in order; whole numbers are positions in it, unless the labels are numbers too. A single column of scores
    means class 1 above `threshold`: by default 0.5 for probabilities, and 0 for scores outside [0, 1].

    >>> ax = jf.plot.confusion_matrix([[0.9, 0.1], [0.6, 0.4], [0.2, 0.8]], [0, 1, 1], labels=["cat", "dog"])
    >>> ax.images[0].get_array().tolist()
    [[1, 0], [1, 1]]
    """
    names, (predicted, true) = _classes(labels, threshold, prediction, target)
    _check_lengths(predicted, true)
    size = len(names)
    table = np.bincount(true * size + predicted, minlength=size**2).reshape(size, size)
    shown = table / np.maximum(table.sum(axis=1, keepdims=True), 1) if normalise else table

    ax = axes_or_new(ax, (6, 5.5))
    image = ax.imshow(shown, "Blues", vmin=0, interpolation="nearest")
    ax.set(xlabel="predicted class", ylabel="true class")
    ax.grid(False)
    if size > _MOST_NAMED:
        ax.figure.colorbar(image, ax=ax)
        return ax
    ticks = [literal(name) for name in names]
    slant: dict[str, Any] = {"rotation": 45, "ha": "right"} if size * max(map(len, ticks)) > 40 else {}
    ax.set_xticks(range(size), ticks, rotation_mode="anchor", **slant)
    ax.set_yticks(range(size), ticks)
    for (row, column), value in np.ndenumerate(shown):
        colour = "white" if value > shown.max() / 2 else "black" if value else "0.7"
        text = f"{value:.2f}" if normalise else str(value)
        ax.text(column, row, text, ha="center", va="center", color=colour, size=min(10, 110 / size))
    return ax


def _classes(labels: Any, threshold: float | None, *arrays: Any) -> tuple[list[Any], list[np.ndarray]]:
    """The names of the classes, and for each array the position of each row's class among them."""
    parts = [np.asarray(array) for array in arrays]
    if bad := [part.shape for part in parts if part.ndim not in (1, 2) or not part.size]:
        raise ValueError(f"expected scores (N, classes) or classes (N,), but got shape {bad[0]}")
    parts = [_from_column(part.ravel(), threshold) if part.size == len(part) else part for part in parts]
    names = _default_names(parts) if labels is None else np.asarray(list(labels), object).tolist()
    numbered = all(np.asarray(name).dtype.kind in "iu" for name in names)
    positions = []
    for part in parts:
        if part.ndim == 2 and part.shape[1] != len(names):
            raise ValueError(f"got scores for {part.shape[1]} classes, but there are {len(names)}: {names}")
        if part.ndim == 2:
            positions.append(np.asarray(onecold(part), int))
            continue
        values, rows = np.unique(part, return_inverse=True)
        by_position = part.dtype.kind in "iu" and not numbered or part.dtype == bool and not _has_flags(names)
        known = (
            onehotbatch(values.astype(int), range(len(names))) if by_position else onehotbatch(values, names)
        )
        positions.append(np.asarray(known).argmax(axis=-1)[rows])
    return names, positions


def _has_flags(names: list[Any]) -> bool:
    return any(isinstance(name, bool | np.bool_) for name in names)


def _from_column(values: np.ndarray, threshold: float | None) -> np.ndarray:
    """Classes as they are, and scores as one-hot rows of two."""
    if values.dtype.kind in "biuOSUT":
        return values
    values = values.astype(float)
    if np.isnan(values).any():
        raise ValueError(f"row {np.isnan(values).argmax()} is NaN, which is no class")
    if ((values >= 0) & (values == np.round(values)) & np.isfinite(values)).all():
        return values.astype(int)
    if threshold is None:
        threshold = 0.5 if ((values >= 0) & (values <= 1)).all() else 0
    return np.stack([values <= threshold, values > threshold], axis=1)


def _default_names(parts: list[np.ndarray]) -> list[Any]:
    if all(part.ndim == 1 for part in parts) and len({part.dtype.kind in "biu" for part in parts}) == 1:
        names = np.unique(np.concatenate(parts)).tolist()
        if names in ([0], [1]):  # A saturated sigmoid still has two classes.
            names = [0, 1]
    elif any(part.ndim == 1 and part.dtype.kind not in "biu" for part in parts):
        raise ValueError(
            "to match named classes with the columns of the scores, pass them in order as labels="
        )
    else:
        names = list(range(max(part.shape[1] for part in parts if part.ndim == 2)))
    if len(names) > _MOST_CLASSES:
        raise ValueError(f"can draw at most {_MOST_CLASSES} classes, but there are {len(names)}")
    return names


def _check_lengths(first: np.ndarray, *others: np.ndarray) -> None:
    for other in others:
        if len(other) != len(first):
            raise ValueError(f"got {len(first)} rows, but classes for {len(other)}")


def _plane(x: Any) -> np.ndarray:
    plane = np.asarray(x, float)
    if plane.ndim != 2 or plane.shape[1] != 2 or not len(plane):
        raise ValueError(f"expected points of two features, (N, 2), but got shape {plane.shape}")
    if not (finite := np.isfinite(plane).all(axis=1)).all():
        raise ValueError(f"the point in row {finite.argmin()} is not finite: {plane[finite.argmin()]}")
    return plane


def _limits(plane: np.ndarray) -> np.ndarray:
    """`(low, high)` for each feature, with a margin."""
    margin = np.where(np.ptp(plane, axis=0) > 0, 0.04 * np.ptp(plane, axis=0), 0.5)
    return np.stack([plane.min(axis=0) - margin, plane.max(axis=0) + margin], axis=1)


def _colours(count: int) -> np.ndarray:
    if count <= 10:
        return matplotlib.colormaps["tab10"](np.arange(count))
    return matplotlib.colormaps["turbo"](np.linspace(0, 1, count))


def _draw_points(ax: Axes, plane: np.ndarray, classes: np.ndarray, names: list[Any]) -> None:
    size, colours = np.clip(10_000 / len(plane), 2, 36), _colours(len(names))
    x, y = plane.T
    dots = [
        ax.scatter(x[classes == i], y[classes == i], size, color=colours[i], lw=0, label=literal(name))
        for i, name in enumerate(names)
    ]
    if len(names) <= _MOST_NAMED:
        ax.legend(dots, map(literal, names), loc="upper right", markerscale=6 / size**0.5, framealpha=0.9)


def _frame(ax: Axes, x: Any) -> Axes:
    """Sets the limits, and names the axes after the columns of `x` if it is a data frame."""
    (across, up), (first, second) = _limits(_plane(x)), getattr(x, "columns", ("x1", "x2"))
    ax.set(xlim=across, ylim=up, xlabel=literal(first), ylabel=literal(second))
    return ax
