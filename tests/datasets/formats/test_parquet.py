import base64
import datetime
import decimal
import json
import pickle
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow.parquet import encryption

import asyncloader as al
from asyncloader.datasets import ParquetDataset
from asyncloader.datasets._blocks import _cache as _blocks
from asyncloader.datasets._blocks import _packing
from asyncloader.datasets._formats.tables import parquet, parquet_footer
from asyncloader.datasets._io.local import LocalFile
from tests.datasets.support import open_under, plain, read_all


@pytest.fixture
def save(tmp_path):
    def save(columns, name="t.parquet", rows=3, **options):
        pq.write_table(pa.table(columns), tmp_path / name, row_group_size=rows, **options)
        return tmp_path / name

    return save


def test_rows_of_many_files_are_dicts_of_the_chosen_columns(save, tmp_path):
    save({"x": np.arange(7, dtype="f4"), "y": range(7), "z": ["a"] * 7}, "part2.parquet")
    save({"x": pa.array([], pa.float32()), "y": pa.array([], pa.int64())}, "part3.parquet")
    save({"Y": [7, 8], "x": np.array([7, 8], "f4")}, "part10.parquet")
    data = ParquetDataset(tmp_path / "*.parquet", ["y", "x"])
    assert read_all(data) == [{"y": i, "x": i} for i in range(9)]
    assert repr(data.schema) == "{'y': int64[], 'x': float32[]}"
    assert read_all(pickle.loads(pickle.dumps(data))) == read_all(data)
    assert open_under(tmp_path) == 0


def test_each_kind_of_column_comes_as_documented(save):
    day = datetime.date(2024, 2, 29)
    path = save(
        {
            "flag": [True, False],
            "fixed": pa.array([[1, 2], [3, 4]], pa.list_(pa.int16(), 2)),
            "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(12).reshape(2, 2, 3)),
            "ragged": [[1], [2, 3]],
            "text": pa.array(["null", None]).dictionary_encode(),
            "day": [day, None],
            "money": [decimal.Decimal("0.10")] * 2,
            "a.b": [{"k": ["v"]}, {"k": []}],
        }
    )
    batch = ParquetDataset(path).get_batch([1, 0])
    assert batch["fixed"].dtype == np.int16
    assert [row.tolist() for row in batch.pop("ragged")] == [[2, 3], [1]]
    assert plain(batch) == {
        "flag": [False, True],
        "fixed": [[3, 4], [1, 2]],
        "tensor": np.arange(12).reshape(2, 2, 3)[::-1].tolist(),
        "text": [None, "null"],
        "day": [None, day],
        "money": [decimal.Decimal("0.10")] * 2,
        "a.b": [{"k": []}, {"k": ["v"]}],
    }


def test_changing_a_row_leaves_the_dataset_alone(save):
    data = ParquetDataset(save({"ids": [[1, 2]], "meta": [{"tags": ["a"]}]}))
    data[0]["ids"][:] = 0
    data[0]["meta"]["tags"].clear()
    assert plain(data[0]) == {"ids": [1, 2], "meta": {"tags": ["a"]}}


def test_ragged_lists_can_be_padded(save):
    data = ParquetDataset(save({"ids": [[1], [2, 3]]}))
    with al.DataLoader(data, 2, collate_fn=al.collate.Pad()) as loader:
        assert [batch["ids"].tolist() for batch in loader] == [[[1, 0], [2, 3]]]


@pytest.mark.parametrize("fill", [0.5, float("nan"), 300, "0", {"x": "a"}, {"y": 0}])
def test_a_fill_that_does_not_fit_is_refused(save, fill):
    with pytest.raises(ValueError, match="fill_null"):
        ParquetDataset(save({"x": np.zeros(1, "i1")}), fill_null=fill)


def test_bad_choices_of_columns_are_refused(save):
    path = save({"x": [1]})
    with pytest.raises(ValueError, match=r"no column 'y'\. It has 'x'"):
        ParquetDataset(path, ["y"])
    with pytest.raises(TypeError, match="list of strings"):
        ParquetDataset(path, "x")


def test_deep_nesting_is_refused(save):
    value = 1
    for _ in range(31):
        value = [value]
    with pytest.raises(ValueError, match="nested more than 30 levels"):
        ParquetDataset(save({"x": [value]}))


def test_truncated_and_foreign_files_are_named(save):
    path = save({"x": range(9)})
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"t.parquet' is truncated"):
        ParquetDataset(path)
    path.write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ValueError, match="Git LFS"):
        ParquetDataset(path)


