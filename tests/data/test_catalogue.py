import importlib.util
import sys

import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image

import jaxflux as jf

pytestmark = pytest.mark.usefixtures("loopback_only")
PIXELS = np.random.default_rng(0).integers(0, 256, (10, 4, 5, 3), np.uint8)


class TinyPictures(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")
    supervised_keys = ("image", "label")

    def _info(self):
        features = {
            "image": tfds.features.Image(shape=(4, 5, 3), encoding_format="png"),
            "label": tfds.features.ClassLabel(names=["even", "odd"]),
            "mask": tfds.features.Image(shape=(4, 5, 1), encoding_format="png", use_colormap=True),
            "title": tfds.features.Text(),
            "counting": tfds.features.Sequence(np.int32),
            "about": {"row": np.int32, "half": np.float32},
        }
        return tfds.core.DatasetInfo(
            builder=self,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=self.supervised_keys,
            disable_shuffling=True,
        )

    def _split_generators(self, manager):
        return {"train": self._generate_examples(range(8)), "test": self._generate_examples(range(8, 10))}

    def _generate_examples(self, rows):
        for row in rows:
            example = {"image": Image.fromarray(PIXELS[row]), "label": row % 2, "title": f"nº {row}"}
            example["mask"] = Image.new("L", (5, 4), row)
            yield row, example | {"counting": list(range(row + 1)), "about": {"row": row, "half": row / 2}}


class TinyUnsupervised(TinyPictures):
    supervised_keys = None


class TinyNested(TinyPictures):
    supervised_keys = (("image", "about"), "label")


class TinyNeedingTensorflow(TinyPictures):
    def _generate_examples(self, rows):
        for row, example in super()._generate_examples(rows):
            yield row, example | {"image": PIXELS[row]}  # An array is encoded by TensorFlow.


class TinyRemote(TinyPictures):
    pass


def test_a_set_is_prepared_once_and_read_as_arrays(tmp_path, monkeypatch):
    data = jf.datasets.load("tiny_pictures", "train", tmp_path)
    images, labels = data
    assert (images.dtype, labels.dtype, data.classes) == (np.float32, np.int32, ("even", "odd"))
    np.testing.assert_allclose(images, PIXELS[:8] / 255, atol=1e-7)
    assert labels.tolist() == [0, 1] * 4

    monkeypatch.setattr(TinyPictures, "_split_generators", lambda *_: pytest.fail("prepared again"))
    images, _ = jf.datasets.load("tiny_pictures:1.0.0", "train[50%:]+test", str(tmp_path))
    np.testing.assert_allclose(images, PIXELS[4:] / 255, atol=1e-7)
    with pytest.raises(ValueError, match="'valid'.*train"):
        jf.datasets.load("tiny_pictures", "valid", tmp_path)
    with pytest.raises(ValueError, match="no rows"):
        jf.datasets.load("tiny_pictures", "train[:0]", tmp_path)


def test_a_set_is_prepared_where_array_record_cant_be_installed(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "array_record", None)
    images, labels = jf.datasets.load("tiny_pictures", "train[2:]", tmp_path)
    np.testing.assert_allclose(images, PIXELS[2:8] / 255, atol=1e-7)
    assert labels.tolist() == [0, 1] * 3 and not list(tmp_path.rglob("*.array_record*"))


def test_a_set_without_a_target_is_a_dict(tmp_path):
    data = jf.datasets.load("tiny_unsupervised", "test", tmp_path)
    assert data["title"].tolist() == ["nº 8", "nº 9"]
    assert data["mask"][:, 0, 0, 0].tolist() == [8, 9]
    assert data["about"]["half"].tolist() == [4.0, 4.5]
    assert [row.tolist() for row in data["counting"]] == [list(range(9)), list(range(10))]


def test_several_inputs_are_a_tuple(tmp_path):
    (images, about), labels = jf.datasets.load("tiny_nested", "test", tmp_path)
    assert (images.shape, about["row"].tolist(), labels.tolist()) == ((2, 4, 5, 3), [8, 9], [0, 1])


@pytest.mark.skipif(importlib.util.find_spec("tensorflow") is not None, reason="TensorFlow is installed")
def test_a_set_that_needs_tensorflow_says_how_to_install_it(tmp_path):
    with pytest.raises(ModuleNotFoundError, match=r'pip install tensorflow.*pip install "\.\[tensorflow\]"'):
        jf.datasets.load("tiny_needing_tensorflow", "train", tmp_path)


@pytest.mark.skipif(importlib.util.find_spec("tensorflow") is not None, reason="TensorFlow is installed")
def test_so_does_a_set_that_was_prepared_as_tfrecords(tmp_path):
    jf.datasets.load("tiny_pictures", "train", tmp_path)
    info = next(tmp_path.rglob("dataset_info.json"))
    info.write_text(info.read_text().replace("array_record", "tfrecord"))
    with pytest.raises(ModuleNotFoundError, match="pip install tensorflow"):
        jf.datasets.load("tiny_pictures", "train", tmp_path)


def test_an_unknown_or_community_set_is_refused_without_a_look_up(tmp_path):
    with pytest.raises(ValueError, match="Did you mean: tiny_picture -> tiny_pictures"):
        jf.datasets.load("tiny_picture", "train", tmp_path)
    with pytest.raises(ValueError, match="community set"):
        jf.datasets.load("someone:tiny_pictures", "train", tmp_path)


def test_without_a_network_the_message_names_the_folder(tmp_path, monkeypatch, closed_port):
    monkeypatch.setattr(TinyRemote, "url_infos", {f"http://127.0.0.1:{closed_port}/data.zip": None})
    with pytest.raises(jf.datasets.DataUnavailableError, match="copy its folder to .*tiny_remote"):
        jf.datasets.load("tiny_remote", "train", tmp_path)


def test_google_cloud_storage_is_not_consulted():
    assert tfds.core.utils.gcs_utils._is_gcs_disabled
