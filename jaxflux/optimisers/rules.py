"""Rules that turn a gradient into a step.

In the formulas `g` is the gradient, `η` the learning rate and `ε` epsilon, and the step is subtracted from
the parameters. `m` and `v` are moving averages of `g` and `g²` with the decays `beta`, and a hat marks their
correction for starting at 0. Every array has its parameter's shape.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any

import jax
import optax
from optax import GradientTransformation

from ..arrays import Tree
from .base import Optimiser, Pair, Rate

__all__ = [
    "AMSGrad",
    "AdaBelief",
    "AdaDelta",
    "AdaGrad",
    "AdaMax",
    "Adam",
    "AdamW",
    "Descent",
    "Lion",
    "Momentum",
    "NAdam",
    "Nesterov",
    "OAdam",
    "RAdam",
    "RMSProp",
    "Rprop",
]


def _starting_from(rule: GradientTransformation, change: Callable[[Any], Any]) -> GradientTransformation:
    """`rule` with `change` applied to its first state, where Flux starts from other values than optax."""
    return GradientTransformation(lambda params: change(rule.init(params)), rule.update)


class Descent(Optimiser):
    """Gradient descent: the step is `η * g`.

    >>> jf.Descent().learning_rate
    0.1
    """

    learning_rate: Rate = 0.1

    def transformation(self) -> GradientTransformation:
        return optax.sgd(self.learning_rate)


class Momentum(Optimiser):
    """Descent with a velocity `u = rho * u + g`: the step is `η * u`.

    >>> jf.Momentum(rho=0.5)
    Momentum(rho=0.5)
    """

    learning_rate: Rate = 0.01
    rho: float = 0.9

    def transformation(self) -> GradientTransformation:
        return optax.sgd(self.learning_rate, self.rho)


class Nesterov(Optimiser):
    """Momentum that looks ahead: with `u = rho * u + g`, the step is `η * (g + rho * u)`.

    >>> jf.Nesterov(0.01, 0.95).rho
    0.95
    """

    learning_rate: Rate = 0.001
    rho: float = 0.9

    def transformation(self) -> GradientTransformation:
        return optax.sgd(self.learning_rate, self.rho, nesterov=True)


class RMSProp(Optimiser):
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
        return optax.rmsprop(
            self.learning_rate, self.rho, self.epsilon, eps_in_sqrt=False, centered=self.centred
        )


class _Moments(Optimiser):
    """The settings of Adam and its relatives."""

    learning_rate: Rate = 0.001
    beta: Pair = (0.9, 0.999)
    epsilon: float = 1e-8


class Adam(_Moments):
    """The step is `η * m̂ / (sqrt(v̂) + ε)`, for moving averages of `g` and `g²` with the decays `beta`.

    >>> jf.Adam(0.01) == jf.Adam(learning_rate=0.01, beta=(0.9, 0.999))
    True
    """

    def transformation(self) -> GradientTransformation:
        return optax.adam(self.learning_rate, *self.beta, self.epsilon)


class AdamW(Optimiser):
    """Adam's step plus `η * decay * x`, or `decay * x` without `couple`. By default there is no decay.

    >>> jf.AdamW(decay=0.01)
    AdamW(decay=0.01)
    """

    learning_rate: Rate = 0.001
    beta: Pair = (0.9, 0.999)
    decay: float = 0.0
    epsilon: float = 1e-8
    _: KW_ONLY
    couple: bool = True

    def transformation(self) -> GradientTransformation:
        if self.couple:
            return optax.adamw(self.learning_rate, *self.beta, self.epsilon, weight_decay=self.decay)
        adam = optax.adam(self.learning_rate, *self.beta, self.epsilon)
        return optax.chain(adam, optax.add_decayed_weights(-self.decay))


class RAdam(_Moments):
    """Rectified Adam: the step is `η * m̂` until `v` can be trusted, then Adam's times a factor that nears 1.

    >>> jf.RAdam().beta
    (0.9, 0.999)
    """

    def transformation(self) -> GradientTransformation:
        return optax.radam(self.learning_rate, *self.beta, self.epsilon, threshold=4.0)


class AdaMax(_Moments):
    """Adam with the maximum norm: with `u = max(beta[1] * u, |g| + ε)`, the step is `η * m̂ / u`.

    >>> jf.AdaMax(0.002)
    AdaMax(0.002)
    """

    def transformation(self) -> GradientTransformation:
        return optax.adamax(self.learning_rate, *self.beta, self.epsilon)


class AMSGrad(_Moments):
    """The step is `η * m / (sqrt(u) + ε)`, where `u` is the largest `v` so far. All three start at `ε`.

    >>> jf.AMSGrad().epsilon
    1e-08
    """

    def transformation(self) -> GradientTransformation:
        def at_epsilon(state: Any) -> Any:
            moments = {name: getattr(state, name) for name in ("mu", "nu", "nu_max")}
            return state._replace(**jax.tree.map(lambda zeros: zeros + self.epsilon, moments))

        rule = optax.scale_by_amsgrad(
            *self.beta, self.epsilon, bias_correction_mu=False, bias_correction_nu=False
        )
        return optax.chain(_starting_from(rule, at_epsilon), optax.scale_by_learning_rate(self.learning_rate))


class NAdam(_Moments):
    """Adam that looks ahead: the step is `η * (beta[0] * m̂ + (1 - beta[0]) * ĝ) / (sqrt(beta[1] * v̂) + ε)`.

    >>> jf.NAdam(0.002, (0.8, 0.99))
    NAdam(0.002, (0.8, 0.99))
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_positive(self, "beta[1]", self.beta[1])

    def transformation(self) -> GradientTransformation:
        # Flux's factor under the root, taken out of it.
        factor = self.beta[1] ** -0.5
        return optax.chain(
            optax.nadam(self.learning_rate, *self.beta, self.epsilon * factor), optax.scale(factor)
        )


