"""Cross-correlation."""

import jax
from jax import lax

from .dense import add_bias

Sizes = tuple[int, ...]
Padding = tuple[tuple[int, int], ...]


def correlate(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    *,
    stride: Sizes,
    pad: Padding,
    dilation: Sizes,
    groups: int = 1,
    input_dilation: Sizes | None = None,
) -> jax.Array:
    """`x` is `(N, *space, in)` and `weight` is `(*kernel, in // groups, out)`. The kernel is not flipped."""
    space = "XYZ"[: x.ndim - 2]
    layout = (f"N{space}C", f"{space}IO", f"N{space}C")
    return add_bias(
        lax.conv_general_dilated(x, weight, stride, pad, input_dilation, dilation, layout, groups), bias
    )
