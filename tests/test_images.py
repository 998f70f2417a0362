import colorsys
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image

import jaxflux as jf

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)


def palette():
    image = Image.new("P", (2, 2), 1)
    image.putpalette([0, 0, 0, 255, 51, 0])
    return image


@pytest.mark.parametrize(
    ("name", "image", "options", "colour"),
    [
        ("grey.png", Image.new("L", (2, 2), 51), {}, [0.2] * 3),
        ("bits.png", Image.new("1", (2, 2), 1), {}, [1] * 3),
        ("deep.png", Image.new("I;16", (2, 2), 1000), {}, [1000 / 65535] * 3),
        ("dark and deep.tif", Image.new("I;16B", (2, 2), 100), {}, [100 / 65535] * 3),
        ("deep and clear.png", Image.new("I;16", (2, 2), 1000), {"transparency": 1000}, [1] * 3),
        ("palette.png", palette(), {}, [1, 0.2, 0]),
        ("clear palette.png", palette(), {"transparency": 1}, [1, 1, 1]),
        ("alpha.png", Image.new("RGBA", (2, 2), (255, 0, 0, 51)), {}, [1, 0.8, 0.8]),
        ("grey alpha.png", Image.new("LA", (2, 2), (0, 204)), {}, [0.2] * 3),
        ("print.jpg", Image.new("CMYK", (2, 2), (0, 255, 255, 51)), {"quality": 100}, [0.8, 0, 0]),
        ("png in disguise.jpg", Image.new("RGB", (2, 2), (0, 51, 255)), {"format": "PNG"}, [0, 0.2, 1]),
    ],
)
@pytest.mark.parametrize("size", [None, 3])
def test_every_kind_of_pixel_becomes_rgb(tmp_path, name, image, options, colour, size):
    image.save(tmp_path / name, **options)
    photo = jf.images.read(tmp_path / name, size)
    assert photo.dtype == np.float32
    np.testing.assert_allclose(photo, np.broadcast_to(colour, (size or 2, size or 2, 3)), atol=1e-6)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize(
    ("orientation", "upright"),
    [
        (1, PIXELS),
        (2, PIXELS[:, ::-1]),
        (3, PIXELS[::-1, ::-1]),
        (4, PIXELS[::-1]),
        (5, PIXELS.swapaxes(0, 1)),
        (7, PIXELS[::-1, ::-1].swapaxes(0, 1)),
        (6, np.rot90(PIXELS, -1)),
        (8, np.rot90(PIXELS)),
    ],
)
def test_a_photo_is_turned_upright(tmp_path, suffix, orientation, upright):
    exif, path = Image.Exif(), tmp_path / "class" / f"photo.{suffix}"
    exif[0x0112] = orientation
    path.parent.mkdir()
    Image.fromarray(PIXELS).save(path, exif=exif)
    np.testing.assert_allclose(jf.images.read(path), upright / 255, atol=1e-7)
    np.testing.assert_allclose(jf.datasets.image_folder(tmp_path)[0][0], upright / 255, atol=1e-7)


def test_shrinking_averages_fine_detail_and_keeps_the_layout(tmp_path):
    picture = np.zeros((240, 480, 3), np.uint8)
    picture[::2, :240] = 255
    Image.fromarray(picture).save(tmp_path / "stripes.jpg", quality=95)
    for small in (jf.images.read(tmp_path / "stripes.jpg", (5, 16)), jf.images.resize(picture, (5, 16))):
        assert small.shape == (5, 16, 3)
        np.testing.assert_allclose(small[:, :6], 0.5, atol=0.03)
        np.testing.assert_allclose(small[:, 10:], 0, atol=0.03)


def test_a_batch_is_treated_photo_by_photo():
    batch = np.stack([PIXELS, 255 - PIXELS])
    for function in (
        jf.images.remove_background,
        jf.images.colour_features,
        lambda image: jf.images.colour_features(image, "hsv"),
        lambda image: jf.images.resize(image, 3),
    ):
        np.testing.assert_allclose(function(batch), [function(photo / 255) for photo in batch], atol=1e-5)


