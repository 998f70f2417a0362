"""A job: what to compute, with its data, put together in the way that its plan says."""

import dataclasses
import logging
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from ..arrays import Signature, Tree, signature, to_dtype, wide_dtype
from ..descriptions import cached_for_builtins
from ..layers.calling import compute_dtype
from ..optimisers import AccumGrad
from ..optimisers.base import is_elementwise
from ..runtime.members import Members
from ..runtime.ordering import OneGradientAtATime
from ..runtime.packing import Packing
from ..runtime.placement import Placement
from ..runtime.plan import Plan
from ..runtime.spread import over_devices
from .augmenting import Augment, Augmented
from .averaging import Averaged
from .feeds.sources import Feed
from .least_squares import Solve, is_least_squares
from .loop.compiled import RECORDED_NUMBERS, Advance, Begin, Close, CloseFromHost
from .loop.control import Control
from .options import Options, Start
from .partition import Partition
from .recording import GRAD_NORM, LEARNING_RATE, latest_rate
from .rules import Rule, rule_of
from .step import Descend, at_any_rate, at_rate
from .validation import Validation

_log = logging.getLogger("jaxflux")


@dataclasses.dataclass
class Job:
    """The user has the arrays at `home`, and the programs run at `placement`.

    `figures` are those that the gradient reports. `measured()` gives a checksum of the loss that the plateau
    follows, and of its data. For least squares, `gradient` is the problem.
    """

    start: Start
    options: Options
    gradient: Any
    optimizer: Any
    partition: Partition
    layout: Any
    figures: Signature
    feed: Feed
    plan: Plan
    home: Placement
    placement: Placement
    measured: Callable[[], int]
    validation: Validation | None

    def __post_init__(self) -> None:
        _log.debug("training on %s with %s", self.placement, self.plan)
        options, record, shapes = self.options, self.options.recorded, signature(self.start.params)
        waits = max(
            (one.n for one in getattr(self.optimizer, "opts", ()) if isinstance(one, AccumGrad)), default=1
        )
        if options.tolerance is not None and waits > (options.every or self.feed.per_epoch or waits):
            raise ValueError(
                f"tolerance= would take the epochs in which AccumGrad({waits}) waits for convergence"
            )
        if self.feed.is_iterator and options.steps and not options.every and options.control != Control():
            raise ValueError(
                "patience=, tolerance= and plateau= go by the rows of the history, but an iterator has only "
                "one epoch: pass every=, the number of steps in a row"
            )
        rates = [None] * (self.start.members or 1) if self.start.rates is None else self.start.rates.tolist()
        rules = {r: rule_of(at_rate(self.optimizer, r), shapes, self.partition.frozen) for r in set(rates)}
        self.rules: list[Rule] = [rules[rate] for rate in rates]
        figures = self.figures.abstract()
        if taken := [name for name in record.words if name in figures]:
            raise ValueError(
                f"two figures would be named {taken[0]!r}: rename yours, or leave it out of record="
            )
        if LEARNING_RATE in record.words:
            jax.eval_shape(
                partial(latest_rate, at_rate(self.optimizer, rates[0])), self.rules[0].types.abstract()
            )
        in_loop = self.validation and self.validation.in_loop
        knows_row_ends = self.feed.spans_epochs or options.every is not None
        self.closes_in_loop = knows_row_ends and (self.validation is None or in_loop is not None)
        self.functions = _functions(
            self.gradient,
            at_any_rate(self.optimizer),
            self.layout,
            _Loop(options.control, options.every is not None, options.augment, options.ema, record.words),
            in_loop,
            self.rules[0].types,
            signature(figures | {GRAD_NORM: figures["loss"]}) if GRAD_NORM in record.words else self.figures,
            self.closes_in_loop,
            self.placement,
            self.start.members,
            self.plan,
        )

    def begin_with(self, params: Tree) -> tuple[Any, ...]:
        """What `Begin` takes."""
        members, rates = self.start.members, self.start.rates
        number = np.int32(0) if members is None else np.arange(members, dtype=np.int32)
        if rates is None and at_any_rate(self.optimizer) is not self.optimizer:
            rates = np.full(number.shape, self.optimizer.learning_rate)
        rates = None if rates is None else to_dtype(rates, wide_dtype(compute_dtype(params)), False)
        return params, np.asarray(self.start.seed, np.uint32), number, rates


def general_plan(home: Placement) -> Plan:
    """The shortcuts that suit any job there."""
    # Devices that share a batch exchange their gradients, which is faster for many at once.
    return Plan(tuned=True, packed=True, one_gradient=home.shares == 1 and not home.is_one_cpu)


def layout_for(plan: Plan, partition: Partition, optimizer: Any, shapes: Signature, home: Placement) -> Any:
    """How the loop holds the parameters."""
    packs = plan.packed and is_elementwise(optimizer) and not home.splits_state
    return Packing(partition, optimizer, shapes) if packs else partition


@dataclasses.dataclass
class Functions:
    """What the host has compiled. `single` is `advance` for one run, whatever the members."""

    begin: Any
    advance: Any
    validate: Any
    close: Any
    single: Advance


class _Loop(NamedTuple):
    """The options that change the loop's program."""

    control: Control
    by_steps: bool
    augment: Augment
    ema: float | None
    record: tuple[str, ...]


@cached_for_builtins
def _functions(
    gradient: Any,
    optimizer: Any,
    layout: Any,
    loop: _Loop,
    validate: Any,
    opt_state: Signature,
    figures: Signature,
    closes: bool,
    placement: Placement,
    members: int | None,
    plan: Plan,
) -> Functions:
    step: Any = (
        Solve(gradient, optimizer, layout)
        if is_least_squares(optimizer)
        else Descend(gradient, optimizer, layout, GRAD_NORM in loop.record)
    )
    step = over_devices(OneGradientAtATime(step) if plan.one_gradient else step, placement)
    step = over_devices(Augmented(step, loop.augment), placement) if loop.augment.functions else step
    step = step if loop.ema is None else Averaged(step, loop.ema)
    close = Close(loop.control, optimizer if LEARNING_RATE in loop.record else None)
    numbers = RECORDED_NUMBERS // (members or 1)
    advance = Advance(
        step, optimizer, layout, loop.control, close if closes else None, loop.by_steps, validate, numbers
    )
    begin = Begin(optimizer, opt_state, figures, loop.control, loop.ema is not None)
    functions: Any = begin, advance, validate, CloseFromHost(close)
    if members is not None:
        functions = [Members(function, plan.members_in_turn) for function in functions]
    return Functions(*functions, single=advance)  # type: ignore[misc]
