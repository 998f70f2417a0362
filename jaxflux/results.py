"""What training gives back, and the ways in which it can end early."""

import dataclasses
import enum

import jax
import numpy as np

from .arrays import Tree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """The state of a training run. Pass it in place of the parameters to continue it exactly.

    `epoch` and `step` count what is complete, and `history` has one value for each complete epoch.
    `best_params` are those of the epoch with the lowest `val_loss`, where `patience=` asked for them.
    Where a run has them, `predict`, `evaluate` and the exports use those. `cursor` is what else it takes to
    continue: the seed, the place within an epoch, and what the optimiser's state means.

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

    def __repr__(self) -> str:
        last = "".join(
            f", {name}={values[-1]:.4g}"
            for name, values in self.history.items()
            if len(values) and values.ndim == 1
        )
        return f"Run(epoch={self.epoch}, step={self.step}{last}{', diverged' * bool(self.diverged)})"


def params_of(params_or_run: Tree) -> Tree:
    """The parameters that a `Run` stands for: its best if it has kept them, and else its last."""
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
