"""Choosing the plan for a model and its loss, and putting round their gradient the wrappers that it names."""

import functools
from typing import Any, NamedTuple

from ..arrays import Signature, count_numbers, signature
from ..descriptions import cached_for_builtins
from ..layers.facts import MICROBATCH, TRAINING, forward_pass, numbers_per_row
from ..runtime.cpu.devices import on_cores
from ..runtime.cpu.planning import plan_for_cpu
from ..runtime.cpu.sharing import Shared
from ..runtime.members import by_members
from ..runtime.placement import Placement
from ..runtime.plan import Plan, Workload
from ..runtime.slicing import Recomputed, Sliced, slice_sizes
from .job import general_plan, layout_for
from .objective import Separability, Supervised
from .partition import Partition
from .step import Gradient


class Machine(NamedTuple):
    """Where the user has the arrays, the cores that a job may take as its own, and any plan that is given."""

    home: Placement
    cores: int
    plan: Plan | None


class Assembly(NamedTuple):
    """`sharing` cores share each batch. `has_microbatches` is False if they were asked for in vain."""

    plan: Plan
    placement: Placement
    sharing: int
    layout: Any
    gradient: Any
    has_microbatches: bool


@cached_for_builtins
def assemble(
    objective: Supervised,
    optimizer: Any,
    partition: Partition,
    shapes: Signature,
    batch: Signature,
    figures: Signature,
    microbatch: int | None,
    members: int | None,
    machine: Machine,
) -> Assembly:
    model, params, home = objective.forward.model, Signature(partition.marked, shapes.arrays), machine.home
    inputs = lambda rows=None: signature(batch.abstract(rows)[0])
    separability = functools.partial(objective.separability, params)
    work, is_separable = forward_pass(model, params, inputs()), separability(TRAINING)

    def arranged(plan: Plan) -> tuple[Plan, Placement, int]:
        # A sharding of the user's names JAX's own devices.
        is_free = machine.cores and "sharding_constraint" not in work.primitives
        placement = on_cores(home, plan.cores, members) if is_free else None
        plan = plan if placement else plan._replace(cores=0)
        return (
            plan,
            placement or by_members(home, members),
            max(1, plan.cores) if members is None and microbatch is None else 1,
        )

    if machine.plan is not None or not home.is_one_cpu:
        plan, placement, sharing = arranged(machine.plan or general_plan(home)._replace(fills=True))
    else:
        is_images = all(len(shape) > 3 for shape, _ in inputs().arrays)
        sizes = count_numbers(params.abstract()), batch.rows or 1, numbers_per_row(model, params, inputs())
        workload = Workload(
            work,
            *sizes,
            count_numbers(inputs(1).abstract()),
            is_images,
            members,
            is_separable=microbatch is None,
        )
        plan, placement, sharing = arranged(plan_for_cpu(workload, max(1, machine.cores)))
        # The proof takes two more traces, so it is asked for only once a plan would use it.
        if not is_separable(batch, slice_sizes(-(-workload.rows // sharing), plan.gradient_rows)):
            whole = plan_for_cpu(workload._replace(is_separable=False), max(1, machine.cores))
            plan, placement, sharing = arranged(whole)

    # With microbatches, where a slice ends is part of the meaning.
    plan = plan._replace(fills=plan.fills and microbatch is None)
    if plan.all_kernels:
        objective = objective._with_fields(forward=objective.forward._with_fields(all_kernels=True))
    layout = layout_for(plan, partition, optimizer, shapes, home)
    gradient: Any = Gradient(objective, layout, figures)
    if microbatch is None:
        sliced = Sliced(gradient, plan.gradient_rows, is_separable, placement=home)
        gradient = Shared(sliced, sharing) if sharing > 1 else sliced if plan.gradient_rows else gradient
        return Assembly(plan, placement, sharing, layout, gradient, True)

    slices, by_rows = slice_sizes(batch.rows or 1, microbatch), Separability(model, params, MICROBATCH)
    if has_microbatches := by_rows(batch, slices):
        # Refuses a BatchNorm for which the slices are too small.
        forward_pass(model, params, inputs(slices[0]))
        if (as_mean := separability(MICROBATCH))(batch, slices):
            gradient = Sliced(gradient, microbatch, as_mean, own_keys=True, placement=home)
        else:
            recomputed = Recomputed(objective.forward, microbatch, by_rows, home)
            gradient = Gradient(objective._with_fields(forward=recomputed), layout)
    return Assembly(plan, placement, sharing, layout, gradient, has_microbatches)
