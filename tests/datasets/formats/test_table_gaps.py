"""Missing values, and shards whose schemas differ."""

import datetime
import decimal
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import asyncloader as al
from asyncloader.datasets import Concat, CSVDataset, JSONLDataset, ParquetDataset
from asyncloader.datasets._formats.tables import parquet
from tests.datasets.support import plain, read_all

NAN = float("nan")
GAPS = {"age": [22.5, None, 1.5, 2.5], "rooms": [None, 3, 4, 5], "cabin": ["C1", None, None, "C2"]}


@pytest.fixture
def shards(tmp_path):
    def shards(*tables, **options):
        paths = [tmp_path / f"{number}.parquet" for number in range(len(tables))]
        for table, path in zip(tables, paths, strict=True):
            pq.write_table(pa.table(table), path, **{"row_group_size": 3} | options)
        return paths

    return shards


def with_warning(make, *arguments, **options):
    with pytest.warns(UserWarning, match="missing in the column.*fill_null") as caught:
        data = make(*arguments, **options)
    assert len(caught) == 1
    return data


def batches(data, size, **options):
    with al.DataLoader(data, size, **options) as loader:
        return list(loader)


@pytest.fixture(params=["parquet", "no statistics", "csv", "jsonl"])
def open_gaps(request, shards, tmp_path):
    if request.param == "csv":
        (tmp_path / "t.csv").write_text("age,rooms,cabin\n22.5,,C1\n,3,\n1.5,4,\n2.5,5,C2\n")
        return lambda *columns: CSVDataset(tmp_path / "t.csv", *columns, null_values=[""])
    if request.param == "jsonl":
        (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, pa.table(GAPS).to_pylist())))
        return lambda *columns: JSONLDataset(tmp_path / "t.jsonl", *columns)
    paths = shards(GAPS, write_statistics=request.param == "parquet")
    return lambda *columns: ParquetDataset(paths, *columns)


@pytest.mark.parametrize("options", [{}, {"transform": dict}])
def test_gaps_are_nan_and_none_with_one_warning(open_gaps, options):
    with pytest.warns(UserWarning, match="'age', 'rooms'.*fill_null") as caught:
        first, last = batches(open_gaps(), 3, **options)
    assert [warning.filename for warning in caught] == [__file__]
    expected = {"age": [22.5, NAN, 1.5], "rooms": [NAN, 3.0, 4.0], "cabin": ["C1", None, None]}
    assert repr(plain(first)) == repr(expected)
    assert last["rooms"].dtype == np.float64


class Wrapper:
    def __init__(self, data):
        self.data = data

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return self.data[index]


@pytest.mark.parametrize("columns", [None, ["age", "rooms"]])
@pytest.mark.parametrize("wrap", [lambda d: d, lambda d: Concat([d[:1], d[1:]]), Wrapper])
def test_skip_leaves_out_the_rows_that_lack_a_number_and_keeps_the_dtype(open_gaps, columns, wrap):
    data = wrap(with_warning(open_gaps, columns))
    (batch,) = batches(data, 4, on_error=al.Skip())
    np.testing.assert_array_equal(batch["rooms"], np.array([4, 5]), strict=True)
    np.testing.assert_array_equal(batches(data, 4)[0]["rooms"], [NAN, 3, 4, 5], strict=True)


def test_processes_treat_gaps_as_threads_do(shards):
    data = with_warning(ParquetDataset, shards(GAPS), ["rooms"])
    for on_error in (None, al.Skip()):
        options = {"on_error": on_error, "num_workers": 1}
        expected = batches(data, 3, executor="thread", **options)
        assert repr(batches(data, 3, executor="process", **options)) == repr(expected)


def test_skip_keeps_a_stored_nan_and_names_a_null(shards):
    data = with_warning(ParquetDataset, shards({"x": [NAN, 1, 2, 3, None]}))
    with al.DataLoader(data, 5, on_error=al.Skip()) as loader:
        assert repr([batch["x"].tolist() for batch in loader]) == "[[nan, 1.0, 2.0, 3.0]]"
    with pytest.raises(al.LoaderError, match=r"'x' lacks a number in row 4 of .*0.parquet"):
        batches(data, 5, on_error=al.Skip(max_errors=0))


@pytest.mark.parametrize(
    ("column", "gap", "dtype"),
    [
        ([True] * 4 + [None], NAN, "f8"),
        (pa.array([1] * 4 + [None], pa.float32()), NAN, "f4"),
        ([[1, 2]] * 4 + [[3, None]], [3, NAN], "f8"),
        (pa.array([[1, 2]] * 4 + [[None, 3]], pa.list_(pa.int8(), 2)), [NAN, 3], "f8"),
    ],
)
def test_a_null_number_is_nan_until_it_is_filled(shards, column, gap, dtype):
    paths = shards({"x": column})
    data = with_warning(ParquetDataset, paths)
    np.testing.assert_array_equal(data[4]["x"], np.array(gap, dtype), strict=True)
    assert data[0]["x"].dtype == dtype
    (kept,) = batches(data, 5, on_error=al.Skip(), collate_fn=list)
    filled = ParquetDataset(paths, fill_null=0)
    assert repr(kept) == repr([filled[i] for i in range(4)])
    assert filled[4]["x"].tolist() == np.nan_to_num(gap).tolist()
    assert ParquetDataset(paths, fill_null={"x": None})[4]["x"] == pa.array(column)[4].as_py()


