"""Tables, HDF5 files and tar shards, compressed as a whole or behind a URL."""

import bz2
import gc
import gzip
import io
import lzma
import os
import pickle
import subprocess
import sys

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import asyncloader as al
from asyncloader.datasets import (
    CalibrationDataset,
    CSVDataset,
    HDF5Dataset,
    JSONLDataset,
    ParquetDataset,
    TarDataset,
)
from asyncloader.errors import DataError, DownloadError, MissingFileError
from tests import ROOT
from tests.datasets.formats import tar_files
from tests.datasets.formats.calibration_files import write_model, write_samples
from tests.datasets.io.remote.support import QUICK
from tests.datasets.support import open_under, read, read_all

CODECS = {
    "gz": gzip.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "bz2": bz2.compress,
    "xz": lzma.compress,
}
ROWS = np.random.default_rng(0).integers(0, 1 << 30, (2000, 64))


def write_hdf5(path):
    with h5py.File(path, "w") as file:
        file["contiguous"] = ROWS[:40]
        file.create_dataset("chunks", data=ROWS[:40], chunks=(8, 64))
        file.create_dataset("gzip", data=ROWS[:40], chunks=(8, 20), compression="gzip")
        file.create_dataset("lzf", data=ROWS[:40], chunks=(8, 64), compression="lzf")
        file["text"] = np.array([f"row {n}" for n in range(40)], object)


FORMATS = {
    "csv": (CSVDataset, lambda p: p.write_text("a,b\n" + "".join(f"{n},x\n" for n in range(40)))),
    "jsonl": (JSONLDataset, lambda p: p.write_text("".join(f'{{"a": {n}}}\n' for n in range(40)))),
    "tar": (TarDataset, lambda p: tar_files.write(p, tar_files.pairs(map(str, range(40))))),
    "parquet": (ParquetDataset, lambda p: pq.write_table(pa.table({"a": range(40)}), p, 8)),
    "h5": (HDF5Dataset, write_hdf5),
    "hdf5": (CalibrationDataset, lambda p: write_samples(p, [[row] for row in ROWS[:40]])),
}


@pytest.fixture(params=FORMATS)
def stored(request, tmp_path):
    """A format's class, a plain file, and the samples in it."""
    kind, write = FORMATS[request.param]
    write(path := tmp_path / f"data.{request.param}")
    samples = read_all(kind(path))
    assert len(samples) == 40
    return kind, path, samples


def in_memory(write):
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        write(file)
    return buffer.getvalue()


@pytest.mark.parametrize("codec", CODECS)
def test_a_compressed_file_gives_the_same_samples_also_in_a_copy(stored, codec):
    kind, path, samples = stored
    packed = path.with_name(f"{path.name}.{codec}")
    packed.write_bytes(CODECS[codec](path.read_bytes()))
    dataset = kind(packed)
    assert open_under(path.parent) == 0
    assert read_all(dataset) == read_all(pickle.loads(pickle.dumps(dataset))) == samples
    assert type(al.datasets.open(packed)) is kind


@pytest.mark.parametrize("codec", [None, "zst"])
def test_a_url_gives_the_same_samples(stored, server, codec):
    kind, path, samples = stored
    name = f"{path.name}.{codec}" if codec else path.name
    server.files[name] = CODECS.get(codec, bytes)(path.read_bytes())
    dataset = al.datasets.open(f"{server.url}/{name}", storage_options=QUICK)
    assert type(dataset) is kind
    assert read_all(pickle.loads(pickle.dumps(dataset))) == samples


def test_a_compressed_file_that_is_cut_or_changed_is_named(stored):
    kind, path, _ = stored
    path.write_bytes(packed := gzip.compress(path.read_bytes()))
    dataset = kind(path)
    path.write_bytes(packed[:-20])
    with pytest.raises(DataError, match=f"{path.name}.*went from"):
        dataset[39]
    with pytest.raises(DataError, match=f"{path.name}.*gzip data is cut short"):
        kind(path)


def test_plain_files_that_begin_like_compressed_ones_are_read_as_they_are(tmp_path):
    tar_files.write(tmp_path / "a.tar", tar_files.pairs(["BZh91AY&SY"]))
    assert TarDataset(tmp_path / "a.tar")[0]["__key__"] == "BZh91AY&SY"
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=1024) as file:
        file["x"] = [5, 6]
    with open(tmp_path / "a.h5", "r+b") as file:
        file.write(gzip.compress(b"notes"))
    assert read_all(HDF5Dataset(tmp_path / "a.h5")) == [5, 6]


