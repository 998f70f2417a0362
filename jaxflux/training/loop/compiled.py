"""The compiled loop: any stretch of steps, with the validation and decisions of the rows that end in it.

One program serves every stretch, so results never depend on where the host cuts the run.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...arrays import Signature, Tree, count_numbers, is_key
from ...descriptions import Description
from ...kernels import all_finite
from ..feeds.batches import Batches
from ..partition import LEFT_OUT, as_floats
from ..recording import LEARNING_RATE, latest_rate
from ..step import Average, TrainState, at_rate
from .control import Control
from .means import Means

# A dispatch records at most this many rows, and about this many numbers.
_RECORDED_ROWS, RECORDED_NUMBERS = 8192, 2**20
# More steps than any stretch has.
_FAR = 2**31 - 1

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
    averages: bool

    def __call__(self, start: tuple[Tree, Any, Any, Any]) -> TrainState:
        params, seed, member, rate = start
        opt_state = in_types(at_rate(self.optimizer, rate).init(as_floats(params)), self.opt_state)
        means, zero = Means.empty(self.figures.abstract()), jnp.int32(0)
        control, best = self.control.start(params, means.weight.dtype)
        average = Average(params, jnp.zeros_like(means.weight)) if self.averages else None
        state = TrainState(params, opt_state, seed, member, rate, means, control, best, average, zero, zero)
        # A weakly typed array would come back from the loop as another type, and compile it again.
        return jax.tree.map(
            lambda a: lax.convert_element_type(a, a.dtype) if jax.typeof(a).weak_type else a, state
        )


def in_types(tree: Tree, types: Signature) -> Tree:
    def convert(a: Any, shape: tuple[int, ...], dtype: Any) -> Any:
        return a if is_key(a) else jnp.broadcast_to(jnp.asarray(0 if shape == LEFT_OUT else a, dtype), shape)

    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, [convert(a, *wanted) for a, wanted in zip(leaves, types.arrays)])


class Close(Description, builtin=True):
    """Ends a row: makes its record and its decisions. `rate_of` is an optimiser whose rate to record."""

    control: Control
    rate_of: Any = None

    def __call__(self, state: TrainState, params: Tree, scores: Record) -> tuple[TrainState, Record]:
        record = state.means.figures | scores
        if self.control.plateau is not None:
            record["rate_scale"] = state.control["scale"]
        if self.rate_of is not None:
            rate = latest_rate(at_rate(self.rate_of, state.rate), state.opt_state)
            record[LEARNING_RATE] = jnp.asarray(rate * state.control.get("scale", 1), record["loss"].dtype)
        decisions, best = self.control.after_row(state.control, state.best_params, params, record)
        fault = _with_fault(state.fault, LOSS_OR_PARAMETER, [record["loss"]])
        if "val_loss" in record:
            fault = _with_fault(fault, VALIDATION_LOSS, [record["val_loss"]])
        means = Means.empty(state.means.values)
        return state._replace(
            means=means, control=decisions, best_params=best, rows=state.rows + 1, fault=fault
        ), record


class CloseFromHost(Description, builtin=True):
    """Ends a row whose validation ran outside the loop. A run that has stopped early stands still.

    It gives only the fields of the state that change, as a copy of the others would double the memory.
    """

    close: Close

    def __call__(self, given: tuple[TrainState, Record]) -> tuple[dict[str, Any], Record]:
        (state, scores), control = given, self.close.control
        closed, record = self.close(state, state.judged, scores)
        changes = {name: new for name, old, new in zip(state._fields, state, closed) if new is not old}
        if not control.may_stop:
            return changes, record
        keep = lambda old, new: jnp.where(control.has_stopped(state.control), old, new)
        return {name: jax.tree.map(keep, getattr(state, name), new) for name, new in changes.items()}, record


def _with_fault(fault: Any, kind: int, arrays: list[Any]) -> Any:
    return jnp.where(all_finite(*arrays), fault, jnp.maximum(fault, kind))


def stretch_of(steps_before: int, first: int, steps: int, every: int | None) -> np.ndarray:
    """For `Advance`: so many steps from the batch `first` on, where batches are numbered on across epochs."""
    rows = [min(count, _FAR) for count in (every - steps_before % every, every)] if every else [_FAR] * 2
    return np.array([steps_before, first, first + steps, *rows]).astype(np.int32)


class _Carried(NamedTuple):
    """`row` is the place in the records, `number` the next batch's, and `left` the row's steps to come."""

    state: TrainState
    records: Record
    row: Any
    epoch: Any
    number: Any
    left: Any


class Advance(Description, builtin=True):
    """Takes the steps of a stretch. `layout` splits the parameters.

    With a `close`, it also ends each row, with the figures `validate(params, validation)`. Rows are epochs
    unless they go `by_steps`. It gives the state, those rows' records, and `(steps taken, fault, stopped)`.
    """

    step: Callable[[TrainState, Any, jax.Array], TrainState]
    optimizer: Any
    layout: Any
    control: Control
    close: Close | None
    by_steps: bool
    validate: Any = None
    recorded_numbers: int = RECORDED_NUMBERS

    def __call__(
        self, state: TrainState, batches: Batches, validation: Any, stretch: jax.Array
    ) -> tuple[TrainState, Record, jax.Array]:
        (steps_before, first, end, left, every), per_epoch = stretch, batches.count + batches.has_last

        def step(state: TrainState, batch: Any, number: Any) -> TrainState:
            return self.step(state, batch, key_of(state.seed, steps_before + number - first))

        def last_step(state: TrainState, epoch: Any) -> TrainState:
            if not batches.has_last:
                return state
            return step(state, batches.last(state.member, epoch), epoch * per_epoch + batches.count)

        def full_steps(state: TrainState, epoch: Any, number: Any, reached: Any) -> TrainState:
            start = epoch * per_epoch
            one = lambda i, state: step(state, batches.batch(state.member, epoch, i), start + i)
            return lax.fori_loop(number - start, jnp.minimum(batches.count, reached - start), one, state)

        def close(state: TrainState) -> tuple[TrainState, Record]:
            if self.close is None:
                return state, {}
            params = self.layout.join(state.judged)
            return self.close(state, params, {} if validation is None else self.validate(params, validation))

        def if_due(is_due: Any, function: Any, state: TrainState) -> tuple[TrainState, Record]:
            return lax.cond(is_due, function, lambda state: (state, blank), state)

        def write(at: _Carried, record: Record) -> Record:
            put = lambda rows, row: lax.dynamic_update_index_in_dim(
                rows, row, at.row, 0, allow_negative_indices=False
            )
            return jax.tree.map(put, at.records, record)

        def to_epoch_end(at: _Carried) -> _Carried:
            finish = lambda state: close(last_step(state, at.epoch))
            if not batches.has_several:
                # An epoch of one step starts with no means. Knowing that, the compiler needn't keep any.
                means = Means.empty(at.state.means.values) if self.close else at.state.means
                reached, (state, record) = at.number + 1, finish(at.state._replace(means=means))
            else:
                reached = jnp.minimum(epoch_end := (at.epoch + 1) * per_epoch, end)
                state = full_steps(at.state, at.epoch, at.number, reached)
                state, record = if_due(reached == epoch_end, finish, state)
            return _Carried(state, write(at, record), at.row + 1, at.epoch + 1, reached, at.left)

        def to_row_end(at: _Carried) -> _Carried:
            """Or to the epoch's end, if that comes first and the epoch has several steps."""
            reached = at.number + jnp.minimum(at.left, end - at.number)
            if not batches.has_several:
                state = lax.fori_loop(at.number, reached, lambda i, state: last_step(state, i), at.state)
            else:
                reached = jnp.minimum(epoch_end := (at.epoch + 1) * per_epoch, reached)
                state = full_steps(at.state, at.epoch, at.number, reached)
                if batches.has_last:
                    state = lax.cond(reached == epoch_end, last_step, lambda state, _: state, state, at.epoch)
            left = at.left - (reached - at.number)
            state, record = if_due(left == 0, close, state)
            row, left = at.row + (left == 0), jnp.where(left == 0, every, left)
            return _Carried(state, write(at, record), row, reached // per_epoch, reached, left)

        inside = self.enter(state)
        with jax.disable_jit(False):
            blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(close, inside)[1])
        capacity = min(_RECORDED_ROWS, 1 + self.recorded_numbers // (1 + count_numbers(blank)))
        records = jax.tree.map(lambda a: jnp.zeros((capacity, *a.shape), a.dtype), blank)

        def goes_on(at: _Carried) -> Any:
            has_room = (at.number < end) & (at.row < capacity)
            return (
                has_room & ~self.control.has_stopped(at.state.control) if self.control.may_stop else has_room
            )

        start = _Carried(inside, records, jnp.int32(0), first // per_epoch, first, left)
        last = lax.while_loop(goes_on, to_row_end if self.by_steps else to_epoch_end, start)
        state = self._leave(last.state, state)
        status = [last.number - first, state.fault, self.control.has_stopped(state.control)]
        return state, last.records, jnp.stack(status)

    def enter(self, state: TrainState) -> TrainState:
        params, average = self.layout.split(state.params), state.average
        if average is not None:
            average = average._replace(
                params=self.layout.split(average.params)._replace(frozen=params.frozen)
            )
        return state._replace(
            params=params, opt_state=self.layout.split_state(state.opt_state), average=average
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
            average=inside.average and inside.average._replace(params=self.layout.join(inside.judged)),
            fault=_with_fault(fault, OPTIMISER_STATE, arrays),
        )