def test_a_damaged_page_names_the_file_and_its_samples(save):
    options = {"compression": None, "use_dictionary": False, "write_statistics": False}
    path = save({"x": range(1000, 1009)}, write_page_checksum=True, **options)
    path.write_bytes(path.read_bytes().replace((1004).to_bytes(8, "little"), bytes(8)))
    data = ParquetDataset(path)
    assert data[0] == {"x": 1000}
    with pytest.raises(ValueError, match=r"t.parquet' is damaged .* samples 3 to 5"):
        data[4]


def test_a_changed_file_is_an_error(save):
    data = ParquetDataset(save({"x": range(9)}))
    save({"x": range(90)})
    with pytest.raises(ValueError, match=r"(?s)t.parquet' went from.*samples 6 to 8"):
        data[7]


def test_only_the_chosen_columns_of_one_row_group_are_fetched(save, monkeypatch):
    path = save({"x": range(3000), "big": [str(i) * 99 for i in range(3000)]}, rows=1000)
    data, asked, real = ParquetDataset(path, ["x"]), [], LocalFile.read_ranges

    def read_ranges(file, starts, lengths):
        asked.append(list(lengths))
        return real(file, starts, lengths)

    monkeypatch.setattr(LocalFile, "remote", True)
    monkeypatch.setattr(LocalFile, "read_ranges", read_ranges)
    assert data[1500] == {"x": 1500}
    assert asked == [[pq.read_metadata(path).row_group(1).column(0).total_compressed_size]]


def test_memory_stays_at_a_few_row_groups(save, monkeypatch):
    monkeypatch.setattr(_blocks, "CACHE_BYTES", 200_000)
    data = ParquetDataset(save({"ids": [list(range(i, i + 100)) for i in range(5000)]}, rows=50))
    before, peak = pa.total_allocated_bytes(), 0
    for i in range(0, 5000, 50):
        assert data[i]["ids"][0] == i
        peak = max(peak, pa.total_allocated_bytes() - before)
    assert 0 < peak < 1_000_000  # of 4 MB


def test_shuffling_by_blocks_gives_each_row_once(save):
    data = ParquetDataset(save({"x": range(1000), "t": list(map(str, range(1000)))}, rows=64))
    with al.DataLoader(data, 32, shuffle="blocks") as loader:
        rows = [row for batch in loader for row in zip(batch["x"], batch["t"], strict=True)]
    assert rows != sorted(rows) == [(i, str(i)) for i in range(1000)]


@pytest.mark.filterwarnings("ignore:Numbers are missing")
def test_public_files_give_what_pyarrow_gives(public_data):
    paths = sorted((public_data / "parquet-testing").glob("*.parquet"))
    assert paths
    for path in paths:
        table = pq.read_table(path)
        batch = ParquetDataset(path).get_batch(range(len(table)))
        assert list(batch) == table.column_names
        for name, got in batch.items():
            if isinstance(got, np.ndarray):
                expected = table[name].to_numpy()
                expected = expected.astype(float) if expected.dtype == object else expected
                np.testing.assert_array_equal(got, expected, path.name, strict=True)
            else:
                np.testing.assert_equal(list(map(plain, got)), nan_in_arrays(table[name], got))


def nan_in_arrays(column, rows):
    return [
        np.array(value, float).tolist() if isinstance(row, np.ndarray) else value
        for value, row in zip(column.to_pylist(), rows, strict=True)
    ]


def test_numbers_in_nested_lists_and_structs_keep_their_dtype(save):
    grid = pa.array([[[0.5, 1], [2, 3]]] * 2, pa.list_(pa.list_(pa.float32())))
    fields = pa.struct({"n": pa.uint8(), "v": pa.list_(pa.float16()), "t": pa.string()})
    record = pa.array([{"n": 200, "v": [np.float16(1.5)], "t": "a"}] * 2, fields)
    with al.DataLoader(ParquetDataset(save({"grid": grid, "record": record})), 2) as loader:
        (batch,) = loader
    np.testing.assert_array_equal(batch["grid"], np.array(grid.to_pylist(), "f4"), strict=True)
    assert plain(batch["record"]) == {"n": [200] * 2, "v": [[1.5]] * 2, "t": ["a"] * 2}
    assert (batch["record"]["n"].dtype, batch["record"]["v"].dtype) == (np.uint8, np.float16)


@pytest.mark.parametrize("axes", [(0, 1, 3, 2), (0, 2, 3, 1), (0, 3, 1, 2)])
def test_a_tensor_with_permuted_axes_has_its_shape(save, axes):
    stored = np.arange(48, dtype="f4").reshape(2, 2, 3, 4)
    kind = pa.fixed_shape_tensor(pa.float32(), (2, 3, 4), permutation=[a - 1 for a in axes[1:]])
    column = pa.ExtensionArray.from_storage(
        kind, pa.FixedSizeListArray.from_arrays(stored.ravel(), 24)
    )
    batch = ParquetDataset(save({"x": column})).get_batch([0, 1])
    np.testing.assert_array_equal(batch["x"], stored.transpose(axes), strict=True)


