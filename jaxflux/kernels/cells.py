"""A recurrent layer as one kernel, for a cell that treats each unit by itself and gives its first state."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ..arrays import Tree
from .choice import ONE_KERNEL, target_for
from .cpu.calls import Shape, Target
from .cpu.recurrence import Recurrence, RecurrenceGradient, recurrence
from .cpu.rows import RowFormula
from .dense import einsum
from .operation import Arrays, Operation, WithGradient


def run_cell(
    cell: Any, weight: jax.Array, state: Tree, projected: jax.Array, mask: Any
) -> tuple[Tree, jax.Array] | None:
    """The last state and all outputs, with time as the first axis; None where there is no kernel for it."""
    starts, structure = jax.tree.flatten(state)
    if not (target := target_for(projected, weight, *starts)) or projected.size * len(weight) <= ONE_KERNEL:
        return None
    shape, flat = starts[0].shape, lambda a: a.reshape(len(projected), -1, a.shape[-1])
    masks = (
        [] if mask is None else [flat(jnp.broadcast_to(jnp.float32(mask)[..., None], (len(mask), *shape)))]
    )
    loop = _Loop(target, cell, structure, len(masks))
    histories = loop(weight, flat(projected), *masks, *(a.reshape(-1, len(weight)) for a in starts))[:-1]
    last = jax.tree.unflatten(structure, [history[-1].reshape(shape) for history in histories])
    return last, histories[0][1:].reshape(-1, *shape)


@dataclasses.dataclass(frozen=True)
class _Loop(WithGradient):
    """From `(weight, projected, *masks, *first states)` to each state's history, and the products."""

    cell: Any
    structure: Any
    masks: int

    @property
    def differentiated(self) -> int:  # type: ignore[override]
        return self.structure.num_leaves

    @property
    def formula(self) -> RowFormula:
        states = (1,) * self.differentiated
        return RowFormula(_step(self), (self.cell.gates, self.cell.gates, *[1] * self.masks, *states), states)

    def shapes(self, *shapes: Shape) -> list[Shape]:
        return [*[(shapes[1][0] + 1, *shapes[-1])] * self.differentiated, shapes[1]]

    def plain(self, *arrays: Any) -> Arrays:
        weight, inputs, starts = arrays[0], arrays[1 : 2 + self.masks], list(arrays[2 + self.masks :])

        def advance(states: list[Any], now: Arrays) -> tuple[Any, Any]:
            following = _step(self)(product := states[0] @ weight, *now, *states)
            return following, [*following, product]

        *later, products = jax.lax.scan(advance, starts, inputs)[1]
        return [*(jnp.concatenate([start[None], rest]) for start, rest in zip(starts, later)), products]

    def native(self, target: Target, *arrays: Any) -> Arrays:
        weight, *rest = arrays
        kernel = recurrence(Recurrence, target, self.formula, rest[0].shape, len(weight))
        return kernel.run(weight, rest, self.shapes(*(a.shape for a in arrays)))

    def gradients(
        self, inputs: Arrays, outputs: Arrays, cotangents: Arrays, wanted: Sequence[bool]
    ) -> Arrays:
        given = *cotangents, outputs[-1], *inputs[1 : 2 + self.masks], *outputs[:-1]
        of_products, of_projected, *of_starts = _Back(self.target, self)(inputs[0], *given)
        hidden, of_products = (a.reshape(-1, a.shape[-1]) for a in (outputs[0][:-1], of_products))
        return [einsum("ri,ro->io", hidden, of_products), of_projected, *[None] * self.masks, *of_starts]


@dataclasses.dataclass(frozen=True)
class _Back(Operation):
    """From the weight, the histories' gradients, the products, the inputs and the histories, to the gradients
    of the products, of what was projected, and of the first states."""

    loop: _Loop

    def shapes(self, *shapes: Shape) -> list[Shape]:
        return [*[shapes[1 + self.loop.differentiated]] * 2, *[shapes[-1][1:]] * self.loop.differentiated]

    def plain(self, *arrays: Any) -> Arrays:
        weight, *given = arrays

        def retreat(running: list[Any], now: Arrays) -> tuple[Any, Any]:
            of_product, of_projected, of_hidden, *others = _step_back(self.loop)(*running, *now)
            return [of_hidden + of_product @ weight.T, *others], [of_product, of_projected]

        last, steps = (
            [a[-1] for a in given[: self.loop.differentiated]],
            [a[: len(given[0]) - 1] for a in given],
        )
        of_starts, of_steps = jax.lax.scan(retreat, last, steps, reverse=True)
        return [*of_steps, *of_starts]

    def native(self, target: Target, *arrays: Any) -> Arrays:
        (weight, *given), (_, read, states, *_), shapes = (
            arrays,
            self.loop.formula,
            self.shapes(*(a.shape for a in arrays)),
        )
        formula = RowFormula(_step_back(self.loop), (*states, *states, *read), (*read[:2], *states))
        return recurrence(RecurrenceGradient, target, formula, shapes[0], len(weight)).run(
            weight.T, given, shapes
        )


@functools.lru_cache(maxsize=256)
def _step(loop: _Loop) -> Callable[..., Any]:
    def step(product: Any, projected: Any, *rest: Any) -> list[Any]:
        states = rest[loop.masks :]
        following = jax.tree.leaves(
            loop.cell.step({}, projected, product, loop.structure.unflatten(states))[1]
        )
        # The state stands still in the padding.
        return (
            [jnp.where(rest[0] > 0, new, old) for new, old in zip(following, states)]
            if loop.masks
            else following
        )

    return step


@functools.lru_cache(maxsize=256)
def _step_back(loop: _Loop) -> Callable[..., Any]:
    def step_back(*arrays: Any) -> list[Any]:
        count = loop.differentiated
        gradients = jax.vjp(_step(loop), *arrays[2 * count :])[1](list(arrays[:count]))
        return [*gradients[:2], *(a + b for a, b in zip(gradients[-count:], arrays[count : 2 * count]))]

    return step_back
