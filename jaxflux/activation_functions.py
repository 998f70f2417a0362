"""NNlib's activation functions. Where JAX has one, it is JAX's own function under NNlib's name."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.nn import celu, elu, gelu, glu, logsumexp, mish, relu, relu6, selu, sigmoid, softmax, softplus, swish
from jax.nn import hard_sigmoid as hardsigmoid
from jax.nn import hard_swish as hardswish
from jax.nn import hard_tanh as hardtanh
from jax.nn import leaky_relu as leakyrelu
from jax.nn import log_sigmoid as logsigmoid
from jax.nn import log_softmax as logsoftmax
from jax.nn import soft_sign as softsign
from jax.numpy import tanh
from jax.typing import ArrayLike

from .arrays import as_key

__all__ = [
    "celu",
    "elu",
    "gelu",
    "gelu_erf",
    "gelu_sigmoid",
    "gelu_tanh",
    "glu",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "identity",
    "leakyrelu",
    "lisht",
    "logcosh",
    "logsigmoid",
    "logsoftmax",
    "logsumexp",
    "mish",
    "relu",
    "relu6",
    "rrelu",
    "selu",
    "sigmoid",
    "sigmoid_fast",
    "softmax",
    "softplus",
    "softshrink",
    "softsign",
    "swish",
    "tanh",
    "tanh_fast",
    "tanhshrink",
    "trelu",
]

# NNlib's other ways of computing the same functions. Here XLA chooses the way.
gelu_tanh = gelu_sigmoid = gelu
sigmoid_fast = sigmoid
tanh_fast = tanh


def identity(x: Any) -> Any:
    """`x` itself, of any shape: the activation of a layer that has none.

    >>> jf.identity(3)
    3
    """
    return x


def gelu_erf(x: ArrayLike) -> jax.Array:
    """`x * Φ(x)` for each element, where Φ is the normal distribution function. `gelu` approximates it.

    >>> print(f"{jf.gelu_erf(1.0):.5f}")
    0.84134
    """
    return gelu(x, approximate=False)


def lisht(x: ArrayLike) -> jax.Array:
    """`x * tanh(x)` for each element.

    >>> print(f"{jf.lisht(-1.0):.4f}")
    0.7616
    """
    return tanh(x) * x


def logcosh(x: ArrayLike) -> jax.Array:
    """`log(cosh(x))` for each element, without overflow.

    >>> print(f"{jf.logcosh(1000.0):.2f}")
    999.31
    """
    x = jnp.asarray(x, jnp.result_type(x, 0.0))
    return jnp.logaddexp(x, -x) - math.log(2)


def rrelu(x: ArrayLike, lo: float = 1 / 8, hi: float = 1 / 3, *, key: Any = None) -> jax.Array:
    """`x` where it is positive and `a * x` elsewhere, with `a` drawn from `[lo, hi)` for each element.

    Without a `key`, as when it is a layer's activation, `a` is the middle of that range.

    >>> jf.rrelu(np.array([-4.0, 4.0]), 0.25, 0.75).tolist()
    [-2.0, 4.0]
    """
    if key is None:
        return leakyrelu(x, (lo + hi) / 2)
    return leakyrelu(x, jax.random.uniform(as_key(key), jnp.shape(x), jnp.result_type(x, float), lo, hi))


def softshrink(x: ArrayLike, threshold: float = 0.5) -> jax.Array:
    """`sign(x) * max(|x| - threshold, 0)` for each element.

    >>> jf.softshrink(np.array([-2.0, 0.25, 2.0])).tolist()
    [-1.5, 0.0, 1.5]
    """
    x = jnp.asarray(x)
    return jnp.where(jnp.abs(x) <= threshold, 0, x - jnp.sign(x) * threshold)


def tanhshrink(x: ArrayLike) -> jax.Array:
    """`x - tanh(x)` for each element.

    >>> print(f"{jf.tanhshrink(1.0):.4f}")
    0.2384
    """
    return jnp.subtract(x, tanh(x))


def trelu(x: ArrayLike, theta: float = 1.0) -> jax.Array:
    """`x` where it is above `theta` and 0 elsewhere, for each element.

    >>> jf.trelu(np.array([0.5, 1.0, 1.5])).tolist()
    [0.0, 0.0, 1.5]
    """
    return jnp.where(jnp.less_equal(x, theta), 0, x)


# With default arguments these act on the last axis at most.
OVER_FEATURES = frozenset(globals()[name] for name in __all__) - {logsumexp}
_ELEMENTWISE = OVER_FEATURES - {softmax, logsoftmax, glu}


def is_elementwise(function: Any) -> bool:
    """Whether it is one of these and treats all elements alike, so that their layout doesn't matter."""
    if isinstance(function, functools.partial):
        settings = (*function.args, *function.keywords.values())
        are_numbers = all(isinstance(setting, int | float) for setting in settings)
        return are_numbers and "key" not in function.keywords and is_elementwise(function.func)
    return any(function is known for known in _ELEMENTWISE)


def treats_steps_apart(function: Any) -> bool:
    return is_elementwise(function) or any(function is known for known in OVER_FEATURES)
