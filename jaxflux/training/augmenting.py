"""`augment=`: functions that change each batch inside the loop, before the step sees it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..arrays import Signature, Tree, as_array, count_rows, map_arrays, signature, to_dtype
from ..data.pairs import Pairs
from ..descriptions import Description, is_builtin
from ..layers.calling import full_precision, placeholder
from ..layers.facts import Output
from ..traces.formulas import formula_of
from ..traces.graph import trace

# Layers and slices fold small numbers into the step's key, so this one gives draws apart from theirs.
_STREAM = np.uint32(2**32 - 1)


class Augment(Description, builtin=True):
    """The functions in turn, each with a key of its own."""

    functions: tuple[Callable[[Any, jax.Array], Any], ...]

    def __call__(self, batch: Any, key: jax.Array) -> Any:
        for number, function in enumerate(self.functions):
            with full_precision():
                new = function(batch, jax.random.fold_in(key, _STREAM - np.uint32(number)))
            if new is None:
                raise TypeError("augment must give back the batch to train on, but gave None")
            batch = jax.tree.map(jnp.asarray, tuple(new) if isinstance(new, list) else new)
        return batch

    def shapes(self, batch: Signature) -> Signature:
        if not self.functions:
            return batch
        traced = lambda: trace(lambda batch: self(batch, jax.random.key(0)), batch.abstract())
        try:
            graph, shapes = traced()
        except TypeError as error:
            error.add_note(
                "augment is called as f(batch, key) in the compiled loop, so write it in jax.numpy. Call a "
                "ready-made one first, as in augment=jf.augment.flip()"
            )
            raise
        if not is_builtin(self) and formula_of(graph) != formula_of(traced()[0]):
            raise TypeError(
                "augment does something else each time that it is traced, as with NumPy's random numbers. It "
                "is compiled once, so every step would get the same ones: draw with jax.random, from its key"
            )
        return signature(shapes)

    def example(self, batch: Tree) -> Any:
        """Inputs of the shapes that a model gets for this batch, to size it by."""
        batch = map_arrays(lambda a: to_dtype(as_array(a), None, True), batch)
        return placeholder(self.shapes(signature(batch)).abstract()[0])


class Augmented(Description, builtin=True):
    """`step`, on the batch that `augment` gives."""

    step: Any
    augment: Augment

    def __call__(self, state: Tree, batch: Any, key: jax.Array) -> Tree:
        return self.step(state, self.augment(batch, key), key)


class AugmentedPairs(Pairs):
    """Reads batches as they are stored, and judges the model by the shapes that they have once augmented."""

    def __init__(self, augment: Augment, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._augment, self._shapes = augment, dict[Signature, Signature]()

    def _truth(self, batch: Any, rows: int | None = None) -> tuple[Any, ...]:
        # The targets' type depends on the model's output, and that may depend on the targets as they come.
        self._latest_truth = map_arrays(lambda a: to_dtype(as_array(a), None, True), batch[1:])
        self._latest_truth = super()._truth(batch, rows)
        return self._latest_truth

    def shapes_trained_on(self, batch: Any, rows: int | None = None) -> Signature:
        stored = signature(signature(batch).abstract(rows))
        if stored not in self._shapes:
            shapes = self._augment.shapes(stored)
            if type(new := shapes.abstract()) is not tuple or len(new) not in (2, 3):
                raise TypeError(f"augment must give a batch (x, y) or (x, y, weights), but gave {new}")
            self._shapes[stored] = shapes
        return self._shapes[stored]

    def output(self, x: Any, rows: int | None = None) -> Output:
        truth = signature(self._latest_truth).abstract(rows := rows or signature(x).rows)
        return super().output(self.shapes_trained_on((x, *truth), rows).abstract()[0])

    def trained_on(self, batch: Any) -> Any:
        return self._augment(jax.tree.map(jnp.asarray, batch), jax.random.key(0))

    def sample(self, rows: int) -> Any:
        rows = min(rows, count_rows(self._sample), count_rows(self._latest_truth))
        x, truth = self.model.convert(super().sample(rows), self.dtype), self._latest_truth
        return self.trained_on((x, *jax.tree.map(lambda a: a[:rows], truth)))[0]
