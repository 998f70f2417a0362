"""Weights by class: from the `class_weights` argument to a weight for each target."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import losses
from ..descriptions import Description
from ..layers.padded import aligned

BINARY_LOSSES = (losses.binarycrossentropy, losses.logitbinarycrossentropy, losses.binary_focal_loss)


class ClassWeights(Description):
    """`form` says how targets name their classes: as "index", "one_hot", or "binary" in each column."""

    table: tuple[float, ...]
    form: str

    def __call__(self, y: jax.Array) -> jax.Array:
        return jnp.tensordot(_shares(y, self.form, len(self.table)), jnp.array(self.table, jnp.float32), 1)


def _shares(y: Any, form: str, count: int) -> jax.Array:
    """How much of each target belongs to each class, on a last axis."""
    if form == "index":
        return jax.nn.one_hot(jnp.asarray(y, jnp.int32), count, dtype=jnp.float32)
    y = jnp.nan_to_num(jnp.asarray(y, jnp.float32))
    return y if form == "one_hot" else jnp.stack([1 - y, y], -1)


def class_weights_for(given: Any, loss: Any, output: Any, y: Any, all_data: Any) -> ClassWeights:
    """`output` and `y` show a batch's shapes. `all_data` is the whole training set, if it is at hand."""
    if loss in BINARY_LOSSES or output.shape[-1] == 1:
        form, count = "binary", 2
    else:
        form, count = "one_hot" if y.ndim == output.ndim else "index", output.shape[-1]
    if isinstance(given, str):
        if given != "balanced" or all_data is None:
            raise ValueError('class_weights is one number a class or, for arrays and DataLoaders, "balanced"')
        sizes = _class_sizes(form, count, *all_data[1:])
        given = sizes.sum() / (count * np.maximum(sizes, 1))
    elif isinstance(given, Mapping):
        if unknown := [label for label in given if label not in range(count)]:
            raise ValueError(
                f"class_weights names the class {unknown[0]!r}, but they go from 0 to {count - 1}"
            )
        given = [given.get(label, 1.0) for label in range(count)]
    weights = np.asarray(given, float)
    if weights.shape != (count,) or not np.all(np.isfinite(weights) & (weights >= 0)):
        raise ValueError(f"class_weights must be {count} numbers, none negative, but is {weights.tolist()}")
    return ClassWeights(tuple(weights.tolist()), form)


def _class_sizes(form: str, count: int, y: Any, weights: Any = None) -> np.ndarray:
    y = np.asarray(y)
    counted = y if weights is None else y[np.broadcast_to(aligned(np.asarray(weights) != 0, y), y.shape)]
    if form == "index":
        return np.bincount(counted.ravel().astype(int), minlength=count)[:count]
    if form == "binary":
        return np.array([counted.size - counted.sum(dtype=float), counted.sum(dtype=float)])
    return counted.reshape(-1, count).sum(0, dtype=float)
