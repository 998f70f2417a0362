"""Work on a whole list of arrays. XLA would compile and run several loops for each of them."""

import collections
import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .choice import ONE_KERNEL, target_for
from .cpu.calls import Shape, Target
from .cpu.lists import NanUnlessFinite, Update
from .operation import Arrays, Operation

_CHECKED_TOGETHER = 32
# XLA may store what it sums, so for a larger array truth values, a quarter of the size, take its place.
_MOST_SUMMED = 2**16


def target_for_list(arrays: Sequence[jax.Array]) -> Target | None:
    return target_for(*arrays) if any(array.size > ONE_KERNEL for array in arrays) else None


def update_all(
    target: Target,
    function: Callable[..., Any],
    changing: Sequence[Arrays],
    fixed: Sequence[Arrays],
    scalars: Arrays,
) -> list[Arrays]:
    """`function(*changing, *fixed, *scalars)` gives the next `changing`, number by number, in each array."""
    length, arrays = len(changing[0]), (array for arrays in (*changing, *fixed) for array in arrays)
    new = _Update(target, function, length, len(changing))(jnp.stack(scalars), *arrays)
    return [new[i : i + length] for i in range(0, len(new), length)]


@dataclasses.dataclass(frozen=True)
class _Update(Operation):
    function: Callable[..., Any]
    length: int
    written: int

    def shapes(self, *shapes: Shape) -> list[Shape]:
        return list(shapes[1 : 1 + self.written * self.length])

    def plain(self, *arrays: Any) -> Arrays:
        each = [self.function(*arrays[1 + i :: self.length], *arrays[0]) for i in range(self.length)]
        return [new[place] for place in range(self.written) for new in each]

    def native(self, target: Target, *arrays: Any) -> Arrays:
        return Update.run(target, self.function, self.length, self.written, *arrays)


def all_finite(*arrays: jax.Array) -> jax.Array:
    """`isfinite(x).all()` for them all, as a sum, which is several times as fast."""
    floats = [array for array in arrays if jnp.issubdtype(array.dtype, jnp.inexact) and array.size]
    if not floats:
        return jnp.array(True)
    target = target_for_list(floats)
    return (_NanUnlessFinite(target)(*floats) if target else _NanUnlessFinite(None).plain(*floats))[0] == 0


@dataclasses.dataclass(frozen=True)
class _NanUnlessFinite(Operation):
    def shapes(self, *shapes: Shape) -> list[Shape]:
        return [()]

    def plain(self, *arrays: Any) -> Arrays:
        # XLA's time grows with the square of the number of sums, so arrays of one shape share theirs.
        alike = collections.defaultdict(list)
        for a in arrays:
            alike[a.shape, a.dtype].append(a - a if a.size <= _MOST_SUMMED else jnp.isfinite(a))
        groups = (
            group[i : i + _CHECKED_TOGETHER]
            for group in alike.values()
            for i in range(0, len(group), _CHECKED_TOGETHER)
        )
        are_finite = [
            functools.reduce(operator.and_, group).all()
            if group[0].dtype == bool
            else functools.reduce(operator.add, group).sum() == 0
            for group in groups
        ]
        return [jnp.where(jnp.stack(are_finite).all(), jnp.float32(0), jnp.nan)]

    def native(self, target: Target, *arrays: Any) -> Arrays:
        return [NanUnlessFinite.run(target, *arrays)]
