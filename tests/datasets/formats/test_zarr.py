import json
import multiprocessing
import shutil

import numcodecs
import numpy as np
import pytest
import zarr

import asyncloader as al
from asyncloader.datasets import ZarrDataset
from asyncloader.datasets._formats.zarr import array as zarr_array
from asyncloader.errors import DataError, MissingFileError, OptionError

X = np.arange(1, 241, dtype="float32").reshape(40, 6)
Y = np.arange(40)
HUGE = (2_000_000_000).to_bytes(4, "little")


@pytest.fixture
def store(tmp_path):
    group = zarr.open_group(tmp_path / "data.zarr")
    group.create_array("x", data=X, chunks=(4, 4), shards=(8, 8))
    group.create_array("y", data=Y, chunks=(7,), compressors=zarr.codecs.BloscCodec())
    return tmp_path / "data.zarr"


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def check_epoch(loader):
    x, y = map(np.concatenate, zip(*loader, strict=True))
    assert sorted(y) == list(Y)
    np.testing.assert_array_equal(x, X[y])


def test_keys_give_the_shape_of_a_sample(store):
    assert ZarrDataset(store, "y")[3] == ZarrDataset(store / "y")[3] == 3
    assert ZarrDataset(store, ["/y", "x"])[3][0] == ZarrDataset(store, {"n": "y"})[3]["n"] == 3
    assert list(ZarrDataset(store / "zarr.json")[0]) == ["x", "y"]
    al.testing.check_dataset(ZarrDataset(store))


def test_wrong_keys_are_errors_that_list_the_arrays(store, tmp_path):
    with pytest.raises(OptionError, match=r"no array 'z'.*'x' \[40, 6\], 'y' \[40\]"):
        ZarrDataset(store, "z")
    zarr.open_group(store).create_array("lat", data=np.arange(6))
    with pytest.raises(OptionError, match=r"differ in length.*'lat' \[6\]"):
        ZarrDataset(store)
    with pytest.raises(DataError, match="'x' has 40 rows but 'lat' has 6"):
        ZarrDataset(store, ["x", "lat"])
    with pytest.raises(DataError, match="not a key within"):
        ZarrDataset(store / "x", "../y")
    (tmp_path / "empty").mkdir()
    with pytest.raises(DataError, match="No Zarr array"):
        ZarrDataset(tmp_path / "empty")
    with pytest.raises(MissingFileError):
        ZarrDataset(tmp_path / "absent.zarr")


def test_a_block_shuffle_decodes_each_chunk_once(store, monkeypatch):
    seen, chunk = [], zarr_array.ZarrArray._chunk
    monkeypatch.setattr(
        zarr_array.ZarrArray, "_chunk", lambda a, at: seen.append((a.path, at)) or chunk(a, at)
    )
    with al.DataLoader(ZarrDataset(store, ["x", "y"]), 5, shuffle="blocks") as loader:
        check_epoch(loader)
    assert len(seen) == len(set(seen)) == 10 * 2 + 6


def test_a_tall_chunk_is_cut_into_blocks(store, monkeypatch):
    monkeypatch.setattr(zarr_array, "_MAX_BLOCK_BYTES", 24)
    dataset = ZarrDataset(store, "y")
    assert np.diff(dataset.blocks.bounds).max() == 3
    np.testing.assert_array_equal(dataset.get_batch(Y), Y)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_an_array_may_be_empty(tmp_path, shape):
    zarr.create_array(tmp_path, shape=shape, chunks=(2, 2), dtype="i4")
    assert [row.shape for row in ZarrDataset(tmp_path)] == [shape[1:]] * shape[0]


def test_a_zip_store_of_zarrs_own_is_read(tmp_path):
    with zarr.storage.ZipStore(tmp_path / "x.zip", mode="w") as archive:
        zarr.create_array(archive, data=X, chunks=(4, 4), shards=(8, 8))
    np.testing.assert_array_equal(ZarrDataset(tmp_path / "x.zip").get_batch(Y), X)


@pytest.mark.filterwarnings("ignore:Combining a `sharding_indexed`")
@pytest.mark.parametrize("executor", ["thread", "process", "fork", "torch"])
def test_workers_read_after_their_parent_did(store, executor):
    # This array is decoded on zarr's own loop, and the others on the calling thread.
    shards = zarr.codecs.ShardingCodec(chunk_shape=(2,))
    zarr.open_group(store).create_array("nested", data=Y, chunks=(8,), serializer=shards)
    for label in ("y", "nested"):
        dataset = ZarrDataset(store, ["x", label])
        assert dataset[9][1] == 9
        if executor == "torch":
            from asyncloader.torch import DataLoader

            context = multiprocessing.get_context("fork")
            check_epoch(DataLoader(dataset, 8, num_workers=2, multiprocessing_context=context))
        else:
            with al.DataLoader(dataset, 8, num_workers=2, executor=executor) as loader:
                check_epoch(loader)


def test_a_block_shuffle_of_windows_resumes_on_a_new_dataset(store):
    def loader():
        windows = al.datasets.SlidingWindows(ZarrDataset(store, ["x", "y"]), 6, 2)
        return al.DataLoader(windows, 5, shuffle="blocks", seed=3)

    with loader() as whole, loader() as first, loader() as second:
        head = next(iter(first))
        second.load_state_dict(first.state_dict())
        x, y = map(np.concatenate, zip(head, *second, strict=True))
        np.testing.assert_array_equal(y, np.concatenate([rows for _, rows in whole]))
    assert sorted(y.tolist()) == [list(range(n, n + 6)) for n in range(0, 35, 2)]
    np.testing.assert_array_equal(x, X[y])


