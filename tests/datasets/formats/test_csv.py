import csv
import datetime
import errno
import gzip
import io
import os
import pickle
import tempfile
import zipfile

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import asyncloader as al
from asyncloader.datasets import CSVDataset, ParquetDataset
from asyncloader.datasets._formats.tables import lines
from tests.datasets.support import plain, read_all

CLEAN = "id,name,price,ok,day\n1,Zoë,1234.5,true,2024-01-15\n2,Bo,-0.25,false,2024-02-03\n"
ROWS = [
    {"id": 1, "name": "Zoë", "price": 1234.5, "ok": True, "day": datetime.date(2024, 1, 15)},
    {"id": 2, "name": "Bo", "price": -0.25, "ok": False, "day": datetime.date(2024, 2, 3)},
]
SEMICOLONS = CLEAN.replace(",", ";")


def dated(first, second):
    return CLEAN.replace("2024-01-15", first).replace("2024-02-03", second)


@pytest.fixture
def save(tmp_path):
    def save(content, name="t.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(lines, "BLOCK_BYTES", 4096)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (CLEAN, {}),
        (CLEAN[:-1], {}),
        ("\ufeff" + CLEAN, {}),
        (CLEAN.replace("\n", "\r\n"), {}),
        (CLEAN.replace("\n", "\r"), {}),
        ("\n" + CLEAN.replace("\n", "\n\n  \n,,,,\n"), {}),
        (CLEAN.replace("\n", ",\n"), {}),
        (CLEAN.replace("15\n", "15,\n").replace("03\n", "03,\n"), {}),
        (CLEAN.replace("Bo", '"Bo"').replace(",", " , "), {}),
        (CLEAN.replace(",", "\t"), {}),
        (SEMICOLONS, {}),
        ("sep=;\r\n" + SEMICOLONS, {}),
        (SEMICOLONS.replace(".", ","), {}),
        (SEMICOLONS.replace(".", ",").replace("1234", "1.234"), {}),
        (CLEAN.replace("1234.5", '"1,234.5"').replace("-0.", "\u22120."), {}),
        (CLEAN.replace("id,name", "ID,Name ").replace("true", "TRUE"), {}),
        (dated("15/01/2024", "03/02/2024"), {}),
        (dated("1/15/2024", "2/3/2024"), {}),
        (dated("15.01.2024", "03.02.2024"), {}),
        (dated("15 Jan 2024", "3 Feb 2024"), {}),
        (dated("20240115", "20240203"), {"date_format": "%Y%m%d"}),
        (gzip.compress(CLEAN.encode()), {}),
        (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
        (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
        ('A "title\n\n' + CLEAN, {"skip_lines": 2}),
        (CLEAN.split("\n", 1)[1], {"names": list(ROWS[0])}),
        (CLEAN.replace(",", " "), {"separator": " "}),
    ],
)
def test_files_as_people_save_them_give_the_same_rows(save, content, options):
    data = CSVDataset(save(content), list(ROWS[0]), **options)
    assert repr(read_all(data)) == repr(ROWS)
    assert read_all(pickle.loads(pickle.dumps(data))) == ROWS


@pytest.mark.parametrize(
    ("content", "line", "cause"),
    [
        ("Prices\n\n" + CLEAN, 1, "skip_lines=2"),
        ("Prices,,,,\n" + CLEAN, 1, "skip_lines=1"),
        ("1,2.5\n3,4.5\n", 1, "names="),
        (CLEAN.encode("utf-16"), 1, "encoding="),
        ("a,b\n1,2\n".encode("utf-16-le"), 1, "encoding="),
        (CLEAN.encode("cp1252"), 2, "encoding="),
        (dated("01/02/2024", "03/02/2024"), 2, "date_format='%m/%d/%Y'"),
        ("a;b\n1;1,234\n", 2, "decimal="),
        ("a;b\n1;1.234\n", 2, "decimal="),
        ('a,b\n1,"3,4"\n', 2, "decimal="),
        ("a;b,c\n1;2,3\n", 1, "separator="),
        ("id,labels\na,7\nb,1 200\n", 3, "types={'labels': int}"),
        ("t,a,b\n,kg,m\nx,1,2\ny,3,4\n", 2, "units"),
        ("a,b\n1,2\na,b\n3,4\n", 3, "header is repeated"),
        ('text\ty\n"so it began\t0\nplain\t1\nit ended"\t0', 2, "quoted=False"),
        ('y\ttext\r\n1\tok\r\n0\t"it began\r\n0\tit ended"\r\n', 3, "quoted=False"),
        ('text,y\n"so it began,0\nplain,1\nit ended",0\n', 2, "quoted=False"),
        ("a,b\nx,1\ny,2\nTotal,3\n", 4, "totals"),
        (CLEAN[:-20], 3, "has 3 cells"),
        ('a,b\n1,2\n3,"x\n4,y\n', 3, "never closed"),
        ('a,b\n1,"x\n2,"y"\n', 2, "quoted=False"),
        ("a,a\n1,2\n", 1, "2 columns named 'a'"),
        ("a,\n1,\n2,3\n", 3, "no name"),
    ],
)
def test_what_is_unclear_names_the_file_the_line_and_the_cause(save, content, line, cause):
    path = save(content)
    with pytest.raises(al.LoaderError) as caught:
        CSVDataset(path)
    assert f"line {line} of {str(path)!r}" in str(caught.value)
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    ("content", "line", "cause", "values"),
    [
        ("a,y\n101,0\n102,1\n103,1\nA7,0", 5, "'A7'", ["101", "102", "103", "A7"]),
        ('t,a\n"x\ny",1\n\nz,?\nz,NA\n', 5, "null_values=['?']", ["1", "?", "NA"]),
        ("a\n\uff11\uff12\n", 2, "is text", ["\uff11\uff12"]),
        ('a\n1\n""\n3\n', 3, "left out", [1, 3]),
        ("t,a\nx,12 kg\n", 2, "units", ["12 kg"]),
        ("a\n15/01/2024\n31/02/2024\n", 3, "'31/02/2024'", ["15/01/2024", "31/02/2024"]),
        (f"a\n0.5\n{2**60 + 1}\n", 3, str(2**60 + 1), ["0.5", str(2**60 + 1)]),
        ("t\ta\nx\t8,20\ny\t3\n", 2, "decimal=','", [8.2, 3]),
        ("a,n\nthe,1\n the,2\n", 3, "types={'a': str}", ["the", "the"]),
        ('a\tb\n"p\tq\nr"\ts\n', 2, "quoted=False", ["p\tq\nr"]),
    ],
)
def test_a_doubtful_guess_gives_one_warning_with_its_line(save, content, line, cause, values):
    path = save(content)
    with pytest.warns(UserWarning, match=f"line {line} of") as caught:
        data = CSVDataset(path)
    assert [cause in str(warning.message) for warning in caught] == [True]
    assert [row["a"] for row in data] == values


