"""Training a recipe's net on arrays that are encoded and standardised already."""

from typing import Any

import numpy as np

import jaxflux as jf

from ..results import params_of
from .recipes import Recipe, rounded_up

_VALIDATION_SHARE, _MOST_VALIDATED = 0.1, 20_000


def distinct_rows(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
    """Equal rows as one, with their weights added, so that none both trains and validates."""
    rows = np.ascontiguousarray(np.column_stack([x, y]))
    _, firsts, groups = np.unique(
        rows.view(f"V{rows[0].nbytes}").ravel(), return_index=True, return_inverse=True
    )
    return x[firsts], y[firsts], np.bincount(groups, weights)


def follow(recipe: Recipe, loss: Any, data: tuple[np.ndarray, ...], seed: int) -> jf.Run:
    """Trains on `(x, y, weights)`. A refit scales idle inputs down, which raises their weights' penalty."""
    (x, *others), run = data, _run(recipe, loss, data, seed)
    for _ in range(recipe.refits):
        use = np.linalg.norm(params_of(run)[0]["weight"], axis=1)
        scales = (use / (use.max() or 1)).astype(x.dtype)
        run = _run(recipe, loss, (x * scales, *others), seed)
        first = params_of(run)[0]
        first["weight"] = np.asarray(first["weight"]) * scales[:, None]
    return run


def _run(recipe: Recipe, loss: Any, data: tuple[np.ndarray, ...], seed: int) -> jf.Run:
    options, rows = dict(recipe.options), rounded_up(len(data[0]))
    if "patience" in options:
        held_out = min(int(_VALIDATION_SHARE * rows), _MOST_VALIDATED, len(data[0]) // 2)
        data, options["validation"] = jf.datasets.split(data, held_out, seed=seed, stratify=data[1].ndim == 1)
        rows -= held_out
    # Rows without weight fill the data up to its rounded size.
    spare = np.arange(rows - len(data[0])) % len(data[0])
    x, y, weights = (np.concatenate([a, a[spare] * factor]) for a, factor in zip(data, (1, 1, 0)))
    batches: Any = x, y, weights
    if recipe.batch_size:
        batches = jf.DataLoader(batches, recipe.batch_size, shuffle=True)
    params = (jf.f64 if x.dtype == np.float64 else jf.f32)(recipe.net.init(seed, x))
    return jf.train(
        recipe.net, params, loss, batches, recipe.optimizer, epochs=recipe.epochs, seed=seed, **options
    )
