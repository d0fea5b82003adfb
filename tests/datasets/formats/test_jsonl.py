import gzip
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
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
INDENTED = json.dumps(ROWS, indent=2, ensure_ascii=False)
DEEP = "[" * 10**5 + "]" * 10**5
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
        (json.dumps(ROWS), {}),
        ("\ufeff\n" + INDENTED.replace("\n", "\r\n"), {}),
        (gzip.compress(INDENTED.encode()), {}),
        (INDENTED.encode("utf-16"), {"encoding": "utf-16"}),
        ("\n".join(json.dumps(row, indent=2) for row in ROWS), {}),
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
        ('{"x": 2},{"x": 3}', "not a JSON object"),
        ('[{"x": 2}]', "another kind of value"),
        ("null", "not a JSON object"),
        ("// note", "comments"),
        pytest.param(f'{{"x": {DEEP}}}', "30 levels", id="deep"),
        pytest.param('{"x":' * 10**5, "30 levels", id="deep and cut short"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(save, any_blocks, line, cause):
    path = save(GOOD + line + "\n" + GOOD)
    with pytest.raises(al.LoaderError) as caught:
        JSONLDataset(path)
    assert f"line 3 of {str(path)!r}" in str(caught.value)
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[\n{"x": 1},\n]', "line 3 of .*Expecting value.*trailing commas"),
        ('[\n{"x": 1}\n{"x": 2}]', "line 3 of .*Expecting ','"),
        ('[\n{"x": 1},\n{"x": 2}', "line 3 of .*at its end"),
        ('[\n{"x": 1},\n{"x": "cut', "line 3 of .*Unterminated string"),
        ('[{"x": 1}]\n\n[{"x": 2}]', "line 3 of .*follows the array"),
        ('[{"x": 1}, 5]', "object 2 of .*another kind of value"),
        ("[]", "no object"),
        pytest.param(DEEP, "30 levels", id="deep array"),
        pytest.param(f'{{"x": {DEEP}}}', "30 levels", id="deep object"),
    ],
)
def test_a_bad_json_file_is_named_with_its_cause(save, any_blocks, text, message):
    with pytest.raises(al.errors.DataError, match=message):
        JSONLDataset(save(text, "t.json"))


def test_a_value_that_never_ends_is_refused_at_the_limit(save, monkeypatch):
    monkeypatch.setattr(lines, "BLOCK_BYTES", 1024)
    monkeypatch.setattr(lines, "MAX_ROW_BYTES", 1 << 20)
    with pytest.raises(al.errors.DataError, match="longer than 1 MiB"):
        JSONLDataset(save('[{"x": "' + "a" * (2 << 20)))


@pytest.mark.parametrize(
    "values",
    [
        [4, "four", None, 4.0, True],
        [1, True],
        [2**64 - 1, 1],
        [2**60 + 1, 0.5],
        ["ok", "cut \ud83d"],
        ["\udc00", "ok"],
        [[{"role": "user"}, {"args": {"day": "2024-01-31"}}], [{"args": {"n": 2}}]],
        [{"a": 1}, {"a": 1.5, "b": None}, {}],
        [[[1, 2], [3]], [[0.5]]],
        [[1], 2, ["a", None]],
        [[], [None]],
    ],
    ids=ascii,
)
def test_mixed_and_nested_values_are_those_of_json_loads(save, any_blocks, values):
    data = JSONLDataset(save("\n".join(json.dumps({"v": value}) for value in values)))
    with al.DataLoader(data, 2, collate_fn=list) as loader:
        assert ascii([row["v"] for batch in loader for row in batch]) == ascii(values)


@pytest.mark.parametrize("other", [0, [1, 2], {"a": 1}], ids=str)
def test_a_mixed_key_is_a_list_in_every_batch(save, other):
    text = "\n".join(json.dumps({"v": value, "other": other}) for value in [1, 2, "a", 4])
    with al.DataLoader(JSONLDataset(save(text)), 2) as loader:
        assert repr([batch["v"] for batch in loader]) == repr([[1, 2], ["a", 4]])


def test_objects_are_batched_alike_whichever_rows_meet(save, any_blocks):
    objects = [{"n": 1, "v": [[1]]}, {"n": 2.5, "v": [[0.5]], "t": "a", "k": 3}]
    data = JSONLDataset(save("\n".join(json.dumps({"m": m, "chat": [m]}) for m in objects)))
    with al.DataLoader(data, 1) as loader:
        first, second = loader
    assert repr(first["m"]) == repr(
        {"n": np.ones(1), "v": np.ones((1, 1, 1)), "t": [None], "k": [None]}
    )
    assert plain(second["m"]) == {"n": [2.5], "v": [[[0.5]]], "t": ["a"], "k": [3]}
    assert first["chat"] + second["chat"] == [[m] for m in objects]