def test_only_pixels_above_the_threshold_in_all_channels_are_background():
    photo = np.array([[[205, 205, 205], [204, 255, 255], [255, 255, 0]]], np.uint8)
    expected = [[[0.5, 0.5, 0.5], [0.8, 1, 1], [1, 1, 0]]]
    np.testing.assert_allclose(jf.images.remove_background(photo), expected, atol=1e-7)


@pytest.mark.parametrize(("hues", "mean"), [((0.6, 0.7), 0.65), ((0.95, 0.09), 0.02), ((0.99, 0.01), 0)])
def test_hue_is_averaged_as_an_angle(hues, mean):
    photo = [[colorsys.hsv_to_rgb(hue, 0.6, 0.9) for hue in hues] + [(0.3, 0.3, 0.3)]]
    np.testing.assert_allclose(jf.images.colour_features(photo, "hsv"), [mean, 0.4, 0.7], atol=1e-5)


def test_the_mean_of_a_large_photo_is_exact():
    np.testing.assert_allclose(
        jf.images.colour_features(np.full((1500, 1500, 3), 0.7, np.float32)), 0.7, 1e-6
    )


@given(arrays(np.int16, array_shapes(min_dims=2, max_dims=2)))
def test_min_max_scaling_spans_zero_to_one_and_can_be_undone(features):
    scaled, low, high = jf.images.min_max_scale(features), features.min(0), features.max(0).astype(float)
    np.testing.assert_array_equal(scaled.max(0), high > low)
    np.testing.assert_allclose(low + scaled * (high - low), features, atol=0.01)
    np.testing.assert_array_equal(jf.images.min_max_scale(features[:1], reference=features), scaled[:1])


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        ("colour_features", [PIXELS.astype(float)], "divide them by 255"),
        ("colour_features", [PIXELS.T], "on the last axis"),
        ("colour_features", [PIXELS, "lab"], "'rgb' or 'hsv'"),
        ("remove_background", ["photo.jpg"], "jf.images.read"),
        ("resize", [PIXELS, (1, 2, 3)], "size must be"),
        ("min_max_scale", [[[1], [np.nan]]], "row 1"),
        ("min_max_scale", [np.ones((2, 3)), np.ones((2, 1))], "different columns"),
    ],
)
def test_bad_input_is_named(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(jf.images, function)(*arguments)


@pytest.mark.parametrize(
    ("name", "raw", "without_background"),
    [
        ("Apple Braeburn/100_100.jpg", [0.5703, 0.3381, 0.3224], [0.4510, 0.2188, 0.2035]),
        ("Banana/8_100.jpg", [0.8353, 0.8069, 0.7076], [0.5277, 0.4992, 0.4006]),
        ("Banana/104_100.jpg", [0.9040, 0.8807, 0.7996], [0.5285, 0.5051, 0.4248]),
    ],
)
def test_published_colour_means(real_data, name, raw, without_background):
    photo = jf.images.read(real_data("fruits-360") / "Training" / name)
    means = jf.images.colour_features([photo, jf.images.remove_background(photo)])
    np.testing.assert_allclose(means, [raw, without_background], atol=0.002)


@pytest.mark.parametrize(("bits", "white_is_zero", "expected"), [(16, True, [1, 0]), (12, False, [0, 1])])
def test_a_tiff_follows_its_own_tags(bits, white_is_zero, expected, tmp_path):
    tags = {256: 2, 257: 1, 258: bits, 259: 1, 262: int(not white_is_zero), 273: 8, 278: 1, 279: bits // 4}
    entries = b"".join(struct.pack("<HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    pixels = (2**bits - 1).to_bytes(bits // 4).ljust(4, b"\0")
    (tmp_path / "a.tif").write_bytes(
        b"II*\0\x0c\0\0\0" + pixels + struct.pack("<H", len(tags)) + entries + bytes(4)
    )
    assert jf.images.read(tmp_path / "a.tif")[0, :, 0].tolist() == expected
