import bz2
import gzip
import hashlib
import http.server
import io
import lzma
import re
import shutil
import struct
import subprocess
import sys
import tarfile
import threading
import time
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest

import jaxflux as jf
from jaxflux.data import idx, mnist

pytestmark = pytest.mark.usefixtures("loopback_only")

RANDOM = np.random.default_rng(0)
PIXELS, LABELS = RANDOM.integers(0, 256, (12, 28, 28), np.uint8), RANDOM.integers(0, 10, 12, np.uint8)
IMAGE_FILE, LABEL_FILE = "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"


def as_idx(array):
    return struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


FILES = {IMAGE_FILE: as_idx(PIXELS), LABEL_FILE: as_idx(LABELS)}


def zipped(files):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return stream.getvalue()


def write(folder, files=FILES, rename=str, compress=bytes):
    for name, content in files.items():
        path = folder / rename(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(compress(content))


def assert_is_the_sample(data):
    images, labels = data
    assert (images.dtype, labels.dtype) == (np.float32, np.int32)
    np.testing.assert_array_equal(images, (PIXELS[..., None] / 255).astype(np.float32))
    np.testing.assert_array_equal(labels, LABELS)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "jaxflux"


@pytest.fixture
def point_downloads_at(monkeypatch):
    """Replaces the addresses that tensorflow-datasets lists by loopback ones, with the sample's checksums."""
    import tensorflow_datasets as tfds

    monkeypatch.delenv("JAXFLUX_DATA", raising=False)

    def point(port):
        infos = {
            f"http://127.0.0.1:{port}/{name}": tfds.download.checksums.UrlInfo(
                tfds.core.utils.Size(len(content)), hashlib.sha256(content).hexdigest(), name
            )
            for name, content in SERVED.items()
        }
        for name in ("mnist", "fashion_mnist"):
            monkeypatch.setattr(tfds.builder_cls(name), "url_infos", infos)

    return point


SERVED = {f"{name}.gz": gzip.compress(content) for name, content in FILES.items()}


@pytest.fixture
def server(point_downloads_at):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response({"gone": 404, "overloaded": 503}.get(server.fault, 200))
            self.send_header("Content-Length", len(SERVED[self.path[1:]]))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            content = SERVED[self.path[1:]]
            faulty = {"cut off": content[:-20], "corrupt": content[::-1]}
            self.wfile.write(faulty.get(server.fault, content) if "labels" in self.path else content)
            server.downloads += 1

        def log_message(self, *args):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.fault, server.downloads = None, 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        point_downloads_at(server.server_port)
        yield server
        server.shutdown()


@pytest.fixture
def sample_is_published(monkeypatch):
    """Makes the sample the published test split of MNIST."""
    sums = [zlib.crc32(array.tobytes()) for array in (PIXELS, LABELS, PIXELS[0])]
    monkeypatch.setitem(mnist._SETS["mnist"].splits, "test", mnist._Contents(len(PIXELS), *sums))


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [
        ("", bytes),
        (".gz", bytes),
        ("", gzip.compress),
        (".gz", lambda content: gzip.compress(content, 1)),
        (".gz", lambda content: gzip.compress(gzip.compress(content))),
        (".gz", lambda content: gzip.compress(content[:9]) + gzip.compress(content[9:])),
        (".bz2", bz2.compress),
        (".xz", lzma.compress),
        (".lzma", lambda content: lzma.compress(content, lzma.FORMAT_ALONE)),
        (".zip", lambda content: zipped({"__MACOSX/._data": b"x" * 300, "data": content})),
    ],
)
def test_a_copy_is_read_whatever_compressed_it(tmp_path, suffix, compress):
    write(tmp_path, rename=lambda name: name + suffix, compress=compress)
    assert_is_the_sample(jf.datasets.mnist("test", tmp_path))


