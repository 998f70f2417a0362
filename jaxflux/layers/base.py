"""The `Layer` protocol."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ..activation_functions import identity, treats_samples_apart
from ..arrays import Tree, as_array, as_key, float_dtype, is_float, map_arrays
from ..descriptions import Description, is_builtin
from ..trees import STATE, FixedState, in_state
from .padded import Padded, cleared, without_lengths
from .sizes import NoExample, SizeError

__all__ = ["Layer"]

Activation = Callable[[jax.Array], jax.Array]
Key = jax.Array | None

# True while jaxflux itself is tracing, where compiling a layer separately would gain nothing.
_inlined = contextvars.ContextVar("inlined", default=False)


@contextlib.contextmanager
def inlined() -> Iterator[None]:
    token = _inlined.set(True)
    try:
        yield
    finally:
        _inlined.reset(token)


def full_precision() -> contextlib.AbstractContextManager[Any]:
    """Makes float32 mean float32 on a GPU or TPU too, unless the user has chosen a precision."""
    return jax.default_matmul_precision(jax.default_matmul_precision.value or "highest")


def _guarded(apply: Callable[..., tuple[Any, Tree]]) -> Callable[..., tuple[Any, Tree]]:
    """Gives every layer's `apply` the same input conversion, precision and compilation."""

    def traced(layer: "Layer", params: Tree, x: Any, training: bool, key: Key) -> tuple[Any, Tree]:
        state = params.get(STATE) if isinstance(params, dict) else None
        if state is not None:
            params = {**params, STATE: jax.lax.stop_gradient(state)}
        training = training and not isinstance(state, FixedState)
        with full_precision():
            if isinstance(x, Padded) and layer.stepwise:
                if is_float(x.x) and x.x.ndim == x.lengths.ndim + 1:
                    raise SizeError(
                        layer, f"expects Padded (batch, time, features), but got shape {x.x.shape}"
                    )
                y, params = apply(layer, params, x.x, training=training, key=key)
                return cleared(Padded(y, x.lengths)), params
            return apply(layer, params, x, training=training, key=key)

    @functools.partial(jax.jit, static_argnums=(0, 3))
    def compiled(layer: "Layer", params: Tree, x: Any, training: bool, key: Key) -> tuple[Any, Tree]:
        with inlined():
            y, new_params = traced(layer, params, layer.convert(x, compute_dtype(params)), training, key)
        # Only statistics can change, and returning the weights would copy them.
        statistics = lambda path, leaf: leaf if in_state(path) else None
        return y, jax.tree.map_with_path(statistics, new_params) if training else None

    @functools.wraps(apply)
    def guarded(
        layer: "Layer", params: Tree, x: Any = None, *, training: bool = False, key: Any = None
    ) -> tuple[Any, Tree]:
        y, params = with_lengths(layer, params, x, training, key)
        return y if isinstance(y, jax.Array) else without_lengths(y), params

    def with_lengths(layer: "Layer", params: Tree, x: Any, training: bool, key: Any) -> tuple[Any, Tree]:
        if x is None or hasattr(params, "shape"):
            raise TypeError(
                "a model holds no parameters, so they come first in each call: "
                "params = model.init(0), then model(params, x)"
            )
        key = None if key is None else as_key(key)
        if _inlined.get() or not is_builtin(layer):
            x = jax.tree.map(jnp.asarray, layer.convert(x, compute_dtype(params)))
            return traced(layer, params, x, training, key)
        # The compiled program converts an array that JAX can take as it is.
        if not (isinstance(x, jax.Array) or (type(x) is np.ndarray and x.dtype == np.float32)):
            x = layer.convert(x, compute_dtype(params))
        elif layer.keeps_integers:
            layer.check_values(x)
        y, state = compiled(layer, params, x, bool(training), key)
        if training:
            params = jax.tree.map(lambda old, new: old if new is None else new, params, state)
        return y, params

    vars(guarded)["with_lengths"] = with_lengths
    return guarded


def apply_inside(
    layer: "Layer", params: Tree, x: Any, training: bool = False, key: Key = None
) -> tuple[Any, Tree]:
    """`layer.apply` for a container: `Padded` outputs keep their lengths, for the next layer."""
    return vars(type(layer).apply)["with_lengths"](layer, params, x, training, key)


def compute_dtype(params: Tree) -> DTypeLike | None:
    """The dtype that a model computes in: that of its weights. Statistics may be wider."""
    if isinstance(params, dict):
        params = [entry for name, entry in params.items() if name != STATE]
    if type(params) in (tuple, list):
        return next((dtype for dtype in map(compute_dtype, params) if dtype is not None), None)
    dtype = float_dtype(params)
    return None if dtype is None else jax.dtypes.canonicalize_dtype(dtype)


