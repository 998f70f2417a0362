"""`train`, `minimize` and `train_step`."""

from collections.abc import Callable, Generator, Iterable
from typing import Any

import jax
import numpy as np

from ..arrays import Tree, as_seed, check_precision, checksum, on_key_data, signature, to_dtype, unmasked
from ..blocks import block
from ..data.batches import is_at_hand
from ..data.checks import require_same_parameters
from ..data.per_host import devices_for, for_placement
from ..layers.nesting import as_layer
from ..paths import PathLike
from ..results import Run, Several
from ..runtime.choosing import working_on
from ..runtime.hosts import is_split_over_hosts, whole_on_host
from ..runtime.placement import Placement
from ..runtime.shares import is_spread
from ..trees import f64
from .callbacks import Callback, Callbacks
from .checkpoints import Checkpoint
from .feeds.tape import Tape
from .general import general_job
from .loop.compiled import in_types
from .loop.control import Plateau
from .objective import General, Objective, inspect_objective
from .options import Options, Start
from .partition import as_floats, partition
from .rules import check_optimizer, rule_of
from .run import Runner
from .step import Descend, Gradient
from .supervised import supervised_job


def train(
    model: Any,
    params: Tree | Run,
    loss: Callable[..., Any],
    data: Any,
    optimizer: Any,
    *,
    epochs: int | None = None,
    steps: int | None = None,
    every: int | None = None,
    validation: Any = None,
    metrics: Any = (),
    record: Any = (),
    callbacks: Iterable[Callback] | Callback = (),
    frozen: Any = (),
    seed: int | None = None,
    progress: bool | None = None,
    patience: int | None = None,
    tolerance: float | None = None,
    plateau: Plateau | None = None,
    class_weights: Any = None,
    augment: Any = None,
    ema: float | None = None,
    microbatch: int | None = None,
    compute_dtype: Any = None,
    checkpoint: PathLike | None = None,
    checkpoint_seconds: float = 60.0,
    devices: Any = None,
    shard_params: bool = False,
) -> Run:
    """Minimises `loss(model(params, x), y)` over `data`, in a compiled loop.

    Args:
        params: the starting parameters, or an earlier `Run` to continue for so many more epochs or steps.
        loss: gives a number, or a dict of terms, which are added up and each recorded.
        data: a `DataLoader`, one batch `(x, y)` or `(x, y, weights)`, or an iterable of such batches.
        optimizer: one of ours, or any optax transformation.
        epochs: how many passes to make over the data; by default one.
        steps: how many batches to train on, in place of `epochs`. The data may then be endless.
        every: end a row of the history every so many steps, in place of every epoch. Validation, callbacks,
            `patience`, `tolerance` and `plateau` go by rows.
        validation: data on which `val_loss` and each metric are computed for each row.
        metrics: functions `f(prediction, target)`, or a dict of named ones.
        record: what else the history shall hold: `"grad_norm"`, `"learning_rate"`, and metrics of the
            training batches.
        callbacks: functions `f(run)`, called after each row. One may return `jf.STOP` to end training, or a
            dict of figures to add to the row.
        frozen: layers that don't change, by position, name or slice, or by a tuple that is a path.
        seed: drives shuffling and dropout. By default that of the run that is continued, or else a
            checksum of the parameters, so that a script repeats and a loop of calls draws anew.
        progress: whether to show a bar; by default on a terminal or in a notebook, after a second.
        patience: stop after so many rows without a new lowest `val_loss`, and keep `run.best_params`.
        tolerance: stop once the loss has stayed within this share of one value for ten rows.
        plateau: lower the rate when the loss stops falling.
        class_weights: one weight a class, as a list or a dict, or `"balanced"`.
        augment: `f(batch, key)` gives the batch to train on, inside the loop. A list is applied in turn.
        ema: the decay of an average of the weights, which validation uses and `run.ema_params` keeps.
        microbatch: accumulate each batch's gradient over slices of so many rows, to save memory.
        compute_dtype: `jnp.bfloat16` runs the model in it, with float32 weights, statistics and loss.
            `jnp.float64` widens the parameters.
        checkpoint: where to save the run: every `checkpoint_seconds`, when it is interrupted, and at the end.
        devices: devices to split each batch over, such as `jax.devices()`, or their number. By default
            those over which the parameters or the data are sharded, if any.
        shard_params: split the parameters and the optimiser's state over the devices too.

    Raises:
        DivergenceError: like any exception out of a run that has begun, with the last good state as `.run`.

    >>> x = np.linspace(-1, 1, 20)[:, None]
    >>> model = jf.Dense(1, 1)
    >>> run = jf.train(model, model.init(0), jf.mse, (x, 3 * x + 1), jf.Descent(0.5), epochs=100)
    >>> round(run.params["weight"].item(), 3), round(run.params["bias"].item(), 3)
    (3.0, 1.0)
    """
    options = Options.among(locals())
    with _starting_point(params, data, optimizer, seed, options) as (start, earlier, data):
        job = supervised_job(as_layer(model), start, loss, data, optimizer, options, class_weights)
        saving = (
            None
            if checkpoint is None
            else Checkpoint(checkpoint, checkpoint_seconds, model, earlier, start.home)
        )
        return Runner(job, start.params, earlier, Callbacks(callbacks), progress, saving).train()


