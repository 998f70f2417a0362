"""What is minimised: any function of the parameters, or a model with its loss."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..arrays import Signature, Tree, signature, wide_dtype
from ..descriptions import Description, parameters_of
from ..kernels import without_tiny_forms
from ..layers import Layer
from ..layers.calling import inlined, setting
from ..layers.facts import output_of, rows_are_independent
from ..layers.normalisation import full_batch, tracking
from ..losses.traits import is_mean
from ..traces.formulas import original
from ..traces.graph import trace
from ..trees import STATE, cast
from .partition import Partition
from .weighting import ClassWeights, weights_of

Objective = Callable[[Tree, Any, jax.Array], Any]


class Step(NamedTuple):
    """What an objective returns in place of a bare loss, to pass on more.

    `params` holds new running statistics, as `model.apply` gives them. `metrics` is a dict of figures,
    whose means over each epoch join the history. `weight` is this batch's share in those means: by
    default its number of rows.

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
    if isinstance(step.loss, tuple) or step.loss is None or jnp.shape(step.loss) != ():
        found = type(step.loss).__name__ if not hasattr(step.loss, "shape") else f"shape {step.loss.shape}"
        raise TypeError(f"the loss must be one number, or a jf.Step that holds one, but got {found}")
    if not all(
        isinstance(value, jax.Array | np.ndarray | np.number | int | float)
        for value in (step.metrics or {}).values()
    ):
        raise TypeError("Step(metrics=...) must be a flat dict of numbers or arrays")
    rows = next((len(leaf) for leaf in jax.tree.leaves(batch) if jnp.ndim(leaf)), 1)
    figures = {name: as_figure(value) for name, value in {**(step.metrics or {}), "loss": step.loss}.items()}
    weight = jnp.asarray(rows if step.weight is None else step.weight, figures["loss"].dtype)
    return step._replace(metrics=figures, weight=weight)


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
    """`loss(model(params, x), y)`. A batch counts by its weights if the loss divides by them."""

    forward: Any
    loss: Callable[..., Any]
    class_weights: ClassWeights | None = None
    divides_by_weights: bool = True

    def __call__(self, params: Tree, batch: tuple[Any, ...], key: jax.Array | None) -> Step:
        x, y = batch[:2]
        output, params = self.forward(params, x, key)
        if (weights := weights_of(self.class_weights, *batch[1:])) is None:
            return Step(self.loss(output, y), params)
        share = weights.sum() if self.divides_by_weights else None
        return Step(self.loss(output, y, weights=weights), params, weight=share)


class Separability(Description, builtin=True):
    """Whether a batch may be cut into parts of given sizes: the model keeps its rows apart, and if a loss is
    given, that is a mean over them."""

    model: Layer
    params: Signature
    mode: str
    loss: Any = None
    class_weights: ClassWeights | None = None

    def __call__(self, batch: Signature, sizes: tuple[int, ...]) -> bool:
        if batch.rows is None:
            return False
        # Each is asked for when the plan is made, and again when the step is traced.
        answers = vars(self).setdefault("_answers", {})
        if (batch, sizes) not in answers:
            answers[batch, sizes] = sizes == (batch.rows,) or self._prove(*batch.abstract(), sizes=sizes)
        return answers[batch, sizes]

    def _prove(self, x: Any, *truth: Any, sizes: tuple[int, ...]) -> bool:
        if self.loss is not None:
            weights = jax.eval_shape(lambda *truth: weights_of(self.class_weights, *truth), *truth)
            if weights is not None and "weights" not in parameters_of(self.loss):
                return False
            output = output_of(self.model, self.params, signature(x)).shapes
            arguments = signature((output, truth[0], *([] if weights is None else [weights])))
            if not all(is_mean(self.loss, arguments, size, 0, True) for size in sizes):
                return False
        return rows_are_independent(self.model, self.params, signature(x), sizes, self.mode)