@pytest.mark.parametrize("name", ["x/c/1/0", "y/c/1"])
@pytest.mark.parametrize("keep", [0, 3, -1, -20])
def test_a_chunk_that_is_cut_short_is_an_error_that_names_it(store, name, keep):
    (store / name).write_bytes((store / name).read_bytes()[:keep])
    dataset = ZarrDataset(store, name[0])
    with pytest.raises(DataError, match=f"{name}' is damaged"):
        dataset[9]
    np.testing.assert_array_equal(dataset[39], (X if name[0] == "x" else Y)[39])


def test_skip_leaves_out_the_rows_of_a_damaged_chunk(store):
    (store / "y/c/1").write_bytes(b"nonsense")
    with al.DataLoader(ZarrDataset(store, "y"), 10, on_error=al.Skip(7)) as loader:
        assert np.concatenate(list(loader)).tolist() == [*range(7), *range(14, 40)]


def test_a_chunk_of_text_cannot_claim_billions_of_values(tmp_path):
    zarr.create_array(tmp_path, data=np.array(["a", "b"], "T"), compressors=None)
    (tmp_path / "c/0").write_bytes(b"\xff" * 20)
    with pytest.raises(DataError, match="claims 4294967295 values"):
        ZarrDataset(tmp_path)[0]


@pytest.mark.parametrize(
    ("codec", "header"),
    [
        (numcodecs.Blosc(), lambda old: old[:4] + HUGE + old[8:]),
        (numcodecs.LZ4(), lambda old: HUGE + old[4:]),
        (numcodecs.Zstd(), lambda old: old[:4] + b"\xa0" + HUGE + old[7:]),
        (numcodecs.Zstd(), lambda old: old[:4] + b"\xc0\0" + HUGE + bytes(4) + old[7:]),
    ],
)
def test_a_compressed_chunk_cannot_claim_gigabytes(tmp_path, codec, header):
    zarr.create_array(tmp_path, data=Y, zarr_format=2, compressors=codec)
    (tmp_path / "0").write_bytes(header((tmp_path / "0").read_bytes()))
    with pytest.raises(DataError, match="claims to hold 2000000000 bytes"):
        ZarrDataset(tmp_path)[0]


@pytest.mark.parametrize("name", ["gzip", "zlib", "bz2", "lzma"])
def test_a_chunk_is_not_decompressed_far_past_its_size(tmp_path, name):
    codec = numcodecs.get_codec({"id": name})
    zarr.create_array(tmp_path, data=Y, zarr_format=2, compressors=codec)
    members = codec.encode(Y[:9]) + codec.encode(Y[9:])
    (tmp_path / "0").write_bytes(members)
    np.testing.assert_array_equal(ZarrDataset(tmp_path).get_batch(Y), Y)
    for data, cause in [(members[:-2], "cut short"), (codec.encode(bytes(4 << 20)), "more than")]:
        (tmp_path / "0").write_bytes(data)
        with pytest.raises(DataError, match=f"/0' is damaged.*{cause}"):
            ZarrDataset(tmp_path)[0]


def test_a_removed_store_does_not_read_as_fill_values(store):
    dataset = ZarrDataset(store)
    shutil.rmtree(store)
    with pytest.raises(MissingFileError, match="was removed"):
        dataset[0]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"shape": [2**62, 6]}, "blocks of rows"),
        ({"shape": [40, 2**40]}, "bytes in a row"),
        ({"shape": [40, 2**28]}, "chunks across a row"),
        ({"chunks": [2**40, 6]}, "bytes in a chunk"),
        ({"chunks": [0, 6]}, "chunks have the shape"),
        ({"shape": [-1, 6]}, "negative"),
        ({"shape": [], "chunks": []}, "single value"),
        ({"dtype": "<x9"}, "<x9"),
        ({"compressor": {"id": "unheard"}}, "unheard"),
        ({"filters": [{"id": "pickle"}]}, "pickle codec"),
        ({"dtype": "|O", "compressor": {"id": "pickle"}}, "pickle codec"),
    ],
)
def test_absurd_metadata_is_refused(tmp_path, changes, cause):
    zarr.create_array(tmp_path, data=X, chunks=(4, 6), zarr_format=2, compressors=numcodecs.Zlib())
    edit(tmp_path / ".zarray", **changes)
    with pytest.raises(DataError, match=rf"\.zarray.*{cause}"):
        ZarrDataset(tmp_path)


@pytest.mark.parametrize("text", ["", "[]", "{", "[" * 100_000], ids=len)
def test_metadata_that_is_no_json_object_is_refused(store, text):
    (store / "y/zarr.json").write_text(text)
    with pytest.raises(DataError, match=r"y/zarr\.json"):
        ZarrDataset(store)


@pytest.mark.parametrize(
    ("version", "attributes", "named"),
    [
        (3, {"scale_factor": 0.5}, "scale_factor"),
        (3, {"_FillValue": -1}, "_FillValue"),
        (2, {"_ARRAY_DIMENSIONS": ["time"]}, "_FillValue': -1"),
    ],
)
def test_values_that_xarray_packed_come_as_stored_with_a_warning(
    tmp_path, version, attributes, named
):
    zarr.create_array(tmp_path, data=Y, zarr_format=version, attributes=attributes, fill_value=-1)
    with pytest.warns(UserWarning, match=f"packed values.*{named}"):
        assert ZarrDataset(tmp_path)[4] == 4