def minimize(
    objective: Objective,
    params: Tree | Run,
    optimizer: Any,
    data: Any = None,
    *,
    epochs: int | None = None,
    steps: int | None = None,
    every: int | None = None,
    validation: Any = None,
    metrics: Any = (),
    record: Any = (),
    callbacks: Iterable[Callback] | Callback = (),
    frozen: Any = (),
    seed: int | None = None,
    progress: bool | None = None,
    patience: int | None = None,
    tolerance: float | None = None,
    plateau: Plateau | None = None,
    augment: Any = None,
    ema: float | None = None,
    microbatch: int | None = None,
    compute_dtype: Any = None,
    checkpoint: PathLike | None = None,
    checkpoint_seconds: float = 60.0,
    devices: Any = None,
    shard_params: bool = False,
) -> Run:
    """Minimises `objective(params, batch, key)` over any tree of arrays, with the options of `train`.

    The objective gives a number, a dict of terms to add up, or a `Step`. Without `data`, each epoch is one
    step with `batch=None`. On the `validation` batches it runs with every layer in inference, and with
    `training=False` if it has such a parameter. Functions in `metrics` and `record` take the objective's
    arguments. Without `validation`, `plateau` follows a figure that it reports as `val_loss`.
    For `LevenbergMarquardt` it gives residuals, in an array or a tree of them, and the loss is the mean of
    their squares.

    >>> run = jf.minimize(lambda p, batch, key: (p["x"] - 2) ** 2, {"x": 0.0}, jf.Descent(0.25), steps=50)
    >>> round(run.params["x"].item(), 4)
    2.0
    """
    options = Options.among(locals())
    with _starting_point(params, data, optimizer, seed, options) as (start, earlier, data):
        job = general_job(objective, start, data, optimizer, options)
        saving = (
            None
            if checkpoint is None
            else Checkpoint(checkpoint, checkpoint_seconds, None, earlier, start.home)
        )
        return Runner(job, start.params, earlier, Callbacks(callbacks), progress, saving).train()


def train_step(
    objective: Objective, optimizer: Any, frozen: Any = (), *, metrics: bool = False
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """`(init, step)` for a loop of your own. Both are pure: put `step` under `jax.jit`.

    `init(params)` gives the optimiser's state, and `step(params, opt_state, batch, key)` gives
    `(params, opt_state, loss)`. With `metrics=True`, the last is a dict of the loss, its terms and the
    `Step`'s metrics. `objective` and `frozen` are as for `minimize`.

    >>> init, step = jf.train_step(lambda p, batch, key: (p["a"] * p["b"] - 1) ** 2, jf.Descent(0.5), ["b"])
    >>> params = {"a": jnp.zeros(()), "b": jnp.ones(())}
    >>> params, _, loss = jax.jit(step)(params, init(params), None, jax.random.key(0))
    >>> float(params["a"]), float(params["b"]), float(loss)
    (1.0, 1.0, 1.0)
    """
    check_optimizer(optimizer)
    objective = General(objective)

    def init(params: Tree) -> Tree:
        params = as_parameters(params)
        rule = rule_of(optimizer, shapes := signature(params), partition(shapes, frozen).frozen)
        return in_types(optimizer.init(as_floats(params)), rule.types)

    def step(params: Tree, opt_state: Tree, batch: Any = None, key: Any = None) -> tuple[Tree, Tree, Any]:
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
        return parts.join(new), opt_state, outcome.figures if metrics else outcome.figures["loss"]

    return init, step


@block
def _starting_point(
    given: Tree | Run, data: Any, optimizer: Any, seed: Any, options: Options
) -> Generator[tuple[Start, Run | None, Any]]:
    check_optimizer(optimizer)
    if isinstance(given, Several):
        raise TypeError(
            "train takes one run: pass runs.best(), or go on with jf.train_many(..., params=runs)"
        )
    earlier = given if isinstance(given, Run) else None
    params = as_parameters(earlier.params if earlier else given)
    devices = devices_for(options.devices, params, data, options.validation)
    with working_on(devices, params, data if is_at_hand(data) else None, options.shard_params) as home:
        if seed is None:
            seed = int(earlier.cursor.get("seed", 0)) if earlier else _checksum(params, home)
        params = at_home(f64(params) if options.widens else params, home)
        start = Start(params, home, as_seed(seed), names=earlier.names if earlier else None)
        yield start, earlier, Tape.or_else(for_placement(data, home), earlier)


def _checksum(params: Tree, home: Placement) -> int:
    if not any(map(is_split_over_hosts, leaves := jax.tree.leaves(params))):
        return checksum(params)
    total = 0
    with home.hosts.in_step("the seed"):
        for leaf in leaves:
            total = checksum(on_key_data(whole_on_host, leaf), total)
    return total


def at_home(params: Tree, home: Placement) -> Tree:
    """The parameters, without a mesh of the user's in their types. All hosts must have the same."""
    require_same_parameters(params, home)
    return home.put(params) if any(map(is_spread, jax.tree.leaves(params))) else params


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
