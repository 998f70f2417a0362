"""Pools and their gradients, on `(N, *space, C)`. All four visit each place of each window."""

import dataclasses
import math
from collections.abc import Iterator

from .axes import Slide
from .calls import Kernel
from .code import ZERO, Code, Index, View, constant

# A window of no more places than this is written out, where none is cut short by padding.
_WRITTEN_OUT = 16


@dataclasses.dataclass(frozen=True)
class Pool(Kernel):
    """A maximum comes with its winner: its place in space, counted as in a flat array, as a float."""

    images: int
    slides: tuple[Slide, ...]
    channels: int
    is_maximum: bool

    def _images(self, code: Code, large: View, *small: View) -> Iterator[list[View]]:
        for image in code.loop(self.images, shared=True):
            yield [code.moved(view, image, view.size // self.images) for view in (large, *small)]

    def _windows(
        self, code: Code, large: View, *small: View
    ) -> Iterator[tuple[list[Index], int, list[View]]]:
        """Each vector of results: its window, its number of lanes, and the arrays at its channel."""

        def nested(window: list[Index], place: Index) -> Iterator[tuple[list[Index], Index]]:
            if len(window) == len(self.slides):
                yield window, place
                return
            for result in code.loop(count := self.slides[len(window)].results):
                yield from nested([*window, result], code.shifted(result, place, count))

        for window, place in nested([], constant(0)):
            for channel, count in code.tiles(self.channels, code.lanes):
                here = [code.moved(view, place, self.channels) for view in small]
                yield window, count, [code.moved(view, channel) for view in (large, *here)]

    def _places(self, code: Code, window: list[Index]) -> Iterator[Index]:
        """The places that a window covers, with the first axis fastest."""
        is_short = math.prod(slide.terms for slide in self.slides) <= _WRITTEN_OUT

        def nested(axis: int, start: Index, stride: int) -> Iterator[Index]:
            if axis < 0:
                yield start
                return
            slide = self.slides[axis]
            if is_short and (slide.table[0] == slide.terms).all():
                firsts = (constant(slide.offset + term * slide.per_term) for term in range(slide.terms))
                places = (code.shifted(first, window[axis], slide.per_result) for first in firsts)
            else:
                places = (place for _, place in slide.walk(code, window[axis]))
            for place in places:
                yield from nested(axis - 1, code.shifted(start, place, stride), stride * slide.length)

        return nested(len(self.slides) - 1, constant(0), 1)

    def _label(self, code: Code, place: Index) -> str:
        return code.splat(code.value(f"sitofp i64 {place.name} to float"))

    def write(self, code: Code) -> None:
        for image in self._images(code, *code.inputs, *code.outputs):
            for window, count, (x, *results) in self._windows(code, *image):
                best, winner = (
                    code.variable(code.number(-math.inf) if self.is_maximum else ZERO),
                    code.variable(ZERO),
                )
                for place in self._places(code, window):
                    value = code.load(code.moved(x, place, self.channels), 0, count)
                    if self.is_maximum:
                        # The places come last first, so on a tie the first wins. A NaN wins, and stays.
                        is_no_less, is_nan = (
                            code.binary("fcmp oge", value, best.get()),
                            code.binary("fcmp uno", value, value),
                        )
                        wins = code.value(f"or {code.flags} {is_no_less}, {is_nan}")
                        winner.set(code.select(wins, self._label(code, place), winner.get()))
                    best.set(
                        code.select(wins, value, best.get())
                        if self.is_maximum
                        else code.add(best.get(), value)
                    )
                for view, value in zip(
                    results, (best.get() if self.is_maximum else self._share(code, best.get()), winner.get())
                ):
                    code.store(value, view, 0, count)

    def _share(self, code: Code, value: str) -> str:
        return code.binary("fdiv", value, code.number(math.prod(slide.terms for slide in self.slides)))


@dataclasses.dataclass(frozen=True)
class PoolGradient(Pool):
    """From the result's gradient, and for a maximum its winners, to the input's."""

    def write(self, code: Code) -> None:
        overlap = any(slide.per_result < slide.terms and slide.results > 1 for slide in self.slides)
        cover = not overlap and all(slide.table[0].sum() == slide.length for slide in self.slides)
        for image in self._images(code, *code.outputs, *code.inputs):
            if not cover:
                code.clear(image[0], image[0].size // self.images)
            for window, count, (dx, *given) in self._windows(code, *image):
                dy, *winner = (code.load(view, 0, count) for view in given)
                dy = dy if self.is_maximum else self._share(code, dy)
                for place in self._places(code, window):
                    here, value = code.moved(dx, place, self.channels), dy
                    if self.is_maximum:
                        value = code.select(
                            code.binary("fcmp oeq", winner[0], self._label(code, place)), dy, ZERO
                        )
                    code.store(
                        code.add(value, code.load(here, 0, count)) if overlap else value, here, 0, count
                    )
