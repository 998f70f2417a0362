"""What happens round every layer's `apply`: checks, conversion, precision, padding and compilation."""

import contextlib
import contextvars
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..arrays import Tree, as_array, as_key, check_precision, is_float, map_arrays, widened
from ..descriptions import Description, as_code, is_builtin
from ..results import names_in, params_of
from ..runtime.eager import run_whole
from ..traces.formulas import formula_of
from ..traces.graph import trace
from ..traces.rows import ROWS_APART
from ..trees import STATE, Frozen, cast, in_state
from .common import opened
from .fit import check_params
from .padded import Padded, cleared, without_lengths
from .sizes import NoExample, SizeError

# True while jaxflux itself is tracing, where compiling a layer separately would gain nothing.
_inlined = contextvars.ContextVar("inlined", default=False)
# While `minimize` validates, no layer trains. It is part of the key of JAX's caches.
validating: Any = jax.make_user_context(False)


class _Caller(NamedTuple):
    """The layer whose `apply` is running. For a user's, `moved` lists inner layers whose statistics did."""

    training: bool = False
    params: Tree = None
    moved: list[Any] | None = None


_caller = contextvars.ContextVar[_Caller | None]("caller", default=None)


@contextlib.contextmanager
def setting(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def inlined() -> contextlib.AbstractContextManager[None]:
    return setting(_inlined, True)


def full_precision() -> contextlib.AbstractContextManager[Any]:
    """Makes float32 mean float32 on a GPU or TPU too, unless the user has chosen a precision."""
    return jax.default_matmul_precision(jax.default_matmul_precision.value or "highest")


def compute_dtype(params: Tree) -> Any:
    """The dtype that a model computes in: the widest of its weights, or None. Statistics don't count."""
    if isinstance(params, dict):
        params = [entry for name, entry in params.items() if name != STATE]
    if type(params) in (tuple, list):
        dtypes = {dtype for dtype in map(compute_dtype, params) if dtype is not None}
    else:
        floats = (leaf for leaf in jax.tree.leaves(params) if hasattr(leaf, "dtype") and is_float(leaf))
        dtypes = {jax.dtypes.canonicalize_dtype(leaf.dtype) for leaf in floats}
    return functools.reduce(jnp.promote_types, dtypes) if dtypes else None


def guarded[Apply: Callable[..., tuple[Any, Tree]]](apply: Apply) -> Apply:
    """The `apply` that users call, from the one that a layer wrote."""
    traced = functools.partial(_traced, apply)

    owner = apply.__qualname__.rpartition(".")[0]

    @functools.wraps(apply)
    def call(
        layer: Any, params: Tree, x: Any = None, *, training: bool | None = None, key: Any = None
    ) -> tuple[Any, Tree]:
        if x is None or hasattr(params, "shape"):
            raise TypeError(
                "a model holds no parameters, so they come first in each call: "
                "params = model.init(0), then model(params, x). In a Composite's compose, call "
                "layers.name(x) in place of self.name(x)"
            )
        key, caller = None if key is None else as_key(key), _caller.get()
        training = False if validating.value else training
        if caller is None:
            if not isinstance(x, jax.Array):
                x = layer._by_name(x, names_in(params))
            check_precision(params := params_of(params))
        elif training is None and caller.training:
            _check_mode_is_meant(traced, layer, params, x, caller.params)
        if caller is None and _is_in_taylor_mode(params, x):
            y, params = _written_out(
                functools.partial(traced, layer, training=bool(training), key=key), params, x
            )
        elif caller and caller.moved is not None and training:
            given = params
            with inlined():
                y, params = traced(layer, params, x, True, key)
            caller.moved.extend([layer] * _statistics_differ(given, params))
        elif _inlined.get() or not is_builtin(layer):
            y, params = traced(layer, params, x, bool(training), key)
        else:
            # The compiled program converts an array that JAX can take as it is.
            if not (isinstance(x, jax.Array) or (type(x) is np.ndarray and x.dtype == np.float32)):
                x = layer.convert(x, _input_dtype(params))
            elif layer.traits.keeps_integers:
                layer.check_values(x)
            whole = _whole(layer, owner, bool(training))
            found = run_whole(whole, params, x, key)
            y, state = _jitted(whole, params, x, key) if found is NotImplemented else found
            if training:
                params = jax.tree.map(lambda old, new: old if new is None else new, params, state)
        if caller is None and not isinstance(x, jax.Array):
            # JAX may still be reading a NumPy array in place, which its owner is free to change now.
            _wait_for(y)
        # A layer that holds this one hands the lengths of padded sequences on.
        return y if caller or isinstance(y, jax.Array) else without_lengths(y), params

    return call  # type: ignore[return-value]


class _Whole(Description, builtin=True):
    """One of our layers with all that is in it, from the `apply` of its base class `owner`."""

    layer: Any
    owner: str
    training: bool

    def __call__(self, params: Tree, x: Any, key: Any) -> tuple[Any, Tree]:
        base = next(cls for cls in type(self.layer).__mro__ if cls.__qualname__ == self.owner)
        with inlined():
            y, new = _traced(inspect.unwrap(vars(base)["apply"]), self.layer, params, x, self.training, key)
        # Only statistics can change, and returning the weights would copy them.
        statistics = lambda path, leaf: leaf if in_state(path) else None
        return y, jax.tree.map_with_path(statistics, new) if self.training else None


_whole = functools.lru_cache(1024)(_Whole)
_jitted = jax.jit(lambda whole, *args: whole(*args), static_argnums=0)


def _is_in_taylor_mode(params: Tree, x: Any) -> bool:
    # Whoever uses `jet` has imported it.
    kind = getattr(sys.modules.get("jax.experimental.jet"), "JetTracer", None)
    return kind is not None and any(isinstance(leaf, kind) for leaf in jax.tree.leaves((params, x)))


def _written_out(function: Callable[..., Any], params: Tree, x: Any) -> Tree:
    """`function` as bare operations. `jet` follows no loop, and no rule for a derivative."""
    graph, shapes = trace(jax.disable_jit()(function), params, x)
    return jax.tree.unflatten(
        jax.tree.structure(shapes), graph.run(list(map(jnp.asarray, jax.tree.leaves((params, x)))))
    )


def _wait_for(y: Any) -> None:
    for array in [y] if isinstance(y, jax.Array) else jax.tree.leaves(y):
        if isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer):
            array.block_until_ready()


