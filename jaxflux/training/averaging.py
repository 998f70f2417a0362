"""`ema=`: an average of the weights, in which each step counts `decay` times as much as the next."""

from typing import Any

import jax
import jax.numpy as jnp

from ..descriptions import Description
from .step import Average, TrainState


class Averaged(Description, builtin=True):
    """`step`, followed by the average's update. The starting weights, which may be random, have no share."""

    step: Any
    decay: float

    def __call__(self, state: TrainState, batch: Any, key: jax.Array) -> TrainState:
        state = self.step(state, batch, key)
        old, weight = state.average
        # Written with 1 - decay, since float32 holds few of that difference's digits in the decay itself.
        weight = weight + (1 - (1 - self.decay) * weight)

        def blend(average: Any, now: Any) -> Any:
            is_real = jnp.issubdtype(now.dtype, jnp.inexact)
            return average + (now - average) * (1 / weight).astype(now.dtype) if is_real else now

        trainable, statistics = jax.tree.map(blend, old[:2], state.params[:2])
        return state._replace(
            average=Average(old._replace(trainable=trainable, statistics=statistics), weight)
        )
