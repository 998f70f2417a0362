"""Turning the arguments of `train` and `train_many` into a job."""

import functools
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..activation_functions import identity
from ..arrays import Signature, checksum, signature
from ..cores import available_cores
from ..data.batches import is_at_hand, whole_batches
from ..data.pairs import Pairs
from ..descriptions import cached_for_builtins
from ..layers import Layer
from ..layers.facts import TRAINING
from ..losses.matching import on_logits
from ..losses.traits import declared, traits_of
from ..metrics.metric import Metric, by_name, prediction_first
from ..metrics.reading import reading_of
from ..metrics.scikit import is_scikits
from ..prediction import uncut_warning
from ..runtime.cpu.devices import may_use_cores
from ..runtime.members import by_members
from ..runtime.plan import Plan, given_plan
from ..traces.formulas import combine, formula_of
from ..traces.graph import trace
from .assembly import Assembly, Machine, assemble
from .augmenting import AugmentedPairs
from .feeds import open_feed
from .feeds.sources import Feed, Resident
from .job import Job
from .least_squares import OfRows, check_job, is_least_squares
from .objective import Forward, Supervised, with_terms, with_total
from .options import Options, Start
from .partition import partition
from .step import at_any_rate
from .validation import TrainingLoss, Validate, open_validation
from .weighting import Reweighted, class_weights_for, in_the_shape_for, mean_weight_if_uneven, weights_of


def supervised_job(
    model: Layer, start: Start, loss: Any, data: Any, optimizer: Any, options: Options, class_weights: Any
) -> Job:
    if not callable(loss) or isinstance(loss, Layer):
        raise TypeError(f"the loss must be a function of (prediction, target), such as jf.mse, not {loss!r}")
    has_own_weights, loss = "weights" in getattr(loss, "keywords", ()), with_total(prediction_first(loss))
    home, about = start.home, (model, start.params, loss, start.names)
    reader = AugmentedPairs(options.augment, *about) if options.augment.functions else Pairs(*about)
    feed = open_feed(reader.learn_names(data), reader, home, options.epochs, start.seed)
    x, batch, shapes = feed.example[0], reader.shapes_trained_on(feed.example), reader.shapes
    output, traits = reader.output(x), reader.traits(feed.example)
    reader.check_squashing(x, traits)
    parts = partition(shapes, options.frozen, model)

    weights = None if class_weights is None else class_weights_for(class_weights, traits, output.shapes, feed)
    _, *truth = batch.abstract()
    if weights is not None and declared(loss).function is None:
        weights = in_the_shape_for(loss, weights, output.shapes, truth[0])
    is_weighted = weights is not None or len(truth) > 1
    if is_weighted and has_own_weights:
        raise ValueError(
            "the loss has weights= of its own, which would be lost: put them in the batch, (x, y, weights)"
        )
    divides = not is_weighted or traits.is_mean or _divides_by_weights(reader, weights, feed)
    objective, activation = _objective(model, loss, options.mixed_dtype, weights, divides)
    terms = _terms(loss, output.shapes, weights, truth)

    def as_metrics(functions: dict[str, Any]) -> tuple[tuple[str, Metric], ...]:
        for function in functions.values():
            reader.check_squashing(x, traits_of(function, signature((output.shapes, truth[0]))))
        reading = reading_of(output.ending, traits, loss, output.shapes) if functions else None
        return tuple((name, Metric(f, reading, activation)) for name, f in functions.items())  # type: ignore[arg-type]

    figures = dict.fromkeys(["loss", *terms], jax.ShapeDtypeStruct((), reader.dtype))
    if functions := options.recorded.functions:
        objective = objective._with_fields(metrics=as_metrics(functions))
        figures |= _recorded_shapes(objective, output.shapes, truth, reader.dtype)

    machine = Machine(home, available_cores() if may_use_cores(home) else 0, given_plan())
    if solves := is_least_squares(optimizer):
        check_job(parts, shapes, options, class_weights=class_weights)
        plan = (machine.plan or Plan(tuned=True))._replace(cores=0, members_in_turn=True)
        problem = OfRows(objective, Signature(parts.marked, shapes.arrays), home)
        assembly = Assembly(plan, by_members(home, start.members), 1, parts, problem, True)
    else:
        sizes = shapes, batch, signature(figures), options.microbatch, start.members
        assembly = assemble(objective, at_any_rate(optimizer), parts, *sizes, machine)
    plan, placement, sharing, layout, gradient, has_microbatches = assembly
    if plan.fills and not (solves or options.augment.functions) and isinstance(feed, Resident):
        feed.fill_last_batch(objective.separability(Signature(parts.marked, shapes.arrays), TRAINING))
    if not has_microbatches:
        warnings.warn(uncut_warning("microbatch"), stacklevel=3)
    if is_weighted and divides and not solves and (mean := mean_weight_if_uneven(weights, feed)) is not None:
        gradient = Reweighted(gradient, weights, mean)

    judged, plain_reader = None, Pairs(*about[:3], reader.names) if options.augment.functions else reader
    if options.validation is not None:
        reading = reading_of(output.ending, traits, None, output.shapes)
        losses = {"loss": objective.loss} | {name: _term(loss, name) for name in terms}
        named = [
            *((name, TrainingLoss(f, reading, identity, weights, divides)) for name, f in losses.items()),
            *as_metrics(by_name(options.metrics, taken=tuple(losses))),
        ]
        validate = Validate(objective.forward, tuple((f"val_{name}", metric) for name, metric in named))
        judged = open_validation(options.validation, plain_reader, validate, home, placement, sharing)

    @functools.cache
    def measured() -> int:
        graph, _ = trace(lambda p, batch: objective(p, batch, None).loss, shapes.abstract(), batch.abstract())
        if judged is None:
            return combine(formula_of(graph), feed.checksum())
        at_hand = whole_batches(judged.data) if is_at_hand(judged.data) else None
        known = [] if at_hand is None else list(map(plain_reader.ready, at_hand))
        return combine(formula_of(graph), checksum(known))

    what = start._replace(names=reader.names), options, gradient, optimizer, parts, layout, signature(figures)
    return Job(*what, feed, plan, home, placement, measured, judged)