def _is_short(dtype: Any) -> bool:
    return dtype is not None and dtype.itemsize < 4


def _input_dtype(params: Tree) -> Any:
    return jnp.dtype(jnp.float32) if _is_short(dtype := compute_dtype(params)) else dtype


def _traced[Apply: Callable[..., tuple[Any, Tree]]](
    apply: Apply, layer: Any, params: Tree, x: Any, training: bool, key: Any
) -> tuple[Any, Tree]:
    given, dtype = params, compute_dtype(params)
    if layer._computes:
        check_params(layer, params)
    x = jax.tree.map(
        jnp.asarray, layer.convert(opened(x), _input_dtype(params) if layer._computes else dtype)
    )
    # Between layers a 16-bit model's values are short. Within one, sums and slopes need more digits.
    rounded = compute_dtype(jax.tree.leaves(x)) if dtype is None else dtype
    if widens := layer._computes and _is_short(rounded):
        params, x = cast((params, x), jnp.float32)
    state = params.get(STATE) if isinstance(params, dict) else None
    if state is not None:
        params = {**params, STATE: jax.lax.stop_gradient(state)}
    training = training and not isinstance(state, Frozen)
    moved: Any = [] if training and layer._computes and not is_builtin(layer) else None
    # A user's `apply` may assign to the dicts that it gets, which are its caller's too.
    own = params if is_builtin(layer) else jax.tree.map(lambda leaf: leaf, params)
    with (
        jax.default_matmul_precision("tensorfloat32") if widens else full_precision(),
        contextlib.nullcontext() if layer.traits.mixes_samples else jax.named_scope(ROWS_APART),
        setting(_caller, _Caller(training, given, moved)),
    ):
        if isinstance(x, Padded) and layer.traits.stepwise:
            if is_float(x.x) and x.x.ndim == x.lengths.ndim + 1:
                raise SizeError(layer, f"expects Padded (batch, time, features), but got shape {x.x.shape}")
            layer.check_steps(params, x.x)
            y, new = apply(layer, own, x.x, training=training, key=key)
            y = cleared(Padded(y, x.lengths))
        else:
            y, new = apply(layer, own, x, training=training, key=key)
    if moved and any(in_state(path) for path, _ in jax.tree.leaves_with_path(params)):  # noqa: SIM102
        if not _statistics_differ(params, new):
            raise TypeError(
                f"{as_code(layer, None)} drops the new running statistics of {as_code(moved[0], None)}, "
                f"which "
                "would never learn them. Its apply must give back the parameters that the inner apply gives"
            )
    new = given if new is params else _in_place_of(given, new, keeps_weights=widens)
    return cast(y, rounded) if widens else y, new


