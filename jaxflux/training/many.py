"""Many runs of one model, or of one objective, in one compiled loop."""

import bisect
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypedDict, Unpack

import jax
import numpy as np

from ..arrays import Tree, as_array, as_seed, map_arrays
from ..data.batches import Peekable, as_parts, is_at_hand, repeatable, whole_batches
from ..data.per_host import PerHost, devices_for, for_placement
from ..descriptions import Description
from ..layers import Layer
from ..layers.nesting import as_layer
from ..results import DivergenceError, Run, names_in, params_of
from ..runtime.choosing import gathered, under_the_users_mesh, working_on
from ..runtime.members import for_members
from ..trees import f64
from .api import as_parameters, at_home, minimize, train
from .continuing import marks_of
from .general import general_job
from .job import Job
from .loop.control import Plateau
from .objective import Objective
from .options import Options, Start
from .rules import check_optimizer
from .run import Runner, attach
from .runs import Runs
from .step import at_rate
from .supervised import supervised_job


class _Shared(TypedDict, total=False):
    """`Options` as keywords, for editors."""

    epochs: int | None
    steps: int | None
    every: int | None
    validation: Any
    metrics: Any
    record: Any
    frozen: Any
    patience: int | None
    tolerance: float | None
    plateau: Plateau | None
    augment: Any
    ema: float | None
    microbatch: int | None
    compute_dtype: Any
    devices: Any
    shard_params: bool


def train_many(
    model: Any,
    loss: Callable[..., Any],
    data: Any,
    optimizer: Any,
    *,
    params: Tree = None,
    seeds: int | Sequence[int] = 1,
    learning_rates: Sequence[float] | None = None,
    progress: bool | None = None,
    class_weights: Any = None,
    **shared: Unpack[_Shared],
) -> Runs:
    """Trains a member for each seed and learning rate at once; the rates vary fastest.

    Each follows `train(model, model.init(seed, x), ..., seed=seed)` within rounding. `seeds` is a list,
    or a count from 0. With `learning_rates`, `optimizer` is one of our rules, or a function of the
    traced rate such as `optax.adam`. With `params`, the members start from those: one tree or `Run` for
    all, or a list or the `Runs` of an earlier call, with one for each seed. Only their parameters are taken.

    The other options are those of `train`, but for callbacks and checkpoints. In JAX's 64-bit mode,
    members train in float64 if the inputs are, or with `compute_dtype=jnp.float64`.

    >>> x = np.linspace(-1, 1, 20)[:, None]
    >>> model, rates = jf.Dense(1, 1), [0.001, 0.5, 50.0]
    >>> runs = jf.train_many(model, jf.mse, (x, 2 * x), jf.Descent(), learning_rates=rates, epochs=50)
    >>> [run.diverged for run in runs], runs.best() is runs[1]
    ([False, False, True], True)
    """
    model, (data, options) = as_layer(model), _for_members("train_many", data, shared)
    own = data.data if isinstance(data, PerHost) else data
    source = own if is_at_hand(own) or isinstance(own, Iterator) else Peekable(own)
    first = source.peek(1) if isinstance(source, Peekable) else whole_batches(own) if is_at_hand(own) else ()
    source = source if own is data else PerHost(source)
    batch = next((as_parts(batch) for batch in first if isinstance(batch, tuple | dict)), None)
    example = batch and model._by_name(batch[0])
    if options.get("compute_dtype") is None and _asks_for_float64(example):
        options["compute_dtype"] = np.float64
    if batch and (augment := Options(**options).augment).functions:
        example = augment.example((model.convert(example, None), *batch[1:]))

    def job(start: Start, data: Any) -> Job:
        return supervised_job(model, start, loss, data, optimizer, Options(**options), class_weights)

    def alone(params: Tree, seed: int, rule: Any) -> Run:
        own = {"seed": seed, "progress": False, "class_weights": class_weights, **options}
        return train(model, params, loss, data, rule, **own)

    given = list(params) if isinstance(params, list | Runs) else lambda seed: params
    starts = _starts(given if params is not None else lambda seed: model.init(seed, example), seeds)
    return _run(model, job, alone, starts, source, optimizer, learning_rates, Options(**options), progress)


