"""Standardising an array over some of its axes."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ..activation_functions import identity
from .cpu.calls import Shape, Target
from .cpu.rows import RowFormula
from .layout import Activation, spread_over
from .operation import Arrays, WithGradient
from .rows import OverRows, is_formula, of_one_row, target_for_rows

Moments = tuple[jax.Array, jax.Array]
Affine = tuple[jax.Array, jax.Array] | None

# One pass sums deviations from the mean of so small a share of the rows. That mean is within 8 standard
# deviations of the true one, whatever the data, so the variance loses at most two digits.
_SAMPLED = 64


def normalise(
    x: jax.Array,
    axes: tuple[int, ...],
    given: Moments | None,
    eps: float,
    affine: Affine,
    activation: Activation,
) -> tuple[jax.Array, Moments]:
    """`activation((x - mean) / sqrt(variance + eps) * scale + bias)`, and its moments.

    They are `given` for each channel, or else taken over `axes`. `affine` is `(scale, bias)`.
    """
    vectors, inside = affine or (), activation if is_formula(activation) else identity
    after, rows = identity if inside is activation else activation, tuple(range(x.ndim - 1))
    is_within_rows = axes == (x.ndim - 1,) and given is None
    target = target_for_rows(x, *vectors, *(given or ()), is_whole=is_within_rows)
    if target and given:
        return after(of_one_row(target, _formula(eps, inside))(x, *given, *vectors)[0]), given
    if target and axes == rows:
        y, mean, variance = _OverRows(target, eps, inside)(x, *vectors)
        return after(y), (mean, variance)
    if axes == rows and given is None:
        y, used = _over_rows(x, eps, vectors)
        return activation(y), used
    used = given or _moments(x, axes)
    if target and is_within_rows:
        return after(of_one_row(target, _within_a_row(eps, inside), is_whole=True)(x, *vectors)[0]), used
    return activation(_standardised(x, rows if given else axes, used, eps, vectors)), used


def _moments(x: jax.Array, axes: tuple[int, ...]) -> Moments:
    # Two passes: `mean(x**2) - mean(x)**2` cancels to noise where the mean is large.
    mean = x.mean(axes)
    return mean, jnp.square(x - spread_over(mean, axes, x.shape)).mean(axes)


def _over_rows(x: jax.Array, eps: float, affine: Arrays) -> tuple[jax.Array, Moments]:
    """BatchNorm in training, written so that its gradient needs only two sums over the rows."""
    rows = tuple(range(x.ndim - 1))
    spread = lambda vector: spread_over(vector, rows, x.shape)
    # Any fixed centre gives the same function, and the mean keeps the variance from cancelling to noise.
    # Taken from the first row, it is exact for a constant column, however large.
    first = jax.lax.stop_gradient(x[(slice(1),) * len(rows)].sum(rows))
    centre = jax.lax.stop_gradient((x := x - spread(first)).mean(rows))
    centred = x - spread(centre)
    rest = centred.mean(rows)
    variance = jnp.maximum(jnp.square(centred).mean(rows) - rest**2, 0)
    scale, bias = affine or (1, 0)
    factor = jax.lax.rsqrt(variance + eps) * scale
    return centred * spread(factor) + spread(bias - rest * factor), (first + (centre + rest), variance)


def _standardised(
    x: jax.Array, axes: tuple[int, ...], moments: Moments, eps: float, affine: Arrays
) -> jax.Array:
    mean, factor = (spread_over(a, axes, x.shape) for a in (moments[0], jax.lax.rsqrt(moments[1] + eps)))
    if not affine:
        return (x - mean) * factor
    scale, bias = (jnp.broadcast_to(a, x.shape) for a in affine)
    return (x - mean) * (factor * scale) + bias


@functools.lru_cache(maxsize=256)
def _formula(eps: float, activation: Activation) -> Callable[..., Any]:
    return lambda x, mean, variance, *affine: activation(_standardised(x, (), (mean, variance), eps, affine))


@functools.lru_cache(maxsize=256)
def _within_a_row(eps: float, activation: Activation) -> Callable[..., Any]:
    return lambda x, *affine: activation(_standardised(x, (0,), _moments(x, (0,)), eps, affine))


@dataclasses.dataclass(frozen=True)
class _OverRows(WithGradient):
    """BatchNorm in training: from `x` and any scale and bias to the result, the mean and the variance."""

    eps: float
    activation: Activation

    def shapes(self, *shapes: Shape) -> list[Shape]:
        return [shapes[0], shapes[0][-1:], shapes[0][-1:]]

    def plain(self, *arrays: Any) -> Arrays:
        y, used = _over_rows(arrays[0], self.eps, arrays[1:])
        return [self.activation(y), *used]

    def native(self, target: Target, *arrays: Any) -> Arrays:
        x, *affine = arrays
        rows = x.reshape(-1, x.shape[-1])
        near = rows[0] + (rows[: -(-len(rows) // _SAMPLED)] - rows[:1]).mean(0)
        first, second = (
            total / len(rows)
            for total in OverRows(target, RowFormula(_deviations, (1,), (), 2)).native(target, x, near)
        )
        used = near + first, jnp.maximum(second - first**2, 0)
        return [
            *of_one_row(target, _formula(self.eps, self.activation)).native(target, x, *used, *affine),
            *used,
        ]

    def gradients(
        self, inputs: Arrays, outputs: Arrays, cotangents: Arrays, wanted: Sequence[bool]
    ) -> Arrays:
        (x, *affine), used = inputs, outputs[1:]
        sums, of_x = _gradient_formulas(self.eps, self.activation, x.size // x.shape[-1])
        of_affine = OverRows(self.target, RowFormula(sums, (1, 1), (), 2))(x, *cotangents, *used, *affine)
        return [
            *OverRows(self.target, RowFormula(of_x, (1, 1), (1,)))(
                x, *cotangents, *of_affine, *used, *affine
            ),
            *of_affine,
        ]


def _deviations(x: Any, near: Any) -> list[Any]:
    return [x - near, (x - near) * (x - near)]


@functools.lru_cache(maxsize=256)
def _gradient_formulas(eps: float, activation: Activation, rows: int) -> tuple[Callable[..., Any], ...]:
    def before_activation(x: Any, dy: Any, mean: Any, variance: Any, *affine: Any) -> tuple[Any, Any]:
        """The gradient there, and the standardised `x`."""
        z = _formula(eps, identity)(x, mean, variance, *affine)
        return jax.vjp(activation, z)[1](dy)[0], (x - mean) * jax.lax.rsqrt(variance + eps)

    def of_scale_and_bias(*arrays: Any) -> list[Any]:
        dz, standard = before_activation(*arrays)
        return [dz * standard, dz]

    def of_x(
        x: Any, dy: Any, of_scale: Any, of_bias: Any, mean: Any, variance: Any, *affine: Any
    ) -> list[Any]:
        dz, standard = before_activation(x, dy, mean, variance, *affine)
        factor = jax.lax.rsqrt(variance + eps) * (affine[0] if affine else 1.0)
        return [(dz - of_bias / rows - standard * (of_scale / rows)) * factor]

    return of_scale_and_bias, of_x
