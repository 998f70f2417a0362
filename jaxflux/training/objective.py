"""What is minimised: any function of the parameters, or a model with its loss."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..arrays import Signature, Tree, signature, wide_dtype
from ..descriptions import Description, is_builtin, parameters_of
from ..kernels import without_tiny_forms
from ..layers import Layer
from ..layers.calling import inlined, setting
from ..layers.common import opened
from ..layers.facts import output_of, rows_are_independent
from ..layers.normalisation import full_batch, tracking
from ..losses.traits import declared, is_mean
from ..metrics.metric import Metric
from ..traces.formulas import original
from ..traces.graph import trace
from ..trees import STATE, cast
from .loop.means import SHARE
from .partition import Partition
from .weighting import ClassWeights, weights_of

# Of `(params, batch, key)`, and perhaps of `training`.
Objective = Callable[..., Any]


class Step(NamedTuple):
    """What an objective returns in place of a bare loss, to pass on more.

    `loss` is a number, or a dict of terms to add up. `params` holds new running statistics, as `model.apply`
    gives them. `metrics` is a dict of figures, whose means join the history, as do those of the terms.
    `weight` is this batch's share in those means: by default its number of rows.

    >>> objective = lambda p, batch, key: jf.Step((p - 3) ** 2, metrics={"p": p})
    >>> jf.minimize(objective, 0.0, jf.Descent(0.25), epochs=3).history["p"].tolist()
    [0.0, 1.5, 2.25]
    """

    loss: Any
    params: Tree = None
    metrics: dict[str, Any] | None = None
    weight: Any = None


def evaluate_objective(objective: Objective, params: Tree, batch: Any, key: jax.Array) -> Step:
    """The objective's result as a complete `Step`, whose metrics include the loss."""
    result = objective(params, batch, key)
    step = result if isinstance(result, Step) else Step(result)
    if isinstance(terms := step.loss, Mapping):
        if taken := terms.keys() & {"loss", *(step.metrics or ())}:
            raise ValueError(
                f"two figures would be named {taken.pop()!r}: give that term of the loss another name"
            )
        step = step._replace(loss=sum_of(terms), metrics={**terms, **(step.metrics or {})})
    if isinstance(step.loss, tuple) or step.loss is None or jnp.shape(step.loss) != ():
        found = type(step.loss).__name__ if not hasattr(step.loss, "shape") else f"shape {step.loss.shape}"
        raise TypeError(
            f"the loss must be one number, a dict of terms, or a jf.Step that holds one, but got {found}"
        )
    if not all(
        isinstance(value, jax.Array | np.ndarray | np.number | int | float)
        for value in (step.metrics or {}).values()
    ):
        raise TypeError("Step(metrics=...) must be a flat dict of numbers or arrays")
    rows = next((len(leaf) for leaf in jax.tree.leaves(batch) if jnp.ndim(leaf)), 1)
    figures = {name: as_figure(value) for name, value in {**(step.metrics or {}), "loss": step.loss}.items()}
    weight = jnp.asarray(rows if step.weight is None else step.weight, figures["loss"].dtype)
    return step._replace(metrics=figures, weight=weight)


def sum_of(terms: Mapping[str, Any]) -> Any:
    if not terms or not all(isinstance(name, str) and jnp.shape(term) == () for name, term in terms.items()):
        shapes = {name: jnp.shape(term) for name, term in terms.items()}
        raise TypeError(
            f"each term of a loss must be one number under a name, but they have the shapes {shapes}"
        )
    # In the order of the names, which is also that of a dict that JAX has passed on.
    return functools.reduce(jnp.add, (terms[name] for name in sorted(terms)))


def with_total(loss: Callable[..., Any]) -> Callable[..., Any]:
    """A user's loss as one that gives one number, where it may give a dict of terms."""
    if declared(loss).function is not None or is_builtin(loss):
        return loss

    @functools.wraps(loss)
    def total(*arguments: Any, **keywords: Any) -> Any:
        value = loss(*arguments, **keywords)
        return sum_of(value) if isinstance(value, Mapping) else value

    vars(total)["with_terms"] = loss
    return total


