"""Several members of one model, as one model."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any, Self

import jax
import jax.numpy as jnp

from ..arrays import is_float
from ..columns.records import Column
from .base import Layer
from .nesting import Container, Name, as_layer
from .padded import Padded
from .sizes import check_sizes

__all__ = ["Ensemble"]


class Ensemble(Container):
    """The mean output of so many `members` of `model`. The parameters are a tuple, with an entry a member.

    With `spread=True` it gives `(mean, standard deviation)`.

    >>> line = lambda slope: {"weight": np.full((1, 1), slope), "bias": np.zeros(1)}
    >>> mean, spread = jf.Ensemble(jf.Dense(1, 1), 2, spread=True)((line(1.0), line(3.0)), [[10]])
    >>> mean.item(), spread.item()
    (20.0, 10.0)
    """

    model: Any
    members: int
    _: KW_ONLY
    spread: bool = False

    def __post_init__(self) -> None:
        as_layer(self.model)
        check_sizes(self, "members")

    def children(self) -> dict[Any, Layer]:
        return dict.fromkeys(range(self.members), as_layer(self.model))

    def _with_children(self, children: dict[Any, Layer]) -> Self:
        if len(set(children.values())) > 1:
            raise TypeError(
                "the members of an Ensemble are all one model, so no single member can change: "
                "change that model with each member's parameters, and build a new Ensemble"
            )
        return self._with_fields(model=children[0]._as_written)

    def entries(self, x: Any) -> list[tuple[Name, Any]]:
        return [(0, x)]

    def wire(self, run: Callable[[Name, Any], Any], x: Any) -> Any:
        outputs = [run(member, x) for member in range(self.members)]

        def over_members(function: Callable[..., Any]) -> Any:
            def each(*ys: Any) -> Any:
                if isinstance(ys[0], Padded):
                    return Padded(each(*(y.x for y in ys)), ys[0].lengths)
                return function(jnp.stack(ys, -1) if is_float(ys[0]) else jnp.float32(jnp.stack(ys, -1)), -1)

            return jax.tree.map(each, *outputs, is_leaf=lambda node: isinstance(node, Padded))

        return (over_members(jnp.mean), over_members(jnp.std)) if self.spread else over_members(jnp.mean)

    def _ends(self) -> list[Layer]:
        return [as_layer(self.model)]

    @property
    def _output_columns(self) -> tuple[Column, ...]:
        columns = as_layer(self.model)._output_columns
        spreads = (Column(f"{column.label} spread", column.unit) for column in columns)
        return (*columns, *spreads) if self.spread else columns
