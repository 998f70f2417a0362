"""A job: what to compute, with its data, put together in the way that its plan says."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from ..arrays import Signature, Tree, to_dtype
from ..columns.records import Names
from ..descriptions import cached_for_builtins
from ..optimisers import AccumGrad
from ..optimisers.base import is_elementwise
from ..runtime.members import Members
from ..runtime.packing import Packing
from ..runtime.placement import OverDevices, Placement
from ..runtime.plan import Plan
from .feeds.sources import Feed
from .least_squares import Solve, is_least_squares
from .loop.compiled import RECORDED_NUMBERS, Advance, Begin, CloseEpoch
from .loop.control import Control
from .partition import Partition
from .rules import Rule, rule_of
from .step import Descend, at_rate
from .validation import Validation

_log = logging.getLogger("jaxflux")


@dataclasses.dataclass
class Job:
    """With an array of seeds, and perhaps of rates, it trains as many members, each shaped like `shapes`.

    The user has the arrays at `home`, and the programs run at `placement`. `measured()` gives a checksum of
    the loss that the plateau follows, and of its data. For least squares, `gradient` is the problem.
    """

    gradient: Any
    optimizer: Any
    partition: Partition
    layout: Any
    shapes: Signature
    figures: Signature
    feed: Feed
    epochs: int
    seed: Any
    control: Control
    plan: Plan
    home: Placement
    placement: Placement
    measured: Callable[[], int]
    validation: Validation | None = None
    rates: Any = None
    names: Names | None = None

    def __post_init__(self) -> None:
        _log.debug("training on %s with %s", self.placement, self.plan)
        waits = max(
            (one.n for one in getattr(self.optimizer, "opts", ()) if isinstance(one, AccumGrad)), default=1
        )
        if self.control.tolerance is not None and waits > (self.feed.per_epoch or waits):
            raise ValueError(
                f"tolerance= would take the epochs in which AccumGrad({waits}) waits for convergence"
            )
        self.members = len(self.seed) if np.ndim(self.seed) else None
        rates = [None] * (self.members or 1) if self.rates is None else self.rates.tolist()
        rules = {rate: rule_of(at_rate(self.optimizer, rate), self.shapes) for rate in set(rates)}
        self.rules: list[Rule] = [rules[rate] for rate in rates]
        in_loop = self.validation and self.validation.in_loop
        self.closes_in_loop = self.feed.spans_epochs and (self.validation is None or in_loop is not None)
        self.functions = _functions(
            self.gradient,
            self.optimizer,
            self.layout,
            self.control,
            in_loop,
            self.rules[0].types,
            self.figures,
            self.closes_in_loop,
            self.placement,
            self.members,
            self.plan,
        )

    def start(self, params: Tree) -> tuple[Any, ...]:
        """What `Begin` takes."""
        number = np.int32(0) if self.members is None else np.arange(self.members, dtype=np.int32)
        rates = None if self.rates is None else to_dtype(self.rates, None, False)
        return params, np.asarray(self.seed, np.uint32), number, rates


def layout_for(plan: Plan, partition: Partition, optimizer: Any, shapes: Signature) -> Any:
    """How the loop holds the parameters."""
    return Packing(partition, optimizer, shapes) if plan.packed and is_elementwise(optimizer) else partition


@dataclasses.dataclass
class Functions:
    """What the host has compiled. `single` is `advance` for one run, whatever the members."""

    begin: Any
    advance: Any
    validate: Any
    close: Any
    single: Advance


@cached_for_builtins
def _functions(
    gradient: Any,
    optimizer: Any,
    layout: Any,
    control: Control,
    validate: Any,
    opt_state: Signature,
    figures: Signature,
    closes: bool,
    placement: Placement,
    members: int | None,
    plan: Plan,
) -> Functions:
    step: Any = (Solve if is_least_squares(optimizer) else Descend)(gradient, optimizer, layout)
    if placement.splits_batches:
        step, validate = OverDevices(step, placement), validate and OverDevices(validate, placement)
    advance = Advance(step, optimizer, layout, control, closes, validate, RECORDED_NUMBERS // (members or 1))
    functions = Begin(optimizer, opt_state, figures, control), advance, validate, CloseEpoch(control)
    if members is not None:
        functions = tuple(
            Members(function, plan.members_in_turn, max(1, plan.cores)) for function in functions
        )  # type: ignore[assignment]
    return Functions(*functions, advance)
