"""Rules that turn a gradient into a step.

In the formulas `g` is the gradient, `η` the learning rate and `ε` epsilon, and the step is subtracted from
the parameters. `m` and `v` are moving averages of `g` and `g²`. Every array has its parameter's shape.
"""

from dataclasses import KW_ONLY

import jax
import jax.numpy as jnp
import optax
from optax import GradientTransformation

from ..arrays import Tree
from .base import Checked, Pair, Rate

__all__ = ["AdaDelta", "AdaGrad", "Descent", "Lion", "Momentum", "Nesterov", "RMSProp", "Rprop"]


class Descent(Checked):
    """Gradient descent: the step is `η * g`.

    >>> jf.Descent().learning_rate
    0.1
    """

    learning_rate: Rate = 0.1

    def transformation(self) -> GradientTransformation:
        return optax.sgd(self.learning_rate)


class Momentum(Checked):
    """Descent with a velocity `u = rho * u + g`: the step is `η * u`.

    >>> jf.Momentum(rho=0.5)
    Momentum(rho=0.5)
    """

    learning_rate: Rate = 0.01
    rho: float = 0.9

    def transformation(self) -> GradientTransformation:
        return optax.sgd(self.learning_rate, self.rho)


class Nesterov(Checked):
    """Momentum that looks ahead: with `u = rho * u + g`, the step is `η * (g + rho * u)`.

    >>> jf.Nesterov(0.01, 0.95).rho
    0.95
    """

    learning_rate: Rate = 0.001
    rho: float = 0.9

    def transformation(self) -> GradientTransformation:
        return optax.sgd(self.learning_rate, self.rho, nesterov=True)


class RMSProp(Checked):
    """The step is `η * g / (sqrt(v) + ε)`, with the decay `rho`. `centred` uses `v - m²` in place of `v`.

    >>> jf.RMSProp(0.01, centred=True)
    RMSProp(0.01, centred=True)
    """

    learning_rate: Rate = 0.001
    rho: float = 0.9
    epsilon: float = 1e-8
    _: KW_ONLY
    centred: bool = False

    def transformation(self) -> GradientTransformation:
        if not self.centred:
            return optax.rmsprop(self.learning_rate, self.rho, self.epsilon, eps_in_sqrt=False)

        def step(g: jax.Array, m: jax.Array, v: jax.Array) -> jax.Array:
            # Under a steady gradient `v - m²` is all rounding, and optax would take the root of a negative.
            return g / (jnp.sqrt(jnp.maximum(v - abs(m) ** 2, jnp.finfo(v.dtype).eps * v)) + self.epsilon)

        def update(updates: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
            mu = optax.tree.update_moment(updates, state.mu, self.rho, 1)
            nu = optax.tree.update_moment_per_elem_norm(updates, state.nu, self.rho, 2)
            return jax.tree.map(step, updates, mu, nu), state._replace(mu=mu, nu=nu)

        centring = GradientTransformation(optax.scale_by_stddev().init, update)
        return optax.chain(centring, optax.scale_by_learning_rate(self.learning_rate))


class AdaGrad(Checked):
    """The step is `η * g / sqrt(ε + Σg²)`, where the sum runs over all steps so far.

    >>> jf.AdaGrad().learning_rate
    0.1
    """

    learning_rate: Rate = 0.1
    epsilon: float = 1e-8

    def transformation(self) -> GradientTransformation:
        return optax.adagrad(self.learning_rate, initial_accumulator_value=self.epsilon, eps=0.0)


class AdaDelta(Checked):
    """The step is `g * sqrt(u + ε) / sqrt(v + ε)`, where `u` averages the squared steps with the decay `rho`.

    It needs no rate; `learning_rate` scales the step, for a schedule.

    >>> jf.AdaDelta(0.95).rho
    0.95
    """

    rho: float = 0.9
    epsilon: float = 1e-8
    _: KW_ONLY
    learning_rate: Rate = 1.0

    def transformation(self) -> GradientTransformation:
        return optax.chain(
            optax.scale_by_adadelta(self.rho, self.epsilon), optax.scale_by_learning_rate(self.learning_rate)
        )


class Lion(Checked):
    """Flux's Lion: with `m = β₂ * g + (1 - β₂) * m`, the step is `η * sign((β₂ - β₁) * g + β₁ * m)`.

    That `m` forgets much faster than the one in the Lion paper, whose rule is `optax.lion`.

    >>> jf.Lion().beta
    (0.9, 0.999)
    """

    learning_rate: Rate = 0.001
    beta: Pair = (0.9, 0.999)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("beta[1]", self.beta[1])

    def transformation(self) -> GradientTransformation:
        # Substituting the new `m` and dividing by β₂ gives optax's rule with these decays.
        first, second = self.beta
        rule = optax.scale_by_lion(first * (1 - second) / second, 1 - second)
        return optax.chain(rule, optax.scale_by_learning_rate(self.learning_rate))


class Rprop(Checked):
    """The step is `size * sign(g)`, for full batches. Each parameter has its own size, `η` at first.

    The size is multiplied by `ell[1]` while `g` keeps its sign, and by `ell[0]` when it changes, and then
    no step is taken. It stays between the bounds `gamma`.

    >>> jf.Rprop(0.01, gamma=(1e-4, 1))
    Rprop(0.01, gamma=(0.0001, 1.0))
    """

    learning_rate: Rate = 0.001
    ell: Pair = (0.5, 1.2)
    gamma: Pair = (1e-6, 50.0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if callable(self.learning_rate):
            raise TypeError("Rprop adapts its own step sizes, so its learning_rate can't be a schedule")
        self._require_positive("learning_rate", self.learning_rate)
        self._require_positive("ell[1] - ell[0]", self.ell[1] - self.ell[0])
        self._require_positive("gamma[1] - gamma[0]", self.gamma[1] - self.gamma[0])

    def transformation(self) -> GradientTransformation:
        # Sizes are kept as multiples of the rate, so the first state is the same for every rate.
        rule = optax.scale_by_rprop(1.0, *self.ell, *(bound / self.learning_rate for bound in self.gamma))

        def update(updates: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
            # optax gives each step one call late, but its new state holds the present one.
            state = rule.update(updates, state, params)[1]
            return state.prev_updates, state

        return optax.chain(GradientTransformation(rule.init, update), optax.scale(-self.learning_rate))
