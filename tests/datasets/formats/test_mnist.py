import gzip
import hashlib
import pickle
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest

from asyncloader.datasets import MNIST, FashionMNIST
from asyncloader.datasets._formats import mnist
from asyncloader.datasets._readers import readers_of
from asyncloader.errors import DataError, DownloadError, MissingFileError, OptionError
from tests.datasets.io.compressors import COMPRESS
from tests.datasets.support import idx_bytes

IMAGES = (np.arange(10 * 28 * 28) % 251).astype("u1").reshape(10, 28, 28)
LABELS = np.arange(10, dtype="u1")
NAMES = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"
DEBIAN = Path("/usr/share/datasets/fashion-mnist")


def write(folder, names=NAMES, images=IMAGES, labels=LABELS):
    for name, array in zip(names, (images, labels), strict=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pack = COMPRESS.get(Path(name).suffix, bytes)
        (folder / name).write_bytes(pack(idx_bytes(array)))


def labels_of(dataset):
    return dataset.get_batch(range(len(dataset)))[1].tolist()


@pytest.mark.parametrize("folder", [".", "MNIST/raw", "mnist", "raw"])
@pytest.mark.parametrize(
    "pattern",
    [
        "t10k-{}-idx{}-ubyte",
        "t10k-{}-idx{}-ubyte.gz",
        "t10k-{}-idx{}-ubyte.zst",
        "t10k-{}-idx{}-ubyte.bz2",
        "t10k-{}-idx{}-ubyte.xz",
        "t10k-{}.idx{}-ubyte",
        "t10k-{}.idx{}-ubyte.gz",
        "test_{}_idx{}_ubyte",
        "t10k-{0}-idx{1}-ubyte/t10k-{0}.idx{1}-ubyte",
    ],
)
def test_every_spelling_is_found(tmp_path, folder, pattern):
    write(tmp_path / folder, [pattern.format("images", 3), pattern.format("labels", 1)])
    image, label = MNIST(tmp_path, train=False)[3]
    np.testing.assert_array_equal(image, IMAGES[3][None], strict=True)
    assert (label, label.dtype) == (3, np.int64)


@pytest.mark.parametrize(("layout", "shape"), [("CHW", (1, 28, 28)), ("HWC", (28, 28, 1))])
def test_either_layout_is_read_in_memory(tmp_path, layout, shape):
    write(tmp_path)
    dataset = pickle.loads(pickle.dumps(MNIST(tmp_path, layout=layout)))
    assert np.array_equal(dataset[1][0], IMAGES[1].reshape(shape))
    assert readers_of(dataset).in_memory


@pytest.mark.parametrize("folder", ["FashionMNIST/raw", "fashion-mnist", "fashion_mnist"])
def test_each_set_reads_only_its_own_folder(tmp_path, folder):
    write(tmp_path / "MNIST/raw")
    with pytest.raises(MissingFileError, match="download=True"):
        FashionMNIST(tmp_path)
    write(tmp_path / folder, labels=LABELS[::-1])
    assert (MNIST(tmp_path)[0][1], FashionMNIST(tmp_path)[0][1]) == (0, 9)


def test_loose_files_of_the_other_set_are_recognised(tmp_path):
    write(tmp_path, labels=np.array([5, 0, 4, 1, 9, 2, 1, 3, 1, 4], "u1"))
    assert len(MNIST(tmp_path)) == 10
    with pytest.raises(DataError, match="are MNIST, not FashionMNIST"):
        FashionMNIST(tmp_path)


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"labels": LABELS[:9]}, "10 images, but .* 9 labels"),
        ({"images": LABELS, "labels": IMAGES}, "should hold images"),
        ({"labels": LABELS * 2}, "sample 5 has the label 10"),
    ],
)
def test_files_that_do_not_fit_are_named(tmp_path, arrays, words):
    write(tmp_path, **arrays)
    with pytest.raises(DataError, match=f"train-.*{words}"):
        MNIST(tmp_path)


def test_a_lone_file_is_pointed_out(tmp_path):
    write(tmp_path, [NAMES[0], "other"])
    with pytest.raises(MissingFileError, match="has the images alone"):
        MNIST(tmp_path)


