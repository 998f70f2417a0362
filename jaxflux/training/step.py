"""One step of gradient descent: the only one, behind `train`, `minimize` and `train_step`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ..arrays import Tree
from ..layers.base import full_precision
from ..optimisers.modifiers import Modifier
from .freezing import assign_roles
from .packing import Packing, initial_state
from .sharing import AXIS, mean_over_cores, own_share
from .slicing import scan_slices

Objective = Callable[[Tree, Any, jax.Array], Any]


class Step(NamedTuple):
    """What an objective returns in place of a bare loss, to pass on more.

    `params` holds new running statistics, as `model.apply` gives them. `metrics` is a dict of figures,
    whose means over each epoch join the history. `weight` is this batch's share in those means: by
    default its number of rows.

    >>> objective = lambda p, batch, key: jf.Step((p - 3) ** 2, metrics={"p": p})
    >>> jf.minimize(objective, 0.0, jf.Descent(0.25), epochs=3).history["p"].tolist()
    [0.0, 1.5, 2.25]
    """

    loss: Any
    params: Tree = None
    metrics: dict[str, Any] | None = None
    weight: Any = None


class Outcome(NamedTuple):
    """What an objective found on a batch."""

    figures: dict[str, jax.Array]
    weight: jax.Array
    rest: list[Any]


def evaluate_objective(objective: Objective, params: Tree, batch: Any, key: jax.Array) -> Step:
    """The objective's result as a complete `Step`, whose metrics include the loss."""
    result = objective(params, batch, key)
    step = result if isinstance(result, Step) else Step(result)
    if isinstance(step.loss, tuple) or step.loss is None or jnp.shape(step.loss) != ():
        found = type(step.loss).__name__ if not hasattr(step.loss, "shape") else f"shape {step.loss.shape}"
        raise TypeError(f"the loss must be one number, or a jf.Step that holds one, but got {found}")
    if not all(
        isinstance(value, jax.Array | np.ndarray | np.number | int | float)
        for value in (step.metrics or {}).values()
    ):
        raise TypeError("Step(metrics=...) must be a flat dict of numbers or arrays")
    rows = next((len(leaf) for leaf in jax.tree.leaves(batch) if jnp.ndim(leaf)), 1)
    figures = jax.tree.map(_as_figure, {**(step.metrics or {}), "loss": step.loss})
    return step._replace(metrics=figures, weight=jnp.float32(rows if step.weight is None else step.weight))


def _as_figure(value: Any) -> jax.Array:
    return jnp.asarray(value, jnp.promote_types(jnp.result_type(value), jnp.float32))


def blend(mean: Tree, weight: jax.Array, new: Tree, new_weight: jax.Array) -> tuple[Tree, jax.Array]:
    """A running weighted mean, which unlike a sum can't overflow while its terms are finite."""
    total = weight + new_weight
    share = new_weight / jnp.maximum(total, jnp.finfo(jnp.float32).tiny)
    return jax.tree.map(lambda old, x: (old + (x - old) * share).astype(old.dtype), mean, new), total


