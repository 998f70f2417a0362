"""Running stretches of the compiled loop, always with a finite state to go back to.

The loop may overwrite a large state. A spare one is then kept, and made anew every few dispatches.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ..arrays import Tree, byte_size, signature
from ..layers.calling import setting
from ..runtime.programs import Pace, Program, program
from ..runtime.waiting import shows_progress
from .feeds.batches import Batches
from .job import Job
from .loop.compiled import NO_FAULT, stretch_of
from .loop.place import Place
from .signals import signals_deferred

# A smaller state is copied at each dispatch, which then costs next to nothing.
_LARGE_BYTES = 2**24
_DISPATCHES_A_COPY = 16

# Gets `(state, records, steps taken, stopped)` of a dispatch that has stayed finite, and moves `at` on.
Keep = Callable[[Any, dict[str, np.ndarray], int, bool], None]


class Dispatcher:
    def __init__(self, job: Job, params: Tree, progress: bool | None) -> None:
        self._job, self._placement, self._progress = job, job.placement, progress
        self._programs: dict[Any, Program] = {}
        self._validation = job.validation and job.validation.batch
        # A program takes NumPy's arrays to the default device faster by itself.
        start = self._placement.put(job.begin_with(params)) if self._placement.ids else job.begin_with(params)
        begin = self._program(job.functions.begin, (start,))
        # `_spare()` gives a state that no dispatch has overwritten. The first one is simply made again.
        self._spare = lambda: Place(_unwatched(begin, start))
        self.at = self._spare()
        self._overwrites, self._overwrites_left = _overwrites_for(job, self.at.state), 0
        self._donates = self._overwrites > 0
        self._is_fresh = self._donates and _are_apart(start, self.at.state)

    def go_to(self, place: Place) -> None:
        self.at, self._is_fresh = place._replace(state=self._placement.put(place.state)), False

    def shown(self) -> Place:
        """The present place, whose arrays no later dispatch will overwrite."""
        self._overwrites_left, self._is_fresh = 0, False
        return self.at

    def adopt(self, batches: Batches) -> Batches:
        """The batches of a new stretch. Steps can be taken again only within one."""
        self._overwrites_left = 0
        return self._placement.adopt(batches)

    def pace(self, batches: Batches) -> Pace:
        return self._loop(batches).pace

    def call(self, function: Any, *args: Any) -> Any:
        # What the host does with a state, a replay from the spare one would do again.
        self.shown()
        return _unwatched(self._program(function, args), *args)

    def advance(self, batches: Batches, first: int, steps: int, keep: Keep) -> int:
        """Takes up to `steps` steps. After a fault, which it gives, the run is back at the spare state."""
        before, state = self.at, self.at.state
        has_spare_behind = self._overwrites_left > 0
        self._overwrites_left = max(0, (self._overwrites_left or self._overwrites) - 1)
        if not (has_spare_behind or self._is_fresh):
            self._spare, state = lambda: before, _copied(state) if self._donates else state
        self._is_fresh = False
        # Until an overwriting dispatch has ended, there is no whole state but the spare one.
        with signals_deferred() if has_spare_behind else contextlib.nullcontext():
            try:
                if fault := self._dispatch(state, batches, first, steps, keep):
                    # From the spare state the same steps come again, now with a copy at each dispatch.
                    self._overwrites, self._overwrites_left = 1, 0
                return fault
            finally:
                if self.at is before:
                    self.at = self._spare()

    def narrow_down(
        self, fault: int, batches: Batches, first: int, steps: int, keep: Keep
    ) -> tuple[int, int]:
        """Replays a failed stretch in halves, up to the last finite step. Gives the fault and its batch."""
        while steps > 1:
            before = self.at.step
            if found := self.advance(batches, first, steps // 2, keep):
                steps, fault = steps // 2, found
            else:
                first, steps = first + self.at.step - before, steps - (self.at.step - before)
        return self.advance(batches, first, 1, keep) or fault, first

    def _dispatch(self, state: Any, batches: Batches, first: int, steps: int, keep: Keep) -> int:
        stretch = stretch_of(self.at.step, first, steps, self._job.options.every)
        state, *report = _unwatched(self._loop(batches), state, batches, self._validation, stretch)
        records, status = self._placement.fetch(report)
        if self._job.start.members:
            # One member's divergence is no reason to stop the others.
            taken, fault, stopped = int(status[:, 0].max()), NO_FAULT, status[:, 2].all()
            records = {name: values.swapaxes(0, 1) for name, values in records.items()}
        else:
            taken, fault, stopped = status.tolist()
        if not fault:
            keep(state, records, taken, bool(stopped))
        return fault

    def _loop(self, batches: Batches) -> Program:
        args = self.at.state, batches, self._validation, stretch_of(0, 0, 0, None)
        return self._program(self._job.functions.advance, args, signature(batches), self._donates)

    def _program(
        self, function: Any, args: tuple[Any, ...], variant: Any = None, donates: bool = False
    ) -> Program:
        if (key := (id(function), variant)) not in self._programs:
            with jax.debug_nans(False), setting(shows_progress, self._progress):
                self._programs[key] = program(function, args, self._placement, self._job.plan.tuned, donates)
        return self._programs[key]


def _overwrites_for(job: Job, state: Tree) -> int:
    """How many dispatches in a row may work on one copy of the state; 0 if none overwrites its input."""
    is_worth = job.plan.tuned and len(job.placement.ids) < 2 and byte_size(state) > _LARGE_BYTES
    return _DISPATCHES_A_COPY if is_worth else 0


def _copied(state: Tree) -> Tree:
    return jax.device_put(state, may_alias=False)


def _are_apart(a: Tree, b: Tree) -> bool:
    """A program may hand back an array that it was given, where it has changed nothing."""
    return set(map(id, jax.tree.leaves(a))).isdisjoint(map(id, jax.tree.leaves(b)))


def _unwatched(program: Program, *args: Any) -> Any:
    """The loop finds a NaN by itself, with its step. JAX's own check would only lose that."""
    if not jax.debug_nans.value:
        return program(*args)
    with jax.debug_nans(False):
        return program(*args)
