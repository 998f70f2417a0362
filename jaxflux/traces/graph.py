"""A function's trace as one flat list of operations, with its inner calls written out."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from ..arrays import Tree, is_key
from ..kernels import tuned_for_cpu

# Each of these runs one inner program on its operands.
CALLS = ("jit", "closed_call", "composite", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call", "remat2")


@dataclasses.dataclass(eq=False)
class Value:
    """An input, a `constant`, or an output of the operation `source`."""

    aval: Any
    source: Operation | None = None
    constant: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())


@dataclasses.dataclass(eq=False)
class Operation:
    """`scopes` are the names that `jax.named_scope` gave it, outermost first."""

    primitive: Any
    inputs: list[Value]
    outputs: list[Value]
    settings: dict[str, Any]
    scopes: tuple[str, ...]
    # The settings of JAX under which it was traced.
    context: Any = None

    @property
    def name(self) -> str:
        return self.primitive.name

    def apply(self, operands: Sequence[Any]) -> list[Any]:
        with self.context.manager if self.context else contextlib.nullcontext():
            results = self.primitive.bind(*operands, **self.primitive.get_bind_params(self.settings))
        return results if self.primitive.multiple_results else [results]


class Graph(NamedTuple):
    inputs: list[Value]
    operations: list[Operation]
    outputs: list[Value]

    def needed_for(self, outputs: Iterable[Value], *, empty_too: bool = False) -> list[Operation]:
        """The operations on which these values depend, in order. Empty arrays count only if asked for."""
        needed, kept = set(outputs), []
        for operation in reversed(self.operations):
            if not needed.isdisjoint(operation.outputs):
                kept.append(operation)
                needed.update(value for value in operation.inputs if empty_too or 0 not in value.shape)
        return kept[::-1]

    def run(self, inputs: Sequence[Any], watch: Callable[..., None] = lambda *_: None) -> list[Any]:
        """Computes the outputs, one operation at a time. `watch` sees each with its operands and results."""
        values = dict(zip(self.inputs, inputs))
        for operation in self.needed_for(self.outputs, empty_too=True):
            operands = [values.get(value, value.constant) for value in operation.inputs]
            results = operation.apply(operands)
            values.update(zip(operation.outputs, results))
            watch(operation, operands, results)
        return [values.get(value, value.constant) for value in self.outputs]


def trace(function: Callable[..., Any], *args: Tree, every_branch: bool = False) -> tuple[Graph, Tree]:
    """The graph of `function` in the plain kernels, and the shapes of its outputs.

    With `every_branch`, a `cond` is written out as all its branches, and a choice for each output.
    """
    program, shapes = plain_jaxpr(function, *args)
    return graph_of(program, every_branch=every_branch), shapes


def plain_jaxpr(function: Callable[..., Any], *args: Tree) -> tuple[Any, Tree]:
    with tuned_for_cpu(False), jax.disable_jit(False), jax.debug_nans(False):
        # JAX would remember the trace of a function that it has seen, though a global may have changed.
        return jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*args)


def graph_of(
    program: Any, scopes: tuple[str, ...] = (), every_branch: bool = False, calls: Sequence[str] = CALLS
) -> Graph:
    inputs = [Value(variable.aval) for variable in getattr(program, "jaxpr", program).invars]
    operations: list[Operation] = []
    return Graph(inputs, operations, _write_out(program, inputs, scopes, operations, every_branch, calls))


def _write_out(
    program: Any,
    inputs: list[Value],
    outer: tuple[str, ...],
    found: list[Operation],
    every_branch: bool,
    calls: Sequence[str],
) -> list[Value]:
    jaxpr = getattr(program, "jaxpr", program)
    values = dict(zip(jaxpr.invars, inputs))
    values |= {v: Value(v.aval, None, c) for v, c in zip(jaxpr.constvars, getattr(program, "consts", ()))}
    read = lambda v: Value(v.aval, None, v.val) if isinstance(v, core.Literal) else values[v]

    def add(
        primitive: Any, operands: list[Value], like: Sequence[Any], settings: dict[str, Any]
    ) -> list[Value]:
        found.append(operation := Operation(primitive, operands, [], settings, scopes, equation.ctx))
        operation.outputs += [Value(one.aval, operation) for one in like]
        return operation.outputs

    for equation in jaxpr.eqns:
        name, settings, operands = equation.primitive.name, equation.params, list(map(read, equation.invars))
        scopes = (*outer, *scopes_of(equation))
        if name in calls:
            outputs = _write_out(
                settings.get("jaxpr") or settings["call_jaxpr"], operands, scopes, found, every_branch, calls
            )
        elif name == "cond" and every_branch:
            results = [
                _write_out(one, operands[1:], scopes, found, True, calls) for one in settings["branches"]
            ]
            outputs = [
                add(jax.lax.select_n_p, [operands[0], *cases], [cases[0]], {})[0] for cases in zip(*results)
            ]
        else:
            outputs = add(equation.primitive, operands, equation.outvars, settings)
        values.update(zip(equation.outvars, outputs))
    return list(map(read, jaxpr.outvars))


def scopes_of(equation: Any) -> list[str]:
    return [scope.name for scope in equation.source_info.name_stack.stack]


def inner_programs(operation: Operation) -> list[Any]:
    """The bodies of a loop, or the branches of a choice."""
    entries = (e for s in operation.settings.values() for e in (s if isinstance(s, tuple) else (s,)))
    return [entry for entry in entries if isinstance(entry, core.Jaxpr | core.ClosedJaxpr)]


def plain_settings(operation: Operation, leave_out: Sequence[str] = ()) -> dict[str, Any]:
    """The settings that are numbers, names or tuples of those."""

    def is_plain(value: Any) -> bool:
        return all(map(is_plain, value)) if isinstance(value, tuple) else isinstance(value, _PLAIN)

    return {name: v for name, v in operation.settings.items() if name not in leave_out and is_plain(v)}


_PLAIN = (int, float, str, type(None), np.number, np.dtype)


def digest(array: Any) -> Hashable:
    """A small value that is equal only for equal arrays."""
    values = np.asarray(jax.random.key_data(array) if is_key(array) else array)
    data = values.tobytes()
    return values.shape, values.dtype, data if len(data) <= 32 else hashlib.sha256(data).digest()
