"""What losses and metrics share: checked inputs, integer classes, weights, and the final reduction.

Shapes are checked always. Values are checked where they are concrete; a bad label that is traced gives NaN.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from numpy.lib.array_utils import normalize_axis_tuple

from ..arrays import as_array, as_weights, wide_dtype
from ..columns.matching import in_order_of
from ..kernels import classes_outward
from .compiling import failures
from .traits import ANY, CLASSES, Labels

Aggregate = Callable[[jax.Array], jax.Array]
Axis = int | tuple[int, ...]
Shape = tuple[int, ...]

_ROUNDING = 1e-6
# Python's own `sum`, as a Flux user would write it, would reduce only the first axis.
_SYNONYMS: dict[Any, Aggregate] = {sum: jnp.sum, max: jnp.max, min: jnp.min, np.mean: jnp.mean}


def is_traced(*arrays: Any) -> bool:
    return any(isinstance(array, jax.core.Tracer) for array in arrays)


def as_floats(value: Any) -> jax.Array:
    """`value` as a JAX array in float32, unless it is wider already."""
    array = as_array(value)
    return jnp.asarray(array, wide_dtype(jax.dtypes.canonicalize_dtype(array.dtype)))


def require(valid: Callable[[Any], Any], values: Any, weights: Any, rule: str) -> None:
    """Names the first of `values` that counts and isn't `valid`. A trace can only note that one isn't."""
    if is_traced(values, weights):
        if (noted := failures.get()) is not None:
            noted.append(jnp.any(~valid(values) if weights is None else ~valid(values) & (weights != 0)))
        return
    values = np.asarray(values)
    bad = ~valid(values) if weights is None else ~valid(values) & (np.asarray(weights) != 0)
    if bad.any():
        place = np.unravel_index(bad.argmax(), bad.shape)
        where = f" at index {', '.join(map(str, place))}" if place else ""
        raise ValueError(rule.format(f"{values[place]}{where}"))


def probabilities(prediction: Any, weights: Any, *, binary: bool = False) -> Any:
    """Refuses concrete logits. Under a mask the padding may hold anything, so nothing is checked."""
    prediction = as_array(prediction)
    if weights is None:
        ending, loss = ("sigmoid", "logitbinarycrossentropy") if binary else ("softmax", "logitcrossentropy")
        require(
            lambda p: ~((p < -_ROUNDING) | (binary & (p > 1 + _ROUNDING))),
            prediction,
            None,
            f"this loss takes probabilities, but the prediction has {{}}: apply {ending}, or use {loss}",
        )
    return prediction


def nan_unless(valid: Any, values: jax.Array, weights: Any = None) -> jax.Array:
    """`values`, with NaN where one that counts isn't valid. Else no NaN is made, for `jax_debug_nans`."""
    flag = jnp.where(valid if weights is None else valid | (weights == 0), 0, jnp.inf).astype(values.dtype)
    return values + (flag - flag)


@jax.custom_jvp
def times_log(factor: jax.Array, x: jax.Array) -> jax.Array:
    """`factor * log(x)`, which is 0 where the factor is, and then has no slope in `x`, though that be 0."""
    return factor * jnp.log(jnp.where(factor == 0, 1, x))


