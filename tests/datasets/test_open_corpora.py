"""`open` on Megatron's pairs, Arrow files and streams of JSON Lines."""

import gzip

import pytest

import asyncloader as al
from asyncloader.datasets._formats.tables import datasets as tables
from asyncloader.errors import DataError, MissingFileError, OptionError
from tests.cli import files
from tests.datasets.formats import megatron_files
from tests.datasets.support import read_all


def opened(path, **options):
    return type(al.datasets.open(path, **options)).__name__


@pytest.mark.parametrize("name", ["a", "a.bin", "a.idx", "a.*", "*.bin", "."])
def test_a_pair_opens_by_any_of_its_names(tmp_path, server, name):
    sequences = [[0x8B1F, 8, 0], [1]]  # These ids begin as a gzip file does.
    megatron_files.write(tmp_path / "a", sequences)
    assert read_all(al.datasets.open(tmp_path / name)) == sequences
    if name in ("a", "a.bin", "a.idx"):
        server.files["a.idx"], server.files["a.bin"] = megatron_files.contents(sequences)
        assert read_all(al.datasets.open(f"{server.url}/{name}")) == sequences


def test_a_bin_file_with_seq_len_is_still_raw_tokens(tmp_path):
    megatron_files.write(tmp_path / "a")
    assert opened(tmp_path / "a.bin", seq_len=2, stored_dtype="uint16") == "TokenDataset"
    (tmp_path / "a.bin").unlink()
    with pytest.raises(MissingFileError, match=r"a\.bin"):
        opened(tmp_path / "a")


@pytest.mark.parametrize(("name", "text"), [("a.csv", "x\n1\n"), ("a.json", '[{"x": 1}]')])
def test_arrow_files_count_only_in_a_folder_without_other_data(tmp_path, name, text):
    files.feather(tmp_path / "table", {"x": [2]})
    assert opened(tmp_path) == opened(tmp_path / "table") == "ArrowDataset"
    (tmp_path / name).write_text(text)
    assert read_all(al.datasets.open(tmp_path)) == [{"x": 1}]


def test_a_damaged_arrow_file_goes_by_its_name(tmp_path):
    (tmp_path / "a.arrow").write_bytes(b"\xff" * 6)
    with pytest.raises(DataError, match="truncated"):
        opened(tmp_path / "a.arrow")


def test_a_stream_is_asked_for_and_is_suggested_for_many_compressed_shards(tmp_path, monkeypatch):
    for number in range(8):
        (tmp_path / f"{number}.jsonl.gz").write_bytes(gzip.compress(b'{"x": %d}\n' % number))
    assert opened(tmp_path) == opened(tmp_path, stream=False) == "JSONLDataset"
    monkeypatch.setattr(tables, "_MANY_BYTES", 100)
    with pytest.warns(UserWarning, match=r"unpack 8 compressed files.*stream=True"):
        assert opened(tmp_path) == "JSONLDataset"
    for path in (tmp_path, tmp_path / "*.gz"):
        stream = al.datasets.open(path, stream=True, partitions=2)
        assert [row["x"] for row in stream] == list(range(8))
    (tmp_path / "a.csv").write_text("x\n1\n")
    with pytest.raises(OptionError, match=r"Only JSON Lines.*CSVDataset"):
        opened(tmp_path / "a.csv", stream=True)
