"""Turning what users pass (lists, frames, tensors, seeds) into arrays and keys."""

import math
import numbers
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.typing import DTypeLike

from .cores import available_cores

Tree = Any
_MOST_FILLED, _BYTES_A_THREAD, _FLOAT32 = 2**16, 2**24, np.dtype(np.float32)
# `jax.tree.flatten` without its two wrappers, for the path of a call on one row.
flatten = jax.tree_util.default_registry.flatten

# The dtype of float64 arrays from a file, which unlike numbers that were typed in must not be rounded.
SAVED_FLOAT64 = np.dtype(np.float64, metadata={"saved": True})

# This block leaves any trace that the import is in.
with jax.core.eval_context():
    _NO_TRACE = core.get_opaque_trace_state()


def is_untraced() -> bool:
    """Whether the caller is outside every transformation of JAX's."""
    return core.get_opaque_trace_state() == _NO_TRACE


def as_array(value: Any) -> Any:
    """A NumPy or JAX array of numbers, without copying one that already is."""
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, list) and any(isinstance(leaf, jax.core.Tracer) for leaf in value[:1]):
        return jnp.asarray(value)
    array = value if type(value) in (np.ndarray, np.memmap) else np.asarray(unmasked(from_torch(value)))
    if array.dtype.kind in "OSUMm":
        try:
            # A frame with columns of several numeric types arrives as objects.
            if array.dtype.kind != "O" or any(isinstance(cell, str) for cell in array.flat):
                raise TypeError(array.dtype)
            return array.astype(np.float64)
        except TypeError, ValueError:
            raise TypeError(
                f"expected numbers, but got {type(value).__name__} with values such as "
                f"{array.ravel()[:3].tolist()}; encode labels with jf.onehotbatch"
            ) from None
    return array


def is_tensor(value: Any) -> bool:
    """Whether this is PyTorch's kind of array."""
    return hasattr(type(value), "__torch_function__")


def from_torch(value: Any) -> Any:
    """A PyTorch tensor as a NumPy array, wherever it lies. Anything else stays as it is."""
    if not is_tensor(value):
        return value
    # NumPy can't read bfloat16 or float8.
    is_short = value.is_floating_point() and value.element_size() < 4
    return (value.float() if is_short else value).numpy(force=True)


def unmasked(value: Any) -> Any:
    """`value`, unless it has masked entries. NumPy and JAX would uncover whatever those hold."""
    holds_arrays = isinstance(value, list | tuple) and any(isinstance(row, np.ndarray) for row in value[:1])
    if any(map(np.ma.is_masked, value if holds_arrays else [value])):
        raise ValueError(
            "a masked array has entries without a value. Give them one with .filled(value), or leave their "
            "rows out; for targets, pass the batch (x, y.filled(0), ~y.mask), whose third part is weights"
        )
    return value


def to_dtype(array: Any, dtype: DTypeLike | None, keep_integers: bool) -> Any:
    """Floats in `dtype` (None keeps what JAX allows), and integers too unless they are kept, as int32.

    A value that the new type can't hold is refused.
    """
    if is_float(array):
        own = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
        target = jax.dtypes.canonicalize_dtype(own if dtype is None else dtype)
    elif not jnp.issubdtype(array.dtype, jnp.integer) and (keep_integers or array.dtype != bool):
        return array
    elif keep_integers:
        target = jax.dtypes.canonicalize_dtype(np.int32 if np.can_cast(array.dtype, np.int32) else np.int64)
        if not np.can_cast(array.dtype, target):
            if isinstance(array, jax.core.Tracer):
                return array
            check_integers_fit(array, target)
    else:
        target = np.dtype(np.float32 if dtype is None else dtype)
    if array.dtype == target:
        return array
    if isinstance(array, np.ndarray) and array.size and not any(array.strides):
        return np.broadcast_to(array.flat[0].astype(target), array.shape)
    try:
        with np.errstate(over="raise"):
            return array.astype(target)
    except FloatingPointError:
        largest = np.abs(array[np.isfinite(array)]).max()
        raise ValueError(f"the value {largest} is too large for {target}: scale the data") from None


