"""Pools: the maximum or the mean of each window of `(N, *space, C)`, channel by channel."""

from dataclasses import KW_ONLY

import jax

from .. import kernels
from ..arrays import Tree
from .base import OnFloats
from .sizes import SizeError
from .windows import (
    Pad,
    Padding,
    Sizes,
    check_fits,
    check_image,
    check_per_axis,
    check_window,
    padding,
    per_axis,
)

__all__ = ["AdaptiveMaxPool", "AdaptiveMeanPool", "GlobalMaxPool", "GlobalMeanPool", "MaxPool", "MeanPool"]


class _Pool(OnFloats):
    window: Sizes
    _: KW_ONLY
    pad: Pad = 0
    stride: int | Sizes | None = None

    def __post_init__(self) -> None:
        rank = check_window(self, "window")
        check_per_axis(self, "pad", (rank, 2 * rank), least=0)
        if self.stride is not None:
            check_per_axis(self, "stride", (rank,), least=1)

    def _windows(self, x: jax.Array) -> tuple[Sizes, Sizes, Padding]:
        check_image(self, x, len(self.window))
        pad = padding(self.pad, same=tuple(size - 1 for size in self.window))
        check_fits(self, x, self.window, pad)
        return self.window, per_axis(self.stride or self.window, len(self.window)), pad


class MaxPool(_Pool):
    """`y[i] = max_k x[i * stride + k]`, for each channel of `(N, *space, C)`.

    `stride` is the window unless given, what is left over is dropped, and `pad` is as in `Conv`. On a
    tie, the first maximum gets the whole gradient.

    >>> jf.MaxPool((2,))({}, [[[1], [4], [3], [2], [9]]]).tolist()
    [[[4.0], [3.0]]]
    """

    def forward(self, params: Tree, x: jax.Array) -> jax.Array:
        windows = self._windows(x)
        for length, size, step, (low, high) in zip(x.shape[1:-1], *windows):
            if low >= size or (low + length + high - size) // step * step >= low + length:
                raise SizeError(self, "has a window wholly in the padding, which has no maximum: pad less")
        return kernels.max_pool(x, *windows)


class MeanPool(_Pool):
    """`y[i] = mean_k x[i * stride + k]`, with the shapes and options of `MaxPool`. Padding counts as zeros.

    >>> jf.MeanPool((2,), pad=(1, 0))({}, [[[1], [4], [3]]]).tolist()
    [[[0.5], [3.5]]]
    """

    def forward(self, params: Tree, x: jax.Array) -> jax.Array:
        return kernels.mean_pool(x, *self._windows(x))


class _AdaptivePool(OnFloats):
    size: Sizes

    def __post_init__(self) -> None:
        check_window(self, "size")

    def _windows(self, x: jax.Array) -> tuple[Sizes, Sizes, Padding]:
        space = check_image(self, x, len(self.size))
        stride = tuple(n // out for n, out in zip(space, self.size))
        if 0 in stride:
            raise SizeError(self, f"needs a spatial size of at least {self.size}, but got {space}")
        window = tuple(n - (out - 1) * step for n, out, step in zip(space, self.size, stride))
        return window, stride, ((0, 0),) * len(space)


class AdaptiveMaxPool(_AdaptivePool):
    """The `MaxPool` that gives `(N, *size, C)`: `stride = n // size`, `window = n - (size - 1) * stride`.

    >>> jf.AdaptiveMaxPool((2,))({}, [[[1], [4], [5], [2], [3]]]).tolist()
    [[[5.0], [5.0]]]
    """

    def forward(self, params: Tree, x: jax.Array) -> jax.Array:
        return kernels.max_pool(x, *self._windows(x))


class AdaptiveMeanPool(_AdaptivePool):
    """The `MeanPool` that gives `(N, *size, C)`, with the windows of `AdaptiveMaxPool`.

    >>> jf.AdaptiveMeanPool((2,))({}, [[[1], [4], [5], [2]]]).tolist()
    [[[2.5], [3.5]]]
    """

    def forward(self, params: Tree, x: jax.Array) -> jax.Array:
        return kernels.mean_pool(x, *self._windows(x))


class GlobalMaxPool(OnFloats):
    """Each channel's maximum, from `(N, *space, C)` to `(N, 1, ..., 1, C)`.

    >>> jf.GlobalMaxPool()({}, [[[1], [4], [3]]]).tolist()
    [[[4.0]]]
    """

    def forward(self, params: Tree, x: jax.Array) -> jax.Array:
        space = check_image(self, x)
        return kernels.max_pool(x, space, space, ((0, 0),) * len(space))


class GlobalMeanPool(OnFloats):
    """Each channel's mean, from `(N, *space, C)` to `(N, 1, ..., 1, C)`.

    >>> jf.GlobalMeanPool()({}, [[[1], [4]]]).tolist()
    [[[2.5]]]
    """

    def forward(self, params: Tree, x: jax.Array) -> jax.Array:
        check_image(self, x)
        return x.mean(tuple(range(1, x.ndim - 1)), keepdims=True)
