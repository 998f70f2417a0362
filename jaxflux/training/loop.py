"""The compiled loop: any stretch of steps, with the validation and decisions of the epochs that end in it.

One program serves every stretch, so results never depend on where the host cuts the run.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..arrays import Tree, count_numbers
from ..descriptions import Description
from ..kernels import all_finite
from .batches import Batches
from .control import Control
from .freezing import FROZEN
from .packing import Packing, initial_state
from .placement import Placement
from .sharing import AXIS, join_shares, own_window
from .step import blend, evaluate_objective, take_step

# A dispatch records at most this many epochs, and about this many numbers.
_RECORDED_EPOCHS = 8192
_RECORDED_NUMBERS = 2**20


class Learner(NamedTuple):
    """All that changes as one run trains. With several members, each array has a first axis for them."""

    params: Tree
    opt_state: Tree
    seed: Any
    rate: Any
    means: dict[str, Any]
    weight: Any
    control: dict[str, Any]
    best_params: Tree
    finite: Any


class Loop(Description):
    """What to compute. `validate(params, validation)` gives the figures of an epoch's end."""

    objective: Any
    optimizer: Any
    roles: tuple[str, ...]
    placement: Placement
    control: Control
    validate: Any = None
    slice_rows: int | None = None
    # The places, among the parameters, of matrices that are held transposed.
    tall: tuple[int, ...] = ()
    has_metrics: bool = False
    has_members: bool = False
    # Whether members take each step one after another, or all in the same operations.
    in_turn: bool = False

    @property
    def shares_members(self) -> bool:
        """Whether each core takes its own members, in place of its own rows."""
        return self.has_members and self.placement.cores > 1

    def each_member(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function` of one member's arrays, as a function of all members'."""
        if not self.has_members:
            return function
        return (
            (lambda *args: lax.map(lambda one: function(*one), args)) if self.in_turn else jax.vmap(function)
        )

    def rule(self, rate: Any) -> Any:
        """The optimiser, at a member's own learning rate if it has one."""
        if rate is None:
            return self.optimizer
        if isinstance(self.optimizer, Description):
            return dataclasses.replace(self.optimizer, learning_rate=rate)  # type: ignore[type-var]
        return self.optimizer(rate)


def begin(loop: Loop, params: Tree, seed: Any, rate: Any, batch: Any) -> Learner:
    """A learner before its first step. `batch` shows which figures an objective reports."""

    def one(params: Tree, seed: Any, rate: Any) -> Learner:
        means = {
            "loss": jnp.zeros((), jnp.finfo(jnp.result_type(jnp.float32, *jax.tree.leaves(params))).dtype)
        }
        if loop.has_metrics:
            step = jax.eval_shape(lambda: evaluate_objective(loop.objective, params, batch, _key(seed, 0)))
            means = jax.tree.map(jnp.zeros_like, step.metrics)
        opt_state = initial_state(loop.rule(rate), params)
        learner = Learner(
            params, opt_state, seed, rate, means, jnp.float32(0), *loop.control.start(params), True
        )
        # A weakly typed array would come back from the loop as another type, and compile it again.
        return jax.tree.map(
            lambda a: lax.convert_element_type(a, a.dtype) if jax.typeof(a).weak_type else a,
            _as_arrays(learner),
        )

    return loop.placement.replicate(loop.each_member(one)(params, seed, rate))


def _as_arrays(tree: Tree) -> Tree:
    return jax.tree.map(jnp.asarray, tree)


def _key(seed: Any, step: Any) -> jax.Array:
    # A Threefry key is two free words, so each step gets its own without any hashing.
    return jax.random.wrap_key_data(jnp.stack([~seed, jnp.uint32(step)]), impl="threefry2x32")


def score(loop: Loop, params: Tree, validation: Any) -> dict[str, Any]:
    """Validates on its own, for a feed whose stretches don't reach the end of an epoch."""
    validate = loop.each_member(lambda params: loop.validate(params, loop.placement.split(validation)))
    return loop.placement.replicate(validate(params))


def close_epoch(loop: Loop, learner: Learner, scores: dict[str, Any]) -> tuple[Learner, dict[str, Any]]:
    """Ends an epoch whose validation ran outside the loop."""
    close = lambda learner, scores: _close(loop, learner, learner.params, scores)
    return loop.placement.replicate(loop.each_member(close)(learner, scores))


def _close(
    loop: Loop, learner: Learner, params: Tree, scores: dict[str, Any]
) -> tuple[Learner, dict[str, Any]]:
    record = learner.means | scores
    if loop.control.plateau is not None:
        record["rate_scale"] = learner.control["scale"]
    control, best = loop.control.after_epoch(learner.control, learner.best_params, params, record)
    closed = learner._replace(
        means=jax.tree.map(jnp.zeros_like, learner.means),
        weight=jnp.zeros_like(learner.weight),
        control=control,
        best_params=best,
        finite=learner.finite & jnp.isfinite(record["loss"]),
    )
    if loop.has_members and loop.control.patience is not None:
        record["stopped"] = jnp.float32(loop.control.has_stopped(learner.control))
    return _unless_stopped(loop, learner, closed), record


def _unless_stopped(loop: Loop, before: Learner, after: Learner) -> Learner:
    """A member that has stopped early stands still while the others go on."""
    if not loop.has_members or loop.control.patience is None:
        return after
    return jax.tree.map(functools.partial(jnp.where, loop.control.has_stopped(before.control)), before, after)


def all_stopped(loop: Loop, learner: Learner) -> Any:
    stopped = jnp.all(loop.control.has_stopped(learner.control))
    if loop.shares_members and loop.control.patience is not None:
        return lax.pmin(jnp.int32(stopped), AXIS) > 0
    return stopped


def advance(
    loop: Loop, closes: bool, learner: Learner, batches: Batches, validation: Any, stretch: jax.Array
) -> tuple[Learner, dict[str, Any], jax.Array]:
    """Takes the steps `stretch = (steps before, first, end)`, where batches are numbered on across epochs.

    If `closes`, it also ends each epoch. It gives the learner, those epochs' records, and
    `(steps taken, all finite, stopped)`.
    """
    if not loop.shares_members:
        return _advance(loop, closes, learner, batches, validation, stretch, 0)
    cores, members = loop.placement.cores, len(learner.seed)
    window = own_window(members, cores)
    own, records, status = _advance(
        loop, closes, window.cut(learner), batches, validation, stretch, window.first
    )
    return join_shares(own, members, cores), join_shares(records, members, cores, axis=1), status


def _advance(
    loop: Loop,
    closes: bool,
    learner: Learner,
    batches: Batches,
    validation: Any,
    stretch: jax.Array,
    first_member: Any,
) -> tuple[Learner, dict[str, Any], jax.Array]:
    sample = jax.tree.map(lambda a: a[0], learner) if loop.has_members else learner
    packing = Packing(sample.params, loop.roles, loop.rule(sample.rate), join=True, tall=loop.tall)
    first, end = stretch[1], stretch[2]
    per_epoch = batches.count + batches.has_last
    each, members = loop.each_member, first_member + jnp.arange(len(learner.seed)) if loop.has_members else 0

    def step(learner: Learner, batch: Any, number: Any) -> Learner:
        live, opt_state, outcome = take_step(
            loop.objective,
            loop.rule(learner.rate),
            packing,
            (*learner.params, learner.opt_state),
            loop.placement.split(batch),
            _key(learner.seed, stretch[0] + number - first),
            slice_rows=loop.slice_rows,
            cores=1 if loop.has_members else loop.placement.cores,
            scale=learner.control.get("scale"),
        )
        means, weight = blend(learner.means, learner.weight, outcome.figures, outcome.weight)
        stepped = learner._replace(
            params=(live, outcome.rest), opt_state=opt_state, means=means, weight=weight
        )
        return _unless_stopped(loop, learner, stepped)

    def close(learner: Learner) -> tuple[Learner, dict[str, Any]]:
        if not closes:
            return learner, {}
        params = packing.unpack(*learner.params)
        scores = {} if validation is None else loop.validate(params, loop.placement.split(validation))
        return _close(loop, learner, params, scores)

    def finish(learner: Learner, epoch: Any) -> tuple[Learner, dict[str, Any]]:
        if batches.has_last:
            number = epoch * per_epoch + batches.count
            learner = each(lambda one, member: step(one, batches.last(member, epoch), number))(
                learner, members
            )
        return each(close)(learner)

    def run_epoch(state: tuple[Learner, Any, Any, Any]) -> tuple[Learner, Any, Any, Any]:
        learner, records, epoch, number = state
        start = epoch * per_epoch
        if batches.count == 0:
            reached = number + 1
            learner, record = finish(learner, epoch)
        else:
            reached = jnp.minimum(start + per_epoch, end)

            def full_step(i: Any, learner: Learner) -> Learner:
                take = lambda one, member: step(one, batches.batch(member, epoch, i), start + i)
                return each(take)(learner, members)

            learner = lax.fori_loop(
                number - start, jnp.minimum(batches.count, end - start), full_step, learner
            )
            learner, record = lax.cond(
                reached == start + per_epoch, finish, lambda learner, _: (learner, blank), learner, epoch
            )
        write = lambda rows, row: lax.dynamic_update_index_in_dim(
            rows, row, epoch - first_epoch, 0, allow_negative_indices=False
        )
        return learner, jax.tree.map(write, records, record), epoch + 1, reached

    def pack(learner: Learner) -> Learner:
        return learner._replace(
            params=packing.pack(learner.params), opt_state=packing.pack_state(learner.opt_state)
        )

    def unpack(packed: Learner, before: Learner) -> Learner:
        params = packing.unpack(*packed.params)
        changing = [leaf for leaf, role in zip(jax.tree.leaves(params), loop.roles) if role != FROZEN]
        checks = [all_finite(array) for array in (packed.means["loss"], *changing)]
        opt_state = packing.unpack_state(packed.opt_state, before.opt_state)
        return packed._replace(
            params=params, opt_state=opt_state, finite=packed.finite & jnp.stack(checks).all()
        )

    packed = loop.each_member(pack)(learner)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(each(close), packed)[1])
    capacity = min(_RECORDED_EPOCHS, 1 + _RECORDED_NUMBERS // (1 + count_numbers(blank)))
    records = jax.tree.map(lambda a: jnp.zeros((capacity, *a.shape), a.dtype), blank)
    first_epoch = first // per_epoch
    end = jnp.minimum(end, (first_epoch + capacity) * per_epoch) if capacity * per_epoch < 2**30 else end
    packed, records, _, reached = lax.while_loop(
        lambda state: (state[3] < end) & ~all_stopped(loop, state[0]),
        run_epoch,
        (packed, records, first_epoch, first),
    )
    learner = loop.each_member(unpack)(packed, learner)
    # One member's divergence is no reason to stop the others.
    status = jnp.stack([reached - first, loop.has_members | learner.finite.all(), all_stopped(loop, learner)])
    return loop.placement.replicate((learner, records, status))