def as_weights(weights: Any, dtype: DTypeLike) -> Any:
    """`weights` in `dtype`. Their products with a loss's terms must not all round to 0."""
    if isinstance(weights, np.ndarray) and is_float(weights) and weights.size:
        limits = jnp.finfo(jax.dtypes.canonicalize_dtype(dtype))
        if 0 < (largest := weights.max()) < limits.tiny / limits.eps:
            raise ValueError(
                f"the weights are at most {largest}, too small for {limits.dtype}: scale them up"
            )
    return to_dtype(weights, dtype, False)


def check_integers_fit(array: Any, dtype: DTypeLike) -> None:
    limits = np.iinfo(dtype)  # type: ignore[type-var]
    for value in (int(array.min()), int(array.max())) if array.size else ():
        if not limits.min <= value <= limits.max:
            raise ValueError(
                f"the integer {value} doesn't fit the {limits.dtype} that JAX would keep it in. Subtract an "
                'offset first, pass floats, or set jax.config.update("jax_enable_x64", True)'
            )


def check_precision(params: Tree) -> None:
    """Refuses parameters that were made in float64, where JAX would round them to float32."""
    for leaf in () if jax.enable_x64.value else flatten(params)[0]:
        if isinstance(leaf, np.ma.MaskedArray):
            unmasked(leaf)
        if (dtype := getattr(leaf, "dtype", None)) is _FLOAT32:
            continue
        if getattr(dtype, "type", None) is np.float64 and (
            isinstance(leaf, jax.Array) or leaf.dtype.metadata
        ):
            raise ValueError(
                "these parameters are float64, which JAX would round to float32. Keep them whole with "
                'jax.config.update("jax_enable_x64", True), or round them yourself with jf.f32(params)'
            )


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An empty array that starts at a multiple of 64 bytes, which JAX takes on a CPU without a copy."""
    size = math.prod(shape) * dtype.itemsize
    buffer = np.empty(size + 64, np.uint8)
    start = -buffer.ctypes.data % 64
    return buffer[start : start + size].view(dtype).reshape(shape)


def snapshot(tree: Tree, rows: int | None = None) -> Tree:
    """`tree` with copies of its NumPy arrays, as JAX views some in place and would see later changes.

    With `rows`, zeros fill each copy up to so many.
    """

    def copy(array: Any) -> Any:
        if not isinstance(array, np.ndarray):
            return array
        own = aligned_empty(array.shape if rows is None else (rows, *array.shape[1:]), array.dtype)
        if rows is not None:
            own[len(array) :] = 0
        _copy_to(own[: len(array)] if own.ndim else own, array)
        return own

    return jax.tree.map(copy, tree)


def _copy_to(copy: np.ndarray, array: np.ndarray) -> None:
    """A large copy is bound by the system's handing out of pages, which each core does for itself."""
    threads = min(available_cores(), array.nbytes // _BYTES_A_THREAD)
    if threads < 2 or not threading.main_thread().is_alive():
        np.copyto(copy, array)
        return
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(np.copyto, np.array_split(copy, threads), np.array_split(array, threads)))


def map_arrays(function: Any, tree: Tree) -> Tree:
    """`jax.tree.map` for data, where a list is one array and a tuple holds several."""
    return jax.tree.map(function, tree, is_leaf=lambda node: isinstance(node, list))


