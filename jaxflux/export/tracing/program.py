"""From a model, its parameters and an example to the graph of its inference on one sample."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...arrays import Tree, as_array, check_precision, is_float, map_arrays, signature
from ...columns.records import Names
from ...kernels import tuned_for_cpu
from ...layers.calling import compute_dtype, inlined, placeholder
from ...layers.frames import Route, readers_of
from ...layers.nesting import as_layer, layers_in
from ...layers.padded import Padded
from ...results import as_one, names_in, params_of
from ...traces.graph import trace
from ...traces.rows import COMBINES, obstacles
from ..graph.evaluation import Evaluator
from ..graph.nodes import ExportError, Graph, Node, Place, Shape, describe
from .lowering import Lowering, new_input

# The size of the batch on which a model shows that it treats each sample by itself.
BATCH = 3
Values = dict[Place | int, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Trace:
    """A graph, and the last value that each layer computes in it."""

    graph: Graph
    layers: dict[Place, Node]
    output_routes: Sequence[Route] = ()


class Program:
    """A model's inference. `graph` computes a batch of one; floats in it are of the type `real`."""

    def __init__(self, model: Any, params: Tree, example: Any) -> None:
        model, params = as_one(model, params)
        self.model, known = as_layer(model), names_in(params) or Names()
        self.names = known._with_fields(outputs=self.model._output_columns or known.outputs)
        example = self.model._by_name(example, known)
        self._params = _checked(params)
        given = map_arrays(_as_example, example)
        example = self.model.convert(given, compute_dtype(self._params))
        shapes = [x.shape for x in jax.tree.leaves(example)]
        if len({shape[:1] for shape in shapes}) != 1 or not shapes[0]:
            raise ExportError(
                f"the example for {type(self.model).__name__} must be a batch of samples of one shape, "
                f"or a tuple of such batches of one length, but its shapes are {shapes}"
            )
        self.given_dtypes = [x.dtype for x in jax.tree.leaves(map_arrays(as_array, given))]
        self.is_padded = any(map(_is_padded, jax.tree.leaves(example, is_leaf=_is_padded)))
        self._arrays, self._structure = jax.tree.flatten(example)
        self.input_routes = [route for route, _ in jax.tree.leaves_with_path(example)]
        self.input_columns = dict(known.by_entry)
        for route, reader in readers_of(self.model, example).items():
            # Only the run has the ranges of the training data.
            if [c.name for c in reader._columns] != [c.name for c in known.by_entry.get(route, ())]:
                self.input_columns[route] = reader._columns
        self._arrays = [_at_least_float32(x) for x in self._arrays]
        floats = [x for x in jax.tree.leaves((self._params, self._arrays)) if is_float(x)]
        self.real = np.result_type(np.float32, *(x.dtype for x in floats))
        self.sample_shapes = [x.shape[1:] for x in self._arrays]
        self.sample = self.trace([(1, *shape) for shape in self.sample_shapes])
        self.graph = self.sample.graph
        self.output_shapes = self._check_samples_are_independent()

    def trace(self, shapes: Sequence[Shape], lowering: Lowering | None = None) -> Trace:
        """The graph for inputs of these shapes."""

        def inference(*arrays: jax.Array) -> Any:
            return self.model(self._params, jax.tree.unflatten(self._structure, arrays))

        inputs = [jax.ShapeDtypeStruct(shape, x.dtype) for shape, x in zip(shapes, self._arrays)]
        try:
            with inlined(), tuned_for_cpu(False):
                # `lojax` has JAX's compound operations written out in plain ones.
                program = (traced := jax.jit(inference).trace(*inputs)).lojax.jaxpr
        except (TypeError, ValueError) as error:
            error.add_note(
                f"while exporting for inputs of shapes {list(shapes)}. "
                "The example must be a batch: for a single sample x, pass x[None]"
            )
            raise
        lowering, nodes = lowering or Lowering(), tuple(map(new_input, inputs))
        routes = [route for route, _ in jax.tree.leaves_with_path(traced.out_info)]
        return Trace(Graph(nodes, tuple(lowering.run(program, nodes))), lowering.layers, routes)

    def probes(self, shapes: Sequence[Shape]) -> Iterator[list[np.ndarray]]:
        """Batches of random inputs, in float64 so that rounding can't pass for a difference.

        A batch's first sample is positive, which suits a logarithm; the others have both signs. Classes and
        flags can agree by chance, so a model that gives them gets more batches.
        """
        random = np.random.default_rng(0)

        def probe(shape: Shape, example: np.ndarray) -> np.ndarray:
            if is_float(example):
                values = np.concatenate([random.random((1, *shape[1:])), random.normal(size=shape)[1:]])
                for place, column in enumerate(self.model._columns):
                    # Any other value would give NaN, in which no difference shows.
                    values[..., place] = (
                        random.choice(column.codes, shape[:-1]) if column.codes else values[..., place]
                    )
                return values
            low, high = int(example.min(initial=1)), int(example.max(initial=1))
            return random.integers(min(low, high - 1), high + 1, shape).astype(example.dtype)

        for _ in range(1 if all(y.kind == "float" for y in self.graph.outputs) else 12):
            yield [probe(shape, example) for shape, example in zip(shapes, self._arrays)]

    def _combining_layer(self) -> str | None:
        """A layer that makes one value of several samples, though the probes' values may not show it."""
        sizes, x = (BATCH + 2, BATCH), signature(jax.tree.unflatten(self._structure, self._arrays))
        with inlined():
            whole, part = [
                trace(lambda x: self.model(self._params, x), x.abstract(rows))[0] for rows in sizes
            ]
        found = (obstacle for obstacle in obstacles(whole, part, sizes) if obstacle.kind == COMBINES)
        return next((describe(layers_in(obstacle.scopes)) for obstacle in found), None)

    def _check_samples_are_independent(self) -> list[Shape]:
        """Gives the shapes of one sample's outputs."""
        shapes = [(BATCH, *shape) for shape in self.sample_shapes]
        batch = self.trace(shapes)
        for inputs in self.probes(shapes):
            singles = [values_in(self.sample, [x[i : i + 1] for x in inputs]) for i in range(BATCH)]
            expected = {key: np.stack([values[key] for values in singles]) for key in singles[0]}
            if layer := first_difference(values_in(batch, inputs), expected) or self._combining_layer():
                raise ExportError(
                    f"{layer} mixes the samples of a batch, or doesn't keep them on the first axis, "
                    "so it can't be exported as a function of one sample"
                )
        return [y.shape[1:] if y.shape[:1] == (BATCH,) else (y.size // BATCH,) for y in batch.graph.outputs]


def values_in(trace: Trace, inputs: Sequence[np.ndarray]) -> Values:
    """The value of each layer, under its place, and of each output, under its position."""
    nodes: dict[Any, Node] = {**trace.layers, **dict(enumerate(trace.graph.outputs))}  # type: ignore[dict-item]
    return dict(zip(nodes, Evaluator().run(Graph(trace.graph.inputs, tuple(nodes.values())), inputs)))


def _agree(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether the same numbers come in the same order, whatever the shapes."""
    a, b = a.ravel().astype(float), b.ravel().astype(float)
    scale = np.abs(a[np.isfinite(a)]).max(initial=0)
    return a.size == b.size and np.allclose(a, b, rtol=1e-5, atol=1e-6 * scale, equal_nan=True)


def first_difference(a: Values, b: Values) -> str | None:
    """None where the outputs agree, and otherwise the first layer whose values don't."""
    wrong = [key for key in a if key in b and not _agree(a[key], b[key])]
    if not any(isinstance(key, int) for key in wrong):
        return None
    return describe(next((key for key in wrong if not isinstance(key, int)), ()))


def total_size(nodes: Sequence[Node]) -> int:
    return sum(node.size for node in nodes)


def _is_padded(x: Any) -> bool:
    return isinstance(x, Padded)


def _as_example(x: Any) -> Any:
    """A few samples are enough to show the range of an input's integers."""
    if isinstance(x, jax.ShapeDtypeStruct):
        x = placeholder(x)
    if isinstance(x, list):
        return x
    x = as_array(x)
    return np.asarray(x[:1000] if x.ndim else x)


def _at_least_float32(x: Any) -> np.ndarray:
    dtype = jnp.promote_types(x.dtype, np.float32) if is_float(x) else x.dtype
    return np.asarray(x, jax.dtypes.canonicalize_dtype(dtype))


def _checked(params: Tree) -> Tree:
    """The parameters on the host, with short floats widened, which keeps their values."""
    check_precision(params := params_of(params))

    def check(path: Any, leaf: Any) -> Any:
        array = _at_least_float32(np.asarray(leaf))
        if not np.isfinite(array).all():
            raise ExportError(
                f"params{jax.tree_util.keystr(path)} holds {array[~np.isfinite(array)][0]}; "
                "only finite weights can be exported. Did the training diverge?"
            )
        return jnp.asarray(array)

    return jax.tree.map_with_path(check, params)