class Layer(Description):
    """A description of a computation. It holds no arrays: `init` makes them, and each call takes them.

    A subclass is a frozen dataclass. It writes `setup` and `forward`, or `apply` in place of `forward`
    if it needs the training mode, a random key, running statistics or layers of its own that do.

    >>> class Shift(jf.Layer):
    ...     start: float = 0.0
    ...     def setup(self, key, x):
    ...         return {"offset": jnp.full((1, x.shape[-1]), self.start)}
    ...     def forward(self, params, x):
    ...         return x + params["offset"]
    >>> model = jf.Chain(Shift(1.0), jf.relu)
    >>> model(model.init(0, np.zeros((1, 2))), [[-3, 2]]).tolist()
    [[0.0, 3.0]]
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "apply" in vars(cls):
            cls.apply = _guarded(vars(cls)["apply"])  # type: ignore[method-assign]

    def setup(self, key: jax.Array, x: Any) -> Tree:
        """The parameters. `x` has the input's shape and dtype, and holds zeros."""
        return {}

    def forward(self, params: Tree, x: Any) -> Any:
        """The output, for a layer that acts the same in training and in inference."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(self, params, x)")

    def init(self, seed_or_key: Any = None, example: Any = None) -> Tree:
        """New parameters. `example` is a batch of inputs, needed where a size is `auto`."""
        if seed_or_key is None:
            raise TypeError("init needs a seed or a key: model.init(0), or model.init(0, example)")
        key = as_key(seed_or_key)
        if example is None or isinstance(example, NoExample):
            return self.setup(key, NoExample(self))
        example = self.convert(example if isinstance(example, list) else placeholder(example), None)
        steps = example.x if isinstance(example, Padded) and self.stepwise else example
        params = self.setup(key, placeholder(steps))
        if not self.children():
            output_example(self, params, example)
        return params

    @_guarded
    def apply(self, params: Tree, x: Any, *, training: bool = False, key: Key = None) -> tuple[Any, Tree]:
        """The output, and the parameters with their running statistics brought up to date."""
        return self.forward(params, x), params

    def __call__(self, params: Tree, x: Any = None) -> Any:
        """Inference: no randomness, and the statistics are only read."""
        return self.apply(params, x)[0]

    def children(self) -> dict[Any, "Layer"]:
        """The layers inside this one, in order, each under its key in the parameters."""
        return {}

    def split_activation(self) -> tuple["Layer", Activation | None]:
        """This layer without its final activation, and that activation; None where it isn't known."""
        return self, None

    @property
    def keeps_integers(self) -> bool:
        """Whether integer and boolean inputs may be indices or masks, which must not become floats."""
        own = type(self).__module__.startswith("jaxflux.layers")
        return not own or any(child.keeps_integers for child in self.children().values())

    @property
    def stepwise(self) -> bool:
        """Whether each step of a sequence is treated by itself, so that the layer needn't know `Padded`."""
        return False

    @property
    def mixes_samples(self) -> bool:
        """Whether, in training, one sample's output may depend on the others in its batch."""
        if not (is_builtin(self) and treats_samples_apart(getattr(self, "activation", identity))):
            return True
        return any(child.mixes_samples for child in self.children().values())

    @property
    def batch_ndim(self) -> int:
        """The fewest axes of an output whose first is the batch. With fewer, it is one sample's."""
        return 1

    def check_values(self, x: Any) -> None:
        """Refuses values that compiled code couldn't report, such as an index out of range. Skips tracers."""

    def convert(self, x: Any, dtype: DTypeLike | None) -> Any:
        """`x` checked and as arrays, with floats in `dtype`. NumPy arrays stay on the host."""
        self.check_values(x)
        return self._as_arrays(x, dtype)

    def _as_arrays(self, x: Any, dtype: DTypeLike | None) -> Any:
        if type(x) is tuple:
            return tuple(self._as_arrays(part, dtype) for part in x)
        if isinstance(x, Padded):
            steps, lengths = cleared(x)
            return Padded(self._as_arrays(steps, dtype), lengths)
        # Integers inside another container are never features.
        is_array = isinstance(x, list) or jax.tree_util.all_leaves([x])
        keep = self.keeps_integers or not is_array
        return map_arrays(lambda leaf: to_dtype(as_array(leaf), dtype, keep), x)


def to_dtype(array: Any, dtype: DTypeLike | None, keep_integers: bool) -> Any:
    """Floats in `dtype` (None keeps what JAX allows), and integers too unless they are kept, as int32."""
    if is_float(array):
        target = jax.dtypes.canonicalize_dtype(array.dtype if dtype is None else dtype)
    elif jnp.issubdtype(array.dtype, jnp.complexfloating) or (keep_integers and array.dtype == bool):
        return array
    elif keep_integers:
        target = jax.dtypes.canonicalize_dtype(np.int32 if np.can_cast(array.dtype, np.int32) else np.int64)
    else:
        target = np.dtype(np.float32 if dtype is None else dtype)
    if array.dtype == target:
        return array
    if isinstance(array, np.ndarray) and array.size and not any(array.strides):
        return np.broadcast_to(array.flat[0].astype(target), array.shape)
    return array.astype(target)


class Activated(Layer):
    """A layer whose last operation is its `activation` field."""

    def __post_init__(self) -> None:
        activation = vars(self)["activation"]
        if not callable(activation):
            raise TypeError(
                f"{type(self).__name__}: the activation must be a function, but is {activation!r}"
            )

    def split_activation(self) -> tuple[Layer, Activation | None]:
        if not type(self).__module__.startswith("jaxflux.layers"):
            return self, None
        return dataclasses.replace(self, activation=identity), vars(self)["activation"]  # type: ignore[call-arg]


def placeholder(x: Any) -> Any:
    """Arrays of zeros shaped like `x`, which take no memory."""

    def zeros(leaf: Any) -> np.ndarray:
        leaf = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else as_array(leaf)
        return np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape)

    return map_arrays(zeros, x)


def output_example(layer: Layer, params: Tree, x: Any) -> Any:
    """For `setup`: the example that the layer after `layer` gets."""
    if isinstance(x, NoExample):
        return x
    if is_builtin(layer):
        return placeholder(_builtin_output.eval_shape(layer, params, x))
    with inlined():
        return placeholder(jax.eval_shape(lambda params, x: apply_inside(layer, params, x)[0], params, x))


@functools.partial(jax.jit, static_argnums=0)
def _builtin_output(layer: Layer, params: Tree, x: Any) -> Any:
    with inlined():
        return apply_inside(layer, params, x)[0]
