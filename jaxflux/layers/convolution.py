"""Convolutions in one, two and three dimensions, from `(N, *space, in)` to `(N, *space, out)`."""

from dataclasses import KW_ONLY
from typing import Any

import jax

from .. import kernels
from ..activation_functions import identity
from ..arrays import Tree
from ..descriptions import renamed
from ..initialisers import Initialiser, glorot_uniform
from .base import Activated, Activation
from .dense import weight_and_bias
from .sizes import Auto, Size, SizeError, check_sizes, input_size
from .windows import (
    Pad,
    Padding,
    SamePad,
    Sizes,
    check_fits,
    check_image,
    check_per_axis,
    check_window,
    padding,
    per_axis,
)

__all__ = ["Conv", "ConvTranspose", "CrossCor", "DepthwiseConv", "SamePad"]


class _Convolution(Activated):
    kernel: Sizes
    in_channels: Size
    out_channels: int
    activation: Activation = identity
    _: KW_ONLY
    stride: int | Sizes = 1
    pad: Pad = 0
    dilation: int | Sizes = 1
    bias: bool = True
    initialiser: Initialiser = renamed(default=glorot_uniform, alias="init")

    def __post_init__(self) -> None:
        rank = check_window(self, "kernel")
        super().__post_init__()
        check_sizes(self, "in_channels", "out_channels")
        check_per_axis(self, "stride", (rank,), least=1)
        check_per_axis(self, "dilation", (rank,), least=1)
        check_per_axis(self, "pad", (rank, 2 * rank), least=0)
        if not isinstance(self.in_channels, Auto):
            self._weight_shape(self.in_channels)

    def setup(self, key: jax.Array, x: Any) -> Tree:
        shape = self._weight_shape(input_size(self.in_channels, x))
        return weight_and_bias(self.initialiser(key, shape), self.out_channels if self.bias else None)

    def _groups(self, channels: int) -> int:
        raise NotImplementedError

    def _weight_shape(self, channels: int) -> Sizes:
        groups = self._groups(channels)
        if channels % groups or self.out_channels % groups:
            raise SizeError(
                self,
                f"can't share {channels} input and {self.out_channels} output channels "
                f"equally among {groups} groups",
            )
        return (*self.kernel, channels // groups, self.out_channels)

    @property
    def _strides(self) -> Sizes:
        return per_axis(self.stride, len(self.kernel))

    @property
    def _dilations(self) -> Sizes:
        return per_axis(self.dilation, len(self.kernel))

    @property
    def _reach(self) -> Sizes:
        """The distance from the kernel's first tap to its last."""
        return tuple(d * (k - 1) for d, k in zip(self._dilations, self.kernel))

    @property
    def padding(self) -> Padding:
        """`pad` as `(low, high)` for each axis."""
        return padding(self.pad, same=self._reach)

    def _convolve(self, params: Tree, x: jax.Array, groups: int, *, flipped: bool) -> jax.Array:
        space = check_image(self, x, len(self.kernel), params["weight"].shape[-2] * groups)
        check_fits(self, x, tuple(reach + 1 for reach in self._reach), self.padding)
        windows = kernels.windows_over(space, self.kernel, self._strides, self.padding, self._dilations)
        return kernels.convolve(
            x, *self._arrays(params), windows, groups=groups, flipped=flipped, activation=self.activation
        )

    def _arrays(self, params: Tree) -> tuple[jax.Array, jax.Array | None]:
        return params["weight"], params["bias"] if self.bias else None


class _Grouped(_Convolution):
    _: KW_ONLY
    groups: int = 1

    def __post_init__(self) -> None:
        check_sizes(self, "groups")
        super().__post_init__()

    def _groups(self, channels: int) -> int:
        return self.groups


class Conv(_Grouped):
    """Convolution: `y[i] = activation(sum_k x[i * stride + k * dilation] @ weight[K - 1 - k] + bias)`.

    The kernel is flipped, as in Flux; `CrossCor` is what JAX and PyTorch call a convolution. `x` is
    `(N, *space, in)`, `weight` is `(*kernel, in // groups, out)` and `bias` is `(out,)`. `stride` and
    `dilation` are an integer or one for each axis. So is `pad`, or it is `(low1, high1, low2, ...)` or
    `SamePad()`. Each of the `groups` maps its own share of the input channels to its share of the output.

    >>> layer = jf.Conv((2,), 1, 1, bias=False)
    >>> layer({"weight": np.array([[[1.0]], [[10.0]]])}, [[[1], [2], [3]]]).tolist()
    [[[12.0], [23.0]]]
    """

    def forward(self, params: Tree, x: jax.Array) -> jax.Array:
        return self._convolve(params, x, self.groups, flipped=True)


class CrossCor(_Grouped):
    """Cross-correlation: `y[i] = activation(sum_k x[i * stride + k * dilation] @ weight[k] + bias)`.

    It is `Conv` without the flip, and has the same shapes and options.

    >>> layer = jf.CrossCor((2,), 1, 1, bias=False)
    >>> layer({"weight": np.array([[[1.0]], [[10.0]]])}, [[[1], [2], [3]]]).tolist()
    [[[21.0], [32.0]]]
    """

    def forward(self, params: Tree, x: jax.Array) -> jax.Array:
        return self._convolve(params, x, self.groups, flipped=False)


class DepthwiseConv(_Convolution):
    """A `Conv` with a group for each input channel, so `weight` is `(*kernel, 1, out)`.

    `out` is a multiple of `in`, and output channel `c` reads input channel `c // (out // in)` alone.

    >>> jf.DepthwiseConv((3, 3), 4, 8).init(0)["weight"].shape
    (3, 3, 1, 8)
    """

    def _groups(self, channels: int) -> int:
        return channels

    def forward(self, params: Tree, x: jax.Array) -> jax.Array:
        check_image(self, x, len(self.kernel))
        groups = input_size(self.in_channels, x)
        self._weight_shape(groups)
        return self._convolve(params, x, groups, flipped=True)


class ConvTranspose(_Grouped):
    """The transpose of a `Conv`: `x[i] @ weight[K - 1 - k].T` is added to `y[i * stride + k * dilation]`.

    `pad` is then cut from the ends of `y`, and `outpad` gives length back on the high side, so an axis of
    length `n` comes out as `(n - 1) * stride + dilation * (K - 1) + 1 - low - high + outpad`. `weight`
    is that of the `Conv` from `out` to `in` channels: `(*kernel, out // groups, in)`.

    >>> layer = jf.ConvTranspose((2,), 1, 1, stride=2, bias=False)
    >>> layer({"weight": np.array([[[1.0]], [[10.0]]])}, [[[1], [2]]]).ravel().tolist()
    [10.0, 1.0, 20.0, 2.0]
    """

    _: KW_ONLY
    outpad: int | Sizes = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_per_axis(self, "outpad", (len(self.kernel),), least=0)

    def _weight_shape(self, channels: int) -> Sizes:
        *kernel, _, out = super()._weight_shape(channels)
        return (*kernel, out // self.groups, channels)

    def forward(self, params: Tree, x: jax.Array) -> jax.Array:
        windows = self._windows(check_image(self, x, len(self.kernel), params["weight"].shape[-1]))
        options: Any = {"groups": self.groups, "flipped": True, "transposed": True}
        return kernels.convolve(x, *self._arrays(params), windows, **options, activation=self.activation)

    @property
    def padding(self) -> Padding:
        same = tuple(d * (k - s) for d, k, s in zip(self._dilations, self.kernel, self._strides))
        return padding(self.pad, same)

    def _windows(self, space: Sizes) -> tuple[kernels.Window, ...]:
        """Those of the `Conv` that this is the transpose of."""
        options = zip(space, self._strides, self._reach, self.padding, per_axis(self.outpad, len(space)))
        sizes = [
            (n - 1) * stride + reach + 1 - sum(pad) + outpad for n, stride, reach, pad, outpad in options
        ]
        if min(sizes) < 1:
            raise SizeError(self, f"cuts off more padding than an input of spatial size {space} gives")
        lows = (low for low, _ in self.padding)
        return tuple(map(kernels.Window, sizes, space, self.kernel, self._strides, self._dilations, lows))
