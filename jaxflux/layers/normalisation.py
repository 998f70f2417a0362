"""Layers that standardise their input. They differ in the axes over which they take mean and variance."""

import contextvars
import math
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Any

import jax

from .. import kernels
from ..activation_functions import identity
from ..arrays import Tree, filled, widened
from ..descriptions import renamed
from ..initialisers import Initialiser, ones32, zeros32
from ..traces.rows import BATCH_STATISTICS
from ..trees import STATE
from .base import Activated, Activation, Key
from .dense import OverLastAxes, scale_and_shift
from .sizes import Auto, Size, SizeError, check_input, check_sizes, input_size
from .windows import check_image

__all__ = ["BatchNorm", "GroupNorm", "InstanceNorm", "LayerNorm"]

Axes = tuple[int, ...]

# True while a job traces its largest batch. A short last one may have a single row; this one may not.
full_batch = contextvars.ContextVar("full_batch", default=False)


# Where a caller has set a list, each layer that moves its running statistics adds itself.
tracking = contextvars.ContextVar[list[Any] | None]("tracking", default=None)


def _check_number(layer: Any, name: str, most: float = math.inf) -> None:
    value = vars(layer)[name] = float(getattr(layer, name))
    if not 0 <= value <= most:
        raise ValueError(f"{type(layer).__name__}: {name} must be from 0 to {most}, but is {value}")


class _ChannelNorm(Activated):
    channels: Size
    _: KW_ONLY
    affine: bool = True
    eps: float = 1e-5
    init_bias: Initialiser = renamed(default=zeros32, alias="initβ")
    init_scale: Initialiser = renamed(default=ones32, alias="initγ")
    if TYPE_CHECKING:
        # The constructor takes both spellings, whereas type checkers know a field by its alias alone.
        _init_bias: Initialiser = renamed(default=zeros32, alias="init_bias")
        _init_scale: Initialiser = renamed(default=ones32, alias="init_scale")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_sizes(self, "channels")
        _check_number(self, "eps")

    def setup(self, key: jax.Array, x: Any) -> Tree:
        if not self.affine:
            return {}
        shape, (scale_key, bias_key) = (input_size(self.channels, x),), kernels.split(key)
        return {"scale": self.init_scale(scale_key, shape), "bias": self.init_bias(bias_key, shape)}

    def _check(self, params: Tree, x: Any) -> None:
        check_input(self, x)
        if x.ndim < 2:
            raise SizeError(self, f"expects an input with the axes (batch, ..., channels), but got {x.shape}")
        arrays = jax.tree.leaves(params)
        check_input(self, x, len(arrays[0]) if arrays else input_size(self.channels, x))


class _TrackingNorm(_ChannelNorm):
    activation: Activation = identity
    _: KW_ONLY
    track_stats: bool = True
    momentum: float = 0.1
    active: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_number(self, "momentum", most=1)

    def setup(self, key: jax.Array, x: Any) -> Tree:
        if not self.track_stats:
            return super().setup(key, x)
        channels = input_size(self.channels, x)
        return super().setup(key, x) | {STATE: {"mean": filled(channels, 0), "variance": filled(channels, 1)}}

    def apply(self, params: Tree, x: Any, *, training: bool = False, key: Key = None) -> tuple[Any, Tree]:
        self._check(params, x)
        axes = self._axes(x)
        count = math.prod(x.shape[axis] for axis in axes)
        active = training if self.active is None else self.active
        if active and count == 1 and full_batch.get():
            raise SizeError(
                self,
                f"could never train: an input of shape {x.shape} gives it one value a channel, which has no "
                "variance. Use a batch_size (or a microbatch) above 1, or LayerNorm or GroupNorm",
            )
        # A single value has no variance, and says too little about the mean.
        recalls = self.track_stats and not (active and count > 1 and x.size != 0)
        given = (params[STATE]["mean"], params[STATE]["variance"]) if recalls else None
        affine = (params["scale"], params["bias"]) if self.affine else None
        with jax.named_scope(BATCH_STATISTICS):
            y, (mean, variance) = kernels.normalise(x, axes, given, self.eps, affine, self.activation)
            if self.track_stats and training and not recalls:
                if (listed := tracking.get()) is not None:
                    listed.append(self)
                unbiased = variance * (count / (count - 1))
                params = {**params, STATE: self._tracked(params[STATE], mean, unbiased)}
        return y, params

    def _tracked(self, state: Tree, mean: jax.Array, variance: jax.Array) -> Tree:
        def moved(old: jax.Array, seen: jax.Array) -> jax.Array:
            new = jax.lax.stop_gradient(seen).reshape(-1, len(old)).mean(0)
            return ((1 - self.momentum) * old + self.momentum * new).astype(widened(old).dtype)

        return {"mean": moved(state["mean"], mean), "variance": moved(state["variance"], variance)}

    def _axes(self, x: jax.Array) -> Axes:
        raise NotImplementedError