def test_lists_of_tensors_and_small_booleans_arrive_as_stored(save):
    stored = np.arange(12, dtype="f4").reshape(2, 2, 3)
    tensors = pa.ListArray.from_arrays([0, 2], pa.FixedShapeTensorArray.from_numpy_ndarray(stored))
    row = ParquetDataset(save({"x": tensors, "b": pa.array([2], pa.int8()).cast(pa.bool8())}))[0]
    np.testing.assert_array_equal(row["x"], stored, strict=True)
    assert row["b"] is np.True_


def test_views_of_text_and_columns_of_only_nulls_can_be_filled(save):
    path = save({"t": pa.array([None, "a"], pa.string_view()), "y": [None, None]})
    batch = ParquetDataset(path, fill_null={"t": "", "y": -1}).get_batch([0, 1])
    assert batch["t"] == ["", "a"]
    np.testing.assert_array_equal(batch["y"], np.array([-1, -1]), strict=True)


def test_a_nested_date_that_python_cannot_hold_names_its_column(save):
    with pytest.raises(al.LoaderError, match="'days' has a value that Python cannot hold"):
        ParquetDataset(save({"days": pa.array([[2**31 - 1]], pa.list_(pa.date32()))}))[0]


INT96 = {"use_deprecated_int96_timestamps": True, "store_schema": False}
DATES = [datetime.datetime(year, 1, 1) for year in (2024, 2024, 2024, 1500, 9999)]


@pytest.mark.parametrize("store_schema", [False, True])
def test_sparks_timestamps_do_not_wrap_around(save, store_schema):
    exact = np.arange(5).astype("M8[ns]")
    columns = {"far": DATES, "in": [{"t": date} for date in DATES], "near": exact}
    path = save(columns, **INT96 | {"store_schema": store_schema})
    batch = ParquetDataset(path).get_batch(range(5))
    assert batch["far"].tolist() == [row["t"] for row in batch["in"]] == DATES
    np.testing.assert_array_equal(batch["near"], exact, strict=True)


def test_a_far_date_that_was_not_foreseen_is_refused(save, monkeypatch):
    monkeypatch.setattr(parquet, "_SCAN_BYTES", 0)
    with pytest.raises(al.LoaderError, match=r"'t' of .*t.parquet' has a date outside"):
        ParquetDataset(save({"t": DATES}, **INT96))[4]


class OpenKeys(encryption.KmsClient):
    def wrap_key(self, key, name):
        return base64.b64encode(key)

    def unwrap_key(self, key, name):
        return base64.b64decode(key)


@pytest.mark.parametrize("plaintext_footer", [False, True])
def test_encryption_is_named(save, plaintext_footer):
    keys = encryption.EncryptionConfiguration(
        footer_key="f", column_keys={"c": ["b"]}, plaintext_footer=plaintext_footer
    )
    factory = encryption.CryptoFactory(lambda _: OpenKeys())
    properties = factory.file_encryption_properties(encryption.KmsConnectionConfig(), keys)
    path = save({"a": [1, 2], "b": ["p", "q"]}, encryption_properties=properties)
    with pytest.raises(al.LoaderError, match=r"t.parquet' uses Parquet's encryption"):
        ParquetDataset(path)
    if plaintext_footer:
        assert read_all(ParquetDataset(path, ["a"])) == [{"a": 1}, {"a": 2}]


@pytest.mark.filterwarnings("ignore:Numbers are missing")
def test_damage_to_any_byte_of_the_footer_is_survived(save):
    path = save({"i": [1, None], "ids": [[1], []], "t": ["a", "b"]}, store_schema=False)
    sound, refused = path.read_bytes(), 0
    for at in range(len(sound) - 8 - pq.read_metadata(path).serialized_size, len(sound)):
        path.write_bytes(sound[:at] + bytes([sound[at] ^ 1 << at % 5]) + sound[at + 1 :])
        try:
            ParquetDataset(path).get_batch([0, 1])
        except al.LoaderError:
            refused += 1
    assert refused > 100


def test_a_footer_with_two_lists_of_row_groups_is_refused(save):
    path = save({"x": range(6)})
    sound = path.read_bytes()
    start = len(sound) - 8 - pq.read_metadata(path).serialized_size
    parsed = parquet_footer.parse(sound[start:-8], None)[0]
    header, end = start + parsed.list_start, start + parsed.bounds[-1]
    footer = sound[start:end] + b"\x09\x08" + sound[header:-8]  # Field 4, a list, comes again.
    path.write_bytes(sound[:start] + footer + len(footer).to_bytes(4, "little") + b"PAR1")
    with pytest.raises(al.LoaderError, match="lists its row groups twice"):
        ParquetDataset(path)


