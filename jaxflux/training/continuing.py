"""From the loop's state to a `Run` and back. What is carried over is what still means the same."""

import collections
import dataclasses
import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ..arrays import Tree, is_key
from ..descriptions import Description
from ..results import Run, ended_rows
from ..runtime.programs import program
from ..traces.formulas import combine
from .feeds.sources import Feed
from .job import Job
from .loop.control import CALM_ROWS
from .loop.means import Means
from .loop.place import Place
from .partition import LEFT_OUT, as_floats, with_stand_ins
from .rules import SETTING, trial_update
from .step import Average, TrainState

Cursor = dict[str, np.ndarray]

# Other versions may trace the same formula otherwise, so checksums of formulas hold only within these.
_VERSIONS = combine(jax.__version__, optax.__version__)
_PLATEAU_MARKS = ("update", "measured", "trainable")
# So many updates, spread over the steps to come, show whether a schedule is spent.
_TRIALS = 64
_ENDED = "best_of_ended_rows_"


def marks_of(job: Job, member: int = 0) -> Cursor:
    """What a later call needs, to tell whether it is the same job."""
    rule, feed = job.rules[member], job.feed
    shapes = (leaf.shape for leaf in jax.tree.leaves(feed.example))
    marks = {
        "seed": np.ravel(job.start.seed)[member],
        # Saved files hold this checksum, so its text must stay as it is.
        "batching": zlib.crc32("".join(map(str, ("NoneType[]", *shapes, (feed.per_epoch or 0, 0)))).encode()),
        "versions": _VERSIONS,
        "meanings": rule.meanings,
        "trainable": job.partition.trainable,
    }
    if job.options.every is not None:
        marks["every"] = job.options.every % 2**32
    if job.options.plateau is not None:
        marks |= {"update": rule.formula, "measured": job.measured()}
    return {name: np.asarray(value, np.uint32) for name, value in marks.items()}


def to_cursor(at: Place, feed: Feed) -> Cursor:
    """What a `Run` needs beside its marks, its parameters and its optimiser's state."""
    cursor = dict(at.state.control)
    if at.state.average is not None:
        cursor["ema_weight"] = at.state.average.weight
    if at.position or at.filled:
        cursor |= {"position": at.position, "filled": at.filled}
    if at.position or (at.filled and feed.known is not None):
        cursor["opening"] = feed.opening
    if at.filled:
        means = at.state.means
        cursor |= {"weight": means.weight, "weight_error": means.weight_error}
        cursor |= {f"mean_{name}": value for name, value in means.values.items()}
        cursor |= {f"error_{name}": value for name, value in means.errors.items()}
    return {name: np.asarray(value) for name, value in cursor.items()}


def set_aside(best_params: Tree) -> Cursor:
    """The best of the rows that have ended. A continued run goes by those, though an open row was better."""
    return {f"{_ENDED}{i}": leaf for i, leaf in enumerate(jax.tree.leaves(best_params))}


def resume(fresh: TrainState, run: Run, job: Job, marks: Cursor, val_loss: Callable[[Tree], Any]) -> Place:
    """The state that continues `run`, and its place within the epoch and the row."""
    cursor = {name: np.asarray(value) for name, value in run.cursor.items() if not name.startswith(_ENDED)}
    leaves, structure = jax.tree.flatten(run.best_params)
    if f"{_ENDED}0" in run.cursor:
        best = jax.tree.unflatten(structure, [run.cursor[f"{_ENDED}{i}"] for i in range(len(leaves))])
        run = dataclasses.replace(run, best_params=best)
    is_comparable = cursor.get("versions") == _VERSIONS
    state = fresh._replace(opt_state=_carry_over(run.opt_state, fresh, job, cursor, is_comparable))

    kept = []
    # A new optimiser starts at its own full rate, and so does any with other data, loss or weights to train.
    if not is_comparable or all(
        np.array_equal(cursor.get(name, -1), marks.get(name, -2)) for name in _PLATEAU_MARKS
    ):
        kept += ["scale", "best_value", "plateau_count"]
    if job.options.patience is not None and _best_still_holds(run, cursor, val_loss):
        # A run that has stopped gets new patience.
        kept += ["best_loss", *["waited"] * bool(cursor["waited"] < job.options.patience)]
        state = state._replace(best_params=jax.tree.map(_if_alike, run.best_params, fresh.params))
    if cursor.get("calm", CALM_ROWS) < CALM_ROWS:
        kept += ["calm_loss", "calm"]
    control = {
        name: _if_alike(cursor[name], old) if name in kept and name in cursor else old
        for name, old in fresh.control.items()
    }
    state = state._replace(control=control, average=_average(fresh, run, cursor))
    at = Place(state, int(run.epoch), int(run.step), rows=len(run.history.get("loss", ())))
    if "position" not in cursor or cursor.get("batching") != marks["batching"]:
        return at
    if "opening" in cursor and not job.feed.opens_with(cursor["opening"]):
        # Other data, or an iterable that has gone on or changed its order, has no batches to skip.
        return at

    at, names = at._replace(position=int(cursor["position"])), list(fresh.means.values)
    is_same_row = cursor.get("every") == marks.get("every") and all(f"mean_{n}" in cursor for n in names)
    if not is_same_row:
        # A row that was left open stays as it is, and a new one begins.
        return at
    saved = lambda prefix: {name: cursor.get(f"{prefix}_{name}", fresh.means.errors[name]) for name in names}
    means = Means(saved("mean"), saved("error"), cursor["weight"], cursor.get("weight_error", 0))
    state = state._replace(means=jax.tree.map(_if_alike, means, fresh.means))
    return at._replace(state=state, rows=ended_rows(run), filled=int(cursor.get("filled", at.position)))


