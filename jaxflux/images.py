"""Reading photos and turning them into features, on scikit-image.

An image is float32 `(height, width, 3)` in [0, 1]. The functions take a batch `(..., height, width, 3)` too,
and scale uint8 and uint16 pixels to [0, 1].
"""

from typing import Any, Literal

import numpy as np
import skimage

from .data import photos
from .paths import PathLike

__all__ = ["colour_features", "min_max_scale", "read", "remove_background", "resize"]


def read(path: PathLike, size: photos.Size | None = None) -> np.ndarray:
    """A photo as float32 RGB `(height, width, 3)` in [0, 1], upright, and on white where it is transparent.

    `size`, one side or `(height, width)`, stretches it exactly as `jf.datasets.image_folder` does.

    >>> import tempfile
    >>> from PIL import Image
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     Image.new("RGB", (4, 2), "red").save(f"{folder}/red.png")
    ...     photo = jf.images.read(f"{folder}/red.png")
    >>> photo.shape, photo[0, 0]
    ((2, 4, 3), array([1., 0., 0.], dtype=float32))
    """
    return photos.decode(path, None if size is None else photos.height_and_width(size))


def remove_background(image: Any, threshold: float = 0.8, fill: float = 0.5) -> np.ndarray:
    """A copy in which each pixel whose red, green and blue all exceed `threshold` is the grey `fill`.

    >>> jf.images.remove_background([[[0.9, 0.9, 0.9], [0.9, 0.9, 0.1]]])
    array([[[0.5, 0.5, 0.5],
            [0.9, 0.9, 0.1]]], dtype=float32)
    """
    pixels = _rgb(image)
    is_background = (pixels > np.float32(threshold)).all(axis=-1, keepdims=True)
    return np.where(is_background, np.float32(fill), pixels)


def colour_features(image: Any, space: Literal["rgb", "hsv"] = "rgb") -> np.ndarray:
    """The mean of each channel over all pixels: `(..., height, width, 3)` gives `(..., 3)` in [0, 1].

    Hue is an angle, and grey has none, so its mean is `arg(Σ saturation · exp(2πi · hue)) / 2π`.
    The plain mean of two reds, 0.01 and 0.99, would be cyan.

    >>> yellow_and_grey = [[[1.0, 1.0, 0.0], [0.5, 0.5, 0.5]]]
    >>> jf.images.colour_features(yellow_and_grey)
    array([0.75, 0.75, 0.25], dtype=float32)
    >>> jf.images.colour_features(yellow_and_grey, "hsv").round(3)
    array([0.167, 0.5  , 0.75 ], dtype=float32)
    """
    if space not in ("rgb", "hsv"):
        raise ValueError(f"space must be 'rgb' or 'hsv', but is {space!r}")
    pixels = _rgb(image)
    if space == "rgb":
        return _channel_means(pixels)
    features = np.empty((*pixels.shape[:-3], 3), np.float32)
    # A photo at a time, because the conversion takes many times its input's memory.
    for index in np.ndindex(pixels.shape[:-3]):
        hsv = skimage.color.rgb2hsv(pixels[index])
        direction = np.sum(hsv[..., 1] * np.exp(2j * np.pi * hsv[..., 0]))
        features[index] = _channel_means(hsv)
        features[index][0] = round(float(np.angle(direction)) / (2 * np.pi), 6) % 1
    return features


def resize(image: Any, size: photos.Size) -> np.ndarray:
    """Stretches `(..., height, width, channels)` to `size`, bilinearly, and smoothing before it shrinks.

    >>> jf.images.resize(np.ones((5, 100, 80, 3)), (28, 20)).shape
    (5, 28, 20, 3)
    """
    pixels, sides = _pixels(image), photos.height_and_width(size)
    resized = np.empty((*pixels.shape[:-3], *sides, pixels.shape[-1]), np.float32)
    for index in np.ndindex(pixels.shape[:-3]):
        resized[index] = skimage.transform.resize(pixels[index], sides, order=1, mode="symmetric")
    return resized


def min_max_scale(features: Any, reference: Any = None) -> np.ndarray:
    """`(features - min) / (max - min)` for each column of `(N, ...)`; a constant column becomes 0.

    The extremes are those of `reference`, if given: pass the training features when you scale test features.

    >>> jf.images.min_max_scale([[1, 10], [2, 30], [3, 20]])
    array([[0. , 0. ],
           [0.5, 1. ],
           [1. , 0.5]], dtype=float32)
    >>> jf.images.min_max_scale([[4, 15]], reference=[[1, 10], [3, 30]])
    array([[1.5 , 0.25]], dtype=float32)
    """
    features = np.asarray(features, np.float64)
    reference = features if reference is None else np.asarray(reference, np.float64)
    if reference.shape[1:] not in (features.shape[1:], features.shape):
        raise ValueError(f"features {features.shape} and reference {reference.shape} have different columns")
    if not np.isfinite(reference).all():
        row = np.argwhere(~np.isfinite(reference))[0, 0]
        raise ValueError(f"row {row} holds a NaN or an infinity, so its column has no range to scale by")
    low, span = reference.min(axis=0), np.ptp(reference, axis=0)
    return ((features - low) / np.where(span > 0, span, 1)).astype(np.float32)


def _channel_means(pixels: np.ndarray) -> np.ndarray:
    # A float32 sum stops growing within the pixels of one large photo.
    return pixels.mean(axis=(-3, -2), dtype=np.float64).astype(np.float32)


def _pixels(image: Any) -> np.ndarray:
    pixels = np.asarray(image)
    if pixels.ndim < 3 or pixels.dtype.kind not in "biuf":
        raise ValueError(
            f"expected an image (..., height, width, channels), but got {pixels.dtype} {pixels.shape}; "
            "jf.images.read(path) reads a file, and image[..., None] gives a grey image its channel"
        )
    if pixels.dtype in (np.uint8, np.uint16):
        return np.divide(pixels, np.iinfo(pixels.dtype).max, dtype=np.float32)
    return pixels.astype(np.float32, copy=False)


def _rgb(image: Any) -> np.ndarray:
    pixels = _pixels(image)
    if pixels.shape[-1] != 3:
        raise ValueError(f"expected red, green and blue on the last axis, but the shape is {pixels.shape}")
    if pixels.max(initial=0) > 1.001:
        raise ValueError(f"expected pixels in [0, 1], but they reach {pixels.max():g}; divide them by 255")
    return pixels
