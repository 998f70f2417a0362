"""Many runs of one model in one compiled loop."""

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from ..arrays import Tree, as_array, as_seed, check_count, map_arrays
from ..data.batches import Peekable, is_at_hand, repeatable, whole_batches
from ..descriptions import Description
from ..layers.nesting import as_layer
from ..results import DivergenceError, Run, params_of
from .api import as_parameters, in_compute_dtype, train
from .continuing import marks_of
from .rules import check_optimizer
from .run import Runner, attach
from .runs import Runs
from .step import at_rate
from .supervised import supervised_job


def train_many(
    model: Any,
    loss: Callable[..., Any],
    data: Any,
    optimizer: Any,
    *,
    params: Tree = None,
    seeds: int | Sequence[int] = 1,
    learning_rates: Sequence[float] | None = None,
    epochs: int = 1,
    progress: bool | None = None,
    **options: Any,
) -> Runs:
    """Trains a member for each seed and learning rate at once; the rates vary fastest.

    Each follows `train(model, model.init(seed, x), ..., seed=seed)` within rounding. `seeds` is a list,
    or a count from 0. With `learning_rates`, `optimizer` is one of our rules, or a function of the
    traced rate such as `optax.adam`. With `params`, the members start from those: one tree or `Run` for
    all, or a list or the `Runs` of an earlier call, with one for each seed. Only their parameters are taken.

    `options` are those of `train`, but for callbacks and checkpoints. In JAX's 64-bit mode,
    members train in float64 if the inputs are, or with `compute_dtype=jnp.float64`.

    >>> x = np.linspace(-1, 1, 20)[:, None]
    >>> model, rates = jf.Dense(1, 1), [0.001, 0.5, 50.0]
    >>> runs = jf.train_many(model, jf.mse, (x, 2 * x), jf.Descent(), learning_rates=rates, epochs=50)
    >>> [run.diverged for run in runs], runs.best() is runs[1]
    ([False, False, True], True)
    """
    model = as_layer(model)
    check_count("epochs", epochs, 0)
    if unknown := options.keys() - (
        inspect.signature(supervised_job).parameters.keys() - {"seed", "rates", "names"}
    ):
        raise TypeError(
            f"train_many takes no {sorted(unknown)[0]}=: it has seeds=, and no callbacks or checkpoints"
        )
    given = list(params) if isinstance(params, list | Runs) else None
    seeds = len(given) if given and isinstance(seeds, int) and seeds == 1 else seeds
    seeds = [as_seed(seed) for seed in (range(seeds) if isinstance(seeds, int | np.integer) else seeds)]
    members = list(itertools.product(seeds, [None] if learning_rates is None else map(float, learning_rates)))
    if not members:
        raise ValueError("train_many needs at least one seed and one learning rate")
    if learning_rates is None:
        check_optimizer(optimizer)
    elif not (
        isinstance(getattr(optimizer, "learning_rate", None), float)
        if isinstance(optimizer, Description)
        else callable(optimizer)
    ):
        raise TypeError(
            "with learning_rates=, pass an optimiser with a fixed rate, as jf.Adam(), or a function of the "
            "rate, as "
            "optax.adam or lambda rate: jf.Adam(lambda step: rate * schedule(step))"
        )
    # A member that diverges runs again, and so needs the data again.
    data = repeatable(data) if epochs == 1 else data
    options["validation"] = repeatable(options.get("validation"))
    source = data if is_at_hand(data) or isinstance(data, Iterator) else Peekable(data)
    first = (
        source.peek(1) if isinstance(source, Peekable) else whole_batches(source) if is_at_hand(data) else ()
    )
    example = next((model._by_name(batch[0]) for batch in first if isinstance(batch, tuple) and batch), None)
    if options.get("compute_dtype") is None and _asks_for_float64(example):
        options["compute_dtype"] = np.float64
    if given is not None and not len(given) == len(seeds) == len(set(seeds)):
        raise ValueError(
            f"params has {len(given)} members' parameters, so it needs as many different seeds, not {seeds}"
        )
    given = (
        [model.init(seed, example) if params is None else params for seed in seeds]
        if given is None
        else given
    )
    starts = {
        seed: in_compute_dtype(as_parameters(params_of(one)), options.get("compute_dtype"))
        for seed, one in zip(seeds, given)
    }
    rates = [getattr(optimizer, "learning_rate", None) if rate is None else rate for _, rate in members]
    job = supervised_job(
        model,
        starts[seeds[0]],
        loss,
        source,
        optimizer,
        epochs=epochs,
        seed=np.array([seed for seed, _ in members], np.uint32),
        rates=None if learning_rates is None else np.array([rate for _, rate in members]),
        names=getattr(given[0], "names", None),
        **options,
    )
    stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *(starts[seed] for seed, _ in members))
    try:
        runner = Runner(job, stacked, None, progress=progress)
    except jax.errors.ConcretizationTypeError as error:
        error.add_note(
            "Each member's rate is traced. For a schedule, write lambda step: rate * schedule(step)"
        )
        raise

    def alone(seed: int, rate: float | None) -> Run:
        # Members aren't watched step by step, so one that failed runs again alone, to find where.
        try:
            rule = at_rate(optimizer, rate)
            return train(
                model, starts[seed], loss, data, rule, epochs=epochs, seed=seed, progress=False, **options
            )
        except DivergenceError as error:
            return dataclasses.replace(error.run, diverged=True)

    try:
        runner.train()
        return Runs(
            model,
            [alone(*member) if run.diverged else run for run, member in zip(_separate(runner), members)],
            rates,
        )
    except BaseException as error:
        attach(error, Runs(model, _separate(runner), rates))
        raise


def _asks_for_float64(x: Any) -> bool:
    arrays = jax.tree.leaves(map_arrays(lambda a: a if isinstance(a, list) else as_array(a), x))
    return jax.enable_x64.value and any(
        getattr(array, "dtype", type(array)) == np.float64 for array in arrays
    )


_member = jax.jit(lambda tree, i: jax.tree.map(lambda a: a[i], tree))


def _separate(runner: Runner) -> list[Run]:
    together, state = runner.current_run(), runner.placement.local(runner.at.state)
    runs = []
    for i, (epoch, fault) in enumerate(zip(*map(np.asarray, (state.epochs, state.fault)))):
        params, opt_state, best = _member((together.params, together.opt_state, together.best_params), i)
        cursor = {
            name: value[i, ...] if value.ndim else value
            for name, value in together.cursor.items()
            if name not in runner.marks
        }
        step = together.step
        if epoch < together.epoch:
            # This member stopped early.
            step = int(epoch) * ((together.step - runner.at.position) // together.epoch)
            cursor.pop("position", None)
        history = {name: values[:epoch, i].copy() for name, values in together.history.items()}
        runs.append(
            Run(
                params,
                opt_state,
                int(epoch),
                step,
                history,
                best,
                marks_of(runner.job, i) | cursor,
                bool(fault),
                together.names,
            )
        )
    return runs
