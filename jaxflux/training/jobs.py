"""Turning the arguments of `train` and `train_many` into a job for the engine."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..arrays import Tree, count_numbers, count_rows
from ..data.loader import DataLoader
from ..descriptions import is_builtin
from ..layers import Layer
from ..trees import cast
from .class_weights import class_weights_for
from .control import Control, check_count
from .cores import place_members_on_cores, place_on_cores
from .engine import Job
from .feeds import fits, is_one_batch, open_feed, read
from .freezing import assign_roles
from .logits import train_on_logits
from .loop import Loop
from .packing import tall_weights
from .placement import Placement
from .prediction import predict, predict_set, rows_at_once, whole_batches
from .readers import Pairs
from .slicing import cache_sized_rows, even_rows
from .supervised import Supervised, Validator, is_mean_over_samples, name_metrics

# A validation of more slices than this runs from the host, which can then take Ctrl-C in between.
_SLICES_IN_LOOP = 256
_SAMPLE_ROWS = 16


def supervised_job(
    model: Layer,
    params: Tree,
    loss: Any,
    data: Any,
    optimizer: Any,
    *,
    epochs: int,
    seed: Any,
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
    placement = Placement.choose(devices, params, data if is_placeable(data) else None)
    reader = Pairs(model, params, loss)
    feed = open_feed(data, reader, placement, epochs, seed)
    sample = lambda: model(params, jax.tree.map(lambda a: a[:_SAMPLE_ROWS], reader.inputs))
    body, stable_loss, activation = train_on_logits(model, loss, sample)

    has_members = np.ndim(seed) > 0
    in_turn = has_members and _members_take_turns(params, placement)
    if np.size(seed) > 1:
        on_cores = place_members_on_cores(placement, body, params, feed.example[0], len(seed), in_turn)
    else:
        may_share = is_mean_over_samples(loss) and microbatch is None and not has_members
        on_cores = place_on_cores(placement, body, params, feed.example[0], may_share)
    cores = 1 if has_members else on_cores.cores
    slice_rows = recompute_rows = None
    if microbatch is not None:
        check_count("microbatch", microbatch, 1)
        slice_rows, recompute_rows = (microbatch, None) if is_mean_over_samples(loss) else (None, microbatch)
    elif placement.is_one_cpu and is_mean_over_samples(loss):
        slice_rows = cache_sized_rows(body, params, feed.example[0], cores)
    weights = None
    if class_weights is not None:
        weights = class_weights_for(class_weights, reader.loss, reader.output, feed.example[1], feed.arrays)
    objective = Supervised(body, stable_loss, weights, _mixed_dtype(compute_dtype), recompute_rows)

    validator, in_loop, on_host, watched = None, None, None, feed.arrays
    if validation is not None:
        validator = Validator(objective, activation, name_metrics(metrics, loss))
        validation = list(validation) if isinstance(validation, Iterator) else validation
        watched = next(iter(whole_batches(validation)), None) if is_placeable(validation) else None
        validator, in_loop = _validation_in_loop(validator, validation, reader, on_cores, cores)
        if in_loop is None:
            on_host = _validation_on_host(validator, validation, reader, has_members)
    roles = assign_roles(params, frozen, model)
    control = Control(patience, plateau)
    loop = Loop(
        objective,
        optimizer,
        roles,
        on_cores,
        control,
        validator,
        slice_rows,
        tall_weights(model, params) if placement.is_one_cpu else (),
        has_members=has_members,
        in_turn=in_turn,
    )
    return Job(loop, feed, epochs, seed, None, in_loop, on_host, watched)


def _members_take_turns(params: Tree, placement: Placement) -> bool:
    """On a CPU a tiny model's step is one kernel, and a large one gains nothing from sharing its calls."""
    size = count_numbers(params)
    return placement.platform == "cpu" and not 64 < size < 2**16


def is_placeable(data: Any) -> bool:
    """Whether the arrays of `data` can be looked at without using any of it up."""
    return is_one_batch(data) or isinstance(data, DataLoader | list)


def _validation_in_loop(
    validator: Validator, validation: Any, reader: Pairs, placement: Placement, cores: int
) -> tuple[Validator, Tree]:
    """The validator and its data on the device; no data if the set or a metric can't go into the loop."""
    if not (is_one_batch(validation) or isinstance(validation, DataLoader)) or not fits(
        validation, placement
    ):
        return validator, None
    [batch] = whole_batches(validation)
    batch = read(reader, batch, "the validation set")
    total = count_rows(batch)
    rows = rows_at_once(validator.objective.model, reader.params, batch[0], placement.platform)
    if rows is not None:
        if total > _SLICES_IN_LOOP * rows:
            return validator, None
        validator = dataclasses.replace(validator, rows=even_rows(-(-total // cores), rows))
    if not is_builtin(validator.metrics):
        try:
            jax.eval_shape(validator.__call__, reader.params, batch)
        except Exception:
            # Such as NumPy's or scikit-learn's. A metric that is at fault fails again on the host.
            return validator, None
    return dataclasses.replace(validator, cores=cores), placement.put(batch)


def _validation_on_host(validator: Validator, validation: Any, reader: Pairs, has_members: bool) -> Any:
    objective = validator.objective

    def validate(params: Tree) -> dict[str, Any]:
        params = params if objective.compute_dtype is None else cast(params, objective.compute_dtype)
        outputs_of = lambda x: predict(objective.model, params, x)
        whole = predict_set(outputs_of, reader, validation, "the validation set")
        return validator.score(*jax.tree.map(jnp.asarray, whole))

    def validate_members(params: Tree) -> dict[str, Any]:
        members = range(len(jax.tree.leaves(params)[0]))
        scores = [validate(jax.tree.map(lambda a, i=i: a[i], params)) for i in members]
        return jax.tree.map(lambda *values: np.stack(values), *scores)

    # Bad validation data is refused now, and not after the first epoch.
    if is_placeable(validation):
        predict_set(lambda x: (), reader, validation, "the validation set")
    return validate_members if has_members else validate


def _mixed_dtype(dtype: Any) -> str | None:
    if dtype is not None and jnp.dtype(dtype) not in (jnp.bfloat16, jnp.float32):
        raise ValueError(
            f"compute_dtype must be bfloat16 or float32, not {jnp.dtype(dtype)}: "
            "in float16 small gradients vanish"
        )
    return None if dtype is None else jnp.dtype(dtype).name
