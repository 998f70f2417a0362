"""Whole parameter trees: what is trainable, which device holds them, and in which dtype."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.typing import DTypeLike

from .arrays import (
    Tree,
    check_integers_fit,
    check_precision,
    is_float,
    moved_to,
    on_key_data,
    snapshot,
    to_dtype,
    unmasked,
    wide_dtype,
)
from .runtime.hosts import hosts_of, is_split_over_hosts, spans_hosts, whole_on_host

__all__ = ["bf16", "cpu", "destructure", "f16", "f32", "f64", "gpu", "tpu", "trainable"]

STATE = "state"


@jax.tree_util.register_pytree_with_keys_class
class Frozen(dict[str, Any]):
    """Parameters that are frozen during training. A layer uses such statistics as it does in inference."""

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[str, ...]]:
        names = tuple(sorted(self))
        return [(jax.tree_util.DictKey(name), self[name]) for name in names], names

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: Any) -> Frozen:
        return cls(zip(names, values))


def in_state(path: tuple[Any, ...]) -> bool:
    return any(getattr(entry, "key", None) == STATE for entry in path)


def trainable(params: Tree) -> Tree:
    """The optax mask of `params`: True for each array but the running statistics under `"state"`.

    >>> jf.trainable({"scale": np.ones(2), "state": {"mean": np.zeros(2)}})
    {'scale': True, 'state': {'mean': False}}
    """
    return jax.tree.map_with_path(
        lambda path, leaf: not in_state(path) and bool(jnp.issubdtype(jnp.result_type(leaf), jnp.inexact)),
        params,
    )


def destructure(params: Tree) -> tuple[jax.Array, Callable[[jax.Array], Tree]]:
    """All trainable numbers as one vector `(n,)`, and the function that builds the tree from such a vector.

    >>> flat, rebuild = jf.destructure(jf.Dense(2, 3).init(0))
    >>> flat.shape, rebuild(2 * flat)["weight"].shape
    ((9,), (2, 3))
    """
    check_precision(params)
    leaves, structure = jax.tree.flatten(params)
    mask = jax.tree.leaves(trainable(params))
    flat, unravel = ravel_pytree([leaf for leaf, chosen in zip(leaves, mask) if chosen])

    def rebuild(vector: jax.Array) -> Tree:
        if jnp.shape(vector) != flat.shape:
            raise ValueError(f"expected a vector of shape {flat.shape}, but got {jnp.shape(vector)}")
        parts = iter(unravel(jnp.asarray(vector, flat.dtype)))
        return jax.tree.unflatten(
            structure, [next(parts) if chosen else leaf for leaf, chosen in zip(leaves, mask)]
        )

    return flat, rebuild


def _is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OSUMm")


def _move(tree: Tree, platform: str) -> Tree:
    try:
        device = jax.local_devices(backend=platform)[0]
    except RuntimeError:
        extra = {"gpu": "cuda"}.get(platform, platform)
        raise RuntimeError(
            f"JAX finds no {platform.upper()}, only {jax.devices()}. "
            f"If this machine has one, install jaxflux with its [{extra}] extra."
        ) from None
    check_precision(tree)
    if (hosts := hosts_of([a for a in jax.tree.leaves(tree) if is_split_over_hosts(a)])).are_several:
        hosts.exchange("gathering arrays")

    def move(leaf: Any) -> Any:
        if spans_hosts(leaf):
            return on_key_data(lambda array: moved_to(device, whole_on_host(array)), leaf)
        if not _is_numeric(leaf):
            return leaf
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "iu":
            check_integers_fit(leaf, jax.dtypes.canonicalize_dtype(leaf.dtype))
        leaf = to_dtype(unmasked(leaf), None, True) if is_float(leaf) else unmasked(leaf)
        return moved_to(device, snapshot(leaf))

    return jax.tree.map(move, tree)


def cpu(tree: Tree) -> Tree:
    """`tree` with each array on the CPU: parameters, data, a `DataLoader` or a `Run`.

    >>> jf.cpu({"x": np.ones(2)})["x"].device.platform
    'cpu'
    """
    return _move(tree, "cpu")


def gpu(tree: Tree) -> Tree:
    """`tree` with each array on the first GPU. Without one it raises; it never stays on the CPU unnoticed.

    >>> move = jf.gpu if jax.default_backend() == "gpu" else jf.cpu
    >>> move(np.ones(2)).shape
    (2,)
    """
    return _move(tree, "gpu")


def tpu(tree: Tree) -> Tree:
    """`tree` with each array on the first TPU core. Without one it raises.

    >>> move = jf.tpu if jax.default_backend() == "tpu" else jf.cpu
    >>> move(np.ones(2)).shape
    (2,)
    """
    return _move(tree, "tpu")


def cast(tree: Tree, dtype: DTypeLike) -> Tree:
    """`tree` with its floating-point arrays in `dtype`. Running statistics keep at least float32."""

    def convert(path: tuple[Any, ...], leaf: Any) -> Any:
        if not (_is_numeric(leaf) and is_float(leaf)):
            return leaf
        return jnp.asarray(snapshot(unmasked(leaf)), wide_dtype(dtype) if in_state(path) else dtype)

    return jax.tree.map_with_path(convert, tree)


def _narrowed(tree: Tree, dtype: DTypeLike) -> Tree:
    """`cast`, which refuses a value that would become infinite."""
    with np.errstate(over="ignore"):
        new = cast(tree, dtype)
    for before, after in zip(jax.tree.leaves(tree), jax.tree.leaves(new)):
        is_known = _is_numeric(before) and not isinstance(after, jax.core.Tracer)
        if is_known and is_float(before) and after.dtype != before.dtype and np.isinf(after).any():
            to_dtype(np.asarray(before), after.dtype, False)
    return new


def f32(tree: Tree) -> Tree:
    """`tree` with its floating-point arrays in float32; integers stay as they are.

    >>> jf.f32(np.ones(2)).dtype
    dtype('float32')
    """
    return _narrowed(tree, jnp.float32)


def f64(tree: Tree) -> Tree:
    """`tree` with its floating-point arrays in float64, which JAX must have been told to allow.

    >>> with jax.enable_x64():
    ...     jf.f64(jf.Dense(2, 1).init(0))["weight"].dtype
    dtype('float64')
    """
    if jax.dtypes.canonicalize_dtype(np.float64) != np.float64:
        raise RuntimeError('JAX allows float64 only after jax.config.update("jax_enable_x64", True)')
    return cast(tree, jnp.float64)


def f16(tree: Tree) -> Tree:
    """`tree` with its floating-point arrays in float16, and its running statistics in float32.

    >>> jf.f16(np.ones(2)).dtype
    dtype('float16')
    """
    return _narrowed(tree, jnp.float16)


def bf16(tree: Tree) -> Tree:
    """`tree` with its floating-point arrays in bfloat16, and its running statistics in float32.

    >>> jf.bf16(np.ones(2)).dtype
    dtype(bfloat16)
    """
    return _narrowed(tree, jnp.bfloat16)