def _average(fresh: TrainState, run: Run, cursor: Cursor) -> Average | None:
    shapes = lambda tree: jax.tree.map(np.shape, tree)
    if fresh.average is None or "ema_weight" not in cursor or shapes(run.ema_params) != shapes(run.params):
        return fresh.average
    return jax.tree.map(_if_alike, Average(run.ema_params, cursor["ema_weight"]), fresh.average)


def _best_still_holds(run: Run, cursor: Cursor, val_loss: Callable[[Tree], Any]) -> bool:
    """Whether the best parameters still get their `val_loss`, whatever may have changed about the job."""
    if run.best_params is None or not np.isfinite(cursor.get("best_loss", np.inf)):
        return False
    if jax.tree.map(np.shape, run.best_params) != jax.tree.map(np.shape, run.params):
        return False
    best = cursor["best_loss"]
    return bool(np.isclose(val_loss(run.best_params), best, rtol=1e-4, atol=np.finfo(best.dtype).eps ** 1.5))


def _carry_over(old: Tree, fresh: TrainState, job: Job, cursor: Cursor, is_comparable: bool) -> Tree:
    """The fresh optimiser's state, with each array that the old one had in the same meaning."""
    rule, old_leaves = job.rules[0], jax.tree.leaves(old)
    leaves, structure = jax.tree.flatten(fresh.opt_state)
    if is_comparable and len(cursor["meanings"]) == len(old_leaves):
        before, now = cursor["meanings"].tolist(), list(rule.meanings)
    else:
        before, now = _meanings_by_name(old), _meanings_by_name(fresh.opt_state)
    saved = dict(zip(before, old_leaves))
    places = [i for i, meaning in enumerate(now) if meaning in saved and rule.meanings[i] != SETTING]
    places = [i for i in places if leaves[i].shape != LEFT_OUT]
    # Moments share a count of their steps, so if some weights have none, or none that fit, all start afresh.
    is_unfrozen = not set(job.partition.trainable) <= set(cursor.get("trainable", job.partition.trainable))
    if is_unfrozen or any(np.shape(saved[now[i]]) != leaves[i].shape for i in places):
        places = [i for i in places if i in rule.schedules]
    carried = list(leaves)
    for i in places:
        carried[i] = _if_alike(saved[now[i]], leaves[i])
    if job.options.length and (schedules := tuple(i for i in rule.schedules if i in places)):
        _check_not_spent(job, fresh, jax.tree.unflatten(structure, carried), schedules)
    return jax.tree.unflatten(structure, carried)


def _meanings_by_name(opt_state: Tree) -> list[Any]:
    """For a state whose formulas aren't known: each array's place in the innermost of optax's classes."""
    seen: collections.Counter[Any] = collections.Counter()
    names = []

    def visit(node: Tree, name: tuple[Any, ...]) -> None:
        if jax.tree_util.all_leaves([node]):
            seen[name] += 1
            names.append((name, seen[name]))
            return
        for path, child in jax.tree.leaves_with_path(node, lambda other: other is not node):
            # Outside any class, a place in a chain says nothing.
            visit(
                child, (type(node).__name__, *path) if hasattr(node, "_fields") else name and (*name, *path)
            )

    visit(opt_state, ())
    return names


def _if_alike(old: Any, fresh: Any) -> Any:
    if np.shape(old) != fresh.shape:
        return fresh
    return (
        old
        if getattr(old, "dtype", None) == fresh.dtype
        else (old if isinstance(old, jax.Array) else np.asarray(old)).astype(fresh.dtype)
    )


class _Moves(Description, builtin=True):
    """Whether any of some updates, between which the schedules skip `stride` steps, changes a parameter."""

    optimizer: Any
    schedules: tuple[int, ...]

    def __call__(self, params: Tree, opt_state: Tree, stride: Any) -> Any:
        params = as_floats(params)
        opt_state = with_stand_ins(opt_state, self.optimizer, params)

        def trial(carried: tuple[Any, Any, Tree]) -> tuple[Any, Any, Tree]:
            number, _, state = carried
            updates, new = trial_update(self.optimizer, jax.tree.map(jnp.ones_like, params), state, params)
            moved = jax.tree.leaves(jax.tree.map(lambda p, u: jnp.any(p + u != p), params, updates))
            leaves, structure = jax.tree.flatten(new)
            leaves = [a + stride.astype(a.dtype) if i in self.schedules else a for i, a in enumerate(leaves)]
            leaves = [
                a if is_key(a) else jnp.asarray(a, b.dtype) for a, b in zip(leaves, jax.tree.leaves(state))
            ]
            return number + 1, jnp.stack(moved).any(), jax.tree.unflatten(structure, leaves)

        return jax.lax.while_loop(lambda c: (c[0] < _TRIALS) & ~c[1], trial, (0, False, opt_state))[1]


def _check_not_spent(job: Job, fresh: TrainState, opt_state: Tree, schedules: tuple[int, ...]) -> None:
    stride = np.int32(
        min(job.options.steps or job.options.length * (job.feed.per_epoch or 1), 2**30) // _TRIALS
    )

    def moves(opt_state: Tree) -> bool:
        args = job.home.put((fresh.params, opt_state, stride))
        trial = program(_Moves(job.optimizer, schedules), args, job.home, False)
        with job.home.hosts.in_step("a trial of the schedule"):
            return bool(job.home.fetch(trial(*args)))

    if not moves(opt_state) and moves(fresh.opt_state):
        count = int(jax.tree.leaves(opt_state)[schedules[0]])
        raise ValueError(
            f"the learning rate's schedule is spent: this run has taken it to step {count}, where the rate "
            f"is 0, "
            "so nothing could be learnt. Pass a new schedule, or run.params in place of the run to start it "
            "again"
        )
