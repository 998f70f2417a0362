"""What training gives back, and the ways in which it can end early."""

import dataclasses
import enum
from typing import Any

import jax
import numpy as np

from .arrays import Tree
from .columns.records import Names


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """The state of a training run. Pass it in place of the parameters to continue it exactly.

    `epoch` and `step` count what is complete, and `history` has one value for each complete epoch.
    `best_params` are those of the epoch with the lowest `val_loss`, where `patience=` asked for them.
    Where a run has them, `predict`, `evaluate` and the exports use those. `cursor` is what else it takes to
    continue: the seed, the place within an epoch, and what the optimiser's state means. `names` has the
    `inputs`, `outputs` and `classes` of data that came with names. Later data is matched to them.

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

    def __repr__(self) -> str:
        last = "".join(
            f", {name}={values[-1]:.4g}"
            for name, values in self.history.items()
            if len(values) and values.ndim == 1
        )
        return f"Run(epoch={self.epoch}, step={self.step}{last}{', diverged' * bool(self.diverged)})"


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
    """The parameters that a `Run` stands for: its best if it has kept them, and else its last."""
    if isinstance(params_or_run, Several):
        raise TypeError(
            "these are several runs: use runs.predict(x), runs.best(), or model, run = runs.as_one()"
        )
    if not isinstance(params_or_run, Run):
        return params_or_run
    return params_or_run.params if params_or_run.best_params is None else params_or_run.best_params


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