def test_empty_and_absent_lists_leave_integers_as_they_are(shards):
    data = ParquetDataset(shards({"ids": [[1], [], None]}, {"y": ["a"]}))
    assert [row["ids"] for row in read_all(data)] == [[1], [], None, None]
    assert data[0]["ids"].dtype == np.int64


def test_integers_that_a_float_would_round_are_refused(shards, tmp_path):
    column = [2**62 + 1] * 4 + [None]
    data = ParquetDataset(shards({"x": column}))
    assert data[0] == {"x": 2**62 + 1}
    with pytest.raises(al.LoaderError, match=r"'x' lacks a number in row 4 of .*fill_null"):
        data[4]
    data = with_warning(ParquetDataset, shards({"x": column}, write_statistics=False))
    with pytest.raises(al.LoaderError, match=r"'x' has missing values.*round.*fill_null"):
        data[0]


def test_a_null_that_no_footer_shows_never_changes_the_dtype(shards, monkeypatch):
    monkeypatch.setattr(parquet, "_SCAN_BYTES", 0)
    paths = shards({"i": [1, 2, 3, None], "f": [1.0, 2, 3, None]}, write_statistics=False)
    with pytest.raises(al.LoaderError, match="'i' lacks a number in row 3"):
        ParquetDataset(paths, ["i"])[3]
    data = ParquetDataset(paths, ["f"])
    assert np.isnan(with_warning(data.__getitem__, 3)["f"])


MOMENT = datetime.datetime(2024, 1, 31, 12)


@pytest.mark.parametrize(
    ("one", "other", "expected"),
    [
        (pa.array([1], pa.int32()), [2**40], [1, 2**40]),
        ([1], pa.array([0.5], pa.float32()), [1, 0.5]),
        ([None], ["a"], [None, "a"]),
        ([[]], [[1, 2]], [[], [1, 2]]),
        (pa.array(["a"]).dictionary_encode(), pa.array(["b"], pa.large_string()), ["a", "b"]),
        ([{"a": 1}], [{"b": "x", "a": 0.5}], [{"a": 1, "b": None}, {"a": 0.5, "b": "x"}]),
        (pa.array([MOMENT], pa.timestamp("ms")), [MOMENT], [MOMENT] * 2),
        (
            pa.array([MOMENT], pa.timestamp("ms", "Asia/Tokyo")),
            pa.array([MOMENT], pa.timestamp("us", "UTC")),
            [MOMENT] * 2,
        ),
    ],
)
def test_types_merge_where_nothing_is_lost(shards, one, other, expected):
    paths = shards({"x": one}, {"x": other})
    assert [row["x"] for row in read_all(ParquetDataset(paths))] == expected
    assert [row["x"] for row in read_all(ParquetDataset(paths[::-1]))] == expected[::-1]


def tensors(*shape):
    return pa.FixedShapeTensorArray.from_numpy_ndarray(np.zeros((1, *shape)))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ([1], ["a"]),
        ([2**60 + 1], [0.5]),
        (pa.array([2**63], pa.uint64()), [-1]),
        ([decimal.Decimal("0.1")], [0.5]),
        ([datetime.datetime(9999, 1, 1)], pa.array([1], pa.timestamp("ns"))),
        (tensors(2, 3), tensors(3, 2)),
    ],
)
def test_types_that_would_lose_something_are_refused(shards, one, other):
    with pytest.raises(al.LoaderError, match=r"Column 'x' is .* in '.*0.parquet'"):
        read_all(ParquetDataset(shards({"x": one}, {"x": other})))


def test_a_column_that_a_file_lacks_is_missing_there(shards):
    paths = shards({"x": [1]}, {"note": ["a"], "X": [2], "n": [7]})
    rows = [{"x": 1, "note": None, "n": NAN}, {"x": 2, "note": "a", "n": 7.0}]
    assert repr(list(map(plain, with_warning(ParquetDataset, paths)))) == repr(rows)
    assert read_all(ParquetDataset(paths, ["n"], fill_null=0)) == [{"n": 0}, {"n": 7}]
    with pytest.raises(al.LoaderError, match=r"no column 'y'\. It has 'x', 'note', 'n'"):
        ParquetDataset(paths, ["y"])


def test_the_index_of_pandas_stays_only_if_every_file_has_it(shards):
    frame = pd.DataFrame({"x": range(4)})
    paths = shards(frame.iloc[[3, 0, 1]], frame)
    assert read_all(ParquetDataset(paths)) == [{"x": x} for x in (3, 0, 1, 0, 1, 2, 3)]
    assert ParquetDataset(paths[:1] * 2)[3] == {"x": 3, "__index_level_0__": 3}


def test_a_named_index_that_pandas_stored_as_a_range_has_its_values(shards):
    frame = pd.DataFrame({"x": range(5)}, pd.RangeIndex(10, 20, 2, name="id"))
    paths = shards(frame.iloc[[3, 0, 1]], frame)
    assert [row["id"] for row in read_all(ParquetDataset(paths))] == [16, 10, 12, *frame.index]
    assert ParquetDataset(paths[1], ["id"])[4] == {"id": 18}
