"""Layers that rearrange or resample their input."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..arrays import Tree, as_array
from .base import OnFloats
from .sizes import SizeError, check_input, check_sizes
from .windows import Sizes, check_image

__all__ = ["PixelShuffle", "Upsample", "flatten"]

# The number of spatial axes that each mode takes.
_MODES = {"nearest": None, "linear": 1, "bilinear": 2, "trilinear": 3}


def flatten(x: jax.Array) -> jax.Array:
    """One row a sample: from `(N, d1, d2, ...)` to `(N, d1 * d2 * ...)`, with the last axis running fastest.

    >>> jf.flatten(np.zeros((5, 4, 3, 2))).shape
    (5, 24)
    """
    x = x if isinstance(x, tuple) else as_array(x)
    check_input(flatten, x)
    if not x.ndim:
        raise SizeError(flatten, "expects an input with a batch axis, but got a scalar")
    return x.reshape(x.shape[0], math.prod(x.shape[1:]))


class Upsample(OnFloats):
    """Resizes the spatial axes of `(N, *space, C)` by `scale`, or to `size`; each is a number or one an axis.

    The mode `"nearest"` repeats each value a whole number of times. `"linear"`, `"bilinear"` and
    `"trilinear"` interpolate one, two and three axes: output `i` of `m` reads the input of length `n` at
    `i * (n - 1) / (m - 1)`, or with `align_corners=False` at `(i + 1/2) * n / m - 1/2`. As in Flux, it is
    built as `Upsample(scale, mode)` or as `Upsample(mode, scale=...)`.

    >>> jf.Upsample(2)({}, [[[0], [4]]]).ravel().tolist()
    [0.0, 0.0, 4.0, 4.0]
    >>> jf.Upsample("linear", size=5)({}, [[[0], [4]]]).ravel().tolist()
    [0.0, 1.0, 2.0, 3.0, 4.0]
    """

    mode: str
    scale: Any
    size: Any
    align_corners: bool

    def __init__(
        self,
        *args: Any,
        mode: str = "nearest",
        scale: Any = None,
        size: Any = None,
        align_corners: bool = True,
    ) -> None:
        modes = [arg for arg in args if isinstance(arg, str)] or [mode]
        scales = [arg for arg in (*args, scale) if arg is not None and not isinstance(arg, str)]
        if len(modes) > 1 or modes[0] not in _MODES:
            raise ValueError(f"Upsample: the mode must be one of {list(_MODES)}, but is {modes[-1]!r}")
        if len(scales) + (size is not None) != 1:
            raise ValueError(
                "Upsample takes one scale or one size, such as Upsample(2) or Upsample(size=(8, 8))"
            )
        self.mode, self.size, self.align_corners = modes[0], size, align_corners
        self.scale = scales[0] if scales else None
        if size is not None:
            check_sizes(self, "size")
        elif self.mode == "nearest":
            check_sizes(self, "scale")
        elif not all(isinstance(s, numbers.Real) and 0 < float(s) < math.inf for s in np.ravel(self.scale)):
            raise ValueError(f"Upsample: scale must be a positive number, but is {self.scale!r}")
        else:
            self.scale = np.asarray(self.scale).tolist()

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        _, kwargs = super().arguments()
        return (kwargs.pop("mode"),) if "mode" in kwargs else (), kwargs

    def forward(self, params: Tree, x: jax.Array) -> jax.Array:
        for axis, length in enumerate(self._output_size(check_image(self, x, _MODES[self.mode])), start=1):
            if self.mode == "nearest":
                x = jnp.repeat(x, length // x.shape[axis], axis)
            else:
                x = _interpolate(x, axis, length, self.align_corners)
        return x

    def _output_size(self, space: Sizes) -> Sizes:
        given = self.size or self.scale
        values = given if isinstance(given, tuple) else (given,) * len(space)
        if len(values) != len(space):
            raise SizeError(self, f"expects {len(values)} spatial axes, but got the spatial size {space}")
        size = values if self.size else tuple(math.floor(s * n) for s, n in zip(values, space))
        if 0 in size:
            raise SizeError(self, f"would leave nothing of the spatial size {space}")
        if self.mode == "nearest" and any(m % n for m, n in zip(size, space)):
            raise SizeError(self, f"repeats values, but {size} is no multiple of the spatial size {space}")
        return size


def _interpolate(x: jax.Array, axis: int, length: int, align_corners: bool) -> jax.Array:
    last = x.shape[axis] - 1
    if align_corners:
        position = np.linspace(0, last, length)
    else:
        position = np.clip((np.arange(length) + 0.5) * (last + 1) / length - 0.5, 0, last)
    below, above = (
        jnp.take(x, rounded(position).astype(np.int32), axis, mode="clip") for rounded in (np.floor, np.ceil)
    )
    share = (position % 1).astype(x.dtype).reshape([-1 if other == axis else 1 for other in range(x.ndim)])
    return below + share * (above - below)


class PixelShuffle(OnFloats):
    """Moves channels into space: from `(N, d1, d2, C * r**2)` to `(N, d1 * r, d2 * r, C)`, at any rank.

    `y[n, i * r + a, j * r + b, c] = x[n, i, j, a + b * r + c * r**2]`, where `r` is the factor.

    >>> jf.PixelShuffle(2)({}, [[[[1, 2, 3, 4]]]])[0, :, :, 0].tolist()
    [[1.0, 3.0], [2.0, 4.0]]
    """

    factor: int

    def __post_init__(self) -> None:
        check_sizes(self, "factor")

    def forward(self, params: Tree, x: jax.Array) -> jax.Array:
        space = check_image(self, x)
        rank, r = len(space), self.factor
        channels, left_over = divmod(x.shape[-1], r**rank)
        if left_over:
            raise SizeError(
                self, f"expects a multiple of {r**rank} channels, but the input's shape is {x.shape}"
            )
        blocks = x.reshape(x.shape[0], *space, channels, *[r] * rank)
        interleaved = [axis for d in range(1, rank + 1) for axis in (d, blocks.ndim - d)]
        return blocks.transpose(0, *interleaved, rank + 1).reshape(-1, *[n * r for n in space], channels)
