"""Compiled inference over any number of rows, in bounded memory."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..arrays import Tree, as_array, count_rows, map_arrays, on_host
from ..data.loader import DataLoader
from ..descriptions import is_builtin
from ..layers import Layer
from ..layers.base import compute_dtype, full_precision, placeholder
from ..layers.nesting import as_layer
from ..layers.padded import find_padded
from .control import check_count
from .feeds import as_batch, is_one_batch
from .placement import Placement
from .programs import program
from .readers import Pairs
from .run import Run
from .slicing import numbers_per_row
from .supervised import measure, name_metrics

# A slice's activations hold about this many numbers: what a cache holds, or what fills an accelerator.
_CPU_NUMBERS, _ACCELERATOR_NUMBERS = 2**20, 2**27
# So few rows are never worth measuring.
_FEW_ROWS = 32


def rows_at_once(model: Layer, params: Tree, x: Any, platform: str) -> int | None:
    """How many rows to run together; None for all, or where the input has no rows to tell apart."""
    arrays = jax.tree.leaves(x)
    lengths = {len(array) if array.ndim else 0 for array in arrays}
    if len(lengths) > 1 or min(lengths) <= _FEW_ROWS:
        return None
    dtype = compute_dtype(params)
    pick = lambda rows: model.convert(jax.tree.map(lambda array: array[rows], x), dtype)
    numbers = numbers_per_row(model, params, pick(slice(1)))
    if numbers is None:
        return None
    rows = max(_FEW_ROWS, (_CPU_NUMBERS if platform == "cpu" else _ACCELERATOR_NUMBERS) // numbers)
    rows, total = 1 << rows.bit_length() - 1, min(lengths)
    may_mix = model.mixes_samples or any(array.ndim == 1 for array in arrays)
    return None if rows >= total or (may_mix and _rows_interact(model, params, pick, total)) else rows


def _rows_interact(model: Layer, params: Tree, pick: Callable[[Any], Any], total: int) -> bool:
    """Whether some rows from all over the data come out differently among other neighbours."""
    rows = np.linspace(0, total - 1, 7).astype(int)
    among, alone = (jax.tree.leaves(model(params, pick(chosen))) for chosen in (rows, rows[2:5]))
    pairs = [
        (np.asarray(a, float)[2:5], np.asarray(b, float), a.dtype.itemsize) for a, b in zip(among, alone)
    ]
    return any(np.abs(a - b).max() > (1e-4 if size >= 4 else 0.05) * np.abs(a).max() for a, b, size in pairs)


def _infer(model: Layer, params: Tree, x: Any) -> Any:
    return model(params, x)


def predict(model: Any, params: Tree, x: Any, *, batch_size: int | None = None) -> Any:
    """`model(params, x)` as NumPy arrays, compiled, and computed a slice of rows at a time.

    `x` may be memory-mapped, and `params` a `Run`. By default a slice is sized from the model, and a
    model whose rows depend on each other runs whole.

    >>> model = jf.Dense(3, 2)
    >>> jf.predict(model, model.init(0), np.zeros((100_000, 3))).shape
    (100000, 2)
    """
    model, params = as_layer(model), params.params if isinstance(params, Run) else params
    if not isinstance(x, np.ndarray) or x.dtype.kind != "f":
        x = model.convert(x, compute_dtype(params)) if isinstance(x, list) else map_arrays(as_array, x)
    if batch_size is not None:
        check_count("batch_size", batch_size, 1)
    elif is_builtin(model) and all(a.shape[:1] <= (_FEW_ROWS,) for a in jax.tree.leaves(x)):
        y = model(params, x)
        return np.array(y) if isinstance(y, jax.Array) else jax.tree.map(np.array, y)
    dtype, placement = compute_dtype(params), Placement.choose(None, params, x)
    params = placement.put(params)
    rows = batch_size or rows_at_once(model, params, x, placement.platform)
    if rows is None or rows >= (total := count_rows(x)):
        x = placement.put(model.convert(x, dtype))
        return jax.tree.map(np.array, program(_infer, (model,), (params, x), placement)(params, x))

    x = jax.tree.map(lambda a: np.asarray(a) if on_host(a) else a, x)
    cut = lambda first: model.convert(jax.tree.map(lambda a: a[first : first + rows], x), dtype)
    infer = program(_infer, (model,), (params, cut(0)), placement)
    # The last slice overlaps the one before, so that every slice has the one compiled shape.
    firsts = [*range(0, total - rows, rows), total - rows]
    running = infer(params, cut(0))
    outputs = jax.tree.map(lambda y: np.empty((total, *y.shape[1:]), y.dtype), running)
    for first, following in zip(firsts, [*firsts[1:], None]):
        finished, running = running, None if following is None else infer(params, cut(following))
        for output, part in zip(jax.tree.leaves(outputs), jax.tree.leaves(finished)):
            output[first : first + rows] = part
    return outputs


def whole_batches(data: Any) -> Iterable[Any]:
    """`data` as batches that are as large as possible, since order and batch size don't change a figure."""
    if isinstance(data, DataLoader):
        return [data.data]
    return [data] if is_one_batch(data) else map(as_batch, data)


def predict_set(outputs_of: Callable[[Any], Any], reader: Pairs, data: Any, name: str) -> tuple[Any, ...]:
    """`(outputs, y)`, and the weights if there are any, for all rows of `data`."""
    parts = []
    for batch in whole_batches(data):
        if isinstance(batch, tuple) and batch:
            x = batch[0] if isinstance(batch[0], list) else map_arrays(as_array, batch[0])
            # Inputs are converted a slice at a time, later, since a copy of them all might not fit.
            batch = (x if isinstance(x, list) or find_padded(x) else placeholder(x), *batch[1:])
        converted, *truth = reader.convert(batch)
        reader.check((converted if isinstance(x, list) else x, *truth), name)
        parts.append((outputs_of(x), *jax.tree.map(np.array, truth)))
    if not parts:
        raise ValueError(f"{name} is empty: it gave no batches. Is it an iterator that was used up?")
    if len({tuple(a.shape[1:] for a in jax.tree.leaves(part)) for part in parts}) > 1:
        # Batches of sequences of different lengths: each time step counts as a row.
        parts = [_steps_as_rows(part) for part in parts]
    return jax.tree.map(lambda *arrays: arrays[0] if len(arrays) == 1 else np.concatenate(arrays), *parts)


def _steps_as_rows(part: Tree) -> Tree:
    steps = jax.tree.leaves(part)[0].shape[1]
    return jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]) if a.ndim > 1 else a.repeat(steps), part)


def evaluate(model: Any, params: Tree, data: Any, metrics: Any) -> dict[str, Any]:
    """Each metric, called once on the predictions for all of `data`, which is as for `train`.

    `metrics` is a list of functions `f(prediction, target)`, losses among them, or a dict of named ones.

    >>> model = jf.Dense(1, 1)
    >>> params = {"weight": np.ones((1, 1)), "bias": np.zeros(1)}
    >>> jf.evaluate(model, params, ([[1], [2]], [[1], [4]]), [jf.mse, jf.mae])
    {'mse': 2.0, 'mae': 1.0}
    """
    model, params = as_layer(model), params.params if isinstance(params, Run) else params
    named = name_metrics(metrics)
    whole = predict_set(lambda x: predict(model, params, x), Pairs(model, params), data, "the data")
    with full_precision():
        figures = measure(named, *jax.tree.map(jnp.asarray, whole))
    return {
        name: float(value) if np.ndim(value) == 0 else np.asarray(value) for name, value in figures.items()
    }
