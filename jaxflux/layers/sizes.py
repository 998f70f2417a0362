"""Input sizes: `auto`, and the checks that name a layer, its place, and both sizes."""

import numbers
from typing import Any, NoReturn

from ..descriptions import Description, as_code
from .padded import Padded

__all__ = ["SizeError", "auto"]


class Auto(Description, builtin=True):
    """An input size that `init` takes from its `example`.

    >>> jf.Dense(jf.auto, 2).init(0, np.zeros((1, 5)))["weight"].shape
    (5, 2)
    """

    def __reduce__(self) -> str:
        return "auto"


auto = Auto()
Size = int | Auto


class SizeError(ValueError):
    """A layer's input or parameters don't fit it. `place` is the path to the layer, as in `model[1][0]`.

    >>> model = jf.Chain(jf.Dense(2, 3), jf.Dense(4, 1))
    >>> try:
    ...     model(model.init(0), np.zeros((5, 2)))
    ... except jf.SizeError as error:
    ...     print(error)
    Dense(4, 1) at model[1] expects 4 features on the last axis, but got 3: the input's shape is (5, 3)
    """

    def __init__(self, layer: Any, problem: str) -> None:
        super().__init__(layer, problem)
        self.place: tuple[int | str, ...] = ()

    def __str__(self) -> str:
        layer, problem = self.args
        return f"{as_code(layer, None)}{' at ' + describe_place(self.place) if self.place else ''} {problem}"


def describe_place(place: tuple[int | str, ...]) -> str:
    return "model" + "".join(f"[{step!r}]" for step in place)


NEEDS_EXAMPLE = "takes a size from its input, so pass a batch as the example: model.init(seed, example)"


class NoExample:
    """What `setup` gets as `x` when `init` had no example. Asking for its shape explains the remedy."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise SizeError(self.layer, NEEDS_EXAMPLE)

    shape = ndim = dtype = size = property(_refuse)
    __len__ = __getitem__ = __array__ = _refuse


def input_size(declared: Size, x: Any) -> int:
    """For `setup`: the declared size, or for `auto` the length of the example's last axis."""
    if not isinstance(declared, Auto):
        return declared
    if isinstance(x, tuple | dict) or not x.shape:
        raise ValueError(
            f"an `auto` size needs one array with a feature axis as the layer's example, but got {_what(x)}"
        )
    return x.shape[-1]


def _what(x: Any) -> str:
    if isinstance(x, dict):
        return f"a dict with the keys {list(x)}. Pass one entry, or name a Parallel's branches by them"
    return "a scalar" if hasattr(x, "shape") else f"a {type(x).__name__}"


def check_sizes(layer: Any, *names: str) -> None:
    """For `__post_init__`: each named field is a positive integer, a tuple of them, or `auto`."""
    for name in names:
        value = getattr(layer, name)
        entries = value if isinstance(value, tuple | list) else (value,)
        if not entries or not all(_is_size(entry, name) for entry in entries):
            raise ValueError(f"{type(layer).__name__}: {name} must be a positive integer, but is {value!r}")
        plain = tuple(entry if isinstance(entry, Auto) else int(entry) for entry in entries)
        vars(layer)[name] = plain if entries is value else plain[0]


def _is_size(value: Any, name: str) -> bool:
    if isinstance(value, Auto):
        return name.startswith("in") or name in ("channels", "shape", "dims")
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) > 0


def check_input(layer: Any, x: Any, size: int | None = None, *, axes: tuple[str, ...] | None = None) -> None:
    """For `forward`: `x` is one array, with the named `axes` if given, and `size` entries on the last."""
    if isinstance(x, Padded):
        raise SizeError(
            layer,
            "would count the padding of Padded sequences: put jf.last_step or jf.mean_over_time before it",
        )
    if not hasattr(x, "shape"):
        raise SizeError(layer, f"expects one array, but got {_what(x)}")
    if axes is not None and x.ndim != len(axes):
        raise SizeError(layer, f"expects an input with the axes ({', '.join(axes)}), but got shape {x.shape}")
    if size is None or (x.ndim and x.shape[-1] == size):
        return
    problem = (
        f"expects {size} {axes[-1] if axes else 'features'} on the last axis, "
        f"but got {x.shape[-1] if x.ndim else 'a scalar'}: the input's shape is {x.shape}"
    )
    if x.ndim > 1 and size in (x.shape[0], *x.shape[1:-1][:1], x.shape[-2]):
        problem += ". jaxflux puts the batch first and the features last, unlike Flux: transpose the data?"
    elif x.ndim == 1 and size == 1:
        problem += ". For a batch of single values, pass x[:, None]"
    raise SizeError(layer, problem)
