"""Each row format, from disk and from a server, plain and in each compression."""

import pickle

import numpy as np
import pytest

import asyncloader as al
from asyncloader.datasets import IDXDataset, NpyDataset, TokenDataset
from asyncloader.errors import DataError, OptionError
from tests.cli import files
from tests.datasets.formats import tar_files
from tests.datasets.formats.test_tokens import IDS, llmc, mila, raw, windows
from tests.datasets.io.compressors import COMPRESS, PLAIN_OR_COMPRESS
from tests.datasets.io.remote.support import saved
from tests.datasets.support import idx_bytes, read

ROWS = np.arange(120, dtype=">i2").reshape(20, 3, 2)
RECORDS = np.array([(i, -i) for i in range(20)], [("a", "u1"), ("b", "<f8")])
NAMED = [{"x": row} for row in ROWS.tolist()]
WINDOWS, SEQ = windows(IDS, 7, 3), {"seq_len": 7, "stride": 3}
FORMATS = {
    "npy": (NpyDataset, saved(np.save, ROWS), {}, ROWS.tolist()),
    "Fortran npy": (NpyDataset, saved(np.save, np.asfortranarray(ROWS)), {}, ROWS.tolist()),
    "records": (NpyDataset, saved(np.save, RECORDS), {}, [{"a": i, "b": -i} for i in range(20)]),
    "npz": (NpyDataset, saved(np.savez, x=ROWS), {}, NAMED),
    "deflated npz": (NpyDataset, saved(np.savez_compressed, x=ROWS), {}, NAMED),
    "IDX": (IDXDataset, idx_bytes(ROWS), {}, ROWS.tolist()),
    "npy tokens": (TokenDataset, saved(np.save, IDS), SEQ, WINDOWS),
    "llm.c": (TokenDataset, llmc(IDS), SEQ, WINDOWS),
    "Mila": (TokenDataset, mila(IDS), SEQ, WINDOWS),
    "raw": (
        TokenDataset,
        b"abc" + raw(">u2"),
        {**SEQ, "stored_dtype": ">u2", "offset": 3},
        WINDOWS,
    ),
}


@pytest.mark.parametrize("suffix", PLAIN_OR_COMPRESS)
@pytest.mark.parametrize("name", FORMATS)
def test_open_finds_the_format_by_content_and_gives_its_rows(put, name, suffix):
    kind, content, options, rows = FORMATS[name]
    dataset = al.datasets.open(put("data", PLAIN_OR_COMPRESS[suffix](content)), **options)
    assert (type(dataset), len(dataset)) == (kind, len(rows))
    indices = [len(rows) - 1, 0, 7, 7, 3]
    assert read(pickle.loads(pickle.dumps(dataset)), indices) == [rows[i] for i in indices]


@pytest.mark.parametrize("suffix", COMPRESS)
@pytest.mark.parametrize("name", FORMATS)
def test_a_cut_file_is_refused_by_name(tmp_path, name, suffix):
    kind, content, options, _ = FORMATS[name]
    (tmp_path / f"a{suffix}").write_bytes(COMPRESS[suffix](content)[:-3])
    with pytest.raises(DataError, match=rf"a\{suffix}' is a truncated or damaged"):
        kind(tmp_path / f"a{suffix}", **options)


@pytest.mark.parametrize("name", ["npy", "npz", "llm.c"])
def test_one_list_mixes_places_and_compressions(tmp_path, server, name):
    kind, content, options, rows = FORMATS[name]
    paths = []
    for suffix, compress in PLAIN_OR_COMPRESS.items():
        server.files[f"a{suffix}"] = compress(content)
        (tmp_path / f"a{suffix}").write_bytes(compress(content))
        paths += [tmp_path / f"a{suffix}", f"{server.url}/a{suffix}?signature=secret"]
    dataset = al.datasets.open(paths, **options)
    indices = np.random.default_rng(0).permutation(len(dataset))[:40]
    assert type(dataset) is kind
    assert read(dataset, indices) == [rows[i % len(rows)] for i in indices]
    assert {request.query for request in server.requests} == {"signature=secret"}


@pytest.mark.parametrize("name", ["IDX", "llm.c"])
def test_a_cache_serves_rows_that_were_fetched(tmp_path, server, name):
    kind, server.files["a"], options, rows = FORMATS[name]
    dataset = kind(f"{server.url}/a", **options, cache=tmp_path, cache_bytes=1 << 22)
    server.requests.clear()
    assert read(dataset, [4, 1, 2]) == [rows[4], rows[1], rows[2]]
    assert server.requests == []


@pytest.mark.parametrize("suffix", COMPRESS)
def test_a_compressed_file_that_goes_on_after_its_array_is_refused(put, suffix):
    with pytest.raises(DataError, match="goes on after"):
        NpyDataset(put("a", COMPRESS[suffix](saved(np.save, ROWS) + bytes(1 << 20))))


def write_other_formats(folder):
    files.hdf5(folder / "a.h5", {"x": np.arange(3)})
    files.parquet(folder / "a.parquet", {"x": [0, 1, 2]})
    tar_files.write(folder / "a.tar", tar_files.pairs(range(3)))
    (folder / "a.csv").write_text("x\n0\n1\n2\n")
    (folder / "a.jsonl").write_text("".join(f'{{"x": {x}}}\n' for x in range(3)))


@pytest.mark.parametrize("suffix", PLAIN_OR_COMPRESS)
@pytest.mark.parametrize("extension", ["h5", "parquet", "tar", "csv", "jsonl"])
def test_open_recognises_the_other_formats_too(put, tmp_path, extension, suffix):
    write_other_formats(tmp_path)
    plain = tmp_path / f"a.{extension}"
    name = f"b.csv{suffix}" if extension == "csv" else "b"
    dataset = al.datasets.open(put(name, PLAIN_OR_COMPRESS[suffix](plain.read_bytes())))
    expected = al.datasets.open(plain)
    assert (type(dataset), read(dataset, [2, 0])) == (type(expected), read(expected, [2, 0]))


def test_idx_refuses_a_pattern_of_several_files(put):
    put("a1", idx_bytes(ROWS))
    with pytest.raises(OptionError, match="reads one file, and there are 2"):
        IDXDataset(put("a2", idx_bytes(ROWS))[:-1] + "{1,2}")
