import re

import numpy as np
import pytest
from PIL import Image

import jaxflux as jf


def save(path, level=0, size=(6, 4), **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", size, level).save(path, **options)


def levels(images):
    return (images.mean(axis=(1, 2, 3)) * 255).round().tolist()


def test_photos_are_found_in_order_among_stray_files(tmp_path):
    names = ["Cat/2.PNG", "Cat/10.JPG", "Cat/more/1.jpeg", "dog 9/a.webp", "dog 10/a.png"]
    for number, name in enumerate(names):
        save(tmp_path / name, 10 * number, lossless=True)
    for name in [
        ".ipynb_checkpoints/a.png",
        "Cat/.ipynb_checkpoints/2.png",
        "__MACOSX/Cat/2.png",
        "cover.png",
    ]:
        save(tmp_path / name, 255)
    for name in [".DS_Store", "README.txt", "Cat/.DS_Store", "Cat/._2.PNG", "Cat/Thumbs.db", "Boxes/2.xml"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(b"\0\5\x16\7")
    (tmp_path / "Cat" / "more" / "loop").symlink_to(tmp_path / "Cat")
    data = jf.datasets.image_folder(str(tmp_path))
    images, labels = data
    assert (images.shape, images.dtype, labels.dtype) == ((5, 4, 6, 3), np.float32, np.int32)
    assert (levels(images), labels.tolist()) == ([0, 10, 20, 30, 40], [0, 0, 0, 1, 2])
    assert data.classes == ("Cat", "dog 9", "dog 10")


def test_mixed_sizes_take_the_commonest_upright_size_or_the_given_one(tmp_path):
    on_its_side = Image.Exif()
    on_its_side[0x0112] = 6
    save(tmp_path / "a/1.png", 10, (3, 2))
    save(tmp_path / "a/2.jpg", 20, (8, 12), exif=on_its_side)
    save(tmp_path / "b/3.png", 30, (12, 8))
    images, _ = jf.datasets.image_folder(tmp_path)
    assert (images.shape, levels(images)) == ((3, 8, 12, 3), [10, 20, 30])
    images, _ = jf.datasets.image_folder(tmp_path, (5, 7))
    np.testing.assert_array_equal(images[1], jf.images.read(tmp_path / "a/2.jpg", (5, 7)))


def test_class_numbers_can_be_kept_from_one_folder_to_another(tmp_path):
    save(tmp_path / "b/1.png", 1)
    save(tmp_path / "c/1.png", 2)
    (tmp_path / "a").mkdir()
    assert jf.datasets.image_folder(tmp_path)[1].tolist() == [1, 2]
    data = jf.datasets.image_folder(tmp_path, classes=["z", "c", "b", "a"])
    assert (levels(data[0]), data[1].tolist(), data.classes) == ([2, 1], [1, 2], ("z", "c", "b", "a"))


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        ([], {}, "has no photos"),
        (["a/1.png", "2.png"], {}, "2.png is in no class's subfolder"),
        (["train/a/1.png", "test/a/1.png"], {}, "a level below"),
        (["pets/a/1.png", "pets/b/1.png"], {}, "a level below"),
        (["a/1.png", "b/1.png"], {"classes": ["a", "B"]}, "no subfolder 'B', but has .'b'"),
        (["a/1.png"], {"classes": ["a", "a"]}, "each class once"),
        (["a/1.png"], {"size": 0}, "size must be"),
        (["a/1.png"], {"size": 10**7}, "GB.*smaller size="),
    ],
)
def test_a_wrong_layout_is_named(tmp_path, names, options, message):
    for name in names:
        save(tmp_path / name)
    with pytest.raises(ValueError, match=message):
        jf.datasets.image_folder(tmp_path, **options)


@pytest.mark.parametrize("name", ["bad.jpg", "bad.png", "bad.heic"])
@pytest.mark.parametrize("kept", [0, 0.6])
def test_a_corrupt_photo_is_named(tmp_path, name, kept):
    save(tmp_path / "a/good.png")
    path = tmp_path / "a" / name
    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    Image.fromarray(noise).save(path, "JPEG" if name == "bad.jpg" else "PNG")
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(ValueError, match=re.escape(str(path))):
        jf.datasets.image_folder(tmp_path)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [11, 100])
def test_an_oversized_photo_is_named(tmp_path, monkeypatch, side):
    save(tmp_path / "a/huge.png", size=(side, side))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(ValueError, match="huge.png is too large"):
        jf.datasets.image_folder(tmp_path, 4)


def test_real_fruits(real_data):
    folder = real_data("fruits-360") / "Test"
    images, labels = jf.datasets.image_folder(folder, 20, classes=["Apple Braeburn", "Banana"])
    assert np.bincount(labels).tolist() == [
        len(list(folder.glob(f"{name}/*.jpg"))) for name in ("Apple Braeburn", "Banana")
    ]
    green = jf.images.colour_features(images)[:, 1]
    assert green[labels == 0].max() < green[labels == 1].min()


def test_a_class_is_found_however_its_accent_is_stored(tmp_path):
    for name in "cafe\u0301", "tea":
        save(tmp_path / name / "1.png")
    assert jf.datasets.image_folder(tmp_path).classes == ("caf\u00e9", "tea")
    assert jf.datasets.image_folder(tmp_path, classes=["tea", "caf\u00e9"])[1].tolist() == [0, 1]
