"""The compiled loop: any stretch of steps, with the validation and decisions of the epochs that end in it.

One program serves every stretch, so results never depend on where the host cuts the run.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ...arrays import Signature, Tree, count_numbers, is_key
from ...descriptions import Description
from ...kernels import all_finite
from ..feeds.batches import Batches
from ..partition import as_floats
from ..step import TrainState, at_rate
from .control import Control
from .means import Means

# A dispatch records at most this many epochs, and about this many numbers.
_RECORDED_EPOCHS, RECORDED_NUMBERS = 8192, 2**20

# What has stopped being finite. An earlier cause has a higher number, and hides its consequences.
NO_FAULT, VALIDATION_LOSS, OPTIMISER_STATE, LOSS_OR_PARAMETER = range(4)

Record = dict[str, Any]


def key_of(seed: Any, step: Any) -> jax.Array:
    # A Threefry key is two free words, so each step gets its own without any hashing.
    return jax.random.wrap_key_data(jnp.stack([~seed, jnp.uint32(step)]), impl="threefry2x32")


class Begin(Description, builtin=True):
    """The state before the first step, in the types that the optimiser's state and the figures will have."""

    optimizer: Any
    opt_state: Signature
    figures: Signature
    control: Control

    def __call__(self, start: tuple[Tree, Any, Any, Any]) -> TrainState:
        params, seed, member, rate = start
        opt_state = in_types(at_rate(self.optimizer, rate).init(as_floats(params)), self.opt_state)
        means, zero = Means.empty(self.figures.abstract()), jnp.int32(0)
        control, best = self.control.start(params, means.weight.dtype)
        state = TrainState(params, opt_state, seed, member, rate, means, control, best, zero, zero)
        # A weakly typed array would come back from the loop as another type, and compile it again.
        return jax.tree.map(
            lambda a: lax.convert_element_type(a, a.dtype) if jax.typeof(a).weak_type else a, state
        )


def in_types(tree: Tree, types: Signature) -> Tree:
    convert = lambda a, shape, dtype: a if is_key(a) else jnp.broadcast_to(jnp.asarray(a, dtype), shape)
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, [convert(a, *wanted) for a, wanted in zip(leaves, types.arrays)])


class CloseEpoch(Description, builtin=True):
    """Ends an epoch whose validation ran outside the loop. A run that has stopped early stands still."""

    control: Control

    def __call__(self, given: tuple[TrainState, Record]) -> tuple[TrainState, Record]:
        state, scores = given
        closed, record = _close(self.control, state, state.params, scores)
        if not self.control.may_stop:
            return closed, record
        keep = lambda old, new: (
            old if old is new else jnp.where(self.control.has_stopped(state.control), old, new)
        )
        return jax.tree.map(keep, state, closed), record


def _close(control: Control, state: TrainState, params: Tree, scores: Record) -> tuple[TrainState, Record]:
    record = state.means.values | scores
    if control.plateau is not None:
        record["rate_scale"] = state.control["scale"]
    decisions, best = control.after_epoch(state.control, state.best_params, params, record)
    fault = _with_fault(state.fault, LOSS_OR_PARAMETER, [record["loss"]])
    if "val_loss" in record:
        fault = _with_fault(fault, VALIDATION_LOSS, [record["val_loss"]])
    means = Means.empty(state.means.values)
    return state._replace(
        means=means, control=decisions, best_params=best, epochs=state.epochs + 1, fault=fault
    ), record


def _with_fault(fault: Any, kind: int, arrays: list[Any]) -> Any:
    return jnp.where(all_finite(*arrays), fault, jnp.maximum(fault, kind))


