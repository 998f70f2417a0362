"""The running means of a row's figures."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

# A figure with weights of its own comes times their ratio to the batch's, and that ratio under this suffix.
SHARE = " (share)"


class Means(NamedTuple):
    """Weighted means, which unlike sums can't overflow while their terms are finite.

    Each number has beside it what rounding has lost of it (Kahan's method), so that none drifts.
    """

    values: dict[str, Any]
    errors: dict[str, Any]
    weight: Any
    weight_error: Any

    @classmethod
    def empty(cls, figures: dict[str, Any]) -> Means:
        zeros = jax.tree.map(lambda figure: jnp.zeros(figure.shape, figure.dtype), figures)
        return cls(zeros, zeros, zeros["loss"], zeros["loss"])

    @property
    def figures(self) -> dict[str, Any]:
        return {
            name: value / self.values[name + SHARE] if name + SHARE in self.values else value
            for name, value in self.values.items()
            if not name.endswith(SHARE)
        }

    def add(self, figures: dict[str, Any], weight: Any) -> Means:
        for name, old in self.values.items():
            if jnp.shape(figures[name]) != old.shape:
                raise ValueError(
                    f"the figure {name!r} has the shape {old.shape} for one batch and "
                    f"{jnp.shape(figures[name])} for another, so it has no mean. Average it over the rows"
                )
        total, total_error = _add(self.weight, self.weight_error, weight)
        share = weight / jnp.maximum(total, jnp.finfo(total.dtype).tiny)
        new = {
            name: _add(old, self.errors[name], (figures[name] - old) * share)
            for name, old in self.values.items()
        }
        values, errors = ({name: pair[part] for name, pair in new.items()} for part in (0, 1))
        return Means(values, errors, total, total_error)


def _add(value: Any, error: Any, term: Any) -> tuple[Any, Any]:
    term = term.astype(value.dtype) - error
    total = value + term
    return total, (total - value) - term
