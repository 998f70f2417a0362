"""Random changes to a batch, for `train(..., augment=)`. Each is a function `f(batch, key)`.

A batch is `(x, y)` or `(x, y, weights)`. For `minimize` it may also be `(x,)`, or `x` alone.
"""

import functools
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from . import kernels
from .arrays import Tree, check_count, is_float
from .descriptions import Description
from .layers.padded import Padded, aligned

__all__ = ["crop", "flip", "mixup", "noise"]

Augmentation = Callable[[Any, jax.Array], Any]


def flip(*, horizontal: bool = True, vertical: bool = False, targets: bool | None = None) -> Augmentation:
    """Mirrors each image `(N, height, width, channels)` in each chosen direction, half of the time.

    Targets and weights with the images' height and width, such as masks, are mirrored with them, unless
    `targets=False`.

    >>> images = jnp.arange(2.0).reshape(1, 1, 2, 1).repeat(100, 0)
    >>> flipped = jf.augment.flip()(images, jax.random.key(0))
    >>> np.unique(flipped[:, 0, :, 0], axis=0).tolist()
    [[0.0, 1.0], [1.0, 0.0]]
    """
    if not (horizontal or vertical):
        raise ValueError("flip needs a direction: horizontal=True or vertical=True")
    return _Flip((1,) * vertical + (2,) * horizontal, targets)


def crop(
    size: int | tuple[int, int] | None = None,
    pad: int = 0,
    *,
    mode: str = "constant",
    targets: bool | None = None,
) -> Augmentation:
    """Cuts a window of `size` from each image at a random place, once `pad` pixels are added on each side.

    The size is by default the image's own. `mode` says what the new pixels hold: zeros ("constant"), or
    "reflect", "edge" or "wrap" as in `numpy.pad`. `targets` is as for `flip`.

    >>> x, y = jf.augment.crop(24, pad=2)((jnp.ones((5, 28, 28, 3)), jnp.arange(5)), jax.random.key(0))
    >>> x.shape, y.shape
    ((5, 24, 24, 3), (5,))
    """
    check_count("crop's pad", pad, 0)
    sides = None if size is None else tuple(size) if isinstance(size, tuple | list) else (size, size)
    if sides is not None and len(sides) != 2:
        raise ValueError(f"crop's size must be one number or (height, width), but is {size!r}")
    for side in sides or ():
        check_count("crop's size", side, 1)
    if sides is None and not pad:
        raise ValueError("crop would change nothing: give it a size, or pad=")
    if mode not in (modes := ("constant", "reflect", "edge", "wrap")):
        raise ValueError(f"crop's mode must be one of {modes}, but is {mode!r}")
    return _Crop(sides and tuple(map(int, sides)), int(pad), mode, targets)  # type: ignore[arg-type]


def noise(std: float) -> Augmentation:
    """Adds normal noise of this standard deviation to the inputs that are floats.

    >>> x, y = jf.augment.noise(0.1)((jnp.zeros((10_000, 2)), jnp.zeros(10_000)), jax.random.key(0))
    >>> round(float(x.std()), 2), float(y.std())
    (0.1, 0.0)
    """
    return _Noise(_checked("noise's std", std, may_be_zero=True))


def mixup(alpha: float = 0.2, classes: int | None = None) -> Augmentation:
    """Blends each row with another of its batch, inputs and targets alike, in shares from Beta(alpha, alpha).

    Integer labels need the number of `classes`, and become shares of those.

    >>> x, y = jf.augment.mixup(classes=3)((jnp.eye(3), jnp.arange(3)), jax.random.key(0))
    >>> bool(jnp.allclose(x, y))
    True
    """
    if classes is not None:
        check_count("mixup's classes", classes, 2)
    return _Mixup(_checked("mixup's alpha", alpha, may_be_zero=False), classes and int(classes))


def _checked(name: str, value: Any, may_be_zero: bool) -> float:
    if not (isinstance(value, numbers.Real) and 0 <= float(value) < math.inf and (value or may_be_zero)):
        raise ValueError(f"{name} must be a positive number, but is {value!r}")
    return float(value)


class _Augmentation(Description):
    def __call__(self, batch: Any, key: jax.Array) -> Any:
        if isinstance(batch, Mapping):
            raise TypeError(
                "an augmentation can't tell which entries of a dict are the inputs: give batches (x, y), or "
                "call it on those entries in a function of your own"
            )
        is_several = isinstance(batch, tuple | list) and not isinstance(batch, Padded)
        x, *truth = jax.tree.map(jnp.asarray, tuple(batch) if is_several else (batch,))
        x, truth = self.change(x, truth, key)
        return (x, *truth) if is_several else x

    def change(self, x: Tree, truth: list[Tree], key: jax.Array) -> tuple[Tree, list[Tree]]:
        raise NotImplementedError


