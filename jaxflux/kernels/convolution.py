"""Convolution in 1 to 3 dimensions, its transpose, and its weight's gradient."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..activation_functions import identity
from .choice import is_tuned, target_for
from .cpu.axes import Slide
from .cpu.calls import Shape
from .cpu.products import Layout, Slides
from .layout import Activation, add_bias
from .products import Einsum, Product, W, X, Y, finished

Sizes = tuple[int, ...]
Padding = tuple[tuple[int, int], ...]
_SPACE = "XYZ"


class Window(NamedTuple):
    """Along one axis, output `o` reads the input at `o * stride + k * dilation - low`, for each tap `k`."""

    inputs: int
    outputs: int
    taps: int
    stride: int
    dilation: int
    low: int

    @property
    def reach(self) -> int:
        return self.dilation * (self.taps - 1)

    @property
    def high(self) -> int:
        """The padding that the last output needs; negative if it leaves inputs unread."""
        return (self.outputs - 1) * self.stride + self.reach + 1 - self.low - self.inputs

    def slide(self, result: int, flipped: bool) -> Slide:
        step, offset = (-self.dilation, self.reach - self.low) if flipped else (self.dilation, -self.low)
        if result == X:
            return Slide(self.inputs, self.taps, self.outputs, 1, -step, -offset, self.stride)
        if result == W:
            return Slide(self.taps, self.outputs, self.inputs, step, self.stride, offset)
        return Slide(self.outputs, self.taps, self.inputs, self.stride, step, offset)


def windows_over(
    space: Sizes, taps: Sizes, stride: Sizes, pad: Padding, dilation: Sizes
) -> tuple[Window, ...]:
    return tuple(
        Window(n, (n + low + high - d * (k - 1) - 1) // s + 1, k, s, d, low)
        for n, k, s, (low, high), d in zip(space, taps, stride, pad, dilation)
    )


@dataclasses.dataclass(frozen=True)
class _Convolution(Einsum):
    """`y[n, o, g, k] = sum(x[n, window(o, t), g, c] * w[t, c, g, k])`, over taps `t` and channels `c`."""

    shapes: tuple[Shape, Shape, Shape]
    windows: tuple[Window, ...]
    groups: int
    flipped: bool

    @classmethod
    def of(
        cls, batch: int, weight: Shape, windows: tuple[Window, ...], groups: int, flipped: bool
    ) -> _Convolution:
        (*taps, c, outputs), (before, after) = weight, zip(*((w.inputs, w.outputs) for w in windows))
        shapes = (batch, *before, groups * c), weight, (batch, *after, outputs)
        if all(window == (window.inputs, window.inputs, 1, 1, window.dilation, 0) for window in windows):
            # Each place is multiplied by itself, so it is just one more row.
            batch, before, taps, after = batch * math.prod(before), (), [], ()
        space, k = _SPACE[: len(taps)], outputs // groups
        x, y = (
            Layout(f"n{space}gc", (batch, *before, groups, c)),
            Layout(f"n{space}gk", (batch, *after, groups, k)),
        )
        return cls((x, Layout(f"{space}cgk", (*taps, c, groups, k)), y), shapes, windows, groups, flipped)

    def shape(self, array: int) -> Shape:
        return self.shapes[array]

    def slides(self, result: int) -> Slides:
        letters = self.layouts[W].letters.removesuffix("cgk")
        return tuple(
            (letter, window.slide(result, self.flipped)) for letter, window in zip(letters, self.windows)
        )

    def plain(self, result: int, a: jax.Array, b: jax.Array) -> jax.Array:
        """All three with the batch first and the channels last: in a loop, XLA is fast at no other layout."""
        stride, dilation, pad = zip(*((w.stride, w.dilation, (w.low, w.high)) for w in self.windows))
        flip, groups = lambda w: jnp.flip(w, range(len(stride))), self.groups
        if result == Y:
            return _correlate(a, flip(b) if self.flipped else b, groups, pad, stride, dilation)
        if result == X:
            *taps, _, outputs = b.shape
            turned = (
                b.reshape(*b.shape[:-1], groups, -1).swapaxes(-1, -3).reshape(*taps, outputs // groups, -1)
            )
            margins = tuple((w.reach - w.low, w.reach - w.high) for w in self.windows)
            return _correlate(
                a,
                turned if self.flipped else flip(turned),
                groups,
                margins,
                (1,) * len(taps),
                dilation,
                stride,
            )
        # The channels take the part of the batch, and the outputs that of the taps.
        x = a.reshape(*a.shape[:-1], groups, -1).swapaxes(0, -1).reshape(-1, *a.shape[1:-1], groups * len(a))
        w = jnp.moveaxis(_correlate(x, jnp.moveaxis(b, 0, -2), groups, pad, dilation, stride), 0, -2)
        return flip(w) if self.flipped else w


def _correlate(
    x: jax.Array,
    w: jax.Array,
    groups: int,
    pad: Padding,
    stride: Sizes,
    dilation: Sizes,
    spacing: Sizes | None = None,
) -> jax.Array:
    """XLA can read outside the input where padding is negative, so the result is cut instead."""
    space = _SPACE[: len(stride)]
    cuts = [(-(min(low, 0) // step), -min(high, 0)) for (low, high), step in zip(pad, stride)]
    wider = [
        (low + before * step, high + after) for (low, high), (before, after), step in zip(pad, cuts, stride)
    ]
    correlate = lambda pad, x, w: lax.conv_general_dilated(
        x, w, stride, pad, spacing, dilation, (f"N{space}C", f"{space}IO", f"N{space}C"), groups
    )
    if not any(map(any, cuts)):
        return correlate(pad, x, w)
    sizes = jax.eval_shape(functools.partial(correlate, pad), x, w).shape[1:-1]
    return correlate(wider, x, w)[
        :, *(slice(before, before + size) for (before, _), size in zip(cuts, sizes))
    ]


def convolve(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    windows: tuple[Window, ...],
    *,
    groups: int,
    flipped: bool,
    transposed: bool = False,
    activation: Activation = identity,
) -> jax.Array:
    """`x` is `(N, *space, in)` and `weight` is `(*kernel, in // groups, out)`.

    If `transposed`, this is the transpose of that convolution, and `x` is shaped like its output.
    """
    form, result = _Convolution.of(x.shape[0], weight.shape, windows, groups, flipped), X if transposed else Y
    if not is_tuned(x, weight, bias):
        return activation(add_bias(form.plain(result, x, weight), bias))
    return finished(Product(target_for(x), form, result), x, weight, bias, activation)
