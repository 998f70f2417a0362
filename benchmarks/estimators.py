"""`python -m benchmarks.estimators` fits our default estimators beside scikit-learn's scaled MLPs."""

import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import tyro
from sklearn import datasets
from sklearn.compose import TransformedTargetRegressor
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from jaxflux.sklearn import Classifier, Regressor

from .report import markdown

_TEST_ROWS = 2000


def _borehole(x: np.ndarray) -> np.ndarray:
    well, influence, upper, upper_head, lower, lower_head, length, conductivity = x.T
    log = np.log(influence / well)
    resistance = 1 + 2 * length * upper / (log * well**2 * conductivity) + upper / lower
    return 2 * np.pi * upper * (upper_head - lower_head) / (log * resistance)


def _arm(x: np.ndarray) -> np.ndarray:
    angles = np.cumsum(x[:, :3], 1)
    return np.stack([(x[:, 3:] * f(angles)).sum(1) for f in (np.cos, np.sin)], 1)


def _friedman(x: np.ndarray) -> np.ndarray:
    return 10 * np.sin(np.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2 + 10 * x[:, 3] + 5 * x[:, 4]


def _friction(x: np.ndarray) -> np.ndarray:
    """Haaland's formula for a pipe's loss of pressure, in SI units."""
    speed, bore, roughness, viscosity = x.T
    factor = (1.8 * np.log10((roughness / bore / 3.7) ** 1.11 + 6.9 * viscosity / (speed * bore))) ** -2
    return factor * 500 * speed**2 / bore


# Each function, and the least and the greatest value of its inputs.
_SURROGATES: dict[str, tuple[Callable[[np.ndarray], np.ndarray], list[float], list[float]]] = {
    "borehole": (
        _borehole,
        [0.05, 100, 63070, 990, 63.1, 700, 1120, 9855],
        [0.15, 5e4, 115600, 1110, 116, 820, 1680, 12045],
    ),
    "pipe": (_friction, [0.5, 0.05, 1e-6, 3e-7], [5, 0.3, 5e-4, 2e-6]),
    "arm": (_arm, [-1.5] * 3 + [0.2] * 3, [1.5] * 3 + [1] * 3),
    "ishigami": (
        lambda x: np.sin(x[:, 0]) * (1 + 0.1 * x[:, 2] ** 4) + 7 * np.sin(x[:, 1]) ** 2,
        [-np.pi] * 3,
        [np.pi] * 3,
    ),
    "friedman": (_friedman, [0] * 10, [1] * 10),
    "friedman, 45 idle inputs": (_friedman, [0] * 50, [1] * 50),
}


def _problems(seed: int, rows: tuple[int, ...], noises: tuple[float, ...]) -> Iterator[tuple[Any, ...]]:
    """Each problem's name, whether it is a regression, and its `(x, x_test, y, y_test)`."""
    for name in "diabetes", "linnerud", "iris", "wine", "breast_cancer", "digits":
        data = getattr(datasets, f"load_{name}")(return_X_y=True)
        yield (
            name,
            name in ("diabetes", "linnerud"),
            train_test_split(*data, test_size=0.3, random_state=seed),
        )
    random = np.random.default_rng(seed)
    for name, (function, low, high) in _SURROGATES.items():
        for count in rows:
            for noise in noises:
                y = function(x := random.uniform(low, high, (count + _TEST_ROWS, len(low))))
                y += noise * y.std(0) * random.normal(size=y.shape)
                yield (
                    f"{name}, {count} rows, {noise:.0%} noise",
                    True,
                    (x[:count], x[count:], y[:count], y[count:]),
                )


def _peer(is_regression: bool, seed: int) -> Any:
    net = (MLPRegressor if is_regression else MLPClassifier)(max_iter=2000, random_state=seed)
    scaled = make_pipeline(StandardScaler(), net)
    return TransformedTargetRegressor(scaled, transformer=StandardScaler()) if is_regression else scaled


def _error(
    estimator: Any, is_regression: bool, x: Any, x_test: Any, y: Any, y_test: Any
) -> tuple[float, float]:
    """The RMSE as a share of the targets' spread, or the share of wrong classes; and the seconds to fit."""
    start = time.perf_counter()
    estimator.fit(x, y)
    seconds, found = time.perf_counter() - start, estimator.predict(x_test)
    return np.sqrt(np.mean(((found - y_test) / y.std(0)) ** 2)) if is_regression else np.mean(
        found != y_test
    ), seconds


def main(
    seeds: tuple[int, ...] = (0, 1, 2),
    rows: tuple[int, ...] = (200, 2000),
    noises: tuple[float, ...] = (0.01, 0.3),
) -> None:
    """Prints each problem's test error and time to fit, as means over the seeds.

    Args:
        seeds: Each draws the data, splits it and starts the nets.
        rows: The sizes of the surrogates' training sets.
        noises: Their noise, as a share of the targets' standard deviation.
    """
    records = []
    warnings.simplefilter("ignore")
    for seed in seeds:
        for name, is_regression, data in _problems(seed, rows, noises):
            ours = (Regressor if is_regression else Classifier)(random_state=seed)
            found = [_error(one, is_regression, *data) for one in (ours, _peer(is_regression, seed))]
            records.append((name, found[0][0], found[1][0], found[0][1], found[1][1]))
    table = pd.DataFrame(records, columns=["data", "error", "MLP's", "seconds", "MLP's seconds"])
    table = table.groupby("data", sort=False).mean()
    table.insert(2, "ours / MLP's", table["error"] / table["MLP's"])
    print(markdown(table))


if __name__ == "__main__":
    tyro.cli(main)