@pytest.mark.parametrize(
    ("separator", "texts"),
    [
        ("\t", ["one\ntwo", "plain"]),
        ("\t", ["if x:\tpass\nelse:", "plain"]),
        ("\t", ["a\t0\nb\t1\nc", "one\ntwo"]),
        (",", ["Hello, world\nand all", "plain"]),
    ],
)
def test_quoted_line_breaks_are_not_taken_for_stray_quotes(save, separator, texts):
    content = io.StringIO()
    csv.writer(content, delimiter=separator).writerows([("t", "y"), *((t, 1) for t in texts)])
    assert read_all(CSVDataset(save(content.getvalue()))) == [{"t": t, "y": 1} for t in texts]


@pytest.mark.parametrize("separator", [",", "\t"])
def test_quoted_lines_that_look_like_rows_load_once_quotes_are_stated(save, separator):
    text = f"a{separator}1\nb{separator}2\nc"
    path = save(f't{separator}y\n"{text}"{separator}0\n')
    with pytest.raises(ValueError, match="quoted=True"):
        CSVDataset(path)
    assert read_all(CSVDataset(path, quoted=True)) == [{"t": text, "y": 0}]


@pytest.mark.parametrize("last", ["a, b ", '"a", b ', ' "a" , b '])
def test_a_column_stated_as_text_keeps_its_spaces(save, last):
    path = save(f"token,u\n the,1\n  \nthe ,x\n , \n ,y\n{last}\n")
    batch = CSVDataset(path, types={"token": str, "u": str}).get_batch(range(4))
    assert batch == {"token": [" the", "the ", " ", "a"], "u": ["1", "x", "y", " b "]}


@pytest.mark.parametrize("zone", ["", "+00:00"])
def test_times_keep_their_nanoseconds(save, zone):
    times = ["2024-01-02T03:04:05.000000000", "2024-01-02T03:04:05.123456789"]
    data = CSVDataset(save("t\n" + "".join(f"{time}{zone}\n" for time in times)))
    assert data.get_batch([0, 1])["t"].astype(str).tolist() == times


