import numpy as np
import pytest
import zarr

import asyncloader as al
from tests.codecs.sounds import encoded


@pytest.mark.parametrize("end", ["", "/"])
def test_a_remote_folder_of_audio_opens(bucket, end):
    for name, kind in (("a/0.flac", "flac"), ("b/1.m4a", "m4a")):
        bucket.put(f"sounds/{name}", encoded(kind))
    window = {"sample_rate": 8000, "seconds": 0.5, "crop": "center"}
    folder = al.datasets.open(f"{bucket.url}/sounds{end}", storage_options=bucket.options, **window)
    with al.DataLoader(folder, 2) as loader:
        ((samples, labels),) = loader
    expected = [al.transforms.DecodeAudio(**window)((encoded(k),))[0] for k in ("flac", "m4a")]
    np.testing.assert_array_equal(samples, expected)
    assert labels.tolist() == [0, 1]


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("name", ["rows.zarr", "rows"])
def test_a_remote_zarr_store_opens(bucket, tmp_path, name, version):
    zarr.create_array(tmp_path, data=np.arange(1, 9), chunks=(4,), zarr_format=version)
    for path in tmp_path.rglob("*"):
        if path.is_file():
            bucket.put(f"{name}/{path.relative_to(tmp_path)}", path.read_bytes())
    rows = al.datasets.open(f"{bucket.url}/{name}", storage_options=bucket.options)
    with al.DataLoader(rows, 8) as loader:
        assert [batch.tolist() for batch in loader] == [list(range(1, 9))]
