"""The plan of a job: which shortcuts it takes. Every plan gives the plain one's result, within rounding."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import NamedTuple

from ..kernels import is_debugging, tuned_for_cpu
from ..traces.work import Work


class Plan(NamedTuple):
    """`Plan()` is the plain plan. A cut of the rows is made only for batches on which it is proved safe."""

    # Whether to use the tuned kernels and our settings of the compiler.
    tuned: bool = False
    # Whether the loop holds the parameters in the shapes that are the fastest to update.
    packed: bool = False
    # How many CPU cores each run the whole step, on their own rows or members. 0 leaves it to XLA's threads.
    cores: int = 0
    # How many rows are differentiated at a time, and how many predicted at a time; None for all.
    gradient_rows: int | None = None
    inference_rows: int | None = None
    # Whether the members of an ensemble train one after another, or all in the same operations.
    members_in_turn: bool = False
    # Whether even tiny products call our kernels, as the loop is too large to be one kernel of XLA's.
    all_kernels: bool = False
    # Whether a short last batch is filled with rows of no weight, so that one compiled step serves all.
    fills: bool = False
    # Whether each large weight is updated before the next one's gradient is computed.
    one_gradient: bool = False


class Workload(NamedTuple):
    """What a plan is chosen from. `work` is that of the forward pass on one batch of so many `rows`."""

    work: Work
    weights: int
    rows: int
    # In one row's input and layer outputs together, and in its input alone.
    numbers_per_row: int
    inputs_per_row: int
    is_images: bool
    # How many runs train together; None for a single one.
    members: int | None
    # Whether the step on a batch is the mean of the steps on its parts.
    is_separable: bool


_given = contextvars.ContextVar[Plan | None]("plan", default=None)


@contextlib.contextmanager
def planned(plan: Plan) -> Iterator[None]:
    """Every job in the block takes this plan."""
    token = _given.set(plan)
    try:
        yield
    finally:
        _given.reset(token)


@contextlib.contextmanager
def plain() -> Iterator[None]:
    """In this block jaxflux uses no tuned kernel, plan or compiler setting: only plain JAX operations.

    Results are the same within rounding. Use it to rule speed out as the cause of a surprise, and for JAX
    transformations that know only JAX's own operations.

    >>> model = jf.Dense(1, 1)
    >>> with jf.plain():
    ...     run = jf.train(model, model.init(0), jf.mse, ([[1], [2]], [[2], [4]]), jf.Descent(), epochs=500)
    >>> round(run.params["weight"].item(), 2)
    2.0
    """
    with planned(Plan()), tuned_for_cpu(False):
        yield


def given_plan() -> Plan | None:
    """The plan that the caller has asked for, if any. JAX's debugging modes ask for the plain one."""
    return Plan() if is_debugging() else _given.get()
