"""PyTorch, with a fused optimiser and channels-last images. A second argument asks for `torch.compile`."""

import sys
from typing import Any

import torch
from torch import nn

from . import JUDGED_ROWS, epochs_of, read_job

_ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "sigmoid": nn.Sigmoid}


def modules_of(layer: Any) -> list[Any]:
    if layer.kind in ("pool", "flatten"):
        return [nn.MaxPool2d(layer.window) if layer.kind == "pool" else nn.Flatten()]
    sizes = layer.inputs, layer.outputs
    module = nn.Linear(*sizes) if layer.kind == "dense" else nn.Conv2d(*sizes, layer.window)
    nn.init.xavier_uniform_(module.weight)
    nn.init.zeros_(module.bias)
    return [module] if layer.activation == "identity" else [module, _ACTIVATIONS[layer.activation]()]


def main() -> None:
    job, inputs, targets = read_job()
    device, has_classes = "cuda" if job.device == "gpu" else "cpu", job.loss == "crossentropy"
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    torch.backends.cudnn.allow_tf32 = False
    x, y = torch.from_numpy(inputs).to(device), torch.from_numpy(targets).to(device)
    x, y = x.movedim(-1, 1) if x.ndim == 4 else x, y.long() if has_classes else y
    net = nn.Sequential(*(module for layer in job.layers for module in modules_of(layer)))
    net = net.to(device, memory_format=torch.channels_last)
    reduction = "sum" if job.loss == "sum_of_squares" else "mean"
    criterion = (nn.CrossEntropyLoss if has_classes else nn.MSELoss)(reduction=reduction)
    rule = torch.optim.Adam if job.optimizer == "adam" else torch.optim.SGD
    optimizer, loss_of = rule(net.parameters(), job.rate, fused=True), lambda x, y: criterion(net(x), y)
    loss_of = torch.compile(loss_of, dynamic=False) if sys.argv[2:] else loss_of

    @torch.no_grad()
    def scores(x: Any, y: Any) -> list[Any]:
        output = net(x)
        return [criterion(output, y), *([(output.argmax(1) == y).float().mean()] if has_classes else [])]

    history = []
    for epoch in epochs_of(job, x, y):
        for batch in epoch:
            optimizer.zero_grad()
            loss_of(*batch).backward()
            optimizer.step()
        if job.validates:
            history.append(scores(x, y))
    print(*map(float, scores(x[:JUDGED_ROWS], y[:JUDGED_ROWS])))


if __name__ == "__main__":
    main()
