"""A ResNet-18 that PyTorch trained on ImageNet, fine-tuned on a folder of photos with a subfolder a class."""

import sys
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download

import jaxflux as jf


class Block(jf.Composite):
    """The fields have PyTorch's names, by which the weights find their places."""

    conv1: jf.Layer
    bn1: jf.Layer
    conv2: jf.Layer
    bn2: jf.Layer
    downsample: Any

    def compose(self, layers: Any, x: Any) -> Any:
        return jf.relu(layers.bn2(layers.conv2(layers.bn1(layers.conv1(x)))) + layers.downsample(x))


def conv(size: int, channels: int, stride: int = 1) -> jf.Layer:
    return jf.Conv((size, size), jf.auto, channels, stride=stride, pad=size // 2, bias=False)


def block(channels: int, stride: int = 1) -> Block:
    norm, rectified = jf.BatchNorm(channels), jf.BatchNorm(channels, jf.relu)
    shortcut = jf.Chain(conv(1, channels, stride), norm) if stride > 1 else jf.identity
    return Block(conv(3, channels, stride), rectified, conv(3, channels), norm, shortcut)


def pretrained() -> tuple[jf.Chain, Any]:
    scale = jf.Standardise(mean=[0.485, 0.456, 0.406], scale=[0.229, 0.224, 0.225])  # ImageNet's colours
    stem = {"conv1": conv(7, 64, 2), "bn1": jf.BatchNorm(64, jf.relu)}
    body = {f"layer{n}": jf.Chain(block(32 * 2**n, min(n, 2)), block(32 * 2**n)) for n in (1, 2, 3, 4)}
    head = {"mean": jf.GlobalMeanPool(), "flatten": jf.flatten, "fc": jf.Dense(512, 1000)}
    model = jf.Chain(scale=scale, **stem, pool=jf.MaxPool((3, 3), pad=1, stride=2), **body, **head)
    weights = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    return model, jf.interop.params_from_torch(model, weights, np.zeros((1, 224, 224, 3)))


def main(folder: Any, size: int = 96, steps: int = 60) -> dict[str, float]:
    photos = jf.datasets.image_folder(folder, size)
    training, test = jf.datasets.split(photos, 0.8, seed=0)
    model, params = jf.replace_layer(*pretrained(), "fc", jf.Dense(512, len(photos.classes)), photos[0][:1])
    data, frozen = jf.DataLoader(training, batch_size=16, shuffle=True), model[:"layer4"].names
    options: dict[str, Any] = {"steps": steps, "augment": [jf.augment.flip(), jf.augment.crop(pad=4)]}
    run = jf.train(model, params, jf.logitcrossentropy, data, jf.Adam(0.001), frozen=frozen, **options)
    return jf.evaluate(model, run, test, [jf.accuracy])


if __name__ == "__main__":
    print(main(sys.argv[1]))