@pytest.mark.parametrize(
    "rename",
    [
        "mnist/{}".format,
        "MNIST/raw/{}".format,
        "{0}/{0}".format,
        str.upper,
        lambda name: name.replace("-idx", ".idx"),
        lambda name: name.replace("t10k", "test").replace("-", "_"),
    ],
)
def test_a_copy_is_found_under_its_usual_names(tmp_path, monkeypatch, rename):
    write(tmp_path / "data", rename=rename)
    assert_is_the_sample(jf.datasets.mnist("test", str(tmp_path / "data")))
    monkeypatch.setenv("JAXFLUX_DATA", str(tmp_path / "data"))
    assert_is_the_sample(jf.datasets.mnist("test"))


def test_one_archive_may_hold_all_the_files(tmp_path):
    write(tmp_path / "zip", {"mnist.zip": zipped({f"mnist/{name}": data for name, data in SERVED.items()})})
    assert_is_the_sample(jf.datasets.mnist("test", tmp_path / "zip"))
    write(tmp_path / "loose")
    (tmp_path / "tar").mkdir()
    with tarfile.open(tmp_path / "tar" / "mnist.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "loose", "files")
    assert_is_the_sample(jf.datasets.mnist("test", tmp_path / "tar"))


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"<html>Not found</html>",
        FILES[IMAGE_FILE][:-1],
        FILES[IMAGE_FILE][:10],
        FILES[LABEL_FILE],
        gzip.compress(FILES[IMAGE_FILE])[:-100],
        bz2.compress(FILES[IMAGE_FILE])[:-100],
        lzma.compress(FILES[IMAGE_FILE])[:-100],
        zipped({"data": FILES[IMAGE_FILE]})[:-100],
        as_idx(PIXELS[:5]),
    ],
    ids=range(10),
)
def test_a_damaged_copy_is_named(tmp_path, content):
    write(tmp_path, FILES | {IMAGE_FILE: content})
    with pytest.raises(ValueError, match=re.escape(str(tmp_path / IMAGE_FILE))):
        jf.datasets.mnist("test", tmp_path)


def test_a_file_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(idx, "MAX_BYTES", 1000)
    write(tmp_path, compress=gzip.compress)
    with pytest.raises(ValueError, match="more than 1,000 bytes"):
        jf.datasets.mnist("test", tmp_path)


@pytest.mark.parametrize("name", FILES)
def test_one_changed_byte_in_a_published_file_is_noticed(tmp_path, sample_is_published, name):
    write(tmp_path, FILES | {name: FILES[name][:-1] + bytes([FILES[name][-1] ^ 1])})
    with pytest.raises(ValueError, match=f"{name} is truncated or corrupt"):
        jf.datasets.mnist("test", tmp_path)


@pytest.mark.parametrize("rows", [12, 5])
def test_mnist_is_not_taken_for_fashion(tmp_path, sample_is_published, point_downloads_at, closed_port, rows):
    point_downloads_at(closed_port)
    write(tmp_path, {IMAGE_FILE: as_idx(PIXELS[:rows]), LABEL_FILE: as_idx(LABELS[:rows])})
    with pytest.raises(jf.datasets.DataUnavailableError, match="is MNIST, not Fashion-MNIST"):
        jf.datasets.fashion_mnist("test", tmp_path)


def test_an_archive_or_folder_named_for_the_other_set_is_not_read(tmp_path, point_downloads_at, closed_port):
    point_downloads_at(closed_port)
    write(tmp_path / "fashion-mnist")
    write(tmp_path, {"fashion_mnist.zip": zipped(FILES)})
    assert_is_the_sample(jf.datasets.fashion_mnist("test", tmp_path))
    with pytest.raises(jf.datasets.DataUnavailableError):
        jf.datasets.mnist("test", tmp_path)


def test_an_unknown_split_is_refused():
    with pytest.raises(ValueError, match="'train' and 'test', but got 'valid'"):
        jf.datasets.mnist("valid")


def test_tensorflow_datasets_lists_the_files_that_are_asked_for():
    import tensorflow_datasets as tfds

    for name in ("mnist", "fashion_mnist"):
        listed = {info.filename for info in tfds.builder_cls(name).url_infos.values()}
        assert listed == {*mnist._FILES["train"], *mnist._FILES["test"]}


