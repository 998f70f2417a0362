"""Compiled inference over any number of rows, in bounded memory."""

import functools
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from .arrays import Tree, as_array, check_count, check_precision, map_arrays, on_host, signature, wide_dtype
from .columns.records import Names
from .data.batches import Peekable, has_targets, is_loader, is_one_batch, is_plain, readings_of, whole_batches
from .data.checks import require_same_parameters, require_same_rows
from .data.loader import DataLoader
from .data.per_host import PerHost, for_placement, from_each_host
from .descriptions import Description, is_builtin
from .kernels import is_debugging
from .layers import Layer
from .layers.calling import compute_dtype, placeholder
from .layers.facts import INFERENCE, rows_are_independent
from .layers.nesting import as_layer
from .layers.sizes import SizeError
from .results import as_one, names_in, params_of
from .runtime.choosing import working_on
from .runtime.eager import run_whole
from .runtime.hosts import Hosts
from .runtime.placement import Placement
from .runtime.plan import given_plan
from .runtime.programs import program
from .runtime.slicing import FEW_ROWS, inference_rows
from .runtime.spread import over_devices
from .traces.graph import trace

__all__ = ["predict"]


class _Inference(Description, builtin=True):
    model: Layer

    def __call__(self, params: Tree, x: Any) -> Any:
        return self.model(params, x)


_inference = functools.lru_cache(1024)(_Inference)


def predict(model: Any, params: Tree, x: Any, *, batch_size: int | None = None, devices: Any = None) -> Any:
    """`model(params, x)` as NumPy arrays, compiled, and computed a slice of rows at a time.

    `x` may be memory-mapped, and `params` a `Run`, which stands for its best parameters if it has kept any.
    A frame's columns are found by the names that the run or the model knows. A slice has `batch_size` rows,
    or by default is sized from the model. A model of which the trace doesn't prove that it treats each row by
    itself runs whole. If `x` is a loader, the outputs of its batches are joined. Targets are passed over,
    unless the model could take them as inputs too, which is an error. A batch `(x,)` holds only inputs.

    `devices` share the rows of each slice. By default they are those over which the parameters or `x` are
    sharded, or else the one that the parameters were put on. `per_host(x)` gives each host its own outputs.

    >>> model = jf.Dense(3, 2)
    >>> jf.predict(model, model.init(0), np.zeros((100_000, 3))).shape
    (100000, 2)
    """
    model, params = as_one(model, params)
    model, names, params = as_layer(model), names_in(params), params_of(params)
    if (
        batch_size is None
        and devices is None
        and (y := _for_few_rows(model, params, x)) is not NotImplemented
    ):
        return y
    if batch_size is not None:
        check_count("batch_size", batch_size, 1)
    with working_on(devices, params, x if is_one_batch(x) or is_plain(x, DataLoader) else None) as placement:
        require_same_parameters(params, placement)
        params = placement.put(as_arrays(params)) if placement.ids else params
        compute = functools.partial(_for_arrays, model, params, placement, batch_size)
        if isinstance(x := for_placement(x, placement), PerHost):
            return _for_own_rows(model, params, names, x.data, compute, placement.hosts)
        if is_loader(x):
            return _joined(list(map(compute, _inputs_of(model, params, names, x))))
        return _for_one_input(model, params, names, x, compute)


def _for_one_input(model: Layer, params: Tree, names: Names | None, x: Any, compute: Any) -> Any:
    try:
        return compute(_as_input(model, params, names, x))
    except (TypeError, SizeError) as error:
        if not has_targets(x):
            raise
        raise ValueError(
            f"{error}. The dict with the keys {list(x)} went to the model whole. If it is a batch with "
            "targets, pass only its inputs, or a list of batches: [batch]"
        ) from error


