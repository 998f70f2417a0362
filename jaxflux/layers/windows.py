"""What convolutions and pools share: a window that slides over the axes between batch and channels."""

import numbers
from typing import Any

from ..descriptions import Description
from .sizes import SizeError, check_input, check_sizes

Sizes = tuple[int, ...]
Padding = tuple[tuple[int, int], ...]


class SamePad(Description):
    """The `pad` under which an axis of length `n` comes out as `ceil(n / stride)`.

    It adds `dilation * (kernel - 1)` in all, with the odd one on the low side. In a `ConvTranspose`
    it removes `dilation * (kernel - stride)`, which without dilation gives `n * stride`.

    >>> jf.outputsize(jf.Conv((4, 3), 1, 8, pad=jf.SamePad()), (5, 28, 28, 1))
    (5, 28, 28, 8)
    """


Pad = int | Sizes | SamePad


def per_axis(value: int | Sizes, rank: int) -> Sizes:
    return value if isinstance(value, tuple) else (value,) * rank


def padding(pad: Pad, same: Sizes) -> Padding:
    """`(low, high)` for each axis. `same` is what `SamePad` stands for on each, both sides together."""
    if isinstance(pad, SamePad):
        return tuple((total - total // 2, total // 2) for total in same)
    pad = per_axis(pad, len(same))
    return tuple(zip(pad, pad) if len(pad) == len(same) else zip(pad[::2], pad[1::2]))


def check_window(layer: Any, name: str) -> int:
    """For `__post_init__`: the field is a tuple with a size for each spatial axis. Gives their number."""
    value = getattr(layer, name)
    if not isinstance(value, tuple | list) or not 1 <= len(value) <= 3:
        raise ValueError(
            f"{type(layer).__name__}: {name} must be a tuple with a size for each of 1 to 3 spatial axes, "
            f"such as (3,) or (3, 3), but is {value!r}"
        )
    check_sizes(layer, name)
    return len(value)


def check_per_axis(layer: Any, name: str, lengths: Sizes, least: int) -> None:
    """For `__post_init__`: the field is one integer or a tuple of one of `lengths`, kept at its shortest."""
    value = getattr(layer, name)
    if name == "pad" and isinstance(value, SamePad):
        return
    is_tuple = isinstance(value, tuple | list)
    entries = value if is_tuple else (value,)
    if (is_tuple and len(value) not in lengths) or not all(
        isinstance(entry, numbers.Integral) and int(entry) >= least for entry in entries
    ):
        raise ValueError(
            f"{type(layer).__name__}: {name} must be {'SamePad(), ' * (name == 'pad')}an integer of at least "
            f"{least}, or a tuple of {' or '.join(map(str, lengths))} of them, but is {value!r}"
        )
    vars(layer)[name] = int(entries[0]) if len(set(entries)) == 1 else tuple(map(int, entries))


def check_image(layer: Any, x: Any, rank: int | None = None, channels: int | None = None) -> Sizes:
    """`x` is `(batch, *space, channels)` with `rank` spatial axes, or else at least one. Gives `space`."""
    check_input(layer, x)
    if rank is None and x.ndim < 3:
        raise SizeError(layer, f"expects an input with the axes (batch, *space, channels), but got {x.shape}")
    rank = rank or x.ndim - 2
    space = ["length"] if rank == 1 else [f"d{axis + 1}" for axis in range(rank)]
    check_input(layer, x, channels, axes=("batch", *space, "channels"))
    return x.shape[1:-1]


def check_fits(layer: Any, x: Any, window: Sizes, pad: Padding) -> None:
    padded = tuple(low + size + high for size, (low, high) in zip(x.shape[1:-1], pad))
    if any(span > size for span, size in zip(window, padded)):
        raise SizeError(
            layer,
            f"has a window that spans {window}, but the input, with its padding, only spans {padded}: "
            f"its shape is {x.shape}, read as (batch, *space, channels)",
        )
