"""What `train_many` gives: runs that can be compared, and that together are one model."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from ..layers import Ensemble, Layer
from ..prediction import predict
from ..results import Run, Several, params_of

if TYPE_CHECKING:
    import pandas as pd


def _blew_up(run: Run) -> bool:
    """Whether the loss only grew, a thousandfold or more. Such a run may have ended before it overflowed."""
    losses = np.asarray(run.history.get("loss", ()))
    return len(losses) > 1 and np.argmin(losses) == 0 and losses[-1] > 1000 * abs(losses[0])


class Runs(Several, Sequence[Run]):
    """The members of `train_many` or `minimize_many`, in order.

    One that diverged is marked, and holds its last finite state.
    `seeds` and `learning_rates` tell each member's. In place of parameters, `predict`, `evaluate`, `save` and
    the exports take the runs as one `Ensemble`.

    >>> x = np.linspace(-1, 1, 20)[:, None]
    >>> runs = jf.train_many(jf.Dense(1, 1), jf.mse, (x, 2 * x), jf.Descent(0.5), seeds=3, epochs=99)
    >>> len(runs), runs.predict([[4]]).round(3).tolist()
    (3, [[8.0]])
    """

    def __init__(
        self, model: Layer | None, runs: Sequence[Run], learning_rates: Sequence[Any] | None = None
    ) -> None:
        self.model, self._runs = model, list(runs)
        self.learning_rates = [None] * len(runs) if learning_rates is None else list(learning_rates)

    @property
    def seeds(self) -> list[int]:
        return [int(run.cursor["seed"]) for run in self]

    def __len__(self) -> int:
        return len(self._runs)

    def __getitem__(self, index: Any) -> Any:
        return (
            Runs(self.model, self._runs[index], self.learning_rates[index])
            if isinstance(index, slice)
            else self._runs[index]
        )

    def __repr__(self) -> str:
        return f"Runs({self._runs})"

    def best(self, metric: str | None = None, *, highest: bool | None = None) -> Run:
        """The member that ends best in `metric`: by default `val_loss`, or `loss` without validation.

        Best is lowest for a loss or `rmse`, and highest for accuracy or `r2`; else say which with `highest`.
        A member that stopped early counts with its best row.
        """
        runs = self._sound()
        names = list(runs[0].history)
        metric = metric or ("val_loss" if "val_loss" in names else "loss")
        if metric not in names:
            raise KeyError(f"the history has no {metric!r}, only {names}")
        if highest is None and not metric.endswith(("loss", "rmse", "accuracy", "r2")):
            raise ValueError(f"say whether a high {metric} is good: best({metric!r}, highest=True) or False")
        sign = -1 if (metric.endswith(("accuracy", "r2")) if highest is None else highest) else 1
        row = lambda run: -1 if run.best_params is None else np.nanargmin(run.history["val_loss"])
        return runs[int(np.nanargmin([sign * run.history[metric][row(run)] for run in runs]))]

    def to_frame(self) -> pd.DataFrame:
        """All members' histories in one table, with columns for their `seed` and their `rate`."""
        import pandas as pd

        rates = [rate if isinstance(rate, float) else np.nan for rate in self.learning_rates]
        frames = [run.to_frame() for run in self]
        return pd.concat(frames, keys=list(zip(self.seeds, rates)), names=["seed", "rate"]).reset_index()

    def predict(self, x: Any) -> Any:
        """The mean prediction of the members that didn't diverge, each at its best epoch if it has one."""
        total, runs = None, self._sound()
        for run in runs:
            output = predict(self._model(), run, x)
            total = output if total is None else jax.tree.map(np.add, total, output)
        return jax.tree.map(lambda array: array / len(runs), total)

    def spread(self, x: Any) -> Any:
        """The standard deviation of those members' predictions, which grows where there was no data."""
        first, *others = self._sound()
        start = predict(self._model(), first, x)
        sums = squares = jax.tree.map(lambda y: np.zeros(y.shape), start)
        for run in others:
            # From one member's outputs, so that a large mean doesn't swallow the spread.
            gaps = jax.tree.map(
                lambda y, s: np.subtract(y, s, dtype=float), predict(self._model(), run, x), start
            )
            sums = jax.tree.map(np.add, sums, gaps)
            squares = jax.tree.map(lambda total, gap: total + gap**2, squares, gaps)
        count = 1 + len(others)
        deviation = lambda a, b, y: np.sqrt(b / count - (a / count) ** 2).astype(y.dtype)
        return jax.tree.map(deviation, sums, squares, start)

    def as_one(self, model: Any = None, *, spread: bool = False) -> tuple[Ensemble, Run]:
        """Those members as an `Ensemble` of `model`, by default their own, and a `Run` of its parameters."""
        runs = self._sound()
        ensemble = Ensemble(self._model() if model is None else model, len(runs), spread=spread)
        return ensemble, Run(tuple(map(params_of, runs)), None, names=runs[0].names)

    def _model(self) -> Layer:
        if self.model is None:
            raise TypeError("these runs have an objective, but no model: use jf.predict(model, runs, x)")
        return self.model

    def _sound(self) -> list[Run]:
        if not (runs := [run for run in self if not (run.diverged or _blew_up(run))]):
            raise ValueError(f"all {len(self)} members diverged: lower the learning rate")
        return runs
