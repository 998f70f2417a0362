"""A benchmark's model as plain layers, chains and branches, from which each library builds its own."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jaxflux as jf

Shape = tuple[int, ...]


class Part(NamedTuple):
    """A layer without inner ones: its number, its place in the parameters, and one sample's shapes."""

    number: int
    path: tuple[int, ...]
    layer: Any
    before: Shape
    after: Shape


def build(
    model: jf.Chain,
    sample: Shape,
    leaf: Callable[[Part], Any],
    chain: Callable[[list[Any]], Any],
    branches: Callable[[Any, list[Any]], Any],
) -> Any:
    """The model in other terms: `branches(connection, inner)` stands for each `Parallel`."""
    numbers = itertools.count()

    def visit(layer: Any, path: tuple[int, ...], before: Shape) -> Any:
        if isinstance(layer, jf.Parallel):
            inner = [visit(branch, (*path, i), before) for i, branch in enumerate(layer.layers)]
            return branches(layer.connection, inner)
        if not isinstance(layer, jf.Chain):
            return leaf(Part(next(numbers), path, layer, before, _after(layer, before)))
        shapes = itertools.accumulate(layer, lambda shape, inner: _after(inner, shape), initial=before)
        return chain([visit(inner, (*path, i), shape) for i, (inner, shape) in enumerate(zip(layer, shapes))])

    return visit(model, (), sample)


@functools.cache
def parts_of(model: jf.Chain, sample: Shape) -> list[Part]:
    flat = lambda lists: list(itertools.chain(*lists))
    return build(model, sample, lambda part: [part], flat, lambda _, inner: flat(inner))


def forward(model: jf.Chain, sample: Shape, apply: Callable[[Part, Any], Any], x: Any, join: Any) -> Any:
    """The output, where `apply(part, x)` gives each layer's, and `join(*maps)` joins channels."""
    leaf = lambda part: functools.partial(apply, part)
    chain = lambda inner: lambda x: functools.reduce(lambda x, f: f(x), inner, x)

    def branches(connection: Any, inner: list[Any]) -> Any:
        combine = join if connection is jf.vcat else lambda a, b: a + b
        return lambda x: combine(*(f(x) for f in inner))

    return build(model, sample, leaf, chain, branches)(x)


@functools.cache
def _after(layer: Any, before: Shape) -> Shape:
    return jf.outputsize(layer, (2, *before))[1:]
