import functools
import hashlib
import io
import pickle
import tarfile
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest

from asyncloader.datasets import CIFAR10, CIFAR100
from asyncloader.datasets._formats import cifar
from asyncloader.errors import DataError, DownloadError, MissingFileError, OptionError

PIXELS = np.random.default_rng(0).integers(256, size=(12, 3, 32, 32), dtype=np.uint8)
LABELS = np.arange(12) % 10
TEN = {
    name: b"".join(bytes([LABELS[i]]) + PIXELS[i].tobytes() for i in (2 * n, 2 * n + 1))
    for n, name in enumerate([*(f"data_batch_{n}.bin" for n in range(1, 6)), "test_batch.bin"])
}
HUNDRED = {
    "train.bin": bytes([19, 99]) + PIXELS[0].tobytes(),
    "test.bin": bytes([4, 30]) + PIXELS[1].tobytes(),
}
ARCHIVE, FOLDER = "cifar-10-binary.tar.gz", "cifar-10-batches-bin"


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def packed(files, prefix=FOLDER):
    """A tar.gz. A file given as a str is a link to that path."""
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w:gz") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(f"{prefix}/{name}")
            if isinstance(content, str):
                member.type, member.linkname, content = tarfile.SYMTYPE, content, b""
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return stream.getvalue()


def everything(dataset):
    return dataset.get_batch(range(len(dataset)))


def files_under(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()}


@pytest.mark.parametrize("folder", ["", FOLDER, f"cifar10/{FOLDER}"])
@pytest.mark.parametrize(("train", "rows"), [(True, slice(10)), (False, slice(10, 12))])
def test_records_become_images_and_labels(tmp_path, folder, train, rows):
    write(tmp_path / folder, TEN)
    images, labels = everything(pickle.loads(pickle.dumps(CIFAR10(tmp_path, train))))
    np.testing.assert_array_equal(images, PIXELS[rows], strict=True)
    np.testing.assert_array_equal(labels, LABELS[rows].astype(np.int64), strict=True)


def test_hwc_moves_the_planes_last(tmp_path):
    images, _ = everything(CIFAR10(write(tmp_path, TEN), layout="HWC"))
    np.testing.assert_array_equal(images, PIXELS[:10].transpose(0, 2, 3, 1))


def test_cifar100_gives_the_fine_label(tmp_path):
    write(tmp_path, {"cifar-100-binary.tar.gz": packed(HUNDRED, "cifar-100-binary")})
    assert [CIFAR100(tmp_path, train)[0][1] for train in (True, False)] == [99, 30]
    np.testing.assert_array_equal(CIFAR100(tmp_path)[0][0], PIXELS[0])


@pytest.mark.parametrize(
    ("content", "words"),
    [(b"", "empty"), (bytes(3074), "whole number"), (b"\x0a" + bytes(3072), "label 10")],
    ids=["empty", "width", "label"],
)
def test_a_damaged_file_is_named(tmp_path, content, words):
    with pytest.raises(DataError, match=f"data_batch_3.*{words}"):
        CIFAR10(write(tmp_path, {**TEN, "data_batch_3.bin": content}))


def test_missing_files_point_to_the_download(tmp_path):
    with pytest.raises(MissingFileError, match="download=True"):
        CIFAR10(tmp_path)


@pytest.mark.parametrize("options", [{"layout": "NCHW"}, {"mirror": "nowhere"}])
def test_a_bad_option_is_refused(tmp_path, options):
    with pytest.raises(OptionError, match=next(iter(options))):
        CIFAR10(tmp_path, **options)


def test_the_paths_in_an_archive_never_reach_the_disk(tmp_path):
    archive = packed({**TEN, "stray.txt": b"x", "link": "/"}, prefix="..")
    assert len(CIFAR10(write(tmp_path / "root", {ARCHIVE: archive}))) == 10
    assert files_under(tmp_path) == {f"root/{ARCHIVE}", *(f"root/{FOLDER}/{name}" for name in TEN)}


def test_unpacking_keeps_the_files_that_are_there(tmp_path):
    write(tmp_path / FOLDER, {"test_batch.bin": bytes(3073)})
    assert len(CIFAR10(write(tmp_path, {ARCHIVE: packed(TEN)}))) == 10
    assert len(CIFAR10(tmp_path, train=False)) == 1


BAD = {
    "link": (packed({**TEN, "test_batch.bin": "other"}), "no regular file named test_batch"),
    "cut": (packed(TEN)[:-100], "truncated"),
    "crc": (packed(TEN)[:-8] + bytes(8), "incorrect data check"),
    "page": (b"<html>", "not a tar.gz"),
    "huge": (packed({**TEN, "zeros": bytes(1 << 20)}), "more than 100000 bytes"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_archive_is_refused_and_leaves_nothing(tmp_path, monkeypatch, name):
    monkeypatch.setattr(cifar, "_MAX_BYTES", 100_000)
    with pytest.raises(DataError, match=BAD[name][1]):
        CIFAR10(write(tmp_path, {ARCHIVE: BAD[name][0]}))
    assert files_under(tmp_path) == {ARCHIVE}


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A loopback mirror, which also stands in for the default one."""

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            mirror.requests.append(self.path)

    served = write(tmp_path / "served", {ARCHIVE: packed(TEN)})
    with HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=served)) as mirror:
        mirror.requests, mirror.url = [], f"http://127.0.0.1:{mirror.server_port}"
        mirror.md5 = hashlib.md5((served / ARCHIVE).read_bytes()).hexdigest()
        monkeypatch.setattr(cifar, "_MIRRORS", (f"{mirror.url}/default",))
        monkeypatch.setenv("no_proxy", "*")
        thread = threading.Thread(target=mirror.serve_forever, args=(0.01,))
        thread.start()
        yield mirror
        mirror.shutdown()
        thread.join()


def test_one_download_serves_both_splits(tmp_path, server, monkeypatch):
    monkeypatch.setattr(CIFAR10, "_source", CIFAR10._source._replace(md5=server.md5))
    options = {"download": True, "mirror": server.url}
    assert [len(CIFAR10(tmp_path / "new", train, **options)) for train in (True, False)] == [10, 2]
    assert server.requests == [f"/{ARCHIVE}"]


def test_a_download_with_the_wrong_checksum_is_not_unpacked(tmp_path, server):
    with pytest.raises(DownloadError, match="checksum"):
        CIFAR10(tmp_path / "new", download=True, mirror=server.url)
    assert files_under(tmp_path / "new") == set()
