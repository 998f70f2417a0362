"""An input that all rows have in common."""

from typing import Any

import jax
import numpy as np

from ..arrays import Tree, as_array, checksum, to_dtype

__all__ = ["Common"]


@jax.tree_util.register_static
class Common:
    """An array among the inputs that belongs to no row, such as the grid of a DeepONet.

    Loaders and slices leave it whole, and the model or the objective gets the array itself.

    >>> x = np.ones((100, 3)), jf.Common(np.linspace(0, 1, 7)[:, None])
    >>> model = jf.Parallel(lambda branch, trunk: branch @ trunk.T, jf.Dense(3, 8), jf.Dense(1, 8))
    >>> jf.predict(model, model.init(0), x).shape
    (100, 7)
    """

    def __new__(cls, array: Any = None) -> Any:
        # Inside a transformation, as for slopes along the grid, the array goes to the model as it is.
        return array if isinstance(array, jax.core.Tracer) else super().__new__(cls)

    def __init__(self, array: Any) -> None:
        self.array = np.array(as_array(array))
        self.array.setflags(write=False)
        if not np.isfinite(self.array).all():
            raise ValueError("a Common input must be finite, but this one holds NaN or infinity")
        self._hash = hash((self.array.shape, checksum(self.array)))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Common)
            and self.array.dtype == other.array.dtype
            and np.array_equal(self.array, other.array)
        )

    def __repr__(self) -> str:
        return f"Common({list(self.array.shape)})"


def opened(x: Tree) -> Tree:
    """`x` with its array in place of each `Common`."""
    if isinstance(x, jax.Array | np.ndarray):
        return x
    is_leaf = lambda node: isinstance(node, Common | list)
    if not any(isinstance(leaf, Common) for leaf in jax.tree.leaves(x, is_leaf)):
        return x
    array_of = lambda node: jax.numpy.asarray(to_dtype(node.array, None, True))
    return jax.tree.map(lambda node: array_of(node) if isinstance(node, Common) else node, x, is_leaf=is_leaf)
