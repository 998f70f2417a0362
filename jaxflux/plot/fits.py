"""How a regression's predictions lie against its targets."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from ..columns.matching import as_frame, in_order_of, is_frame
from ..metrics import r2, rmse
from .canvas import axes_or_new, literal


def parity(prediction: Any, target: Any, *, ax: Axes | None = None) -> Axes:
    """Predictions over their targets, with the line on which the two agree. The legend has `r2` and `rmse`.

    Both are `(N,)` or `(N, outputs)`, and each output gets a colour. A frame or a series gives the names.

    >>> jf.plot.parity([1, 2, 4], [1, 2, 3]).get_legend().get_texts()[0].get_text()
    'R² 0.5, RMSE 0.577'
    """
    outputs, ax = list(_outputs(prediction, target)), axes_or_new(ax)
    for name, found, true in outputs:
        pair = found[~np.isnan(true)], true[~np.isnan(true)]
        figures = f"R² {float(r2(*pair)):.4g}, RMSE {float(rmse(*pair)):.3g}"
        ax.scatter(true, found, s=12, alpha=0.6, label=f"{name}: {figures}" if len(outputs) > 1 else figures)
    ax.axline((np.nanmean(outputs[0][2]),) * 2, slope=1, color="0.3", linewidth=1)
    name = outputs[0][0] if len(outputs) == 1 else ""
    ax.set(xlabel=f"true {name}".strip(), ylabel=f"predicted {name}".strip())
    ax.set_aspect("equal", adjustable="datalim")
    ax.legend()
    return ax


def residuals(prediction: Any, target: Any, *, over: Any = None, ax: Axes | None = None) -> Axes:
    """`target - prediction` over the predictions, or `over` an input or the time. A pattern shows a misfit.

    >>> jf.plot.residuals([1, 2, 4], [1, 2, 3]).collections[0].get_offsets().tolist()
    [[1.0, 0.0], [2.0, 0.0], [4.0, -1.0]]
    """
    outputs = list(_outputs(prediction, target))
    if over is not None and np.shape(over) != outputs[0][1].shape:
        raise ValueError(
            f"over= needs a value for each of the {len(outputs[0][1])} rows, but has shape {np.shape(over)}"
        )
    ax, places = axes_or_new(ax), over
    if over is not None and any(isinstance(one, str) for one in over):
        places = [literal(one) if isinstance(one, str) else "(gap)" for one in over]
    for name, found, true in outputs:
        ax.scatter(found if over is None else places, true - found, s=12, alpha=0.6, label=name)
    ax.axhline(0, color="0.3", linewidth=1)
    name = outputs[0][0] if len(outputs) == 1 else ""
    along = f"predicted {name}".strip() if over is None else literal(getattr(over, "name", None) or "")
    ax.set(xlabel=along, ylabel=f"true minus predicted {name}".strip())
    if len(outputs) > 1:
        ax.legend()
    return ax


def _outputs(prediction: Any, target: Any) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    found, true = (np.asarray(a, float) for a in (in_order_of(prediction, target), target))
    found, true = (a[:, None] if a.ndim == 1 else a for a in (found, true))
    if found.shape != true.shape or true.ndim != 2 or not true.size:
        raise ValueError(
            "the prediction and the target must both be (N,) or (N, outputs), but are "
            f"{np.shape(prediction)} and {np.shape(target)}"
        )
    labels = list(as_frame(target).columns) if is_frame(target) else range(true.shape[1])
    for place, label in enumerate(labels):
        name = literal(label) if isinstance(label, str) else f"output {place}" * (len(labels) > 1)
        yield name, found[:, place], true[:, place]
