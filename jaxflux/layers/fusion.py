"""Neighbours in a `Chain` that are faster in another order, which gives the same values."""

import itertools
from typing import Any

import jax

from .. import kernels
from ..activation_functions import identity, relu
from ..arrays import Tree
from .base import Layer, OnFloats
from .convolution import Conv, CrossCor, DepthwiseConv
from .fit import check_params
from .nesting import Apply, Name, recorded_outputs
from .pooling import MaxPool


class PoolingFirst:
    """Runs layers as `run` does. A max-pool after a convolution goes ahead of its bias and its `relu`,
    which keep the order within each channel, and which then see fewer numbers."""

    def __init__(self, run: Apply, layers: dict[Name, Layer]) -> None:
        self._run, self._layers = run, layers
        self._waiting: Any = None
        self._convolutions = {
            name
            for (name, layer), (_, following) in itertools.pairwise(layers.items())
            if type(layer) in (Conv, CrossCor, DepthwiseConv) and type(following) is MaxPool
            if vars(layer)["activation"] in (identity, relu) and recorded_outputs.get() is None
        }

    def __call__(self, name: Name, x: Any) -> Any:
        layer: Any = self._layers[name]
        params = self._run.params_of(name)
        if (
            name in self._convolutions
            and isinstance(x, jax.Array)
            and kernels.target_for(x, *jax.tree.leaves(params))
        ):
            y = self._run(name, x, _Linear(layer))
            self._waiting = params.get("bias"), layer.activation
            return y
        y, waiting, self._waiting = self._run(name, x), self._waiting, None
        return y if waiting is None else kernels.activated(y, *waiting)


class _Linear(OnFloats, builtin=True):
    """A convolution without its bias and its activation."""

    layer: Any
    _computes = False

    def forward(self, params: Tree, x: jax.Array) -> jax.Array:
        check_params(self.layer, params)
        return self.layer._with_fields(bias=False, activation=identity).forward(params, x)