def take_step(
    objective: Objective,
    optimizer: Any,
    packing: Packing,
    state: tuple[list[Any], list[Any], Tree],
    batch: Any,
    key: jax.Array,
    *,
    slice_rows: int | None = None,
    cores: int = 1,
    scale: Any = None,
) -> tuple[list[Any], Tree, Outcome]:
    """From `(live, rest, opt_state)` to the new `live` and `opt_state`, and what the objective found.

    With `slice_rows` or `cores`, the objective must be a weighted mean over rows, and with `cores` the batch
    `(x, y)` or `(x, y, weights)`. `scale` multiplies the update.
    """
    live, rest, opt_state = state
    batch, window = (batch, None) if cores == 1 else own_share(batch, cores)
    own = batch if window is None else window.cut(batch)

    def loss_of(live: list[Any], rest: list[Any], batch: Any, key: jax.Array) -> tuple[Any, Outcome]:
        step = evaluate_objective(objective, packing.unpack(live, rest, marked=True), batch, key)
        rest = rest if step.params is None else packing.new_rest(rest, step.params)
        return step.loss, Outcome(step.metrics or {}, step.weight, rest)

    def gradient(live: list[Any]) -> tuple[list[Any], Outcome]:
        if slice_rows is None:
            return jax.grad(loss_of, has_aux=True)(live, rest, own, key)

        def add_slice(total: Any, part: Any, number: Any) -> tuple[Any, None]:
            mean, weight, rest = total
            grads, outcome = jax.grad(loss_of, has_aux=True)(
                live, rest, part, jax.random.fold_in(key, number)
            )
            return (*blend(mean, weight, (grads, outcome.figures), outcome.weight), outcome.rest), None

        nothing = jax.tree.map(jnp.zeros_like, live), {"loss": _as_figure(jnp.zeros((), live[0].dtype))}
        ((grads, figures), *others), _ = scan_slices(
            add_slice, (nothing, jnp.float32(0), rest), batch, slice_rows, window
        )
        return grads, Outcome(figures, *others)

    def value_of(live: list[Any]) -> Any:
        if cores == 1:
            return loss_of(live, rest, batch, key)[0]
        # All cores hold the same parameters, so only the gradient of their mean does anything.
        loss, outcome = loss_of(jax.lax.pmean(live, AXIS), rest, own, key)
        return mean_over_cores(loss, outcome.weight)[0]

    with full_precision():
        grads, outcome = gradient(live)
        if cores > 1:
            (grads, figures), weight = mean_over_cores((grads, outcome.figures), outcome.weight)
            outcome = Outcome(figures, weight, outcome.rest)
        # For a complex number JAX gives the conjugate of the way uphill.
        grads = [jnp.conj(grad) for grad in grads]
        updates, new_state = packing.updates(
            optimizer, grads, opt_state, live, outcome.figures["loss"], value_of
        )
    if scale is not None:
        updates = [update * scale for update in updates]
    # A loop's state must keep its dtypes, whatever a schedule or a line search computes in.
    new_state = jax.tree.map(_in_dtype_of, opt_state, new_state)
    return list(optax.apply_updates(live, updates)), new_state, outcome  # type: ignore[arg-type]


def _in_dtype_of(old: Any, new: Any) -> Any:
    return new if jnp.result_type(new) == jnp.result_type(old) else jnp.asarray(new, jnp.result_type(old))


def check_optimizer(optimizer: Any) -> None:
    if isinstance(optimizer, Modifier):
        raise TypeError(
            f"{optimizer} changes a gradient but takes no step: use jf.OptimiserChain({optimizer}, jf.Adam())"
        )
    if isinstance(optimizer, type) or not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"expected an optimiser, such as jf.Adam() or optax.adam(1e-3), but got {optimizer!r}"
        )


def train_step(
    objective: Objective, optimizer: Any, frozen: Any = ()
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """`(init, step)` for a loop of your own. Both are pure: put `step` under `jax.jit`.

    `init(params)` gives the optimiser's state, and `step(params, opt_state, batch, key)` gives
    `(params, opt_state, loss)`. `objective` and `frozen` are as for `minimize`.

    >>> init, step = jf.train_step(lambda p, batch, key: (p["a"] * p["b"] - 1) ** 2, jf.Descent(0.5), ["b"])
    >>> params = {"a": jnp.zeros(()), "b": jnp.ones(())}
    >>> params, _, loss = jax.jit(step)(params, init(params), None, jax.random.key(0))
    >>> float(params["a"]), float(params["b"]), float(loss)
    (1.0, 1.0, 1.0)
    """
    check_optimizer(optimizer)

    def init(params: Tree) -> Tree:
        return initial_state(optimizer, jax.tree.map(jnp.asarray, params))

    def step(
        params: Tree, opt_state: Tree, batch: Any = None, key: Any = None
    ) -> tuple[Tree, Tree, jax.Array]:
        params = jax.tree.map(jnp.asarray, params)
        packing = Packing(params, assign_roles(params, frozen), optimizer, join=False)
        state = (*packing.pack(params), packing.pack_state(opt_state))
        live, packed, outcome = take_step(objective, optimizer, packing, state, batch, key)
        return (
            packing.unpack(live, outcome.rest),
            packing.unpack_state(packed, opt_state),
            outcome.figures["loss"],
        )

    return init, step
