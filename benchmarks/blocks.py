"""The blocks that deep models are made of, for the real models and for the sweep."""

from typing import Any

import jaxflux as jf

Layers = list[Any]


def residual(body: Layers, shortcut: Layers | None = None) -> jf.Parallel:
    return jf.Parallel(jf.add, jf.Chain(body), jf.Chain(shortcut) if shortcut else jf.identity)


def normalised(size: int, inputs: int, outputs: int, activation: Any = jf.relu, **options: Any) -> Layers:
    """A convolution that keeps the size but for its stride, and a `BatchNorm`."""
    conv = jf.Conv((size, size), inputs, outputs, pad=size // 2, bias=False, **options)
    return [conv, jf.BatchNorm(outputs, activation)]


def residual_stages(widths: list[int], depth: int) -> Layers:
    """A ResNet's basic blocks, `depth` for each width. A new width halves the image."""
    layers: Layers = []
    inputs = widths[0]
    for stage, width in enumerate(widths):
        for block in range(depth):
            stride = 2 if stage and not block else 1
            body = [*normalised(3, inputs, width, stride=stride), *normalised(3, width, width, jf.identity)]
            shortcut = normalised(1, inputs, width, jf.identity, stride=2) if stride == 2 else None
            layers, inputs = [*layers, residual(body, shortcut), jf.relu], width
    return layers


def inverted_residual(width: int, size: int = 3, expansion: int = 4) -> jf.Parallel:
    """MobileNetV2's block: widen, filter each channel by itself, and narrow."""
    wide = expansion * width
    depthwise = normalised(size, wide, wide, groups=wide)
    return residual([*normalised(1, width, wide), *depthwise, *normalised(1, wide, width, jf.identity)])


def u_level(width: int, levels: int) -> Layers:
    """A U-Net from `width` channels to as many, through so many halvings."""
    twice = lambda a, b: [jf.Conv((3, 3), a, b, jf.relu, pad=1), jf.Conv((3, 3), b, b, jf.relu, pad=1)]
    if not levels:
        return []
    down = [jf.MaxPool((2, 2)), *twice(width, 2 * width), *u_level(2 * width, levels - 1)]
    up = jf.ConvTranspose((2, 2), 2 * width, width, stride=2)
    return [jf.Parallel(jf.vcat, jf.Chain(*down, up), jf.identity), *twice(2 * width, width)]


def transformer_block(width: int, heads: int, dropout: float) -> Layers:
    attention = jf.MultiHeadAttention(width, nheads=heads, causal=True, return_weights=False)
    mlp = [jf.Dense(width, 4 * width, jf.gelu), jf.Dense(4 * width, width), jf.Dropout(dropout)]
    return [residual([jf.LayerNorm(width), attention]), residual([jf.LayerNorm(width), *mlp])]


def pooled() -> Layers:
    return [jf.GlobalMeanPool(), jf.flatten]