def _for_few_rows(model: Layer, params: Tree, x: Any) -> Any:
    """The short way for a controller or a server, which calls thousands of times with a ready row."""
    is_ready = type(x) is np.ndarray and x.dtype == np.float32 and x.ndim and len(x) <= FEW_ROWS
    if not (is_ready and model._is_builtin) or model.traits.keeps_integers:
        return NotImplemented
    check_precision(params)
    if (y := run_whole(_inference(model), params, x)) is NotImplemented:
        return y
    return np.array(y) if isinstance(y, jax.Array) else jax.tree.map(np.array, y)


def _as_input(model: Layer, params: Tree, names: Names | None, x: Any) -> Any:
    if type(x) is np.ndarray and x.dtype.kind == "f":
        return x
    x = model._by_name(x, names)
    return (
        model.convert(x, wide_dtype(compute_dtype(params)))
        if isinstance(x, list)
        else map_arrays(as_array, x)
    )


def _for_arrays(model: Layer, params: Tree, placement: Placement, batch_size: int | None, x: Any) -> Any:
    is_short = batch_size is None and all(a.shape[:1] <= (FEW_ROWS,) for a in jax.tree.leaves(x))
    if is_short and is_builtin(model) and not placement.ids:
        return jax.tree.map(np.array, model(params, x))
    require_same_rows(x, "the inputs", placement)
    outputs = None
    for rows, part in predictions(model, as_arrays(params), x, placement, batch_size):
        if rows is None:
            return jax.tree.map(np.array, part)
        if outputs is None:
            total = signature(x).rows or 0
            outputs = jax.tree.map(lambda y, total=total: np.empty((total, *y.shape[1:]), y.dtype), part)
        for output, piece in zip(jax.tree.leaves(outputs), jax.tree.leaves(part)):
            output[rows] = piece
    return outputs


def _for_own_rows(model: Layer, params: Tree, names: Names | None, x: Any, compute: Any, hosts: Hosts) -> Any:
    inputs = _inputs_of(model, params, names, x) if is_loader(x) else [_as_input(model, params, names, x)]
    outputs = ((host, compute(x)) for host, x in from_each_host(iter(inputs), hosts))
    return _joined([y for host, y in outputs if host == hosts.own])


def _inputs_of(model: Any, params: Tree, names: Names | None, loader: Any) -> Iterator[Any]:
    batches = Peekable(whole_batches(loader))
    batches.peek(1)  # Refuses a loader that is empty.
    chosen: dict[tuple[str, ...], str] = {}
    for readings in map(readings_of, batches):
        if (form := tuple(readings)) not in chosen:
            chosen[form] = _choose(model, params, names, readings)
        yield _as_input(model, params, names, readings[chosen[form]])


def _joined(outputs: list[Any]) -> Any:
    if len(shapes := {tuple(y.shape[1:] for y in jax.tree.leaves(one)) for one in outputs}) > 1:
        raise ValueError(
            f"the outputs can't be joined, as their rows have the shapes {sorted(shapes)}: "
            "call predict for each batch"
        )
    return jax.tree.map(lambda *parts: np.concatenate(parts), *outputs)


def _choose(model: Layer, params: Tree, names: Names | None, readings: dict[str, Any]) -> str:
    """The one reading of a batch that the model takes. A model may take `a` as well as `(a, b)`."""
    if names and names.inputs:
        parts = lambda x: len(x) if type(x) is tuple else 0
        readings = {code: x for code, x in readings.items() if parts(x) == len(names.parts)} or readings
    if len(readings) == 1 and not any(isinstance(x, dict) for x in readings.values()):
        return next(iter(readings))
    fitting: dict[Any, str] = {}
    errors: dict[str, Exception] = {}
    for code, x in readings.items():
        try:
            # Readings that differ only in entries which the model never reads are one.
            fitting.setdefault(_entries_read(model, params, _as_input(model, params, names, x)), code)
        except Exception as error:  # noqa: BLE001 - a user's layer may refuse its input in any way
            errors[code] = error
    if len(fitting) == 1:
        return next(iter(fitting.values()))
    remedy = "Give batches that are tuples of one entry, (x,), where x is all that the model gets"
    if fitting:
        raise ValueError(
            f"the model takes {' as well as '.join(fitting.values())}, so it isn't known which entries of a "
            f"batch are its inputs and which are targets. {remedy}"
        )
    tried = (f"  with {code}: {error}" for code, error in errors.items())
    problem = "the model can't take the inputs of a batch:"
    raise ValueError("\n".join([problem, *tried, remedy])) from next(iter(errors.values()))


