"""The compiled loop's decisions after each row of the history: stopping early, and lowering the rate."""

import numbers
from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp

from ...arrays import Tree, check_count
from ...descriptions import Description

# A run has converged once its loss has stayed within the tolerance for so many rows.
CALM_ROWS = 10


class Plateau(Description):
    """For `train(..., plateau=)`: multiplies the rate by `factor` after `patience` epochs without progress.

    Progress is a fall by more than `threshold` of its size, in `val_loss`, or in `loss` without validation.
    The rate stays above `min_scale` times its start, and `history["rate_scale"]` records each epoch's factor.
    With `every=`, it counts rows of the history in place of epochs.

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

    def after_row(self, state: dict[str, Any], loss: Any) -> dict[str, Any]:
        best = state["best_value"]
        better = loss < best * (1 - self.threshold * jnp.sign(best))
        count = jnp.where(better, 0, state["plateau_count"] + 1)
        lowered = jnp.maximum(state["scale"] * self.factor, self.min_scale)
        return {
            "scale": jnp.where(count >= self.patience, lowered, state["scale"]),
            "best_value": jnp.where(better, loss, best),
            "plateau_count": jnp.where(count >= self.patience, 0, count),
        }


class Control(Description, builtin=True):
    """Its state is a flat dict of arrays, which a `Run` keeps in its cursor, and the best parameters."""

    patience: int | None = None
    plateau: Plateau | None = None
    tolerance: float | None = None

    def __post_init__(self) -> None:
        if self.patience is not None:
            check_count("patience", self.patience, 1)
        if self.tolerance is not None and not (
            isinstance(self.tolerance, numbers.Real) and 0 <= self.tolerance < 1
        ):
            raise ValueError(
                f"tolerance must be a share of the loss, such as 1e-4, but is {self.tolerance!r}"
            )
        if not isinstance(self.plateau, Plateau | None):
            raise TypeError(f"plateau must be a jf.Plateau(factor, patience), but is {self.plateau!r}")

    def start(self, params: Tree, dtype: Any) -> tuple[dict[str, Any], Tree]:
        worst, zero = jnp.array(jnp.inf, dtype), jnp.int32(0)
        state = (
            {"scale": jnp.ones((), dtype), "best_value": worst, "plateau_count": zero} if self.plateau else {}
        )
        state |= {} if self.tolerance is None else {"calm_loss": worst, "calm": zero}
        return (
            (state, None) if self.patience is None else (state | {"best_loss": worst, "waited": zero}, params)
        )

    def after_row(
        self, state: dict[str, Any], best: Tree, params: Tree, record: dict[str, Any]
    ) -> tuple[dict[str, Any], Tree]:
        loss = record.get("val_loss", record["loss"])
        new = {} if self.plateau is None else self.plateau.after_row(state, loss)
        if self.patience is not None:
            better = loss < state["best_loss"]
            new["best_loss"] = jnp.where(better, loss, state["best_loss"])
            new["waited"] = jnp.where(better, 0, state["waited"] + 1)
            best = jax.tree.map(lambda now, then: jnp.where(better, now, then), params, best)
        if self.tolerance is not None:
            is_calm = abs(record["loss"] - state["calm_loss"]) <= self.tolerance * abs(record["loss"])
            new["calm_loss"] = jnp.where(is_calm, state["calm_loss"], record["loss"])
            new["calm"] = jnp.where(is_calm, state["calm"] + 1, 0)
        return {name: value.astype(state[name].dtype) for name, value in new.items()}, best

    def has_stopped(self, state: dict[str, Any]) -> Any:
        is_calm = self.tolerance is not None and state["calm"] >= CALM_ROWS
        return is_calm | (self.patience is not None and state["waited"] >= self.patience)

    @property
    def may_stop(self) -> bool:
        return self.patience is not None or self.tolerance is not None
