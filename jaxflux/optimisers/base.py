"""The `Optimiser` protocol, and the checks on its settings."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from ..arrays import Tree
from ..descriptions import Description

__all__ = ["Optimiser"]

Rate = Any  # a number, an optax schedule, or a traced scalar
Pair = tuple[float, float]

_Range = tuple[Callable[[float], bool], str]
_NOT_NEGATIVE: _Range = (lambda value: 0 <= value < math.inf, "finite and at least 0")
_POSITIVE: _Range = (lambda value: value > 0, "positive")
_FRACTION: _Range = (lambda value: 0 <= value < 1, "at least 0 and below 1")
# A setting's name means the same in every optimiser.
_RANGES = {
    **dict.fromkeys(["learning_rate", "epsilon", "decay"], _NOT_NEGATIVE),
    **dict.fromkeys(["delta", "omega", "p", "ell", "gamma"], _POSITIVE),
    **dict.fromkeys(["rho", "beta"], _FRACTION),
}
_PAIRS = ("beta", "ell", "gamma")


class Traits(NamedTuple):
    """What an optimiser declares about itself, in members of these names. The default is right for any."""

    # Whether running on one flat vector of all parameters equals running on their tree.
    elementwise: bool = False


class Optimiser(Description):
    """An optax transformation that compares by value and prints as the code that builds it.

    A subclass lists its settings as fields, and writes `transformation`.

    >>> optimizer = jf.Descent(0.5)
    >>> params = {"w": jnp.ones(2)}
    >>> updates, state = optimizer.update({"w": jnp.array([1.0, 2.0])}, optimizer.init(params), params)
    >>> optax.apply_updates(params, updates)["w"].tolist()
    [0.5, 0.0]
    """

    @property
    def traits(self) -> Traits:
        """The declarations that hold. A subclass that changes the rule inherits none."""
        return Traits(self._promises("elementwise") and getattr(self, "elementwise", False))

    def transformation(self) -> optax.GradientTransformation:
        """The optax transformation that this describes."""
        raise NotImplementedError(f"{type(self).__name__} must define transformation(self)")

    def init(self, params: Tree) -> Tree:
        """The state before the first step."""
        return self.transformation().init(params)

    def update(self, updates: Tree, state: Tree, params: Tree = None, **extra: Any) -> tuple[Tree, Tree]:
        """From gradients, what `optax.apply_updates` adds to the parameters, and the next state."""
        return optax.with_extra_args_support(self.transformation()).update(updates, state, params, **extra)

    def __iter__(self) -> Iterator[Callable[..., Any]]:
        # An optax transformation unpacks as `init, update`.
        return iter((self.init, self.update))


class Checked(Optimiser):
    """One of Flux's: its settings are checked by their names, and it treats each number by itself."""

    @property
    def elementwise(self) -> bool:
        return True

    def __post_init__(self) -> None:
        for name in [name for name in vars(self) if name in _RANGES]:
            value = vars(self)[name]
            if name in _PAIRS:
                if not hasattr(value, "__len__") or len(value) != 2:
                    raise ValueError(f"{type(self).__name__}: {name} must be two numbers, but is {value!r}")
                vars(self)[name] = tuple(self._checked(name, entry) for entry in value)
            elif not (name == "learning_rate" and callable(value)):
                vars(self)[name] = self._checked(name, value)

    def _checked(self, name: str, value: Any) -> Any:
        if isinstance(value, jax.core.Tracer) and not value.ndim:
            return value
        valid, wording = _RANGES[name]
        if np.ndim(value) or np.asarray(value).dtype.kind not in "iuf":
            raise TypeError(f"{type(self).__name__}: {name} must be a number, but is {value!r}")
        if not valid(float(value)):
            raise ValueError(f"{type(self).__name__}: {name} must be {wording}, but is {value}")
        return float(value)

    def _require_positive(self, name: str, value: Any) -> None:
        if isinstance(value, float) and value <= 0:
            raise ValueError(f"{type(self).__name__}: {name} must be positive, but is {value}")


def is_elementwise(optimizer: Any) -> bool:
    return isinstance(optimizer, Optimiser) and optimizer.traits.elementwise
