"""The host's side of a run: it dispatches stretches of the compiled loop, and looks in between them."""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ..arrays import Tree, signature
from ..results import STOP, DivergenceError, Run
from ..runtime.programs import Program, program
from .callbacks import is_due
from .checkpoints import Checkpoint
from .continuing import marks_of, resume, to_cursor
from .divergence import divergence_error
from .feeds.batches import Batches
from .feeds.sources import Stretch
from .in_place import are_apart, copied, overwrites_for
from .job import Job
from .loop.compiled import NO_FAULT, VALIDATION_LOSS
from .loop.history import History
from .loop.progress import ProgressBar
from .signals import signals_deferred, sigterm_as_exception
from .step import TrainState

_SECONDS_BETWEEN_LOOKS, _MOST_SECONDS_BETWEEN_LOOKS = 0.15, 0.7
# A dispatch takes fresh memory for the activations, which costs as much as a few steps.
_WORTH_A_DISPATCH = 64
# A stretch may grow only so much, as the one before may have held no validation.
_GROWTH = 8


class _Progress(NamedTuple):
    """Replaced in one assignment, so that Ctrl-C always finds it whole. `position` is within the epoch."""

    state: TrainState
    epoch: int
    step: int
    position: int
    stopped: bool = False


def attach(error: BaseException, run: Any) -> None:
    # Some exceptions forbid new attributes, but all have a dict for them.
    vars(error)["run"] = run


