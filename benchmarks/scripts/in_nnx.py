"""Flax NNX, split into its graph and its state, as it advises for speed."""

from typing import Any

from flax import nnx

from . import read_job
from .jax_loop import GLOROT, activate, train


def layers_of(layer: Any, rngs: Any) -> list[Any]:
    options = {"kernel_init": GLOROT, "rngs": rngs}
    match layer.kind:
        case "pool":
            return [lambda x: nnx.max_pool(x, tuple(layer.window), tuple(layer.window))]
        case "flatten":
            return [lambda x: x.reshape(len(x), -1)]
        case "conv":
            module = nnx.Conv(layer.inputs, layer.outputs, layer.window, padding=0, **options)
        case _:
            module = nnx.Linear(layer.inputs, layer.outputs, **options)
    return [module, lambda x: activate(layer, x)]


def main() -> None:
    job, x, y = read_job()
    graph = None

    def init(key: Any) -> Any:
        nonlocal graph
        rngs = nnx.Rngs(key)
        graph, state = nnx.split(
            nnx.Sequential(*(one for layer in job.layers for one in layers_of(layer, rngs)))
        )
        return state

    train(job, x, y, init, lambda state, x: nnx.merge(graph, state)(x))


if __name__ == "__main__":
    main()
