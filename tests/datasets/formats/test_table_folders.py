"""Folders of tables that other programs wrote."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from PIL import Image

import asyncloader as al
from asyncloader import datasets
from tests.datasets.support import read_all

DATASETS = {
    "parquet": datasets.ParquetDataset,
    "csv": datasets.CSVDataset,
    "json": datasets.JSONLDataset,
}


def write(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = pa.table(columns).to_pylist()
    if path.suffix == ".csv":
        lines = [columns, *(row.values() for row in rows)]
        path.write_text("".join(",".join(map(str, line)) + "\n" for line in lines))
    elif path.suffix == ".json":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        pq.write_table(pa.table(columns), path)


def add_leftovers(root, part):
    (root / "_temporary/0").mkdir(parents=True)
    shutil.copy(part, root / "_temporary/0")
    (root / "_SUCCESS").touch()
    (root / "_committed_123").write_text('{"added": []}')
    (root / f".{part.name}.crc").write_bytes(b"crc")


@pytest.fixture(params=DATASETS)
def kind(request):
    return request.param


def test_partitions_give_the_table_that_pyarrow_gives(tmp_path):
    table = pa.table({"x": range(4), "label": ["a/b c", "é=1", "a/b c", None], "n": [1, 1, 2, -3]})
    pq.write_to_dataset(table, tmp_path, ["label", "n"])
    expected = pyarrow.dataset.dataset(tmp_path, partitioning="hive").to_table()
    for data in (datasets.open(tmp_path), datasets.ParquetDataset(tmp_path)):
        assert read_all(data) == expected.to_pylist()
        assert data[0]["n"].dtype == np.int32


def test_partitions_are_columns_in_every_format(tmp_path, kind):
    root = tmp_path / "run=1"
    for x, split in enumerate(["test", "train"]):
        write(root / f"split={split}/day=0{x}/part.{kind}", x=[x, x])
    rows = [{"x": x, "split": split, "day": x} for x, split in enumerate(["test", "train"])]
    for make in (datasets.open, DATASETS[kind]):
        assert read_all(make(root))[::2] == read_all(make(root / f"**/*.{kind}"))[::2] == rows
        assert list(make(root, columns=["day", "x", "run"])[2].items()) == [
            ("day", 1),
            ("x", 1),
            ("run", 1),
        ]
        assert make(root, columns=["split"])[0] == {"split": "test"}
        assert make(root / "split=train")[0] == {"x": 1, "day": 1}
        assert make(sorted(root.glob("*/*/*")))[0] == {"x": 0}
    if kind != "parquet":
        assert datasets.open(root, types={"day": str})[2]["day"] == "01"
        with pytest.raises(al.LoaderError, match=r"split=\.\.\. do not fit"):
            datasets.open(root, types={"split": "int8"})


def test_the_error_for_an_unknown_column_lists_the_partitions(tmp_path, kind):
    write(tmp_path / f"label=cat/part.{kind}", x=[1])
    with pytest.raises(al.errors.DataError, match=r"'lable'. It has 'x'. Its folders add 'label'"):
        DATASETS[kind](tmp_path, columns=["lable"])


def test_a_partition_that_the_files_store_too_comes_from_them(tmp_path, kind):
    write(tmp_path / f"y=1/part.{kind}", y=[1.5, 1.5], x=[0, 0])
    assert datasets.open(tmp_path)[0] == {"y": 1.5, "x": 0}
    assert datasets.open(tmp_path, columns=["y"])[0] == {"y": 1.5}


def test_partition_values_are_never_confused(tmp_path):
    for code, n in [("007", "1"), ("7", "__HIVE_DEFAULT_PARTITION__")]:
        write(tmp_path / f"code={code}/n={n}/000000_0", x=[0])
    data = datasets.ParquetDataset(tmp_path, fill_null=-1)
    assert sorted((row["code"], row["n"]) for row in data) == [("007", 1), ("7", -1)]
    with pytest.warns(UserWarning, match="missing in the column 'n'"):
        assert datasets.open(tmp_path)[0]["n"].dtype == np.float64


def test_leftovers_and_notes_are_no_data(tmp_path, kind):
    part = tmp_path / f"part-0.{kind}"
    write(part, x=[1, 2])
    add_leftovers(tmp_path, part)
    for name in ("README.md", "LICENSE"):
        (tmp_path / name).write_text("Some words.")
    for make in (datasets.open, DATASETS[kind]):
        for path in (tmp_path, tmp_path / "**/part*", tmp_path / "_temp*/*/*"):
            assert read_all(make(path)) == [{"x": 1}, {"x": 2}]


def test_leftovers_are_no_data_in_other_formats_either(tmp_path):
    for folder in ("arrays", "images/_other"):
        (tmp_path / folder).mkdir(parents=True)
    np.save(tmp_path / "arrays/_a.npy", np.arange(3))
    add_leftovers(tmp_path / "arrays", tmp_path / "arrays/_a.npy")
    assert len(datasets.open(tmp_path / "arrays")) == 3
    assert len(datasets.NpyDataset(tmp_path / "arrays/**")) == 3
    Image.new("RGB", (2, 2)).save(tmp_path / "images/_other/_DSC1.png")
    add_leftovers(tmp_path / "images", tmp_path / "images/_other/_DSC1.png")
    assert (
        datasets.open(tmp_path / "images").classes
        == datasets.ImageFolder(tmp_path / "images").classes
    )
    assert len(datasets.ImageFolder(tmp_path / "images")) == 1


def test_an_underscore_sets_a_table_file_aside_with_a_warning(tmp_path, kind):
    write(tmp_path / f"_old/a.{kind}", x=[0, 0])
    assert len(datasets.open(tmp_path)) == 2
    write(tmp_path / f"a.{kind}", x=[1, 2])
    np.save(tmp_path / "_old/stats.npy", np.arange(3))
    for make in (datasets.open, DATASETS[kind]):
        with pytest.warns(UserWarning, match="underscore"):
            assert read_all(make(tmp_path)) == [{"x": 1}, {"x": 2}]
    assert len(datasets.open(tmp_path / f"**/*.{kind}")) == 4


def test_notes_in_json_are_no_sample(tmp_path):
    write(tmp_path / "part-0.json", x=[1, 2])
    write(tmp_path / "info.json", rows=[2])
    with pytest.warns(UserWarning, match=r"info\.json"):
        assert read_all(datasets.JSONLDataset(tmp_path)) == read_all(datasets.open(tmp_path))


def test_splits_and_delta_tables_are_not_joined_silently(tmp_path):
    write(tmp_path / "train-0.parquet", x=[1])
    write(tmp_path / "_delta_log/0.checkpoint.parquet", add=["train-0.parquet"])
    with pytest.warns(UserWarning, match="Delta table"):
        assert len(datasets.open(tmp_path)) == 1
    write(tmp_path / "test-0.parquet", x=[1])
    with pytest.raises(al.LoaderError, match="several splits"):
        datasets.ParquetDataset(tmp_path)
