"""Where the `fruits` experiment gets its photos or, without them, its table.

The photos, and the shipped table computed from them, are from Fruits-360: see fruit_colours_licence.txt.
"""

import csv
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

import jaxflux as jf
from jaxflux.paths import resolve

SHIPPED_TABLE = Path(__file__).with_name("fruit_colours.csv")
APPLES, BANANAS = "Training/Apple Braeburn", "Training/Banana"
TEST_APPLES, TEST_BANANAS, YELLOW_APPLES = "Test/Apple Braeburn", "Test/Banana", "Test/Apple Golden 1"
# The article's mean red, green and blue of three photos, raw and with the background removed.
PUBLISHED_MEANS = {
    f"{APPLES}/100_100.jpg": ([0.5703, 0.3381, 0.3224], [0.4510, 0.2188, 0.2035]),
    f"{BANANAS}/8_100.jpg": ([0.8353, 0.8069, 0.7076], [0.5277, 0.4992, 0.4006]),
    f"{BANANAS}/104_100.jpg": ([0.9040, 0.8807, 0.7996], [0.5285, 0.5051, 0.4248]),
}


def find(images: Path | str | None) -> Path | None:
    """The folder that holds Training/ and Test/, or None if none was given and $JAXFLUX_DATA has none."""
    if images is None:
        data = os.environ.get("JAXFLUX_DATA")
        images = resolve(data or "") / "fruits-360"
        if not (data and images.is_dir()):
            return None
    root = resolve(images)
    for folder in (APPLES, BANANAS):
        if not _photos(root, folder):
            raise jf.datasets.DataUnavailableError(
                f"there are no JPEG or PNG photos in {root / folder}. Give the Fruits-360 folder that holds "
                f"{APPLES} and {BANANAS}, or give none to use the shipped table of colours."
            )
    return root


def write_table(path: Path, root: Path | None, measure: Callable[[np.ndarray], dict[str, Any]]) -> None:
    """Writes a row for each of the first 300 photos of each folder; without photos, the shipped rows."""
    if root is None:
        print("No photos were given, so this uses the shipped table of their colours (from Fruits-360).")
        path.write_bytes(SHIPPED_TABLE.read_bytes())
        return
    folders = (APPLES, BANANAS, TEST_APPLES, TEST_BANANAS, YELLOW_APPLES)
    photos = [(folder, photo) for folder in folders for photo in _photos(root, folder)[:300]]
    # Quoted, and behind its folder, a file's name is never a formula to a spreadsheet.
    rows = [
        {"photo": f"{folder}/{photo.name}", "folder": folder} | measure(jf.images.read(photo))
        for folder, photo in tqdm(photos, "photos", disable=None, leave=False)
    ]
    table = pd.DataFrame(rows)
    table = table.astype(dict.fromkeys(table.select_dtypes("floating"), float)).round(5)
    table.to_csv(path, index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")


def samples(root: Path | None) -> dict[str, np.ndarray]:
    """The article's three photos or, where those are missing, the first of each fruit."""
    if root is None:
        return {}
    names = list(PUBLISHED_MEANS)
    if not all((root / name).is_file() for name in names):
        names = [f"{folder}/{_photos(root, folder)[0].name}" for folder in (APPLES, BANANAS)]
    return {name: jf.images.read(root / name) for name in names}


def mean_colours(photos: dict[str, tuple[np.ndarray, np.ndarray]]) -> dict[str, dict[str, np.ndarray]]:
    """Each photo's mean red, green and blue, raw and without background, printed beside the article's."""
    means: dict[str, dict[str, np.ndarray]] = {}
    for name, (raw, cleaned) in photos.items():
        print(f"\n{name}: mean red, green and blue")
        versions = {"raw": raw, "background_removed": cleaned}
        means[name] = {kind: jf.images.colour_features(image) for kind, image in versions.items()}
        for (kind, mean), published in zip(means[name].items(), PUBLISHED_MEANS.get(name, ([], []))):
            ours, theirs = (" ".join(f"{value:.4f}" for value in values) for values in (mean, published))
            print(f"  {kind:20}{ours}{'   published ' * bool(theirs)}{theirs}")
    return means


def _photos(root: Path, folder: str) -> list[Path]:
    photos = (
        path for path in (root / folder).glob("[!.]*") if path.suffix.lower() in (".jpg", ".jpeg", ".png")
    )
    return sorted(photos, key=lambda path: path.name)
