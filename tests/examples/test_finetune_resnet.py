"""The ResNet-18 from the model hub gives PyTorch's logits, and learns the fruit photos."""

import huggingface_hub
import numpy as np
import pytest

import jaxflux as jf
from examples import finetune_resnet

# Every 200th logit that timm 1.1.0 on PyTorch 2.16 gave for IMAGES, with ImageNet's mean and scale.
IMAGES = np.random.RandomState(0).rand(2, 64, 48, 3).astype(np.float32)
LOGITS = [
    [-5.584291, -5.887803, -7.189280, -4.000911, -7.005649],
    [-5.206656, -5.195441, -6.186260, -3.503737, -7.114468],
]


@pytest.fixture(scope="module")
def pretrained():
    try:
        huggingface_hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except (huggingface_hub.errors.LocalEntryNotFoundError, huggingface_hub.errors.HfHubHTTPError) as error:
        pytest.skip(f"the model hub can't be reached: {error}")
    return finetune_resnet.pretrained()


def test_the_logits_are_pytorchs(pretrained):
    logits = jf.predict(*pretrained, IMAGES)
    np.testing.assert_allclose(logits[:, ::200], LOGITS, atol=1e-4, rtol=0)


def test_it_learns_four_kinds_of_fruit(real_data, pretrained, monkeypatch):
    monkeypatch.setattr(finetune_resnet, "pretrained", lambda: pretrained)
    assert finetune_resnet.main(real_data("fruits-360") / "Test", size=48, steps=45)["accuracy"] >= 0.95