def test_numbers_with_spaces_are_read_as_stated(save):
    path = save("id,labels\na,1 200\nb,7\n")
    assert [row["labels"] for row in CSVDataset(path, types={"labels": int})] == [1200, 7]
    assert [row["labels"] for row in CSVDataset(path, types={"labels": str})] == ["1 200", "7"]


def test_the_usual_markers_are_nulls_among_numbers_only(save):
    data = CSVDataset(save("t,x\nNA,NA\nnull,null\nb,#N/A\nc,2\n"), fill_null=-1)
    assert plain(data.get_batch(range(4))) == {"t": ["NA", "null", "b", "c"], "x": [-1, -1, -1, 2]}


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a full device")
def test_no_room_to_unpack_names_the_file_and_the_folder(save, tmp_path, monkeypatch):
    path = save(gzip.compress(CLEAN.encode()), "t.csv.gz")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with open("/dev/full", "wb", buffering=0) as full:
        monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: full)
        with pytest.raises(al.LoaderError, match=r"No space left.*TMPDIR") as caught:
            CSVDataset(path)
    assert f"{str(path)!r} into the temporary folder {str(tmp_path)!r}" in str(caught.value)
    assert caught.value.errno == errno.ENOSPC


def test_text_stays_text(save):
    path = save('t,zip\nnull,007\nNA,123\nNone,456\n007,789\n" a\r\n""b""",1\n,2\n5" disk,3\n')
    batch = CSVDataset(path).get_batch(range(7))
    assert batch["t"] == ["null", "NA", "None", "007", ' a\r\n"b"', "", '5" disk']
    assert batch["zip"][:2] == ["007", "123"]


def test_markers_and_fills_are_opt_in(save):
    path = save("t,x\nNA,1\nb,NA\nc,\n")
    data = CSVDataset(path, null_values=["NA"], fill_null=-1)
    assert plain(data.get_batch(range(3))) == {"t": [None, "b", "c"], "x": [1, -1, -1]}
    assert CSVDataset(path, null_values=["NA"], fill_null={"t": "?", "x": 0})[0]["t"] == "?"


def test_types_are_settled_over_all_files(save, small_blocks):
    paths = [save("a,b\n" + ",1\n" * 10_000), save("B;A\n1.5;word\n", "u.csv")]
    batch = CSVDataset(paths).get_batch([0, 10_000])
    assert repr(plain(batch)) == repr({"a": ["", "word"], "b": [1.0, 1.5]})
    with pytest.raises(ValueError, match=r"'b' has '1.5' in line 2 of .*u.csv'.* int32"):
        CSVDataset(paths, types={"b": "int32"})


def test_files_may_lack_columns_but_not_all_of_them(save):
    paths = [save("a,x\n1,5\n"), save("", "e.csv"), save("t,A\nb,2\n", "u.csv")]
    with pytest.warns(UserWarning, match="'x'.*fill_null"):
        rows = [plain(row) for row in CSVDataset(paths)]
    assert repr(rows) == repr([{"a": 1, "x": 5.0, "t": None}, {"a": 2, "x": np.nan, "t": "b"}])
    assert read_all(CSVDataset(paths, ["t", "a"])) == [{"t": None, "a": 1}, {"t": "b", "a": 2}]
    with pytest.raises(ValueError, match=r"has no column 'z'. It has 'a', 'x', 't'"):
        CSVDataset(paths, ["a", "z"])
    with pytest.raises(ValueError, match=r"line 1 of .*v.csv' has no column 'a'. It has 'p', 'q'"):
        CSVDataset([*paths, save("p,q\nr,s\n", "v.csv")])


def test_long_integers_with_a_gap_need_a_fill(save):
    path = save(f"a\n{2**60 + 1}\nNA\n")
    with pytest.raises(ValueError, match=r"'a' of .*t.csv' .*round.*fill_null"):
        CSVDataset(path)
    assert read_all(CSVDataset(path, fill_null=0)) == [{"a": 2**60 + 1}, {"a": 0}]


def test_types_can_be_stated(save):
    path = save('a,b,c,d,e\n007,"12,0",1,12,1.234\n')
    types = {"a": "uint8", "b": int, "c": bool, "d": str, "e": np.float32}
    assert repr(CSVDataset(path, types=types, decimal=",")[0]) == repr(
        {"a": np.uint8(7), "b": np.int64(12), "c": np.True_, "d": "12", "e": np.float32(1234)}
    )