def minimize_many(
    objective: Objective,
    params: Callable[[int], Tree] | Tree,
    optimizer: Any,
    data: Any = None,
    *,
    seeds: int | Sequence[int] = 1,
    learning_rates: Sequence[float] | None = None,
    progress: bool | None = None,
    **shared: Unpack[_Shared],
) -> Runs:
    """`minimize` for each seed and learning rate at once, as `train_many` is for `train`.

    `params` is a function from a seed to the starting parameters, such as `model.init`. It may also be one
    tree or `Run` for all members, or the `Runs` of an earlier call.

    >>> wells = lambda p, batch, key: (p**2 - 1) ** 2
    >>> runs = jf.minimize_many(wells, lambda seed: seed - 0.5, jf.Descent(), seeds=2, steps=99)
    >>> [round(run.params.item(), 3) for run in runs]
    [-1.0, 1.0]
    """
    data, options = _for_members("minimize_many", data, shared)
    job = lambda start, data: general_job(objective, start, data, optimizer, Options(**options))

    def alone(params: Tree, seed: int, rule: Any) -> Run:
        return minimize(objective, params, rule, data, seed=seed, progress=False, **options)

    given = list(params) if isinstance(params, Runs) else params if callable(params) else lambda seed: params
    starts = _starts(given, seeds)
    return _run(None, job, alone, starts, data, optimizer, learning_rates, Options(**options), progress)


