"""Running stretches of the compiled loop, always with a finite state to go back to.

On an accelerator, and for a large state anywhere, the loop overwrites its state, and a `Trail` leads back.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ..arrays import Tree, byte_size, signature
from ..layers.calling import setting
from ..runtime.hosts import can_still_meet
from ..runtime.programs import Pace, Program, program
from ..runtime.waiting import shows_progress
from .feeds.batches import Batches
from .feeds.sources import Stretch
from .job import Job
from .loop.compiled import NO_FAULT, stretch_of
from .loop.place import Place
from .signals import signals_deferred
from .trail import Trail

# On a CPU a smaller state is copied at each dispatch, which then costs next to nothing.
_LARGE_BYTES = 2**24
# A state is copied about so many bytes at a time, after which the old arrays can go.
_BYTES_AT_A_TIME = 2**22

# Gets `(state, records, steps taken, stopped)` of a dispatch that has stayed finite, and moves `at` on.
Keep = Callable[[Any, dict[str, np.ndarray], int, bool], None]


class Dispatcher:
    def __init__(self, job: Job, params: Tree, progress: bool | None) -> None:
        self._job, self._placement, self._progress = job, job.placement, progress
        self._programs: dict[Any, Program] = {}
        self._validation = job.validation and job.validation.batch
        self._params = params
        self.at = Place(self._begin())
        self._trail = Trail(self._begin, self.at) if _overwrites(job, self.at.state) else None
        # Whether nobody else holds the state's arrays, and whether each dispatch gets a spare of its own.
        self._is_own, self._is_careful = bool(self._trail) and _are_apart(params, self.at.state), False

    def _begin(self) -> Any:
        start = self._job.begin_with(self._params)
        # A program takes NumPy's arrays to the default device faster by itself.
        return self.call(
            self._job.functions.begin, self._placement.put(start) if self._placement.ids else start
        )

    def go_to(self, place_for: Callable[[Any], Place]) -> None:
        """Moves from the first state to the place that `place_for` gives for it."""
        at = place_for(self.at.state)
        self.at, self._is_own = at._replace(state=self._placement.put(at.state)), False
        self._trail = self._trail and Trail(lambda: place_for(self._begin()).state, self.at)

    def shown(self) -> Place:
        """The present place, whose arrays no later dispatch will overwrite."""
        self._is_own = False
        return self.at

    def finish(self) -> None:
        """The trail refers back to this object, and would keep its arrays until Python looks for cycles."""
        self._trail = None

    def has_state(self, alone: bool) -> bool:
        """Whether the present state can be had, if need be by this host `alone`."""
        needs_others = self._job.start.members and self._placement != self._job.home
        return not (_is_used_up(self.at.state) or (alone and needs_others))

    def adopt(self, stretch: Stretch) -> None:
        """Makes its batches the ones that the next dispatches take."""
        self.batches = batches = self._placement.adopt(stretch.batches)
        adopt, make = self._placement.adopt, stretch.make_again
        self._batches_again = (lambda: adopt(make())) if make else lambda: batches
        if self._trail:
            self._trail.hold(stretch.size)

    @property
    def pace(self) -> Pace:
        return self._loop(self.batches).pace

    def call(self, function: Any, *args: Any) -> Any:
        compiled, hosts = self._program(function, args), self._placement.hosts
        with hosts.in_step(f"a call of {type(function).__name__}", compiled.checksum):
            outputs = _unwatched(compiled, *args)
            return jax.block_until_ready(outputs) if hosts.are_several else outputs

    def closed(self, state: Any, scores: Any) -> tuple[Any, Any]:
        """The state once its row has ended with these scores, and the row's record."""
        changes, record = self.call(self._job.functions.close, (state, scores))
        return state._replace(**changes), record

    def end_row(self, at: Place, scores: Any) -> None:
        """Moves to `at`, whose state is the present one, `closed` with these scores."""
        with signals_deferred(self._trail is not None):
            self.at = at
            if self._trail:
                self._trail.add(lambda state: self.closed(state, scores)[0], at)

    def advance(self, first: int, steps: int, keep: Keep) -> int:
        """Takes up to `steps` steps. After a fault, which it gives, the run is back before them."""
        stretch = stretch_of(self.at.step, first, steps, self._job.options.every)
        loop = self._loop(self.batches)
        if self._trail is None:
            fault, found = self._dispatch(loop, self.at.state, self.batches, stretch)
            if not fault:
                keep(*found)
            return fault
        is_due = self._trail.is_long or (self._is_careful and not self._trail.is_empty)
        if any(self._placement.hosts.exchange("the spare state", is_due)):
            self._trail = Trail.from_copy(self.at)
        # Until an overwriting dispatch has ended, there is no whole state.
        with signals_deferred():
            self._take_over()
            before, started = self.at, time.perf_counter()
            try:
                fault, found = self._dispatch(loop, before.state, self.batches, stretch)
                if not fault:
                    keep(*found)
            except BaseException as error:
                if can_still_meet(error):
                    self._go_back(self._trail)
                raise
            del found
            if fault:
                self._go_back(self._trail)
            else:
                again = functools.partial(self._dispatch_again, loop, self._batches_again, stretch)
                self._trail.add(again, self.at, time.perf_counter() - started)
        return fault

    def narrow_down(self, fault: int, first: int, steps: int, keep: Keep) -> tuple[int, int]:
        """Replays a failed stretch in halves, up to the last finite step. Gives the fault and its batch."""
        while steps > 1:
            before = self.at.step
            if found := self.advance(first, steps // 2, keep):
                steps, fault = steps // 2, found
            else:
                first, steps = first + self.at.step - before, steps - (self.at.step - before)
        return self.advance(first, 1, keep) or fault, first

    def _go_back(self, trail: Trail) -> None:
        if _is_used_up(self.at.state):
            own = lambda spare: _copied(jax.tree.flatten(self._placement.put(spare)))
            self.at = self.at._replace(state=None)
            self.at, self._is_careful = trail.retrace(own, self.at), True

    def _take_over(self) -> None:
        """Replaces arrays that others may hold by copies."""
        if not self._is_own:
            (leaves, structure), self.at = jax.tree.flatten(self.at.state), self.at._replace(state=None)
            try:
                _copied((leaves, structure))
                self._is_own = True
            finally:
                self.at = self.at._replace(state=jax.tree.unflatten(structure, leaves))

    def _dispatch(self, loop: Program, state: Any, batches: Batches, stretch: np.ndarray) -> tuple[int, Any]:
        """The fault, and the arguments of `keep`."""
        with self._placement.hosts.in_step(f"the steps {stretch[:3].tolist()}", loop.checksum):
            state, *report = _unwatched(loop, state, batches, self._validation, stretch)
            records, status = self._placement.fetch(report)
        if self._job.start.members:
            # One member's divergence is no reason to stop the others.
            taken, fault, stopped = int(status[:, 0].max()), NO_FAULT, status[:, 2].all()
            records = {name: values.swapaxes(0, 1) for name, values in records.items()}
        else:
            taken, fault, stopped = status.tolist()
        return fault, (state, records, taken, bool(stopped))

    def _dispatch_again(self, loop: Program, batches: Any, stretch: np.ndarray, state: Any) -> Any:
        fault, found = self._dispatch(loop, state, batches(), stretch)
        return None if fault else found[0]

    def _loop(self, batches: Batches) -> Program:
        args = self.at.state, batches, self._validation, stretch_of(0, 0, 0, None)
        return self._program(self._job.functions.advance, args, signature(batches), self._trail is not None)

    def _program(
        self, function: Any, args: tuple[Any, ...], variant: Any = None, donates: bool = False
    ) -> Program:
        if (key := (id(function), variant)) not in self._programs:
            with jax.debug_nans(False), setting(shows_progress, self._progress):
                self._programs[key] = program(function, args, self._placement, self._job.plan.tuned, donates)
        return self._programs[key]


def _overwrites(job: Job, state: Tree) -> bool:
    return job.plan.tuned and (job.placement.platform != "cpu" or byte_size(state) > _LARGE_BYTES)


def _copied(flattened: tuple[list[jax.Array], Any]) -> Tree:
    """Replaces the leaves by copies a few at a time, so that the old ones go unless someone holds them."""
    (leaves, structure), first, size = flattened, 0, 0
    for end in range(1, len(leaves) + 1):
        if (size := size + leaves[end - 1].nbytes) > _BYTES_AT_A_TIME or end == len(leaves):
            places = [leaf.sharding if leaf.committed else None for leaf in leaves[first:end]]
            leaves[first:end] = jax.block_until_ready(
                jax.device_put(leaves[first:end], places, may_alias=False)
            )
            first, size = end, 0
    return structure.unflatten(leaves)


def _is_used_up(state: Tree) -> bool:
    return state is None or any(array.is_deleted() for array in jax.tree.leaves(state))


def _are_apart(a: Tree, b: Tree) -> bool:
    """A program may hand back an array that it was given, where it has changed nothing."""
    return set(map(id, jax.tree.leaves(a))).isdisjoint(map(id, jax.tree.leaves(b)))


def _unwatched(program: Program, *args: Any) -> Any:
    """The loop finds a NaN by itself, with its step. JAX's own check would only lose that."""
    if not jax.debug_nans.value:
        return program(*args)
    with jax.debug_nans(False):
        return program(*args)
