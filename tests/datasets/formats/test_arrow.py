import datetime
import decimal
import gzip
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest

import asyncloader as al
from asyncloader.datasets import ArrowDataset, ParquetDataset
from asyncloader.errors import DataError, MissingFileError, OptionError

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

ROWS = range(23)
TABLE = pa.table(
    {
        "id": pa.array(ROWS, pa.int32()),
        "gap": [None if n == 20 else n for n in ROWS],
        "flag": [n % 3 == 0 for n in ROWS],
        "text": [None if n == 4 else "é" * n for n in ROWS],
        "view": pa.array([f"a text too long to be inline {n}" for n in ROWS], pa.string_view()),
        "kind": pa.array([f"k{n % 3}" for n in ROWS]).dictionary_encode(),
        "input_ids": pa.array(
            [None if n == 2 else range(n % 5) for n in ROWS], pa.list_(pa.uint16())
        ),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(138.0).reshape(23, 2, 3)),
        "day": [datetime.date(2024, 1, n + 1) for n in ROWS],
        "price": [decimal.Decimal(n) / 4 for n in ROWS],
        "chat": [[{"role": "user", "n": n}] for n in ROWS],
    }
)
FORMS = {
    "file": (pa.ipc.new_file, {}),
    "stream": (pa.ipc.new_stream, {}),
    "lz4 file": (pa.ipc.new_file, {"compression": "lz4"}),
    "zstd stream": (pa.ipc.new_stream, {"compression": "zstd"}),
    "old stream": (pa.ipc.new_stream, {"use_legacy_format": True}),
}


def encoded(table, form="stream", rows=7, **options):
    (new, own), sink = FORMS[form], pa.BufferOutputStream()
    with new(sink, table.schema, options=pa.ipc.IpcWriteOptions(**own, **options)) as writer:
        writer.write_table(table, rows)
    return sink.getvalue().to_pybytes()


def written(path, *arguments, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encoded(*arguments, **options))
    return path


def samples(dataset, indices):
    """As text, which shows dtypes and compares NaN."""
    with al.DataLoader(dataset, 50, sampler=list(indices), collate_fn=list) as loader:
        return [repr(sample) for batch in loader for sample in batch]


def column(dataset, name="x"):
    return [dataset[index][name] for index in range(len(dataset))]


@pytest.mark.parametrize("place", ["local", "gzip", "remote"])
@pytest.mark.parametrize("form", FORMS)
def test_values_equal_those_of_parquet(tmp_path, server, form, place):
    pq.write_table(TABLE, tmp_path / "a.parquet")
    server.files["a.arrow"] = data = encoded(TABLE, form)
    (tmp_path / "a").write_bytes(gzip.compress(data) if place == "gzip" else data)
    path = f"{server.url}/a.arrow" if place == "remote" else tmp_path / "a"
    with pytest.warns(UserWarning, match="missing in the column 'gap'"):
        dataset = ArrowDataset([path, path])
    with pytest.warns(UserWarning, match="missing in the column 'gap'"):
        expected = ParquetDataset([tmp_path / "a.parquet"] * 2)
    indices = [*range(46), *np.random.default_rng(0).integers(0, 46, 57).tolist()]
    assert samples(dataset, indices) == samples(expected, indices)
    assert dataset.lengths.tolist() == [n % 5 * (n != 2) for n in ROWS] * 2
    assert samples(pickle.loads(pickle.dumps(dataset)), [30, 2]) == samples(expected, [30, 2])


@pytest.mark.parametrize("form", ["file", "zstd stream"])
def test_missing_numbers_are_filled_or_skipped(tmp_path, form):
    path = written(tmp_path / "a.arrow", TABLE, form)
    filled = ArrowDataset(path, ["gap", "id"], fill_null=-1)
    assert filled.get_batch([20, 3])["gap"].tolist() == [-1, 3]
    assert not hasattr(filled, "lengths")
    with pytest.warns(UserWarning, match="missing in the column 'gap'"):
        dataset = ArrowDataset(path, ["gap"])
    with al.DataLoader(dataset, 30, on_error=al.Skip()) as loader:
        (batch,) = loader
        assert "row 20 of" in loader.stats().skipped[0].error
    assert (batch["gap"].dtype, batch["gap"].tolist()) == ("int64", [*range(20), 21, 22])


def test_shards_are_widened_and_folders_become_columns(tmp_path):
    written(
        tmp_path / "year=1/a.feather", pa.table({"x": pa.array([1], "int8"), "t": ["a"]}), "file"
    )
    written(tmp_path / "year=2/a.arrow", pa.table({"X": [300, 4]}))
    (tmp_path / "README.md").write_text("notes")
    batch = ArrowDataset(tmp_path).get_batch([2, 0, 1])
    assert (batch["x"].tolist(), batch["year"].tolist()) == ([4, 1, 300], [2, 1, 2])
    assert batch["t"] == [None, "a", None]
    assert column(ArrowDataset(tmp_path, ["t"]), "t") == ["a", None, None]
    with pytest.raises(DataError, match=r"no column 'y'\. It has 'x', 't'"):
        ArrowDataset(tmp_path, ["y"])


@pytest.mark.parametrize("deltas", [False, True])
def test_dictionaries_may_change_between_batches(tmp_path, deltas):
    values = [["a", "b"], ["a", "b", "c"], ["d"], ["d", "e"]]
    chunks = pa.chunked_array([pa.array(own).dictionary_encode() for own in values])
    table = pa.table({"x": chunks, "y": chunks})
    dataset = ArrowDataset(written(tmp_path / "a", table, emit_dictionary_deltas=deltas), ["y"])
    assert dataset.get_batch(range(7, -1, -1))["y"] == list("ababcdde")[::-1]


