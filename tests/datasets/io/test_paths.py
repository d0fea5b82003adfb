"""Arguments that could be taken for something else."""

import errno
import functools
import glob
import io
import itertools
import os
import re

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import asyncloader as al
from asyncloader._util import filenames
from asyncloader.errors import MissingFileError, OptionError, OptionTypeError

NAMES = "Npy IDX HDF5 Calibration Tar File CSV JSONL Parquet"
OPENERS = {
    **{name: getattr(al.datasets, f"{name}Dataset") for name in NAMES.split()},
    **{name: getattr(al.datasets, name) for name in ("open", "open_files", "ImageFolder", "MNIST")},
    "Token": functools.partial(al.datasets.TokenDataset, seq_len=4),
}


@pytest.mark.parametrize("name", OPENERS)
def test_a_file_object_or_its_content_is_refused_for_what_it_is(tmp_path, name):
    np.savez(tmp_path / "a.npz", x=[1])
    with (
        open(__file__) as text,
        np.load(tmp_path / "a.npz") as archive,
        h5py.File(tmp_path / "a.h5", "w") as hdf5,
    ):
        for stream in (text, io.BytesIO(b"a\nb"), archive, hdf5):
            with pytest.raises(OptionTypeError, match="is a file object"):
                OPENERS[name](stream)
        assert text.tell() == 0
    with pytest.raises(OptionError, match="a file's content"):
        OPENERS[name]((tmp_path / "a.npz").read_bytes())


@pytest.fixture
def matches(tmp_path):
    names = "run1/a1 run1/c run2/a1 run[1]/a1 run[1]/b2 x/[1]a x/1a y{1,2}/a y{1,2}/b y1/a y2/a"
    for name in names.split():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    return lambda pattern: b" ".join(al.datasets.FileDataset(tmp_path / pattern)).decode()


@pytest.mark.parametrize(
    ("pattern", "found"),
    [
        ("run[1]/*", "run[1]/a1 run[1]/b2"),
        ("run[1]/[ac]?", "run[1]/a1"),
        ("run[1]/{b2,a1}", "run[1]/b2 run[1]/a1"),
        ("run[[]1]/a*", "run[1]/a1"),
        ("*/[1]*", "x/[1]a"),
        ("run[12]/a*", "run1/a1 run2/a1"),
        ("y{1,2}/*", "y{1,2}/a y{1,2}/b"),
        ("y{1,2}/{b,a}", "y{1,2}/b y{1,2}/a"),
        ("y{2,1}/a", "y2/a y1/a"),
    ],
)
def test_brackets_and_braces_are_text_where_names_have_them(matches, pattern, found):
    assert matches(pattern) == found


def test_a_file_missing_from_a_folder_with_brackets_is_not_taken_from_another(matches):
    with pytest.raises(MissingFileError, match=r"run\[1\]/c"):
        matches("run[1]/c")


@pytest.mark.parametrize("path", [__file__, "https://example.org/input.txt"], ids=["file", "URL"])
def test_a_path_is_not_taken_for_a_text(path):
    with pytest.raises(OptionError, match="takes the text itself"):
        al.datasets.TextDataset(path, 5)


@given(st.lists(st.text("0019a./-é", max_size=8), max_size=12))
def test_natural_order_compares_text_and_numbers_in_turn(names):
    def pieces(name):
        return [int(p) if p.isdigit() else p for p in re.split("([0-9]+)", name)], name

    assert sorted(names, key=filenames.natural) == sorted(names, key=pieces)


def test_a_glob_finds_the_files_that_pythons_finds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ["a.x", ".b.x", "d.x/c.x", "d.x/.e/f.x", "d.x/g/h.y", "d.x/g/a.x"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    for name, target in {"file.x": "a.x", "gone.x": "no", "loop.x": "loop.x", "l": "d.x/g"}.items():
        os.symlink(target, name)
    os.mkfifo("pipe.x")
    parts = ["*", "**", ".*", "*.x", "d.x", "a.x", "[a-d].?", "a**", ".", ""]
    for start, *rest in itertools.product(["", f"{tmp_path}/"], parts[:-1], parts, parts):
        for pattern in {start + "/".join(rest[:count]) for count in (1, 2, 3)}:
            expected = set(filter(os.path.isfile, glob.glob(pattern, recursive=True)))
            assert filenames._files_matching(pattern) == expected, pattern


@pytest.mark.parametrize(("name", "code"), [("loop", errno.ELOOP), ("n" * 300, errno.ENAMETOOLONG)])
def test_a_path_that_cannot_be_followed_is_a_missing_file(tmp_path, name, code):
    os.symlink("loop", tmp_path / "loop")
    path = tmp_path / name
    for attempt in (
        lambda: al.datasets.open_files(path),
        lambda: al.datasets.open_files([path]),
        lambda: al.datasets.FileDataset([path])[0],
    ):
        with pytest.raises(MissingFileError, match=f"{name}': {os.strerror(code)}"):
            attempt()
    with pytest.raises(MissingFileError, match=name):
        al.datasets.MNIST(path)


def test_an_array_without_axes_is_no_list_of_paths():
    with pytest.raises(OptionTypeError, match="must be a str or a Path"):
        al.datasets.open_files(np.array("a.npy"))
