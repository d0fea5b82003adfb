import gzip
import io
import pickle
import struct

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import asyncloader as al
from asyncloader.datasets import TokenDataset
from asyncloader.errors import DataError, OptionError
from tests.datasets.io.compressors import COMPRESS
from tests.datasets.support import open_under, read, read_all

IDS = np.random.default_rng(0).integers(50_000, size=200)


def npy(ids):
    np.save(stream := io.BytesIO(), ids)
    return stream.getvalue()


def llmc(ids, magic=20240520, version=1, dtype="<u2"):
    header = struct.pack("<3i", magic, version, len(ids)).ljust(1024, b"\0")
    return header + ids.astype(dtype).tobytes()


def mila(ids):
    return struct.pack("<Q", len(ids)) + ids.astype("<i4").tobytes()


def raw(dtype, ids=IDS):
    return ids.astype(dtype).tobytes()


def windows(ids, seq_len, stride):
    ids = list(ids)
    starts = range(0, len(ids) - seq_len, stride)
    return [(ids[at : at + seq_len], ids[at + 1 : at + seq_len + 1]) for at in starts]


@pytest.fixture
def file(tmp_path):
    def write(content, name="tokens.npy"):  # the name must not decide the format
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return write


FORMATS = {
    "raw": (raw("u2"), {"stored_dtype": "uint16"}, "u2"),
    "raw int64": (raw("i8"), {"stored_dtype": torch.int64}, "i8"),
    "big-endian": (raw(">u4"), {"stored_dtype": ">u4"}, "u4"),
    "odd offset": (b"abc" + raw("i4"), {"stored_dtype": np.int32, "offset": 3}, "i4"),
    "npy": (npy(IDS.astype("u2")), {}, "u2"),
    "big-endian npy": (npy(IDS.astype(">i4")), {}, "i4"),
    "llm.c GPT-2": (llmc(IDS), {}, "u2"),
    "llm.c Llama 3": (llmc(IDS, 20240801, 7, "<u4"), {}, "u4"),
    "llm.c, told": (llmc(IDS), {"stored_dtype": "uint16", "offset": 1024}, "u2"),
    "Mila": (mila(IDS), {}, "i4"),
    "Mila, told": (mila(IDS), {"stored_dtype": "int32"}, "i4"),
}


@pytest.mark.parametrize("stride", [None, 1, 8, 10**30])
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_windows(file, name, stride):
    content, options, dtype = FORMATS[name]
    dataset = TokenDataset(file(content), 7, stride=stride, **options)
    assert read_all(dataset) == windows(IDS, 7, stride or 7)
    assert (dataset.num_tokens, dataset[0][1].dtype) == (200, dtype)


@given(st.lists(st.integers(1, 30), min_size=1, max_size=4), st.integers(1, 9), st.integers(1, 12))
def test_windows_never_span_files(tmp_path_factory, extras, seq_len, stride):
    folder, expected = tmp_path_factory.mktemp("shards"), []
    for number, extra in enumerate(extras):
        ids = np.arange(seq_len + extra) + 100 * number
        np.save(folder / f"{number * 5}.npy", ids)
        expected += windows(ids, seq_len, stride)
    dataset = TokenDataset(folder / "*.npy", seq_len, stride=stride)
    order = np.random.default_rng(0).permutation(len(expected))
    assert len(dataset) == len(expected)
    assert read(pickle.loads(pickle.dumps(dataset)), order) == [expected[i] for i in order]


