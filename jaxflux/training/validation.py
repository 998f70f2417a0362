"""The figures at the end of a row: inside the compiled loop where they can be, and else on the host."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from ..arrays import Tree, count_numbers, count_rows, signature, snapshot
from ..data.batches import is_at_hand, is_one_batch, is_plain, repeatable, whole_batches
from ..data.loader import DataLoader
from ..data.pairs import Pairs
from ..data.per_host import same_on_all_hosts
from ..descriptions import Description, is_builtin
from ..evaluation import NUMBERS_AT_ONCE, checked_batches, measure_set, predicted_parts
from ..layers.facts import INFERENCE, rows_are_independent
from ..metrics.metric import Metric
from ..runtime.cpu.sharing import join_shares, own_window
from ..runtime.placement import Placement
from ..runtime.slicing import even_rows, inference_rows, scan_slices, slice_sizes
from ..traces.graph import trace
from ..trees import cast
from .feeds import fits
from .objective import Forward, as_figure
from .weighting import ClassWeights, weights_of

# A validation of more slices than this runs from the host, which can then take Ctrl-C in between.
SLICES_IN_LOOP = 256
_NAME = "the validation set"


class TrainingLoss(Metric, builtin=True):
    """The loss as a metric. Unlike the others, it gets the class weights."""

    class_weights: ClassWeights | None = None
    divides_by_weights: bool = True

    is_training_loss = True

    def shown(self, output: Any, y: Any, weights: Any = None) -> tuple[Any, ...]:
        weights = weights_of(self.class_weights, y, weights)
        return (output, y) if weights is None else (output, y, weights)


class Validate(Description, builtin=True):
    """The figures of one batch. Each of the `cores` predicts its share, so many `rows` at a time."""

    forward: Forward
    metrics: tuple[tuple[str, Metric], ...]
    rows: int | None = None
    cores: int = 1
    placement: Placement | None = None

    def __call__(self, params: Tree, batch: tuple[Any, ...]) -> dict[str, Any]:
        x, *truth = self.placement.split(batch) if self.placement else batch
        predict = lambda _, x, number: (None, self.forward(params, x, None)[0])
        total = count_rows(x)
        own = scan_slices(predict, None, x, self.rows, own_window(total, self.cores), self.placement)[1]
        output = join_shares(own, total, self.cores)
        return {name: as_figure(metric(output, *truth)) for name, metric in self.metrics}


class Validation(NamedTuple):
    """`on_host(params)` always gives the figures. So does `in_loop(params, batch)`, if there is one."""

    data: Any
    on_host: Callable[[Tree], dict[str, Any]]
    in_loop: Any = None
    batch: Tree = None


def open_validation(
    data: Any, reader: Pairs, validate: Validate, home: Placement, placement: Placement, cores: int
) -> Validation:
    data, forward = repeatable(same_on_all_hosts(data, home)), validate.forward

    def on_host(params: Tree) -> dict[str, Any]:
        params = params if forward.dtype is None else cast(params, forward.dtype)
        parts = predicted_parts(reader, params, whole_batches(data), _NAME, home, forward.model)
        if forward.dtype is not None:
            parts = ((number, (cast(output, np.float32), *truth)) for number, (output, *truth) in parts)
        return {
            name: np.asarray(as_figure(value))
            for name, value in measure_set(dict(validate.metrics), parts).items()
        }

    # Bad data is refused now, and not after the first epoch.
    batches = list(checked_batches(reader, whole_batches(data), _NAME, home)) if is_at_hand(data) else []
    if not ((is_one_batch(data) or is_plain(data, DataLoader)) and fits(data, home)):
        return Validation(data, on_host)
    if count_numbers(reader.output(batches[0][0]).shapes) > NUMBERS_AT_ONCE:
        return Validation(data, on_host)
    own = placement.own_rows(total := count_rows(batches[0]))
    x, *truth = jax.tree.map(lambda a: a[own], batches[0]) if home.hosts.are_several else batches[0]
    part = reader.model.convert(x, reader.dtype), *truth
    batch = signature(part).abstract(total)
    shapes = reader.model, reader.shapes, signature(batch[0])
    most = inference_rows(*shapes, home)
    if (most and total > SLICES_IN_LOOP * most) or not _can_be_traced(validate, reader, batch):
        return Validation(data, on_host)
    for count in dict.fromkeys([cores, 1]):
        share = -(-total // count)
        rows = most and even_rows(share, most)
        if rows_are_independent(*shapes, slice_sizes(share, rows), INFERENCE):
            in_loop = validate._with_fields(rows=rows, cores=count, placement=home)
            return Validation(data, on_host, in_loop, placement.put_rows(snapshot(part), 0, own.start, total))
    return Validation(data, on_host)


def _can_be_traced(validate: Validate, reader: Pairs, batch: Tree) -> bool:
    if is_builtin(validate.metrics):
        return True
    try:
        trace(
            lambda *arguments: [metric(*arguments) for _, metric in validate.metrics],
            *reader.arguments(batch).abstract(),
        )
    except Exception:
        # Such as NumPy's or scikit-learn's. A metric that is at fault fails again on the host.
        return False
    return True
