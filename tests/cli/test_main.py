"""Mistakes, odd text, and the command as a process."""

import io
import logging
import os
import subprocess
import sys
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import numpy as np
import pytest

from asyncloader.cli import _opening, main
from tests import ROOT
from tests.cli import files

ODD = "[red]x[bold]:smile:\x1b]0;title\x07\x9b2J\u202e\n"
ESCAPED = r"[red]x[bold]:smile:\x1b]0;title\x07\x9b2J\u202e\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files.npy(tmp_path / "a.npy", np.zeros((10, 4)))


@pytest.mark.parametrize(
    ("line", "seen"),
    [
        ("", "required"),
        ("look a.npy", "invalid choice"),
        ("check", "required: PATH"),
        ("check absent", "There is no file"),
        ("check *.tar", "No file matches"),
        ("check a.txt", "As flags: --seq-len, --stored-dtype."),
        ("check a.txt --seq-len 4 --stored-dtype wide", "wide"),
        ("check tokens.bin", "As flags: --seq-len."),
        ("inspect two.h5", "As flags: --keys."),
        ("inspect cut.npy", "cut.npy"),
        ("inspect nulls.csv --columns c", "has no column 'c'"),
        ("inspect a.npy --columns a", "is read by NpyDataset"),
        ("inspect a.npy --col a", "unrecognized"),
        ("inspect a.npy --keys a,", "--keys"),
        ("inspect a.npy --size 3", "224x224"),
        ("inspect a.npy --option a", "NAME=VALUE"),
        ("inspect a.npy --option a={b:1}", "not a Python literal"),
        ("inspect a.npy --keys a --option keys=b", "given twice"),
        ("bench a.npy --batch-size 0", "--batch-size"),
        ("bench a.npy --seconds nan", "--seconds"),
        ("bench a.npy --shuffle often", "--shuffle"),
        ("bench bad.parquet --json", "samples 0 to 9"),
    ],
)
def test_a_mistake_is_one_line_and_exit_code_2(cli, tmp_path, line, seen):
    (tmp_path / "a.txt").write_text("Some prose, long enough for a window.")
    (tmp_path / "cut.npy").write_bytes((tmp_path / "a.npy").read_bytes()[:-9])
    (tmp_path / "tokens.bin").write_bytes(np.array([8, *[0] * 4], "<u8").tobytes())
    files.hdf5(tmp_path / "two.h5", {"x": [1], "y": [1, 2]})
    (tmp_path / "nulls.csv").write_text("a,b\n1,2\n,3\n")
    files.damaged_parquet(tmp_path / "bad.parquet", 1, 10, bad=[0])
    code, out, err = cli(*line.split())
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert err.startswith("asyncloader: error: ")
    assert seen in err


@pytest.mark.parametrize("module", ["rich", "pyarrow"])
def test_a_missing_extra_is_one_line_with_the_install_command(cli, monkeypatch, module):
    Path("a.csv").write_text("a\n1\n")
    monkeypatch.setitem(sys.modules, module, None)
    code, _, err = cli("inspect", "a.csv")
    assert (code, err.count("\n")) == (2, 1)
    assert err.endswith(f"pip install {module}\n")


def test_ctrl_c_is_one_line(cli, monkeypatch):
    def interrupt(arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(_opening, "dataset", interrupt)
    assert cli("check", "a.npy") == (130, "", "asyncloader: interrupted\n")


def test_a_logged_warning_is_one_inert_line(cli, monkeypatch):
    opened, log = _opening.dataset, logging.getLogger("asyncloader")
    monkeypatch.setattr(_opening, "dataset", lambda given: log.warning(ODD) or opened(given))
    assert cli("check", "a.npy").err == f"asyncloader: warning: {ESCAPED}\n"
    assert log.handlers == []


def is_inert(text):
    return text.replace("\n", "").isprintable()


def test_a_columns_name_is_inert_text(cli, tmp_path):
    path = files.parquet(tmp_path / "a.parquet", {ODD: [1], "[/b]": [2]})
    out = cli("inspect", path).out
    assert is_inert(out)
    assert f"\n{ESCAPED}  int64  ()\n[/b] " in out
    result = cli("inspect", path, "--json")
    assert is_inert(result.out)
    assert result.json["fields"][0]["name"] == ODD
    assert cli("inspect", path, f"--{ODD}").err.count(ESCAPED) == 1


@pytest.mark.parametrize("terminal", [False, True])
def test_a_files_name_is_inert_text_even_if_it_is_not_utf_8(cli, tmp_path, monkeypatch, terminal):
    root = tmp_path / os.fsdecode(b"\xff")
    files.images(root, {"a/0.png": (2, 2)})
    bad = root / "a" / f"{ODD}.png"
    bad.write_bytes(b"no image")
    assert cli("check", root, "--json").json["bad"][0]["file"] == str(bad)
    monkeypatch.setenv("TERM", "xterm")
    for stream in (sys.stdout, sys.stderr):
        monkeypatch.setattr(stream, "isatty", lambda: terminal)
    for command, expected in [("check", 1), ("bench", 2)]:
        code, out, err = cli(command, root)
        assert code == expected
        assert rf"\udcff/a/{ESCAPED}.png" in out + err
        assert not {"\x07", "\x9b", "\u202e"} & set(out + err)


def test_an_ascii_terminal_gets_escapes(tmp_path, monkeypatch):
    files.parquet(tmp_path / "a.parquet", {"größe": [1]})
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["inspect", "a.parquet"]) == 0
    assert rb"gr\xf6\xdfe" in sys.stdout.buffer.getvalue()


def test_the_installed_script_is_this_command():
    scripts = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    assert EntryPoint("asyncloader", scripts["asyncloader"], "console_scripts").load() is main


def test_as_a_process_with_an_open_pipe_and_a_closed_one(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    command = [sys.executable, "-m", "asyncloader", "check", "a.npy"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == "NpyDataset: 10 samples, none bad\n"
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed:
        done = subprocess.run(command, stdout=closed, stderr=subprocess.PIPE, text=True)
        assert subprocess.run(command, stdout=closed, stderr=closed).returncode == 141
    assert done.returncode == 141
    assert done.stderr == "asyncloader: the output was closed before its end\n"
