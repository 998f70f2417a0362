"""Flax Linen."""

from typing import Any

import flax.linen as nn

from . import read_job
from .jax_loop import GLOROT, activate, train


def main() -> None:
    job, x, y = read_job()

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x: Any) -> Any:
            for layer in job.layers:
                match layer.kind:
                    case "dense":
                        x = activate(layer, nn.Dense(layer.outputs, kernel_init=GLOROT)(x))
                    case "conv":
                        x = activate(
                            layer, nn.Conv(layer.outputs, layer.window, padding=0, kernel_init=GLOROT)(x)
                        )
                    case "pool":
                        x = nn.max_pool(x, tuple(layer.window), tuple(layer.window))
                    case "flatten":
                        x = x.reshape(len(x), -1)
            return x

    net = Net()
    train(job, x, y, lambda key: net.init(key, x[:1]), net.apply)


if __name__ == "__main__":
    main()