@pytest.mark.parametrize("staged_bytes", [0, 1 << 20])
def test_many_small_columns_of_mixed_types_keep_their_rows(save, monkeypatch, staged_bytes):
    monkeypatch.setattr(_packing, "_STAGED_BYTES", staged_bytes)
    monkeypatch.setattr(_packing, "_TILE_BYTES", 1)
    rng = np.random.default_rng(0)
    kinds = ["i1", "f8", "?", "f2", "u4", "M8[ms]"]
    columns = {kind: rng.integers(100, size=5000).astype(kind) for kind in kinds}
    path = save({**columns, "text": list(map(str, range(5000)))}, rows=3000)
    order = rng.permutation(5000)
    batch = ParquetDataset(path).get_batch(order)
    assert batch["text"] == list(map(str, order))
    for name, values in columns.items():
        np.testing.assert_array_equal(batch[name], values[order], strict=True)
    path = save({**columns, "holed": [None if i == 2500 else i for i in range(5000)]}, rows=3000)
    with pytest.warns(UserWarning, match="'holed'"):
        holed = ParquetDataset(path).get_batch(range(5000))["holed"]
    assert np.isnan(holed).nonzero()[0].tolist() == [2500]


def test_columns_are_found_behind_long_statistics_and_deep_names(save):
    columns = {"t": ["a" * 300, "b" * 70], "s": [{"a": {"b": [1]}}] * 2, "x" * 200: [1, None]}
    with pytest.warns(UserWarning, match="Numbers are missing"):
        data = ParquetDataset(save(columns, rows=1, write_page_index=True), ["x" * 200])
    assert repr(plain(data.get_batch([0, 1]))) == repr({"x" * 200: [1.0, np.nan]})


@pytest.mark.parametrize(
    "options",
    [{}, {"write_statistics": False}, {"use_dictionary": False, "write_page_index": True}],
)
def test_both_ways_to_read_a_chunk_agree_with_pyarrow(save, monkeypatch, options):
    columns = {"i": [-(2**60), None, 5, 7], "ids": [[1], [], [2], None], "t": ["a" * 99, *"bcd"]}
    path = save(columns, **options)
    metadata = pq.read_metadata(path)
    data = path.read_bytes()[-8 - metadata.serialized_size : -8]
    _, sizes, chunks = parquet_footer.parse(data, None)
    expected = [metadata.row_group(group).column(i) for group in range(2) for i in range(3)]
    assert sizes == [3, 1]
    assert chunks[["start", "length", "values", "nulls"]].tolist() == [
        (
            chunk.dictionary_page_offset or chunk.data_page_offset,
            chunk.total_compressed_size,
            chunk.num_values,
            chunk.statistics.null_count if chunk.is_stats_set else -1,
        )
        for chunk in expected
    ]
    assert chunks["bounds"][0].tolist() == ([5, -(2**60)] if expected[0].is_stats_set else [0, 0])
    monkeypatch.setattr(parquet_footer, "_usual_chunk", lambda: re.compile(b"(?!)"))
    np.testing.assert_array_equal(parquet_footer.parse(data, None)[2], chunks)


def test_shards_with_one_stored_schema_keep_their_own_types_and_nulls(save, tmp_path):
    save({"x": [1], "t": pa.array([0], pa.duration("s"))}, "0.parquet")
    save({"x": [None, 2], "t": pa.array([1, 2], pa.duration("s"))}, "1.parquet")
    save({"x": [3], "t": pa.array([3000], pa.duration("ms"))}, "2.parquet")
    with pytest.warns(UserWarning, match="'x'"):
        batch = ParquetDataset(tmp_path / "*.parquet").get_batch(range(4))
    np.testing.assert_array_equal(batch["x"], [1, np.nan, 2, 3], strict=True)
    np.testing.assert_array_equal(batch["t"], np.arange(4).astype("m8[s]"))


def test_each_shard_has_its_own_range_index(tmp_path):
    for start in (0, 10):
        index = {"kind": "range", "name": "id", "start": start, "stop": start + 2, "step": 1}
        table = pa.table({"x": [1, 2]}, metadata={"pandas": json.dumps({"index_columns": [index]})})
        pq.write_table(table, tmp_path / f"{start}.parquet")
    data = ParquetDataset(tmp_path / "*.parquet", ["id", "x"])
    assert data.get_batch(range(4))["id"].tolist() == [0, 1, 10, 11]
