"""Looking inside a model: shapes, parameter counts and intermediate outputs."""

from collections.abc import Iterator
from typing import Any

import jax

from ..arrays import Tree
from ..trees import trainable
from .base import Layer
from .calling import inlined, placeholder, setting
from .nesting import Container, Place, as_layer, label, recorded_outputs
from .places import Path, layers_along, place_of
from .sizes import describe_place

__all__ = ["activations", "outputsize", "summary"]


def _record(model: Layer, params: Tree, x: Any) -> dict[Place, Any]:
    outputs: dict[Place, Any] = {}
    with setting(recorded_outputs, outputs), inlined():
        outputs[()] = model(params, x)
    return outputs


def output_shapes(model: Layer, params: Tree, x: Any) -> dict[Place, Any]:
    """The shape and dtype of each layer's output, by its place, without computing."""
    places: list[Place] = []

    def record(params: Tree, x: Any) -> list[Any]:
        outputs = _record(model, params, x)
        places.extend(outputs)
        return list(outputs.values())

    shapes = jax.eval_shape(record, params, x)
    return dict(zip(places, shapes))


def activations(model: Layer, params: Tree, x: Any, *paths: Path) -> tuple[Any, ...]:
    """The output of each layer of a `Chain`, in order, or else of the layer at each of the `paths`.

    A path is a name, a position, or a tuple of them that leads into nested layers. A layer that is called
    several times gives its last output.

    >>> model = jf.Chain(jf.Dense(2, 3), jf.Dense(3, 1))
    >>> [y.shape for y in jf.activations(model, model.init(0), np.ones((5, 2)))]
    [(5, 3), (5, 1)]
    >>> nested = jf.Chain(body=model, head=jf.sigmoid)
    >>> [y.shape for y in jf.activations(nested, nested.init(0), np.ones((5, 2)), ("body", 0), "head")]
    [(5, 3), (5, 1)]
    """
    places = [place_of(model, path) for path in paths]
    for place in places:
        for holder in layers_along(model, place)[:-1]:
            if not isinstance(holder, Container):
                raise TypeError(
                    f"the output of {describe_place(place)} is hidden, because {type(holder).__name__} "
                    "calls its layers itself: build it from containers, or as a jf.Composite"
                )
    outputs = _record(model, params, x)
    if not paths:
        return tuple(outputs.get((name,)) for name in model.children()) or (outputs[()],)
    if unused := [place for place in places if place not in outputs]:
        raise ValueError(
            f"{describe_place(unused[0])} has no output to give: in inference the model never calls it, or "
            "only inside a loop or a transformation of JAX's"
        )
    return tuple(outputs[place] for place in places)


def outputsize(model: Any, *shapes: tuple[int, ...], padbatch: bool = False) -> Any:
    """The output's shape for inputs of these shapes, without computing. `padbatch` adds a batch of one.

    >>> jf.outputsize(jf.Chain(jf.flatten, jf.Dense(jf.auto, 10)), (28, 28, 1), padbatch=True)
    (1, 10)
    """
    model = as_layer(model)
    inputs = tuple(jax.ShapeDtypeStruct((1,) * padbatch + tuple(shape), "int32") for shape in shapes)
    x = placeholder(inputs[0] if len(inputs) == 1 else inputs)
    return jax.tree.map(lambda y: y.shape, jax.eval_shape(lambda x: model(model.init(0, x), x), x))


class _Table(str):
    """Text that shows as itself at a prompt."""

    __repr__ = str.__str__


def summary(model: Any, example: Any = None) -> str:
    """A table of the layers with their parameter counts, and their output shapes for the batch `example`.

    >>> jf.summary(jf.Chain(jf.Dense(jf.auto, 3, jf.tanh), jf.Dense(3, 2), jf.softmax), np.ones((64, 2)))
    layer                      output   parameters
    Chain                      (64, 2)          17
      0: Dense(auto, 3, tanh)  (64, 3)           9
      1: Dense(3, 2)           (64, 2)           8
      2: softmax               (64, 2)           0
    17 trainable parameters, 0 running statistics, 68 bytes
    """
    model = as_layer(model)
    x = None if example is None else placeholder(example)
    params = jax.eval_shape(lambda: model.init(0, x))
    outputs = {} if x is None else output_shapes(model, params, x)
    shapes = {place: jax.tree.map(lambda y: y.shape, output) for place, output in outputs.items()}
    rows = [("layer", "output" if shapes else "", "parameters")]
    rows += [(text, str(shapes.get(at, "")), f"{count:,}") for at, text, count in _rows(model, params, ())]
    name_width, shape_width = (max(len(row[column]) for row in rows) for column in (0, 1))
    lines = [f"{name:{name_width}}  {shape:{shape_width}}  {count:>10}" for name, shape, count in rows]
    leaves = jax.tree.leaves(params)
    statistics = sum(leaf.size for leaf in leaves) - _count(params)
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)
    lines.append(
        f"{_count(params):,} trainable parameters, {statistics:,} running statistics, {size:,} bytes"
    )
    return _Table("\n".join(lines))


def _count(params: Tree) -> int:
    return sum(a.size for a, chosen in zip(*map(jax.tree.leaves, (params, trainable(params)))) if chosen)


def _rows(layer: Layer, params: Tree, place: Place) -> Iterator[tuple[Place, str, int]]:
    children = layer.children()
    prefix = f"{'  ' * len(place)}{place[-1]}: " if place else ""
    yield place, prefix + (type(layer._as_written).__name__ if children else label(layer)), _count(params)
    for name, child in children.items():
        yield from _rows(child, params[name], (*place, name))
