"""The host's side of a run: it has stretches of the compiled loop run, and looks in between them."""

import contextlib
import math
import time
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ..arrays import Tree
from ..results import STOP, DivergenceError, Run
from ..runtime.choosing import under_the_users_mesh
from ..runtime.hosts import HostError, Hosts, can_still_meet
from .callbacks import Callbacks
from .checkpoints import Checkpoint
from .continuing import marks_of, resume, set_aside, to_cursor
from .dispatching import Dispatcher
from .divergence import divergence_error
from .feeds.sources import Stretch
from .job import Job
from .loop.compiled import VALIDATION_LOSS
from .loop.history import History
from .loop.place import Place, Span
from .loop.progress import ProgressBar
from .signals import Notices, signals_deferred, sigterm_as_exception

_SECONDS_BETWEEN_LOOKS, _MOST_SECONDS_BETWEEN_LOOKS = 0.15, 0.7
# A dispatch takes fresh memory for the activations, which costs as much as a few steps.
_WORTH_A_DISPATCH = 64
# A stretch may grow only so much, as the one before may have held no validation.
_GROWTH = 8


def attach(error: BaseException, run: Any) -> None:
    # Some exceptions forbid new attributes, but all have a dict for them.
    vars(error)["run"] = run


def _require_same_call(job: Job, params: Tree, earlier: Run | None) -> None:
    """The hosts compare here what is no part of a program."""
    lengths = job.options.epochs, job.options.steps, job.options.every
    call = lengths, job.begin_with(params)[1:], earlier and (earlier.epoch, earlier.step)
    job.placement.hosts.require_same(
        "the start, the length, the seed or the rate of training",
        jax.tree.map(lambda value: np.asarray(value).tolist(), call),
        "Each must make the same call. To resume, all need to read the same checkpoint",
    )