def test_a_download_is_cached_and_then_read_without_heavy_imports(server, cache):
    assert_is_the_sample(jf.datasets.mnist("test"))
    assert sorted(path.name for path in (cache / "mnist").iterdir()) == sorted(SERVED)
    assert_is_the_sample(jf.datasets.mnist("test"))
    assert server.downloads == 2
    script = (
        "import sys; sys.modules.update(tensorflow_datasets=None, pandas=None, requests=None); "
        "import jaxflux as jf; print(jf.datasets.mnist('test')[1].tolist())"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", script], cwd=Path(jf.__file__).parents[1], text=True
    )
    assert output.strip() == str(LABELS.tolist())


def test_a_download_goes_to_data_dir(server, cache, tmp_path):
    assert_is_the_sample(jf.datasets.fashion_mnist("test", tmp_path / "mine"))
    assert (tmp_path / "mine" / "fashion_mnist" / f"{IMAGE_FILE}.gz").exists()
    assert not cache.exists()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("cut off", "didn't arrive whole"),
        ("corrupt", "wrong checksum"),
        ("gone", "404"),
        ("overloaded", "503"),
    ],
)
def test_a_failed_download_leaves_nothing_and_can_be_repeated(server, cache, fault, message):
    server.fault = fault
    with pytest.raises(jf.datasets.DataUnavailableError, match=message):
        jf.datasets.mnist("test")
    assert list(cache.glob("mnist/**/*")) == []
    server.fault = None
    assert_is_the_sample(jf.datasets.mnist("test"))


def test_without_a_network_one_quick_message_says_what_to_put_where(
    point_downloads_at, closed_port, cache, monkeypatch, capsys
):
    point_downloads_at(closed_port)
    monkeypatch.setattr(time, "sleep", lambda seconds: pytest.fail("waited in order to retry"))
    write(cache / "mnist", {IMAGE_FILE: FILES[IMAGE_FILE]})
    with pytest.raises(FileNotFoundError) as caught:
        jf.datasets.mnist("test")
    for part in (*SERVED, "train-images-idx3-ubyte.gz", str(cache / "mnist"), "$JAXFLUX_DATA", "partner"):
        assert part in str(caught.value)
    assert capsys.readouterr() == ("", "")


def test_load_takes_slices_of_the_mnist_family(tmp_path):
    write(tmp_path)
    write(tmp_path, rename=lambda name: name.replace("t10k", "train"))
    assert_is_the_sample(jf.datasets.load("mnist", "test", tmp_path))
    data = jf.datasets.load("mnist", "train[:25%]+test[3:]", tmp_path)
    assert_is_the_sample(data)
    assert data.classes == tuple("0123456789")


def test_real_mnist(real_data, tmp_path, request, closed_port):
    folder = real_data("mnist")
    images, labels = jf.datasets.mnist("train", folder)
    assert images.shape == (60_000, 28, 28, 1)
    assert images.mean(dtype=np.float64) == pytest.approx(0.1307, abs=1e-4)
    assert labels[:5].tolist() == [5, 0, 4, 1, 9]
    assert jf.datasets.mnist("test", folder)[1][:5].tolist() == [7, 2, 1, 0, 4]

    request.getfixturevalue("point_downloads_at")(closed_port)
    shutil.copytree(folder, tmp_path / "fashion_mnist", ignore=shutil.ignore_patterns("train*"))
    with pytest.raises(jf.datasets.DataUnavailableError, match="is MNIST, not Fashion-MNIST"):
        jf.datasets.fashion_mnist("test", tmp_path)


def test_real_fashion_mnist(real_data):
    data = jf.datasets.fashion_mnist("train", real_data("fashion_mnist"))
    assert data[0].mean(dtype=np.float64) == pytest.approx(0.2860, abs=1e-4)
    assert np.bincount(data[1]).tolist() == [6000] * 10
    assert data.classes[data[1][0]] == "Ankle boot"
