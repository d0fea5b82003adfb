import glob
import pickle

import numpy as np
import pytest

import asyncloader as al
from asyncloader.datasets._io.opening import open_files
from asyncloader.errors import DataError, DownloadError, MissingFileError
from tests.datasets.io.remote.support import QUICK, s3_options, saved

ROWS = np.arange(40 * 6, dtype="f4").reshape(40, 2, 3)
KEYS = ["a/10.x", "a/2.x", "a/2.y", "a/.hidden.x", "a/b/1.x", "a/b/c/é %#.x", "ab/1.x", "1.x"]


@pytest.mark.parametrize(
    "pattern", ["a/*.x", "a/**/*.x", "**", "*/?.x", "a*/[12].*", "a/.*", "*", "a/**", "**/b/*"]
)
def test_a_glob_matches_what_it_would_on_disk(bucket, tmp_path, pattern):
    for key in KEYS:
        bucket.put(key, key.encode())
        (tmp_path / key).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / key).write_bytes(key.encode())
    remote = al.datasets.FileDataset(f"{bucket.url}/{pattern}", storage_options=bucket.options)
    local = al.datasets.FileDataset(f"{glob.escape(str(tmp_path))}/{pattern}")
    assert remote.get_batch(range(len(remote))) == local.get_batch(range(len(local)))


def test_a_prefix_gives_its_files_and_not_its_folders(bucket):
    for key in ("a/1", "a/b/2", "ab/3"):
        bucket.put(key, key.encode())
    for key in ("a/", "a/b/", "a/c/", "a/empty"):
        bucket.make_empty(key)
    dataset = al.datasets.FileDataset(f"{bucket.url}/a/", storage_options=bucket.options)
    assert dataset.get_batch(range(len(dataset))) == [b"a/1", b"a/b/2", b""]


def test_a_key_that_looks_like_a_glob_is_itself(bucket):
    bucket.put("a1", b"other")
    (file,) = open_files(bucket.put("a[1]", b"own"), storage_options=bucket.options)
    assert file.read_ranges([0], [3]) == [b"own"]


def test_a_folder_that_looks_like_a_glob_is_itself(bucket):
    for key in ("run1/a", "run1/b", "run[1]/a"):
        bucket.put(key, key.encode())
    for rest in ("", "*", "[ab]"):
        found = al.datasets.FileDataset(
            f"{bucket.url}/run[1]/{rest}", storage_options=bucket.options
        )
        assert list(found) == [b"run[1]/a"]
    with pytest.raises(MissingFileError):
        open_files(f"{bucket.url}/run[1]/b", storage_options=bucket.options)


@pytest.mark.parametrize(("rest", "message"), [("/*.z", "No file matches"), ("x/a", "404")])
def test_nothing_found_is_an_error(bucket, rest, message):
    with pytest.raises(MissingFileError, match=message):
        open_files(bucket.url + rest, storage_options=bucket.options)


def test_a_listed_file_that_is_replaced_is_an_error_unless_cached(bucket, tmp_path):
    for key in "ab":
        bucket.put(key, b"old")
    dataset = al.datasets.FileDataset(bucket.url, storage_options=bucket.options, cache=tmp_path)
    assert dataset[0] == b"old"
    for key in "ab":
        bucket.put(key, b"new")
    assert dataset[0] == b"old"
    with pytest.raises(DataError, match="/b' was rewritten"):
        dataset[1]


def test_a_refused_listing_is_not_retried(server):
    server.fault = lambda request: 403
    with pytest.raises(DownloadError, match=r"'s3://b/a/'.*403"):
        open_files("s3://b/a/*", storage_options=s3_options(server.url))
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    "array",
    [ROWS, ROWS.astype(">i4"), np.asfortranarray(ROWS), ROWS[:, 0, 0], ROWS[:, :0]],
    ids=["plain", "big-endian", "fortran", "scalars", "empty rows"],
)
def test_npy_rows_come_from_a_bucket(bucket, array):
    url = bucket.put("a.npy", saved(np.save, array))
    dataset = al.datasets.NpyDataset(url, storage_options=bucket.options)
    batch = pickle.loads(pickle.dumps(dataset)).get_batch([39, 0, 7, 7])
    np.testing.assert_array_equal(batch, array[[39, 0, 7, 7]])
    np.testing.assert_array_equal(dataset[3], array[3])
    assert batch.dtype.isnative


@pytest.mark.parametrize("form", ["npz", "compressed", "records"])
def test_fields_come_from_a_bucket(bucket, form):
    names = np.array([f"n{n}" for n in range(40)])
    records = np.array([*zip(ROWS, names, strict=True)], [("x", "f4", (2, 3)), ("name", "U3")])
    data = {
        "npz": saved(np.savez, x=ROWS, name=names),
        "compressed": saved(np.savez_compressed, x=ROWS, name=names),
        "records": saved(np.save, records),
    }[form]
    dataset = al.datasets.NpyDataset(bucket.put("a", data), storage_options=bucket.options)
    batch = dataset.get_batch([30, 2])
    np.testing.assert_array_equal(batch["x"], ROWS[[30, 2]])
    assert batch["name"] == ["n30", "n2"]


async def test_remote_and_local_arrays_shuffle_as_one(bucket, tmp_path):
    for number in range(3):
        bucket.put(f"{number}.npy", saved(np.save, ROWS[10 * number :][:10]))
    np.save(tmp_path / "3.npy", ROWS[30:])
    paths = [f"{bucket.url}/*.npy", tmp_path / "3.npy"]
    dataset = al.datasets.NpyDataset(paths, storage_options=bucket.options, cache=tmp_path / "c")
    async with al.DataLoader(dataset, 8, shuffle=True) as loader:
        batches = [batch async for batch in loader]
    with al.DataLoader(ROWS, 8, shuffle=True) as expected:
        np.testing.assert_array_equal(batches, list(expected))


def test_the_files_of_a_batch_are_read_at_once(server):
    server.files = {f"{n}.npy": saved(np.save, ROWS) for n in range(4)}
    dataset = al.datasets.NpyDataset(f"{server.url}/{{0..3}}.npy", storage_options=QUICK)
    server.most_active = 0
    server.fault = lambda request: server.wait_for(lambda: server.most_active == 4)
    np.testing.assert_array_equal(dataset.get_batch([0, 41, 82, 123]), ROWS[:4])
    assert server.most_active == 4


def test_a_replaced_array_names_its_file_and_gives_no_row(bucket):
    url = bucket.put("a.npy", saved(np.save, ROWS))
    dataset = al.datasets.NpyDataset(url, storage_options=bucket.options)
    bucket.put("a.npy", saved(np.save, ROWS + 1))
    with pytest.raises(DataError, match=r"a\.npy' was rewritten"), al.DataLoader(dataset) as loader:
        next(iter(loader))


def test_a_refused_read_is_not_taken_for_a_damaged_npz(server):
    server.files["a.npz"] = saved(np.savez, x=np.zeros(100_000))
    server.fail_next(None, None, 403)
    with pytest.raises(DownloadError, match="403"):
        al.datasets.NpyDataset(f"{server.url}/a.npz", storage_options=QUICK)