@functools.partial(times_log.defjvp, symbolic_zeros=True)
def _times_log_jvp(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[jax.Array, jax.Array]:
    (factor, x), (of_factor, of_x) = primals, tangents
    value = times_log(factor, x)
    slope = jnp.zeros_like(value) if isinstance(of_factor, SymbolicZero) else of_factor * jnp.log(x)
    if not isinstance(of_x, SymbolicZero):
        slope += of_x * (factor / jnp.where((factor == 0) & (x == 0), 1, x))
    return value, slope


def times(factor: jax.Array, x: jax.Array) -> jax.Array:
    """`factor * x`, which is 0 where the factor is, though `x` be infinite."""
    return factor * jnp.where((factor == 0) & jnp.isinf(x), 0, x)


def aligned_weights(weights: Any, shape: Shape) -> Any:
    """`weights` with axes of length 1 added on the right, to the rank of `shape`."""
    if weights is None:
        return None
    weights = as_array(weights)
    sizes = weights.shape + (1,) * (len(shape) - weights.ndim)
    fits = all(size in (1, wanted) for size, wanted in zip(sizes, shape + (1,) * weights.ndim))
    if not fits or (weights.ndim == 1 and weights.shape != shape[:1]):
        raise ValueError(
            f"weights of shape {weights.shape} don't fit terms of shape {shape}: "
            f"they need its leading axes, such as {shape[:1]} for one weight a sample"
        )
    require(lambda w: (w >= 0) & (w < np.inf), weights, None, "weights must be finite and >= 0, but got {}")
    return weights.reshape(sizes[: len(shape)])


def shielded(values: jax.Array, weights: Any) -> jax.Array:
    """`values` with no gradient where the weight is 0. Multiplying by that 0 would keep a NaN."""
    return values if weights is None else jnp.where(weights != 0, values, jax.lax.stop_gradient(values))


def mismatch(prediction: Shape, target: Shape, classes: Shape | None = None) -> ValueError:
    """The error for a target that doesn't fit. `classes` is the shape that integer classes would have."""
    squeezed = [size for size in target if size != 1]
    if classes is not None and squeezed == [size for size in classes if size != 1]:
        remedy = f"for integer classes, pass target.reshape{classes}"
    elif squeezed == [size for size in prediction if size != 1]:
        remedy = f"pass target.reshape{prediction}"
        remedy += ", or target[:, None]" if len(target) == 1 and prediction == (*target, 1) else ""
    elif target == prediction[::-1]:
        remedy = "jaxflux puts the batch first, unlike Flux, so transpose the target"
    else:
        remedy = "give the target the prediction's shape"
        remedy += "" if classes is None else f", or pass integer classes of shape {classes}"
    return ValueError(
        f"the prediction has shape {prediction} and the target {target}, and neither is broadcast: {remedy}"
    )


def paired(
    prediction: Any, target: Any, weights: Any, labels: Labels = ANY
) -> tuple[jax.Array, jax.Array, Any]:
    """The inputs of a loss that has a term for each element."""
    prediction, target = as_floats(in_order_of(prediction, target)), as_array(target)
    if prediction.shape != target.shape:
        raise mismatch(prediction.shape, target.shape)
    weights = aligned_weights(weights, prediction.shape)
    return shielded(prediction, weights), _as_target(target, prediction.dtype, weights, labels), weights


def _as_target(target: Any, dtype: Any, weights: Any, labels: Labels) -> jax.Array:
    """`target` checked, in `dtype`, and with a harmless value where it has no weight."""
    is_complex = jnp.iscomplexobj(target)
    converted = jnp.asarray(target, jnp.promote_types(dtype, jnp.complex64) if is_complex else dtype)
    if weights is not None:
        converted = jnp.where(weights != 0, converted, 1)
    if labels.valid is None:
        return converted
    require(labels.valid, target, weights, f"this loss's targets must {labels.rule}, but one has {{}}")
    return nan_unless(labels.valid(converted), converted) if is_traced(target, weights) else converted


def checked_classes(classes: Any, count: int, weights: Any) -> tuple[jax.Array, jax.Array]:
    """`classes` as int32, and whether each is one of the `count` that there are."""

    def valid(values: Any) -> Any:
        in_range = (values >= 0) & (values <= count - 1)
        return in_range & (values % 1 == 0) if jnp.issubdtype(values.dtype, jnp.floating) else in_range

    if classes.dtype.itemsize < 4:
        classes = classes.astype(np.float32 if jnp.issubdtype(classes.dtype, jnp.floating) else np.int32)
    rule = f"the prediction has {count} classes, numbered 0 to {count - 1}, but the target has class {{}}"
    require(valid, classes, weights, rule)
    if isinstance(classes, np.ndarray) and classes.dtype.kind in "iu":
        # A class that couldn't be checked must not wrap round into the range.
        classes = classes.astype(np.int64).clip(-1, count)
    classes = jnp.asarray(classes)
    return classes.astype(jnp.int32), valid(classes)


def class_terms(
    term: Callable[[jax.Array, jax.Array, Axis], jax.Array],
    prediction: Any,
    target: Any,
    weights: Any,
    axis: Axis,
) -> tuple[jax.Array, Any]:
    """`term(prediction, distribution, axis)` summed over the classes, and the weights aligned with that."""
    prediction, target = as_floats(prediction), as_array(target)
    axes = normalize_axis_tuple(axis, prediction.ndim)
    shape = tuple(size for position, size in enumerate(prediction.shape) if position not in axes)
    if all(prediction.shape[position] == 1 for position in axes):
        raise ValueError(
            f"a prediction of shape {prediction.shape} has one class on axis {axis}, so it can't be wrong: "
            "give each class a column, or use a binary loss such as logitbinarycrossentropy"
        )
    weights = aligned_weights(weights, shape)
    spread = None if weights is None else jnp.expand_dims(weights, axes)
    prediction = shielded(prediction, spread)
    turn, inner = classes_outward(prediction, axes)
    if target.shape == prediction.shape:
        target = _as_target(target, prediction.dtype, spread, CLASSES)
        return term(turn(prediction), turn(target), inner).sum(inner), weights
    if target.shape != shape or len(axes) != 1:
        raise mismatch(prediction.shape, target.shape, shape if len(axes) == 1 else None)
    classes, valid = checked_classes(target, prediction.shape[axes[0]], weights)
    prediction = turn(prediction)
    # Comparing with an iota fuses with its neighbours, where a gather and its scatter would not.
    chosen = jnp.expand_dims(classes, inner) == jax.lax.broadcasted_iota(
        jnp.int32, prediction.shape, inner[0]
    )
    terms = jnp.where(chosen, term(prediction, chosen.astype(prediction.dtype), inner), 0)
    return nan_unless(valid, terms.sum(inner), weights), weights


def aggregate(terms: jax.Array, weights: Any, agg: Aggregate) -> jax.Array:
    """`agg(weights * terms)`, where a mean is the weighted mean. `weights` are aligned, or None."""
    agg = _SYNONYMS.get(agg, agg)
    if weights is None:
        # XLA sums one long axis far faster than two, of which the last is short.
        return agg(terms.ravel() if agg in (jnp.mean, jnp.sum) else terms)
    weights = jnp.asarray(as_weights(weights, terms.dtype))
    weighted = weights * jnp.where(weights != 0, terms, 0)
    if agg is not jnp.mean:
        return agg(weighted)
    total = weights.sum() * (terms.size // max(weights.size, 1))
    return weighted.sum() / jnp.where(total == 0, 1, total)


def epsilon(eps: float | None, values: jax.Array) -> float:
    """`eps`, or by default the machine epsilon of `values`, as in Flux."""
    return float(jnp.finfo(values.dtype).eps) if eps is None else eps
