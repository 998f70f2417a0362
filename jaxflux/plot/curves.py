"""Learning curves."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from ..results import Run
from .canvas import axes_or_new, literal


def history(
    run: Run | Mapping[str, Any] | Sequence[Run],
    names: str | Sequence[str] | None = None,
    *,
    log: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """A curve for each of `names` in the run's history; by default for all.

    It runs over the history's steps if it has them, and else over the epochs, counted from 1.
    `run` may also be a history itself, or several runs, whose curves then share a colour for each name.
    `log` makes the vertical axis logarithmic.

    >>> ax = jf.plot.history({"loss": [0.9, 0.5, 0.2], "val_loss": [1.0, 0.7, 0.6]}, log=True)
    >>> [line.get_label() for line in ax.lines]
    ['loss', 'val_loss']
    """
    runs = [run] if isinstance(run, Run | Mapping) else list(run)
    histories = [member.history if isinstance(member, Run) else member for member in runs]
    recorded = [name for name, values in histories[0].items() if np.ndim(values) == 1] if runs else []
    by_steps = bool(runs) and all("step" in member for member in histories)
    curves = [name for name in recorded if not (by_steps and name == "step")]
    names = curves if names is None else [names] if isinstance(names, str) else list(names)
    if not names:
        raise ValueError("there is nothing to plot: the history is empty, or no names were given")
    if unknown := [name for name in names if name not in recorded]:
        raise ValueError(f"the history has no curve {unknown[0]!r}; it has {recorded}")

    ax = axes_or_new(ax)
    for name in names:
        style: dict[str, Any] = {"label": literal(name)}
        for member in histories:
            values = np.asarray(member[name], float)
            places = np.asarray(member["step"]) if by_steps else np.arange(1, len(values) + 1)
            # A callback may have added its figure to only some rows.
            places, values = places[~np.isnan(values)], values[~np.isnan(values)]
            marker = "o" if len(values) == 1 else ""
            (line,) = ax.plot(places, values, marker=marker, alpha=1 if len(runs) == 1 else 0.5, **style)
            style = {"color": line.get_color()}
    ax.set(xlabel="step" if by_steps else "epoch", ylabel=literal(names[0]) if len(names) == 1 else "")
    ax.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    ax.grid(True, alpha=0.3)
    if log:
        ax.set_yscale("log")
    if len(ax.get_legend_handles_labels()[0]) > 1:
        ax.legend()
    return ax
