"""Turning the arguments of `minimize` and `minimize_many` into a job."""

import functools
import warnings
from typing import Any

import jax

from ..arrays import Signature, Tree, signature
from ..descriptions import Description
from ..layers.calling import inlined
from ..metrics.metric import by_name
from ..runtime.members import by_members
from ..runtime.plan import given_plan
from ..runtime.slicing import Sliced, slice_sizes
from ..traces.formulas import combine, formula_of
from ..traces.graph import trace
from ..traces.rows import is_mean_over_rows
from .feeds import AnyBatch, open_feed
from .general_validation import open_general_validation
from .job import Job, general_plan, layout_for
from .least_squares import OfResiduals, check_job, is_least_squares
from .objective import General, Objective, Step, evaluate_objective, inspect_objective
from .options import Options, Start
from .partition import partition
from .step import Gradient, at_any_rate

_UNCUT = (
    "microbatch= is not used, since the objective isn't proved to be a mean over the rows of its batch. If "
    "it is one, say so: return jf.Step(loss, weight=w), where w is what the mean divides by, such as the "
    "number of rows"
)


def general_job(function: Objective, start: Start, data: Any, optimizer: Any, options: Options) -> Job:
    if not callable(function):
        raise TypeError(f"the objective must be a function of (params, batch, key), but is {function!r}")
    home, reader = start.home, AnyBatch()
    feed = open_feed(reader.learn_names(data), reader, home, options.epochs, start.seed)
    shapes, batch = signature(start.params), options.augment.shapes(signature(feed.example))
    parts, solves = partition(shapes, options.frozen), is_least_squares(optimizer)
    if solves:
        check_job(parts, shapes, options)

    def objective_with(figures: dict[str, Any], training: bool) -> Any:
        general = General(function, options.mixed_dtype, tuple(figures.items()), training)
        return OfResiduals(general) if solves else general

    objective = objective_with(options.recorded.functions, True)
    figures = inspect_objective(objective, parts, start.params, batch.abstract())
    # Nothing is known of an objective's rows, so its batches stay whole unless slices are asked for.
    plan = (given_plan() or general_plan(home)._replace(members_in_turn=solves))._replace(cores=0)
    layout = layout_for(plan, parts, at_any_rate(optimizer), shapes, home)
    gradient: Any = objective if solves else Gradient(objective, layout, figures)
    if options.microbatch is not None:
        is_mean = _IsMean(objective, Signature(parts.marked, shapes.arrays))
        if batch.rows is None or not is_mean(batch, slice_sizes(batch.rows, options.microbatch)):
            warnings.warn(_UNCUT, stacklevel=3)
        gradient = Sliced(gradient, options.microbatch, is_mean, own_keys=True, placement=home)

    judged, reported = None, figures.abstract()
    if options.validation is not None:
        judge = objective_with(by_name(options.metrics, taken=("loss",)), False)
        judged = open_general_validation(options.validation, reader, judge, shapes, home, plan)
        if "val_loss" in reported:
            raise ValueError(
                "the objective reports a val_loss, and so would validation=: leave one of them out"
            )

    @functools.cache
    def measured() -> int:
        values = lambda *args: evaluate_objective(objective_with({}, True), *args, jax.random.key(0)).metrics  # type: ignore[call-arg]
        known = (feed if judged is None else judged.data).checksum()
        return combine(formula_of(trace(values, shapes.abstract(), batch.abstract())[0]), known)

    what = start, options, gradient, optimizer, parts, layout, figures
    return Job(*what, feed, plan, home, by_members(home, start.members), measured, judged)


class _IsMean(Description, builtin=True):
    """Whether the objective is declared or proved to be the mean of its values on slices of given sizes."""

    objective: Any
    params: Signature

    def __call__(self, batch: Signature, sizes: tuple[int, ...]) -> bool:
        answers = vars(self).setdefault("_answers", {})
        if (batch, sizes) not in answers:
            answers[batch, sizes] = sizes == (batch.rows,) or self._holds(batch, sizes)
        return answers[batch, sizes]

    def _holds(self, batch: Signature, sizes: tuple[int, ...]) -> bool:
        is_declared = False

        def loss(params: Tree, batch: Any) -> Any:
            nonlocal is_declared
            result = self.objective(params, batch, jax.random.key(0))
            is_declared = isinstance(result, Step) and result.weight is not None
            return evaluate_objective(lambda *_: result, params, batch, jax.random.key(0)).loss

        rows: Any = batch.rows
        with inlined():
            graph = lambda rows: trace(loss, self.params.abstract(), batch.abstract(rows))[0]
            whole = graph(rows)
            # JAX leaves operations out on an axis of length 1, so another size serves for that.
            parts = {size if size > 1 else 2 if rows > 2 else 3 for size in sizes}
            try:
                return is_declared or all(is_mean_over_rows(whole, graph(n), (rows, n), True) for n in parts)
            except Exception:  # It takes only whole batches.
                return False