@pytest.mark.parametrize(
    "load",
    [
        lambda data: al.DataLoader(data, 2, transform=dict),
        lambda data: al.DataLoader(data, 2, collate_fn=al.collate.Pad()),
        lambda data: al.DataLoader(data.map(dict)[:1] + data[1:], 2),
    ],
    ids=["transform", "Pad", "views"],
)
def test_objects_with_different_keys_are_collated_sample_by_sample_too(save, load):
    data = JSONLDataset(save('{"m": {"a": "p", "n": {}}}\n{"m": {"b": "q", "n": {"c": "r"}}}'))
    with load(data) as loader:
        assert list(loader) == [
            {"m": {"a": ["p", None], "b": [None, "q"], "n": {"c": [None, "r"]}}}
        ]


def test_objects_with_different_keys_are_collated_inside_a_tuple(save):
    data = JSONLDataset(save('{"m": {"a": "p"}}\n{"m": {}}'))
    with al.DataLoader(data, 2, transform=lambda row: (row["m"], "x")) as loader:
        assert list(loader) == [({"a": ["p", None]}, ["x", "x"])]


def test_lists_of_unequal_length_beside_a_mixed_key_need_padding(save):
    data = JSONLDataset(save('{"ids": [1], "v": "a"}\n{"ids": [2, 3], "v": null}\n{"v": 1}'))
    with (
        al.DataLoader(data, 2) as loader,
        pytest.raises(al.errors.CollateError, match=r"'ids'.*Pad"),
    ):
        next(iter(loader))
    with al.DataLoader(data, 2, collate_fn=al.collate.Pad()) as loader:
        assert next(iter(loader))["ids"].tolist() == [[1, 0], [2, 3]]


def test_changing_a_nested_value_does_not_change_the_dataset(save):
    data = JSONLDataset(save('{"m": {"a": ["x"]}}\n{"m": null}'), fill_null={"m": {}})
    data[0]["m"]["a"].clear()
    assert list(data) == [{"m": {"a": ["x"]}}, {"m": {}}]


def test_objects_with_keys_of_their_own_take_no_room_for_the_others(save):
    rows = [{"counts": {f"word {i}": i}} for i in range(3000)]
    path, pool = save("\n".join(map(json.dumps, rows))), pa.default_memory_pool()
    before = pool.total_bytes_allocated()
    assert list(JSONLDataset(path)) == rows
    assert pool.total_bytes_allocated() - before < 10 << 20


def test_rows_with_keys_of_their_own_open_without_a_cell_for_each_key(save):
    rows = [{"id": f"x{i}", f"k{i}": "a"} for i in range(2000)]
    path, pool = save("".join(json.dumps(row) + "\n" for row in rows)), pa.default_memory_pool()
    before = pool.total_bytes_allocated()
    every, some = JSONLDataset(path), JSONLDataset(path, ["id", "k3"])
    assert pool.total_bytes_allocated() - before < 1 << 20
    assert [some[i] for i in (2, 3)] == [{"id": "x2", "k3": None}, {"id": "x3", "k3": "a"}]
    # These are the sizes that Arrow's columns give. A block shuffle's order depends on them.
    assert (every.blocks.nbytes, some.blocks.nbytes) == (272_646_890, 281_141)


@pytest.mark.parametrize("orient", ["records", "columns", "index", "split", "table", "values"])
@pytest.mark.parametrize("indent", [0, 2])
def test_a_data_frame_loads_in_every_orientation(save, orient, indent):
    frame = pd.DataFrame({"x": [3, 1, 2], "t": ["a/b", "é", None]}, index=[7, 0, 4])
    options = {"index": False} if orient == "table" else {}
    path = save(frame.to_json(orient=orient, indent=indent, **options), "t.json")
    names = ["0", "1"] if orient == "values" else ["x", "t"]
    rows = [(3, "a/b"), (1, "é"), (2, None)]
    assert read_all(al.datasets.open(path)) == [dict(zip(names, r, strict=True)) for r in rows]


def test_a_frame_keeps_an_index_that_is_not_row_numbers(save):
    path = save(pd.DataFrame({"x": [3]}, index=["a"]).to_json(orient="split"), "t.json")
    assert read_all(JSONLDataset(path)) == [{"": "a", "x": 3}]


def test_any_other_single_object_is_one_sample(save):
    paths = [save('{"a": {"p": 1}, "b": {"p": 2}}', name) for name in ("t.json", "u.json")]
    with pytest.warns(UserWarning, match="one sample.*orient='records'"):
        assert list(JSONLDataset(paths[0])) == [{"a": {"p": 1}, "b": {"p": 2}}]
    assert len(JSONLDataset(paths)) == 2


@pytest.mark.parametrize("name", ["a.json", "a.JSON.gz"])
def test_open_finds_an_array_unless_it_lies_beside_other_data(save, tmp_path, name):
    path = save(gzip.compress(INDENTED.encode()) if "gz" in name else INDENTED, name)
    save('{"rows": 2}', "dataset_info.json")
    assert read_all(al.datasets.open(path)) == read_all(al.datasets.open(tmp_path)) == ROWS
    save("y\n5\n", "b.csv")
    assert read_all(al.datasets.open(tmp_path)) == [{"y": 5}]


