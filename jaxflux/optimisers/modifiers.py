"""What changes a gradient on its way to a rule, and the chain that joins them."""

import numbers
from collections.abc import Iterator
from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp
import optax
from optax import GradientTransformation

from .base import Checked, Optimiser, is_elementwise

__all__ = ["AccumGrad", "ClipGrad", "ClipNorm", "OptimiserChain", "SignDecay", "WeightDecay"]


class Modifier(Checked):
    """Gives a gradient for a gradient, as `optax.clip` does, so it belongs in a chain."""


class WeightDecay(Modifier):
    """Adds `decay * x` to the gradient of each parameter `x`: the penalty `decay / 2 * sum(x²)`.

    >>> jf.OptimiserChain(jf.WeightDecay(1e-4), jf.Momentum())
    OptimiserChain(WeightDecay(0.0001), Momentum())
    """

    decay: float = 5e-4

    def transformation(self) -> GradientTransformation:
        return optax.add_decayed_weights(self.decay)


class SignDecay(Modifier):
    """Adds `decay * sign(x)` to the gradient of each parameter `x`: the penalty `decay * sum(|x|)`.

    >>> rule, x = jf.SignDecay(0.5), jnp.array([-3.0, 2.0])
    >>> rule.update(jnp.zeros(2), rule.init(x), x)[0].tolist()
    [-0.5, 0.5]
    """

    decay: float = 1e-3

    def transformation(self) -> GradientTransformation:
        def decayed(gradient: jax.Array, x: jax.Array | None) -> jax.Array:
            if x is None:
                raise ValueError("SignDecay needs the parameters: call update(grads, state, params)")
            return gradient + self.decay * jnp.sign(x)

        return optax.stateless_with_tree_map(decayed)  # type: ignore[arg-type]


class ClipGrad(Modifier):
    """Limits each element of the gradient to `[-delta, delta]`.

    >>> rule, gradient = jf.ClipGrad(1), jnp.array([-3.0, 0.5])
    >>> rule.update(gradient, rule.init(gradient))[0].tolist()
    [-1.0, 0.5]
    """

    delta: float = 10.0

    def transformation(self) -> GradientTransformation:
        return optax.clip(self.delta)


class ClipNorm(Modifier):
    """Scales each array of the gradient by `min(1, omega / norm)`, for that array's own `p`-norm.

    With `throw`, a norm that isn't finite is an error; under `jit` it gives NaN, at which `train` stops.
    `optax.clip_by_global_norm` uses one norm for all arrays.

    >>> rule, gradient = jf.ClipNorm(2, 1), jnp.array([-3.0, 1.0])
    >>> rule.update(gradient, rule.init(gradient))[0].tolist()
    [-1.5, 0.5]
    """

    omega: float = 10.0
    p: float = 2.0
    _: KW_ONLY
    throw: bool = True

    @property
    def elementwise(self) -> bool:
        return False

    def transformation(self) -> GradientTransformation:
        return optax.stateless(lambda gradients, _: jax.tree.map(self._clipped, gradients))

    def _clipped(self, gradient: jax.Array) -> jax.Array:
        sizes = jnp.abs(gradient).ravel().astype(jnp.promote_types(gradient.real.dtype, jnp.float32))
        # The squares of an exploding gradient would overflow, and the clipped gradient would be 0.
        unit = sizes.max(initial=jnp.finfo(sizes.dtype).tiny)
        norm = unit * jnp.linalg.norm(sizes / unit, self.p)
        if self.throw and not isinstance(norm, jax.core.Tracer) and not jnp.isfinite(norm):
            raise FloatingPointError(f"ClipNorm: the gradient of shape {gradient.shape} has no finite norm")
        return (gradient * jnp.minimum(self.omega / norm, 1)).astype(gradient.dtype)


class AccumGrad(Modifier):
    """Passes on the mean of every `n` gradients. In between, the rest of its `OptimiserChain` takes no step.

    >>> jf.OptimiserChain(jf.AccumGrad(4), jf.Adam())
    OptimiserChain(AccumGrad(4), Adam())
    """

    n: int

    def __post_init__(self) -> None:
        if not isinstance(self.n, numbers.Integral) or isinstance(self.n, bool) or self.n < 1:
            raise ValueError(f"AccumGrad: n must be a positive integer, but is {self.n!r}")
        vars(self)["n"] = int(self.n)

    def transformation(self) -> GradientTransformation:
        return self.before(optax.identity())

    def before(self, rest: GradientTransformation) -> GradientTransformation:
        """The transformation that runs `rest` on each mean."""
        steps = optax.MultiSteps(rest, self.n)
        return optax.GradientTransformationExtraArgs(steps.init, steps.update)  # type: ignore[arg-type]


class OptimiserChain(Optimiser):
    """Applies optimisers in order, each to the result of the one before, and subtracts the last result.

    So `WeightDecay` before a rule is a penalty on the loss, and after it shrinks the weights directly.
    optax's transformations join in as they do in `optax.chain`. Where none of the members is a rule of
    jaxflux's, the last of optax's is taken to be the rule.

    >>> optimizer, x = jf.OptimiserChain(jf.ClipGrad(1), jf.Descent(0.5)), jnp.zeros(2)
    >>> optimizer.update(jnp.array([8.0, -0.5]), optimizer.init(x), x)[0].tolist()
    [-0.5, 0.25]
    """

    opts: tuple[Any, ...]

    def __init__(self, *opts: Any) -> None:
        for member in opts:
            if isinstance(member, type) or not (hasattr(member, "init") and hasattr(member, "update")):
                raise TypeError(f"OptimiserChain takes optimisers, such as jf.Adam(), but got {member!r}")
        self.opts = opts

    @property
    def elementwise(self) -> bool:
        return all(map(is_elementwise, self.opts))

    def _members(self) -> Iterator[Any]:
        for member in self.opts:
            yield from member._members() if type(member) is OptimiserChain else [member]

    def transformation(self) -> GradientTransformation:
        steps: list[Any] = []
        for step in reversed(_with_signs(list(self._members()))):
            steps = [step.before(optax.chain(*steps))] if isinstance(step, AccumGrad) else [step, *steps]
        return optax.chain(*steps)


def _with_signs(members: list[Any]) -> list[Any]:
    """The members, and a change of sign wherever Flux's convention meets optax's.

    In Flux a step is subtracted, so it points the way of the gradient. In optax a rule reverses it.
    """
    rules = [i for i, m in enumerate(members) if isinstance(m, Optimiser) and not isinstance(m, Modifier)]
    rules = rules or [i for i, member in enumerate(members) if not isinstance(member, Optimiser)][-1:]
    steps, is_reversed = [], False
    for position, member in enumerate(members):
        if is_reversed and isinstance(member, Optimiser):
            steps += [optax.scale(-1.0), member] + [optax.scale(-1.0)] * (position not in rules)
        else:
            steps.append(member)
        is_reversed |= position in rules
    return steps if is_reversed else [*steps, optax.scale(-1.0)]