def with_terms(loss: Callable[..., Any]) -> Callable[..., Any]:
    return getattr(loss, "with_terms", loss)


class General(Description, builtin=True):
    """An objective of the user's as the loop calls it, with parameters in `dtype` if there is one.

    `figures` are functions of the same arguments, whose values join the objective's own metrics.
    """

    function: Objective
    dtype: str | None = None
    figures: tuple[tuple[str, Objective], ...] = ()
    training: bool = True

    def __call__(self, params: Tree, batch: Any, key: jax.Array) -> Any:
        given = params if self.dtype is None else cast(params, self.dtype), opened(batch), key
        mode = parameters_of(self.function).get("training")
        is_told = mode is not None and (mode.default is mode.empty or not self.training)
        result = self.function(*given, **{"training": self.training} if is_told else {})
        if not self.figures:
            return result
        step = result if isinstance(result, Step) else Step(result)
        if taken := dict(self.figures).keys() & (step.metrics or {}).keys():
            raise ValueError(
                f"two figures would be named {taken.pop()!r}: pass yours as a dict of named ones"
            )
        more = {name: function(*jax.lax.stop_gradient(given[:2]), key) for name, function in self.figures}
        return step._replace(metrics={**(step.metrics or {}), **more})


def as_figure(value: Any) -> jax.Array:
    return jnp.asarray(value, wide_dtype(jnp.result_type(value)))


def inspect_objective(
    objective: Objective, parts: Partition, params: Tree, batch: Any, may_drop_statistics: bool = False
) -> Signature:
    """The shapes of the figures that it reports. Refuses an entry that it would learn, but never could."""
    split = parts.split(signature(params).abstract())
    floats = [i for i, leaf in enumerate(split.statistics) if jnp.issubdtype(leaf.dtype, jnp.floating)]

    def loss_of(chosen: list[Any], split: Any, batch: Any) -> tuple[Any, Any]:
        statistics = [dict(zip(floats, chosen)).get(i, leaf) for i, leaf in enumerate(split.statistics)]
        split = split._replace(statistics=statistics)
        step = evaluate_objective(objective, parts.join(split, marked=True), batch, jax.random.key(0))
        new = statistics if step.params is None else parts.statistics_of(step.params, split)
        return step.loss, ([new[i] for i in floats], step.metrics)

    def slopes(*args: Any) -> Any:
        return jax.grad(loss_of, has_aux=True)(*args) if floats else ([], loss_of(*args)[1])

    moved: list[Any] = []
    with inlined(), setting(full_batch, True), setting(tracking, moved):
        graph, (_, (_, figures)) = trace(slopes, [split.statistics[i] for i in floats], split, batch)
    unchanged = [
        original(new) is given
        for given, new in zip(graph.inputs, graph.outputs[len(floats) : 2 * len(floats)])
    ]
    if moved and floats and all(unchanged) and not may_drop_statistics:
        raise ValueError(
            f"the objective drops the new running statistics of {moved[0]}, which inference would then lack. "
            "Return jf.Step(loss, params=params) with the parameters from apply, or use track_stats=False"
        )
    paths = [path for path, _ in jax.tree.leaves_with_path(params)]
    for i, given, slope, new in zip(floats, graph.inputs, graph.outputs, graph.outputs[len(floats) :]):
        # Layers give their statistics no gradient, and an objective that keeps its own passes new ones on.
        if original(new) is given and not (
            np.any(original(slope).constant == 0) and not original(slope).source
        ):
            raise ValueError(
                f"params{jax.tree_util.keystr(paths[parts.statistics[i]])} would never be optimised, as the "
                f'name "{STATE}" marks running statistics, yet the loss has a gradient for it. Rename it, or '
                "list it in frozen="
            )
    return signature(figures)


class Forward(Description, builtin=True):
    """The model's output and new parameters, computed in `dtype` if there is one. A key means training."""

    model: Layer
    dtype: str | None = None
    all_kernels: bool = False

    def __call__(self, params: Tree, x: Any, key: jax.Array | None) -> tuple[Any, Tree]:
        given = params if self.dtype is None else cast(params, self.dtype)
        with without_tiny_forms() if self.all_kernels else contextlib.nullcontext():
            output, new = self.model.apply(given, x, training=key is not None, key=key)
        return (output, new) if self.dtype is None else (cast(output, jnp.float32), new)