@pytest.mark.parametrize(("cell", "kind"), [("300", "uint8"), ("-1", "uint8"), ("1e50", "float32")])
def test_a_value_outside_its_stated_type_is_refused(save, cell, kind):
    with pytest.raises(ValueError, match=f"'{cell}' in line 3"):
        CSVDataset(save(f"a\n1\n{cell}\n"), types={"a": kind})


def test_quotes_can_be_ordinary_characters(save):
    assert CSVDataset(save('a\tb\n"Hi" she said\t1\n'), quoted=False)[0]["a"] == '"Hi" she said'


@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck), max_examples=60)
@given(
    texts=st.lists(st.text('a ,"\r\né', max_size=8), min_size=1, max_size=12),
    block_bytes=st.integers(1, 40),
)
def test_blocks_end_only_between_rows(save, monkeypatch, texts, block_bytes):
    monkeypatch.setattr(lines, "BLOCK_BYTES", block_bytes)
    content = io.StringIO()
    csv.writer(content, quoting=csv.QUOTE_NONNUMERIC).writerows([("i", "t"), *enumerate(texts)])
    data = CSVDataset(save(content.getvalue()))
    assert read_all(data) == [{"i": i, "t": text} for i, text in enumerate(texts)]


@pytest.mark.parametrize("start", ["a\nx", 'a\n"x\n'])
def test_an_endless_row_is_refused(save, start):
    with pytest.raises(ValueError, match=r"line 2 .* longer than 16 MiB"):
        CSVDataset(save(start + "x" * (17 << 20)))


def test_damaged_empty_and_changed_files_are_named(save):
    with pytest.raises(ValueError, match=r"t.csv' is a truncated or damaged gzip"):
        CSVDataset(save(gzip.compress(CLEAN.encode())[:-9]))
    with pytest.raises(ValueError, match=r"t.csv' has no rows"):
        CSVDataset(save("a,b\n"))
    for pack in (bytes, gzip.compress):
        data = CSVDataset(save(pack(CLEAN.encode())))
        save(pack((CLEAN * 2).encode()))
        with pytest.raises(ValueError, match=r"(?s)t.csv' went from.*samples 0 to 1"):
            data[0]


def test_workers_read_many_gzipped_files_at_once(save, small_blocks):
    texts = ["x\n" + "".join(f"{i}\n" for i in range(n, n + 3000)) for n in (0, 3000)]
    data = CSVDataset([save(gzip.compress(t.encode()), f"{n}.gz") for n, t in enumerate(texts)])
    with al.DataLoader(data, 100, shuffle="blocks", num_workers=4) as loader:
        assert sorted(x for batch in loader for x in batch["x"]) == list(range(6000))


def test_a_public_file_agrees_with_its_parquet_twin(public_data):
    folder = public_data / "parquet-testing"
    ours = CSVDataset(folder / "delta_binary_packed_expect.csv")
    assert read_all(ours) == read_all(ParquetDataset(folder / "delta_binary_packed.parquet"))


def zipped(members):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return data.getvalue()


def test_the_only_file_in_a_zip_archive_is_read(save, tmp_path):
    path = save(zipped({"d/": "", "d/t.csv": CLEAN, "__MACOSX/d/._t.csv": "x"}), "t.csv.zip")
    dataset = al.datasets.open(path)
    for each in dataset, pickle.loads(pickle.dumps(dataset)):
        assert each.get_batch([1, 0])["name"] == ["Bo", "Zoë"]
    save(CLEAN)
    assert len(al.datasets.open(tmp_path)) == len(CSVDataset(tmp_path)) == 2  # not the copy too
    frame = save(zipped({"t": '{"x": {"0": 5, "1": 6}}'}), "t.json.zip")
    assert al.datasets.open(frame).get_batch([0, 1])["x"].tolist() == [5, 6]


def test_a_zip_archive_must_be_whole_and_hold_one_file(save):
    data = zipped({"t.csv": CLEAN})
    for content, cause in [
        (zipped({"a.csv": CLEAN, "b.csv": CLEAN}), "zip archive of 2 files"),
        (data[:-30], "truncated or damaged"),
        (data[:50] + bytes(4) + data[54:], "truncated or damaged"),
    ]:
        with pytest.raises(al.errors.DataError, match=rf"t\.csv\.zip.*{cause}"):
            CSVDataset(save(content, "t.csv.zip"))
