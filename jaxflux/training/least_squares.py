"""The step of `LevenbergMarquardt`, which takes the place of gradient descent in the loop."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from ..arrays import Signature, Tree, count_numbers, signature
from ..descriptions import Description
from ..kernels import einsum
from ..layers.calling import full_precision
from ..layers.facts import MICROBATCH, TRAINING
from ..losses import mse
from ..losses.terms import aligned_weights
from ..losses.traits import declared
from ..optimisers.levenberg_marquardt import LevenbergMarquardt, Linearised
from ..runtime.placement import Placement
from ..runtime.slicing import even_rows, scan_slices
from .objective import Separability, Step, Supervised, evaluate_objective
from .options import Options
from .partition import Partition
from .step import TrainState

_MOST_WEIGHTS = 5000
# In numbers: the part of a Jacobian that is made at a time, and the most of one that must be held whole.
_AT_A_TIME, _MOST_HELD = 2**19, 2**28
# From the flat weights to the parameters.
Rebuild = Callable[[jax.Array], Tree]


def is_least_squares(optimizer: Any) -> bool:
    return isinstance(optimizer, LevenbergMarquardt)


def check_job(parts: Partition, shapes: Signature, options: Options, class_weights: Any = None) -> None:
    trainable = parts.split(shapes.abstract()).trainable
    if (count := count_numbers(trainable)) > _MOST_WEIGHTS:
        raise ValueError(
            f"LevenbergMarquardt solves for all parameters at once, and so takes at most {_MOST_WEIGHTS:,}, "
            f"but {count:,} would train. Use a smaller model, freeze some layers, or use jf.Adam"
        )
    if any(jnp.issubdtype(array.dtype, jnp.complexfloating) for array in trainable):
        raise TypeError("LevenbergMarquardt takes only real parameters")
    if any(jnp.issubdtype(array.dtype, jnp.floating) for array in parts.split(shapes.abstract()).statistics):
        raise ValueError(
            "LevenbergMarquardt converges long before running statistics, such as BatchNorm's, catch up. "
            "Freeze that layer, or use jf.Standardise"
        )
    meaningless = {
        "plateau": options.plateau,
        "microbatch": options.microbatch,
        "class_weights": class_weights,
        "compute_dtype": options.compute_dtype if options.mixed_dtype == "bfloat16" else None,
        **{f'record="{word}"': word for word in options.recorded.words},
    }
    for name, value in meaningless.items():
        if value is not None:
            raise ValueError(
                f"LevenbergMarquardt chooses its own steps and slices, in full precision, and takes no {name}"
            )


class OfResiduals(Description, builtin=True):
    """An objective for `minimize` that gives residuals, as one that gives the mean of their squares."""

    function: Any

    def _step(self, params: Tree, batch: Any, key: jax.Array) -> Step:
        result = self.function(params, batch, key)
        step = result if isinstance(result, Step) else Step(result)
        if jnp.shape((leaves := jax.tree.leaves(step.loss))[0]) == () and len(leaves) == 1:
            raise TypeError(
                "with LevenbergMarquardt the objective must give an array of residuals, such as "
                "prediction - target, and not one number"
            )
        flat = ravel_pytree(leaves)[0]
        return step._replace(loss=jnp.concatenate([flat.real, flat.imag]) if jnp.iscomplexobj(flat) else flat)

    def __call__(self, params: Tree, batch: Any, key: jax.Array) -> Step:
        step = self._step(params, batch, key)
        return step._replace(loss=jnp.mean(step.loss**2))

    def linearised(self, rebuild: Rebuild, weights: jax.Array, batch: Any, key: jax.Array) -> tuple[Any, ...]:
        curvature, slope, count = _whole(lambda w: self._step(rebuild(w), batch, key).loss, weights)
        return curvature / count, slope / count, count


class OfRows(Description, builtin=True):
    """A model's `mse`. Where its rows are proved apart, the Jacobian is made a few rows at a time."""

    objective: Supervised
    params: Signature
    placement: Placement

    def __post_init__(self) -> None:
        if (traits := declared(self.objective.loss)).function is not mse or not traits.is_mean:
            raise TypeError(
                "in train, LevenbergMarquardt minimises jf.mse and no other loss. For other residuals, use "
                "jf.minimize"
            )

    def __call__(self, params: Tree, batch: Any, key: jax.Array) -> Step:
        return self.objective(params, batch, key)

    def linearised(self, rebuild: Rebuild, weights: jax.Array, batch: Any, key: jax.Array) -> tuple[Any, ...]:
        x, y, *given = batch
        shares = jnp.broadcast_to(aligned_weights(given[0], y.shape) if given else 1, y.shape).astype(
            weights.dtype
        )
        rows = (
            x,
            jnp.where(shares > 0, y, 0),
            jnp.sqrt(shares / jnp.maximum(shares.sum(), jnp.finfo(shares.dtype).tiny)),
        )

        def residuals(weights: jax.Array, rows: Any) -> jax.Array:
            x, y, scale = rows
            return jnp.where(
                scale > 0, scale * (self.objective.forward(rebuild(weights), x, key)[0] - y), 0
            ).ravel()

        # A layer that draws or mixes rows fails the first proof, and one that drops an axis the second.
        model, count = self.objective.forward.model, jnp.count_nonzero(shares)
        proofs = (
            Separability(model, self.params, mode)(signature(batch), (n,))
            for mode, n in ((TRAINING, 2), (MICROBATCH, 1))
        )
        if len(y) <= 2 or not all(proofs):
            return *_whole(lambda w: residuals(w, rows), weights)[:2], count

        def add_slice(sums: tuple[Any, Any], part: Any, _: Any) -> tuple[Any, None]:
            twice = lambda w, row: (residuals(w, jax.tree.map(lambda a: a[None], row)),) * 2
            jacobian, values = jax.vmap(jax.jacrev(twice, has_aux=True), (None, 0))(weights, part)
            return jax.tree.map(
                jnp.add, sums, _products(jacobian.reshape(-1, len(weights)), values.ravel())
            ), None

        zeros = jnp.zeros((len(weights),) * 2, weights.dtype), jnp.zeros_like(weights)
        most = max(2, max(256, _AT_A_TIME // len(weights)) // (y.size // len(y)))
        return *scan_slices(
            add_slice, zeros, rows, even_rows(len(y), most * self.placement.shares), None, self.placement
        )[0], count


def _products(jacobian: jax.Array, residuals: jax.Array) -> tuple[jax.Array, jax.Array]:
    return einsum("ri,ro->io", jacobian, jacobian), residuals.astype(jacobian.dtype) @ jacobian


def _whole(function: Callable[[jax.Array], jax.Array], weights: jax.Array) -> tuple[Any, Any, int]:
    """The products from the whole Jacobian, made by rows or by columns, whichever are fewer."""
    count = jax.eval_shape(function, weights).size
    if count * len(weights) > _MOST_HELD:
        raise ValueError(
            f"LevenbergMarquardt would hold the slopes of {count:,} residuals for {len(weights):,} "
            f"parameters, and takes at most {_MOST_HELD:,}. Use fewer rows, or jf.train with a model that "
            "treats each row by itself"
        )
    if count < len(weights):
        values, back = jax.vjp(function, weights)
        jacobian = jax.lax.map(
            lambda unit: back(unit)[0], jnp.eye(count, dtype=values.dtype), batch_size=min(count, 32)
        )
    else:
        values, forward = jax.linearize(function, weights)
        jacobian = jax.lax.map(
            forward, jnp.eye(len(weights), dtype=weights.dtype), batch_size=min(len(weights), 32)
        ).T
    return *_products(jacobian.astype(weights.dtype), values), count


class Solve(Description, builtin=True):
    """`step(state, batch, key)`. As with a gradient, its figures are those from before the step."""

    problem: Any
    optimizer: LevenbergMarquardt
    layout: Partition

    def __call__(self, state: TrainState, batch: Any, key: jax.Array) -> TrainState:
        parts, peaks = state.params, self.layout.split(state.opt_state.peak)
        weights, unravel = ravel_pytree(parts.trainable)
        rebuild = lambda w: self.layout.join(parts._replace(trainable=unravel(w)), marked=True)
        step_at = lambda w: evaluate_objective(self.problem, rebuild(w), batch, key)
        with full_precision():
            step = step_at(weights)
            here = Linearised(step.loss, *self.problem.linearised(rebuild, weights, batch, key))
            new, new_state = self.optimizer.step(
                weights,
                state.opt_state._replace(peak=ravel_pytree(peaks.trainable)[0]),
                here,
                lambda w: step_at(w).loss,
            )
        # A slope that isn't finite would otherwise look like a minimum.
        new = new + (jnp.trace(here.curvature) * 0)
        opt_state = new_state._replace(
            peak=self.layout.join(peaks._replace(trainable=unravel(new_state.peak)))
        )
        return state._replace(
            params=parts._replace(trainable=unravel(new)),
            opt_state=opt_state,
            means=state.means.add(step.metrics, step.weight),  # type: ignore[arg-type]
        )
