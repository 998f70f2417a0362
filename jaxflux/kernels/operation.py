"""An operation with two forms: a plain one in JAX, and one that calls our kernels.

It is a single JAX primitive, so the form is chosen when a program is lowered, and one trace is right for any
device. Whatever has no kernel of its own, such as a second derivative, follows from the plain form.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .cpu.calls import Shape, Target

# In tangents and cotangents, None is zero. In the arguments of `transpose`, it marks those to solve for.
Arrays = Sequence[Any]


@dataclasses.dataclass(frozen=True)
class Operation:
    """Its outputs have the dtype of its first array. Without a `target` it has only the plain form."""

    target: Target | None

    # Under `vmap`: whether to call the kernel for each member, as XLA has no fast form for them all at once.
    maps_in_turn: ClassVar[bool] = False

    def __call__(self, *arrays: Any) -> list[jax.Array]:
        return _primitive.bind(*map(jnp.asarray, arrays), operation=self)

    def shapes(self, *shapes: Shape) -> list[Shape]:
        raise NotImplementedError

    def plain(self, *arrays: Any) -> Arrays:
        raise NotImplementedError

    def native(self, target: Target, *arrays: Any) -> Arrays:
        return self.plain(*arrays)

    def jvp(self, primals: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        moving = [i for i, tangent in enumerate(tangents) if tangent is not None]
        return jax.jvp(
            _of_some(self.plain, primals, moving), [primals[i] for i in moving], [tangents[i] for i in moving]
        )

    def transpose(self, cotangents: Arrays, arrays: Arrays) -> Arrays:
        raise NotImplementedError(f"{self} isn't linear")


@dataclasses.dataclass(frozen=True)
class WithGradient(Operation):
    """One that also writes the gradients for so many of its first outputs. The others are kept for that."""

    differentiated: ClassVar[int] = 1

    def gradients(
        self, inputs: Arrays, outputs: Arrays, cotangents: Arrays, wanted: Sequence[bool]
    ) -> Arrays:
        """For each input that is `wanted`. They must have derivatives themselves."""
        raise NotImplementedError

    def jvp(self, primals: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        outputs, moving = self(*primals), tuple(tangent is not None for tangent in tangents)
        return outputs, _Tangent(self.target, self, moving)(
            *primals, *outputs, *(t for t in tangents if t is not None)
        )


@dataclasses.dataclass(frozen=True)
class _Tangent(Operation):
    """From the inputs and outputs of `inner`, and the tangents of those inputs that move, to the outputs'."""

    inner: WithGradient
    moving: tuple[bool, ...]

    def shapes(self, *shapes: Shape) -> list[Shape]:
        return list(shapes[len(self.moving) : -sum(self.moving)])

    def plain(self, *arrays: Any) -> Arrays:
        tangents = iter(arrays[-sum(self.moving) :])
        return Operation.jvp(
            self.inner, arrays[: len(self.moving)], [next(tangents) if m else None for m in self.moving]
        )[1]

    def transpose(self, cotangents: Arrays, arrays: Arrays) -> Arrays:
        count, known = len(self.moving), len(arrays) - sum(self.moving)
        inputs, outputs, moving = (
            arrays[:count],
            arrays[count:known],
            [i for i, m in enumerate(self.moving) if m],
        )
        filled = [jnp.zeros_like(y) if c is None else c for y, c in zip(outputs, cotangents)]
        if all(cotangent is None for cotangent in cotangents[self.inner.differentiated :]):
            gradients = self.inner.gradients(
                inputs, outputs, filled[: self.inner.differentiated], self.moving
            )
            return [*[None] * known, *(gradients[i] for i in moving)]
        back = jax.vjp(_of_some(self.inner.plain, inputs, moving), *(inputs[i] for i in moving))[1]
        return [*[None] * known, *back(filled)]


