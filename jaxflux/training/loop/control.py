"""Decisions after each epoch, made inside the compiled loop: stopping early, and lowering the rate."""

from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp

from ...arrays import Tree, check_count
from ...descriptions import Description


class Plateau(Description):
    """For `train(..., plateau=)`: multiplies the rate by `factor` after `patience` epochs without progress.

    Progress is a fall by more than `threshold` of its size, in `val_loss`, or in `loss` without validation.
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

    def after_epoch(self, state: dict[str, Any], loss: Any) -> dict[str, Any]:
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

    def __post_init__(self) -> None:
        if self.patience is not None:
            check_count("patience", self.patience, 1)
        if not isinstance(self.plateau, Plateau | None):
            raise TypeError(f"plateau must be a jf.Plateau(factor, patience), but is {self.plateau!r}")

    def start(self, params: Tree, dtype: Any) -> tuple[dict[str, Any], Tree]:
        worst, zero = jnp.array(jnp.inf, dtype), jnp.int32(0)
        state = (
            {"scale": jnp.ones((), dtype), "best_value": worst, "plateau_count": zero} if self.plateau else {}
        )
        return (
            (state, None) if self.patience is None else (state | {"best_loss": worst, "waited": zero}, params)
        )

    def after_epoch(
        self, state: dict[str, Any], best: Tree, params: Tree, record: dict[str, Any]
    ) -> tuple[dict[str, Any], Tree]:
        loss = record.get("val_loss", record["loss"])
        new = {} if self.plateau is None else self.plateau.after_epoch(state, loss)
        if self.patience is not None:
            better = loss < state["best_loss"]
            new["best_loss"] = jnp.where(better, loss, state["best_loss"])
            new["waited"] = jnp.where(better, 0, state["waited"] + 1)
            best = jax.tree.map(lambda now, then: jnp.where(better, now, then), params, best)
        return {name: value.astype(state[name].dtype) for name, value in new.items()}, best

    def has_stopped(self, state: dict[str, Any]) -> Any:
        return False if self.patience is None else state["waited"] >= self.patience