class BatchNorm(_TrackingNorm):
    """`activation(scale * (x - mean) / sqrt(variance + eps) + bias)`, for each channel of `(N, ..., C)`.

    Training takes `mean` and `variance` over all other axes, and moves the running statistics in
    `params["state"]` towards them: `(1 - momentum) * old + momentum * new`, with the unbiased variance.
    Inference uses the running statistics, and so does a training batch with only one value a channel.

    `affine=False` leaves out `scale` and `bias`, which are `(C,)` and made by `initγ` and `initβ`.
    `track_stats=False` leaves out the running statistics, so the batch's are always used. `active=True`
    uses the batch's in inference too, and `active=False` the running ones in training too.

    >>> layer = jf.BatchNorm(1, momentum=0.5, eps=0)
    >>> y, params = layer.apply(layer.init(0), [[2], [6]], training=True)
    >>> y.round(3).tolist(), params["state"]["mean"].tolist(), params["state"]["variance"].tolist()
    ([[-1.0], [1.0]], [2.0], [4.5])
    """

    def _axes(self, x: jax.Array) -> Axes:
        return tuple(range(x.ndim - 1))


class InstanceNorm(_TrackingNorm):
    """`BatchNorm`'s formula and options, with `mean` and `variance` over the space of each `(N, *space, C)`.

    By default it has neither `scale` and `bias` nor running statistics.

    >>> jf.InstanceNorm(1)({}, [[[2], [6]], [[10], [0]]]).round(3).tolist()
    [[[-1.0], [1.0]], [[1.0], [-1.0]]]
    """

    _: KW_ONLY
    affine: bool = False
    track_stats: bool = False

    def _axes(self, x: jax.Array) -> Axes:
        return tuple(range(1, 1 + len(check_image(self, x))))


class GroupNorm(_ChannelNorm):
    """`BatchNorm`'s formula, with `mean` and `variance` over each group of channels in each sample.

    The input is `(N, ..., C)`, and a group is `C // groups` neighbouring channels. There are no running
    statistics, so training and inference are the same.

    >>> layer = jf.GroupNorm(4, 2)
    >>> layer(layer.init(0), [[2, 6, 30, 10]]).round(3).tolist()
    [[-1.0, 1.0, 1.0, -1.0]]
    """

    groups: int
    activation: Activation = identity

    def __post_init__(self) -> None:
        super().__post_init__()
        check_sizes(self, "groups")
        if not isinstance(self.channels, Auto):
            self._group_size(self.channels)

    def forward(self, params: Tree, x: jax.Array) -> jax.Array:
        self._check(params, x)
        shape = (x.shape[0], math.prod(x.shape[1:-1]), self.groups, self._group_size(x.shape[-1]))
        z = kernels.normalise(x.reshape(shape), (1, 3), None, self.eps, None, identity)[0].reshape(x.shape)
        return self.activation(scale_and_shift(z, params["scale"], params["bias"]) if self.affine else z)

    def _group_size(self, channels: int) -> int:
        if channels % self.groups:
            raise SizeError(self, f"can't share {channels} channels equally among {self.groups} groups")
        return channels // self.groups


class LayerNorm(OverLastAxes):
    """`activation(scale * (x - mean) / sqrt(variance + eps) + bias)`, over the last axes of `(..., *shape)`.

    `scale` and `bias` have that shape, and `affine=False` leaves them out.

    >>> layer = jf.LayerNorm(2)
    >>> layer(layer.init(0), [[2, 6], [30, 10]]).round(3).tolist()
    [[-1.0, 1.0], [1.0, -1.0]]
    """

    affine: bool
    eps: float

    def __init__(
        self, *shape: Any, activation: Activation = identity, affine: bool = True, eps: float = 1e-5
    ) -> None:
        self._take_arguments(shape, activation)
        self.affine, self.eps = affine, eps
        _check_number(self, "eps")

    def setup(self, key: jax.Array, x: Any) -> Tree:
        if not self.affine:
            return {}
        shape = self._resolved_shape(x)
        return {"scale": ones32(key, shape), "bias": zeros32(key, shape)}

    def forward(self, params: Tree, x: jax.Array) -> jax.Array:
        check_input(self, x)
        self._check_ends_in(x, params["scale"].shape if self.affine else self._resolved_shape(x))
        axes = tuple(range(x.ndim - len(self.shape), x.ndim))
        affine = (params["scale"], params["bias"]) if self.affine else None
        return kernels.normalise(x, axes, None, self.eps, affine, self.activation)[0]
