"""`record=`: figures of the training batches and of the optimiser, which join the history."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ..arrays import Tree
from ..metrics.metric import by_name
from ..optimisers import Optimiser, OptimiserChain

GRAD_NORM, LEARNING_RATE = "grad_norm", "learning_rate"
# The loop gives these names to figures of its own.
RESERVED = ("loss", "step", "rate_scale", GRAD_NORM, LEARNING_RATE)


class Recorded(NamedTuple):
    words: tuple[str, ...]
    functions: dict[str, Callable[..., Any]]


def recorded(record: Any) -> Recorded:
    """`record` holds our two names, functions, and dicts of named functions."""
    entries = (
        [record] if isinstance(record, str | Mapping) or not isinstance(record, Iterable) else list(record)
    )
    words = [entry for entry in entries if not (callable(entry) or isinstance(entry, Mapping))]
    if unknown := [word for word in words if word not in (GRAD_NORM, LEARNING_RATE)]:
        raise ValueError(
            f'record= takes "{GRAD_NORM}", "{LEARNING_RATE}" and functions such as jf.accuracy, '
            f"but got {unknown[0]!r}"
        )
    functions: dict[str, Callable[..., Any]] = {}
    for entry in entries:
        functions |= {} if isinstance(entry, str) else by_name(entry, (*RESERVED, *functions))
    return Recorded(tuple(sorted(set(words))), functions)


def latest_rate(optimizer: Any, opt_state: Tree) -> Any:
    """The rate of the step that led to this state."""
    members = optimizer._members() if isinstance(optimizer, OptimiserChain) else [optimizer]
    own = [
        getattr(one, LEARNING_RATE)
        for one in members
        if isinstance(one, Optimiser) and hasattr(one, LEARNING_RATE)
    ]
    is_schedule = lambda node: isinstance(node, optax.ScaleByScheduleState)
    counts = [node.count for node in jax.tree.leaves(opt_state, is_schedule) if is_schedule(node)]
    injected = optax.tree_utils.tree_get_all_with_path(
        opt_state,
        LEARNING_RATE,
        lambda path, _: [getattr(key, "name", "") for key in path[-2:-1]] == ["hyperparams"],
    )
    rates = [*own, *(rate for _, rate in injected)]
    if len(rates) != 1 or len(counts) != callable(rates[0]):
        raise ValueError(
            f'record="{LEARNING_RATE}" needs an optimiser that shows one rate: one of ours, as '
            "jf.Adam(schedule), or optax's in the form optax.inject_hyperparams(optax.adam)(schedule)"
        )
    return rates[0](jnp.maximum(counts[0] - 1, 0)) if counts else rates[0]
