"""PyTorch, eager or under `torch.compile`: a fused optimiser, channels-last images, and no DataLoader."""

import copy
import functools
from typing import Any

import numpy as np
import torch
from torch import nn

import jaxflux as jf

from ..structure import Part, Shape, build
from ..workloads import Workload
from . import Trainer, cut, epochs_of

_FUNCTIONS: dict[Any, Any] = {
    jf.relu: torch.relu,
    jf.gelu: lambda x: nn.functional.gelu(x, approximate="tanh"),
    jf.tanh: torch.tanh,
    jf.sigmoid: torch.sigmoid,
    jf.last_step: lambda x: x[:, -1],
    jf.mean_over_time: lambda x: x.mean(1),
    jf.GlobalMeanPool(): lambda x: x.mean(tuple(range(2, x.ndim))),
    # In the order of memory, which for channels-last images needs no copy.
    jf.flatten: lambda x: (x.permute(0, 2, 3, 1) if x.ndim == 4 else x).flatten(1),
}


class Apply(nn.Module):
    """`function(x, *modules)`."""

    def __init__(self, function: Any, *modules: Any) -> None:
        super().__init__()
        self.function, self.inner = function, nn.ModuleList(modules)

    def forward(self, x: Any) -> Any:
        return self.function(x, *self.inner)


def _module(layer: Any, before: Shape) -> Any:
    size = before[-1]
    match layer:
        case jf.Dense():
            return _glorot(nn.Linear(size, layer.out_features))
        case jf.Conv() | jf.ConvTranspose():
            kind = getattr(nn, f"{type(layer).__name__}{len(layer.kernel)}d")
            options = {"dilation": layer.dilation, "groups": layer.groups, "bias": layer.bias}
            return _glorot(kind(size, layer.out_channels, layer.kernel, layer.stride, layer.pad, **options))
        case jf.MaxPool():
            return nn.MaxPool2d(layer.window, layer.stride)
        case jf.BatchNorm():
            return (nn.BatchNorm2d if len(before) == 3 else nn.BatchNorm1d)(size)
        case jf.LayerNorm():
            return nn.LayerNorm(size)
        case jf.Dropout():
            return nn.Dropout(layer.p)
        case jf.LSTM() | jf.GRU():
            recurrent = getattr(nn, type(layer).__name__)(size, layer.out_features, batch_first=True)
            return Apply(lambda x, recurrent: recurrent(x)[0], recurrent)
        case jf.MultiHeadAttention():
            attend = functools.partial(_attend, heads=layer.nheads, is_causal=layer.causal)
            return Apply(attend, *(_glorot(nn.Linear(size, n * size, bias=False)) for n in (3, 1)))
        case jf.Embedding():
            return nn.Embedding(layer.in_size, layer.out_features)
    return Apply(_FUNCTIONS[layer])


def _attend(x: Any, project: Any, out: Any, heads: int, is_causal: bool) -> Any:
    q, k, v = project(x).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal)
    return out(attended.transpose(1, 2).flatten(2))


def _glorot(module: Any) -> Any:
    nn.init.xavier_uniform_(module.weight)
    if module.bias is not None:
        nn.init.zeros_(module.bias)
    return module


def _net(job: Workload) -> Any:
    weights = job.first_weights()

    def leaf(part: Part) -> list[Any]:
        layers = part.layer, getattr(part.layer, "activation", jf.identity)
        modules = [_module(layer, part.before) for layer in layers if layer is not jf.identity]
        if part.number in weights:
            modules[0].weight.data.copy_(torch.from_numpy(weights[part.number].T))
        return modules

    def branches(connection: Any, inner: list[Any]) -> list[Any]:
        join = (lambda a, b: torch.cat((a, b), 1)) if connection is jf.vcat else torch.add
        return [Apply(lambda x, f, g: join(f(x), g(x)), *(nn.Sequential(*branch) for branch in inner))]

    return nn.Sequential(*build(job.model, job.sample, leaf, lambda inner: sum(inner, []), branches))


def prepare(job: Workload, x: np.ndarray, y: np.ndarray, device: str, compiled: bool = False) -> Trainer:
    device = {"gpu": "cuda"}.get(device, device)
    torch.manual_seed(0)
    torch.compiler.reset()
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
    # Numbers too small for a normal float would slow PyTorch down, and XLA flushes them too.
    torch.set_flush_denormal(True)

    def inputs(x: np.ndarray) -> Any:
        tensor = torch.tensor(x, device=device)
        if job.convolves:
            return tensor.movedim(-1, 1) if x.ndim == 4 else tensor.movedim(-1, 1).contiguous()
        return tensor

    whole = inputs(x), torch.tensor(y.astype(np.int64) if job.loss == "crossentropy" else y, device=device)
    batches = cut(job, *whole)
    net = _net(job).to(device, memory_format=torch.channels_last)
    start = copy.deepcopy(net.state_dict())
    reduction = "sum" if job.loss == "sum_of_squares" else "mean"
    criterion = (nn.CrossEntropyLoss if job.loss == "crossentropy" else nn.MSELoss)(reduction=reduction)
    optimizer = (torch.optim.Adam if job.optimizer == "adam" else torch.optim.SGD)(
        net.parameters(), job.rate, fused=True
    )
    loss_of = lambda x, y: criterion(net(x), y)
    if len(job.parts[-1].after) > 1:
        loss_of = lambda x, y: criterion(net(x).flatten(0, 1), y.flatten())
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