def test_remote_chunks_are_fetched_together_and_alone(server):
    options = {"data": ROWS, "chunks": (10, 64), "compression": "gzip"}
    server.files["a.h5"] = in_memory(lambda file: file.create_dataset("x", **options))
    dataset = HDF5Dataset(f"{server.url}/a.h5", storage_options=QUICK)
    server.requests.clear()
    assert (dataset.get_batch(range(100, 200)) == ROWS[100:200]).all()
    ((start, end),) = [request.range for request in server.requests]
    assert end - start < len(server.files["a.h5"]) / 15


def test_a_cache_serves_a_second_dataset_of_an_hdf5_url(server, tmp_path):
    server.files["a.h5"] = in_memory(lambda file: file.create_dataset("x", data=ROWS))
    for _ in range(2):
        server.requests.clear()
        dataset = HDF5Dataset(f"{server.url}/a.h5", cache=tmp_path, storage_options=QUICK)
        assert (dataset.get_batch([1999, 0]) == ROWS[[1999, 0]]).all()
    assert [request for request in server.gets() if request.range != (0, 1)] == []


def test_a_failed_request_inside_h5py_is_no_damage_and_the_next_read_works(server):
    options = {"data": ROWS, "chunks": (10, 64), "compression": "lzf"}
    server.files["a.h5"] = in_memory(lambda file: file.create_dataset("x", **options))
    dataset = HDF5Dataset(f"{server.url}/a.h5", storage_options=QUICK)
    for index in (0, 1500):  # The first read opens the file, and the second finds it open.
        server.fault = lambda request: 503
        with pytest.raises(DownloadError, match="503"):
            dataset[index]
        server.fault = lambda request: None
        assert (dataset[index] == ROWS[index]).all()
    server.files["a.h5"] += b"more"
    with pytest.raises(DataError, match="went from"):
        dataset[700]
    assert gc.isenabled()


def test_links_in_a_remote_file_lead_to_urls_in_its_folder_only(server):
    def links(file):
        for name in ("parts/b c.h5", "/moved/b.h5", "../b.h5", "none.h5"):
            file[name.replace("/", "_")] = h5py.ExternalLink(name, "x")

    other = in_memory(lambda file: file.create_dataset("x", data=[7, 8]))
    server.files = dict.fromkeys(["set/parts/b c.h5", "set/b.h5", "b.h5"], other)
    server.files["set/a.h5"] = in_memory(links)

    def follow(key):
        return read(HDF5Dataset(f"{server.url}/set/a.h5", key, storage_options=QUICK), [1])

    assert follow("parts_b c.h5") == follow("_moved_b.h5") == [8]
    with pytest.raises(MissingFileError, match=r"refers to .*set/none\.h5"):
        follow("none.h5")
    with pytest.raises(DataError, match="outside the folders"):
        follow(".._b.h5")
    assert "b.h5" not in [request.path for request in server.requests]


def test_a_calibration_model_may_be_a_url(server, tmp_path):
    write_samples(tmp_path / "c.h5", [[np.zeros((1, 4), "float32")]])
    write_model(tmp_path / "m.circle", ("float32", (1, 5)))
    server.files["m.circle"] = (tmp_path / "m.circle").read_bytes()
    dataset = CalibrationDataset(tmp_path / "c.h5", f"{server.url}/m.circle", storage_options=QUICK)
    with pytest.raises(DataError, match="dimension 1 differs"):
        dataset[0]


def test_h5py_garbage_cannot_deadlock_a_thread_that_serves_h5py(tmp_path):
    """The server's thread collects at every chance, and always finds an h5py object to free."""
    code = """if True:
        import gc, sys, threading, h5py, asyncloader as al
        from tests.datasets.io.remote.server import Server

        spare = [h5py.h5s.create_simple((1,)) for _ in range(500)]

        def make_garbage(request):
            cycle = [spare.pop()]
            cycle.append(cycle)
            del cycle
            del [[] for _ in range(100_000)][:]

        server = Server()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        server.files["a.h5"], server.fault = open(sys.argv[1], "rb").read(), make_garbage
        dataset = al.datasets.HDF5Dataset(f"{server.url}/a.h5", "text")
        print(dataset[39].decode(), gc.isenabled())  # The file is still open at exit.
    """
    write_hdf5(tmp_path / "a.h5")
    command = [sys.executable, "-c", code, tmp_path / "a.h5"]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, env=environment)
    assert (done.stdout, done.returncode) == ("row 39 True\n", 0), done.stderr
