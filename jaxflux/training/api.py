"""`train` and `minimize`."""

import os
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from ..arrays import Tree, as_seed
from ..layers.nesting import as_layer
from .checkpoints import Checkpoint
from .control import Control, Plateau, check_count
from .engine import Engine, Job
from .feeds import open_feed
from .freezing import assign_roles
from .jobs import is_placeable, supervised_job
from .loop import Loop
from .placement import Placement
from .readers import AnyBatch
from .run import Run
from .step import Objective, check_optimizer

Callbacks = Iterable[Callable[[Run], Any]] | Callable[[Run], Any]
Path = str | os.PathLike[str]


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
    plateau: Plateau | None = None,
    class_weights: Any = None,
    microbatch: int | None = None,
    compute_dtype: Any = None,
    checkpoint: Path | None = None,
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
        seed: drives shuffling and dropout. By default 0, or that of the run that is continued.
        progress: whether to show a bar; by default on a terminal or in a notebook, after a second.
        patience: stop after so many epochs without a new lowest `val_loss`, and keep `run.best_params`.
        plateau: lower the rate when the loss stops falling.
        class_weights: one weight a class, as a list or a dict, or `"balanced"`.
        microbatch: accumulate each batch's gradient over slices of so many rows, to save memory.
        compute_dtype: `jnp.bfloat16` runs the model in it, with float32 weights, statistics and loss.
        checkpoint: where to save the run: every `checkpoint_seconds`, on Ctrl-C or SIGTERM, and at the end.
        devices: devices to split each batch over, such as `jax.devices()`, or their number.

    Raises:
        DivergenceError, KeyboardInterrupt: with the last good state as `.run`.

    >>> x = np.linspace(-1, 1, 20)[:, None]
    >>> model = jf.Dense(1, 1)
    >>> run = jf.train(model, model.init(0), jf.mse, (x, 3 * x + 1), jf.Descent(0.5), epochs=100)
    >>> round(run.params["weight"].item(), 3), round(run.params["bias"].item(), 3)
    (3.0, 1.0)
    """
    layer = as_layer(model)
    params, earlier, seed = _starting_point(params, optimizer, epochs, seed)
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
    plateau: Plateau | None = None,
    checkpoint: Path | None = None,
    checkpoint_seconds: float = 60.0,
    devices: Any = None,
) -> Run:
    """Minimises `objective(params, batch, key)`, which gives a number or a `Step`, over any tree of arrays.

    Without `data`, each epoch is one step with `batch=None`. The options are those of `train`; `plateau`
    follows a metric named `val_loss` if the objective reports one, and else the loss.

    >>> run = jf.minimize(lambda p, batch, key: (p["x"] - 2) ** 2, {"x": 0.0}, jf.Descent(0.25), epochs=50)
    >>> round(run.params["x"].item(), 4)
    2.0
    """
    params, earlier, seed = _starting_point(params, optimizer, epochs, seed)
    placement = Placement.choose(devices, params, data if is_placeable(data) else None)
    feed = open_feed(data, AnyBatch(), placement, epochs, seed)
    roles = assign_roles(params, frozen)
    loop = Loop(objective, optimizer, roles, placement, Control(None, plateau), has_metrics=True)
    job = Job(loop, feed, epochs, seed, watched=feed.arrays)
    return _run(job, params, earlier, callbacks, progress, (checkpoint, checkpoint_seconds, None))


def _starting_point(
    start: Tree | Run, optimizer: Any, epochs: int, seed: Any
) -> tuple[Tree, Run | None, int]:
    check_count("epochs", epochs, 0)
    check_optimizer(optimizer)
    earlier = start if isinstance(start, Run) else None
    if seed is None:
        seed = int(earlier.cursor.get("seed", 0)) if earlier else 0
    return jax.tree.map(_as_parameter, earlier.params if earlier else start), earlier, as_seed(seed)


def _as_parameter(leaf: Any) -> jax.Array:
    if isinstance(leaf, jax.Array):
        return leaf
    if not isinstance(leaf, np.ndarray | np.number | float | int):
        raise TypeError(
            f"expected parameters, as model.init(0) gives them, but found {leaf!r} in their place"
        )
    return jax.device_put(np.array(leaf, float if isinstance(leaf, int) else None))


def _run(
    job: Job,
    params: Tree,
    earlier: Run | None,
    callbacks: Callbacks,
    progress: bool | None,
    checkpoint: tuple[Path | None, float, Any],
) -> Run:
    job.callbacks, job.progress = [callbacks] if callable(callbacks) else list(callbacks), progress
    if not all(map(callable, job.callbacks)):
        raise TypeError(f"each callback must be a function of the run, but got {job.callbacks}")
    path, seconds, model = checkpoint
    if path is not None:
        job.checkpoint = Checkpoint(path, seconds, model, continues=earlier is not None)
    return Engine(job, params, earlier).train()