class OAdam(_Moments):
    """Optimistic Adam, for adversarial training: twice Adam's step, less Adam's previous step.

    >>> jf.OAdam().beta
    (0.5, 0.9)
    """

    beta: Pair = (0.5, 0.9)

    def transformation(self) -> GradientTransformation:
        optimism = _starting_from(
            optax.scale_by_optimistic_gradient(),
            lambda state: state._replace(is_initial_step=~state.is_initial_step),
        )
        return optax.chain(optax.adam(self.learning_rate, *self.beta, self.epsilon), optimism)


class AdaBelief(_Moments):
    """The step is `η * m̂ / (sqrt(ŝ) + ε)`, where `s` is a moving average of `(g - m)²`, plus `ε` each step.

    >>> jf.AdaBelief().epsilon
    1e-16
    """

    epsilon: float = 1e-16

    def transformation(self) -> GradientTransformation:
        return optax.adabelief(self.learning_rate, *self.beta, self.epsilon, self.epsilon)


class AdaGrad(Optimiser):
    """The step is `η * g / sqrt(ε + Σg²)`, where the sum runs over all steps so far.

    >>> jf.AdaGrad().learning_rate
    0.1
    """

    learning_rate: Rate = 0.1
    epsilon: float = 1e-8

    def transformation(self) -> GradientTransformation:
        return optax.adagrad(self.learning_rate, initial_accumulator_value=self.epsilon, eps=0.0)


class AdaDelta(Optimiser):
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


class Lion(Optimiser):
    """Flux's Lion: with `m = β₂ * g + (1 - β₂) * m`, the step is `η * sign((β₂ - β₁) * g + β₁ * m)`.

    That `m` forgets much faster than the one in the Lion paper, whose rule is `optax.lion`.

    >>> jf.Lion().beta
    (0.9, 0.999)
    """

    learning_rate: Rate = 0.001
    beta: Pair = (0.9, 0.999)

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_positive(self, "beta[1]", self.beta[1])

    def transformation(self) -> GradientTransformation:
        # Substituting the new `m` and dividing by β₂ gives optax's rule with these decays.
        first, second = self.beta
        rule = optax.scale_by_lion(first * (1 - second) / second, 1 - second)
        return optax.chain(rule, optax.scale_by_learning_rate(self.learning_rate))


class Rprop(Optimiser):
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
        _require_positive(self, "learning_rate", self.learning_rate)
        _require_positive(self, "ell[1] - ell[0]", self.ell[1] - self.ell[0])
        _require_positive(self, "gamma[1] - gamma[0]", self.gamma[1] - self.gamma[0])

    def transformation(self) -> GradientTransformation:
        # Sizes are kept as multiples of the rate, so the first state is the same for every rate.
        rule = optax.scale_by_rprop(1.0, *self.ell, *(bound / self.learning_rate for bound in self.gamma))

        def update(updates: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
            # optax gives each step one call late, but its new state holds the present one.
            state = rule.update(updates, state, params)[1]
            return state.prev_updates, state

        return optax.chain(GradientTransformation(rule.init, update), optax.scale(-self.learning_rate))


def _require_positive(optimiser: Optimiser, name: str, value: Any) -> None:
    if isinstance(value, float) and value <= 0:
        raise ValueError(f"{type(optimiser).__name__}: {name} must be positive, but is {value}")
