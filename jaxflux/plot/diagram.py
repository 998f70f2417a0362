"""A network as columns of neurons."""

import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle

from ..arrays import Tree
from ..layers import Chain, Layer
from ..layers.calling import output_example, placeholder
from ..layers.nesting import as_layer, label
from ..results import params_of
from .canvas import axes_or_new, literal

_POSITIVE, _NEGATIVE = "tab:red", "tab:blue"
# A wider column shows this many of its neurons, half from each end.
_MOST_NEURONS = 10


class _Column(NamedTuple):
    """The neurons that are drawn for one array: their indices on its last axis, and their heights."""

    shape: tuple[int, ...] | None
    neurons: np.ndarray
    heights: np.ndarray


def network(model: Any, params: Tree, example: Any = None, *, ax: Axes | None = None) -> Axes:
    """A column of neurons for the input and for each layer's output, above its shape for one sample.

    Where a layer has a matrix of weights, each is a line: red if positive, blue if negative, and thicker
    the larger it is. Any other layer is a box. A column of more than ten shows its first and last five.
    `example` is a batch of inputs, needed unless the model starts with such a matrix.

    >>> model = jf.Chain(jf.Dense(2, 3, jf.tanh), jf.Dense(3, 2), jf.softmax)
    >>> ax = jf.plot.network(model, model.init(0))
    >>> [text.get_text() for text in ax.texts]
    ['Dense(2, 3, tanh)', 'Dense(3, 2)', 'softmax']
    """
    stages = list(_stages(as_layer(model), params_of(params)))
    if example is None:
        if not stages or (weight := _matrix(stages[0][1])) is None:
            raise ValueError("this model's input shape isn't known: pass a batch, network(model, params, x)")
        example = np.zeros((1, len(weight)), np.float32)
    x = model.convert(placeholder(example), None) if isinstance(model, Layer) else placeholder(example)
    columns = [_column(x)]
    for layer, own in stages:
        x = output_example(layer, own, x)
        columns.append(_column(x))

    ax = axes_or_new(ax, (max(6, 1.7 * len(columns)), 4.5))
    reach = max(1.5, *(column.heights.max() + 0.5 for column in columns))
    for place, ((layer, own), left, right) in enumerate(zip(stages, columns, columns[1:])):
        weight = _matrix(own)
        if (
            weight is not None
            and left.shape
            and right.shape
            and weight.shape == (left.shape[-1], right.shape[-1])
        ):
            _draw_weights(ax, place, weight, left, right)
            ax.text(place + 0.5, reach, _title(layer, 22, 3), ha="center", va="bottom", size="small")
        else:
            for column, start in ((left, place), (right, place + 0.75)):
                ax.plot([start, start + 0.25], np.tile(column.heights, (2, 1)), color="0.6", linewidth=1)
            ax.add_patch(Rectangle((place + 0.25, -reach), 0.5, 2 * reach, fc="0.94", ec="0.6"))
            ax.text(place + 0.5, 0, _title(layer, 44, 4), ha="center", va="center", size="small", rotation=90)
    for place, column in enumerate(columns):
        ax.scatter(
            np.full(len(column.heights), place), column.heights, 180, "white", edgecolors="black", zorder=3
        )
        if column.shape and column.shape[-1] > _MOST_NEURONS:
            ax.scatter([place] * 3, [-0.25, 0, 0.25], 4, "black", zorder=3)

    shapes = ["several" if c.shape is None else " × ".join(map(str, c.shape or (1,))) for c in columns]
    ax.set_xticks(range(len(columns)), shapes)
    ax.set(xlim=(-0.3, len(columns) - 0.7), ylim=(-1.05 * reach, 1.25 * reach), yticks=[], frame_on=False)
    ax.tick_params(length=0)
    if any(isinstance(drawn, LineCollection) for drawn in ax.collections):
        lines = [Line2D([], [], color=colour) for colour in (_POSITIVE, _NEGATIVE)]
        names = ["positive weight", "negative weight"]
        ax.legend(lines, names, loc="upper center", bbox_to_anchor=(0.5, -0.06), ncols=2, frameon=False)
    return ax


def _stages(layer: Layer, params: Tree) -> Iterator[tuple[Layer, Tree]]:
    """The layers that run one after another, each with its parameters."""
    if type(layer) is Chain:
        for name, child in layer.children().items():
            yield from _stages(child, params[name])
    else:
        yield layer, params


def _matrix(params: Tree) -> np.ndarray | None:
    if isinstance(params, dict) and params.keys() - {"bias"} == {"weight"} and np.ndim(params["weight"]) == 2:
        return np.asarray(params["weight"], np.float32)
    return None


def _column(x: Any) -> _Column:
    arrays = jax.tree.leaves(x)
    shape = arrays[0].shape[arrays[0].ndim > 1 :] if len(arrays) == 1 else None
    width, half = shape[-1] if shape else 1, _MOST_NEURONS // 2
    if width <= _MOST_NEURONS:
        return _Column(shape, np.arange(width), (width - 1) / 2 - np.arange(width))
    return _Column(shape, np.r_[:half, width - half : width], np.r_[half:0:-1, -1 : -half - 1 : -1])


def _draw_weights(ax: Axes, place: int, weight: np.ndarray, left: _Column, right: _Column) -> None:
    shown = weight[np.ix_(left.neurons, right.neurons)].ravel()
    segments = [[(place, start), (place + 1, end)] for start in left.heights for end in right.heights]
    thickest = 4 if len(shown) <= 25 else 1.5
    widths = 0.2 + thickest * np.abs(shown) / (np.abs(shown).max() or 1)
    colours = np.where(shown < 0, _NEGATIVE, _POSITIVE).tolist()
    ax.add_collection(LineCollection(segments, linewidths=widths, colors=colours, alpha=0.75))


def _title(layer: Layer, width: int, lines: int) -> str:
    return literal(textwrap.fill(label(layer), width, max_lines=lines, placeholder=" ..."))