class Supervised(Description, builtin=True):
    """`loss(model(params, x), y)`, and the `metrics` to record.

    A batch counts by its weights if the loss divides by them.
    """

    forward: Any
    loss: Callable[..., Any]
    class_weights: ClassWeights | None = None
    divides_by_weights: bool = True
    metrics: tuple[tuple[str, Metric], ...] = ()

    def __call__(self, params: Tree, batch: tuple[Any, ...], key: jax.Array | None) -> Step:
        x, y = batch[:2]
        output, params = self.forward(params, x, key)
        loss, weights = with_terms(self.loss), weights_of(self.class_weights, *batch[1:])
        share = weights.sum() if weights is not None and self.divides_by_weights else None
        value = loss(output, y) if weights is None else loss(output, y, weights=weights)
        return Step(value, params, self.recorded(jax.lax.stop_gradient(output), batch[1:], share), share)

    def separability(self, params: Signature, mode: str) -> Separability:
        return Separability(self.forward.model, params, mode, self.loss, self.class_weights, self.metrics)

    def recorded(self, output: Any, truth: tuple[Any, ...], share: Any = None) -> dict[str, Any]:
        figures = {name: as_figure(metric(output, *truth)) for name, metric in self.metrics}
        if not figures:
            return figures
        rows = len(jax.tree.leaves(truth)[0])
        own = truth[1].sum() if len(truth) > 1 else rows
        figures = {name: jnp.where(own > 0, value, 0) for name, value in figures.items()}
        if self.class_weights is None and self.divides_by_weights:
            return figures
        # The batch counts by other weights in the loss than in a metric.
        share = rows if share is None else share
        ratio = jnp.where(share > 0, own / share, 0)
        scaled = {name: value * ratio for name, value in figures.items()}
        return scaled | {name + SHARE: ratio for name in figures}


class Separability(Description, builtin=True):
    """Whether a batch may be cut into parts of given sizes: the model keeps its rows apart, and if a loss is
    given, that and the `metrics` are means over them."""

    model: Layer
    params: Signature
    mode: str
    loss: Any = None
    class_weights: ClassWeights | None = None
    metrics: tuple[tuple[str, Metric], ...] = ()

    def __call__(self, batch: Signature, sizes: tuple[int, ...]) -> bool:
        if batch.rows is None:
            return False
        # Each is asked for when the plan is made, and again when the step is traced.
        answers = vars(self).setdefault("_answers", {})
        if (batch, sizes) not in answers:
            answers[batch, sizes] = sizes == (batch.rows,) or self._prove(*batch.abstract(), sizes=sizes)
        return answers[batch, sizes]

    @property
    def takes_masks(self) -> bool:
        """Whether rows may be left out by weights, where the data has none.

        A user's function may compute something else when it gets weights, as by a default for them.
        """
        functions = [metric.function for _, metric in self.metrics]
        functions += [self.loss] if self.class_weights is None else []
        return all(is_builtin(one) and "weights" not in getattr(one, "keywords", ()) for one in functions)

    def _prove(self, x: Any, *truth: Any, sizes: tuple[int, ...]) -> bool:
        if self.loss is not None:
            weights = jax.eval_shape(lambda *truth: weights_of(self.class_weights, *truth), *truth)
            if weights is not None and "weights" not in parameters_of(self.loss):
                return False
            output = output_of(self.model, self.params, signature(x)).shapes
            arguments = signature((output, truth[0], *([] if weights is None else [weights])))
            if not all(is_mean(self.loss, arguments, size, 0, True) for size in sizes):
                return False
            for _, metric in self.metrics:
                if (len(truth) > 1 and not metric.takes_weights) or not metric.is_mean(
                    signature((output, *truth))
                ):
                    return False
        return rows_are_independent(self.model, self.params, signature(x), sizes, self.mode)
