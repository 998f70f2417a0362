"""A classifier that finds rare faults in a CSV file, with class weights and early stopping."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import jaxflux as jf


def write_readings(path: Path, rows: int = 5000) -> None:
    """A stand-in for your own file: simulated machines, about one in twenty of them faulty."""
    rng = np.random.default_rng(0)
    heat, speed, load, luck = rng.normal(size=(4, rows))
    status = np.where(heat + speed * load + 0.7 * luck > 2.55, "faulty", "sound")
    readings = {"kelvin": 330 + 15 * heat, "rpm": 1500 + 200 * speed, "load": 0.5 + 0.1 * load}
    pd.DataFrame(readings | {"status": status}).to_csv(path, index=False)


def main() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        write_readings(path := Path(folder) / "machines.csv")
        table = jf.datasets.table(path, target="status")
    rest, (x_test, y_test) = jf.datasets.split(table, 0.3)
    training, validation = jf.datasets.split(rest, 0.3)

    # The first layer puts the columns on one scale, and never trains.
    model = jf.Chain(jf.Standardise.fit(training[0]), jf.Dense(3, 32, jf.relu), jf.Dense(32, 2))
    run = jf.train(
        model,
        model.init(0),
        jf.logitcrossentropy,
        jf.DataLoader(training, batch_size=175, shuffle=True),
        jf.Adam(0.01),
        epochs=500,
        validation=validation,
        patience=10,
        class_weights="balanced",
    )

    guesses = jf.onecold(jf.predict(model, run.best_params, x_test))
    recall = {
        f"{name}_recall": float(np.mean(guesses[y_test == i] == i)) for i, name in enumerate(table.classes)
    }
    return recall | {"epochs": run.epoch}


if __name__ == "__main__":
    print(main())
