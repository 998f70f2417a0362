"""Turning the arguments of `train` and `train_many` into a job."""

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..arrays import Signature, Tree, check_count, checksum, count_numbers, count_rows, signature
from ..data.batches import is_at_hand, whole_batches
from ..data.pairs import Pairs
from ..descriptions import cached_for_builtins
from ..evaluation import checked_batches
from ..layers import Layer
from ..layers.facts import MICROBATCH, TRAINING, forward_pass, numbers_per_row
from ..losses.matching import on_logits
from ..losses.traits import declared, traits_of
from ..metrics.metric import Metric, by_name, prediction_first
from ..metrics.reading import reading_of
from ..prediction import uncut_warning
from ..runtime.cpu.devices import on_cores
from ..runtime.cpu.planning import available_cores, plan_for_cpu
from ..runtime.cpu.sharing import Shared
from ..runtime.placement import Placement
from ..runtime.plan import Plan, Workload, given_plan
from ..runtime.slicing import Recomputed, Sliced, slice_sizes
from ..traces.formulas import combine, formula_of
from ..traces.graph import trace
from .feeds import open_feed
from .feeds.sources import Feed
from .job import Job, layout_for
from .loop.control import Control
from .objective import Forward, Separability, Supervised
from .partition import partition
from .step import Gradient
from .validation import TrainingLoss, Validate, open_validation
from .weighting import Reweighted, class_weights_for, mean_weight_if_uneven, weights_of


def supervised_job(
    model: Layer,
    params: Tree,
    loss: Any,
    data: Any,
    optimizer: Any,
    *,
    epochs: int,
    seed: Any,
    rates: Any = None,
    validation: Any = None,
    metrics: Any = (),
    frozen: Any = (),
    patience: int | None = None,
    plateau: Any = None,
    class_weights: Any = None,
    microbatch: int | None = None,
    compute_dtype: Any = None,
    devices: Any = None,
) -> Job:
    """The job for one run or, with an array of seeds, for as many members shaped like `params`."""
    if not callable(loss) or isinstance(loss, Layer):
        raise TypeError(f"the loss must be a function of (prediction, target), such as jf.mse, not {loss!r}")
    if validation is None and (metrics or patience is not None):
        option = "metrics" if metrics else "patience"
        raise ValueError(f"{option}= needs data to judge by: pass validation=(x, y)")
    if microbatch is not None:
        check_count("microbatch", microbatch, 1)
    control, members = Control(patience, plateau), len(seed) if np.ndim(seed) else None
    home = Placement.choose(devices, params, data if is_at_hand(data) else None)
    reader = Pairs(model, params, loss := prediction_first(loss))
    feed = open_feed(data, reader, home, epochs, seed)
    x, batch, shapes = feed.example[0], signature(feed.example), reader.shapes
    output, traits = reader.output(x), traits_of(loss, reader.arguments(feed.example))
    reader.check_squashing(x, traits)
    parts = partition(params, frozen, model)

    # What is computed.
    body, stable_loss, activation = on_logits(model, loss)
    forward = Forward(body, _mixed_dtype(compute_dtype))
    weights = None if class_weights is None else class_weights_for(class_weights, traits, output.shapes, feed)
    objective = Supervised(forward, stable_loss, weights)
    mean_weight = mean_weight_if_uneven(weights, feed)
    if mean_weight is not None and not (traits.is_mean or _divides_by_weights(objective, reader, feed)):
        mean_weight = None

    # How it runs.
    marked = Signature(parts.marked, shapes.arrays)
    plan = given_plan() or _choose_plan(
        objective, marked, batch, members, home, available_cores(), microbatch
    )
    placement = on_cores(home, plan.cores) if _may_move(body, marked, batch) else None
    plan, placement = (plan, placement) if placement else (plan._replace(cores=0), home)
    multiplied = forward_pass(body, marked, _inputs(batch)).multiplied if home.is_one_cpu else ()
    layout = layout_for(plan, parts, optimizer, shapes, multiplied)
    sharing = max(1, plan.cores) if members is None else 1
    gradient, is_cut = _gradient(objective, layout, marked, batch, plan, sharing, microbatch)
    if not is_cut:
        warnings.warn(uncut_warning("microbatch"), stacklevel=3)
    if mean_weight is not None:
        gradient = Reweighted(gradient, weights, mean_weight)

    judged = None
    if validation is not None:
        functions = by_name(metrics, taken=("loss",))
        for function in functions.values():
            reader.check_squashing(x, traits_of(function, reader.arguments(feed.example[:2])))
        reading = reading_of(output.ending, traits, loss if functions else None, output.shapes)
        named = [
            (f"val_{name}", Metric(function, reading, activation)) for name, function in functions.items()
        ]
        validate = Validate(
            forward, (("val_loss", TrainingLoss(stable_loss, reading, class_weights=weights)), *named)
        )
        judged = open_validation(validation, reader, validate, placement, sharing)

    @functools.cache
    def measured() -> int:
        graph, _ = trace(lambda p, batch: objective(p, batch, None).loss, shapes.abstract(), batch.abstract())
        if judged is None:
            return combine(formula_of(graph), checksum(feed.known))
        known = checked_batches(reader, whole_batches(judged.data), "") if is_at_hand(judged.data) else ()
        return combine(formula_of(graph), checksum(list(known)))

    figures = signature({"loss": jax.ShapeDtypeStruct((), reader.dtype)})
    return Job(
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
        home,
        placement,
        measured,
        judged,
        rates,
    )