@pytest.mark.parametrize("options", [{"layout": "NCHW"}, {"mirror": "nowhere"}])
def test_a_bad_option_is_refused(tmp_path, options):
    with pytest.raises(OptionError, match=next(iter(options))):
        MNIST(tmp_path, **options)


@pytest.fixture
def server(monkeypatch):
    """A loopback mirror. The first part of a path says how it misbehaves."""
    arrays = zip(NAMES, (IMAGES, LABELS), strict=True)
    files = {f"{name}.gz": gzip.compress(idx_bytes(array)) for name, array in arrays}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            _, mode, name = self.path.split("/")
            mirror.requests.append(name)
            body = b"<html>" if mode == "wrong" else files[name]
            self.send_response(404 if mode == "missing" else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[:20] if mode == "cut" else body)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as mirror:
        mirror.requests, mirror.url = [], f"http://127.0.0.1:{mirror.server_port}"
        source = MNIST._source._replace(
            mirrors=(f"{mirror.url}/missing/", f"{mirror.url}/good/"),
            md5={True: tuple(hashlib.md5(body).hexdigest() for body in files.values())},
        )
        monkeypatch.setattr(MNIST, "_source", source)
        monkeypatch.setenv("no_proxy", "*")
        thread = threading.Thread(target=mirror.serve_forever, args=(0.01,))
        thread.start()
        yield mirror
        mirror.shutdown()
        thread.join()


async def test_a_download_works_in_a_loop_and_happens_once(tmp_path, server):
    for _ in range(2):
        dataset = MNIST(tmp_path, download=True, mirror=f"{server.url}/good")
        assert labels_of(dataset) == list(range(10))
    names = sorted(path.name for path in (tmp_path / "MNIST/raw").iterdir())
    assert names == server.requests == [f"{name}.gz" for name in NAMES]


def test_the_next_mirror_is_tried_for_the_missing_file_only(tmp_path, server):
    write(tmp_path / "MNIST/raw", [NAMES[0], "other"])
    assert len(MNIST(tmp_path, download=True)) == 10
    assert server.requests == [f"{NAMES[1]}.gz"] * 2


def test_a_download_passes_over_files_of_the_other_set(tmp_path, server):
    write(tmp_path, labels=np.array([9, 0, 0, 3, 0, 2, 7, 2, 5, 5], "u1"))
    assert labels_of(MNIST(tmp_path, download=True)) == list(range(10))


@pytest.mark.parametrize(
    ("mode", "words"), [("missing", "404"), ("wrong", "checksum"), ("cut", "20 bytes")]
)
def test_a_failed_download_leaves_nothing(tmp_path, server, mode, words):
    with pytest.raises(DownloadError, match=f"{mode}/train-images.*{words}"):
        MNIST(tmp_path, download=True, mirror=f"{server.url}/{mode}")
    assert list((tmp_path / "MNIST/raw").iterdir()) == []


def test_an_overlong_download_is_cut_off(tmp_path, server, monkeypatch):
    monkeypatch.setattr(mnist, "_MAX_DOWNLOAD", 10)
    with pytest.raises(DownloadError, match="longer than 10 bytes"):
        MNIST(tmp_path, download=True)


def test_the_public_test_set_holds_its_known_values(public_data):
    images, labels = MNIST(public_data, train=False).get_batch(range(10_000))
    assert (images.shape, images.sum()) == ((10_000, 1, 28, 28), 264_923_200)
    assert (labels[:5].tolist(), labels.sum()) == ([7, 2, 1, 0, 4], 44_434)


@pytest.mark.skipif(not DEBIAN.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_the_mean_and_std_of_fashion_mnist_are_those_of_its_images():
    dataset = FashionMNIST(DEBIAN)
    shares = sum(
        np.bincount(dataset.get_batch(range(start, start + 5000))[0].ravel(), minlength=256)
        for start in range(0, 60_000, 5000)
    ) / (60_000 * 784)
    values = np.arange(256) / 255
    mean = shares @ values
    std = np.sqrt(shares @ (values - mean) ** 2)
    assert (*dataset.mean, *dataset.std) == pytest.approx((mean, std), abs=1e-4)
    with pytest.raises(DataError, match="are FashionMNIST"):
        MNIST(DEBIAN, train=False)