def test_it_keeps_the_contract_of_a_dataset(tmp_path):
    al.testing.check_dataset(ArrowDataset(written(tmp_path / "a", TABLE), ["id", "text"]))


def test_local_files_are_mapped_and_samples_are_copies(tmp_path):
    table = pa.table({"x": [np.arange(1000)] * 1000})
    path, before = written(tmp_path / "a", table, rows=None), pa.total_allocated_bytes()
    dataset = ArrowDataset(path)
    first = dataset[5]["x"]
    assert pa.total_allocated_bytes() - before < 100_000
    path.write_bytes(b"short")
    first += 1
    assert first.sum() == 500_500
    with pytest.raises(DataError, match="after the dataset was made"):
        dataset[900]


@pytest.mark.parametrize("form", ["file", "stream", "old stream"])
def test_a_file_cut_anywhere_is_refused_by_name(tmp_path, form):
    data = encoded(pa.table({"x": range(4)}), form, 2)
    for content in [*(data[:size] for size in range(len(data))), data + data[:-1]]:
        (tmp_path / "cut").write_bytes(content)
        with pytest.raises(DataError, match="cut'"):
            ArrowDataset(tmp_path / "cut")


def read_damaged(path, trials):
    rng = np.random.default_rng(0)
    for form in FORMS:
        data = np.frombuffer(encoded(TABLE, form, 12), np.uint8)
        for _ in range(trials):
            damaged = data.copy()
            damaged[rng.integers(0, len(data), 2)] = rng.choice([0, 1, 127, 128, 255], 2)
            damaged.tofile(path)
            try:
                dataset = ArrowDataset(path)
                dataset.get_batch(range(len(dataset)))
                getattr(dataset, "lengths", None)
            except DataError:
                pass


def test_damage_is_a_data_error_and_never_ends_the_interpreter(tmp_path):
    code = f"from {__name__} import read_damaged; read_damaged({str(tmp_path / 'a')!r}, 100)"
    subprocess.run([sys.executable, "-W", "ignore", "-c", code], check=True)


def test_a_damaged_name_within_a_type_is_a_data_error(tmp_path):
    (tmp_path / "a").write_bytes(encoded(TABLE).replace(b"role", b"r\x80le"))
    with pytest.raises(DataError, match="schema that cannot be read"):
        ArrowDataset(tmp_path / "a", ["chat"])


def test_other_formats_are_named(tmp_path):
    pq.write_table(TABLE, tmp_path / "a")
    with pytest.raises(DataError, match="read it with ParquetDataset"):
        ArrowDataset(tmp_path / "a")
    (tmp_path / "a").write_bytes(b"FEA1" + bytes(40))
    with pytest.raises(DataError, match="Feather's version 1"):
        ArrowDataset(tmp_path / "a")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Two splits from Hugging Face's own writer, and what its reader gives for them."""
    datasets, root = pytest.importorskip("datasets"), tmp_path_factory.mktemp("saved")
    rows = {"text": list("abcdefghij"), "input_ids": [list(range(n)) for n in range(10)]}
    data = datasets.Dataset.from_dict(rows | {"label": [0, 1] * 5})
    data = data.cast_column("label", datasets.ClassLabel(names=["no", "yes"]))
    splits = datasets.DatasetDict(train=data.shuffle(0), test=data.select([3, 1]))
    splits.save_to_disk(root, num_shards={"train": 3, "test": 1})
    loaded = datasets.load_from_disk(root)
    loaded.map(lambda row: {"text": "cached"})
    assert list(root.glob("train/cache-*.arrow"))
    return root, {name: split.to_list() for name, split in loaded.items()}


def listed(dataset):
    rows = (dataset[index] for index in range(len(dataset)))
    return [row | {"input_ids": row["input_ids"].tolist()} for row in rows]


@pytest.mark.parametrize("make", [ArrowDataset, al.datasets.open])
def test_saved_folders_equal_load_from_disk(saved, server, make):
    root, expected = saved
    for path in root.rglob("*.*"):
        server.files[f"saved/{path.relative_to(root)}"] = path.read_bytes()
    for folder in (root, f"{server.url}/saved"):
        for split, rows in expected.items():
            assert listed(make(folder, split=split)) == rows
            assert listed(make(f"{folder}/{split}/")) == rows
        for options in ({}, {"split": "valid"}):
            with pytest.raises(OptionError, match=r"has the splits \['train', 'test'\]"):
                make(folder, **options)
    with pytest.warns(UserWarning, match="caches of Hugging Face's map are left out"):
        assert listed(make(root / "train/*.arrow")) == expected["train"]


def test_a_split_is_never_ignored(saved):
    for path in (saved[0] / "test", saved[0] / "test/data-*"):
        with pytest.raises(OptionError, match="split is 'train'"):
            ArrowDataset(path, split="train")


@pytest.mark.parametrize(
    ("state", "error", "message"),
    [
        ("{", DataError, r"state\.json' is not valid JSON"),
        ([], DataError, r"state\.json' must hold a JSON object"),
        ({"_data_files": [{"filename": "../a.arrow"}]}, DataError, "names within its folder"),
        ({"_data_files": [{"filename": "lost.arrow"}]}, MissingFileError, r"lost\.arrow"),
    ],
)
def test_a_bad_state_file_is_named(tmp_path, state, error, message):
    (tmp_path / "state.json").write_text(state if isinstance(state, str) else json.dumps(state))
    with pytest.raises(error, match=message):
        ArrowDataset(tmp_path)
