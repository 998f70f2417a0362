"""The host's side of training: it dispatches stretches of the compiled loop, and looks in between them."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..arrays import Tree, signature
from . import loop as compiled
from .batches import Batches
from .callbacks import is_due
from .checkpoints import Checkpoint, Terminated, sigterm_as_exception
from .feeds import Feed, Stretch
from .history import History
from .loop import Learner, Loop
from .programs import Program, program
from .progress import ProgressBar
from .resuming import describe, resume, to_cursor
from .run import STOP, DivergenceError, Run

_SECONDS_BETWEEN_LOOKS, _MOST_SECONDS_BETWEEN_LOOKS = 0.15, 0.7
# A dispatch takes fresh memory for the state and the activations, which costs as much as a few steps.
_WORTH_A_DISPATCH = 64
# A stretch may grow only so much, as the one before may have held no validation.
_GROWTH = 8


@dataclasses.dataclass
class Job:
    """A loop with its data. `validation` goes into the loop, or else `validate_on_host` scores an epoch."""

    loop: Loop
    feed: Feed
    epochs: int
    seed: Any
    rate: Any = None
    validation: Tree = None
    validate_on_host: Callable[[Tree], dict[str, Any]] | None = None
    # The data whose loss early stopping and the plateau follow.
    watched: Tree = None
    callbacks: Sequence[Callable[[Run], Any]] = ()
    progress: bool | None = None
    checkpoint: Checkpoint | None = None


class _State(NamedTuple):
    """Replaced in one assignment, so that Ctrl-C always finds it whole."""

    learner: Learner
    epoch: int
    step: int
    position: int
    stopped: bool = False


class Engine:
    def __init__(self, job: Job, params: Tree, earlier: Run | None) -> None:
        self.job, self.loop, self.placement = job, job.loop, job.loop.placement
        self.closes_in_loop = job.feed.spans_epochs and job.validate_on_host is None
        self.programs: dict[Any, Program] = {}
        self.marks = {
            "seed": np.asarray(job.seed, np.uint32),
            "batching": describe((job.feed.example, np.empty((job.feed.per_epoch or 0, 0))), values=False),
        }
        if self.loop.control.patience or self.loop.control.plateau:
            self.marks["watched"] = describe(
                job.watched, getattr(self.loop.objective, "loss", self.loop.objective), values=True
            )
            self.marks["optimizer"] = describe(None, self.loop.optimizer, values=False)

        example = job.feed.example if self.loop.has_metrics else None
        learner = self._call(
            compiled.begin, (), *self.placement.put((params, self.marks["seed"], job.rate, example))
        )
        self.state = _State(learner, 0, 0, 0)
        if earlier is not None:
            fresh = self.placement.local(learner)
            learner, position = resume(fresh, earlier, self.marks, self.loop.control.patience)
            self.state = _State(self.placement.put(learner), int(earlier.epoch), int(earlier.step), position)
        self.history = History(
            earlier.history if earlier else {"loss": np.empty((0, *np.shape(job.seed)), "f")}
        )
        self.first_epoch = self.state.epoch
        self.bar = ProgressBar(job.progress if self.placement.speaks else False, job.epochs)

    def current_run(self) -> Run:
        learner, epoch, step, position, _ = self.state
        learner = self.placement.local(learner)
        cursor = to_cursor(learner, position, self.marks)
        diverged: Any = ~np.asarray(learner.finite) if self.loop.has_members else False
        history = self.history.until(epoch)
        return Run(
            learner.params, learner.opt_state, epoch, step, history, learner.best_params, cursor, diverged
        )

    def train(self) -> Run:
        with sigterm_as_exception() if self.job.checkpoint else contextlib.nullcontext():
            try:
                end = self.first_epoch + self.job.epochs
                while self.state.epoch < end and not self.state.stopped:
                    self._run_epochs(end if self.closes_in_loop else self.state.epoch + 1)
            except (KeyboardInterrupt, Terminated) as interruption:
                interruption.run = self.current_run()  # type: ignore[union-attr]
                self._save()
                raise
            finally:
                self.bar.close()
            self._save()
        return self.current_run()

    def _run_epochs(self, end_epoch: int) -> None:
        with contextlib.closing(
            self.job.feed.stretches(self.state.epoch, self.state.position, end_epoch)
        ) as stretches:
            for stretch in stretches:
                self._run_stretch(stretch)
                if self.state.stopped:
                    return
        if not self.closes_in_loop:
            self._close_epoch()

    def _run_stretch(self, stretch: Stretch) -> None:
        batches, first, end = stretch
        batches = self.placement.adopt(batches)
        while first < end and not self.state.stopped:
            pace = self._dispatcher(batches, self.state.learner).pace
            steps = min(pace.steps, end - first)
            if self.closes_in_loop and any(map(is_due, self.job.callbacks)):
                steps = min(steps, (self.job.feed.per_epoch or 0) - self.state.position)
            steps = self.placement.agree(steps)
            before, started = self.state, time.perf_counter()
            if not self._advance(batches, first, steps):
                raise self._divergence(batches, first, steps)
            taken = self.state.step - before.step
            rate = taken / (time.perf_counter() - started)
            affordable = np.clip(
                _WORTH_A_DISPATCH, rate * _SECONDS_BETWEEN_LOOKS, rate * _MOST_SECONDS_BETWEEN_LOOKS
            )
            pace.steps = max(1, int(min(affordable, max(pace.steps, _GROWTH * taken))))
            first += taken
            self._look_in(self.state.epoch > before.epoch and self.state.position == 0)

    def _dispatcher(self, batches: Batches, learner: Learner) -> Program:
        args = learner, batches, self.job.validation, np.zeros(3, np.int32)
        return self._program(compiled.advance, (self.closes_in_loop,), args, signature(batches))

    def _program(
        self, function: Any, settings: tuple[Any, ...], args: tuple[Any, ...], variant: Any = None
    ) -> Program:
        if (function, variant) not in self.programs:
            self.programs[function, variant] = program(function, (self.loop, *settings), args, self.placement)
        return self.programs[function, variant]

    def _call(self, function: Any, settings: tuple[Any, ...], *args: Any) -> Any:
        return self._program(function, settings, args)(*args)

    def _advance(self, batches: Batches, first: int, steps: int) -> bool:
        """Takes up to `steps` steps, and keeps them if all stays finite."""
        learner, epoch, step, position, _ = self.state
        stretch = np.array([step, first, first + steps]).astype(np.int32)
        learner, *report = self._dispatcher(batches, learner)(learner, batches, self.job.validation, stretch)
        records, status = self.placement.fetch(report)
        taken, finite, stopped = status.tolist()
        if not finite:
            return False
        epochs, position = 0, position + taken
        if self.closes_in_loop:
            epochs, position = divmod(position, batches.count + batches.has_last)
            self.history.write(epoch, {name: values[:epochs] for name, values in records.items()})
        self.state = _State(learner, epoch + epochs, step + taken, position, bool(stopped))
        return True

    def _divergence(self, batches: Batches, first: int, steps: int) -> DivergenceError:
        """Replays the failed stretch in halves, up to the last step that stays finite."""
        while steps > 1:
            before = self.state.step
            if self._advance(batches, first, steps // 2):
                first, steps = first + self.state.step - before, steps - (self.state.step - before)
            else:
                steps //= 2
        run = self.current_run()
        return DivergenceError(
            f"training diverged at step {run.step + 1}, in epoch {run.epoch + 1}: the loss or a parameter "
            "is no longer finite. Lower the learning rate, scale the data, or look for a gradient that is "
            "undefined, as a norm's is at zero. This error's .run holds the last finite state",
            run,
        )

    def _close_epoch(self) -> None:
        learner, epoch, step, position, _ = self.state
        if position == 0:
            raise ValueError(
                f"the data gave no batches in epoch {epoch + 1}: does its __iter__ start afresh?"
            )
        scores = {}
        if self.job.validation is not None:
            scores = self._call(compiled.score, (), learner.params, self.job.validation)
        elif self.job.validate_on_host is not None:
            scores = self.placement.put(self.job.validate_on_host(self.placement.local(learner.params)))
        learner, record = self._call(compiled.close_epoch, (), learner, scores)
        record, control = self.placement.fetch((record, learner.control))
        self.history.write(epoch, {name: value[None] for name, value in record.items()})
        self.state = _State(learner, epoch + 1, step, 0, bool(np.all(self.loop.control.has_stopped(control))))
        self._look_in(True)

    def _look_in(self, epoch_ended: bool) -> None:
        state = self.state
        within = state.position / self.job.feed.per_epoch if self.job.feed.per_epoch else 0
        self.bar.show(state.epoch - self.first_epoch + within, lambda: self.history.until(state.epoch))
        if self.job.checkpoint and self.job.checkpoint.is_due:
            self._save()
        if epoch_ended and self.job.callbacks:
            run = self.current_run()
            answers = [callback(run) for callback in self.job.callbacks]
            if not self.placement.agree(all(answer is not STOP for answer in answers)):
                self.state = state._replace(stopped=True)

    def _save(self) -> None:
        if self.job.checkpoint and self.placement.speaks:
            self.job.checkpoint.save(self.current_run())
