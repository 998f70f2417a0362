"""Cross-correlation."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from ..activation_functions import identity
from .bilinear import Bilinear
from .choice import is_tuned
from .layout import Activation, activate, add_bias, batch_goes_inward, turn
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
    if not is_tuned(x, weight) or 0 in shape:
        return activation(add_bias(plain(x, weight), bias))
    options = stride, dilation, input_dilation or (1,) * len(stride), (low for low, _ in pad)
    axes = tuple(Axis(*settings) for settings in zip(x.shape[1:-1], shape[1:-1], weight.shape, *options))
    if batch_goes_inward((len(x), shape[-1] // groups)):
        x, shape = turn(x), (shape[-1], *shape[1:-1], shape[0])
        y = Correlation(x.shape, weight.shape, shape, axes, groups, True)(x, weight)
        return activate(add_bias(y, bias, 0), activation, turn)
    return activation(
        add_bias(Correlation(x.shape, weight.shape, shape, axes, groups, False)(x, weight), bias)
    )


@dataclasses.dataclass(frozen=True)
class Correlation(Bilinear):
    """XLA's own gradients of a convolution fall back to scalar loops inside a compiled loop; these don't."""

    axes: tuple[Axis, ...]
    groups: int
    batch_is_inner: bool

    def output(self, x: jax.Array, w: jax.Array) -> jax.Array:
        return self._merge(self._forward.output(self._split(x), self._by_group(w)))

    def input_gradient(self, w: jax.Array, y: jax.Array) -> jax.Array:
        return self._merge(self._backward.output(self._split(y), self._by_group(w)[:, ::-1].mT))

    def weight_gradient(self, x: jax.Array, y: jax.Array) -> jax.Array:
        # Either side's patches, times the other side, give it.
        x, y = self._split(x), self._split(y)
        if self._forward.tiling.cost <= self._backward.tiling.cost:
            gradient = self._forward.weight_gradient(x, y)
        else:
            gradient = self._backward.weight_gradient(y, x)[:, ::-1].mT
        return jnp.moveaxis(gradient, 0, 2).reshape(self.w_shape)

    @property
    def _forward(self) -> Patches:
        return self._patches(self.axes, self.w_shape[-2], self.w_shape[-1] // self.groups)

    @property
    def _backward(self) -> Patches:
        axes = tuple(axis.adjoint() for axis in self.axes)
        return self._patches(axes, self.w_shape[-1] // self.groups, self.w_shape[-2])

    def _patches(self, axes: tuple[Axis, ...], inputs: int, outputs: int) -> Patches:
        batch = self.x_shape[-1 if self.batch_is_inner else 0]
        return Patches(cheapest_tiling(axes, batch, inputs, outputs), self.batch_is_inner)

    def _by_group(self, w: jax.Array) -> jax.Array:
        *_, inputs, outputs = w.shape
        return jnp.moveaxis(w.reshape(-1, inputs, self.groups, outputs // self.groups), 2, 0)

    def _split(self, x: jax.Array) -> jax.Array:
        if self.batch_is_inner:
            return x.reshape(self.groups, -1, *x.shape[1:])
        return jnp.moveaxis(x.reshape(*x.shape[:-1], self.groups, -1), -2, 0)

    def _merge(self, y: jax.Array) -> jax.Array:
        if self.batch_is_inner:
            return y.reshape(-1, *y.shape[2:])
        return jnp.moveaxis(y, 0, -2).reshape(*y.shape[1:-1], -1)
