import contextlib
import os
import sys
import termios
import threading

import numpy as np
import pytest

import asyncloader as al
from asyncloader._util import progress
from asyncloader._util.progress import Progress
from tests.datasets.formats.tar_files import COMPRESS, pairs, write


@contextlib.contextmanager
def terminal(columns=60, encoding="utf-8"):
    """Put stderr on a terminal. Gives a function that reads up to the line with some text."""
    screen, device = os.openpty()
    termios.tcsetwinsize(device, (24, columns))
    with (
        open(screen, encoding=encoding, newline="\r") as lines,
        open(device, "w", encoding=encoding) as stream,
        contextlib.redirect_stderr(stream),
    ):
        yield lambda text: next(line[:-1] for line in lines if text in line)


@pytest.fixture
def at_once(monkeypatch):
    monkeypatch.setattr(progress, "_DELAY", 0)
    monkeypatch.setattr(progress, "_INTERVAL", 0.005)


def test_a_bar_shows_the_share_and_the_name_and_is_erased_after_an_error(at_once):
    with terminal() as line_with:
        with contextlib.suppress(KeyError), Progress("Opening", 8) as bar:
            bar.advance("/data/a.tar", 2)
            line = line_with("25%")
            raise KeyError
        assert line.startswith("Opening [#####---------------]  25% (")
        assert line.rstrip().endswith(" s) /data/a.tar")
        assert line_with(" " * 59) == " " * 59


def test_without_a_total_the_items_are_counted(at_once):
    with terminal() as line_with, Progress("Finding files") as bar:
        assert sum(bar.each(range(1200))) == 719400
        assert line_with("1,200").rstrip().endswith(" s) 1199")


@pytest.mark.parametrize(
    ("name", "encoding", "shown"),
    [
        ("a\x1b[2J\n\x9b\udce9.tar", "utf-8", r"a\x1b[2J\n\x9b\udce9.tar"),
        ("é.tar", "ascii", r"\xe9.tar"),
        ("写" * 99 + ".tar", "utf-8", "写写.tar"),
    ],
)
def test_a_name_stays_text_and_within_the_line(at_once, name, encoding, shown):
    with terminal(encoding=encoding) as line_with, Progress("Opening") as bar:
        bar.advance(name)
        line = line_with(".tar")
    assert line.rstrip().endswith(shown)
    assert len(line) + line.count("写") == 59


def test_only_the_first_of_two_bars_is_drawn(at_once):
    with terminal() as line_with, Progress("Outer") as outer:
        line_with("Outer")
        with Progress("Inner") as inner:
            inner._thread.join()
            outer.advance("next")
            assert line_with("next").startswith("Outer")


def test_quick_work_writes_nothing(monkeypatch):
    monkeypatch.setattr(progress, "_DELAY", 600)
    with terminal() as line_with:
        with Progress("Opening"):
            pass
        print("end", end="\r", file=sys.stderr, flush=True)
        assert line_with("") == "end"


def test_off_a_terminal_nothing_is_started(at_once, capsys):
    for stream in (sys.stderr, None):
        with contextlib.redirect_stderr(stream), Progress("Opening"):
            assert "asyncloader.progress" not in [each.name for each in threading.enumerate()]
    assert capsys.readouterr() == ("", "")


def test_opening_shards_takes_the_bar_to_its_end(tmp_path, monkeypatch):
    ended = []
    monkeypatch.setattr(Progress, "__exit__", lambda bar, *_: ended.append(bar._status(0)))
    for number, codec in enumerate(["plain", "gzip"]):
        write(tmp_path / f"{number}.tar", pairs(range(40)), codec)
        np.save(tmp_path / f"{number}.npy", np.arange(3))
        (tmp_path / f"{number}.csv").write_bytes(COMPRESS[codec](b"a,b\n1,2\n"))
    for pattern in ("*.tar", "*.npy", "*.csv"):
        al.datasets.open(tmp_path / pattern)
        assert ended[-1] == f"Opening [{'#' * 20}] 100% (0 s) "