class Runner:
    def __init__(
        self,
        job: Job,
        params: Tree,
        earlier: Run | None,
        callbacks: Sequence[Callable[[Run], Any]] = (),
        progress: bool | None = None,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self.job, self.placement, self.marks = job, job.placement, marks_of(job)
        self._callbacks, self._checkpoint, self._earlier = callbacks, checkpoint, earlier
        self._programs: dict[Any, Program] = {}
        self._batch = job.validation and job.validation.batch
        self._nan_metrics: set[str] = set()
        # A program takes NumPy's arrays to the default device faster by itself.
        start = self.placement.put(job.start(params)) if self.placement.ids else job.start(params)
        begin = self._program(job.functions.begin, (start,))
        # `_spare()` gives a state that no dispatch has overwritten. The first one is simply made again.
        self._spare = lambda: _Progress(_unwatched(begin, start), 0, 0, 0)
        self.at = self._spare()
        if earlier is not None:
            fresh = self.placement.local(self.at.state)
            val_loss = lambda best: self.placement.fetch(self._scores(self.placement.put(best)))["val_loss"]
            state, position = resume(fresh, earlier, job, self.marks, val_loss)
            self.at = _Progress(self.placement.put(state), int(earlier.epoch), int(earlier.step), position)
        self._overwrites, self._overwrites_left = overwrites_for(job, self.at.state), 0
        self._donates = self._overwrites > 0
        self._is_fresh = self._donates and earlier is None and are_apart(start, self.at.state)
        no_epochs = np.empty((0, *np.shape(job.seed)), job.figures.abstract()["loss"].dtype)
        self._history = History(earlier.history if earlier else {"loss": no_epochs})
        self._first_epoch = self.at.epoch
        self._bar = ProgressBar(progress if self.placement.is_primary else False, job.epochs)

    def current_run(self) -> Run:
        state, epoch, step, position, _ = self.at
        earlier, self._overwrites_left, self._is_fresh = self._earlier, 0, False
        if earlier and earlier.best_params is not None and (epoch, step) == (earlier.epoch, earlier.step):
            # Nothing has been learnt that could take the place of its best parameters.
            return earlier
        state = self.placement.local(state)
        has_best = state.best_params is not None and (
            self.job.members or np.isfinite(state.control["best_loss"])
        )
        best = state.best_params if has_best or state.best_params is None else state.params
        cursor = self.marks | to_cursor(state, position)
        return Run(
            state.params,
            state.opt_state,
            epoch,
            step,
            self._history.until(epoch),
            best,
            cursor,
            names=self.job.names,
        )

    def train(self) -> Run:
        with sigterm_as_exception() if self._checkpoint else contextlib.nullcontext():
            try:
                end = self._first_epoch + self.job.epochs
                if self.job.epochs and self.at.position == self.job.feed.per_epoch:
                    # The run was interrupted between an epoch's last step and its validation.
                    self._close_epoch()
                while self.at.epoch < end and not self.at.stopped:
                    self._run_epochs(end if self.job.closes_in_loop else self.at.epoch + 1)
                self._save()
                return self.current_run()
            except BaseException as error:
                try:
                    with signals_deferred():
                        self._rescue(error)
                except BaseException as second:
                    attach(second, self.current_run())
                    raise
                raise
            finally:
                self._bar.close()

    def _rescue(self, error: BaseException) -> None:
        attach(error, self.current_run())
        # The steps before a divergence are no better than the checkpoint that they would replace.
        if not isinstance(error, DivergenceError):
            try:
                self._save()
            except Exception as failure:
                error.add_note(
                    f"The checkpoint was not written ({failure}), but this error's .run holds the run"
                )

    def _run_epochs(self, end_epoch: int) -> None:
        stretches = self.job.feed.stretches(self.at.epoch, self.at.position, end_epoch)
        with contextlib.closing(stretches):
            for stretch in stretches:
                self._run_stretch(stretch)
                if self.at.stopped:
                    return
        if not self.job.closes_in_loop:
            self._close_epoch()

    def _run_stretch(self, stretch: Stretch) -> None:
        batches, first, end = stretch
        batches, self._overwrites_left = self.placement.adopt(batches), 0
        while first < end and not self.at.stopped:
            pace = self._dispatcher(batches).pace
            steps = min(pace.steps, end - first)
            if self.job.closes_in_loop and any(map(is_due, self._callbacks)):
                steps = min(steps, (self.job.feed.per_epoch or 0) - self.at.position)
            steps = self.placement.agree(steps)
            before, started = self.at, time.perf_counter()
            if fault := self._advance(batches, first, steps):
                # From the spare state the same steps come again, now with a copy at each dispatch.
                self._overwrites, self._overwrites_left = 1, 0
                if self.at is before:
                    raise self._divergence(fault, batches, first, steps)
                first -= before.step - self.at.step
                continue
            taken = self.at.step - before.step
            rate = taken / (time.perf_counter() - started)
            affordable = min(
                max(_WORTH_A_DISPATCH, rate * _SECONDS_BETWEEN_LOOKS), rate * _MOST_SECONDS_BETWEEN_LOOKS
            )
            pace.steps = max(1, int(min(affordable, max(pace.steps, _GROWTH * taken))))
            first += taken
            self._look_in(self.at.epoch > before.epoch and self.at.position == 0)

    def _dispatcher(self, batches: Batches) -> Program:
        args = self.at.state, batches, self._batch, np.zeros(3, np.int32)
        return self._program(self.job.functions.advance, args, signature(batches), self._donates)

    def _program(
        self, function: Any, args: tuple[Any, ...], variant: Any = None, donates: bool = False
    ) -> Program:
        if (key := (id(function), variant)) not in self._programs:
            with jax.debug_nans(False):
                self._programs[key] = program(function, args, self.placement, self.job.plan.tuned, donates)
        return self._programs[key]

    def _call(self, function: Any, *args: Any) -> Any:
        return _unwatched(self._program(function, args), *args)

    def _advance(self, batches: Batches, first: int, steps: int) -> int:
        """Takes up to `steps` steps. After a fault, which it gives, the run is back at the spare state."""
        before, state = self.at, self.at.state
        has_spare_behind = self._overwrites_left > 0
        self._overwrites_left = max(0, (self._overwrites_left or self._overwrites) - 1)
        if not (has_spare_behind or self._is_fresh):
            self._spare, state = lambda: before, copied(state) if self._donates else state
        self._is_fresh = False
        # Until an overwriting dispatch has ended, there is no whole state but the spare one.
        with signals_deferred() if has_spare_behind else contextlib.nullcontext():
            try:
                return self._dispatch(state, batches, first, steps)
            finally:
                if self.at is before:
                    self.at = self._spare()

    def _dispatch(self, state: TrainState, batches: Batches, first: int, steps: int) -> int:
        """Keeps the steps if all stays finite. Gives the fault otherwise."""
        _, epoch, step, position, _ = self.at
        stretch = np.array([step, first, first + steps]).astype(np.int32)
        state, *report = _unwatched(self._dispatcher(batches), state, batches, self._batch, stretch)
        records, status = self.placement.fetch(report)
        if self.job.members:
            # One member's divergence is no reason to stop the others.
            taken, fault, stopped = int(status[:, 0].max()), NO_FAULT, status[:, 2].all()
            records = {name: values.swapaxes(0, 1) for name, values in records.items()}
        else:
            taken, fault, stopped = status.tolist()
        if fault:
            return fault
        epochs, position = 0, position + taken
        if self.job.closes_in_loop:
            epochs, position = divmod(position, batches.count + batches.has_last)
            records = {name: values[:epochs] for name, values in records.items()}
            self._history.write(epoch, records)
        self.at = _Progress(state, epoch + epochs, step + taken, position, bool(stopped))
        self._explain_nan_metrics(records)
        return NO_FAULT

    def _explain_nan_metrics(self, records: dict[str, np.ndarray]) -> None:
        """In the loop a metric can only give NaN for what it refuses. On the host it says what that is."""
        if self.job.validation is None:
            return
        names = {
            name for name, values in records.items() if name.startswith("val_") and np.isnan(values).any()
        }
        if names - self._nan_metrics and "val_loss" not in names:
            self._nan_metrics |= names
            self._overwrites_left = 0
            self._scores_on_host(self.at.state.params)

    def _divergence(self, fault: int, batches: Batches, first: int, steps: int) -> DivergenceError:
        """Replays the failed stretch in halves, up to the last step that stays finite."""
        while steps > 1:
            before = self.at.step
            if found := self._advance(batches, first, steps // 2):
                steps, fault = steps // 2, found
            else:
                first, steps = first + self.at.step - before, steps - (self.at.step - before)
        fault = self._advance(batches, first, 1) or fault
        return divergence_error(fault, self.current_run(), self.job, (self.at.state, batches, first))

    def _scores(self, params: Tree) -> dict[str, Any]:
        if self.job.validation is None:
            return {}
        if self._batch is None:
            return self.placement.put(self._scores_on_host(params))
        return self._call(self.job.functions.validate, params, self._batch)

    def _scores_on_host(self, params: Tree) -> dict[str, Any]:
        validate, params = self.job.validation.on_host, self.placement.local(params)  # type: ignore[union-attr]
        if not self.job.members:
            return validate(params)
        scores = [validate(jax.tree.map(lambda a, i=i: a[i], params)) for i in range(self.job.members)]
        return jax.tree.map(lambda *values: np.stack(values), *scores)

    def _close_epoch(self) -> None:
        state, epoch, step, position, _ = self.at
        if position == 0:
            raise ValueError(
                f"the data gave no batches in epoch {epoch + 1}: does its __iter__ start afresh?"
            )
        state, record = self._call(self.job.functions.close, (state, self._scores(state.params)))
        record, control, fault = self.placement.fetch((record, state.control, state.fault))
        if not self.job.members and fault:
            raise divergence_error(VALIDATION_LOSS, self.current_run(), self.job)
        self._history.write(epoch, records := {name: value[None] for name, value in record.items()})
        self.at = _Progress(state, epoch + 1, step, 0, bool(np.all(self.job.control.has_stopped(control))))
        self._explain_nan_metrics(records)
        self._look_in(True)

    def _look_in(self, epoch_ended: bool) -> None:
        at, per_epoch = self.at, self.job.feed.per_epoch
        within = at.position / per_epoch if per_epoch else 0
        self._bar.show(at.epoch - self._first_epoch + within, lambda: self._history.until(at.epoch))
        if self._checkpoint and self._checkpoint.is_due:
            self._save()
        if epoch_ended and self._callbacks:
            run = self.current_run()
            answers = [callback(run) for callback in self._callbacks]
            if not self.placement.agree(all(answer is not STOP for answer in answers)):
                self.at = at._replace(stopped=True)

    def _save(self) -> None:
        if self._checkpoint and self.placement.is_primary:
            self._checkpoint.save(self.current_run())


def _unwatched(program: Program, *args: Any) -> Any:
    """The loop finds a NaN by itself, with its step. JAX's own check would only lose that."""
    if not jax.debug_nans.value:
        return program(*args)
    with jax.debug_nans(False):
        return program(*args)
