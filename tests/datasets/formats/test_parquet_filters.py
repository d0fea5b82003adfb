import datetime
import pickle
import random

import numpy as np
import pytest

import asyncloader as al
from asyncloader.datasets import ParquetDataset
from asyncloader.errors import DataError, OptionError, StateError

pa = pytest.importorskip("pyarrow")
pc = pytest.importorskip("pyarrow.compute")
pq = pytest.importorskip("pyarrow.parquet")

VALUES = {
    "n": [-5, 0, 1, 2, 2**40],
    "u": [0, 1, 2**31, 2**32 - 1],
    "x": [-1.5, 0.5, 2.0, float("inf"), float("nan")],
    "s": ["", "a", "n", "é"],
    "the kind": ["cat", "dog"],
    "b": [False, True],
    "day": [datetime.date(2024, 1, day) for day in (1, 2, 3)],
}
TYPES = {"n": "int64", "u": "uint32", "x": "float32", "s": "string", "b": "bool", "day": "date32"}
FOLDERS = {"year": [2023, 2024, 2025], "city": ["Oslo", "Rome"]}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """A folder whose row groups each draw from few values, and all its rows."""
    root, rng, first = tmp_path_factory.mktemp("table"), random.Random(0), 0
    for year, city in [(2023, "Oslo"), (2024, "Oslo"), (2024, "Rome"), (2025, None)]:
        columns = {"id": pa.array(range(first, first := first + 32))}
        for name, values in VALUES.items():
            pools = [rng.sample([*values, None], rng.randint(1, 2)) for _ in range(8)]
            drawn = [rng.choice(pool) for pool in pools for _ in range(4)]
            column = pa.array(drawn, TYPES.get(name, "string"))
            columns[name] = column if name in TYPES else column.dictionary_encode()
        folder = root / f"year={year}" / f"city={city or '__HIVE_DEFAULT_PARTITION__'}"
        folder.mkdir(parents=True)
        pq.write_table(pa.table(columns), folder / "a.parquet", 4, write_statistics=year != 2023)
    return root, pq.read_table(
        root, partitioning=pytest.importorskip("pyarrow.dataset").partitioning(flavor="hive")
    )


def random_tuple(rng):
    name, values = rng.choice([*VALUES.items(), *FOLDERS.items()])
    operator = rng.choice(["=", "==", "!=", "<", "<=", ">", ">=", "in", "not in"])
    values = [value for value in values if value == value]
    return name, operator, rng.sample(values, 2) if "in" in operator else rng.choice(values)


def random_expression(rng, depth=2):
    choice = rng.randrange(7 if depth else 3)
    if choice < 2:
        return pq.filters_to_expression([random_tuple(rng)])
    if choice == 2:
        others = [pc.field("x").is_nan(), pc.field("n") + 1 > pc.field("id"), pc.scalar(True)]
        return rng.choice([*others, pc.field(random_tuple(rng)[0]).is_null()])
    one, other = (random_expression(rng, depth - 1) for _ in range(2))
    return [~one, one & other, one | other, ~(one & other)][choice - 3]


def ids(dataset):
    return dataset.get_batch(range(len(dataset)))["id"].tolist() if len(dataset) else []


def compare(table, seeds):
    root, whole = table
    for seed in seeds:
        rng = random.Random(seed)
        ors = [[random_tuple(rng) for _ in range(rng.randint(1, 2))] for _ in range(2)]
        filters = rng.choice([ors, ors[0], random_expression(rng), random_expression(rng)])
        # pyarrow's own reader trusts statistics, which leave NaN out, so filter in memory.
        expected = whole.filter(pq.filters_to_expression(filters)).sort_by("id")
        dataset = ParquetDataset(root, ["id", "s", "city"], filters=filters)
        assert ids(dataset) == expected["id"].to_pylist(), (seed, filters)
        if len(dataset):
            batch = dataset.get_batch(range(len(dataset)))
            assert [batch["s"], batch["city"]] == [expected[n].to_pylist() for n in ("s", "city")]


def test_random_filters_keep_the_rows_that_pyarrow_keeps(table):
    compare(table, range(60))


def test_row_groups_are_read_only_where_statistics_leave_doubt(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"id": range(40), "x": np.arange(40.0)}), path, 10)
    data, metadata = bytearray(path.read_bytes()), pq.read_metadata(path)
    for group, column in [(0, 0), (0, 1), (1, 0), (1, 1), (3, 1)]:
        chunk = metadata.row_group(group).column(column)
        data[chunk.dictionary_page_offset : chunk.dictionary_page_offset + 20] = b"\xff" * 20
    path.write_bytes(data)
    assert ids(ParquetDataset(path, ["id"], filters=[("id", ">=", 25)])) == list(range(25, 40))
    assert ids(ParquetDataset(path, ["id"], filters=[("x", "=", 25.0)])) == [25]
    with pytest.raises(DataError, match=r"starts at row 10 of .*a\.parquet"):
        ParquetDataset(path, filters=[("id", ">=", 15)])


def test_nulls_that_are_filtered_out_leave_integers_alone(tmp_path, server):
    pq.write_table(pa.table({"id": [1, None, 3, None, 5], "k": [0, 1, 0, 1, 1]}), tmp_path / "a", 2)
    server.files["a"] = (tmp_path / "a").read_bytes()
    for filters, expected in [(pc.field("id").is_valid(), [1, 3, 5]), ([("k", "=", 0)], [1, 3])]:
        dataset = pickle.loads(pickle.dumps(ParquetDataset(f"{server.url}/a", filters=filters)))
        assert (ids(dataset), dataset.schema["id"].dtype) == (expected, "int64")
    with pytest.warns(UserWarning, match="missing in the column 'id'"):
        dataset = ParquetDataset(tmp_path / "a", filters=[("k", "=", 1)])
    with al.DataLoader(dataset, 3, on_error=al.Skip()) as loader:
        assert [batch["id"].tolist() for batch in loader] == [[5]]
        assert "row 3 of" in loader.stats().skipped[1].error


def test_a_field_of_a_struct_and_a_folder_that_was_spelled_out(tmp_path):
    (folder := tmp_path / "year=1").mkdir()
    pq.write_table(pa.table({"id": [0, 1], "m": [{"v": 1.0}, {"v": np.nan}]}), folder / "a.parquet")
    dataset = ParquetDataset(folder, filters=(pc.field("m", "v") != 1) & (pc.field("year") == 1))
    assert (ids(dataset), list(dataset[0])) == ([1], ["id", "m"])


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        *((bad, "must be a pyarrow expression") for bad in ([], "n > 1", ("n", ">", 1), 3)),
        ([("n", "~", 1)], "not a valid operator"),
        ([("nope", "=", 1)], "whose columns are 'id', 'n'.*nope"),
        ([("s", ">", 1)], "cannot be applied"),
        (pc.field("n") + 1, "not true or false"),
        (pc.field(0) > 1, "by name"),
    ],
    ids=str,
)
def test_bad_filters_are_refused(table, filters, message):
    with pytest.raises(OptionError, match=message):
        ParquetDataset(table[0], ["id"], filters=filters)


@pytest.mark.parametrize("view", [lambda d: d, lambda d: d.map(dict)[:9] + d])
def test_a_state_refuses_filters_that_keep_other_rows(table, view):
    def loader(filters):
        return al.DataLoader(view(ParquetDataset(table[0], ["id"], filters=filters)), 4)

    state = loader([("id", "<", 32)]).state_dict()
    loader([("year", "=", 2023)]).load_state_dict(state)
    with pytest.raises(StateError, match="filters"):
        loader([("year", "=", 2025)]).load_state_dict(state)
