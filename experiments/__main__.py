"""`python -m experiments` runs every experiment, and ends with one table."""

from typing import Annotated

import tyro

from . import fruits, mnist_cnn, mnist_device, mnist_finetune, mnist_mlp, regression, xor, xor_block
from .runner import RESULTS, Folder, Metrics, Platform, Seed, main, run_all

EXPERIMENTS = [
    fruits.run,
    regression.run,
    xor.run,
    xor_block.run,
    mnist_mlp.run,
    mnist_device.run,
    mnist_cnn.run,
    mnist_finetune.run,
]


def run(
    *,
    seed: Seed = 0,
    epochs: Annotated[int | None, tyro.conf.arg(metavar="INT", help="None is each recipe's own.")] = None,
    device: Platform = None,
    out: Folder = RESULTS,
) -> dict[str, Metrics | None]:
    """Run every experiment, each into its own folder. One whose data can't be had is listed as not run."""
    length = {} if epochs is None else {"epochs": epochs}
    return run_all(EXPERIMENTS, out, seed=seed, device=device, **length)


if __name__ == "__main__":
    main(run)
