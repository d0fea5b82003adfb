import gzip
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import asyncloader as al
from asyncloader.datasets import JSONLDataset
from asyncloader.datasets._formats.tables import lines
from tests.datasets.support import plain, read_all

ROWS = [
    {"x": 1, "t": "2024-01-15", "ids": [1, 2], "m": {"a": ["2024-01-15"]}},
    {"x": 2, "t": 'null \u2028 "[{\\', "ids": [], "m": {"a": []}},
]
CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
GOOD = '{"x": 1}\n\n'


@pytest.fixture
def save(tmp_path):
    def save(content, name="t.jsonl"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


@pytest.fixture(params=[1 << 20, 8], ids=["one block", "a block a line"])
def any_blocks(request, monkeypatch):
    monkeypatch.setattr(lines, "BLOCK_BYTES", request.param)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (CLEAN, {}),
        (CLEAN[:-1], {}),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), {}),
        (CLEAN.replace("\n", "\r"), {}),
        (CLEAN.replace("\n", " \n\n \t\n"), {}),
        (gzip.compress(CLEAN.encode()), {}),
        (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
    ],
)
def test_files_as_people_save_them_give_the_same_rows(save, any_blocks, content, options):
    data = JSONLDataset(save(content), **options)
    assert read_all(data) == read_all(pickle.loads(pickle.dumps(data))) == ROWS


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"x": 2', "not a JSON object"),
        ('{"x": "2', "not a JSON object"),
        ('{"x": 2,}', "not a JSON object"),
        ('{"x":\n2}', "not a JSON object"),
        ('{"x": 2}{"x": 3}', "not a JSON object"),
        ('[{"x": 2}]', "no array"),
        ("null", "not a JSON object"),
        ("// note", "comments"),
        ('{"x": "n/a"}', "changed from number to string"),
        (f'{{"x": {2**64 - 1}}}', "'uint64'"),
        (f'{{"x": {2**60 + 1}}}\n{{"x": 0.5}}', "rounded"),
        pytest.param('{"x":' + "[" * 10**5 + "]" * 10**5 + "}", "30 levels", id="deep"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(save, any_blocks, line, cause):
    path = save(GOOD + line + "\n" + GOOD)
    with pytest.raises(al.LoaderError) as caught:
        JSONLDataset(path)
    assert f"line 3 of {str(path)!r}" in str(caught.value)
    assert cause in str(caught.value)


def test_types_are_settled_over_the_whole_file(save, monkeypatch):
    monkeypatch.setattr(lines, "BLOCK_BYTES", 4096)
    path = save(
        '{"t": null, "x": 1, "v": []}\n' * 10_000 + '{"t": "a", "x": 1.5, "v": [2], "k": ""}'
    )
    data = JSONLDataset(path)
    assert repr(plain(data[0])) == repr({"t": None, "x": 1.0, "v": [], "k": None})
    assert plain(data[-1]) == {"t": "a", "x": 1.5, "v": [2], "k": ""}
    with pytest.raises(ValueError, match=r"line 10001 of .*1\.5"):
        JSONLDataset(path, types={"x": "int32"})


def test_types_can_be_stated(save):
    path = save(f'{{"h": {2**64 - 1}, "v": [1, 2]}}')
    row = JSONLDataset(path, types={"h": "uint64", "v": "float32"})[0]
    assert repr(row) == repr({"h": np.uint64(2**64 - 1), "v": np.array([1, 2], "f4")})


def test_a_null_in_a_list_of_numbers_is_nan_until_it_is_filled(save, any_blocks):
    path = save('{"v": [null, null]}\n{"v": [null, 2]}\n{"v": null}\n')
    with pytest.warns(UserWarning, match="'v'.*fill_null"):
        np.testing.assert_array_equal(JSONLDataset(path)[1]["v"], [np.nan, 2])
    assert read_all(JSONLDataset(path, fill_null=0)) == [{"v": [0, 0]}, {"v": [0, 2]}, {"v": None}]


def test_nan_and_infinity_are_read_as_python_writes_them(save, any_blocks):
    rows = [{"x": 1.0, "t": "NaN"}, {"x": np.nan, "t": "a"}, {"x": -np.inf, "t": "b"}]
    data = JSONLDataset(save("\n".join(map(json.dumps, rows))), types={"x": "float32"})
    assert repr([plain(row) for row in data]) == repr(rows)


def test_the_last_of_a_repeated_key_counts_as_in_python(save):
    assert JSONLDataset(save('{"x": 1, "x": 2}'))[0] == {"x": 2}


def test_keys_that_are_not_chosen_may_hold_anything(save, any_blocks):
    path = save('{"x": 1, "junk": 1}\n{"junk": ["a", 1], "x": 2}\n{"junk": {}}\n')
    assert read_all(JSONLDataset(path, ["x"], fill_null=0)) == [{"x": 1}, {"x": 2}, {"x": 0}]


def test_files_must_agree(save):
    paths = [save(GOOD), save('{"x": 2, "y": 3}', "u.jsonl")]
    with pytest.raises(ValueError, match=r"u.jsonl' differ in the columns 'y'"):
        JSONLDataset(paths)
    with pytest.raises(ValueError, match=r"t.jsonl' has no column 'y'"):
        JSONLDataset(paths, ["y"])
    assert read_all(JSONLDataset(paths, ["x"])) == [{"x": 1}, {"x": 2}]


def test_threads_read_different_lines_at_once(save, monkeypatch):
    monkeypatch.setattr(lines, "BLOCK_BYTES", 256)
    rows = [{"x": i, "t": str(i)} for i in range(1000)]
    data = JSONLDataset(save("\n".join(map(json.dumps, rows))))
    order = np.random.default_rng(0).permutation(1000)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(data.__getitem__, order)) == [rows[i] for i in order]
