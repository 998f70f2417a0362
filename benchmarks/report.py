"""The peers' results as Markdown tables and a chart."""

import statistics
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from .measuring import Result, find

_JAX_PEERS = ["keras", "linen", "nnx", "equinox"]
# Libraries shuffle differently, and draw most layers their own way, so a loss may stray from the median
# by this share of the first.
_LOSS_SPREAD = 0.25


def markdown(table: pd.DataFrame) -> str:
    """Three significant digits, and a dash where there is no figure."""
    cell = lambda value: (
        value if isinstance(value, str) else "-" if pd.isna(value) else f"{float(f'{value:.3g}'):g}"
    )
    rows = [[table.index.name or "", *table.columns], ["---"] * (1 + table.shape[1])]
    rows += [[str(name), *map(cell, row)] for name, row in table.iterrows()]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _pivot(results: list[Result], figure: str) -> pd.DataFrame:
    """A row for each job and a column for each library, with the median of the rounds."""
    table = pd.DataFrame(results).reindex(columns=["job", "framework", figure]).astype({figure: float})
    medians = table.groupby(["job", "framework"])[figure].median().unstack()
    return medians.loc[table["job"].unique(), table["framework"].unique()].rename_axis(columns=None)


def speed_ups(warm: pd.DataFrame, peers: list[str] | None = None) -> pd.Series:
    """The fastest peer's time over ours, for each job."""
    others = warm.drop(columns="jaxflux")
    return others.filter(peers or others.columns).min(axis=1) / warm["jaxflux"]


def stray_losses(results: list[Result]) -> list[str]:
    """Where a library ends far from the others, which would mean that it did other work."""
    after, before = _pivot(results, "loss"), _pivot(results, "loss_before").median(axis=1)
    distance = after.sub(after.median(axis=1), axis=0).abs().div(before, axis=0)
    ran = dict.fromkeys((r["job"], r["framework"]) for r in results if "loss" in r)
    return [f"{job} in {name}" for job, name in ran if not distance.at[job, name] <= _LOSS_SPREAD]


def _beside_pytorch(title: str, table: pd.DataFrame) -> list[str]:
    parts = [f"{title}\n", markdown(table)]
    if {"jaxflux", "pytorch"} <= set(table) and len(ratios := (table["jaxflux"] / table["pytorch"]).dropna()):
        parts.append(f"Geometric mean of ours / PyTorch's: {statistics.geometric_mean(ratios):.2f}\n")
    return parts


def _with_ratios(title: str, times: pd.DataFrame) -> list[str]:
    table = times.copy()
    if "jaxflux" in times and times.shape[1] > 1:
        table["best peer / ours"] = speed_ups(times)
        table["best JAX peer / ours"] = speed_ups(times, _JAX_PEERS)
    parts = [f"{title}\n", markdown(table)]
    for name in table.columns[times.shape[1] :]:
        if len(ratios := table[name].dropna()):
            parts.append(f"Geometric mean of {name}: {statistics.geometric_mean(ratios):.2f}\n")
    return parts


def tables(machine: Result, results: list[Result], *, details: bool) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    parts = [
        f"{machine['device']}; matrix product at {machine['matrix_rate'] / 1e9:.0f} GFLOP/s; {versions}\n"
    ]
    if any("warm" in result for result in results):
        parts += _about_warm_runs(machine, results, details)
    if scripts := [result for result in results if "first_run" in result]:
        parts += _with_ratios("Seconds from start to exit, with empty caches", _pivot(scripts, "first_run"))
        parts += _with_ratios("Seconds from start to exit, at a later run", _pivot(scripts, "later_run"))
        parts += ["Loss that the script prints\n", markdown(_pivot(scripts, "script_loss"))]
    parts += dict.fromkeys(f"{r['framework']} {r['error']}\n" for r in results if "error" in r)
    return "\n".join(parts)


def _about_warm_runs(machine: Result, results: list[Result], details: bool) -> list[str]:
    warm = _pivot(results, "warm")
    share = 100 * _pivot(results, "flops") / warm / machine["matrix_rate"]
    parts = _with_ratios("Warm seconds", warm)
    if details:
        parts += _beside_pytorch("Seconds to the end of the first epoch", _pivot(results, "cold"))
        parts += _beside_pytorch("Peak memory of the process, MB", _pivot(results, "peak_bytes") / 1e6)
    else:
        parts += ["".join(f"- {name}: `{find(name).about}`\n" for name in warm.index)]
    parts += ["Share of the matrix product's rate, %\n", markdown(share)]
    parts += ["Loss after training\n", markdown(_pivot(results, "loss"))]
    strays = stray_losses(results)
    parts.append(
        f"Losses that are not comparable: {', '.join(strays)}\n" if strays else "All losses are comparable.\n"
    )
    return parts


def chart(machine: Result, results: list[Result], path: Path) -> None:
    """Each peer's warm time as a multiple of ours."""
    warm = _pivot(results, "warm").dropna(axis=1, how="all")
    if "jaxflux" not in warm or warm.shape[1] < 2:
        return
    figure = Figure(figsize=(8, 1.6 + 0.36 * len(warm)), layout="constrained")
    ax = figure.subplots()
    best = speed_ups(warm)
    ax.barh(warm.index, best - 1, left=1, height=0.7, color="#d5e3f1", label="lead over the fastest peer")
    for name, marker in zip(warm.columns.drop("jaxflux"), "osD^vP"):
        ax.scatter(warm[name] / warm["jaxflux"], warm.index, 28, marker=marker, label=name, zorder=3)
    ax.axvline(1, color="black", linewidth=1)
    ax.set_yticks(range(len(warm)), [f"{name}  {ratio:.1f}x" for name, ratio in best.items()])
    ax.set(xscale="log", xlabel="training time as a multiple of jaxflux's", title=machine["device"])
    ax.xaxis.set_major_formatter("{x:g}x")
    ax.invert_yaxis()
    ax.grid(axis="x", alpha=0.3)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=120)