def is_float(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def widened(x: jax.Array) -> jax.Array:
    """`x` in float32 or wider: long sums lose too much in a shorter format."""
    return x.astype(wide_dtype(x.dtype))


def wide_dtype(dtype: DTypeLike | None) -> np.dtype:
    return jnp.promote_types(np.float32 if dtype is None else dtype, np.float32)


def check_count(name: str, value: Any, least: int) -> None:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, but is {value!r}")


def filled(shape: int | tuple[int, ...], value: float, dtype: DTypeLike = np.float32) -> jax.Array:
    """`jnp.full`, which for a small array is made by NumPy, as JAX would compile a program for each shape."""
    if np.prod(shape) > _MOST_FILLED:
        return jnp.full(shape, value, dtype)
    return jax.device_put(np.full(shape, value, dtype))


def as_key(seed_or_key: Any) -> jax.Array:
    """A typed JAX key from a seed, a typed key or a raw `PRNGKey`."""
    if isinstance(seed_or_key, int | np.integer):
        return _key_of_seed(int(seed_or_key))
    if hasattr(seed_or_key, "dtype"):
        if jnp.issubdtype(seed_or_key.dtype, jax.dtypes.prng_key):
            return seed_or_key
        if jnp.issubdtype(seed_or_key.dtype, jnp.integer) and seed_or_key.shape in ((), (2,)):
            return (jax.random.wrap_key_data if seed_or_key.shape else jax.random.key)(seed_or_key)
    raise TypeError(f"expected an integer seed or a JAX key, but got {type(seed_or_key).__name__}")


def _key_of_seed(seed: int) -> jax.Array:
    """`jax.random.key`, which would compile two programs to put the seed beside a zero."""
    is_usual = jax.config.jax_default_prng_impl == "threefry2x32" and not jax.config.jax_random_seed_offset  # type: ignore[attr-defined]
    if not (is_usual and 0 <= seed < 2**31 and is_untraced()):
        return jax.random.key(seed)
    return jax.random.wrap_key_data(jax.device_put(np.array([0, seed], np.uint32)), impl="threefry2x32")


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


def moved_to(device: Any, tree: Tree) -> Tree:
    # Given the device itself, JAX would leave the mesh of a sharded array in its type.
    return jax.device_put(tree, jax.sharding.make_single_device_sharding(device))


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


class Signature(NamedTuple):
    """What decides whether two trees of arrays can share a compiled program."""

    structure: Any
    arrays: tuple[tuple[tuple[int, ...], Any], ...]

    def abstract(self, rows: int | None = None) -> Tree:
        """The tree of shapes and dtypes, with so many `rows` if given."""
        resized = lambda shape: shape if rows is None else (rows, *shape[1:])
        kept = lambda dtype: jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)
        return self.structure.unflatten(jax.ShapeDtypeStruct(resized(s), kept(d)) for s, d in self.arrays)

    @property
    def rows(self) -> int | None:
        """The length of the first axis, if all arrays share one."""
        lengths = {shape[:1] for shape, _ in self.arrays}
        return lengths.pop()[0] if len(lengths) == 1 and () not in lengths else None


def signature(tree: Tree) -> Signature:
    leaves, structure = jax.tree.flatten(tree)
    return Signature(structure, tuple([(leaf.shape, leaf.dtype) for leaf in leaves]))


def checksum(tree: Tree, total: int = 0) -> int:
    """The CRC-32 of all values in a tree of arrays, after those whose checksum is `total`."""
    leaves = jax.tree.leaves(tree)
    # From an accelerator, all transfers then overlap.
    if leaves and not on_host(leaves[0]):
        jax.copy_to_host_async(leaves)
    for leaf in leaves:
        values = np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf, order="C")
        total = zlib.crc32(values.reshape(-1).view(np.uint8), total)  # type: ignore[arg-type]
    return total


def is_key(array: Any) -> bool:
    return isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def on_key_data(function: Any, tree: Tree) -> Tree:
    """`function(tree)`, which gets each random key as its words, since NumPy can't hold one."""
    new = function(jax.tree.map(lambda a: jax.random.key_data(a) if is_key(a) else a, tree))
    as_before = lambda old, a: (
        jax.random.wrap_key_data(a, impl=jax.random.key_impl(old)) if is_key(old) else a
    )
    return jax.tree.map(as_before, tree, new)


def count_numbers(tree: Tree) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def byte_size(tree: Tree) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))
