"""Saying what stopped being finite, and under `jax_debug_nans` in which layer."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..layers.nesting import layers_in
from ..layers.sizes import describe_place
from ..results import DivergenceError, Run
from ..traces.graph import Graph, Operation, trace
from .feeds.batches import Batches
from .job import Job
from .least_squares import is_least_squares
from .loop.compiled import LOSS_OR_PARAMETER, OPTIMISER_STATE, VALIDATION_LOSS, key_of
from .step import TrainState

_CAUSES = {
    LOSS_OR_PARAMETER: (
        "the loss or a parameter is no longer finite. {remedies}, or look for a gradient"
        " that is undefined, as a norm's is at zero"
    ),
    OPTIMISER_STATE: (
        "the optimiser's state has overflowed, so some weights could never move again. The gradients are "
        "huge: scale the data"
    ),
    VALIDATION_LOSS: (
        "val_loss is not finite, though the training loss is. Look for outputs on the validation set that "
        "the loss can't take, such as negative ones for a logarithm"
    ),
}


def divergence_error(fault: int, run: Run, job: Job, step: Any = None) -> DivergenceError:
    """`step` is `(state, batches, number)` for the step that failed, unless that was a row's end."""
    when = (
        f"at step {run.step + 1}, in"
        if step
        else f"after step {run.step}, in"
        if job.options.every
        else "after"
    )
    remedies = (
        "Scale the data" if is_least_squares(job.optimizer) else "Lower the learning rate, scale the data"
    )
    sentences = [
        f"training diverged {when} epoch {run.epoch + 1}: {_CAUSES[fault].format(remedies=remedies)}"
    ]
    if job.options.augment.functions and fault == LOSS_OR_PARAMETER:
        sentences.append("What augment= gives isn't checked, so a NaN or a wrong label may come from there")
    if jax.debug_nans.value and step and not job.placement.hosts.are_several:
        sentences += _locate(job, run.step, *step)
    return DivergenceError(". ".join([*sentences, "This error's .run holds the last finite state"]), run)


def _locate(job: Job, steps_before: int, state: TrainState, batches: Batches, number: int) -> list[str]:
    loop, (epoch, position) = (
        job.functions.single,
        divmod(number, (count := int(batches.count)) + batches.has_last),
    )
    validation = job.validation and job.validation.batch

    def step(state: TrainState, batches: Batches, validation: Any) -> Any:
        batch = batches.batch(0, epoch, position) if position < count else batches.last(0, epoch)
        state = loop.step(loop.enter(state), batch, key_of(state.seed, np.uint32(steps_before % 2**32)))
        return state, validation and loop.validate(loop.layout.join(state.judged), validation)

    args = state, batches, validation
    with jax.debug_nans(False), jax.disable_jit(False):
        found = _first_fault(trace(step, *args)[0], jax.tree.leaves(args))
    if found is None:
        return []
    operation, value = found
    layers = layers_in(operation.scopes)
    names = tuple(int(name) if name.isdecimal() else name for name, _ in layers)
    where = (
        f"the layer {layers[-1][1]} at {describe_place(names)}"
        if layers
        else "the loss, the optimiser or a model of one layer"
    )
    within = "the gradient of " if "transpose" in operation.scopes else ""
    return [f"The first {value} came from {operation.name}, in {within}{where}"]


def _first_fault(graph: Graph, inputs: list[Any]) -> tuple[Operation, str] | None:
    """The first operation that makes a NaN of its own, or else an infinity."""
    first: dict[str, Operation] = {}

    def watch(operation: Operation, operands: list[Any], results: list[Any]) -> None:
        for value, test in ("NaN", jnp.isnan), ("infinity", jnp.isinf):
            holds = lambda arrays, test=test: any(
                jnp.issubdtype(jnp.result_type(a), jnp.inexact) and test(a).any() for a in arrays
            )
            if "NaN" not in first and holds(results) and not holds(operands):
                first.setdefault(value, operation)

    for operation in graph.operations:
        # By itself, such an operation refuses rows that the devices don't divide.
        if operation.name == "sharding_constraint":
            operation.primitive, operation.settings = jax.lax.copy_p, {}
    graph.run(inputs, watch)
    return next(((first[value], value) for value in ("NaN", "infinity") if value in first), None)
