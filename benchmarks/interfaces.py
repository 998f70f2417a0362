"""`python -m benchmarks.interfaces` times the interfaces, each beside what one would use instead."""

import functools
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import pandas as pd
import tyro
from PIL import Image

import jaxflux as jf

from .blocks import residual
from .frameworks import cut, in_linen
from .frameworks.ours import LOSSES, arguments
from .measuring import median_seconds
from .report import markdown
from .workloads import NAMED

Call = Callable[[], Any]
# What is timed, our way, the other way's name, and the other way.
Comparison = tuple[str, Call, str, Call]


def own_loops() -> Iterator[Comparison]:
    for name in "xor", "mlp_mini", "cnn", "lenet", "tiny_mlp":
        job = NAMED[name]
        x, y = job.data()
        batches = jax.device_put(cut(job, x, y)[:15]) * (100 // min(15, len(cut(job, x, y))))
        net = in_linen.Net(job)
        ours = _loop(job.model, job.model.init(0), LOSSES[job.loss], batches)
        theirs = _loop(net.apply, net.init(jax.random.key(0), x[:1]), LOSSES[job.loss], batches)
        yield f"own jit(grad) loop, {name}, {len(batches)} steps", ours, "Linen", theirs


def _loop(apply: Any, params: Any, loss: Any, batches: list[Any]) -> Call:
    optimizer = optax.adam(1e-3)

    @jax.jit
    def step(params: Any, state: Any, x: Any, y: Any) -> Any:
        updates, state = optimizer.update(jax.grad(lambda p: loss(apply(p, x), y))(params), state)
        return optax.apply_updates(params, updates), state

    start = params, optimizer.init(params)
    return lambda: functools.reduce(lambda state, batch: step(*state, *batch), batches, start)


def models() -> Iterator[Comparison]:
    for name, many in ("tiny_mlp", 10**6), ("mlp_mini", 10**6), ("lenet", 10**4):
        job, key = NAMED[name], jax.random.key(0)
        net, x = in_linen.Net(job), np.random.default_rng(0).random((many, *job.sample), np.float32)
        init = functools.partial(net.init, key, x[:1])
        yield f"init, {name}", functools.partial(job.model.init, 0), "Linen", init
        params, jitted = job.model.init(0), functools.partial(jax.jit(net.apply), init())
        for rows in 1, many:
            ours = functools.partial(jf.predict, job.model, params, x[:rows])
            theirs = functools.partial(lambda f, x: np.asarray(f(x)), jitted, x[:rows])
            calls = 1000 if rows == 1 else 1
            what = f"{rows:,} rows" if calls == 1 else f"one row, {calls:,} times"
            yield (
                f"predict, {name}, {what}",
                _repeated(ours, calls),
                "Linen, jitted",
                _repeated(theirs, calls),
            )


class _Residual(jf.Composite):
    body: jf.Layer

    def compose(self, layers: Any, x: Any) -> Any:
        return x + layers.body(x)


def composites() -> Iterator[Comparison]:
    """Each call traces a `Composite` again, which a short run shows and a long one hides."""
    x = np.random.default_rng(0).random((4096, 64), np.float32)
    body = [jf.LayerNorm(64), jf.Dense(64, 256, jf.gelu), jf.Dense(256, 64)]

    def training(block: jf.Layer, epochs: int) -> Call:
        params, data = (model := jf.Chain([block] * 4)).init(0), jf.DataLoader((x, x), 128)
        return lambda: jf.train(model, params, jf.mse, data, jf.Adam(), epochs=epochs, progress=False).params

    for epochs in 1, 30:
        ours, theirs = (training(block, epochs) for block in (_Residual(jf.Chain(body)), residual(body)))
        yield f"train, four Composite blocks, {32 * epochs} steps", ours, "the same in containers", theirs


def _repeated(call: Call, times: int) -> Call:
    return lambda: len([call() for _ in range(times)])


def loaders() -> Iterator[Comparison]:
    import torch

    x, y = NAMED["mlp_mini"].data()
    ours = jf.DataLoader((x, y), 128, shuffle=True)
    theirs = torch.utils.data.DataLoader(
        torch.utils.data.TensorDataset(*map(torch.tensor, (x, y))), 128, True
    )
    count = lambda loader: sum(len(y) for _, y in loader)
    yield "DataLoader, an epoch of 60,000 images", lambda: count(ours), "PyTorch", lambda: count(theirs)


def files() -> Iterator[Comparison]:
    import orbax.checkpoint

    with tempfile.TemporaryDirectory() as name:
        folder, rng = Path(name), np.random.default_rng(0)
        for number in range(1000):
            (place := folder / "photos" / str(number % 2)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(rng.integers(0, 256, (10, 10, 3), np.uint8)).resize((100, 100)).save(
                place / f"{number}.jpg"
            )
        by_hand = lambda: (
            np.stack([np.asarray(Image.open(path)) for path in folder.glob("photos/*/*")]) / np.float32(255)
        )
        yield "1,000 photos", lambda: jf.datasets.image_folder(folder / "photos")[0], "a Pillow loop", by_hand

        model = jf.Chain([jf.Dense(1000, 1000, jf.relu)] * 10)
        params, saver = model.init(0), orbax.checkpoint.PyTreeCheckpointer()
        yield (
            "save 40 MB",
            lambda: jf.save(folder / "ours", model, params),
            "Orbax",
            lambda: saver.save(folder / "theirs", params, force=True),
        )
        yield (
            "load 40 MB",
            lambda: jf.load(folder / "ours")[1],
            "Orbax",
            lambda: saver.restore(folder / "theirs", params),
        )


def many_seeds() -> Iterator[Comparison]:
    job = NAMED["xor"]
    given: dict[str, Any] = arguments(job, *job.data()) | {"epochs": 1000}
    together = lambda: len(jf.train_many(job.model, seeds=64, **given))
    singly = lambda: len(
        [jf.train(job.model, job.model.init(seed), seed=seed, **given) for seed in range(64)]
    )
    yield "train_many, 64 XOR seeds, 1,000 epochs", together, "64 calls of train", singly


def import_seconds() -> float:
    """What `import jaxflux` adds to importing JAX and optax, in a new process."""
    code = "import time, jax, optax; t = time.perf_counter(); import jaxflux; print(time.perf_counter() - t)"
    return float(np.median([float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5)]))


def _warm_milliseconds(call: Call) -> float:
    call()
    return 1000 * median_seconds(call)


def main(out: Path = Path("results/interfaces")) -> None:
    """Prints warm milliseconds, and writes them as JSON. MNIST is timed if $JAXFLUX_DATA or the cache has it.

    Args:
        out: The folder for the results.
    """
    rows: dict[str, dict[str, Any]] = {}
    for group in own_loops, models, composites, loaders, files, many_seeds:
        for name, ours, other, theirs in group():
            a, b = _warm_milliseconds(ours), _warm_milliseconds(theirs)
            rows[name] = {"jaxflux, ms": a, "beside": other, "theirs, ms": b, "theirs / ours": b / a}
    try:
        rows["MNIST's training set"] = {
            "jaxflux, ms": _warm_milliseconds(lambda: jf.datasets.mnist("train")[0])
        }
    except jf.datasets.DataUnavailableError as error:
        print(f"MNIST was not timed: {error}", file=sys.stderr)
    rows["import, after JAX and optax"] = {"jaxflux, ms": 1000 * import_seconds()}
    out.mkdir(parents=True, exist_ok=True)
    (out / "results.json").write_text(json.dumps(rows, indent=1))
    print(markdown(pd.DataFrame.from_dict(rows, orient="index").rename_axis("interface")))


if __name__ == "__main__":
    tyro.cli(main)
