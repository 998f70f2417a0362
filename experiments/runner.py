"""What all experiments share: the command line, the device, the output folder and the table of results."""

import dataclasses
import functools
import importlib.metadata
import inspect
import json
import platform
import sys
import time
import typing
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import jax
import numpy as np
import pandas as pd
import tyro
from matplotlib.figure import Figure

import jaxflux as jf
from jaxflux.paths import resolve

Metrics = dict[str, Any]
Platform = Annotated[
    Literal["cpu", "gpu", "tpu"] | None,
    tyro.conf.arg(metavar="{cpu,gpu,tpu}", help="Where to compute. None is the best device that JAX finds."),
]
Folder = Annotated[Path, tyro.conf.arg(metavar="DIR", help="The folder for metrics.json and the figures.")]
Seed = Annotated[int, tyro.conf.arg(help="Drives everything that is random.")]
Epochs = Annotated[int, tyro.conf.arg(help="Passes over the training data.")]

RESULTS = Path("results")


@dataclasses.dataclass
class Report:
    """What an experiment gets from the runner: its device, its output folder, and blank figures."""

    device: Any
    out: Path
    figures: dict[str, Figure] = dataclasses.field(default_factory=dict)

    def axes(
        self, name: str, rows: int = 1, columns: int = 1, *, size: tuple[float, float], **grid: Any
    ) -> Any:
        """The axes of a new figure of `size` inches, which is saved as NAME.png when the experiment ends."""
        self.figures[name] = Figure(figsize=size, layout="constrained")
        return self.figures[name].subplots(rows, columns, **grid)


def experiment(**published: float) -> Callable[[Callable[..., Metrics]], Callable[..., Metrics]]:
    """Turns `science(report, *, options...)` into `run(*, options..., device=None, out="results/NAME")`.

    `run` prints the metrics beside the `published` ones, saves them with the figures, and returns them.
    """

    def decorate(science: Callable[..., Metrics]) -> Callable[..., Metrics]:
        name = Path(inspect.getfile(science)).stem
        keyword = functools.partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
        options = [
            *list(inspect.signature(science).parameters.values())[1:],
            keyword("device", default=None, annotation=Platform),
            keyword("out", default=RESULTS / name, annotation=Folder),
        ]
        signature = inspect.Signature(options)

        def run(**given: Any) -> Metrics:
            signature.bind(**given)
            settings = {option.name: option.default for option in options} | given
            for option in options:
                _check(option, settings[option.name])
            report = Report(_find_device(settings.pop("device")), resolve(settings.pop("out")))
            report.out.mkdir(parents=True, exist_ok=True)
            start = time.perf_counter()
            with jax.default_device(report.device):
                metrics = _plain(science(report, **settings))
            _save(report, metrics, settings, time.perf_counter() - start)
            print(f"\n{_as_text(_rows(metrics, published))}\n\nSaved in {report.out}")
            return metrics

        run.__module__, run.__doc__ = science.__module__, science.__doc__
        run.__name__ = run.__qualname__ = science.__name__
        run.__annotations__ = {option.name: option.annotation for option in options}
        vars(run).update(__signature__=signature, name=name, published=published)
        return run

    return decorate


def run_all(experiments: Sequence[Any], out: Path, **settings: Any) -> dict[str, Metrics | None]:
    """Runs each experiment into `out`/NAME and prints one table. One that lacks its data gives None."""
    results: dict[str, Metrics | None] = {}
    rows: list[dict[str, str]] = []
    remedies: dict[str, list[str]] = {}
    for run in experiments:
        print(f"\n== {run.name} ==", flush=True)
        try:
            results[run.name] = metrics = run(out=resolve(out) / run.name, **settings)
            rows += [{"experiment": run.name} | row for row in _rows(metrics, run.published)]
        except jf.datasets.DataUnavailableError as error:
            print("Not run: its data is missing.")
            results[run.name] = None
            rows.append({"experiment": run.name, "metric": "", "result": "not run", "published": ""})
            remedies.setdefault(str(error), []).append(run.name)
    print(f"\n== all experiments ==\n{_as_text(rows)}")
    for remedy, names in remedies.items():
        print(f"\nNot run: {', '.join(names)}. {remedy}")
    return results


def main(run: Callable[..., Any]) -> None:
    """Calls `run` with the command line's options. Bad input ends in one message, without a traceback."""
    try:
        tyro.cli(run, config=[tyro.conf.FlagCreatePairsOff])
    except (OSError, ValueError, FloatingPointError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _check(option: inspect.Parameter, value: Any) -> None:
    """Every whole-number option is a count, but for the seed; a `Literal` lists the choices."""
    annotation = option.annotation
    if typing.get_origin(annotation) is Annotated:
        annotation = typing.get_args(annotation)[0]
    least = 0 if option.name == "seed" else 1
    if annotation is int and not (isinstance(value, int | np.integer) and least <= value < 2**31):
        raise ValueError(
            f"{option.name} must be a whole number from {least} to {2**31 - 1}, but is {value!r}"
        )
    if typing.get_origin(annotation) is Literal and value not in typing.get_args(annotation):
        raise ValueError(f"{option.name} must be one of {typing.get_args(annotation)}, but is {value!r}")


def _find_device(kind: str | None) -> Any:
    movers = {"cpu": jf.cpu, "gpu": jf.gpu, "tpu": jf.tpu}
    if kind is None:
        return jax.local_devices()[0]
    if kind not in movers:
        raise ValueError(f"device must be one of {tuple(movers)}, but is {kind!r}")
    try:
        return movers[kind](np.zeros(())).device
    except RuntimeError as error:
        raise ValueError(str(error)) from None


def _plain(value: Any) -> Any:
    """`value` with Python's own numbers and lists in place of arrays."""
    if isinstance(value, dict):
        return {name: _plain(entry) for name, entry in value.items()}
    array = np.asarray(value)
    # By way of its shortest digits, a float32 0.96 stays 0.96 and doesn't become 0.9599999785.
    return (array.astype(str).astype(float) if array.dtype == np.float32 else array).tolist()


def _save(report: Report, metrics: Metrics, settings: dict[str, Any], seconds: float) -> None:
    versions = {name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "optax", "numpy")}
    record = metrics | {
        "settings": settings,
        "device": report.device.platform,
        "device_kind": report.device.device_kind,
        "versions": {"python": platform.python_version(), "jaxflux": jf.__version__} | versions,
        "seconds": round(seconds, 2),
    }
    (report.out / "metrics.json").write_text(json.dumps(record, indent=2, default=str) + "\n")
    for name, figure in report.figures.items():
        figure.savefig(report.out / f"{name}.png", dpi=120)


def _rows(metrics: Metrics, published: dict[str, float]) -> list[dict[str, str]]:
    """A row for each metric, the published ones first. Nested details are left to metrics.json."""
    return [
        {"metric": name, "result": _figure(metrics[name]), "published": _figure(published.get(name, ""))}
        for name in published | metrics
        if name in metrics and not isinstance(metrics[name], dict)
    ]


def _figure(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_figure, value))
    return f"{value:.4f}" if isinstance(value, float) else str(value)


def _as_text(rows: list[dict[str, str]]) -> str:
    return pd.DataFrame(rows).to_string(index=False)