def _statistics_differ(old: Tree, new: Tree) -> bool:
    pairs = zip(jax.tree.leaves_with_path(old), jax.tree.leaves(new))
    return any(in_state(path) and before is not after for (path, before), after in pairs)


def in_float32(function: Callable[..., Any], *inputs: Any) -> Any:
    """`function(*inputs)` in the types that it gives, but computed in float32 where an input is shorter."""
    if not any(hasattr(a, "dtype") and is_float(a) and _is_short(a.dtype) for a in jax.tree.leaves(inputs)):
        return function(*inputs)
    shapes = jax.eval_shape(lambda *inputs: function(*inputs), *inputs)
    wide = function(*jax.tree.map(lambda a: widened(a) if is_float(a) else a, inputs))
    return jax.tree.map(lambda y, like: jnp.asarray(y, like.dtype), wide, shapes)


def in_shortest_float(tree: Tree) -> Tree:
    """`tree` with all its floats in the 16-bit format that one of them has, if any has."""
    floats = (a.dtype for a in jax.tree.leaves(tree) if hasattr(a, "dtype") and is_float(a))
    return tree if (short := next(filter(_is_short, floats), None)) is None else cast(tree, short)


def _in_place_of(given: Tree, new: Tree, *, keeps_weights: bool) -> Tree:
    """The parameters that a layer gave back, in the structure and with the marks of those that it got."""
    (old, structure), leaves = jax.tree.flatten(given), jax.tree.leaves(new)
    if len(leaves) != len(old):
        raise TypeError("apply must give (output, params), with the whole of the parameters that it got")
    if keeps_weights:
        leaves = [leaf if leaf.dtype == before.dtype else before for before, leaf in zip(old, leaves)]
    return jax.tree.unflatten(structure, leaves)


def _check_mode_is_meant(traced: Any, layer: Any, params: Tree, x: Any, callers_params: Tree) -> None:
    """For a layer that a training one calls with no mode: refuses it if training would make a difference."""
    is_frozen = lambda node: isinstance(node, Frozen)
    for tree in params, callers_params:
        if (nodes := jax.tree.leaves(tree, is_leaf=is_frozen)) and all(map(is_frozen, nodes)):
            return
    if jax.tree.leaves(params) and not jax.tree.leaves(callers_params):
        return  # Weights from elsewhere, such as a pretrained net in a lambda, never learn either.

    def formula(training: bool) -> int:
        run = lambda params, x: traced(layer, params, x, training, jax.random.key(0))
        with inlined():
            return formula_of(trace(run, params, layer.convert(x, _input_dtype(params)))[0])

    if formula(True) != formula(False):
        raise TypeError(
            f"{as_code(layer, None)} acts differently in training, but is called as in inference. Where you "
            f"call "
            "it, write apply(self, params, x, *, training=False, key=None) in place of forward, and pass "
            "the mode "
            "on with inner.apply(params, x, training=training, key=key), or with super().apply in a "
            "subclass. If "
            "inference is what you mean, pass training=False"
        )


def apply_inside(layer: Any, params: Tree, x: Any, training: bool = False, key: Any = None) -> Any:
    """The output as the next layer gets it, where `Padded` keeps its lengths."""
    with inlined(), setting(_caller, _Caller()):
        return layer.apply(params, x, training=training, key=key)[0]


def placeholder(x: Any) -> Any:
    """Arrays of zeros shaped like `x`, which take no memory."""

    def zeros(leaf: Any) -> np.ndarray:
        leaf = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else as_array(leaf)
        return np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape)

    return map_arrays(zeros, x)


def output_example(layer: Any, params: Tree, x: Any) -> Any:
    """For `setup`: the example that the layer after `layer` gets."""
    if isinstance(x, NoExample):
        return x
    with jax.disable_jit(False):
        if is_builtin(layer):
            return placeholder(_builtin_output.eval_shape(layer, params, x))
        return placeholder(jax.eval_shape(lambda params, x: apply_inside(layer, params, x), params, x))


_builtin_output = jax.jit(apply_inside, static_argnums=0)
