"""Cutting arrays into batches."""

import numbers
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from ..arrays import Tree, as_seed, count_rows, is_key, map_arrays, on_host, unmasked
from .dataset import has_names

# Shuffled orders are drawn for as many epochs at once as fill this many indices.
_BLOCK_INDICES = 2**18
_BLOCK_EPOCHS = 1024
# Up to here a key of 32 bits has at least 20 random ones, so that ties are rare.
_SHORT_KEY_ROWS = 2**12


@jax.tree_util.register_pytree_node_class
class DataLoader:
    """Batches of `batch_size` rows from an array, or from a tuple or dict of arrays with equally many rows.

    With `shuffle`, each pass has a new order, which follows from `seed` and the seed given to `train`.
    The last batch may be short; `partial=False` drops it. Memory-mapped arrays stay on disk.

    >>> loader = jf.DataLoader((np.arange(5), np.ones((5, 2))), batch_size=2)
    >>> len(loader), [x.tolist() for x, _ in loader]
    (3, [[0, 1], [2, 3], [4]])
    """

    data: Tree
    # The frames or the `Dataset` that the arrays came from, which have their names.
    named: Tree = None
    rows: int
    batch_size: int
    shuffle: bool
    partial: bool
    seed: int
    _passes: int

    def __init__(
        self, data: Tree, batch_size: int = 1, *, shuffle: bool = False, partial: bool = True, seed: int = 0
    ) -> None:
        if not isinstance(batch_size, numbers.Integral) or batch_size < 1:
            raise ValueError(f"batch_size must be a positive integer, but is {batch_size!r}")
        if (
            isinstance(data, list)
            and len({np.shape(part) for part in data[:3] if hasattr(part, "shape")}) > 1
        ):
            raise TypeError("a list is one array to a DataLoader: pass several as a tuple, (x, y)")
        self.data = map_arrays(lambda a: a if isinstance(a, jax.Array) else np.asarray(unmasked(a)), data)
        self.rows, self.named = count_rows(self.data), data if has_names(data) else None
        if not partial and batch_size > self.rows:
            raise ValueError(
                f"partial=False leaves no batch: batch_size is {batch_size}, of {self.rows} rows"
            )
        self.batch_size = min(int(batch_size), self.rows)
        self.shuffle, self.partial, self.seed = shuffle, partial, as_seed(seed)
        self._passes = 0
        self._block: tuple[tuple[int, int], np.ndarray] | None = None

    def holding(self, data: Tree) -> DataLoader:
        """A loader with these settings, for other data of as many rows."""
        return DataLoader(data, self.batch_size, shuffle=self.shuffle, partial=self.partial, seed=self.seed)

    def __len__(self) -> int:
        return self.rows // self.batch_size + (self.partial and self.rows % self.batch_size > 0)

    def __repr__(self) -> str:
        shapes = jax.tree.map(lambda array: list(array.shape), self.data)
        return f"DataLoader({shapes}, batch_size={self.batch_size}, shuffle={self.shuffle})"

    def __iter__(self) -> Iterator[Tree]:
        self._passes += 1
        return self.batches(self._passes - 1)

    def batches(self, epoch: int, seed: int = 0, start: int = 0) -> Iterator[Tree]:
        """The batches of that epoch, as `train(..., seed=seed)` sees them, from batch number `start` on."""
        leaves, structure = jax.tree.flatten(self.data)
        leaves = list(map(_quick_to_pick, leaves))
        order = self._order(epoch, seed) if self.shuffle else None
        for first in range(start * self.batch_size, len(self) * self.batch_size, self.batch_size):
            rows = slice(first, first + self.batch_size)
            yield jax.tree.unflatten(structure, [_pick(leaf, rows, order) for leaf in leaves])

    def rows_in(self, numbers: range, epoch: int, seed: int) -> np.ndarray:
        """The row numbers `(batches, rows)` of neighbouring batches of one size."""
        first, end = numbers.start * self.batch_size, min(numbers.stop * self.batch_size, self.rows)
        rows = self._order(epoch, seed)[first:end] if self.shuffle else np.arange(first, end)
        return rows.reshape(len(numbers), -1)

    def take(self, rows: np.ndarray) -> Tree:
        return jax.tree.map(lambda leaf: _pick(_quick_to_pick(leaf), slice(None), rows), self.data)

    @property
    def epochs_in_block(self) -> int:
        return min(max(1, _BLOCK_INDICES // self.rows), _BLOCK_EPOCHS)

    def draw_orders(self, block: int, seed: int, drawn: np.ndarray) -> np.ndarray:
        """Fills `drawn` with the row orders `(epochs, rows)` of the first epochs of a block."""
        # Sorting random keys whose low bits are the row numbers takes a third of the time of a shuffle.
        kind: Any = np.uint32 if self.rows <= _SHORT_KEY_ROWS else np.uint64
        words = np.random.PCG64([seed, self.seed, block]).random_raw(-(-drawn.size * kind().itemsize // 8))
        keys, low = (
            words.view(kind)[: drawn.size].reshape(drawn.shape),
            kind(2 ** (self.rows - 1).bit_length() - 1),
        )
        keys &= ~low
        keys |= np.arange(self.rows, dtype=kind)
        keys.sort()
        np.bitwise_and(keys, low, out=drawn, casting="unsafe")
        return drawn

    def _order(self, epoch: int, seed: int) -> np.ndarray:
        block, slot = divmod(epoch, self.epochs_in_block)
        kept = self._block
        if kept is None or kept[0] != (block, seed):
            orders = np.empty((self.epochs_in_block, self.rows), np.int32)
            kept = self._block = (block, seed), self.draw_orders(block, seed, orders)
        return kept[1][slot]

    def tree_flatten(self) -> tuple[tuple[Tree], tuple[Any, ...]]:
        return (self.data,), (self.rows, self.batch_size, self.shuffle, self.partial, self.seed)

    @classmethod
    def tree_unflatten(cls, settings: tuple[Any, ...], children: Any) -> DataLoader:
        loader = object.__new__(cls)
        loader.rows, loader.batch_size, loader.shuffle, loader.partial, loader.seed = settings
        loader.data, loader._passes, loader._block = children[0], 0, None
        return loader


def most_indices(rows: int) -> int:
    """How many row numbers a block of orders can hold, for data of up to so many rows."""
    return max(rows, min(_BLOCK_INDICES, _BLOCK_EPOCHS * rows))


_take = jax.jit(lambda array, rows: array[rows])


def _quick_to_pick(array: Any) -> Any:
    # NumPy picks rows in a fraction of the time that a call to JAX takes.
    return np.asarray(array) if on_host(array) and not is_key(array) else array


def _pick(array: Any, rows: slice, order: np.ndarray | None) -> Any:
    if order is None:
        return array[rows]
    if isinstance(array, jax.Array):
        return _take(array, order[rows])
    # `take` is the faster, but would first copy the whole of an array that isn't contiguous.
    return array.take(order[rows], axis=0) if array.flags.c_contiguous else array[order[rows]]