BAD = {
    "no dtype": (raw("u2"), {}, OptionError, "stored_dtype="),
    "too wide": (raw("u2"), {"stored_dtype": "uint32"}, DataError, "too wide"),
    "too narrow": (raw("u4", IDS * 2), {"stored_dtype": "uint16"}, DataError, "too narrow"),
    "swapped": (raw(">i4"), {"stored_dtype": "<i4"}, DataError, "byte order"),
    "half an id": (raw("u2")[:-1], {"stored_dtype": "uint16"}, DataError, "whole number"),
    "short": (npy(IDS[:7]), {}, DataError, "has 7 tokens.*need 8"),
    "empty": (b"", {}, DataError, "empty"),
    "cut gzip": (gzip.compress(raw("u2"))[:-9], {"stored_dtype": "u2"}, DataError, "gzip"),
    "floats": (npy(IDS * 1.0), {}, DataError, "not integer ids"),
    "rows": (npy(IDS.reshape(20, 10)), {}, DataError, "NpyDataset"),
    "cut npy": (npy(IDS)[:-8], {}, DataError, "truncated"),
    "cut llm.c": (llmc(IDS)[:-2], {}, DataError, "truncated"),
    "cut llm.c header": (llmc(IDS)[:6], {}, DataError, "inside its llm.c header"),
    "llm.c version": (llmc(IDS, version=3), {}, DataError, "version 3"),
    "cut Mila": (mila(np.tile(IDS, 500))[:-4], {"stored_dtype": "i4"}, DataError, "truncated Mila"),
    "other dtype": (llmc(IDS), {"stored_dtype": "int64"}, OptionError, "says uint16"),
    "in the header": (llmc(IDS), {"offset": 0}, OptionError, "1024 bytes"),
    "past the end": (raw("u2"), {"stored_dtype": "u2", "offset": 402}, OptionError, "400 bytes"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_file_that_would_give_junk_is_refused_by_name(file, name):
    content, options, error, words = BAD[name]
    with pytest.raises(error, match=words) as caught:
        TokenDataset(file(content), 7, **options)
    assert "tokens.npy" in str(caught.value)


@pytest.mark.parametrize("ids", [IDS << 14, np.array([8, 0, *range(8)])])
def test_an_offset_of_zero_takes_a_raw_file_as_it_is(file, ids):
    dataset = TokenDataset(file(raw("i4", ids)), 7, "int32", offset=0)
    assert read_all(dataset) == windows(ids, 7, 7)


@pytest.mark.parametrize(("dtype", "padding"), [("i4", -100), ("u4", 2**32 - 1), ("u2", 0)])
def test_padding_is_not_taken_for_junk(file, dtype, padding):
    ids = np.concatenate([IDS[:10], np.full(190, padding)])
    assert read_all(TokenDataset(file(raw(dtype, ids)), 7, dtype)) == windows(ids, 7, 7)


@pytest.mark.parametrize("options", [{"stride": 0}, {"offset": -1}, {"stored_dtype": "float32"}])
def test_a_bad_option_is_refused(file, options):
    with pytest.raises(OptionError, match=next(iter(options))):
        TokenDataset(file(npy(IDS)), 7, **options)


def test_files_of_different_dtypes_merge_unless_ids_could_be_lost(file):
    narrow, wide = file(llmc(IDS), "a"), file(mila(IDS + 2**20), "b")
    dataset = TokenDataset([narrow, wide], 7)
    assert read_all(dataset) == windows(IDS, 7, 7) + windows(IDS + 2**20, 7, 7)
    assert dataset[0][0].dtype == np.int32
    with pytest.raises(DataError, match=r"int32.* in '.*b' but uint64.* in '.*c'"):
        TokenDataset([narrow, wide, file(npy(IDS.astype("u8")), "c")], 7)


@pytest.mark.parametrize("count", [0, 1, 7])
def test_a_shard_shorter_than_a_window_gives_none(file, count):
    short, long = file(llmc(IDS[:count]), "short"), file(llmc(IDS), "long")
    dataset = TokenDataset([short, long, short], 7)
    assert read_all(dataset) == windows(IDS, 7, 7)
    assert (dataset.num_tokens, dataset.locate(0)) == (200 + 2 * count, str(long))
    with pytest.raises(DataError, match="long' has 200 tokens, and no other file has more"):
        TokenDataset([short, long], 200)


def test_a_shard_without_bytes_is_whole_only_among_raw_ones(file):
    assert read_all(TokenDataset([file(b"", "a"), file(raw("u2"))], 7, "u2")) == windows(IDS, 7, 7)
    with pytest.raises(DataError, match="/a' is empty"):
        TokenDataset([file(b"", "a"), file(llmc(IDS))], 7)


@pytest.mark.parametrize("offset", [None, 0])
def test_megatrons_index_is_not_taken_for_tokens(file, tmp_path, offset):
    file(raw("u2"), "corpus.bin")
    index = file(b"MMIDIDX\0\0" + struct.pack("<QBQQiqqq", 1, 8, 1, 2, 200, 0, 0, 1), "corpus.idx")
    with pytest.raises(DataError, match=r"corpus\.idx' .* Megatron's index"):
        TokenDataset(tmp_path / "corpus.*", 16, "uint16", offset)
    with pytest.raises(DataError, match="Megatron's index"):
        al.datasets.open(index, seq_len=16)


def test_a_file_larger_than_memory_is_read_in_place(tmp_path):
    with (tmp_path / "sparse.bin").open("wb") as stream:
        stream.seek(1 << 38)
        stream.write(raw("u2", np.arange(1, 10)))
    dataset = TokenDataset(tmp_path / "sparse.bin", 8, "uint16")
    assert len(dataset) == 2**34 + 1
    assert dataset.get_batch([0, 1, -1])[1].tolist() == [[0] * 8, [0] * 8, list(range(2, 10))]


@pytest.mark.parametrize("dtype", [None, "int64"])
def test_masking_inputs_leaves_the_targets_and_the_file_alone(file, dtype):
    with al.DataLoader(TokenDataset(path := file(llmc(IDS)), 7), 4, dtype=dtype) as loader:
        for _ in range(2):
            seen = []
            for inputs, targets in loader:
                inputs[...] = 0
                seen += targets.ravel().tolist()
            assert seen == IDS[1:197].tolist()
    assert open_under(path.parent) == 0


def test_int64_batches_suit_an_embedding_and_a_loss(file):
    dataset = TokenDataset(file(llmc(IDS % 50)), 7)
    with al.DataLoader(dataset, 4, dtype="int64", backend="torch") as loader:
        inputs, targets = next(iter(loader))
    scores = torch.nn.functional.embedding(inputs, torch.zeros(50, 50))
    loss = torch.nn.functional.cross_entropy(scores.view(-1, 50), targets.view(-1))
    assert loss.item() == pytest.approx(np.log(50))


def test_milas_public_file_holds_its_known_values(public_data, file):
    content = gzip.decompress((public_data / "mila/shakespeare.bpe.tokens.gz").read_bytes())
    dataset = TokenDataset(file(content), 5)
    assert (dataset.num_tokens, dataset[0][0].tolist()) == (647_452, [3238, 57, 82, 2, 16])
    assert dataset.get_batch(range(len(dataset)))[1].max() < 7970


@pytest.mark.parametrize("suffix", COMPRESS)
def test_raw_ids_that_spell_a_compression_are_read_as_ids(file, suffix):
    content = COMPRESS[suffix](raw("u2"))[:10] + raw("u2", IDS[::-1])
    options = {"offset": 0} if suffix == ".gz" else {}
    dataset = TokenDataset(file(content, "a.bin"), 7, "uint16", **options)
    assert read_all(dataset) == windows(np.frombuffer(content, "u2"), 7, 7)
    with pytest.raises(DataError, match="truncated or damaged"):
        TokenDataset(file(content, f"a.bin{suffix}"), 7, "uint16", **options)


def test_a_mila_file_whose_count_spells_gzip_is_read(file):
    path = file(mila(np.arange(0x088B1F) % 999))
    assert path.read_bytes().startswith(gzip.compress(b"")[:3])
    assert read(al.datasets.open(path.rename(path.with_name("a")), seq_len=2), [1]) == [
        ([2, 3], [3, 4])
    ]


@pytest.mark.parametrize("suffix", COMPRESS)
def test_a_cut_file_that_began_to_decompress_is_refused_under_any_name(file, suffix):
    member = COMPRESS[suffix](raw("u2", np.tile(IDS, 500)))
    with pytest.raises(DataError, match="cut short"):
        TokenDataset(file(member + member[:-6], "a.bin"), 7, "uint16", offset=0)


def test_overlapping_windows_in_memory_pickle_as_their_ids(file):
    content = raw("u2", np.tile(IDS, 100))
    dataset = TokenDataset(file(gzip.compress(content)), 128, "uint16", stride=1)
    assert len(pickle.dumps(dataset)) < 1.1 * len(content)


@pytest.mark.parametrize("dtype", [None, "int64", ("int64", None), ("float64",) * 2])
@pytest.mark.parametrize("stored", ["<u2", ">u2"])
def test_bundles_of_windows_are_right_and_share_no_memory(sync, tmp_path, stored, dtype):
    for number in (0, 1):
        np.save(tmp_path / f"{number}.npy", (np.arange(801) + 1000 * number).astype(stored))
    windows = TokenDataset(tmp_path / "*.npy", 4)[1:]
    batches = list(sync.loader(windows, 6, shuffle=True, dtype=dtype))
    for inputs, targets in batches:
        assert np.array_equal(inputs, inputs[:, :1] + np.arange(4))
        assert np.array_equal(inputs + 1, targets) and not np.shares_memory(inputs, targets)
    firsts = sorted(first for inputs, _ in batches for first in inputs[:, 0].tolist())
    assert firsts == [*range(4, 800, 4), *range(1000, 1800, 4)]