def _entries_read(model: Layer, params: Tree, x: Any) -> frozenset[Any]:
    """The paths of the arrays in `x` on which the output depends."""
    graph, y = trace(lambda x: model(params, x), signature(x).abstract())
    if (rows := signature(y).rows) is None or rows != len(jax.tree.leaves(x)[0]):
        raise ValueError("the output doesn't have one row for each sample")
    read = {*graph.outputs, *(value for one in graph.needed_for(graph.outputs) for value in one.inputs)}
    return frozenset(
        path for (path, _), value in zip(jax.tree.leaves_with_path(x), graph.inputs) if value in read
    )


def as_arrays(params: Tree) -> Tree:
    check_precision(params)
    return jax.tree.map(lambda leaf: leaf if isinstance(leaf, jax.Array) else jax.device_put(leaf), params)


def predictions(
    model: Layer,
    params: Tree,
    x: Any,
    placement: Placement,
    batch_size: int | None = None,
    body: Layer | None = None,
) -> Iterator[tuple[slice | None, Tree]]:
    """The outputs of the model, or of its `body`, for one slice of rows after another. None is all rows."""
    dtype, plan, params = wide_dtype(compute_dtype(params)), given_plan(), placement.put(params)
    function = over_devices(_Inference(model if body is None else body), placement)
    total, rows = signature(x).rows, None
    if total is not None and total > (batch_size or 1):
        few = model.convert(placeholder(signature(x).abstract(2)), dtype)
        shapes = model, signature(params), signature(signature(few).abstract(total))
        rows = batch_size or inference_rows(*shapes, placement)
        if batch_size and not rows_are_independent(*shapes, [batch_size], INFERENCE):
            warnings.warn(uncut_warning("batch_size"), stacklevel=4)
            rows = None

    def compiled(x: Any) -> Any:
        return (
            function
            if is_debugging()
            else program(function, (params, x), placement, plan is None or plan.tuned)
        )

    def placed(x: Any) -> Any:
        if not (placement.hosts.are_several and (count := signature(x).rows)):
            return placement.put_rows(model.convert(x, dtype)) if placement.ids else model.convert(x, dtype)
        own = placement.own_rows(count)
        return placement.put_rows(
            model.convert(jax.tree.map(lambda a: a[own], x), dtype), 0, own.start, count
        )

    def started(infer: Any, x: Any) -> Any:
        with placement.hosts.in_step("a prediction", getattr(infer, "checksum", 0)):
            y = infer(params, x)
            return placement.fetch(y) if placement.hosts.are_several else y

    if rows is None or total is None:
        yield None, jax.tree.map(np.asarray, started(compiled(x := placed(x)), x))
        return
    x = jax.tree.map(lambda a: np.asarray(a) if on_host(a) else a, x)
    # The last slice overlaps the one before, so that every slice has the one compiled shape.
    cut = lambda first: placed(jax.tree.map(lambda a: a[min(first, total - rows) :][:rows], x))
    infer = compiled(first_slice := cut(0))
    running = started(infer, first_slice)
    for first in range(0, total, rows):
        finished, running = running, started(infer, cut(first + rows)) if first + rows < total else None
        new = min(rows, total - first)
        yield (
            slice(first, first + new),
            jax.tree.map(lambda y, new=new: np.asarray(y)[rows - new :], finished),
        )


def uncut_warning(option: str) -> str:
    return (
        f"{option}= is not used, and the whole input is taken at once: its rows depend on each other in this "
        "model, or the trace can't prove that they don't. Is it one sequence without a batch axis?"
    )
