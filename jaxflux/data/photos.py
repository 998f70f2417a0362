"""Decoding an image file into the upright RGB picture that a viewer shows."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image

from ..paths import PathLike, resolve

Size = int | tuple[int, int]
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_WITH_TAGS = {"exif", "Raw profile type exif", "XML:com.adobe.xmp", "xmp"}
_UPRIGHTING = {  # By EXIF orientation. From 5 on, height and width change places.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def height_and_width(size: Size) -> tuple[int, int]:
    sides = np.repeat(size, 2) if np.ndim(size) == 0 else np.asarray(size)
    if sides.shape != (2,) or sides.dtype.kind not in "iu" or sides.min() < 1:
        raise ValueError(f"size must be a positive integer or (height, width), but is {size!r}")
    return int(sides[0]), int(sides[1])


def upright_size(path: PathLike) -> tuple[int, int]:
    """`(height, width)`, from the file's header alone."""
    with _opened(path) as image:
        return _upright(image.size, _orientation(image))


def decode(path: PathLike, size: tuple[int, int] | None = None) -> np.ndarray:
    """The picture as float32 `(height, width, 3)` in [0, 1]."""
    pixels, white, _ = levels(resolve(path), size)
    return np.divide(np.broadcast_to(pixels, (*pixels.shape[:2], 3)), white, dtype=np.float32)


def levels(path: PathLike, size: tuple[int, int] | None) -> tuple[np.ndarray, int, tuple[int, int]]:
    """The pixels with one channel or three, the value of white, and the file's `upright_size`."""
    with _opened(path) as image:
        stored = image.size
        if size and size != stored[::-1]:
            # A JPEG decodes much faster at a fraction of its size; twice the target keeps the result sharp.
            image.draft(None, (2 * max(size), 2 * max(size)))
        image.load()
        picture, white = _plain(image)
        # Not `ImageOps.exif_transpose`, which rewrites all the tags and fails on a camera's odd ones.
        if (orientation := _orientation(image)) in _UPRIGHTING:
            picture = picture.transpose(_UPRIGHTING[orientation])
        if size and picture.size != size[::-1]:
            picture = picture.resize(size[::-1], Image.Resampling.BILINEAR)
        return np.atleast_3d(np.asarray(picture)), white, _upright(stored, orientation)


@contextmanager
def _opened(path: PathLike) -> Iterator[Image.Image]:
    """The image with its pixels not yet read. Any fault, then or later, names the file."""
    with open(path, "rb") as file:
        try:
            with Image.open(file, formats=_FORMATS) as image:
                if Image.MAX_IMAGE_PIXELS and image.width * image.height > Image.MAX_IMAGE_PIXELS:
                    raise Image.DecompressionBombError
                yield image
        except Image.DecompressionBombError, Image.DecompressionBombWarning:
            raise ValueError(
                f"{path} is too large, with more than {Image.MAX_IMAGE_PIXELS:,} pixels; "
                "shrink it, or raise PIL.Image.MAX_IMAGE_PIXELS"
            ) from None
        except Image.UnidentifiedImageError:
            raise ValueError(f"{path} is corrupt, or in none of the formats {', '.join(_FORMATS)}") from None
        except (OSError, SyntaxError, ValueError, EOFError) as error:
            raise ValueError(f"{path} can't be read as an image: {error}") from error


def _upright(width_and_height: tuple[int, int], orientation: int) -> tuple[int, int]:
    return width_and_height if orientation in (5, 6, 7, 8) else width_and_height[::-1]


def _orientation(image: Image.Image) -> int:
    # Pillow turns a TIFF itself. Of the others, it finds the tags in these entries alone.
    if image.format == "TIFF" or _WITH_TAGS.isdisjoint(image.info):
        return 1
    # The base class's method, because PNG's own would decode all the pixels.
    return Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)


def _plain(image: Image.Image) -> tuple[Image.Image, int]:
    """An opaque grey or RGB picture, and the value that white has in it."""
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        # Pillow's conversion to RGB would clip 16-bit grey at 255, not scale it.
        levels = np.asarray(image).astype(np.float32)
        tags = getattr(image, "tag_v2", {})
        white = 2 ** int(np.ravel(tags.get(ExifTags.Base.BitsPerSample, 16))[0]) - 1
        levels[levels == image.info.get("transparency", -1)] = white
        is_negative = tags.get(ExifTags.Base.PhotometricInterpretation) == 0
        return Image.fromarray(white - levels if is_negative else levels), white
    if image.mode in ("I", "F"):
        raise ValueError(
            "its pixels are 32-bit or signed numbers, which have no fixed white; save it as a PNG"
        )
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return (image if image.mode in ("RGB", "L") else image.convert("RGB")), 255
