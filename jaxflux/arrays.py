"""Turning what users pass (lists, frames, tensors, seeds) into arrays and keys."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

Tree = Any


def as_array(value: Any) -> Any:
    """A NumPy or JAX array of numbers, without copying one that already is."""
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, list) and any(isinstance(leaf, jax.core.Tracer) for leaf in value[:1]):
        return jnp.asarray(value)
    array = value if isinstance(value, np.ndarray) else np.asarray(value)
    if array.dtype.kind in "OSUMm":
        try:
            # A frame with columns of several numeric types arrives as objects.
            if array.dtype.kind != "O" or any(isinstance(cell, str) for cell in array.flat):
                raise TypeError(array.dtype)
            return array.astype(np.float64)
        except (TypeError, ValueError):
            raise TypeError(
                f"expected numbers, but got {type(value).__name__} with values such as "
                f"{array.ravel()[:3].tolist()}; encode labels with jf.onehotbatch"
            ) from None
    return array


def map_arrays(function: Any, tree: Tree) -> Tree:
    """`jax.tree.map` for data, where a list is one array and a tuple holds several."""
    return jax.tree.map(function, tree, is_leaf=lambda node: isinstance(node, list))


def is_float(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def widened(x: jax.Array) -> jax.Array:
    """`x` in float32 or wider: long sums lose too much in a shorter format."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def float_dtype(tree: Tree) -> DTypeLike | None:
    """The dtype of the first floating-point array in `tree`."""
    return next(
        (leaf.dtype for leaf in jax.tree.leaves(tree) if hasattr(leaf, "dtype") and is_float(leaf)), None
    )


def as_key(seed_or_key: Any) -> jax.Array:
    """A typed JAX key from a seed, a typed key or a raw `PRNGKey`."""
    if isinstance(seed_or_key, int | np.integer):
        return jax.random.key(seed_or_key)
    if hasattr(seed_or_key, "dtype"):
        if jnp.issubdtype(seed_or_key.dtype, jax.dtypes.prng_key):
            return seed_or_key
        if jnp.issubdtype(seed_or_key.dtype, jnp.integer) and seed_or_key.shape in ((), (2,)):
            return (jax.random.wrap_key_data if seed_or_key.shape else jax.random.key)(seed_or_key)
    raise TypeError(f"expected an integer seed or a JAX key, but got {type(seed_or_key).__name__}")


def as_seed(seed: Any) -> int:
    """A seed as an integer of 32 bits. A JAX key stands for one."""
    if not isinstance(seed, int | np.integer):
        return int(np.bitwise_xor.reduce(np.asarray(jax.random.key_data(as_key(seed)))))
    if not 0 <= seed < 2**32:
        raise ValueError(f"a seed must be from 0 to 2**32 - 1, but is {seed}")
    return int(seed)


def on_host(array: Any) -> bool:
    """Whether NumPy can read `array` without a transfer."""
    return not isinstance(array, jax.Array) or all(device.platform == "cpu" for device in array.devices())


def count_rows(data: Tree) -> int:
    """The length of the first axis, which all arrays in `data` must share."""
    shapes = [array.shape for array in jax.tree.leaves(data)]
    if not shapes or not all(shapes):
        raise ValueError(f"the data must be arrays with one row a sample, but has the shapes {shapes}")
    rows = [shape[0] for shape in shapes]
    if len(set(rows)) > 1:
        hint = ". jaxflux puts the batch first, unlike Flux: transpose the data?"
        raise ValueError(
            f"the data's arrays must have equally many rows, but have {' and '.join(map(str, rows))}: "
            f"their shapes are {shapes}{hint if len({shape[-1] for shape in shapes}) == 1 else ''}"
        )
    if rows[0] == 0:
        raise ValueError(f"the data has no rows: it is empty, with the shapes {shapes}")
    return rows[0]


def signature(tree: Tree) -> tuple[Any, ...]:
    """What decides whether two trees of arrays can share a compiled program."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, *[(leaf.shape, leaf.dtype) for leaf in leaves]


def from_signature(signature: tuple[Any, ...]) -> Tree:
    """The tree of shapes and dtypes that has this `signature`."""
    structure, *leaves = signature
    return jax.tree.unflatten(structure, [jax.ShapeDtypeStruct(*leaf) for leaf in leaves])


def count_numbers(tree: Tree) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def byte_size(tree: Tree) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def same_structure(first: Tree, second: Tree) -> bool:
    return operator.eq(jax.tree.structure(first), jax.tree.structure(second))
