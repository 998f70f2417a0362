"""Which arrays learn, which are running statistics, and which are frozen."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from ..arrays import Tree
from ..layers import Layer
from ..trees import STATE, FixedState, in_state

LEARNS, STATISTIC, FROZEN = "learns", "statistic", "frozen"


def assign_roles(params: Tree, frozen: Any, model: Layer | None = None) -> tuple[str, ...]:
    """The role of each leaf. `frozen` holds positions, names, slices, or tuples that are paths of those."""
    choices = [frozen] if isinstance(frozen, int | str | slice) else frozen
    prefixes = [
        prefix
        for choice in choices
        for prefix in _resolve(params, model, choice if isinstance(choice, tuple) else (choice,))
    ]

    def role(path: tuple[Any, ...], leaf: Any) -> str:
        if prefixes and any(tuple(map(_name, path[: len(prefix)])) == prefix for prefix in prefixes):
            return FROZEN
        return STATISTIC if in_state(path) or not jnp.issubdtype(leaf.dtype, jnp.inexact) else LEARNS

    roles = tuple(role(path, leaf) for path, leaf in jax.tree.leaves_with_path(params))
    if LEARNS not in roles:
        raise ValueError(
            "there is nothing to train: " + ("everything is frozen" if prefixes else "no parameters")
        )
    return roles


def _name(entry: Any) -> Any:
    return next(getattr(entry, field) for field in ("key", "idx", "name") if hasattr(entry, field))


def _resolve(params: Tree, model: Layer | None, path: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    if not path:
        yield ()
        return
    children = {} if model is None else model.children()
    # JAX sorts a dict's keys, so only the model knows the position of a named layer.
    ordered = list(children) or (list(range(len(params))) if isinstance(params, tuple | list) else [])
    known = ordered or (list(params) if isinstance(params, dict) else [])
    choice = path[0]
    if isinstance(choice, slice | range):
        names = ordered[choice] if isinstance(choice, slice) else [ordered[position] for position in choice]
    elif isinstance(choice, int) and not isinstance(choice, bool) and -len(ordered) <= choice < len(ordered):
        names = [ordered[choice]]
    else:
        names = [choice] if not isinstance(choice, bool) and choice in known else []
    if not names:
        raise ValueError(f"frozen: there is no layer {choice!r}; the choices are {known}")
    for name in names:
        for rest in _resolve(params[name], children.get(name), path[1:]):
            yield (name, *rest)


def mark_fixed_statistics(params: Tree, roles: tuple[str, ...]) -> Tree:
    """`params` with the statistics of frozen layers marked, so that those layers act as in inference."""
    if FROZEN not in roles:
        return params

    def mark(path: tuple[Any, ...], node: Tree, node_roles: Tree) -> Tree:
        return (
            FixedState(node)
            if is_state(path, node) and set(jax.tree.leaves(node_roles)) == {FROZEN}
            else node
        )

    def is_state(path: tuple[Any, ...], node: Tree) -> bool:
        return bool(path) and _name(path[-1]) == STATE and isinstance(node, dict)

    role_tree = jax.tree.unflatten(jax.tree.structure(params), roles)
    return jax.tree.map_with_path(mark, params, role_tree, is_leaf=is_state, is_leaf_takes_path=True)
