import sys
from collections import Counter

import h5py
import numpy as np
import pytest

from asyncloader.cli import _faults
from asyncloader.datasets._blocks import _cache
from asyncloader.datasets._blocks._cache import Blocks
from asyncloader.datasets._formats.tables.parquet import RowGroups
from asyncloader.datasets._readers import Readers
from tests.cli import files


def spans(result):
    return [(bad["index"], bad["count"]) for bad in result.json["bad"]]


@pytest.fixture
def decodes(monkeypatch):
    """The Parquet row groups that were decoded."""
    blocks, read = [], RowGroups.read
    monkeypatch.setattr(RowGroups, "read", lambda self, n: blocks.append(n) or read(self, n))
    return blocks


@pytest.mark.parametrize("flags", [[], ["--size", "2x2"]])
def test_every_bad_image_is_listed_and_other_shapes_are_not(cli, tmp_path, flags):
    files.images(tmp_path, {f"a/{n:03}.png": (1 + n % 7, 3) for n in range(260)})
    bad = [1, *range(20, 140), 259]
    for n in bad:
        (tmp_path / f"a/{n:03}.png").write_bytes(b"no image")
    result = cli("check", tmp_path, *flags, "--json")
    assert (result.code, result.err, result.json["bad_samples"]) == (1, "", len(bad))
    assert spans(result) == [(n, 1) for n in bad]
    assert result.json["bad"][0]["file"] == str(tmp_path / "a/001.png")
    code, out, _ = cli("check", tmp_path, *flags)
    *lines, last = out.splitlines()
    assert (code, len(lines), last) == (1, len(bad), "ImageFolder: 260 samples, 122 bad")
    assert lines[0].startswith("sample 1: Cannot decode")
    assert lines[0].count("001.png") == 1


def test_a_damaged_block_is_one_range_and_is_decoded_a_few_times(cli, tmp_path, decodes):
    path = files.damaged_parquet(tmp_path / "a.parquet", 5, 100_000, bad=[1, 2, 4])
    result = cli("check", path, "--json")
    assert spans(result) == [(100_000, 100_000), (200_000, 100_000), (400_000, 100_000)]
    assert (result.code, result.json["bad_samples"]) == (1, 300_000)
    counts = Counter(decodes)
    assert counts[0] == counts[3] == 1
    assert max(counts.values()) <= 5
    assert cli("check", path).out.startswith(f"samples 100000 to 199999: '{path}' is damaged")


def test_good_blocks_are_decoded_once_though_they_outgrow_the_cache(
    cli, tmp_path, decodes, monkeypatch
):
    monkeypatch.setattr(_cache, "CACHE_BYTES", 100)
    monkeypatch.setattr(_faults, "_BATCH_BYTES", 80)
    monkeypatch.setattr(_faults, "usable_cores", lambda: 4)
    assert cli("check", files.damaged_parquet(tmp_path / "a.parquet", 40, 500, bad=[])).code == 0
    assert sorted(decodes) == list(range(40))


def test_damaged_chunks_are_found_among_many_in_one_batch(cli, tmp_path):
    rows = np.arange(4000).reshape(1000, 4)
    path = files.hdf5(tmp_path / "a.h5", {"x": rows}, chunks=(7, 4), compression="gzip")
    with h5py.File(path) as file:
        offsets = [file["x"].id.get_chunk_info(n).byte_offset for n in (0, 50, 142)]
    for offset in offsets:
        files.scribble(path, offset)
    assert spans(cli("check", path, "--json")) == [(0, 7), (350, 7), (994, 6)]


def scanned(read, length, **traits):
    runs = list(_faults.scan(Readers(get_batch=read, **traits), length))
    assert sum(count for count, _ in runs) == length
    return [(fault.index, fault.count, fault.error) for _, found in runs for fault in found]


def test_good_data_is_read_once_and_by_batch():
    batches = []
    assert scanned(lambda indices: batches.append(indices.tolist()), 100) == []
    assert sorted(batches) == [list(range(n, min(n + 32, 100))) for n in range(0, 100, 32)]


@pytest.mark.parametrize("bad", [{0, 99}, {50}, {0, 1, 2}])
def test_bad_rows_do_not_condemn_a_block_that_decodes(bad):
    def read(indices):
        if bad & set(indices.tolist()):
            raise KeyError("x")

    blocks = Blocks(np.array([0, 100]), 800, lambda count: None)
    assert scanned(read, 100, blocks=blocks) == [(n, 1, "KeyError: 'x'") for n in sorted(bad)]


def test_a_batch_that_fails_without_a_culprit_is_still_reported():
    def read(indices):
        if len(indices) == 8:
            raise OSError("once")

    assert scanned(read, 8) == [(0, 8, "OSError: once")]


def test_a_server_that_refuses_is_not_a_bad_sample(cli, server, tmp_path, monkeypatch):
    server.files["a.npy"] = files.npy(tmp_path / "a.npy", np.zeros((9000, 50))).read_bytes()
    scan = _faults.scan

    def refuse_and_scan(*arguments):
        server.fault = lambda request: 403
        return scan(*arguments)

    monkeypatch.setattr(_faults, "scan", refuse_and_scan)
    code, out, err = cli("check", f"{server.url}/a.npy")
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert "403" in err


def test_a_terminal_gets_a_bar_on_stderr_only(cli, tmp_path, monkeypatch):
    path = files.damaged_parquet(tmp_path / "a.parquet", 3, 10, bad=[1])
    plain = cli("check", path)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    with_bar = cli("check", path)
    assert (plain.err, with_bar.out) == ("", plain.out)
    assert "30/30" in with_bar.err