def test_open_finds_the_shards_of_one_line_or_none(save, tmp_path):
    for number, text in enumerate(["", GOOD * 2, '{"x": 2}\n']):
        save(text, f"part-{number}.json")
    assert read_all(al.datasets.open(tmp_path)) == [{"x": 1}, {"x": 1}, {"x": 2}]


def test_a_key_that_appears_late_is_missing_before(save, any_blocks):
    path = save('{"t": "x"}\n' * 3 + '{"t": "y", "score": 2}\n{"u": "z"}')
    with pytest.warns(UserWarning, match="'score'.*fill_null"):
        data = JSONLDataset(path)
    batch = data.get_batch([0, 3, 4])
    assert (batch["t"], batch["u"]) == (["x", "y", None], [None, None, "z"])
    assert repr(batch["score"]) == repr(np.array([np.nan, 2, np.nan]))


@pytest.mark.parametrize("make", [JSONLDataset, al.datasets.open])
def test_empty_files_add_no_rows(save, make):
    paths = [save("", "a.jsonl"), save(GOOD), save(gzip.compress(b""), "u.jsonl.gz")]
    assert read_all(make(paths)) == [{"x": 1}]
    with pytest.raises(ValueError, match=r"a.jsonl' is empty"):
        make(paths[:1])


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ("1 300", "uint8"),
        ("1 -1", "uint8"),
        ("1 true", "int32"),
        ("1 1e50", "float32"),
        ('1 "2"', "float32"),
        ('"a" 2', str),
        ("[1] 2", "int32"),
    ],
)
def test_a_value_outside_its_stated_type_is_refused(save, any_blocks, values, kind):
    path = save("".join(f'{{"x": {value}}}\n' for value in values.split()))
    with pytest.raises(al.errors.DataError, match=r"'x' has .* in line 2 of"):
        JSONLDataset(path, types={"x": kind})


def test_types_are_settled_over_the_whole_file(save, monkeypatch):
    monkeypatch.setattr(lines, "BLOCK_BYTES", 4096)
    path = save(
        '{"t": null, "x": 1, "v": []}\n' * 10_000 + '{"t": "a", "x": 1.5, "v": [2], "k": ""}'
    )
    data = JSONLDataset(path)
    assert repr(plain(data[0])) == repr({"t": None, "x": 1.0, "v": [], "k": None})
    assert plain(data[-1]) == {"t": "a", "x": 1.5, "v": [2], "k": ""}
    with pytest.raises(ValueError, match=r"1\.5 in line 10001 of"):
        JSONLDataset(path, types={"x": "int32"})


def test_long_integers_with_a_gap_need_a_fill(save):
    path = save(f'{{"a": {2**60 + 1}}}\n{{}}')
    with pytest.raises(ValueError, match=r"'a' of .*t.jsonl' .*round.*fill_null"):
        JSONLDataset(path)
    assert read_all(JSONLDataset(path, fill_null=0)) == [{"a": 2**60 + 1}, {"a": 0}]


@pytest.mark.parametrize("text", ['{"\\udc00": 1}', '{"\\ud83d": 1}', '{"m": {"\\udc00": 1}}'])
def test_a_key_may_be_half_of_a_surrogate_pair(save, text):
    assert list(JSONLDataset(save(text))) == [json.loads(text)]


def test_an_object_in_a_json_file_may_break_its_lines_anywhere(save):
    assert (
        list(JSONLDataset(save('{"x": 1,\n "t": "a"}\n' * 2, "t.json"))) == [{"x": 1, "t": "a"}] * 2
    )


@pytest.mark.parametrize(
    ("row", "sizes", "nbytes"),
    [
        ({"t": "2024-01-02", "m": {"a": [1]}}, [27, 27, 16], 10360),
        ({"t": "abc", "x": np.nan}, [43, 27], 5530),
    ],
)
def test_what_a_block_shuffle_depends_on_is_as_released(save, monkeypatch, row, sizes, nbytes):
    monkeypatch.setattr(lines, "BLOCK_BYTES", 1000)
    blocks = JSONLDataset(save((json.dumps(row) + "\n") * 70))._al_blocks
    assert (np.diff(blocks.bounds).tolist(), blocks.nbytes) == (sizes, nbytes)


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


def test_files_may_have_different_keys(save):
    paths = [save(GOOD), save('{"x": 2.5, "y": "b"}', "u.jsonl")]
    assert repr(read_all(JSONLDataset(paths))) == repr(
        [{"x": 1.0, "y": None}, {"x": 2.5, "y": "b"}]
    )
    assert read_all(JSONLDataset(paths, ["y"])) == [{"y": None}, {"y": "b"}]
    with pytest.raises(ValueError, match=r"t.jsonl' has no column 'z'. It has 'x', 'y'"):
        JSONLDataset(paths, ["z"])


def test_threads_read_different_lines_at_once(save, monkeypatch):
    monkeypatch.setattr(lines, "BLOCK_BYTES", 256)
    rows = [{"x": i, "t": str(i)} for i in range(1000)]
    data = JSONLDataset(save("\n".join(map(json.dumps, rows))))
    order = np.random.default_rng(0).permutation(1000)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(data.__getitem__, order)) == [rows[i] for i in order]
