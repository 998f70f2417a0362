"""Weight normalisation: a layer's weight learnt as a length and a direction."""

from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..arrays import Tree, widened
from .base import Activation, Key, Layer
from .dense import Bilinear
from .nesting import Apply, Container, Setup

__all__ = ["WeightNorm", "remove_weight_norms"]

_TINY = 1e-30


class WeightNorm(Container):
    """`layer` with its parameter `which` computed as `gain * v / sqrt(sum(v**2, axis) + eps)`.

    The parameters are `{"layer": ..., "gain": ...}`, where the layer's own hold `v` and `gain` has size 1
    along `axis`. `eps` is that of the float format. By default `axis` is the one that Flux stores last:
    the inputs of a matrix, which gives a gain for each output, and the last axis of a kernel.

    >>> layer = jf.WeightNorm(jf.Dense(2, 1, bias=False))
    >>> params = {"layer": {"weight": np.array([[3.0], [4.0]])}, "gain": np.array([[10.0]])}
    >>> round(layer(params, [1, 0]).item(), 3)
    6.0
    """

    layer: Layer
    which: str = "weight"
    _: KW_ONLY
    axis: int | tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.layer, Layer):
            raise TypeError(f"WeightNorm takes a layer that has weights, but got {self.layer!r}")

    def children(self) -> dict[Any, Layer]:
        return {"layer": self.layer}

    def entries(self, x: Any) -> list[tuple[Any, Any]]:
        return [("layer", x)]

    def setup(self, key: jax.Array, x: Any) -> Tree:
        run = Setup(self, key)
        run("layer", x)
        params = run.params["layer"]
        names = [n for n in params if hasattr(params[n], "shape")] if isinstance(params, dict) else []
        if self.which not in names:
            raise ValueError(f"WeightNorm: {self.layer} has the arrays {names}, and no {self.which!r}")
        weight = jnp.asarray(params[self.which])
        # `v` starts at length 1, beside which `eps` is nothing, however small the weights are.
        unit = jnp.maximum(jnp.abs(weight).max(self.norm_axes(weight.ndim), keepdims=True), _TINY)
        gain = jnp.where(unit > _TINY, unit, 1) * self._norm(weight / unit).astype(weight.dtype)
        return {"layer": {**params, self.which: weight / gain}, "gain": gain}

    def apply(self, params: Tree, x: Any, *, training: bool = False, key: Key = None) -> tuple[Any, Tree]:
        run = Apply(self, {"layer": self.reparametrize(params)}, training, key)
        y = run("layer", x)
        return y, {**params, "layer": {**run.params["layer"], self.which: params["layer"][self.which]}}

    def reparametrize(self, params: Tree) -> Tree:
        """The parameters with which `layer` alone computes the same."""
        v = params["layer"][self.which]
        return {**params["layer"], self.which: (v * (params["gain"] / self._norm(v))).astype(v.dtype)}

    def norm_axes(self, rank: int) -> tuple[int, ...]:
        """The axes that the norm sums over, in a weight of this rank."""
        default = 1 if rank == 3 and isinstance(self.layer, Bilinear) else 0 if rank <= 2 else -1
        return np.lib.array_utils.normalize_axis_tuple(default if self.axis is None else self.axis, rank)

    def split_activation(self) -> tuple[Layer, Activation | None]:
        if not self._promises("split_activation"):
            return self, None
        layer, activation = self.layer.split_activation()
        return self._with_fields(layer=layer), activation

    def _norm(self, v: jax.Array) -> jax.Array:
        v = widened(jnp.asarray(v))
        return jnp.sqrt(jnp.square(v).sum(self.norm_axes(v.ndim), keepdims=True) + jnp.finfo(v.dtype).eps)


def remove_weight_norms(model: Layer, params: Tree) -> tuple[Layer, Tree]:
    """The model and the parameters that compute the same, with each `WeightNorm` replaced by its layer.

    A subclass that computes something else stays.

    >>> model = jf.Chain(jf.WeightNorm(jf.Dense(2, 3)), jf.relu)
    >>> jf.remove_weight_norms(model, model.init(0))[0]
    Chain(Dense(2, 3), relu)
    """
    if isinstance(model, WeightNorm) and type(model).apply is WeightNorm.apply:
        return remove_weight_norms(model.layer, model.reparametrize(params))
    children = model.children()
    plain = {name: remove_weight_norms(child, params[name]) for name, child in children.items()}
    changed = {children[name]: layer for name, (layer, _) in plain.items() if layer != children[name]}
    if not changed:
        return model, params

    def swapped(argument: Any) -> Any:
        if type(argument) is tuple:
            return tuple(map(swapped, argument))
        return changed.get(argument, argument) if isinstance(argument, Layer) else argument

    if hasattr(model, "_with_children"):
        model = model._with_children({name: layer for name, (layer, _) in plain.items()})
    else:
        model = model._with_fields(**{name: swapped(value) for name, value in vars(model)["_fields"].items()})
    new = {name: entry for name, (_, entry) in plain.items()}
    return model, params | new if isinstance(params, dict) else tuple(new.values())
