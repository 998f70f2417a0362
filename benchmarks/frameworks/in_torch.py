"""PyTorch, eager or under `torch.compile`: a fused optimiser, channels-last images, and no DataLoader."""

import copy
from typing import Any

import numpy as np
import torch
from torch import nn

import jaxflux as jf

from ..workloads import Shape, Workload
from . import Trainer, cut, epochs_of

_FUNCTIONS = {
    jf.identity: lambda x: x,
    jf.relu: torch.relu,
    jf.tanh: torch.tanh,
    jf.sigmoid: torch.sigmoid,
    jf.last_step: lambda x: x[:, -1],
    jf.mean_over_time: lambda x: x.mean(1),
    # In the order of memory, which for channels-last images needs no copy.
    jf.flatten: lambda x: (x.permute(0, 2, 3, 1) if x.ndim == 4 else x).flatten(1),
}


def _build(layer: Any, before: Shape) -> Any:
    size = before[-1]
    match layer:
        case jf.Dense():
            return _glorot(nn.Linear(size, layer.out_features))
        case jf.Conv() | jf.ConvTranspose():
            kind = getattr(nn, f"{type(layer).__name__}{len(layer.kernel)}d")
            return _glorot(
                kind(size, layer.out_channels, layer.kernel, layer.stride, layer.pad, groups=layer.groups)
            )
        case jf.MaxPool():
            return nn.MaxPool2d(layer.window, layer.stride)
        case jf.BatchNorm():
            return nn.BatchNorm2d(size)
        case jf.LSTM() | jf.GRU():
            return getattr(nn, type(layer).__name__)(size, layer.out_features, batch_first=True)
        case jf.MultiHeadAttention():
            return nn.MultiheadAttention(size, layer.nheads, bias=False, batch_first=True)
        case jf.Embedding():
            return nn.Embedding(layer.in_size, layer.out_features)
    return nn.Identity()


def _glorot(module: Any) -> Any:
    nn.init.xavier_uniform_(module.weight)
    nn.init.zeros_(module.bias)
    return module


class Net(nn.Module):
    def __init__(self, job: Workload) -> None:
        super().__init__()
        self.parts = nn.ModuleList(_build(layer, before) for layer, before, _ in job.layers())
        for position, weight in job.first_weights().items():
            self.parts[position].weight.data.copy_(torch.from_numpy(weight.T))
        after = lambda layer: (
            getattr(layer, "activation", jf.identity) if isinstance(layer, jf.Layer) else layer
        )
        self.functions = [_FUNCTIONS[after(layer)] for layer in job.model]

    def forward(self, x: Any) -> Any:
        for part, function in zip(self.parts, self.functions):
            x = part(x, x, x, need_weights=False) if isinstance(part, nn.MultiheadAttention) else part(x)
            x = function(x[0] if isinstance(x, tuple) else x)
        return x


def prepare(job: Workload, x: np.ndarray, y: np.ndarray, device: str, compiled: bool = False) -> Trainer:
    device = {"gpu": "cuda"}.get(device, device)
    torch.manual_seed(0)
    torch.compiler.reset()
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
    # Numbers too small for a normal float would slow PyTorch down, and XLA flushes them too.
    torch.set_flush_denormal(True)
    # Freeing one large block makes glibc reuse such blocks, as in any process that has loaded data. Without
    # it PyTorch maps fresh pages at every step, and takes up to three times as long.
    np.ones(31 * 2**20, np.uint8)

    def inputs(x: np.ndarray) -> Any:
        tensor = torch.tensor(x, device=device)
        if isinstance(job.model[0], jf.Conv | jf.ConvTranspose):
            return tensor.movedim(-1, 1) if x.ndim == 4 else tensor.movedim(-1, 1).contiguous()
        return tensor

    whole = inputs(x), torch.tensor(y if y.ndim > 1 else y.astype(np.int64), device=device)
    batches = cut(job, *whole)
    net = Net(job).to(device, memory_format=torch.channels_last)
    start = copy.deepcopy(net.state_dict())
    reduction = "sum" if job.loss == "sum_of_squares" else "mean"
    criterion = (nn.CrossEntropyLoss if job.loss == "crossentropy" else nn.MSELoss)(reduction=reduction)
    optimizer = (torch.optim.Adam if job.optimizer == "adam" else torch.optim.SGD)(
        net.parameters(), job.rate, fused=True
    )
    loss_of = lambda x, y: criterion(net(x), y)
    if compiled:
        loss_of = torch.compile(loss_of, dynamic=False, mode="reduce-overhead" if device == "cuda" else None)

    def reset() -> None:
        net.load_state_dict(start)
        optimizer.state.clear()

    def fit(epochs: int) -> None:
        net.train()
        history = []
        for epoch in epochs_of(job, batches, epochs):
            for batch in epoch:
                optimizer.zero_grad()
                loss_of(*batch).backward()
                optimizer.step()
            if job.validates:
                with torch.no_grad():
                    output = net(whole[0])
                    history.append(
                        (criterion(output, whole[1]), (output.argmax(1) == whole[1]).float().mean())
                    )
        if device == "cuda":
            torch.cuda.synchronize()

    return Trainer(reset, fit, lambda x: net.eval()(inputs(x)).detach().cpu().numpy())
