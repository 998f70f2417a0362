"""Turning the arguments of `train` and `train_many` into a job."""

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..activation_functions import identity
from ..arrays import Signature, Tree, check_count, checksum, signature
from ..columns.records import Names
from ..data.batches import is_at_hand, whole_batches
from ..data.pairs import Pairs
from ..descriptions import cached_for_builtins
from ..evaluation import checked_batches
from ..kernels import available_cores
from ..layers import Layer
from ..losses.matching import on_logits
from ..losses.traits import declared, traits_of
from ..metrics.metric import Metric, by_name, prediction_first
from ..metrics.reading import reading_of
from ..prediction import uncut_warning
from ..runtime.cpu.devices import may_use_cores
from ..runtime.placement import Placement
from ..runtime.plan import Plan, given_plan
from ..traces.formulas import combine, formula_of
from ..traces.graph import trace
from .assembly import Assembly, Machine, assemble
from .feeds import open_feed
from .job import Job
from .least_squares import OfRows, check_job, is_least_squares
from .loop.control import Control
from .objective import Forward, Supervised
from .partition import partition
from .validation import TrainingLoss, Validate, open_validation
from .weighting import Reweighted, class_weights_for, in_the_shape_for, mean_weight_if_uneven, weights_of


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
    names: Names | None = None,
    validation: Any = None,
    metrics: Any = (),
    frozen: Any = (),
    patience: int | None = None,
    tolerance: float | None = None,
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
    control, members = Control(patience, plateau, tolerance), len(seed) if np.ndim(seed) else None
    home = Placement.choose(devices, params, data if is_at_hand(data) else None)
    reader = Pairs(model, params, loss := prediction_first(loss), names)
    feed = open_feed(reader.learn_names(data), reader, home, epochs, seed)
    x, batch, shapes = feed.example[0], signature(feed.example), reader.shapes
    output, traits = reader.output(x), reader.traits(feed.example)
    reader.check_squashing(x, traits)
    parts = partition(shapes, frozen, model)

    weights = None if class_weights is None else class_weights_for(class_weights, traits, output.shapes, feed)
    if weights is not None and declared(loss).function is None:
        weights = in_the_shape_for(loss, weights, output.shapes, batch.abstract()[1])
    is_weighted = weights is not None or len(feed.example) > 2
    if is_weighted and "weights" in getattr(loss, "keywords", ()):
        raise ValueError(
            "the loss has weights= of its own, which would be lost: put them in the batch, (x, y, weights)"
        )
    divides = (
        not is_weighted
        or traits.is_mean
        or _divides_by_weights(reader, weights, feed.preview()[0], batch.rows)
    )
    objective, activation = _objective(model, loss, _mixed_dtype(compute_dtype), weights, divides)
    machine = Machine(home, available_cores() if may_use_cores(home) else 0, given_plan())
    if solves := is_least_squares(optimizer):
        mixed = compute_dtype if _mixed_dtype(compute_dtype) == "bfloat16" else None
        check_job(
            parts,
            shapes,
            plateau=plateau,
            microbatch=microbatch,
            class_weights=class_weights,
            compute_dtype=mixed,
        )
        plan = (machine.plan or Plan(tuned=True))._replace(cores=0, members_in_turn=True)
        assembly = Assembly(
            plan, home, 1, parts, OfRows(objective, Signature(parts.marked, shapes.arrays)), True
        )
    else:
        assembly = assemble(objective, optimizer, parts, shapes, batch, microbatch, members, machine)
    plan, placement, sharing, layout, gradient, has_microbatches = assembly
    if not has_microbatches:
        warnings.warn(uncut_warning("microbatch"), stacklevel=3)
    if (
        is_weighted
        and divides
        and not solves
        and (mean_weight := mean_weight_if_uneven(weights, feed)) is not None
    ):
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
            objective.forward,
            (("val_loss", TrainingLoss(objective.loss, reading, identity, weights, divides)), *named),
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
        reader.names,
    )


@cached_for_builtins
def _objective(model: Layer, loss: Any, dtype: str | None, *weighing: Any) -> tuple[Supervised, Any]:
    """What to minimise, and the activation that its model leaves off."""
    body, stable_loss, activation = on_logits(model, loss)
    return Supervised(Forward(body, dtype), stable_loss, *weighing), activation


def _divides_by_weights(reader: Pairs, class_weights: Any, batch: Tree, rows: int | None) -> bool:
    """Whether a loss of the user's stays the same when all weights double, as a weighted mean does."""
    if declared(reader.loss).function is not None:
        return False
    x, y, *given = jax.tree.map(lambda a: a[:rows], batch)
    output = jax.tree.map(lambda a: jnp.full(a.shape, 0.3, reader.dtype), reader.output(x).shapes)
    weights = jnp.asarray(weights_of(class_weights, y, *given))
    y, weights = jax.tree.map(jnp.nan_to_num, y), weights if weights.any() else jnp.ones_like(weights)
    once, twice = (reader.loss(output, y, weights=factor * weights) for factor in (1, 2))
    return bool(np.isclose(once, twice, rtol=1e-2, atol=0))


def _mixed_dtype(dtype: Any) -> str | None:
    if dtype is not None and jnp.dtype(dtype) not in (jnp.bfloat16, jnp.float32, jnp.float64):
        raise ValueError(
            f"compute_dtype must be bfloat16, float32 or float64, not {jnp.dtype(dtype)}: "
            "in float16 small gradients vanish"
        )
    # For float64, the parameters themselves have been widened.
    return None if dtype is None or jnp.dtype(dtype) == jnp.float64 else jnp.dtype(dtype).name
