"""Levenberg and Marquardt's method for a sum of squares. `training/least_squares.py` gives it the problem."""

import math
import numbers
from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from .base import Optimiser

__all__ = ["LevenbergMarquardt"]

# The damping grows faster with each failure, so that this many span all that matters.
_MOST_TRIES = 9
# All parameters are damped alike, which suits a net, but none by more than so many times its own curvature.
_MOST_DAMPED = 1000
# MacKay's estimate suits an average over nets, and a single net needs several times as much to ignore noise.
_CAUTION = 5
# Errors that are yet to be fitted would pass for noise, so the penalty starts small and grows by degrees.
_FIRST, _GROWTH = 1e-5, 1.4


class DampingState(NamedTuple):
    """`peak` has the greatest curvature that each parameter has had."""

    damping: Any
    penalty: Any
    peak: Any


class Linearised(NamedTuple):
    """For residuals `r` with the Jacobian `J`, scaled so that `r @ r` is the loss: `J.T @ J` and `J.T @ r`.

    `count` is the number of residuals that have weight.
    """

    loss: Any
    curvature: jax.Array
    slope: jax.Array
    count: Any


class LevenbergMarquardt(Optimiser):
    """Minimises a mean of squares plus `penalty` times the sum of the squared parameters, by Gauss-Newton
    steps that are damped until the sum falls. For `train` with `mse`, and for `minimize` with residuals.

    `penalty="auto"` estimates the penalty from the data at each step (after MacKay, 1992), which keeps a net
    from fitting noise. `damping` is the first step's, as a share of the mean curvature. A step takes time in
    proportion to the rows and to the square of the parameters, of which there may be 5,000.

    >>> x = np.linspace(0, 1, 50)
    >>> residuals = lambda p, batch, key: p["a"] * jnp.exp(-p["k"] * x) - 3 * np.exp(-2 * x)
    >>> run = jf.minimize(residuals, {"a": 1.0, "k": 1.0}, jf.LevenbergMarquardt(), epochs=10)
    >>> round(run.params["a"].item(), 3), round(run.params["k"].item(), 3)
    (3.0, 2.0)
    """

    penalty: float | str = 0.0
    _: KW_ONLY
    damping: float = 0.1

    def __post_init__(self) -> None:
        is_size = lambda value: isinstance(value, numbers.Real) and 0 <= float(value) < math.inf
        if not (is_size(self.penalty) or self.penalty == "auto") or not (
            is_size(self.damping) and self.damping
        ):
            raise ValueError(
                'LevenbergMarquardt: penalty must be "auto" or at least 0, and damping positive, '
                f"but they are {self.penalty!r} and {self.damping!r}"
            )
        self.penalty, self.damping = (
            self.penalty if self.penalty == "auto" else float(self.penalty),
            float(self.damping),
        )

    def transformation(self) -> optax.GradientTransformation:
        def update(*_: Any, **__: Any) -> Any:
            raise TypeError(
                "LevenbergMarquardt needs the residuals, and not just a gradient: pass it by itself to "
                "jf.train with jf.mse, or to jf.minimize with an objective that gives residuals"
            )

        return optax.GradientTransformation(
            lambda params: DampingState(
                jnp.float32(self.damping), jnp.float32(0), jax.tree.map(jnp.zeros_like, params)
            ),
            update,
        )

    def step(
        self, weights: jax.Array, state: DampingState, here: Linearised, loss_at: Callable[[jax.Array], Any]
    ) -> tuple[jax.Array, DampingState]:
        """The next vector of weights, or the same if no step lowers the sum. `state.peak` is a vector too."""
        dtype, identity = weights.dtype, jnp.eye(len(weights), dtype=weights.dtype)
        penalty = jnp.asarray(state.penalty if self.penalty == "auto" else self.penalty, dtype)
        # So that neither the unit of the residuals nor their number changes what a damping means.
        unit = jnp.maximum(jnp.trace(here.curvature) / len(weights), jnp.finfo(dtype).tiny)
        peak = jnp.maximum(state.peak, jnp.diagonal(here.curvature))
        unit = jnp.where(peak > 0, jnp.minimum(unit, _MOST_DAMPED * peak), unit)
        slope = here.slope + penalty * weights

        def attempt(carried: tuple[Any, ...]) -> tuple[Any, ...]:
            tries, damping = carried[0], carried[1] * 2.0 ** carried[0].astype(dtype)
            factor = jax.lax.linalg.cholesky(
                here.curvature + jnp.diag(penalty + damping * unit), symmetrize_input=False
            )
            change = -jax.scipy.linalg.cho_solve((factor, True), slope)
            loss = loss_at(weights + change).astype(dtype)
            fall = here.loss - loss - penalty * change @ (2 * weights + change)
            # A matrix that rounding has left indefinite gives NaN, which fails like any other bad step.
            gain = jnp.where(fall > 0, fall / jnp.abs(change @ (damping * unit * change - slope)), 0)
            return tries + 1, damping, gain.astype(dtype), change, loss, factor

        zero = jnp.zeros((), dtype)
        start = jnp.int32(0), state.damping.astype(dtype), zero, jnp.zeros_like(weights), zero, identity
        _, damping, gain, change, loss, factor = jax.lax.while_loop(
            lambda c: (c[0] < _MOST_TRIES) & ~(c[2] > 0), attempt, start
        )
        new = weights + change
        if self.penalty == "auto":
            inverse = jax.scipy.linalg.solve_triangular(factor, identity, lower=True)
            # How many of the weights the data determines.
            fitted = jnp.clip(
                len(weights) - (penalty + damping * unit) @ jnp.sum(inverse**2, 0), 0, here.count
            )
            penalty = (
                fitted
                * loss
                / (jnp.maximum(here.count - fitted, 1) * jnp.maximum(new @ new, jnp.finfo(dtype).eps))
            )
            penalty = jnp.minimum(_CAUTION * penalty, jnp.maximum(_GROWTH * state.penalty, _FIRST * loss))
        # Nielsen's rule (1999): less damping, the better the linear model foretold the fall.
        damping = jnp.maximum(
            damping * jnp.maximum(1 / 3, 1 - (2 * gain - 1) ** 3), jnp.finfo(dtype).eps ** 1.5
        )
        moved = DampingState(jnp.float32(damping), jnp.float32(penalty), peak)
        still = DampingState(jnp.float32(self.damping), state.penalty, peak)
        return jax.tree.map(lambda a, b: jnp.where(gain > 0, a, b), (new, moved), (weights, still))
