"""What a batch `(x, y)` or `(x, y, weights)` means for a model and a loss: its dtypes and its checks."""

import operator
from typing import Any

import jax
import numpy as np

from ..arrays import (
    Signature,
    Tree,
    as_array,
    as_weights,
    count_rows,
    is_float,
    map_arrays,
    signature,
    to_dtype,
    wide_dtype,
)
from ..columns.records import Names
from ..descriptions import parameters_of
from ..layers import Layer
from ..layers.calling import compute_dtype
from ..layers.facts import Output, output_of
from ..layers.padded import Padded, aligned, all_padded, cleared
from ..losses.matching import check_squashing
from ..losses.traits import CLASSES, SEQUENCES, VALUES, LossTraits, declared, traits_of
from ..runtime.hosts import hosts_of, whole_on_host
from .batches import as_parts, is_plain, whole_batches
from .checks import check_finite, check_labels, check_weights
from .loader import DataLoader
from .masks import output_masks
from .naming import in_order, names_of, with_ranges_of

# So many rows show what a model gives, where its trace doesn't.
_SAMPLE_ROWS = 16


class Pairs:
    """Reads batches. Of one that stands for a whole data set, the model takes so many `rows` at a time."""

    def __init__(self, model: Layer, params: Tree, loss: Any = None, names: Names | None = None) -> None:
        self.model, self.params, self.loss, self.names = model, params, loss, names
        self._learns_names = False
        self.shapes, self.dtype = signature(params), wide_dtype(compute_dtype(params))
        # The first inputs seen, for a look at what the model gives.
        self._sample: Any = None
        self._outputs: dict[Signature, Output] = {}
        self._traits = traits if (traits := declared(loss)).function else None

    def learn_names(self, data: Any) -> Any:
        """Takes the names of the training data, where it has none. Gives that data in their order."""
        self._learns_names = True
        if not (is_plain(data, DataLoader) or isinstance(data, tuple)):
            return data
        [batch] = whole_batches(data)
        ordered = self._in_order(batch)
        if self.names is not None:
            self.names = with_ranges_of(self.names, ordered)
        if not isinstance(data, DataLoader):
            return ordered
        return data if all(map(operator.is_, ordered, data.data)) else data.holding(ordered)

    def _in_order(self, batch: Any) -> tuple[Any, ...]:
        batch = as_parts(batch)
        if self._learns_names:
            self.names, self._learns_names = names_of(self.model, batch, self.names), False
        return in_order(self.model, self.names, batch)

    def convert(self, batch: Any, rows: int | None = None) -> Tree:
        """The batch as arrays of the dtypes that training takes."""
        batch = self._in_order(batch)
        x = self.model.convert(batch[0], self.dtype)
        return x, *self._truth((x, *batch[1:]), rows)

    def ready(self, batch: Any, rows: int | None = None) -> Tree:
        """`convert`, but for inputs that are arrays, since a copy of them all might not fit."""
        x = (batch := self._in_order(batch))[0]
        holds_lists = any(map(_is_list, jax.tree.leaves(x, is_leaf=_is_list)))
        x = self.model.convert(x, self.dtype) if holds_lists else map_arrays(as_array, x)
        return x, *self._truth((x, *batch[1:]), rows)

    def _truth(self, batch: Any, rows: int | None = None) -> tuple[Any, ...]:
        """`(y,)` or `(y, weights)`, where the padding of sequences has no weight."""
        x, y, *weights = as_parts(batch)
        mask = cleared(y).mask if isinstance(y, Padded) else None
        y, *weights = map_arrays(as_array, (y if mask is None else y.x, *weights))
        count_rows((x, y, weights))
        self._sample = x if self._sample is None else self._sample
        # A loss of the user's may index with its integers; ours need them only as classes.
        keeps = lambda a: a.dtype != bool and not is_float(a) and self._keeps_integers(x, a, rows)
        y = jax.tree.map(lambda a: to_dtype(a, self.dtype, keeps(a)), y)
        if (mask := self._real_steps(x, y, mask, rows)) is not None:
            given = weights[0] if weights else mask
            weights = [aligned(given, mask) * aligned(mask, given)]
        if weights and declared(self.loss).function is None:
            y = jax.tree.map(lambda a: _without_gaps(a, weights[0]), y)
        return y, *(as_weights(w, self.dtype) for w in weights)

    def check(self, batch: Any, name: str, rows: int | None = None) -> None:
        """Refuses bad values by their row, in a batch that is converted or `ready`."""
        x, y, weights = (*batch, None)[:3]
        if weights is not None:
            check_weights(weights, f"the weights of {name}")
        check_finite(
            cleared(x).x if isinstance(x, Padded) else x,
            f"the inputs of {name}",
            gaps=bool(self.model._fills_gaps),
            columns=self.names.by_entry.get((), ()) if self.names else (),
        )
        check_finite(y, f"the targets of {name}", weights)
        if self.loss is not None and hasattr(y, "dtype"):
            traits = self.traits(batch, rows)
            by_shape = traits.labels in (CLASSES, SEQUENCES)
            shape = getattr(self.output(x, rows).shapes, "shape", ()) if by_shape else ()
            check_labels(y, traits, shape, f"the targets of {name}", weights)

    def traits(self, batch: Any, rows: int | None = None) -> LossTraits:
        """Those of the loss. A function of the user's shows them on the first batch."""
        if self._traits is None:
            self._traits = traits_of(self.loss, self.arguments(batch, rows))
        return self._traits

    def check_squashing(self, x: Any, loss: LossTraits) -> None:
        def sample() -> Any:
            with hosts_of(self.params).in_step("a look at the model's outputs"):
                return jax.tree.map(whole_on_host, self.model(self.params, self.sample(_SAMPLE_ROWS)))

        if loss.takes not in (None, VALUES) and hasattr((output := self.output(x)).shapes, "shape"):
            check_squashing(output.ending, loss, sample)

    def sample(self, rows: int) -> Any:
        return jax.tree.map(lambda a: a[:rows], self._sample)

    def trained_on(self, batch: Any) -> Any:
        """A batch such as the model and the loss get for this one."""
        return batch

    def shapes_trained_on(self, batch: Any, rows: int | None = None) -> Signature:
        return signature(batch) if rows is None else signature(signature(batch).abstract(rows))

    def output(self, x: Any, rows: int | None = None) -> Output:
        shapes = signature(x) if rows is None else signature(signature(x).abstract(rows))
        if shapes not in self._outputs:
            self._outputs[shapes] = output_of(self.model, self.shapes, shapes)
        return self._outputs[shapes]

    def arguments(self, batch: Any, rows: int | None = None) -> Signature:
        """What the loss gets for this batch: `(output, y)` or `(output, y, weights)`."""
        return signature(
            (self.output(batch[0], rows).shapes, *self.shapes_trained_on(batch, rows).abstract()[1:])
        )

    def _keeps_integers(self, x: Any, y: Any, rows: int | None) -> bool:
        traits = declared(self.loss)
        if traits.labels is CLASSES:
            return y.ndim < np.ndim(self.output(x, rows).shapes)
        return traits.function is None or traits.labels is SEQUENCES

    def _real_steps(self, x: Any, y: Any, mask: Any, rows: int | None) -> np.ndarray | None:
        """The mask of the output's steps, where each has a target. `mask` is that of `Padded` targets."""
        if mask is None and all_padded(x):
            masks = output_masks(self.model, self.params, x, self.output(x, rows))
            if masks and declared(self.loss).labels is SEQUENCES:
                raise ValueError(
                    "ctc_loss would count the padding as frames: train with jf.minimize, "
                    "and pass it lengths=x.lengths in the objective"
                )
            masks = [one for one in masks if any(a.shape[:2] == one.shape for a in jax.tree.leaves(y))]
            if not all(np.array_equal(one, masks[0]) for one in masks):
                raise ValueError(
                    "the model's outputs have different lengths, and no one mask keeps all their padding "
                    "out of "
                    "the loss: give the targets as jf.Padded, or train with jf.minimize"
                )
            mask = masks[0] if masks else None
        if mask is not None and callable(self.loss) and "weights" not in parameters_of(self.loss):
            raise TypeError(
                "the loss would count the padding of the Padded sequences. Give it a parameter `weights`, "
                "which gets their mask: lambda a, b, weights: jf.mse(a, b, weights=weights)"
            )
        return None if mask is None else np.asarray(mask)


def _without_gaps(y: Any, weights: Any) -> Any:
    """Zeros for gaps in the targets that have no weight. A user's `weights * error` would keep a NaN."""
    if not is_float(y) or weights.shape != y.shape[: weights.ndim] or (finite := np.isfinite(y)).all():
        return y
    return np.where(finite | aligned(np.asarray(weights) != 0, finite), y, y.dtype.type(0))


def _is_list(node: Any) -> bool:
    return isinstance(node, list)
