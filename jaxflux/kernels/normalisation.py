"""Standardising an array over some of its axes."""

import jax
import jax.numpy as jnp

from ..arrays import widened
from .choice import is_tuned
from .hints import gradient_stored
from .layout import Activation, activate, batch_goes_inward, turn

Moments = tuple[jax.Array, jax.Array]


def moments(x: jax.Array, axes: tuple[int, ...]) -> Moments:
    # Two passes: `mean(x**2) - mean(x)**2` cancels to noise where the mean is large.
    mean = x.mean(axes, keepdims=True)
    return mean, jnp.square(x - mean).mean(axes, keepdims=True)


def normalise_channels(
    x: jax.Array,
    axes: tuple[int, ...],
    given: Moments | None,
    eps: float,
    affine: tuple[jax.Array, jax.Array] | None,
    activation: Activation,
) -> tuple[jax.Array, Moments]:
    """`activation((x - mean) / sqrt(variance + eps) * scale + bias)`, and its moments `(..., C)`.

    They are `given` for each channel, or else taken over `axes`. `affine` is `(scale, bias)`.
    """
    shape, dtype, channel = x.shape, x.dtype, x.ndim - 1
    restore: Activation = lambda y: y
    if is_tuned(x) and len(axes) == x.ndim - 1:
        # One long axis to sum over, in the layout that the neighbouring layers use.
        if batch_goes_inward(shape):
            turned = turn(x)
            x, axes, channel = turned.reshape(shape[-1], -1), (1,), 0
            restore = lambda y: turn(gradient_stored(y.reshape(turned.shape)))
        else:
            x, axes, channel = x.reshape(-1, shape[-1]), (0,), 1
            restore = lambda y: gradient_stored(y.reshape(shape))
    x = widened(x)
    spread = lambda vector: jnp.expand_dims(vector, [axis for axis in range(x.ndim) if axis != channel])
    mean, variance = moments(x, axes) if given is None else map(spread, given)
    factor = jax.lax.rsqrt(variance + eps)
    y = (
        (x - mean) * factor
        if affine is None
        else (x - mean) * (factor * spread(affine[0])) + spread(affine[1])
    )
    used = mean.reshape(-1, shape[-1]), variance.reshape(-1, shape[-1])
    return activate(y.astype(dtype), activation, restore), used