class Advance(Description, builtin=True):
    """Takes the steps `stretch = (steps before, first, end)`, where batches are numbered on across epochs.

    If it `closes`, it also ends each epoch, with the figures `validate(params, validation)`. It gives the
    state, those epochs' records, and `(steps taken, fault, stopped)`. `layout` splits the parameters.
    """

    step: Callable[[TrainState, Any, jax.Array], TrainState]
    optimizer: Any
    layout: Any
    control: Control
    closes: bool
    validate: Any = None
    recorded_numbers: int = RECORDED_NUMBERS

    def __call__(
        self, state: TrainState, batches: Batches, validation: Any, stretch: jax.Array
    ) -> tuple[TrainState, Record, jax.Array]:
        first, end, per_epoch = stretch[1], stretch[2], batches.count + batches.has_last

        def step(state: TrainState, batch: Any, number: Any) -> TrainState:
            return self.step(state, batch, key_of(state.seed, stretch[0] + number - first))

        def close(state: TrainState) -> tuple[TrainState, Record]:
            if not self.closes:
                return state, {}
            params = self.layout.join(state.params)
            return _close(
                self.control, state, params, {} if validation is None else self.validate(params, validation)
            )

        def finish(state: TrainState, epoch: Any) -> tuple[TrainState, Record]:
            if batches.has_last:
                state = step(state, batches.last(state.member, epoch), epoch * per_epoch + batches.count)
            return close(state)

        def run_epoch(carried: tuple[TrainState, Any, Any, Any]) -> tuple[TrainState, Any, Any, Any]:
            state, records, epoch, number = carried
            start = epoch * per_epoch
            if batches.count == 0:
                reached = number + 1
                # An epoch of one step starts with no means. Knowing that, the compiler needn't keep any.
                state = state._replace(means=Means.empty(state.means.values)) if self.closes else state
                state, record = finish(state, epoch)
            else:
                reached = jnp.minimum(start + per_epoch, end)
                full_step = lambda i, state: step(state, batches.batch(state.member, epoch, i), start + i)
                state = lax.fori_loop(
                    number - start, jnp.minimum(batches.count, end - start), full_step, state
                )
                state, record = lax.cond(
                    reached == start + per_epoch, finish, lambda state, _: (state, blank), state, epoch
                )
            write = lambda rows, row: lax.dynamic_update_index_in_dim(
                rows, row, epoch - first_epoch, 0, allow_negative_indices=False
            )
            return state, jax.tree.map(write, records, record), epoch + 1, reached

        inside = self.enter(state)
        with jax.disable_jit(False):
            blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(close, inside)[1])
        capacity = min(_RECORDED_EPOCHS, 1 + self.recorded_numbers // (1 + count_numbers(blank)))
        records = jax.tree.map(lambda a: jnp.zeros((capacity, *a.shape), a.dtype), blank)
        first_epoch = first // per_epoch
        end = jnp.minimum(end, (first_epoch + capacity) * per_epoch) if capacity * per_epoch < 2**30 else end

        def goes_on(carried: tuple[TrainState, Any, Any, Any]) -> Any:
            has_steps = carried[3] < end
            return (
                has_steps
                if not self.control.may_stop
                else has_steps & ~self.control.has_stopped(carried[0].control)
            )

        inside, records, _, reached = lax.while_loop(
            goes_on, run_epoch, (inside, records, first_epoch, first)
        )
        state = self._leave(inside, state)
        return (
            state,
            records,
            jnp.stack([reached - first, state.fault, self.control.has_stopped(state.control)]),
        )

    def enter(self, state: TrainState) -> TrainState:
        return state._replace(
            params=self.layout.split(state.params), opt_state=self.layout.split_state(state.opt_state)
        )

    def _leave(self, inside: TrainState, before: TrainState) -> TrainState:
        changing = [inside.means.values["loss"], *inside.params.trainable, *inside.params.statistics]
        fault = _with_fault(inside.fault, LOSS_OR_PARAMETER, changing)
        arrays = jax.tree.leaves(inside.opt_state)
        if any(not a.ndim and jnp.issubdtype(a.dtype, jnp.floating) for a in arrays):
            # A number that starts out infinite, as a line search's best value does, may be so again.
            start = at_rate(self.optimizer, inside.rate).init(as_floats(before.params))
            start = jax.tree.leaves(self.layout.split_state(start))
            arrays = [
                a if a.ndim or is_key(a) else jnp.where(jnp.isfinite(s), a, 0) for a, s in zip(arrays, start)
            ]
        return inside._replace(
            params=self.layout.join(inside.params),
            opt_state=self.layout.join_state(inside.opt_state, before.opt_state),
            fault=_with_fault(fault, OPTIMISER_STATE, arrays),
        )
