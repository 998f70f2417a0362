"""`python -m benchmarks.options` times what each option of training costs, beside the same job without it."""

import functools
import itertools
import statistics
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import jax
import pandas as pd
import tyro

import jaxflux as jf

from .frameworks.ours import LOSSES
from .measuring import JOBS, seconds
from .report import markdown
from .workloads import Workload

Call = Callable[[], Any]
_EVERY, _PLAIN = 100, "no option"


def variants(job: Workload, steps: int, folder: str) -> Iterator[tuple[str, Call]]:
    x, y = job.data()
    params, loss, data = (
        job.model.init(0, x[:1]),
        LOSSES[job.loss],
        jf.DataLoader((x, y), job.batch_size, shuffle=True),
    )
    shared: dict[str, Any] = {"steps": steps, "progress": False}

    def train(data: Any = data, loss: Any = loss, **options: Any) -> Any:
        return jf.train(job.model, params, loss, data, jf.Adam(), **shared, **options).params

    def objective(params: Any, batch: Any, key: jax.Array) -> jf.Step:
        output, params = job.model.apply(params, batch[0], training=True, key=key)
        return jf.Step(loss(output, batch[1]), params)

    yield _PLAIN, train
    options: dict[str, dict[str, Any]] = {
        f"every={_EVERY}": {"every": _EVERY},
        "every=1": {"every": 1},
        f"every={_EVERY}, with a callback": {"every": _EVERY, "callbacks": lambda run: None},
        f"every={_EVERY}, with TensorBoard": {"every": _EVERY, "callbacks": jf.TensorBoard(folder)},
        "a callback throttled to 0.1 s": {"callbacks": jf.throttle(lambda run: None, 0.1)},
        'record="grad_norm"': {"record": "grad_norm"},
        'record="learning_rate"': {"record": "learning_rate"},
        "record=jf.accuracy": {"record": jf.accuracy},
        "a loss of two terms": {"loss": lambda a, b: {"fit": loss(a, b), "size": 1e-4 * (a**2).mean()}},
        "ema=0.999": {"ema": 0.999},
        "augment=noise": {"augment": jf.augment.noise(0.1)},
        "augment=mixup": {"augment": jf.augment.mixup(classes=int(y.max()) + 1 if y.ndim == 1 else None)},
    }
    if x.ndim == 4:
        options |= {
            "augment=flip": {"augment": jf.augment.flip()},
            "augment=crop": {"augment": jf.augment.crop(pad=4)},
        }
    for name, chosen in options.items():
        yield name, functools.partial(train, **chosen)
    batches = list(itertools.islice(data, len(x) // job.batch_size))
    yield "an endless iterator", lambda: train(itertools.cycle(batches))
    minimize = lambda **options: jf.minimize(objective, params, jf.Adam(), data, **shared, **options).params
    yield "minimize", minimize
    yield "minimize, microbatch of half", functools.partial(minimize, microbatch=job.batch_size // 2)


def ratios(job: Workload, length: float, rounds: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        _, trial = next(variants(job, _EVERY, folder))
        steps = _EVERY
        # A call's fixed cost hides the pace of a short run, so the length is found in a few tries.
        for _ in range(3):
            took = min(seconds(trial) for _ in range(3))
            steps = _EVERY * max(1, round(steps / _EVERY * length / took))
            _, trial = next(variants(job, steps, folder))
        found = {f"{_PLAIN}, µs a step": 1e6 * min(seconds(trial) for _ in range(3)) / steps}
        for name, call in itertools.islice(variants(job, steps, folder), 1, None):
            seconds(call)
            found[name] = statistics.median(seconds(call) / seconds(trial) for _ in range(rounds))
        return found


def run(
    jobs: tuple[str, ...] = ("tiny_mlp", "mlp_mini", "lenet"), length: float = 0.5, rounds: int = 3
) -> None:
    """Prints each option's time as a multiple of that without it: the median of so many rounds, in turns.

    Args:
        length: about how many seconds each run lasts.
    """
    table = pd.concat([pd.Series(ratios(JOBS[name], length, rounds), name=name) for name in jobs], axis=1)
    print(markdown(table.rename_axis("option")))


if __name__ == "__main__":
    tyro.cli(run)