class Runner:
    def __init__(
        self,
        job: Job,
        params: Tree,
        earlier: Run | None,
        callbacks: Callbacks | None = None,
        progress: bool | None = None,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self.job, self.placement, self.marks, options = job, job.placement, marks_of(job), job.options
        self._callbacks, self._checkpoint, self._earlier = callbacks or Callbacks(), checkpoint, earlier
        progress = progress if self.placement.is_primary else False
        self._hosts, self._notices = job.placement.hosts, Notices()
        if self._hosts.are_several:
            _require_same_call(job, params, earlier)
        # A host without callbacks must still follow those of the others.
        self._calls_back = any(self._hosts.exchange("the callbacks", bool(self._callbacks)))
        self._device = Dispatcher(job, params, progress)
        if earlier is not None:
            val_loss = lambda best: self.placement.fetch(self._scores(self.placement.put(best)))["val_loss"]
            self._device.go_to(lambda fresh: resume(self._at_home(fresh), earlier, job, self.marks, val_loss))
        self._first = at = self.at._replace(state=None)
        self._span = Span(
            math.inf if options.epochs is None else at.epoch + options.epochs,
            math.inf if options.steps is None else at.step + options.steps,
            options.every,
            job.feed.per_epoch,
            job.closes_in_loop,
        )
        no_losses = np.empty((0, *np.shape(job.start.seed)), job.figures.abstract()["loss"].dtype)
        # The step at which the row that hasn't ended was last written into the history.
        self._glanced = at.step if earlier and not options.length and "open_row" in earlier.cursor else None
        # The best parameters with that row, if it is the best of some member.
        self._open_best: Tree = None
        by_steps = options.steps is not None or options.every is not None
        self._history = History(no_losses, earlier, at.rows + self._has_open_row, by_steps)
        # Where the epochs of data of unknown length have ended.
        self.epoch_ends: list[int] = []
        self._nan_metrics: set[str] = set()
        unit = "epoch" if options.steps is None else "step"
        self._bar = ProgressBar(progress, options.length, unit)

    @property
    def at(self) -> Place:
        return self._device.at

    def _at_home(self, tree: Tree) -> Tree:
        return tree if self.placement == self.job.home else self.placement.local(tree)

    @property
    def _has_open_row(self) -> bool:
        return self.at.filled > 0 and self._glanced == self.at.step

    def current_run(self) -> Run:
        at, earlier = self._device.shown(), self._earlier
        is_where_it_was = earlier and (at.epoch, at.step) == (earlier.epoch, earlier.step)
        if earlier and is_where_it_was and not (earlier.best_params is None and earlier.ema_params is None):
            # Nothing has been learnt that could take the place of its best or its averaged parameters.
            return earlier
        state, rows = self.placement.local(at.state), at.rows + self._has_open_row
        has_best = state.best_params is not None and (
            self.job.start.members or np.isfinite(state.control["best_loss"])
        )
        history, steps = self._history.until(rows), self._history.steps(rows)
        if self._has_open_row:
            # That row will be written again.
            history, steps = {name: values.copy() for name, values in history.items()}, steps.copy()
        flags = {"open_row": self._has_open_row, "by_steps": self._history.shows_steps}
        cursor = self.marks | to_cursor(at._replace(state=state), self.job.feed) | {"row_steps": steps}
        best = state.best_params if has_best or state.best_params is None else state.judged
        if self._has_open_row and self._open_best is not None:
            best, cursor = self.placement.local(self._open_best), cursor | set_aside(state.best_params)
        run = Run(
            state.params,
            state.opt_state,
            at.epoch,
            at.step,
            history,
            best,
            cursor | {name: np.asarray(True) for name, holds in flags.items() if holds},
            names=self.job.start.names,
            ema_params=state.average and state.average.params,
        )
        if (tape := self.job.feed.tape) is not None and at.epoch == self._first.epoch:
            tape.go_with(run)
        return run

    def train(self) -> Run:
        on_signal = sigterm_as_exception() if self._checkpoint else contextlib.nullcontext()
        with self._notices.taken() if self._hosts.are_several else on_signal:
            # From here on every host will come to the rescue.
            self._hosts.exchange("the start of training")
            try:
                with self._hosts.together():
                    if self.job.options.length:
                        self._train()
                    self._save()
                    self._callbacks.finish(self.current_run)
                    self._agree(0, "the end of training")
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
                self._device.finish()

    def _train(self) -> None:
        # The run may have been interrupted between a row's last step and its validation.
        self._settle(self.at.position == self._span.per_epoch)
        while not self._span.is_over(self.at):
            self._run_epochs()
        if self.at.filled and not self._has_open_row:
            self._glance()
            self._call_back(self._callbacks.at_row_end())

    def _rescue(self, error: BaseException) -> None:
        alone = not can_still_meet(error)
        if not self._device.has_state(alone):
            return
        attach(error, self.current_run())
        # The steps before a divergence are no better than the checkpoint that they would replace.
        writes = [("checkpoint", lambda: self._save(alone))] * (not isinstance(error, DivergenceError))
        for name, write in [*writes, ("log", lambda: self._callbacks.finish(self.current_run))]:
            try:
                write()
            except Exception as failure:
                error.add_note(f"The {name} was not written ({failure}), but this error's .run holds the run")
        if not (alone or Hosts.are_cut_off):
            # A host that goes on must find the new checkpoint.
            with contextlib.suppress(HostError):
                self._hosts.exchange("the end of the rescue")

    def _run_epochs(self) -> None:
        at, span, feed = self.at._replace(state=None), self._span, self.job.feed
        stretches = feed.stretches(at.epoch, at.position, span.last_epoch(at), span.end_step - at.step)
        with contextlib.closing(stretches):
            for stretch in stretches:
                if not self._run_stretch(stretch):
                    return
                if feed.tape is not None:
                    feed.tape.release(self.at.position)
        # An iterator is never asked for more than the steps need, so its end may not have shown.
        if span.per_epoch is not None or (feed.is_iterator and span.is_over(self.at)):
            return
        if self.at.position == 0:
            raise ValueError(
                f"the data gave no batches in epoch {at.epoch + 1}: does its __iter__ start afresh?"
            )
        self.epoch_ends.append(self.at.step)
        self._settle(True)
        if feed.is_iterator and not span.is_over(self.at):
            raise ValueError(
                f"the data is an iterator, which was used up after {self.at.step - self._first.step} of the "
                f"{self.job.options.steps} steps. Pass an endless one, or an object whose __iter__ starts "
                "afresh. This error's .run holds the run so far"
            )

    def _run_stretch(self, stretch: Stretch) -> bool:
        """Whether it got to the stretch's end, and hasn't stopped."""
        self._device.adopt(stretch)
        first, end, span = stretch.first, stretch.end, self._span
        shapes = self._hosts.are_several and [a.shape for a in jax.tree.leaves(stretch.batches)]
        while first < end and not span.is_over(self.at):
            pace, before, started = self._device.pace, self.at._replace(state=None), time.perf_counter()
            steps = min(pace.steps, end - first, span.end_step - before.step)
            if not span.closes or self._callbacks.at_row_end():
                steps = min(steps, span.left_in_row(before))
            steps = self._agree(int(steps), f"step {before.step}, at place {first} in batches of {shapes}")
            if fault := self._device.advance(first, steps, self._keep):
                if self.at.step < before.step:
                    raise divergence_error(fault, self.current_run(), self.job)
                fault, first = self._device.narrow_down(fault, first, steps, self._keep)
                step = self.at.state, self._device.batches, first
                raise divergence_error(fault, self.current_run(), self.job, step)
            taken = self.at.step - before.step
            rate = taken / (time.perf_counter() - started)
            affordable = min(
                max(_WORTH_A_DISPATCH, rate * _SECONDS_BETWEEN_LOOKS),
                rate * min(_MOST_SECONDS_BETWEEN_LOOKS, self._callbacks.interval / 2),
            )
            pace.steps = max(1, int(min(affordable, max(pace.steps, _GROWTH * taken))))
            first += taken
            if not self._settle(self.at.position == span.per_epoch):
                self._look_in(self.at.rows > before.rows)
        return first >= end and not self.at.stopped

    def _agree(self, steps: int, topic: str) -> int:
        """The fewest steps that any host wants, as clocks differ. Here all heed a signal that one has had."""
        if not self._hosts.are_several:
            return steps
        wishes, signals = zip(*self._hosts.exchange(topic, (steps, self._notices.pending())))
        self._notices.heed(max(signals))
        return min(wishes)

    def _keep(self, state: Any, records: dict[str, np.ndarray], taken: int, stopped: bool) -> None:
        """Takes in a dispatch that has stayed finite."""
        at, ends = self._span.after(self.at, state, taken, stopped)
        if self._span.closes:
            records = {name: values[: len(ends)] for name, values in records.items()}
            self._history.write(self.at.rows, records, ends)
        self._device.at = at
        self._explain_nan_metrics(records)

    def _settle(self, ends_epoch: bool) -> bool:
        """Ends the epoch if told to, and the row if that is due. Gives whether it was."""
        at = self.at._replace(epoch=self.at.epoch + 1, position=0) if ends_epoch else self.at
        if not self._span.ends_row(at, ends_epoch):
            self._device.at = at
            return False
        state, record = self._close_row(scores := self._scores(at.state.judged))
        control, fault = self.placement.fetch((state.control, state.fault))
        if not self.job.start.members and fault:
            raise divergence_error(VALIDATION_LOSS, self.current_run(), self.job)
        self._history.write(at.rows, record, np.array([at.step]))
        stopped = bool(np.all(self.job.options.control.has_stopped(control)))
        self._device.end_row(at._replace(state=state, rows=at.rows + 1, filled=0, stopped=stopped), scores)
        self._explain_nan_metrics(record)
        self._look_in(True)
        return True

    def _close_row(self, scores: dict[str, Any]) -> tuple[Any, dict[str, np.ndarray]]:
        state, record = self._device.closed(self.at.state, scores)
        return state, {name: value[None] for name, value in self.placement.fetch(record).items()}

    def _glance(self) -> None:
        """Writes the row as it would be if it ended now. It decides nothing, and so changes no result."""
        closed, record = self._close_row(self._scores(self.at.state.judged))
        self._history.write(self.at.rows, record, np.array([self.at.step]))
        is_best = closed.best_params is not None and not self.placement.fetch(closed.control["waited"]).all()
        self._open_best, self._glanced = closed.best_params if is_best else None, self.at.step

    def _explain_nan_metrics(self, records: dict[str, np.ndarray]) -> None:
        """In the loop a metric can only give NaN for what it refuses. On the host it says what that is."""
        if self.job.validation is None:
            return
        names = {
            name for name, values in records.items() if name.startswith("val_") and np.isnan(values).any()
        }
        if names - self._nan_metrics and "val_loss" not in names:
            self._nan_metrics |= names
            self._scores_on_host(self.at.state.judged)

    def _scores(self, params: Tree) -> dict[str, Any]:
        if self.job.validation is None:
            return {}
        if self.job.validation.in_loop is None:
            return self.placement.put(self._scores_on_host(params))
        return self._device.call(self.job.functions.validate, params, self.job.validation.batch)

    def _scores_on_host(self, params: Tree) -> dict[str, Any]:
        validate, params = self.job.validation.on_host, self._at_home(params)  # type: ignore[union-attr]
        if not (members := self.job.start.members):
            return validate(params)
        scores = [validate(jax.tree.map(lambda a, i=i: a[i], params)) for i in range(members)]
        return jax.tree.map(lambda *values: np.stack(values), *scores)

    def _look_in(self, has_new_rows: bool) -> None:
        at, per_epoch, callbacks = self.at, self._span.per_epoch, self._callbacks
        epochs = at.epoch - self._first.epoch + (at.position / per_epoch if per_epoch else 0)
        done = epochs if self.job.options.steps is None else at.step - self._first.step
        self._bar.show(done, lambda: self._history.until(at.rows))
        if self._calls_back and has_new_rows:
            if not at.filled:
                self._call_back(callbacks.at_row_end())
            callbacks.restart_clock()
        elif self._calls_back and at.filled and self._on_any_host(due := callbacks.within_row()):
            started = time.monotonic()
            self._glance()
            callbacks.note_cost(time.monotonic() - started)
            self._call_back(callbacks.at_row_end() if self._span.is_over(at) else due)
            callbacks.restart_clock()
        if self._checkpoint and self._checkpoint.is_due:
            self._save()

    def _on_any_host(self, value: Any) -> bool:
        return any(self._hosts.exchange("the callbacks", bool(value)))

    def _call_back(self, callbacks: list[Any]) -> None:
        run, stops = None, False
        for callback in callbacks:
            run = run or self.current_run()
            with under_the_users_mesh():
                answer = callback(run)
            stops |= answer is STOP
            if isinstance(answer, Mapping):
                self._history.add(self.at.rows + self._has_open_row - 1, answer)
                run = None
        if self._calls_back and self._on_any_host(stops):
            self._device.at = self.at._replace(stopped=True)

    def _save(self, alone: bool = False) -> None:
        if self._checkpoint:
            self._checkpoint.save(self.current_run, alone=alone)
