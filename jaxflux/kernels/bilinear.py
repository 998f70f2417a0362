"""Products whose two gradients are written by hand, and which still have derivatives of every order.

A product `y(x, w)` and its gradients `x(y, w)` and `w(x, y)` are each linear in both arguments, and the
derivatives of any of the three are the three again. One JAX primitive therefore covers them all, in forward
and reverse mode; `custom_vjp` would rule out `jvp` and `hessian`.
"""

import dataclasses
import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Shape = tuple[int, ...]
X, W, Y = range(3)


@dataclasses.dataclass(frozen=True)
class Bilinear:
    """A subclass writes the three maps, for arrays of these shapes."""

    x_shape: Shape
    w_shape: Shape
    y_shape: Shape
    # `weight_gradient`, for `einsum`.
    weight_formula: ClassVar[str]

    def output(self, x: jax.Array, w: jax.Array) -> jax.Array:
        raise NotImplementedError

    def input_gradient(self, w: jax.Array, y: jax.Array) -> jax.Array:
        raise NotImplementedError

    def weight_gradient(self, x: jax.Array, y: jax.Array) -> jax.Array:
        raise NotImplementedError

    def __call__(self, x: jax.Array, w: jax.Array) -> jax.Array:
        return _product.bind(jnp.asarray(x), jnp.asarray(w), maps=self, result=Y)

    def transposed(self, w: jax.Array, y: jax.Array) -> jax.Array:
        return _product.bind(jnp.asarray(w), jnp.asarray(y), maps=self, result=X)


def _compute(a: jax.Array, b: jax.Array, *, maps: Bilinear, result: int, batched: bool = False) -> jax.Array:
    function: Any = (maps.input_gradient, maps.weight_gradient, maps.output)[result]
    if batched and result == W:
        # JAX 0.10 aborts on a small batched product whose result is stored and then transposed.
        function = functools.partial(jnp.einsum, maps.weight_formula)
    wide = jnp.promote_types(a.dtype, jnp.float32)
    with jax.default_matmul_precision("highest"):
        return function(a.astype(wide), b.astype(wide)).astype(a.dtype)


def _result_type(a: Any, b: Any, *, maps: Bilinear, result: int) -> Any:
    return jax.core.ShapedArray((maps.x_shape, maps.w_shape, maps.y_shape)[result], a.dtype)


def _transpose(cotangent: Any, a: Any, b: Any, *, maps: Bilinear, result: int) -> list[Any]:
    first, second = (slot for slot in (X, W, Y) if slot != result)
    wants_first = ad.is_undefined_primal(a)
    known = {result: ad.instantiate_zeros(cotangent)} | ({second: b} if wants_first else {first: a})
    found = _product.bind(
        *(known[slot] for slot in sorted(known)), maps=maps, result=first if wants_first else second
    )
    return [found, None] if wants_first else [None, found]


def _batch(arrays: Any, axes: Any, **settings: Any) -> tuple[jax.Array, int]:
    return jax.vmap(functools.partial(_compute, **settings, batched=True), tuple(axes))(*arrays), 0


_product = Primitive("jaxflux_product")
_product.def_impl(_compute)
_product.def_abstract_eval(_result_type)
mlir.register_lowering(_product, mlir.lower_fun(_compute, multiple_results=False))
ad.defjvp(
    _product,
    lambda tangent, a, b, **settings: _product.bind(tangent, b, **settings),
    lambda tangent, a, b, **settings: _product.bind(a, tangent, **settings),
)
ad.primitive_transposes[_product] = _transpose
batching.primitive_batchers[_product] = _batch
