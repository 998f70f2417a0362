"""Decisions after each epoch, made inside the compiled loop: stopping early, and lowering the rate."""

import numbers
from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ..arrays import Tree
from ..descriptions import Description


def check_count(name: str, value: Any, least: int) -> None:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, but is {value!r}")


class Plateau(Description):
    """For `train(..., plateau=)`: multiplies the rate by `factor` after `patience` epochs without progress.

    Progress is a fall of more than `threshold`, relatively, in `val_loss`, or in `loss` without validation.
    The rate stays above `min_scale` times its start, and `history["rate_scale"]` records each epoch's factor.

    >>> flat = lambda p, batch, key: 1 + 0 * p
    >>> run = jf.minimize(flat, 0.0, jf.Descent(), epochs=6, plateau=jf.Plateau(0.5, 2))
    >>> run.history["rate_scale"].tolist()
    [1.0, 1.0, 1.0, 0.5, 0.5, 0.25]
    """

    factor: float = 0.1
    patience: int = 10
    _: KW_ONLY
    threshold: float = 1e-4
    min_scale: float = 0.0

    def __post_init__(self) -> None:
        check_count("Plateau's patience", self.patience, 1)
        if not 0 < self.factor < 1:
            raise ValueError(f"Plateau's factor must lie between 0 and 1, but is {self.factor!r}")

    def rule(self) -> Any:
        return optax.contrib.reduce_on_plateau(
            self.factor, self.patience, self.threshold, min_scale=self.min_scale
        )


class Control(Description):
    """Its state is a flat dict of arrays, which a `Run` keeps in its cursor, and the best parameters."""

    patience: int | None = None
    plateau: Plateau | None = None

    def __post_init__(self) -> None:
        if self.patience is not None:
            check_count("patience", self.patience, 1)
        if not isinstance(self.plateau, Plateau | None):
            raise TypeError(f"plateau must be a jf.Plateau(factor, patience), but is {self.plateau!r}")

    def start(self, params: Tree) -> tuple[dict[str, Any], Tree]:
        state = {} if self.plateau is None else self.plateau.rule().init(jnp.zeros(()))._asdict()
        if self.patience is None:
            return state, None
        return state | {"best_loss": jnp.array(jnp.inf, float), "waited": jnp.int32(0)}, params

    def after_epoch(
        self, state: dict[str, Any], best: Tree, params: Tree, record: dict[str, Any]
    ) -> tuple[dict[str, Any], Tree]:
        loss = record.get("val_loss", record["loss"])
        new = {}
        if self.plateau is not None:
            kind = optax.contrib.ReduceLROnPlateauState
            before = kind(**{name: state[name] for name in kind._fields})
            new = self.plateau.rule().update((), before, value=loss)[1]._asdict()
        if self.patience is not None:
            better = loss < state["best_loss"]
            new["best_loss"] = jnp.where(better, loss, state["best_loss"])
            new["waited"] = jnp.where(better, 0, state["waited"] + 1)
            best = jax.tree.map(lambda now, then: jnp.where(better, now, then), params, best)
        return {name: value.astype(state[name].dtype) for name, value in new.items()}, best

    def has_stopped(self, state: dict[str, Any]) -> Any:
        return False if self.patience is None else state["waited"] >= self.patience
