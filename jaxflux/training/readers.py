"""What `train` and `minimize` each make of a batch: its dtypes, and the checks on its values."""

import inspect
from typing import Any

import jax
import numpy as np

from .. import losses
from ..arrays import Tree, as_array, count_rows, is_float, map_arrays
from ..descriptions import is_builtin
from ..layers import Layer
from ..layers.base import compute_dtype, output_example, placeholder, to_dtype
from ..layers.padded import Padded, aligned, cleared, find_padded, without_lengths
from .checks import check_chances, check_classes, check_finite, check_weights
from .class_weights import BINARY_LOSSES
from .logits import unwrap


class AnyBatch:
    """For `minimize`: any tree of arrays."""

    def convert(self, batch: Any) -> Tree:
        return map_arrays(lambda leaf: to_dtype(as_array(leaf), None, True), batch)

    def check(self, batch: Any, name: str) -> None:
        check_finite(batch, name)


class Pairs:
    """For `train`: `(x, y)` or `(x, y, weights)`."""

    def __init__(self, model: Layer, params: Tree, loss: Any = None) -> None:
        self.model, self.params = model, params
        self.loss, self.loss_keywords = unwrap(loss)
        self.dtype = compute_dtype(params)
        self.target_dtype = np.dtype(np.float64 if self.dtype == np.float64 else np.float32)
        self._output: Any = None
        # The first inputs seen, for a look at what the model gives.
        self.inputs: Any = None

    def convert(self, batch: Any) -> Tree:
        if not isinstance(batch, tuple) or len(batch) not in (2, 3):
            found = f"a tuple of {len(batch)}" if isinstance(batch, tuple) else type(batch).__name__
            raise TypeError(f"a batch must be a tuple (x, y) or (x, y, weights), but got {found}")
        x = self.model.convert(batch[0], self.dtype)
        batch = batch[:2] if batch[-1] is None else batch
        y, *weights = map_arrays(as_array, batch[1:])
        count_rows((x, y, weights))
        self.inputs = x if self.inputs is None else self.inputs
        # A loss of the user's may index with its integers; ours need them only as classes.
        y = jax.tree.map(
            lambda a: to_dtype(
                a, self.target_dtype, a.dtype != bool and not is_float(a) and self._keeps_integers(a)
            ),
            y,
        )
        if (mask := self._real_targets(x, y)) is not None:
            given = weights[0] if weights else mask
            weights = [aligned(given, mask) * aligned(mask, given)]
        return x, y, *(to_dtype(w, self.target_dtype, False) for w in weights)

    def check(self, batch: Any, name: str) -> None:
        x, y, weights = (*batch, None)[:3]
        if weights is not None:
            check_weights(weights, f"the weights of {name}")
        check_finite(cleared(x).x if isinstance(x, Padded) else x, f"the inputs of {name}")
        check_finite(y, f"the targets of {name}", weights)
        if not hasattr(y, "dtype"):
            return
        if self.holds_classes(y):
            count = self.output.shape[self.loss_keywords.get("axis", -1)]
            check_classes(y, count, f"the targets of {name}", weights)
        elif self.loss in BINARY_LOSSES:
            check_chances(y, f"the targets of {name}", weights)

    @property
    def output(self) -> Any:
        """Zeros shaped like the model's output."""
        return without_lengths(self._output_with_lengths())

    def _real_targets(self, x: Any, y: Any) -> np.ndarray | None:
        """The mask of `Padded` input where each step has a target, so that the padding never counts."""
        if (padded := find_padded(x)) is None or not isinstance(self._output_with_lengths(), Padded):
            return None
        if self.loss is losses.ctc_loss:
            raise ValueError(
                "ctc_loss would count the padding as frames: train with jf.minimize, "
                "and pass it lengths=x.lengths in the objective"
            )
        if getattr(y, "shape", ())[:2] != padded.x.shape[:2]:
            return None
        if callable(self.loss) and "weights" not in inspect.signature(self.loss).parameters:
            raise TypeError(
                "the loss would count the padding of the Padded sequences. Give it a parameter `weights`, "
                "which gets their mask: lambda a, b, weights: jf.mse(a, b, weights=weights)"
            )
        return np.asarray(padded.mask)

    def _output_with_lengths(self) -> Any:
        if self._output is None:
            self._output = output_example(self.model, self.params, placeholder(self.inputs))
        return self._output

    def holds_classes(self, y: Any) -> bool:
        return self.loss in losses.CLASS_LOSSES and y.ndim == np.ndim(self.output) - 1

    def _keeps_integers(self, y: Any) -> bool:
        own = self.loss is not None and is_builtin(self.loss) and self.loss is not losses.ctc_loss
        return not own or self.holds_classes(y)
