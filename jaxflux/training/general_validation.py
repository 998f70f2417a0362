"""The validation of an objective: the means of its figures over batches, with every layer in inference."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..arrays import Signature, Tree, signature
from ..data.batches import is_plain, repeatable
from ..data.loader import DataLoader
from ..data.per_host import PerHost, for_placement
from ..descriptions import Description
from ..layers.calling import full_precision, validating
from ..runtime.placement import Placement
from ..runtime.plan import Plan
from ..runtime.programs import program
from .feeds import AnyBatch, open_feed
from .feeds.batches import Batches
from .feeds.sources import Resident
from .loop.compiled import key_of
from .loop.means import Means
from .objective import Step, evaluate_objective
from .validation import SLICES_IN_LOOP, Validation


class _Judge(Description, builtin=True):
    """The means of an objective's figures in inference. It draws the same random numbers each time."""

    objective: Any
    figures: Signature
    placement: Placement

    def __call__(self, params: Tree, batches: Batches) -> dict[str, Any]:
        means = self.add(params, batches, self.empty(), (0, 0, batches.count))
        if batches.has_last:
            means = self._add_batch(params, batches.last(0, 0), batches.count, means)
        return self.scores(means)

    def empty(self) -> Means:
        return Means.empty(self.figures.abstract())

    def add(self, params: Tree, batches: Batches, means: Means, stretch: Any) -> Means:
        before, first, end = stretch
        one = lambda i, means: self._add_batch(params, batches.batch(0, 0, i), before + i - first, means)
        return lax.fori_loop(first, end, one, means) if batches.has_several else means

    def _add_batch(self, params: Tree, batch: Any, number: Any, means: Means) -> Means:
        batch = self.placement.split(batch)
        step = _in_inference(self.objective, params, batch, key_of(np.uint32(0), ~jnp.uint32(number)))
        # A mean over no rows may be NaN.
        figures = jax.tree.map(lambda a: jnp.where(step.weight == 0, 0, a), step.metrics)
        return means.add(figures, step.weight)

    @staticmethod
    def scores(means: Means) -> dict[str, Any]:
        return {f"val_{name}": value for name, value in means.figures.items()}


def _in_inference(objective: Any, params: Tree, batch: Any, key: jax.Array) -> Step:
    with validating(True), full_precision():
        return evaluate_objective(objective, params, batch, key)


def open_general_validation(
    data: Any, reader: AnyBatch, objective: Any, shapes: Signature, placement: Placement, plan: Plan
) -> Validation:
    feed = open_feed(_every_row(for_placement(data, placement), reader), reader, placement, 1, 0)
    example = shapes.abstract(), signature(feed.example).abstract(), jax.random.key(0)
    figures = jax.eval_shape(functools.partial(_in_inference, objective), *example).metrics
    judge = _Judge(objective, signature(figures), placement)
    programs: dict[Any, Any] = {}

    def run(function: Any, *args: Any) -> Any:
        if (key := signature(args)) not in programs:
            programs[key] = program(function, args, placement, plan.tuned)
        with placement.hosts.in_step("the validation", programs[key].checksum):
            return jax.block_until_ready(programs[key](*args))

    def on_host(params: Tree) -> dict[str, Any]:
        params = placement.put(params)
        if isinstance(feed, Resident):
            return placement.fetch(run(judge, params, feed.batches))
        means, before = placement.put_whole(judge.empty()), 0
        for batches, first, end, *_ in feed.stretches(0, 0, 1, math.inf):
            means = run(judge.add, params, batches, means, np.array([before, first, end], np.int32))
            before += end - first
        if not before:
            raise ValueError("the validation set gave no batches: does its __iter__ start afresh?")
        return judge.scores(placement.fetch(means))

    if isinstance(feed, Resident) and feed.per_epoch <= SLICES_IN_LOOP:
        return Validation(feed, on_host, judge, feed.batches)
    return Validation(feed, on_host)


def _every_row(data: Any, reader: AnyBatch) -> Any:
    """`data` in a form that gives all its rows in one order, again and again."""
    if isinstance(data, PerHost):
        return PerHost(_every_row(data.data, reader))
    is_loader = is_plain(data := reader.learn_names(data), DataLoader)
    return DataLoader(data.data, data.batch_size) if is_loader else repeatable(data)