def _terms(loss: Any, output: Any, class_weights: Any, truth: list[Any]) -> tuple[str, ...]:
    """The names of the terms, for a loss that gives a dict of them."""

    def value(output: Any, y: Any, *given: Any) -> Any:
        weights = weights_of(class_weights, y, *given)
        return with_terms(loss)(output, y, **{} if weights is None else {"weights": weights})

    found = None if with_terms(loss) is loss else jax.eval_shape(value, output, *truth)
    return tuple(found) if isinstance(found, Mapping) else ()


def _term(loss: Any, name: str) -> Any:
    return functools.wraps(loss)(lambda *arguments, **weights: with_terms(loss)(*arguments, **weights)[name])


def _recorded_shapes(objective: Supervised, output: Any, truth: list[Any], dtype: Any) -> dict[str, Any]:
    """Refuses a metric that can't run in the loop."""
    shapes: dict[str, Any] = {}
    for name, metric in objective.metrics:
        if len(truth) > 1 and not metric.takes_weights and not is_scikits(metric.function):
            raise TypeError(
                f"the batches have weights or padding, so the metric {name} in record= needs a parameter "
                "`weights`, which gets them"
            )
        one = objective._with_fields(metrics=((name, metric),))
        try:
            shapes |= jax.eval_shape(
                lambda output, truth, one=one: one.recorded(output, truth), output, truth
            )
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise TypeError(
                f"record= runs {name} in the compiled loop, so it must be written in jax.numpy. Name a "
                "metric in NumPy or scikit-learn in metrics=, with validation="
            ) from error
    return {name: jax.ShapeDtypeStruct(value.shape, dtype) for name, value in shapes.items()}


@cached_for_builtins
def _objective(model: Layer, loss: Any, dtype: str | None, *weighing: Any) -> tuple[Supervised, Any]:
    """What to minimise, and the activation that its model leaves off."""
    body, stable_loss, activation = on_logits(model, loss)
    return Supervised(Forward(body, dtype), stable_loss, *weighing), activation


def _divides_by_weights(reader: Pairs, class_weights: Any, feed: Feed) -> bool:
    """Whether a loss of the user's stays the same when all weights double, as a weighted mean does."""
    if declared(reader.loss).function is not None:
        return False
    batch = jax.tree.map(lambda a: a[: signature(feed.example).rows], feed.preview()[0])
    output = jax.tree.map(lambda a: jnp.full(a.shape, 0.3, reader.dtype), reader.output(batch[0]).shapes)
    _, y, *given = reader.trained_on(batch)
    weights = jnp.asarray(weights_of(class_weights, y, *given))
    y, weights = jax.tree.map(jnp.nan_to_num, y), weights if weights.any() else jnp.ones_like(weights)
    once, twice = (reader.loss(output, y, weights=factor * weights) for factor in (1, 2))
    return bool(np.isclose(once, twice, rtol=1e-2, atol=0))
