"""One step of gradient descent: the only one, behind `train`, `minimize` and `train_step`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ..arrays import Tree
from ..descriptions import Description, is_builtin
from ..layers.calling import full_precision
from ..optimisers.base import is_elementwise
from .loop.means import Means
from .objective import evaluate_objective
from .partition import Parts
from .recording import GRAD_NORM


class Average(NamedTuple):
    """A weighted mean of the parameters after each step, and the sum of its weights."""

    params: Tree
    weight: Any


class TrainState(NamedTuple):
    """All that changes as one run trains. In the loop, trees of parameters are split into `Parts`."""

    params: Tree
    opt_state: Tree
    seed: Any
    # The run's number among the members of an ensemble, and its own learning rate if it has one.
    member: Any
    rate: Any
    means: Means
    control: dict[str, Any]
    best_params: Tree
    average: Any
    # How many rows of the history this call has ended, and which fault it has met, if any.
    rows: Any
    fault: Any

    @property
    def judged(self) -> Tree:
        """The parameters that validation uses."""
        return self.params if self.average is None else self.average.params


class Outcome(NamedTuple):
    """What a gradient function finds on a batch. `weight` is the batch's share in the row's means."""

    grads: list[Any]
    figures: dict[str, jax.Array]
    weight: jax.Array
    statistics: list[Any]


class Gradient(Description, builtin=True):
    """The plain gradient of an objective, on the whole batch. runtime/ has wrappers that cut the batch."""

    objective: Any
    layout: Any
    figures: Any = None

    def __call__(self, params: Parts, batch: Any, key: jax.Array) -> Outcome:
        def loss_of(trainable: list[Any]) -> tuple[Any, Any]:
            tree = self.layout.join(params._replace(trainable=trainable), marked=True)
            step = evaluate_objective(self.objective, tree, batch, key)
            new = params.statistics if step.params is None else self.layout.statistics_of(step.params, params)
            return step.loss, (step.metrics, step.weight, new)

        grads, found = jax.grad(loss_of, has_aux=True)(params.trainable)
        return Outcome(grads, *found)

    def nothing(self, params: Parts) -> Outcome:
        """The outcome of no rows, for an objective whose `figures` have this signature."""
        grads, figures = jax.tree.map(jnp.zeros_like, (params.trainable, self.figures.abstract()))
        return Outcome(grads, figures, figures["loss"], params.statistics)


class Descend(Description, builtin=True):
    """`step(state, batch, key)`: a gradient, and the optimiser's update for it."""

    gradient: Callable[[Parts, Any, jax.Array], Outcome]
    optimizer: Any
    layout: Any
    records_norm: bool = False

    def __call__(self, state: TrainState, batch: Any, key: jax.Array) -> TrainState:
        rule, scale = at_rate(self.optimizer, state.rate), state.control.get("scale")
        params, opt_state, outcome = self.update(rule, state.params, state.opt_state, batch, key, scale)
        # A loop's state must keep its types. They are those that the optimiser settles on.
        opt_state = jax.tree.map(_in_type_of, state.opt_state, opt_state)
        norm = {GRAD_NORM: optax.tree.norm(outcome.grads)} if self.records_norm else {}
        means = state.means.add(outcome.figures | norm, outcome.weight)
        return state._replace(params=params, opt_state=opt_state, means=means)

    def update(
        self, rule: Any, params: Parts, opt_state: Tree, batch: Any, key: jax.Array, scale: Any = None
    ) -> tuple[Parts, Tree, Outcome]:
        at = lambda trainable: self.gradient(params._replace(trainable=trainable), batch, key)

        # A line search differentiates this, and so gets the gradient in whichever way that is computed.
        @jax.custom_jvp
        def value_of(trainable: list[Any]) -> Any:
            return at(trainable).figures["loss"]

        @value_of.defjvp
        def _(primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
            grads, figures = at(*primals)[:2]
            slope = sum(jnp.sum(grad * tangent).real for grad, tangent in zip(grads, *tangents))
            return figures["loss"], jnp.asarray(slope, figures["loss"].dtype)

        with full_precision():
            outcome = at(params.trainable)
            moved = params._replace(statistics=outcome.statistics)
            # For a complex number JAX gives the conjugate of the way uphill.
            grads = [jnp.conj(grad) for grad in outcome.grads]
            apply = functools.partial(_applied, scale)
            trainable, opt_state = self.layout.update(
                rule, apply, grads, opt_state, moved, outcome.figures["loss"], value_of
            )
        return moved._replace(trainable=trainable), opt_state, outcome


def _applied(scale: Any, params: Tree, updates: Tree) -> Tree:
    return optax.apply_updates(
        params, updates if scale is None else jax.tree.map(lambda a: a * scale, updates)
    )


def _in_type_of(old: Any, new: Any) -> Any:
    return new if jnp.result_type(new) == old.dtype else jnp.asarray(new, old.dtype)


def at_rate(optimizer: Any, rate: Any) -> Any:
    """The optimiser, at a member's own learning rate if it has one."""
    if rate is None:
        return optimizer
    if isinstance(optimizer, Description):
        return dataclasses.replace(optimizer, learning_rate=rate)  # type: ignore[type-var]
    return optimizer(rate)


def at_any_rate(optimizer: Any) -> Any:
    """What to compile. For one of our rules with a fixed rate, one program takes any rate as a value."""
    is_ours = is_builtin(optimizer) and is_elementwise(optimizer)
    has_fixed_rate = is_ours and isinstance(getattr(optimizer, "learning_rate", None), float)
    return optimizer._with_fields(learning_rate=1.0) if has_fixed_rate else optimizer