def _on_images(name: str, move: Any, x: Tree, truth: list[Tree], targets: bool | None) -> tuple[Tree, Any]:
    """Moves the pixels of each input that is an image, and of each target that lies over those."""
    shapes = [a.shape for a in jax.tree.leaves(x)]
    if len(grids := {shape[:3] for shape in shapes if len(shape) == 4}) != 1:
        raise ValueError(
            f"{name} takes images (N, height, width, channels), all of one height and width, but the inputs "
            f"have the shapes {shapes}"
        )
    [grid] = grids
    if targets is not False and (
        odd := [a for a in jax.tree.leaves(truth) if a.ndim > 2 and a.shape[:3] != grid]
    ):
        raise ValueError(
            f"{name} can't tell how targets of the shape {odd[0].shape} lie over images of {grid[1:]}. Pass "
            "targets=False to leave them as they are, or write the augmentation yourself"
        )
    moved = lambda tree, rank: jax.tree.map(lambda a: move(a) if a.ndim in rank else a, tree)
    return moved(x, (4,)), truth if targets is False else moved(truth, range(3, 33))


class _Flip(_Augmentation, builtin=True):
    axes: tuple[int, ...]
    targets: bool | None

    def change(self, x: Tree, truth: list[Tree], key: jax.Array) -> tuple[Tree, list[Tree]]:
        def move(images: jax.Array) -> jax.Array:
            for axis, flips in zip(self.axes, jax.random.bernoulli(key, shape=(len(self.axes), len(images)))):
                images = jnp.where(aligned(flips, images), jnp.flip(images, axis), images)
            return images

        return _on_images("flip", move, x, truth, self.targets)


class _Crop(_Augmentation, builtin=True):
    size: tuple[int, int] | None
    pad: int
    mode: str
    targets: bool | None

    def change(self, x: Tree, truth: list[Tree], key: jax.Array) -> tuple[Tree, list[Tree]]:
        def move(images: jax.Array) -> jax.Array:
            size, others = self.size or images.shape[1:3], images.shape[3:]
            padding = [(0, 0), *[(self.pad, self.pad)] * 2, *[(0, 0)] * len(others)]
            padded = jnp.pad(images, padding, self.mode)
            if min(room := [have - want for have, want in zip(padded.shape[1:3], size)]) < 0:
                raise ValueError(
                    f"crop can't cut {size} from images of {padded.shape[1:3]}, with their padding"
                )
            corners = jax.random.randint(key, (len(images), 2), 0, jnp.array([room]) + 1)

            def cut(image: jax.Array, corner: jax.Array) -> jax.Array:
                start = jnp.pad(corner, (0, len(others)))
                return jax.lax.dynamic_slice(image, start, (*size, *others), allow_negative_indices=False)

            return jax.vmap(cut)(padded, corners)

        return _on_images("crop", move, x, truth, self.targets)


class _Noise(_Augmentation, builtin=True):
    std: float

    def change(self, x: Tree, truth: list[Tree], key: jax.Array) -> tuple[Tree, list[Tree]]:
        arrays, structure = jax.tree.flatten(x)
        if not any(map(is_float, arrays)):
            raise TypeError("noise is for inputs that are floats, but these are all integers")
        noisy = lambda a, key: a + self.std * kernels.normal(key, a.shape, a.dtype) if is_float(a) else a
        return jax.tree.unflatten(structure, map(noisy, arrays, jax.random.split(key, len(arrays)))), truth


@functools.cache
def _beta_quantiles(alpha: float) -> np.ndarray:
    """Equally likely values of Beta(alpha, alpha). JAX's sampler takes longer than a small model's step."""
    from scipy.special import betaincinv

    return betaincinv(alpha, alpha, (np.arange(4096) + 0.5) / 4096)


class _Mixup(_Augmentation, builtin=True):
    alpha: float
    classes: int | None

    def change(self, x: Tree, truth: list[Tree], key: jax.Array) -> tuple[Tree, list[Tree]]:
        if not all(map(is_float, arrays := jax.tree.leaves(x))):
            raise TypeError(
                "mixup blends the inputs, so they must be floats, and not tokens or Padded sequences"
            )
        rows, dtype, (for_shares, for_partners) = len(arrays[0]), arrays[0].dtype, jax.random.split(key)
        shares = jax.random.choice(for_shares, jnp.asarray(_beta_quantiles(self.alpha), dtype), (rows,))
        # Each row's partner is the same distance on, and never itself.
        distance = jax.random.randint(for_partners, (), 1, max(2, rows))
        partner = lambda a: jnp.roll(a, distance, 0)
        blend = lambda a, share: partner(a) + aligned(share, a).astype(a.dtype) * (a - partner(a))
        x, y = (
            jax.tree.map(lambda a: blend(a, shares), x),
            jax.tree.map(lambda a: self._as_floats(a, dtype), truth[:1]),
        )
        if len(truth) < 2:
            return x, jax.tree.map(lambda a: blend(a, shares), y)
        # Each of the two targets counts by its own weight, and one without weight may hold anything.
        weights = blend(truth[1], shares)
        own = aligned(shares, weights) * truth[1] / jnp.where(weights > 0, weights, 1)
        y = jax.tree.map(lambda a: blend(jnp.where(aligned(truth[1] > 0, a), a, 0), own), y)
        return x, [*y, weights, *truth[2:]]

    def _as_floats(self, y: jax.Array, dtype: Any) -> jax.Array:
        if is_float(y):
            return y
        if self.classes is None:
            raise TypeError(
                "mixup blends the labels, so for integers it needs their number: mixup(classes=10)"
            )
        # A label beyond the classes would otherwise become a row of zeros, unnoticed.
        return jnp.where((y < self.classes)[..., None], jax.nn.one_hot(y, self.classes, dtype=dtype), jnp.nan)
