"""Equinox, whose layers take one sample, channels first."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from . import read_job
from .jax_loop import activate, train


def module_of(layer: Any, key: jax.Array) -> Any:
    if layer.kind in ("pool", "flatten"):
        return None
    sizes = layer.inputs, layer.outputs
    module = (
        eqx.nn.Linear(*sizes, key=key)
        if layer.kind == "dense"
        else eqx.nn.Conv2d(*sizes, layer.window, key=key)
    )
    weight = jax.nn.initializers.glorot_uniform(1, 0)(key, module.weight.shape)
    return eqx.tree_at(lambda m: m.weight, jax.tree.map(jnp.zeros_like, module), weight)


def main() -> None:
    job, x, y = read_job()

    def init(key: jax.Array) -> list[Any]:
        return list(map(module_of, job.layers, jax.random.split(key, len(job.layers))))

    def one_sample(modules: list[Any], x: jax.Array) -> jax.Array:
        x = jnp.moveaxis(x, -1, 0)
        for layer, module in zip(job.layers, modules):
            if layer.kind == "pool":
                x = eqx.nn.MaxPool2d(layer.window, layer.window)(x)
            else:
                x = x.ravel() if module is None else activate(layer, module(x))
        return x

    train(job, x, y, init, jax.vmap(one_sample, (None, 0)))


if __name__ == "__main__":
    main()
