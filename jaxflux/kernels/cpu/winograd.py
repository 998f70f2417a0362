"""A 3x3 convolution as Winograd's F(2x2, 3x3), with 16 multiplications for 36 (Lavin and Gray, 2016).

For a patch `d` of 4x4 inputs and a kernel `g`, the 2x2 outputs are `A (G g G' * B d B') A'`. The product
in the middle, summed over channels, is 16 matrix products. An input enters only the outputs that read it.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from .axes import Axis, Slide
from .blocks import CACHED
from .calls import Kernel, Target
from .code import Code, Index, Vector, View, constant
from .contraction import Contraction, finish, in_cache, in_strips

_B = np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]])
_G = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])
_A = np.array([[1, 1, 1, 0], [0, 1, -1, -1]])
_PLANES = 16
# In cycles: finding a patch, and transforming a vector of its inputs, of its outputs, or of a plane.
_PATCH, _INPUTS, _OUTPUTS, _WEIGHTS = 40, 28, 18, 8
# In patches at a time: enough to use each weight, or for a weight's gradient, to make a sum worth its store.
_FEWEST, _FEWEST_SUMMED, _MOST = 24, 48, 96
# Planes lie so much further apart than they must, or they would compete for the same lines of the cache.
_GAP = 16


def _transformed(code: Code, matrix: np.ndarray, square: Sequence[Vector]) -> list[Vector]:
    """`matrix @ square @ matrix.T`, for a square of vectors that is listed by rows."""

    def combined(factors: np.ndarray, vectors: Sequence[Vector]) -> Vector:
        # LLVM makes a product with 1 or -1 an addition or a subtraction.
        terms = (
            code.binary("fmul contract", vector, code.number(f)) for f, vector in zip(factors, vectors) if f
        )
        return functools.reduce(functools.partial(code.binary, "fadd contract"), terms)

    size = matrix.shape[1]
    for _ in range(2):
        square = [
            combined(factors, square[i : i + size]) for factors in matrix for i in range(0, len(square), size)
        ]
    return list(square)


@dataclasses.dataclass(frozen=True)
class Winograd(Kernel):
    """From images `(N, H, W, inputs)`, of which output `o` reads from `o + offsets` on."""

    images: int
    before: tuple[int, int]
    after: tuple[int, int]
    offsets: tuple[int, int]
    flipped: bool
    inputs: int
    outputs: int

    @property
    def grid(self) -> tuple[int, int, int]:
        return self.images, -(-self.after[0] // 2), -(-self.after[1] // 2)

    def _block(self, fewest: int) -> int:
        """How many patches pass through the cache at a time."""
        most = int(np.clip(CACHED // (_PLANES * (self.inputs + self.outputs)), fewest, _MOST)) // 6 * 6
        each = -(-math.prod(self.grid) // self.parts)
        return min(range(most, most // 2, -6), key=lambda n: -(-each // n) * (n + 1)) if each > most else each

    @property
    def block(self) -> int:
        return self._block(_FEWEST)

    @property
    def planes(self) -> tuple[int, int]:
        """The sizes of one plane of a block's inputs and outputs."""
        return self.block * self.inputs + _GAP, self.block * self.outputs + _GAP

    @property
    def blocks(self) -> int:
        return -(-math.prod(self.grid) // self.block)

    @property
    def product(self) -> Contraction:
        raise NotImplementedError

    @property
    def cycles(self) -> float:
        inputs, outputs = (-(-n // self.host.lanes) for n in (self.inputs, self.outputs))
        weights = _PLANES * self.inputs * outputs
        streamed = weights * (weights * self.host.lanes > CACHED)
        transforms = self.block * (_PATCH + _INPUTS * inputs + _OUTPUTS * outputs)
        return self.blocks * (self.product.tile.cycles + transforms + streamed) + _WEIGHTS * weights

    def scratch(self) -> list[tuple[int, int]]:
        """For each part: a block's inputs and outputs, a row of zeros, and a row to write waste to."""
        sizes = *(_PLANES * plane for plane in self.planes), max(self.inputs, self.outputs), self.outputs
        return [(self.parts, size + -size % _GAP) for size in sizes]

    def _own(self, code: Code) -> list[View]:
        return [code.own(view) for view in code.outputs[1:]]

    def _ahead(self, code: Code, block: Index, images: View, later: int) -> tuple[View, int]:
        """About the part of the images that belongs to the block so many `later`."""
        count = images.size * self.block // math.prod(self.grid)
        return code.moved(code.moved(images, block, count), later * count), count

    def _patches(
        self, code: Code, block: Index, array: View, outside: View, is_input: bool
    ) -> Iterator[tuple[Index, list[View]]]:
        """For each patch of a block, its 4x4 inputs or 2x2 outputs. Those past the edge are `outside`."""
        shape, offsets, size, width = (
            (self.before, self.offsets, 4, self.inputs) if is_input else (self.after, (0, 0), 2, self.outputs)
        )
        for number in code.loop(self.block):
            rest, column = code.divided(code.shifted(number, block, self.block), self.grid[2])
            image, row = code.divided(rest, self.grid[1])
            is_real, image = code.within(image, self.images)
            start = code.moved(array, image, math.prod(shape) * width)
            rows, columns = (
                [code.within(code.shifted(constant(offset + i), index, 2), length) for i in range(size)]
                for index, offset, length in zip((row, column), offsets, shape)
            )
            places = [
                (
                    code.both(is_real, has_row, has_column),
                    code.moved(code.moved(start, i, shape[1] * width), j, width),
                )
                for (has_row, i), (has_column, j) in itertools.product(rows, columns)
            ]
            yield number, [code.either(is_inside, place, outside, width) for is_inside, place in places]

    def _to_planes(
        self, code: Code, block: Index, array: View, zeros: View, planes: View, is_input: bool
    ) -> None:
        matrix, width, plane = (
            (_B, self.inputs, self.planes[0]) if is_input else (_A.T, self.outputs, self.planes[1])
        )
        for number, places in self._patches(code, block, array, zeros, is_input):
            for start, count in code.tiles(width, code.lanes):
                square = [code.load(code.moved(place, start), 0, count) for place in places]
                here = code.moved(code.moved(planes, number, width), start)
                for i, vector in enumerate(_transformed(code, matrix, square)):
                    code.store(vector, here, i * plane, count)

    @property
    def _for_weights(self) -> np.ndarray:
        return _G[:, ::-1] if self.flipped else _G


@dataclasses.dataclass(frozen=True)
class WinogradForward(Winograd):
    activation: Callable[..., Any] | None

    @functools.cached_property
    def product(self) -> Contraction:
        planes = Axis("plane", _PLANES, (self.planes[1], self.planes[0], self.inputs * self.outputs, 0))
        return in_strips(self.host, self.block, self.inputs, self.outputs, outer=(planes,))

    def run(self, x: jax.Array, weight: jax.Array, *bias: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        weights = _Weights(self.host, self.parts if self.inputs * self.outputs > CACHED // 16 else 1, self)
        [planes] = weights.call([weight], [(_PLANES, self.inputs, self.outputs)])
        return self.call([x, planes, *bias], [shape, *self.scratch()])[0]

    def write(self, code: Code) -> None:
        (x, weights, *bias), (inputs, outputs, zeros, waste) = code.inputs, self._own(code)
        code.clear(zeros, self.inputs)
        for block in code.loop(self.blocks, shared=True):
            self._to_planes(code, block, x, zeros, inputs, is_input=True)
            ahead = self._ahead(code, block, x, 1), self._ahead(code, block, code.outputs[0], 0)
            self.product.write_on(code, outputs, [inputs, weights], ahead=ahead)
            for number, places in self._patches(code, block, code.outputs[0], waste, is_input=False):
                for start, count in code.tiles(self.outputs, code.lanes):
                    here = code.moved(code.moved(outputs, number, self.outputs), start)
                    square = [code.load(here, i * self.planes[1], count) for i in range(_PLANES)]
                    shift = code.load(code.moved(bias[0], start), 0, count) if bias else None
                    for place, vector in zip(places, _transformed(code, _A, square)):
                        code.store(
                            finish(code, vector, shift, self.activation), code.moved(place, start), 0, count
                        )


@dataclasses.dataclass(frozen=True)
class _Weights(Kernel):
    """From `(3, 3, inputs, outputs)` to the planes that the product reads."""

    of: WinogradForward

    def write(self, code: Code) -> None:
        inputs, outputs, width = self.of.inputs, self.of.outputs, self.of.product.tile.columns.size
        for row in code.loop(inputs, shared=True):
            for strip in code.loop(outputs // width):
                for start, count in code.tiles(width, code.lanes):
                    source = code.moved(
                        code.moved(code.moved(code.inputs[0], row, outputs), strip, width), start
                    )
                    result = code.moved(
                        code.moved(code.moved(code.outputs[0], row, width), strip, inputs * width), start
                    )
                    square = [code.load(source, i * inputs * outputs, count) for i in range(9)]
                    for i, vector in enumerate(_transformed(code, self.of._for_weights, square)):
                        code.store(vector, result, i * inputs * outputs, count)


@dataclasses.dataclass(frozen=True)
class WinogradWeightGradient(Winograd):
    """`G' sum(B d B' * A' dy A) G`. Each part keeps its own sum, in one more output."""

    @property
    def block(self) -> int:
        return self._block(_FEWEST_SUMMED)

    @functools.cached_property
    def product(self) -> Contraction:
        axes = (
            Axis("plane", _PLANES, (self.inputs * self.outputs, self.planes[0], self.planes[1], 0)),
            Axis("input", self.inputs, (self.outputs, 1, 0, 0)),
            Axis("patch", self.block, (0, self.inputs, self.outputs, 0)),
            Axis("output", self.outputs, (1, 0, 1, 0)),
        )
        return in_cache(self.host, axes, rows=axes[1])

    def run(self, x: jax.Array, dy: jax.Array, *, shape: tuple[int, ...]) -> jax.Array:
        return self.call(
            [x, dy], [shape, *self.scratch(), (self.parts, _PLANES * self.inputs * self.outputs)]
        )[0]

    def write(self, code: Code) -> None:
        inputs, outputs, zeros, _, sums = self._own(code)
        code.clear(zeros, max(self.inputs, self.outputs))
        code.clear(sums, _PLANES * self.inputs * self.outputs)
        for block in code.loop(self.blocks, shared=True):
            self._to_planes(code, block, code.inputs[0], zeros, inputs, is_input=True)
            self._to_planes(code, block, code.inputs[1], zeros, outputs, is_input=False)
            ahead = [self._ahead(code, block, images, 1) for images in code.inputs]
            self.product.write_on(code, sums, [inputs, outputs], adds=True, ahead=ahead)

    def close(self, code: Code) -> None:
        size = self.inputs * self.outputs
        for start, count in code.tiles(size, code.lanes):
            sums, result = code.moved(code.outputs[-1], start), code.moved(code.outputs[0], start)
            loaded = [code.load(sums, i * size, count) for i in range(self.parts * _PLANES)]
            square = [functools.reduce(code.add, loaded[plane::_PLANES]) for plane in range(_PLANES)]
            for i, vector in enumerate(_transformed(code, self._for_weights.T, square)):
                code.store(vector, result, i * size, count)


def for_product(
    target: Target,
    images: int,
    slides: Sequence[Slide],
    inputs: int,
    outputs: int,
    is_weight: bool,
    activation: Any,
) -> Any:
    """The kernel for a convolution's product that has these slides, if it is 3x3 with no stride or gaps."""
    form = lambda s: (s.results if is_weight else s.terms, abs(s.per_result), abs(s.per_term), s.divisor)
    if list(map(form, slides)) != [(3, 1, 1, 1)] * 2:
        return None
    flipped = min(slides[0].per_result, slides[0].per_term) < 0
    before, after, offsets = zip(
        *((s.length, s.terms if is_weight else s.results, s.offset - 2 * flipped) for s in slides)
    )
    settings = images, before, after, offsets, flipped, inputs, outputs
    kind: Any = (
        WinogradWeightGradient if is_weight else functools.partial(WinogradForward, activation=activation)
    )
    alone = kind(target.host, 1, *settings)
    patches = math.prod(alone.grid)
    # The parts' own sums of a weight's gradient should take no more memory than the images do.
    most = (
        min(patches, max(2, patches * (inputs + outputs) // (4 * inputs * outputs))) if is_weight else patches
    )
    return kind(target.host, target.parts_for(alone.cycles, most), *settings)
