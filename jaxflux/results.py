"""What training gives back, and the ways in which it can end early."""

import dataclasses
import enum
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from .arrays import Tree
from .columns.records import Names

if TYPE_CHECKING:
    import pandas as pd


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """The state of a training run. Pass it in place of the parameters to continue it exactly.

    `epoch` and `step` count what is complete. `history` has a row of figures for each epoch, or for every so
    many steps. `best_params` are those of the row with the lowest `val_loss`, where `patience=` asked for
    them, and `ema_params` are the average that `ema=` asked for. `predict`, `evaluate` and the exports use
    the first of those two that a run has. `cursor` is what else it takes to continue: the seed, the place
    within an epoch, and what the optimiser's state means. `names` has the `inputs`, `outputs` and `classes`
    of data that came with names. Later data is matched to them.

    >>> model = jf.Dense(1, 1)
    >>> run = jf.train(model, model.init(0), jf.mse, ([[1], [2]], [[2], [4]]), jf.Descent(), epochs=3)
    >>> run.epoch, run.step, run.history["loss"].shape
    (3, 3, (3,))
    """

    params: Tree
    opt_state: Tree
    epoch: int = 0
    step: int = 0
    history: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    best_params: Tree = None
    cursor: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    diverged: bool = False
    names: Names | None = dataclasses.field(default=None, metadata={"static": True})
    ema_params: Tree = None

    def to_frame(self) -> pd.DataFrame:
        """The history as a table, indexed by the step if it has one, and else by the epoch from 1.

        A figure that is an array gets a column for each entry, such as `errors_0` and `errors_1`.

        >>> run = jf.minimize(lambda p, batch, key: p**2, 4.0, jf.Descent(0.25), epochs=2)
        >>> run.to_frame().to_dict()
        {'loss': {1: 16.0, 2: 4.0}}
        """
        import pandas as pd

        frame = pd.DataFrame(columns_of(self.history), copy=True)
        if "by_steps" in self.cursor:
            return frame.set_index("step")
        return frame.set_axis(pd.RangeIndex(1, len(frame) + 1, name="epoch"))

    def __repr__(self) -> str:
        last = "".join(f", {name}={value}" for name, value in latest_figures(self.history).items())
        return f"Run(epoch={self.epoch}, step={self.step}{last}{', diverged' * bool(self.diverged)})"


def latest_figures(history: dict[str, np.ndarray]) -> dict[str, str]:
    return {
        name: f"{values[-1]:.4g}"
        for name, values in history.items()
        if len(values) and values.ndim == 1 and name != "step"
    }


def columns_of(history: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The history with one number a row in each column."""
    return {
        "_".join([name, *map(str, entry)]): values[:, *entry]
        for name, values in history.items()
        for entry in np.ndindex(values.shape[1:])
    }


def ended_rows(run: Run) -> int:
    """A call that ends within a row leaves that row open, and the next call writes it again."""
    return len(run.history.get("loss", ())) - ("open_row" in run.cursor)


def row_steps(run: Run) -> np.ndarray:
    """The step at which each row of the history ends; NaN for a run from a version that kept no record."""
    rows, steps = len(run.history.get("loss", ())), run.cursor.get("row_steps", ())
    return np.asarray(steps) if len(steps) == rows > 0 else np.full(rows, np.nan if rows else 0)


class Several:
    """The base of `Runs`, for the code beneath training that takes them in place of parameters."""

    def as_one(self, model: Any = None) -> tuple[Any, Run]:
        raise NotImplementedError


def as_one(model: Any, params: Tree) -> tuple[Any, Tree]:
    """The model and its parameters or, for several runs, their ensemble and its."""
    return params.as_one(model) if isinstance(params, Several) else (model, params)


def names_in(params_or_run: Tree) -> Names | None:
    return params_or_run.names if isinstance(params_or_run, Run) else None


def params_of(params_or_run: Tree) -> Tree:
    """The parameters that a `Run` stands for: its best, or else its averaged, or else its last ones."""
    if isinstance(params_or_run, Several):
        raise TypeError(
            "these are several runs: use runs.predict(x), runs.best(), or model, run = runs.as_one()"
        )
    if not isinstance(params_or_run, Run):
        return params_or_run
    choices = params_or_run.best_params, params_or_run.ema_params, params_or_run.params
    return next((params for params in choices if params is not None), None)


class _Signal(enum.Enum):
    STOP = "a callback returns this to end training"


STOP = _Signal.STOP


class DivergenceError(FloatingPointError):
    """A loss, a parameter or the optimiser's state stopped being finite.

    `step` says when, and `run` is the last finite state.

    >>> model = jf.Dense(1, 1)
    >>> try:
    ...     jf.train(model, model.init(0), jf.mse, ([[1], [2]], [[2], [4]]), jf.Descent(1e6), epochs=99)
    ... except jf.DivergenceError as error:
    ...     error.step == error.run.step + 1
    True
    """

    def __init__(self, message: str, run: Run) -> None:
        super().__init__(message, run)
        self.run = run
        self.step = run.step + 1

    def __str__(self) -> str:
        return self.args[0]
