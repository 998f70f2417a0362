"""`python -m benchmarks.memory` gives the device's memory in training with Adam, over the parameters'."""

from typing import Any

import jax
import numpy as np
import optax
import pandas as pd
import tyro

import jaxflux as jf
from jaxflux.arrays import byte_size

from .compiled import as_on_an_accelerator, largest_program, mlp
from .measuring import in_new_process
from .report import markdown


def multiples(width: int, depth: int, rows: int = 64) -> dict[str, float]:
    """Ours count the caller's own parameters, which stay unharmed. A plain step overwrites those."""
    model, x, y = mlp(width, depth), np.zeros((4 * rows, width), np.float32), np.zeros(4 * rows, np.int32)
    size, adam = byte_size(params := model.init(0)), optax.adam(1e-3)
    data = jf.DataLoader((x, y), rows, shuffle=True)
    train = lambda: jf.train(model, params, jf.logitcrossentropy, data, jf.Adam(), epochs=3, callbacks=id)
    with as_on_an_accelerator():
        ours = largest_program(train)["bytes"] + size
    peak = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", np.nan)

    def step(params: Any, state: Any, x: Any, y: Any) -> Any:
        updates, state = adam.update(jax.grad(lambda p: jf.logitcrossentropy(model(p, x), y))(params), state)
        return optax.apply_updates(params, updates), state

    jitted = jax.jit(step, donate_argnums=(0, 1))
    with jf.plain():
        plain = largest_program(lambda: jitted(params, adam.init(params), x[:rows], y[:rows]))["bytes"]
    return {"optax step": plain / size, "train": ours / size, "train, measured peak": peak / size}


def main(width: int = 2048, depths: tuple[int, ...] = (16, 4, 1)) -> None:
    """Prints a table. Only an accelerator measures its peak, which includes the compiler's trials.

    Args:
        width: The size of each Dense layer.
        depths: The numbers of layers.
    """
    rows = {n: in_new_process(multiples, jax.default_backend(), width, n) for n in depths}
    print(markdown(pd.DataFrame(rows).T.rename_axis(f"layers of {width}")))


if __name__ == "__main__":
    tyro.cli(main)
