"""Everything that goes through tensorflow-datasets, which is imported only when it is needed."""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .dataset import PathLike

_SECONDS_TO_ANSWER = 5


def download(name: str, file_names: Iterable[str], folder: Path) -> None:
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

    try:
        status = requests.head(url, timeout=_SECONDS_TO_ANSWER).status_code
    except requests.RequestException as error:
        raise OSError(f"{url} can't be reached") from error
    if status in (500, 502, 503, 504):
        raise OSError(f"{url} answers with the error {status}")
