import pickle
import struct

import numpy as np
import pytest

import asyncloader as al
from asyncloader.datasets import MegatronDataset
from asyncloader.errors import DataError, MissingFileError, OptionError
from tests.datasets.formats.megatron_files import CODES, SEQUENCES, contents, write


def rows(dataset):
    return [dataset[index].tolist() for index in range(len(dataset))]


@pytest.mark.parametrize("dtype", CODES)
def test_every_dtype_gives_its_sequences(tmp_path, dtype):
    dataset = MegatronDataset(write(tmp_path / "a", SEQUENCES, dtype))
    assert rows(pickle.loads(pickle.dumps(dataset))) == SEQUENCES
    assert dataset[0].dtype == dataset[1].dtype == dtype
    assert dataset[0].flags.writeable
    assert (dataset.lengths.tolist(), dataset.modes) == ([3, 0, 1, 5, 2, 0], None)


@pytest.mark.parametrize(
    "paths",
    [
        *(".", "*", "*.idx", "*.bin", "s*_text", "s{2,10}_text", "s{2,10}_text.{bin,idx}"),
        ["s2_text", "s10_text.bin"],
        ["s2_text.bin", "s10_text.idx", "s2_text.idx", "s10_text.bin"],
    ],
    ids=str,
)
def test_pairs_are_named_in_many_ways(tmp_path, monkeypatch, paths):
    monkeypatch.chdir(tmp_path)
    write("s2_text", [[2]]), write("s10_text", [[10], [11]])
    (tmp_path / "README.md").write_text("notes")
    assert rows(MegatronDataset(paths)) == [[2], [10], [11]]


def test_a_prefix_may_repeat_and_comes_before_a_folder_of_its_name(tmp_path):
    write(tmp_path / "a" / "b", [[2]])
    assert rows(MegatronDataset([write(tmp_path / "a", [[1]])] * 2)) == [[1], [1]]


def test_shards_of_any_dtype_and_size_are_joined(tmp_path):
    rng = np.random.default_rng(0)
    expected = []
    for number, (count, dtype) in enumerate([(40, "u2"), (0, "f4"), (30, "i4"), (9, "u1")]):
        own = [rng.integers(0, 200, rng.integers(0, 6)).tolist() for _ in range(count)]
        write(tmp_path / f"s{number}", own, dtype)
        expected += own
    write(tmp_path / "s4", [[], []])
    expected += [[], []]
    dataset = MegatronDataset(tmp_path)
    assert dataset.lengths.tolist() == list(map(len, expected))
    for indices in (np.arange(81), rng.integers(0, 81, 200), np.array([80])):
        dataset.read_rows(indices, out := np.empty(len(indices), object))
        assert [ids.tolist() for ids in out] == [expected[i] for i in indices]
        assert {ids.dtype.name for ids in out} == {"int32"}
        lengths = dataset.lengths[indices].astype(np.int64)
        tokens, _ = dataset._al_tokens(indices, lengths // 3, lengths // 2)
        parts = [ids[len(ids) // 3 :][: len(ids) // 2].tolist() for ids in out]
        assert tokens.tolist() == [token for part in parts for token in part]
    assert dataset.locate(41) == f"{tmp_path}/s2.bin, sequence 1"
    al.testing.check_dataset(dataset)


def test_modes_and_padding(tmp_path):
    dataset = MegatronDataset(write(tmp_path / "a", [[1, 2], [3]], modes=[0, 1]))
    assert dataset.modes.tolist() == [0, 1]
    with al.DataLoader(dataset, 2, collate_fn=al.collate.Pad()) as loader:
        assert [batch.tolist() for batch in loader] == [[[1, 2], [3, 0]]]


def test_urls_keep_their_signatures(server):
    server.files["a.idx"], server.files["a.bin"] = contents()
    assert rows(MegatronDataset(f"{server.url}/a")) == SEQUENCES
    server.requests.clear()
    dataset = MegatronDataset([f"{server.url}/a.bin?s=bin", f"{server.url}/a.idx?s=idx"])
    assert (rows(dataset), dataset.lengths.sum()) == (SEQUENCES, 11)
    assert {(r.path[-3:], r.query) for r in server.requests} == {("bin", "s=bin"), ("idx", "s=idx")}


@pytest.mark.parametrize("name", ["a.idx", "a.bin"])
def test_a_file_of_any_other_size_is_refused_by_name(tmp_path, name):
    prefix = write(tmp_path / "a")
    whole = (tmp_path / name).read_bytes()
    for content in [*(whole[:size] for size in range(len(whole))), whole + b"\0\0"]:
        (tmp_path / name).write_bytes(content)
        with pytest.raises(DataError, match=name):
            MegatronDataset(prefix)
    (tmp_path / name).unlink()
    for paths in (prefix, tmp_path, tmp_path / "*"):
        with pytest.raises(MissingFileError, match=name):
            MegatronDataset(paths)


def test_no_damaged_byte_of_an_index_changes_a_sequence(tmp_path):
    prefix, (index, _) = write(tmp_path / "a"), contents()
    for at in range(34 + 12 * len(SEQUENCES)):
        for bit in (1, 128):
            (tmp_path / "a.idx").write_bytes(
                index[:at] + bytes([index[at] ^ bit]) + index[at + 1 :]
            )
            for read in (rows, lambda dataset: dataset.lengths):
                with pytest.raises(DataError, match=r"a\.idx"):
                    read(MegatronDataset(prefix))


def test_other_variants_are_refused_by_name(tmp_path):
    for dtype, code in [("f4", 6), ("f8", 7)]:
        with pytest.raises(DataError, match="gpt-neox"):
            MegatronDataset(write(tmp_path / "a", [[1, 2], [3]], dtype, code=code))
    (tmp_path / "a.idx").write_bytes(b"TNTIDX\0\0" + struct.pack("<8Q", 1, 8, 2, *[0] * 5))
    with pytest.raises(DataError, match="TNTIDX index of gpt-neox"):
        MegatronDataset(tmp_path / "a")


def test_a_folder_of_several_splits_is_refused(tmp_path):
    write(tmp_path / "train_text_document"), write(tmp_path / "valid_text_document")
    with pytest.raises(OptionError, match="several splits"):
        MegatronDataset(tmp_path)
