"""Data sets from the catalogue of tensorflow-datasets, which is imported only when it is needed."""

import importlib.util
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ..paths import PathLike, resolve
from .dataset import Dataset, DataUnavailableError

_SECONDS_TO_ANSWER = 5


def load(name: str, split: str, data_dir: PathLike | None) -> Any:
    """A split as `(x, y)` where the set says which features those are, or else as a dict of all features."""
    try:
        return _load(name, split, data_dir)
    except ImportError as error:
        if "No module named 'tensorflow'" not in str(error):
            raise
        raise ModuleNotFoundError(
            f"the data set {name!r} needs TensorFlow: run `pip install tensorflow`, "
            'or `pip install ".[tensorflow]"` in a clone of jaxflux',
            name="tensorflow",
        ) from error


def select(split: str, parts: dict[str, Dataset]) -> Dataset:
    """The rows of `parts` that an expression such as "train[:10%]+test" names."""
    import tensorflow_datasets as tfds

    sizes = {name: tfds.core.SplitInfo(name, [len(y)], num_bytes=0) for name, (_, y) in parts.items()}
    pieces = [
        [array[span.from_ : span.to] for array in parts[span.splitname]]
        for span in tfds.core.ReadInstruction.from_spec(split).to_absolute(sizes)
    ]
    return Dataset(map(np.concatenate, zip(*pieces)), next(iter(parts.values())).classes)


def _load(name: str, split: str, data_dir: PathLike | None) -> Any:
    import tensorflow_datasets as tfds

    if tfds.core.naming.parse_builder_name_kwargs(name)[0].namespace not in (None, "huggingface"):
        raise ValueError(
            f"{name!r} is a community set, whose code would be fetched and run; "
            "import its builder yourself, and pass the name without the namespace"
        )
    builder = tfds.builder(name, data_dir=data_dir and resolve(data_dir))
    if not builder.is_prepared():
        if builder.url_infos and not builder.MANUAL_DOWNLOAD_INSTRUCTIONS:
            _check_downloadable(builder)
        # Unlike the default format, these can be read without TensorFlow. The first is installed only on
        # Linux.
        file_format = "array_record" if importlib.util.find_spec("array_record") else "parquet"
        builder.download_and_prepare(
            file_format=file_format, download_config=tfds.download.DownloadConfig(try_download_gcs=False)
        )
    info = builder.info
    if not info.splits[split].num_examples:
        raise ValueError(f"the split {split!r} of {name!r} has no rows")
    if info.file_format == tfds.core.FileFormat.PARQUET:
        # The reader of this format would give whole files for a part of a split.
        parts = tfds.core.ReadInstruction.from_spec("+".join(info.splits) if split == "all" else split)
        sources = [(builder.as_data_source(part.splitname), part) for part in parts.to_absolute(info.splits)]
        examples = [source[i] for source, part in sources for i in range(len(source))[part.from_ : part.to]]
    elif info.file_format in tfds.core.FileFormat.with_random_access():
        examples = builder.as_data_source(split)
    else:
        examples = tfds.as_numpy(builder.as_dataset(split))

    def column(key: str) -> np.ndarray:
        return _stack(info.features[key], [row[key] for row in rows])

    rows = list(examples)
    if not info.supervised_keys:
        return {key: column(key) for key in info.features}
    target = info.supervised_keys[1]
    classes = getattr(info.features[target], "names", ()) if isinstance(target, str) else ()
    return Dataset(jax.tree.map(column, tuple(info.supervised_keys[:2])), classes)


def _stack(feature: Any, values: list[Any]) -> Any:
    """One array, or a dict of them for a nested feature. Pixels are scaled, and labels are int32."""
    import tensorflow_datasets as tfds

    if isinstance(values[0], dict):
        return {key: _stack(feature[key], [value[key] for value in values]) for key in values[0]}
    if isinstance(values[0], bytes | str):
        return np.array(
            [value.decode(errors="replace") if isinstance(value, bytes) else value for value in values],
            object,
        )
    if _is_picture(feature):
        convert = lambda pixels: np.divide(pixels, 255, dtype=np.float32)
    elif isinstance(feature, tfds.features.ClassLabel):
        convert = lambda labels: np.asarray(labels, np.int32)
    else:
        convert = np.asarray
    if len({np.shape(value) for value in values}) > 1:
        return [convert(value) for value in values]
    return convert(np.stack(values))


def _is_picture(feature: Any) -> bool:
    """Masks and depth maps are images too, but their values must stay as they are."""
    import tensorflow_datasets as tfds

    return (
        type(feature) is tfds.features.Image
        and feature.np_dtype == np.uint8
        and not feature.to_json_content().use_colormap
    )


def _check_downloadable(builder: Any) -> None:
    downloads = Path(builder.data_dir_root) / "downloads"
    if any(next(downloads.glob(f"{place}*.INFO"), None) for place in ("", f"{builder.name}/")):
        return  # The files may be here already.
    try:
        _check_reachable(next(iter(builder.url_infos)))
    except OSError as error:
        raise DataUnavailableError(
            f"the data set {builder.name!r} is not on this machine, and the download failed: {error}.\n"
            f"Load it on a machine with a network, and copy its folder to {builder.data_dir}."
        ) from None


def download(name: str, file_names: Collection[str], folder: Path) -> None:
    """Puts these files of a set in `folder`, each only once its SHA-256 sum is right, or raises OSError."""
    import tensorflow_datasets as tfds

    known = tfds.builder_cls(name).url_infos
    urls = {info.filename: url for url, info in known.items() if info.filename in file_names}
    _check_reachable(next(iter(urls.values())))
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".download-", dir=folder) as scratch:
        manager = tfds.download.DownloadManager(
            download_dir=scratch, url_infos=known, force_checksums_validation=True
        )
        paths = {}
        for file_name, url in urls.items():
            try:
                paths[file_name] = manager.download(url)
            except tfds.download.download_manager.NonMatchingChecksumError as error:
                raise OSError(f"{url} arrived with the wrong checksum") from error
            except (OSError, tfds.download.DownloadError) as error:
                raise OSError(f"{url} didn't arrive whole ({error})") from error
        for file_name, path in paths.items():
            Path(path).replace(folder / file_name)


def _check_reachable(url: str) -> None:
    """Fails at once where tensorflow-datasets would go on retrying for minutes."""
    import requests

    if not url.startswith("http"):
        return
    try:
        status = requests.head(url, timeout=_SECONDS_TO_ANSWER).status_code
    except requests.RequestException as error:
        raise OSError(f"{url} can't be reached") from error
    if status in (500, 502, 503, 504):
        raise OSError(f"{url} answers with the error {status}")