def _for_members(name: str, data: Any, options: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The data and the options, in forms that a member which diverges can read again."""
    if unknown := options.keys() - _Shared.__optional_keys__:
        raise TypeError(f"{name} takes no {min(unknown)}=: it has seeds=, and no callbacks or checkpoints")
    checked = Options(**options)
    if isinstance(data, PerHost):
        own, options = _for_members(name, data.data, options)
        return PerHost(own), options
    if isinstance(data, Iterator) and checked.steps is not None:
        raise ValueError(
            f"{name} reads the data again for a member that diverges, so with steps= it takes no iterator. "
            "Pass an object whose __iter__ starts afresh"
        )
    data = repeatable(data) if checked.epochs == 1 else data
    return data, {**options, "validation": repeatable(checked.validation)}


def _starts(given: list[Tree] | Callable[[int], Tree], seeds: Any) -> list[tuple[int, Tree]]:
    """Each seed with its parameters or its run."""
    if isinstance(given, list) and isinstance(seeds, int) and seeds == 1:
        seeds = len(given)
    seeds = [as_seed(seed) for seed in (range(seeds) if isinstance(seeds, int | np.integer) else seeds)]
    if not isinstance(given, list):
        return [(seed, given(seed)) for seed in seeds]
    if not len(given) == len(seeds) == len(set(seeds)):
        raise ValueError(
            f"params has {len(given)} members' parameters, so it needs as many different seeds, not {seeds}"
        )
    return list(zip(seeds, given))


def _run(
    model: Layer | None,
    job_for: Callable[[Start, Any], Job],
    alone: Callable[[Tree, int, Any], Run],
    starts: list[tuple[int, Tree]],
    data: Any,
    optimizer: Any,
    learning_rates: Sequence[float] | None,
    options: Options,
    progress: bool | None,
) -> Runs:
    trees = [(seed, as_parameters(params_of(given))) for seed, given in starts]
    trees = [(seed, f64(tree) if options.widens else tree) for seed, tree in trees]
    own_rates = [None] if learning_rates is None else list(map(float, learning_rates))
    if not (members := [(*start, rate) for start, rate in itertools.product(trees, own_rates)]):
        raise ValueError("there must be at least one seed and one learning rate")
    _check_takes_rates(optimizer) if learning_rates is not None else check_optimizer(optimizer)
    seeds, params, rates = zip(*members)
    traced_rates = None if learning_rates is None else np.array(rates)
    shown_rates = [getattr(optimizer, "learning_rate", None) if rate is None else rate for rate in rates]

    def again(seed: int, params: Tree, rate: float | None) -> Run:
        # Members aren't watched step by step, so one that failed runs again alone, to find where.
        try:
            return alone(params, seed, at_rate(optimizer, rate))
        except DivergenceError as error:
            return dataclasses.replace(error.run, diverged=True)

    at_hand = data if is_at_hand(data) else None
    devices = devices_for(options.devices, params[0], data, options.validation)
    with working_on(devices, params[0], at_hand, options.shard_params) as home:
        data = for_placement(data, home)
        home = home if isinstance(data, PerHost) else for_members(home, len(members))
        start = Start(
            at_home(params[0], home), home, np.array(seeds, np.uint32), traced_rates, names_in(starts[0][1])
        )
        stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *gathered(params, home))
        job = job_for(start, data)
        try:
            runner = Runner(job, stacked, None, progress=progress)
        except jax.errors.ConcretizationTypeError as error:
            error.add_note(
                "Each member's rate is traced. For a schedule, write lambda step: rate * schedule(step)"
            )
            raise
        try:
            runner.train()
            with under_the_users_mesh():
                runs = [
                    again(*member) if run.diverged else run for run, member in zip(_separate(runner), members)
                ]
            return Runs(model, runs, shown_rates)
        except BaseException as error:
            if hasattr(error, "run") or not home.hosts.are_several:
                with under_the_users_mesh():
                    attach(error, Runs(model, _separate(runner), shown_rates))
            raise


def _check_takes_rates(optimizer: Any) -> None:
    is_ours = isinstance(optimizer, Description)
    if not (isinstance(getattr(optimizer, "learning_rate", None), float) if is_ours else callable(optimizer)):
        raise TypeError(
            "with learning_rates=, pass an optimiser with a fixed rate, as jf.Adam(), or a function of the "
            "rate, as optax.adam or lambda rate: jf.Adam(lambda step: rate * schedule(step))"
        )


def _asks_for_float64(x: Any) -> bool:
    arrays = jax.tree.leaves(map_arrays(lambda a: a if isinstance(a, list) else as_array(a), x))
    return jax.enable_x64.value and any(
        getattr(array, "dtype", type(array)) == np.float64 for array in arrays
    )


_member = jax.jit(lambda tree, i: jax.tree.map(lambda a: a[i], tree))


def _separate(runner: Runner) -> list[Run]:
    together, at, job = runner.current_run(), runner.at, runner.job
    rows, faults, control = runner.placement.fetch((at.state.rows, at.state.fault, at.state.control))
    have_stopped = np.broadcast_to(job.options.control.has_stopped(control), len(rows))
    steps, runs = together.cursor["row_steps"], []
    for i, has_stopped in enumerate(have_stopped):
        count = rows[i] if has_stopped else len(steps)
        cursor = {
            name: value[i, ...] if value.ndim else value
            for name, value in together.cursor.items()
            if name not in (*runner.marks, "row_steps")
        }
        epoch, step = together.epoch, together.step
        if has_stopped:
            step = int(steps[count - 1])
            epoch, position = _epoch_at(step, job.feed.per_epoch, runner.epoch_ends)
            gone = ("open_row", "position", "filled", "weight", "mean_", "error_", "opening")
            cursor = {name: value for name, value in cursor.items() if not name.startswith(gone)}
            cursor |= {"position": np.asarray(position), "filled": np.asarray(0)} if position else {}
        history = {
            name: (values[:count, i] if values.ndim > 1 else values[:count]).copy()
            for name, values in together.history.items()
        }
        cursor |= marks_of(job, i) | {"row_steps": steps[:count].copy()}
        params, opt_state, best, average = _member(
            (together.params, together.opt_state, together.best_params, together.ema_params), i
        )
        runs.append(
            Run(
                params,
                opt_state,
                epoch,
                step,
                history,
                best,
                cursor,
                bool(faults[i]),
                together.names,
                average,
            )
        )
    return runs


def _epoch_at(step: int, per_epoch: int | None, epoch_ends: list[int]) -> tuple[int, int]:
    """The epochs that are complete at this step, and the position within the next."""
    if per_epoch:
        return divmod(step, per_epoch)
    epochs = bisect.bisect_right(epoch_ends, step)
    return epochs, step - (epoch_ends[epochs - 1] if epochs else 0)
