"""Adam and its relatives.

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

from .base import Checked, Pair, Rate

__all__ = ["AMSGrad", "AdaBelief", "AdaMax", "Adam", "AdamW", "NAdam", "OAdam", "RAdam"]


def _starting_from(rule: GradientTransformation, change: Callable[[Any], Any]) -> GradientTransformation:
    """`rule` with `change` applied to its first state, where Flux starts from other values than optax."""
    return GradientTransformation(lambda params: change(rule.init(params)), rule.update)


class _Moments(Checked):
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


class AdamW(Checked):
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
        self._require_positive("beta[1]", self.beta[1])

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