@dataclasses.dataclass(frozen=True)
class _Mapped(Operation):
    """`inner` for each member, along the first axis of the arrays whose entry in `axes` is 0."""

    inner: Operation
    axes: tuple[int | None, ...]
    maps_in_turn = True

    def shapes(self, *shapes: Shape) -> list[Shape]:
        single = (shape if axis is None else shape[1:] for shape, axis in zip(shapes, self.axes))
        return [(shapes[self.axes.index(0)][0], *shape) for shape in self.inner.shapes(*single)]

    def plain(self, *arrays: Any) -> Arrays:
        return jax.vmap(self.inner.plain, self.axes)(*arrays)

    def native(self, target: Target, *arrays: Any) -> Arrays:
        mapped = [i for i, axis in enumerate(self.axes) if axis is not None]
        one = _of_some(functools.partial(self.inner.native, target), arrays, mapped)
        return jax.lax.map(lambda members: one(*members), [arrays[i] for i in mapped])

    def jvp(self, primals: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        return jax.vmap(self.inner.jvp, (self.axes, self.axes))(tuple(primals), tuple(tangents))

    def transpose(self, cotangents: Arrays, arrays: Arrays) -> Arrays:
        found = jax.vmap(self.inner.transpose, (0, self.axes))(cotangents, tuple(arrays))
        return [a.sum(0) if a is not None and axis is None else a for a, axis in zip(found, self.axes)]


def _of_some(function: Callable[..., Arrays], arrays: Arrays, places: Sequence[int]) -> Callable[..., Arrays]:
    """`function` of the arrays at `places`, with the others held."""
    return lambda *some: list(function(*(dict(zip(places, some)).get(i, a) for i, a in enumerate(arrays))))


def _types(*types: Any, operation: Operation) -> list[Any]:
    shapes = operation.shapes(*(t.shape for t in types))
    return [jax.core.ShapedArray(shape, types[0].dtype) for shape in shapes]


def _jvp(primals: Arrays, tangents: Arrays, *, operation: Operation) -> tuple[Arrays, Arrays]:
    return operation.jvp(primals, [None if type(tangent) is ad.Zero else tangent for tangent in tangents])


def _transpose(cotangents: Arrays, *arrays: Any, operation: Operation) -> Arrays:
    given = [None if type(cotangent) is ad.Zero else cotangent for cotangent in cotangents]
    if all(cotangent is None for cotangent in given):
        return [None] * len(arrays)
    with jax.default_matmul_precision("highest"):
        found = operation.transpose(given, [None if ad.is_undefined_primal(a) else a for a in arrays])
    return [gradient if ad.is_undefined_primal(a) else None for gradient, a in zip(found, arrays)]


def _batch(arrays: Arrays, axes: Any, *, operation: Operation) -> tuple[Arrays, list[int]]:
    arrays = [array if axis is None else jnp.moveaxis(array, axis, 0) for array, axis in zip(arrays, axes)]
    mapped = _Mapped(operation.target, operation, tuple(None if axis is None else 0 for axis in axes))
    outputs = (
        mapped(*arrays)
        if operation.maps_in_turn and all(a.size for a in arrays)
        else _plain(*arrays, operation=mapped)
    )
    return outputs, [0] * len(outputs)


def _plain(*arrays: Any, operation: Operation) -> Arrays:
    with jax.default_matmul_precision("highest"):
        return list(operation.plain(*arrays))


def _lower_for_cpu(context: Any, *operands: Any, operation: Operation) -> Any:
    if operation.target is None or not _may_call_kernels(context.module_context):
        return mlir.lower_fun(_plain)(context, *operands, operation=operation)
    return mlir.lower_fun(functools.partial(operation.native, operation.target))(context, *operands)


def _may_call_kernels(module: Any) -> bool:
    """An exported program outlives this process's kernels, and XLA can't split a kernel among devices."""
    is_exported = getattr(getattr(module, "lowering_parameters", None), "for_export", True)
    return not is_exported and getattr(module.axis_context, "num_devices", 1) == 1


@functools.partial(jax.jit, static_argnames="operation")
def _compiled(*arrays: Any, operation: Operation) -> Arrays:
    return operation(*arrays)


def _run(*arrays: Any, operation: Operation) -> Arrays:
    with jax.disable_jit(False):
        return _compiled(*arrays, operation=operation)


_primitive = Primitive("jaxflux_operation")
_primitive.multiple_results = True
_primitive.def_impl(_run)
_primitive.def_abstract_eval(_types)
mlir.register_lowering(_primitive, mlir.lower_fun(_plain))
mlir.register_lowering(_primitive, _lower_for_cpu, platform="cpu")
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