def _inputs(batch: Signature, rows: int | None = None) -> Signature:
    return signature(batch.abstract(rows)[0])


@cached_for_builtins
def _may_move(model: Layer, params: Signature, batch: Signature) -> bool:
    """Whether the model can run on other devices than those that the user's shardings name."""
    return "sharding_constraint" not in forward_pass(model, params, _inputs(batch)).work.primitives


@cached_for_builtins
def _choose_plan(
    objective: Supervised,
    params: Signature,
    batch: Signature,
    members: Any,
    home: Placement,
    cores: int,
    microbatch: Any,
) -> Plan:
    if not home.is_one_cpu:
        return Plan(tuned=True, packed=True)
    model, x = objective.forward.model, _inputs(batch)
    workload = Workload(
        forward_pass(model, params, x).work,
        count_numbers(params.abstract()),
        x.rows or 1,
        numbers_per_row(model, params, x),
        all(len(shape) > 3 for shape, _ in x.arrays),
        members,
        is_separable=microbatch is None,
    )
    # The proof takes two more traces, so it is asked for only if the plan would use it.
    plan = plan_for_cpu(workload, cores)
    share = -(-workload.rows // (max(1, plan.cores) if members is None else 1))
    is_separable = Separability(model, params, TRAINING, objective.loss, objective.class_weights)
    if is_separable(batch, slice_sizes(share, plan.gradient_rows)):
        return plan
    return plan_for_cpu(workload._replace(is_separable=False), cores)


@cached_for_builtins
def _gradient(
    objective: Supervised,
    layout: Any,
    params: Signature,
    batch: Signature,
    plan: Plan,
    cores: int,
    microbatch: Any,
) -> tuple[Any, bool]:
    """The objective's gradient within the wrappers that the plan and `microbatch` ask for, and whether the
    latter can be had."""
    model, gradient = objective.forward.model, Gradient(objective, layout)
    if microbatch is None:
        is_separable = Separability(model, params, TRAINING, objective.loss, objective.class_weights)
        sliced = Sliced(gradient, plan.gradient_rows, is_separable)
        return Shared(sliced, cores) if cores > 1 else sliced if plan.gradient_rows else gradient, True
    sizes = slice_sizes(batch.rows or 1, microbatch)
    by_rows = Separability(model, params, MICROBATCH)
    if not by_rows(batch, sizes):
        return gradient, False
    # Refuses a BatchNorm for which the slices are too small.
    forward_pass(model, params, _inputs(batch, sizes[0]))
    as_mean = Separability(model, params, MICROBATCH, objective.loss, objective.class_weights)
    if as_mean(batch, sizes):
        return Sliced(gradient, microbatch, as_mean, own_keys=True), True
    return Gradient(
        objective._with_fields(forward=Recomputed(objective.forward, microbatch, by_rows)), layout
    ), True


def _divides_by_weights(objective: Supervised, reader: Pairs, feed: Feed) -> bool:
    """Whether the loss stays the same when all weights double, as a weighted mean does."""
    if declared(objective.loss).function is not None:
        return False
    batch = jax.tree.map(lambda a: a[: count_rows(feed.example)], feed.preview()[0])
    output, y = reader.model(reader.params, batch[0]), jax.tree.map(jnp.nan_to_num, batch[1])
    weights = weights_of(objective.class_weights, *batch[1:])
    weights = weights if weights.any() else jnp.ones_like(weights)
    once, twice = (objective.loss(output, y, weights=factor * jnp.asarray(weights)) for factor in (1, 2))
    return bool(np.isclose(once, twice, rtol=1e-2, atol=0))


def _mixed_dtype(dtype: Any) -> str | None:
    if dtype is not None and jnp.dtype(dtype) not in (jnp.bfloat16, jnp.float32, jnp.float64):
        raise ValueError(
            f"compute_dtype must be bfloat16, float32 or float64, not {jnp.dtype(dtype)}: "
            "in float16 small gradients vanish"
        )
    # For float64, the parameters themselves have been widened.
    return None if dtype is None or jnp.dtype(dtype) == jnp.float64 else jnp.dtype(dtype).name
