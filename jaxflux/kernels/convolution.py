"""Cross-correlation."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from ..activation_functions import identity
from ..arrays import widened
from .choice import is_tuned
from .hints import MOST_INDEXED, gradient_stored, rearranged, stored, transposed
from .layout import Activation, activate, add_bias, batch_goes_inward, turn
from .origins import Origin, note_origin
from .patches import Patches
from .tiling import Axis, cheapest_tiling

Sizes = tuple[int, ...]
Padding = tuple[tuple[int, int], ...]


def correlate(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    *,
    stride: Sizes,
    pad: Padding,
    dilation: Sizes,
    groups: int = 1,
    input_dilation: Sizes | None = None,
    activation: Activation = identity,
) -> jax.Array:
    """`x` is `(N, *space, in)` and `weight` is `(*kernel, in // groups, out)`. The kernel is not flipped."""
    space = "XYZ"[: x.ndim - 2]
    layout = (f"N{space}C", f"{space}IO", f"N{space}C")
    plain = lambda x, w: lax.conv_general_dilated(x, w, stride, pad, input_dilation, dilation, layout, groups)
    shape = jax.eval_shape(plain, x, weight).shape
    if not is_tuned(x, weight) or 0 in shape or max(x.size, math.prod(shape)) > MOST_INDEXED:
        return activation(add_bias(plain(x, weight), bias))
    options = stride, dilation, input_dilation or (1,) * len(stride), (low for low, _ in pad)
    axes = tuple(Axis(*settings) for settings in zip(x.shape[1:-1], shape[1:-1], weight.shape, *options))

    def raw(sizes: Sizes) -> jax.Array:
        cut = tuple(dataclasses.replace(axis, outputs=size) for axis, size in zip(axes, sizes))
        return _in_layout(widened(x), widened(weight), cut, groups).astype(x.dtype)

    def finish(y: jax.Array) -> jax.Array:
        if not batch_goes_inward(shape):
            return activation(add_bias(y, bias))
        return activate(add_bias(turn(y), bias, 0), activation, turn)

    y = finish(raw(shape[1:-1]))
    note_origin(y, Origin(raw, finish), activation)
    return y


@functools.partial(jax.jit, static_argnums=(2, 3), inline=True)
def _in_layout(x: jax.Array, weight: jax.Array, axes: tuple[Axis, ...], groups: int) -> jax.Array:
    batch, channels = len(x), weight.shape[-1]
    if not batch_goes_inward((batch, channels // groups)):
        y = _correlate(jnp.moveaxis(stored(x).reshape(*x.shape[:-1], groups, -1), -2, 0), weight, axes, False)
        return gradient_stored(jnp.moveaxis(y, 0, -2).reshape(*y.shape[1:-1], channels))
    y = _correlate(rearranged(turn(x)).reshape(groups, -1, *x.shape[1:-1], batch), weight, axes, True)
    y = gradient_stored(y.reshape(channels, *y.shape[2:]))
    if batch_goes_inward((batch, channels)):
        return turn(y)
    # With groups, the layer that follows may want the channels innermost after all.
    return transposed(y, (y.ndim - 1, *range(1, y.ndim - 1), 0))


def _correlate(x: jax.Array, weight: jax.Array, axes: tuple[Axis, ...], batch_is_inner: bool) -> jax.Array:
    """XLA's own gradients of a convolution fall back to scalar loops inside a compiled loop; these don't."""
    groups, batch = len(x), x.shape[-1 if batch_is_inner else 1]
    inputs, outputs = weight.shape[-2], weight.shape[-1] // groups
    weight = jnp.moveaxis(weight.reshape(-1, inputs, groups, outputs), 2, 0)
    forward = cheapest_tiling(axes, batch, inputs, outputs, batch_is_inner, groups)
    adjoint = tuple(axis.adjoint() for axis in axes)
    backward = cheapest_tiling(adjoint, batch, outputs, inputs, batch_is_inner, groups)
    if forward.cost <= backward.cost:
        return Patches(forward).correlate(x, weight)
    # The patches of the output are the smaller, so this is the transpose of the way back.
    outer, inner = (outputs, batch) if batch_is_inner else (batch, outputs)
    y = jnp.zeros((groups, outer, *(axis.outputs for axis in axes), inner), x.dtype)
    back = lambda y: Patches(backward).correlate(y, weight[:, ::-1].mT)
    return jax.vjp(back, y)[1](x)[0]
