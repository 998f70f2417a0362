"""Many runs of one model in one compiled loop."""

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from ..arrays import as_array, as_seed, check_count, map_arrays
from ..data.batches import Peekable, is_at_hand, repeatable, whole_batches
from ..descriptions import Description
from ..layers import Layer
from ..layers.nesting import as_layer
from ..prediction import predict
from ..results import DivergenceError, Run
from .api import in_compute_dtype, train
from .continuing import marks_of
from .rules import check_optimizer
from .run import Runner, attach
from .step import at_rate
from .supervised import supervised_job


class Runs(Sequence[Run]):
    """The members of `train_many`, in order. One that diverged is marked, and holds its last finite state.

    >>> x = np.linspace(-1, 1, 20)[:, None]
    >>> runs = jf.train_many(jf.Dense(1, 1), jf.mse, (x, 2 * x), jf.Descent(0.5), seeds=3, epochs=99)
    >>> len(runs), runs.predict([[4]]).round(3).tolist()
    (3, [[8.0]])
    """

    def __init__(self, model: Layer, runs: Sequence[Run]) -> None:
        self.model, self._runs = model, list(runs)

    def __len__(self) -> int:
        return len(self._runs)

    def __getitem__(self, index: Any) -> Any:
        return Runs(self.model, self._runs[index]) if isinstance(index, slice) else self._runs[index]

    def __repr__(self) -> str:
        return f"Runs({self._runs})"

    def best(self, metric: str | None = None, *, highest: bool | None = None) -> Run:
        """The member that ends best in `metric`: by default `val_loss`, or `loss` without validation.

        Best is lowest for a loss and highest for accuracy; for another metric, say which with `highest`.
        A member that stopped early counts with its best epoch.
        """
        runs = self._sound()
        names = list(runs[0].history)
        metric = metric or ("val_loss" if "val_loss" in names else "loss")
        if metric not in names:
            raise KeyError(f"the history has no {metric!r}, only {names}")
        if highest is None and not metric.endswith(("loss", "accuracy")):
            raise ValueError(f"say whether a high {metric} is good: best({metric!r}, highest=True) or False")
        sign = -1 if (metric.endswith("accuracy") if highest is None else highest) else 1
        epoch = lambda run: -1 if run.best_params is None else np.nanargmin(run.history["val_loss"])
        return runs[int(np.nanargmin([sign * run.history[metric][epoch(run)] for run in runs]))]

    def predict(self, x: Any) -> Any:
        """The mean prediction of the members that didn't diverge, each at its best epoch if it has one."""
        total, runs = None, self._sound()
        for run in runs:
            output = predict(self.model, run, x)
            total = output if total is None else jax.tree.map(np.add, total, output)
        return jax.tree.map(lambda array: array / len(runs), total)

    def _sound(self) -> list[Run]:
        if not (runs := [run for run in self if not run.diverged]):
            raise ValueError(f"all {len(self)} members diverged: lower the learning rate")
        return runs


def train_many(
    model: Any,
    loss: Callable[..., Any],
    data: Any,
    optimizer: Any,
    *,
    seeds: int | Sequence[int] = 1,
    learning_rates: Sequence[float] | None = None,
    epochs: int = 1,
    progress: bool | None = None,
    **options: Any,
) -> Runs:
    """Trains a member for each seed and learning rate at once; the rates vary fastest.

    Each follows `train(model, model.init(seed, x), ..., seed=seed)` within rounding. `seeds` is a list,
    or a count from 0. With `learning_rates`, `optimizer` is one of our rules, or a function of the
    traced rate such as `optax.adam`.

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
    if unknown := options.keys() - (inspect.signature(supervised_job).parameters.keys() - {"seed", "rates"}):
        raise TypeError(
            f"train_many takes no {sorted(unknown)[0]}=: it has seeds=, and no callbacks or checkpoints"
        )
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
    example = next((batch[0] for batch in first if isinstance(batch, tuple) and batch), None)
    if options.get("compute_dtype") is None and _asks_for_float64(example):
        options["compute_dtype"] = np.float64
    starts = {
        seed: in_compute_dtype(model.init(seed, example), options.get("compute_dtype")) for seed in seeds
    }
    job = supervised_job(
        model,
        starts[seeds[0]],
        loss,
        source,
        optimizer,
        epochs=epochs,
        seed=np.array([seed for seed, _ in members], np.uint32),
        rates=None if learning_rates is None else np.array([rate for _, rate in members]),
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
        )
    except BaseException as error:
        attach(error, Runs(model, _separate(runner)))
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
            )
        )
    return runs
