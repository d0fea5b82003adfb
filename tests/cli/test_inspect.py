import numpy as np
import pytest

import asyncloader as al
from asyncloader.datasets._blocks import _cache
from tests.cli import files


def test_shapes_that_vary_are_given_as_ranges(cli, tmp_path):
    files.images(tmp_path, {"a/0.png": (4, 5), "a/1.png": (9, 5), "b/0.png": (6, 5)})
    assert "0      uint8  (3, 4..9, 5)  varies\n1      int64  ()\n" in cli("inspect", tmp_path).out
    assert cli("inspect", tmp_path, "--json").json["fields"][0] == {
        "name": "0",
        "dtypes": ["uint8"],
        "min_shape": [3, 4, 5],
        "max_shape": [3, 9, 5],
        "varies": True,
        "seen": 3,
    }


def test_fields_that_only_some_samples_have_are_marked(cli, tmp_path):
    arrays = {"value/0/0": np.zeros(2, "f4"), "value/1/0": np.zeros((2, 2), "u1")}
    path = files.hdf5(tmp_path / "a.h5", arrays | {"value/1/1": np.zeros(3, "u1")})
    rows = [" ".join(line.split()) for line in cli("inspect", path).out.splitlines()]
    assert rows[3:5] == ["0 float32 or uint8 varies", "1 uint8 (3,) in 1 of the 2 samples"]


def test_it_says_when_fields_come_from_a_few_samples(cli, tmp_path):
    path = files.parquet(tmp_path / "a.parquet", {"n": range(99), "s": ["x"] * 99})
    assert "Seen in 32 samples only" in cli("inspect", path).out
    assert "Seen in" not in cli("inspect", path, "--columns", "n").out


def test_the_shuffle_advice_agrees_with_the_loaders_warning(cli, tmp_path, monkeypatch):
    path = files.parquet(tmp_path / "a.parquet", {"a": range(9500)}, row_group_size=1000)
    report = cli("inspect", path, "--json").json
    assert report["shuffle"] is True
    assert report["blocks"] == {
        "count": 10,
        "min_samples": 500,
        "max_samples": 1000,
        "decoded_bytes": 76_000,
    }
    assert "Storage: 10 blocks of 500 to 1,000 samples, about 74.2 KiB" in cli("inspect", path).out
    al.DataLoader(al.datasets.open(path), 256, shuffle=True)

    monkeypatch.setattr(_cache, "CACHE_BYTES", 8000)
    report = cli("inspect", path, "--json").json
    assert report["shuffle"] == "blocks"
    assert "about 29 times" in report["advice"]
    with pytest.warns(UserWarning, match="about 29 times"):
        al.DataLoader(al.datasets.open(path), 256, shuffle=True)


@pytest.mark.filterwarnings("default")
def test_a_bad_sample_is_a_warning_unless_none_can_be_read(cli, tmp_path):
    files.images(tmp_path, {"a/0.png": (4, 5)})
    (tmp_path / "a/1.png").write_bytes(b"no image")
    result = cli("inspect", tmp_path, "--json")
    assert (result.code, result.json["samples_read"]) == (0, 1)
    assert result.err.startswith("asyncloader: warning: Cannot decode image 1")
    (tmp_path / "a/0.png").write_bytes(b"no image")
    assert cli("inspect", tmp_path)[:2] == (2, "")


@pytest.mark.parametrize("kind", ["int64", "str"])
def test_a_dataset_without_samples_can_be_inspected_and_checked(cli, tmp_path, kind):
    path = files.parquet(tmp_path / "a.parquet", {"a": np.array([], kind)})
    assert cli("inspect", path).out.startswith("ParquetDataset: 0 samples\n")
    assert cli("check", path) == (0, "ParquetDataset: 0 samples, none bad\n", "")
    assert "no samples to load" in cli("bench", path).err
