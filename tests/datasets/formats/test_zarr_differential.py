"""Random arrays, which ZarrDataset must read as zarr does."""

import pickle
import shutil

import numcodecs
import numpy as np
import pytest
import zarr
from zarr import codecs
from zarr.codecs import numcodecs as wrapped

from asyncloader.datasets import ZarrDataset

# zarr warns of each dtype and codec that version 3 does not yet specify.
pytestmark = pytest.mark.filterwarnings("ignore:::zarr", "ignore::zarr.errors.ZarrUserWarning")

NUMBERS = ["?", "u1", "<i2", ">i4", ">u8", "<f2", ">f4", "<f8", ">c8"]
OTHERS = ["<U5", ">U3", "S4", "str", "bytes", "<M8[ns]", ">M8[D]", "<m8[s]", "record"]


def values(rng, kind, shape):
    numbers = rng.integers(0, 100, shape)
    if kind == "record":
        records = np.zeros(shape, [("a", "<i2"), ("b", "<f8")])
        records["a"], records["b"] = numbers, numbers / 4
        return records
    if kind == "bytes":
        return numbers.astype("S").astype(object)
    if kind == "str":
        return np.strings.add(numbers.astype("T"), "é")
    return numbers.astype(kind)


def version2(pick, kind):
    compressors = [None, numcodecs.Blosc("lz4"), numcodecs.Zstd(), numcodecs.LZ4()]
    compressors += [numcodecs.Zlib(), numcodecs.GZip(), numcodecs.BZ2(), numcodecs.LZMA(preset=0)]
    filters = ["auto"]
    if kind in ("<i2", ">i4", "<f8"):
        filters = [None, [numcodecs.Delta(kind), numcodecs.Shuffle(2)], [numcodecs.CRC32()]]
        filters += [[numcodecs.FixedScaleOffset(3, 2, kind, "<i2")]]
    return {
        "compressors": pick(compressors),
        "filters": pick(filters + [[numcodecs.PackBits()]] * (kind == "?")),
        "order": pick("CF"),
        "chunk_key_encoding": {"name": "v2", "separator": pick("./")},
    }


def version3(pick, kind, chunks, rng):
    compressors = [None, codecs.ZstdCodec(checksum=True), codecs.BloscCodec(), wrapped.LZ4()]
    compressors += [[codecs.GzipCodec(), codecs.Crc32cCodec()], [wrapped.Zlib(), wrapped.Adler32()]]
    filters = [None, [codecs.TransposeCodec(order=rng.permutation(len(chunks)).tolist())]]
    options = {
        "compressors": pick(compressors),
        "filters": pick(filters + [[wrapped.Delta(dtype=kind)]] * 2 * (kind in ("<i2", "<f8"))),
        "chunk_key_encoding": {"name": pick(["default", "v2"]), "separator": pick("./")},
    }
    if kind in NUMBERS:
        inner = codecs.ShardingCodec(chunk_shape=(1, *chunks[1:]))
        options["serializer"] = pick([codecs.BytesCodec(endian="big"), "auto", "auto", inner])
        if options["serializer"] is inner:
            options["filters"] = None
    if pick([True, False]) and kind != "record":  # zarr cannot write records in shards.
        shape = tuple(size * pick([1, 2, 3]) for size in chunks)
        options["shards"] = {"shape": shape, "index_location": pick(["start", "end"])}
    return options


def write(group, name, rows, rng):
    def pick(choices):
        return choices[rng.integers(len(choices))]

    kind = pick(NUMBERS + OTHERS)
    shape = (rows, *rng.integers(1, 5, rng.integers(3)).tolist())
    chunks = (int(rng.integers(2, 9)), *(int(rng.integers(1, n + 2)) for n in shape[1:]))
    data = values(rng, kind, shape)
    is_old = group.metadata.zarr_format == 2
    options = version2(pick, kind) if is_old else version3(pick, kind, chunks, rng)
    if kind in NUMBERS:
        options["fill_value"] = pick([None, 1])
    dtype = zarr.dtype.VariableLengthBytes() if kind == "bytes" else data.dtype
    array = group.create_array(name, shape=shape, chunks=chunks, dtype=dtype, **options)
    start = pick([0, 0, rows // 2])  # The chunks before it are never written.
    array[start:] = data[start:]
    return array[:]


def assert_same(got, expected):
    if expected.dtype.names:
        assert list(got) == list(expected.dtype.names)
        for name in got:
            assert_same(got[name], expected[name])
    elif expected.dtype.kind in "SUTO":
        assert got == expected.tolist()
    else:
        assert np.asarray(got).dtype == expected.dtype.newbyteorder("=")
        np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("seed", range(60))
def test_values_equal_those_of_zarr(tmp_path, seed):
    rng, path = np.random.default_rng(seed), tmp_path / "data.zarr"
    group, rows = zarr.open_group(path, zarr_format=2 + seed % 2), int(rng.integers(1, 20))
    expected = {name: write(group, name, rows, rng) for name in ("a", "b", "deep/c")}
    if seed % 3 == 0:
        zarr.consolidate_metadata(path)
    if seed % 5 == 0:
        path = shutil.make_archive(path, "zip", tmp_path, "data.zarr")
    dataset = pickle.loads(pickle.dumps(ZarrDataset(path)))
    indices = rng.permutation(rows)
    batch = dataset.get_batch(indices)
    assert len(dataset) == rows and list(batch) == list(expected)
    for name, array in expected.items():
        assert_same(batch[name], array[indices])
