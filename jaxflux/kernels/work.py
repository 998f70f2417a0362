"""How much a traced program computes, counted from its shapes."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.extend import core

# These pass arrays on, fill them or change them in place, so their sizes say nothing of the work.
_NO_WORK = "broadcast_in_dim cond dynamic_update_slice jit optimization_barrier reshape scan while"
NO_WORK = frozenset(_NO_WORK.split())
_CONVOLUTION = "conv_general_dilated"
_PRODUCTS = (_CONVOLUTION, "dot_general", "jaxflux_product")
# In multiplications of a matrix product: one number of any other operation, one that a convolution copies
# into patches, and starting an operation.
_NUMBER, _PATCHED, _CALL = 4, 30, 1000


class Work(NamedTuple):
    """The total and the product are counted in multiplications, and the array in numbers."""

    total: int
    largest_product: int
    largest_array: int
    primitives: frozenset[str]

    @property
    def is_random(self) -> bool:
        return "random_bits" in self.primitives


def work_of(jaxpr: Any) -> Work:
    found = list(_equations(jaxpr, 1))
    equations = [(eqn.primitive.name, _size(eqn), repeats) for eqn, repeats in found]
    working = [entry for entry in equations if entry[0] not in NO_WORK]
    total = sum(n * (_CALL + size * (1 if name in _PRODUCTS else _NUMBER)) for name, size, n in working)
    total += _PATCHED * sum(n * e.invars[0].aval.size for e, n in found if e.primitive.name == _CONVOLUTION)
    product = max((size for name, size, _ in working if name in _PRODUCTS), default=0)
    array = max((size for name, size, _ in working if name not in _PRODUCTS), default=0)
    return Work(total, product, array, frozenset(name for name, _, _ in equations))


def _equations(jaxpr: Any, repeats: int) -> Iterator[tuple[Any, int]]:
    for equation in jaxpr.eqns:
        yield equation, repeats
        for inner in core.jaxprs_in_params(equation.params):
            yield from _equations(inner, repeats * equation.params.get("length", 1))


def _size(equation: Any) -> int:
    """The size of an operation's output or, for a product, its number of multiplications."""
    name, size = equation.primitive.name, lambda variable: getattr(variable.aval, "size", 0)
    output = max(map(size, equation.outvars), default=0)
    if name == "jaxflux_product":
        return math.isqrt(output * math.prod(map(size, equation.invars)))
    if name == "dot_general":
        (summed, _), _ = equation.params["dimension_numbers"]
        return output * math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
    if name == _CONVOLUTION:
        kernel, order = equation.invars[1].aval, equation.params["dimension_numbers"].rhs_spec
        return output * math.prod(kernel.shape[axis] for axis in order[1:])
    return output
