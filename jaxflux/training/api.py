"""`train`, `minimize` and `train_step`."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..arrays import Tree, as_seed, check_count, check_precision, checksum, signature, to_dtype, unmasked
from ..data.batches import is_at_hand
from ..layers.nesting import as_layer
from ..paths import PathLike
from ..results import Run, Several
from ..runtime.placement import Placement
from ..runtime.plan import Plan, given_plan
from ..traces.formulas import combine, formula_of
from ..traces.graph import trace
from ..trees import f64
from .checkpoints import Checkpoint
from .feeds import AnyBatch, open_feed
from .job import Job, layout_for
from .least_squares import OfResiduals, check_job, is_least_squares
from .loop.compiled import in_types
from .loop.control import Control, Plateau
from .objective import Objective, evaluate_objective, inspect_objective
from .partition import as_floats, partition
from .rules import check_optimizer, rule_of
from .run import Runner
from .step import Descend, Gradient
from .supervised import supervised_job

Callbacks = Iterable[Callable[[Run], Any]] | Callable[[Run], Any]


def train(
    model: Any,
    params: Tree | Run,
    loss: Callable[..., Any],
    data: Any,
    optimizer: Any,
    *,
    epochs: int = 1,
    validation: Any = None,
    metrics: Any = (),
    callbacks: Callbacks = (),
    frozen: Any = (),
    seed: int | None = None,
    progress: bool | None = None,
    patience: int | None = None,
    tolerance: float | None = None,
    plateau: Plateau | None = None,
    class_weights: Any = None,
    microbatch: int | None = None,
    compute_dtype: Any = None,
    checkpoint: PathLike | None = None,
    checkpoint_seconds: float = 60.0,
    devices: Any = None,
) -> Run:
    """Minimises `loss(model(params, x), y)` over `data`, in a compiled loop.

    Args:
        params: the starting parameters, or an earlier `Run` to continue for `epochs` more epochs.
        data: a `DataLoader`, one batch `(x, y)` or `(x, y, weights)`, or an iterable of such batches.
        optimizer: one of ours, or any optax transformation.
        validation: data on which `val_loss` and each metric are computed after each epoch.
        metrics: functions `f(prediction, target)`, or a dict of named ones.
        callbacks: functions `f(run)`, called after each epoch. Returning `jf.STOP` ends training.
        frozen: layers that don't change, by position, name or slice, or by a tuple that is a path.
        seed: drives shuffling and dropout. By default that of the run that is continued, or else a
            checksum of the parameters, so that a script repeats and a loop of calls draws anew.
        progress: whether to show a bar; by default on a terminal or in a notebook, after a second.
        patience: stop after so many epochs without a new lowest `val_loss`, and keep `run.best_params`.
        tolerance: stop once the loss has stayed within this share of one value for ten epochs.
        plateau: lower the rate when the loss stops falling.
        class_weights: one weight a class, as a list or a dict, or `"balanced"`.
        microbatch: accumulate each batch's gradient over slices of so many rows, to save memory.
        compute_dtype: `jnp.bfloat16` runs the model in it, with float32 weights, statistics and loss.
            `jnp.float64` widens the parameters.
        checkpoint: where to save the run: every `checkpoint_seconds`, when it is interrupted, and at the end.
        devices: devices to split each batch over, such as `jax.devices()`, or their number.

    Raises:
        DivergenceError: like any exception out of a run that has begun, with the last good state as `.run`.

    >>> x = np.linspace(-1, 1, 20)[:, None]
    >>> model = jf.Dense(1, 1)
    >>> run = jf.train(model, model.init(0), jf.mse, (x, 3 * x + 1), jf.Descent(0.5), epochs=100)
    >>> round(run.params["weight"].item(), 3), round(run.params["bias"].item(), 3)
    (3.0, 1.0)
    """
    layer = as_layer(model)
    params, earlier, seed = _starting_point(params, optimizer, epochs, seed)
    params = in_compute_dtype(params, compute_dtype)
    job = supervised_job(
        layer,
        params,
        loss,
        data,
        optimizer,
        epochs=epochs,
        seed=seed,
        validation=validation,
        metrics=metrics,
        frozen=frozen,
        patience=patience,
        tolerance=tolerance,
        names=earlier.names if earlier else None,
        plateau=plateau,
        class_weights=class_weights,
        microbatch=microbatch,
        compute_dtype=compute_dtype,
        devices=devices,
    )
    return _run(job, params, earlier, callbacks, progress, (checkpoint, checkpoint_seconds, model))


def minimize(
    objective: Objective,
    params: Tree | Run,
    optimizer: Any,
    data: Any = None,
    *,
    epochs: int = 1,
    callbacks: Callbacks = (),
    frozen: Any = (),
    seed: int | None = None,
    progress: bool | None = None,
    tolerance: float | None = None,
    plateau: Plateau | None = None,
    checkpoint: PathLike | None = None,
    checkpoint_seconds: float = 60.0,
    devices: Any = None,
) -> Run:
    """Minimises `objective(params, batch, key)`, which gives a number or a `Step`, over any tree of arrays.

    Without `data`, each epoch is one step with `batch=None`. The options are those of `train`; `plateau`
    follows a metric named `val_loss` if the objective reports one, and else the loss. For
    `LevenbergMarquardt` the objective gives residuals, in an array or a tree of them, and the loss is the
    mean of their squares.

    >>> run = jf.minimize(lambda p, batch, key: (p["x"] - 2) ** 2, {"x": 0.0}, jf.Descent(0.25), epochs=50)
    >>> round(run.params["x"].item(), 4)
    2.0
    """
    params, earlier, seed = _starting_point(params, optimizer, epochs, seed)
    placement = Placement.choose(devices, params, data if is_at_hand(data) else None)
    feed = open_feed(data, AnyBatch(), placement, epochs, seed)
    parts, shapes, batch = (
        partition(signature(params), frozen),
        signature(params),
        signature(feed.example).abstract(),
    )
    if solves := is_least_squares(optimizer):
        check_job(parts, shapes, plateau=plateau)
        objective = OfResiduals(objective)
    figures = inspect_objective(objective, parts, params, batch)
    # Nothing is known of an objective's rows, so its batches stay whole.
    plan = (given_plan() or Plan(tuned=True, packed=True))._replace(cores=0)
    layout = layout_for(plan, parts, optimizer, shapes)

    @functools.cache
    def measured() -> int:
        figures = lambda *args: evaluate_objective(objective, *args, jax.random.key(0)).metrics  # type: ignore[call-arg]
        return combine(formula_of(trace(figures, shapes.abstract(), batch)[0]), checksum(feed.known))

    gradient, control = (
        objective if solves else Gradient(objective, layout),
        Control(None, plateau, tolerance),
    )
    job = Job(
        gradient,
        optimizer,
        parts,
        layout,
        shapes,
        figures,
        feed,
        epochs,
        seed,
        control,
        plan,
        placement,
        placement,
        measured,
        names=earlier.names if earlier else None,
    )
    return _run(job, params, earlier, callbacks, progress, (checkpoint, checkpoint_seconds, None))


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
        params = as_parameters(params)
        return in_types(optimizer.init(as_floats(params)), rule_of(optimizer, signature(params)).types)

    def step(
        params: Tree, opt_state: Tree, batch: Any = None, key: Any = None
    ) -> tuple[Tree, Tree, jax.Array]:
        params = as_parameters(params)
        parts = partition(signature(params), frozen)
        if parts.statistics and any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(params)):
            # Another step over the same tree may be the one that keeps the statistics.
            inspect_objective(
                lambda params, *_: objective(params, batch, key),
                parts,
                params,
                None,
                may_drop_statistics=True,
            )
        descend = Descend(Gradient(objective, parts), optimizer, parts)
        new, opt_state, outcome = descend.update(optimizer, parts.split(params), opt_state, batch, key)
        return parts.join(new), opt_state, outcome.figures["loss"]

    return init, step


def _starting_point(
    start: Tree | Run, optimizer: Any, epochs: int, seed: Any
) -> tuple[Tree, Run | None, int]:
    check_count("epochs", epochs, 0)
    check_optimizer(optimizer)
    if isinstance(start, Several):
        raise TypeError(
            "train takes one run: pass runs.best(), or go on with jf.train_many(..., params=runs)"
        )
    earlier = start if isinstance(start, Run) else None
    params = as_parameters(earlier.params if earlier else start)
    if seed is None:
        seed = int(earlier.cursor.get("seed", 0)) if earlier else checksum(params)
    return params, earlier, as_seed(seed)


def as_parameters(params: Tree) -> Tree:
    def convert(leaf: Any) -> jax.Array:
        if isinstance(leaf, jax.Array):
            return leaf
        if not isinstance(leaf, np.ndarray | np.number | float | int):
            raise TypeError(
                f"expected parameters, as model.init(0) gives them, but found {leaf!r} in their place"
            )
        return jax.device_put(
            to_dtype(np.array(unmasked(leaf), float if isinstance(leaf, int) else None), None, True)
        )

    check_precision(params)
    return jax.tree.map(convert, params)


def in_compute_dtype(params: Tree, dtype: Any) -> Tree:
    return f64(params) if dtype is not None and jnp.dtype(dtype) == jnp.float64 else params


def _run(
    job: Job,
    params: Tree,
    earlier: Run | None,
    callbacks: Callbacks,
    progress: bool | None,
    checkpoint: tuple[PathLike | None, float, Any],
) -> Run:
    callbacks = [callbacks] if callable(callbacks) else list(callbacks)
    if not all(map(callable, callbacks)):
        raise TypeError(f"each callback must be a function of the run, but got {callbacks}")
    path, seconds, model = checkpoint
    saving = None if path is None else Checkpoint(path, seconds, model, earlier)
    return Runner(job, params, earlier, callbacks, progress, saving).train()
