import shutil

import numpy as np
import pytest
import zarr

import asyncloader as al
from asyncloader.datasets import ZarrDataset
from asyncloader.errors import DataError

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

X = np.arange(240, dtype="float32").reshape(40, 6)
X[8:16] = 0  # zarr writes no chunks for these rows.


@pytest.fixture(params=[2, 3])
def store(request, tmp_path):
    group = zarr.open_group(tmp_path / "d", zarr_format=request.param)
    group.create_array(
        "a b/x", data=X, chunks=(4, 4), shards=(8, 8) if request.param == 3 else None
    )
    return tmp_path / "d"


def objects(store):
    files = (path for path in store.rglob("*") if path.is_file())
    return {str(path.relative_to(store.parent)): path.read_bytes() for path in files}


def check(dataset, **options):
    with al.DataLoader(dataset, 16, **options) as loader:
        np.testing.assert_array_equal(np.concatenate(list(loader)), X)


def test_a_web_server_needs_keys_or_consolidated_metadata(server, store, tmp_path):
    server.files.update(objects(store))
    check(ZarrDataset(f"{server.url}/d/", "a b/x", cache=tmp_path / "cache"))
    with pytest.raises(DataError, match="cannot be listed"):
        ZarrDataset(f"{server.url}/d")
    zarr.consolidate_metadata(store)
    server.files.update(objects(store))
    check(ZarrDataset(f"{server.url}/d"))


def test_a_remote_zip_store_is_read(server, store):
    shutil.make_archive(store, "zip", store)
    server.files["d.zip"] = store.with_suffix(".zip").read_bytes()
    check(ZarrDataset(f"{server.url}/d.zip"))


def test_a_bucket_is_listed_and_read_by_worker_processes(bucket, store):
    for name, data in objects(store).items():
        bucket.client.put(name, data)
    dataset = ZarrDataset(f"{bucket.url}/d", storage_options=bucket.options)
    check(dataset, executor="process", num_workers=1)
