"""One pass over a whole list of arrays, such as a model's parameters. Arrays of one size share their code."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from .calls import Kernel, Target, add_rows
from .code import ZERO, Code, View
from .formulas import of_numbers

# The threads share a smaller array's neighbours, and not its numbers.
_WORTH_CUTTING = 2**11
_CYCLES_A_VECTOR = 1


def _pieces(code: Code, lists: Sequence[Sequence[View]]) -> Iterator[tuple[list[View], int]]:
    """A loop over each vector of each array, which gives its place in every list, and its lanes."""
    by_size = collections.defaultdict(list)
    for place, view in enumerate(lists[0]):
        by_size[view.size].append(place)
    for size, places in by_size.items():
        for number in code.loop(len(places), shared=size < _WORTH_CUTTING):
            arrays = [code.among([views[place] for place in places], number) for views in lists]
            for start, count in code.tiles(size, code.lanes, shared=size >= _WORTH_CUTTING):
                yield [code.moved(view, start) for view in arrays], count


def _parts(target: Target, arrays: Sequence[jax.Array]) -> int:
    return target.parts_for(
        _CYCLES_A_VECTOR * sum(a.size for a in arrays) / target.host.lanes, target.threads
    )


@dataclasses.dataclass(frozen=True)
class Update(Kernel):
    """From `(scalars, *lists)` to the first lists again, in place, through `function(*numbers, *scalars)`."""

    function: Callable[..., Any]
    length: int

    @classmethod
    def run(
        cls, target: Target, function: Callable[..., Any], length: int, written: int, *arrays: jax.Array
    ) -> list[jax.Array]:
        changed = arrays[1 : 1 + written * length]
        kernel = cls(target.host, _parts(target, arrays), function, length)
        return kernel.call(list(arrays), [a.shape for a in changed], {1 + i: i for i in range(len(changed))})

    def write(self, code: Code) -> None:
        scalars = [[code.spread(code.inputs[0], i)] for i in range(code.inputs[0].size)]
        read, written = (
            [views[i : i + self.length] for i in range(0, len(views), self.length)]
            for views in (code.inputs[1:], code.outputs)
        )
        formula = of_numbers(self.function, len(read) + len(scalars))
        for views, count in _pieces(code, [*read, *written]):
            numbers = [[code.load(view, 0, count)] for view in views[: len(read)]]
            for (vector,), view in zip(formula.write(code, [*numbers, *scalars]), views[len(read) :]):
                code.store(vector, view, 0, count)


@dataclasses.dataclass(frozen=True)
class NanUnlessFinite(Kernel):
    """The sum of `x - x` over all arrays."""

    @classmethod
    def run(cls, target: Target, *arrays: jax.Array) -> jax.Array:
        kernel = cls(target.host, _parts(target, arrays))
        return kernel.call(list(arrays), [(), (kernel.parts,)])[0]

    def write(self, code: Code) -> None:
        total = code.variable(ZERO)
        for (view,), count in _pieces(code, [code.inputs]):
            x = code.load(view, 0, count)
            total.set(code.add(total.get(), code.binary("fsub", x, x)))
        code.store(code.totals([total.get()]), code.own(code.outputs[1]), 0, 1)

    def close(self, code: Code) -> None:
        add_rows(code, code.outputs[1], code.outputs[0])
