"""What each loss declares: the predictions and the labels that it takes, and whether it is a mean."""

import contextvars
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..arrays import Signature
from ..cache.facts import lasting
from ..traces.graph import trace
from ..traces.rows import is_mean_over_rows
from .compiling import compiled_whole

# Kinds of prediction: any numbers that are compared with the targets as they are; unbounded scores of two
# classes or of several; chances that stand alone or add up to 1; a distance.
VALUES, LOGIT, LOGITS, CHANCE, CHANCES, DISTANCE = (
    "values",
    "logit",
    "logits",
    "chance",
    "chances",
    "distance",
)

_ROUNDING = 1e-6


class Labels(NamedTuple):
    """A kind of target: which values are `valid`, and that `rule` in words."""

    rule: str
    valid: Callable[[Any], Any] | None = None


ANY = Labels("be numbers")
BINARY = Labels("lie between 0 and 1", lambda y: (y >= -_ROUNDING) & (y <= 1 + _ROUNDING))
SIGNS = Labels("be -1 or 1 (for labels of 0 and 1, pass 2 * y - 1)", lambda y: abs(y) == 1)
AMOUNTS = Labels("not be negative", lambda y: y >= 0)
# Integer classes and their sequences are checked against the prediction's shape.
CLASSES = Labels("not be negative", lambda y: y >= -_ROUNDING)
SEQUENCES = Labels("be sequences of classes")


class LossTraits(NamedTuple):
    """The defaults are right for any function. `keywords` are those that a `partial` or a caller gave."""

    function: Any = None
    takes: str | None = None
    labels: Labels = ANY
    # Whether it is the mean of a term for each sample, and given `weights=` their weighted mean.
    is_mean: bool = False
    keywords: Any = {}

    @property
    def axis(self) -> Any:
        return self.keywords.get("axis", -1)


# While a user's function is watched: each of our losses that it calls, with the arguments and the result.
_calls = contextvars.ContextVar[list[tuple[Any, ...]] | None]("calls", default=None)


def declares[Loss: Callable[..., Any]](
    takes: str, labels: Labels, *, is_mean: bool = True
) -> Callable[[Loss], Loss]:
    def decorate(function: Any) -> Any:
        function = compiled_whole(function)

        @functools.wraps(function)
        def loss(prediction: Any, target: Any, **keywords: Any) -> Any:
            result = function(prediction, target, **keywords)
            if (calls := _calls.get()) is not None:
                calls.append((loss, prediction, target, keywords, result))
            return result

        loss.traits = LossTraits(loss, takes, labels, is_mean)  # type: ignore[attr-defined]
        return loss

    return decorate


def declared(function: Any) -> LossTraits:
    """The traits of one of our losses, or of a `partial` of one."""
    keywords = {}
    if isinstance(function, functools.partial) and not function.args:
        function, keywords = function.func, function.keywords
    traits = getattr(function, "traits", None)
    # `functools.wraps` copies the attribute to a function that may compute anything.
    if not isinstance(traits, LossTraits) or traits.function is not function:
        return LossTraits()
    is_mean = traits.is_mean and all(
        value is jnp.mean if name == "agg" else isinstance(value, int | float | tuple | None)
        for name, value in keywords.items()
    )
    return traits._replace(is_mean=is_mean, keywords=keywords)


def traits_of(function: Any, arguments: Signature) -> LossTraits:
    """`declared`, or else what holds for a function that hands its prediction straight to one of our losses.

    The `arguments` are `(output, y)` or `(output, y, weights)`.
    """
    if (traits := declared(function)).function is not None:
        return traits
    found = []

    def watch(output: Any, y: Any, weights: Any = None) -> None:
        calls: list[Any] = []
        token = _calls.set(calls)
        try:
            value = function(output, y) if weights is None else function(output, y, weights=weights)
        finally:
            _calls.reset(token)
        for loss, prediction, target, keywords, result in calls:
            if prediction is output:
                is_whole = result is value and target is y and keywords.pop("weights", None) is weights
                traits = declared(functools.partial(loss, **keywords))
                labels = traits.labels if target is y else ANY
                found.append(traits._replace(labels=labels, is_mean=traits.is_mean and is_whole))

    try:
        trace(watch, *arguments.abstract())
    except Exception:  # Such as a function in NumPy. One that is at fault fails again when it is used.
        return LossTraits()
    return found[0] if len(found) == 1 else LossTraits()


@lasting
def is_mean(function: Any, arguments: Signature, rows: int, axis: int = 0, with_slope: bool = False) -> bool:
    """Whether the function is declared or proved to be a mean along an axis, over parts of so many `rows`.

    `with_slope` asks the same of its derivative, for which a user may have written a rule.
    """
    output, y, *weights = arguments.abstract()
    shapes = [array.shape for array in jax.tree.leaves((output, y))]
    if (traits := traits_of(function, arguments)).is_mean:
        own = {SEQUENCES: (-2, -1), CLASSES: traits.axis}.get(traits.labels, ())
        return axis < len(shapes[0]) and axis not in np.ravel(own) % len(shapes[0])
    if weights or len({shape[axis : axis + 1] for shape in shapes}) > 1 or len(shapes[0]) <= axis:
        return False
    # JAX leaves operations out on an axis of length 1.
    whole = max(2, shapes[0][axis])
    sizes = whole, rows if rows not in (1, whole) else whole + 1
    resized = lambda n: jax.tree.map(
        lambda a: jax.ShapeDtypeStruct((*a.shape[:axis], n, *a.shape[axis + 1 :]), a.dtype), (output, y)
    )
    both = lambda output, y: jax.jvp(lambda output: function(output, y), (output,), (output,))
    try:
        whole_graph, part_graph = (
            trace(both if with_slope else function, *resized(size))[0] for size in sizes
        )
    except Exception:
        return False
    return is_mean_over_rows(whole_graph, part_graph, sizes)
