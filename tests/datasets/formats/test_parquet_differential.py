"""Random tables in random shards load as pyarrow joins them and as pandas fills their gaps."""

import datetime
import decimal
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import asyncloader as al
from tests.datasets.support import plain

pytestmark = pytest.mark.filterwarnings("ignore:Numbers are missing")


def number(rng):
    return rng.randrange(100)


def text(rng):
    return rng.choice(["", "NA", "é\n", "a\0b", "007"])


def moment(rng):
    return datetime.datetime(rng.randrange(1700, 2200), 2, 28, second=rng.randrange(60))


def some(make, most):
    return lambda rng: [make(rng) for _ in range(rng.randrange(most + 1))]


# Each is a way to draw a value, and the types that different shards may store it as.
FAMILIES = {
    "whole": (number, [pa.int8(), pa.uint8(), pa.int32(), pa.uint32(), pa.int64()]),
    "real": (number, [pa.int16(), pa.float32(), pa.float64()]),
    "flag": (lambda rng: rng.random() < 0.5, [pa.bool_()]),
    "text": (text, [pa.string(), pa.large_string()]),
    "bytes": (lambda rng: rng.randbytes(2), [pa.binary(), pa.large_binary(), pa.binary(2)]),
    "moment": (moment, [pa.timestamp(unit) for unit in ("ms", "us", "ns")]),
    "zoned": (moment, [pa.timestamp(unit, "Asia/Tokyo") for unit in ("ms", "us")]),
    "day": (lambda rng: moment(rng).date(), [pa.date32()]),
    "span": (lambda rng: datetime.timedelta(number(rng)), [pa.duration("s"), pa.duration("us")]),
    "money": (
        lambda rng: decimal.Decimal(number(rng)) / 10,
        [pa.decimal128(n, n - 2) for n in (3, 9)],
    ),
    "ids": (some(number, 3), [pa.list_(pa.int16()), pa.large_list(pa.int64())]),
    "grid": (some(some(number, 2), 2), [pa.list_(pa.list_(pa.float32()))]),
    "words": (some(text, 2), [pa.list_(pa.string()), pa.list_(pa.large_string())]),
    "record": (
        lambda rng: {"n": number(rng), "t": text(rng)},
        [pa.struct({"n": kind, "t": pa.string()}) for kind in (pa.int8(), pa.float64())],
    ),
    "map": (lambda rng: [("k", number(rng))], [pa.map_(pa.string(), pa.int32())]),
}


def random_shard(rng, holes):
    rows, columns = rng.choice([1, 2, 9, 30]), {}
    for name in rng.sample(list(holes), len(holes)):
        draw, kinds = FAMILIES[name]
        values = [None if rng.random() < holes[name] else draw(rng) for _ in range(rows)]
        if rng.random() >= holes[name] or not columns:
            columns[name] = pa.array(values, rng.choice(kinds))
    return pa.table(columns)


@pytest.mark.parametrize("seed", range(40))
def test_shards_load_as_the_references_read_them(tmp_path, seed):
    rng = random.Random(seed)
    holes = {name: rng.choice([0, 0, 0.05, 0.3]) for name in rng.sample(list(FAMILIES), 6)}
    paths = [tmp_path / f"part-{n}.parquet" for n in range(rng.randint(1, 4))]
    for path in paths:
        pq.write_table(
            random_shard(rng, holes),
            path,
            row_group_size=rng.choice([1, 4, 100]),
            write_statistics=rng.random() < 0.7,
            use_dictionary=rng.random() < 0.5,
            data_page_version=rng.choice(["1.0", "2.0"]),
            compression=rng.choice(["none", "snappy", "zstd"]),
        )
    table = pa.concat_tables(map(pq.read_table, paths), promote_options="permissive")
    frame, data = table.to_pandas(date_as_object=False), al.datasets.open(tmp_path)
    with al.DataLoader(data, rng.randint(1, 20), collate_fn=list) as loader:
        samples = [sample for batch in loader for sample in batch]
    assert list(samples[0]) == table.column_names
    for name in table.column_names:
        got = [sample[name] for sample in samples]
        if name not in ("whole", "real", "flag", "moment", "zoned", "day", "span"):
            assert list(map(plain, got)) == table[name].to_pylist(), name
            continue
        expected = frame[name].dt.tz_convert(None) if name == "zoned" else frame[name]
        expected = expected.to_numpy("M8[D]" if name == "day" else None)
        if expected.dtype == object:  # pandas keeps None among booleans.
            expected = expected.astype(float)
        assert {value.dtype for value in got} == {expected.dtype}, name
        np.testing.assert_array_equal(got, expected, name)
