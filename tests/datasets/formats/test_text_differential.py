"""Random CSV and JSON files must give the values that pandas and the `json` module give."""

import csv
import json
import math
import random

import numpy as np
import pandas as pd
import pytest

import asyncloader as al
from asyncloader.datasets import CSVDataset, JSONLDataset
from asyncloader.datasets._formats.tables import lines

pytestmark = pytest.mark.filterwarnings("ignore:Numbers are missing")

PIECES = ["a", "Zoë", "日本", "😀", ",", ";", '"', "\\", "\n", "x y", "[{", "}]", "\u2028"]
ODD_TEXTS = ["", " ", "null", "NaN", "12", "2024-01-31", "\t", "\0", "\ud83d", "\udc00"]


def integer(rng):
    return rng.randint(-(10 ** rng.randint(0, 14)), 10 ** rng.randint(0, 14))


def real(rng):
    return rng.uniform(-1, 1) * 10.0 ** rng.randint(-20, 20)


def truth(rng):
    return rng.random() < 0.5


def text(rng):
    return "w" + "".join(rng.choices(PIECES, k=rng.randint(0, 4)))


def number(rng):
    return rng.choice([integer, real])(rng)


def numbers(rng):
    return [number(rng) for _ in range(rng.randint(0, 3))]


def odd_text(rng):
    return rng.choice(ODD_TEXTS)


def anything(rng, depth=0):
    size = range(rng.randint(0, 3))
    match rng.randrange(6 if depth < 3 else 4):
        case 0:
            return rng.choice([None, 2**53 + 1, -(2**63), 2**64, 10**30])
        case 4:
            return [anything(rng, depth + 1) for _ in size]
        case 5:
            return {rng.choice("abc"): anything(rng, depth + 1) for _ in size}
    return rng.choice([number, truth, text, odd_text])(rng)


def random_rows(rng, makers):
    """Each column has a kind of value and a share of gaps. The first has none."""
    columns = {f"c{i}": (rng.choice(makers), rng.choice([0, 0, 0.3])) for i in range(4)}
    return [
        {"id": row}
        | {n: make(rng) for n, (make, gaps) in columns.items() if not row or rng.random() >= gaps}
        for row in range(rng.randint(2, 25))
    ]


def shards(rng, rows):
    cut = rng.randrange(len(rows))
    return [part for part in (rows[:cut], rows[cut:]) if part]


def assert_same(ours, expected):
    """Numbers in NumPy's types count by their value. Any other object must be the very same."""
    if isinstance(ours, np.generic) and expected is None:
        assert math.isnan(ours)
    elif isinstance(ours, np.ndarray):
        for item, other in zip(ours, expected, strict=True):
            assert_same(item, other)
    elif isinstance(ours, np.generic):
        assert ours.item() == expected
    else:
        assert ascii(ours) == ascii(expected)


@pytest.mark.parametrize("seed", range(40))
def test_json_files_give_the_values_of_json_loads(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(lines, "BLOCK_BYTES", rng.choice([16, 300, 1 << 20]))
    rows = random_rows(rng, [integer, number, truth, text, odd_text, numbers, anything, anything])
    paths = []
    for part in shards(rng, rows):
        paths.append(tmp_path / f"{len(paths)}.json")
        as_lines = "".join(json.dumps(row) + "\n" for row in part)
        paths[-1].write_text(rng.choice([as_lines, json.dumps(part), json.dumps(part, indent=1)]))
    with al.DataLoader(JSONLDataset(paths), 4, collate_fn=list) as loader:
        samples = [sample for batch in loader for sample in batch]
    for name in rows[0]:
        column = [sample[name] for sample in samples]
        for ours, row in zip(column, rows, strict=True):
            assert_same(ours, row.get(name))
        assert len({getattr(value, "dtype", None) for value in column if value is not None}) == 1


@pytest.mark.parametrize("seed", range(20))
def test_csv_files_give_the_values_and_dtypes_of_pandas(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(lines, "BLOCK_BYTES", rng.choice([200, 1 << 20]))
    frame = pd.DataFrame(random_rows(rng, [integer, real, truth, text]), dtype=object)
    path, separator = tmp_path / "t.csv", rng.choice(",;\t|")
    frame.to_csv(
        path,
        sep=separator,
        index=False,
        na_rep=rng.choice(["", "NA", "null", "#N/A"]),
        quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC, csv.QUOTE_ALL]),
        lineterminator=rng.choice(["\n", "\r\n"]),
    )
    expected = pd.read_csv(path, sep=separator)
    data = CSVDataset(path, null_values=["", "NA", "null", "#N/A"])
    for name, ours in data.get_batch(range(len(expected))).items():
        if expected[name].dtype.kind in "bif":
            assert ours.dtype == expected[name].dtype
            # The floats of older versions of pandas are off in the last digits.
            np.testing.assert_allclose(ours, expected[name], rtol=1e-9)
        for value, other in zip(ours, frame[name], strict=True):
            assert_same(value, None if pd.isna(other) else other)
    assert len(data) == len(expected)
