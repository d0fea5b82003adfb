"""A progress bar on stderr, for work that turns out to be slow. Only a terminal gets it."""

import os
import sys
import threading
import time
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Self, TextIO, TypeVar

from asyncloader._util.exceptions import printable

_T = TypeVar("_T")
_DELAY = 2.0  # Work that takes fewer seconds shows nothing.
_INTERVAL = 0.2
_CELLS = 20

_line = threading.Lock()  # The bar that appears first has the line until its work ends.


class Progress:
    """Shows `action` and how far it is while a `with` block runs, and erases that afterwards.

    With a `total` it shows a share, and otherwise a count. A thread of its own draws, so the bar
    also appears during one long call, and `advance` is cheap. Any thread may call that.
    """

    def __init__(self, action: str, total: int | None = None) -> None:
        self._action, self._total = action, total
        self._done, self._name = 0, ""
        self._thread: threading.Thread | None = None
        self._ended = threading.Event()

    def advance(self, name: str, amount: int = 1) -> None:
        """Add to what is done. `name` is the file at hand, and must hold no secret."""
        self._name = name
        self._done += amount

    def each(self, items: Iterable[_T], name: Callable[[_T], str] = str) -> Iterator[_T]:
        """The items, each of which is named while it is at hand and counts as one afterwards."""
        for item in items:
            self._name = name(item)
            yield item
            self._done += 1

    def __enter__(self) -> Self:
        with suppress(AttributeError, ValueError):  # stderr may be None, replaced or closed.
            if sys.stderr.isatty():
                self._thread = threading.Thread(
                    target=self._show, args=[sys.stderr], name="asyncloader.progress", daemon=True
                )
                self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        if self._thread is not None:
            self._thread.join()

    def _show(self, stream: TextIO) -> None:
        started = time.monotonic()
        if self._ended.wait(_DELAY) or not _line.acquire(blocking=False):
            return
        try:
            with suppress(OSError, ValueError):  # A terminal that is gone must not stop the work.
                while not self._ended.is_set():
                    _draw(stream, self._status(time.monotonic() - started), self._name)
                    self._ended.wait(_INTERVAL)
                _draw(stream, "", "")
        finally:
            _line.release()

    def _status(self, seconds: float) -> str:
        if not self._total:
            count = f" {self._done:,}" if self._done else ""
            return f"{self._action}{count} ({seconds:.0f} s) "
        share = min(1, self._done / self._total)
        bar = "#" * int(share * _CELLS)
        return f"{self._action} [{bar:-<{_CELLS}}] {int(100 * share):3}% ({seconds:.0f} s) "


def _draw(stream: TextIO, status: str, name: str) -> None:
    """Fill the line, with as much of the name's end as fits, and leave the cursor at its start."""
    columns = (os.get_terminal_size(stream.fileno()).columns or 80) - 1
    name = printable(name).encode(stream.encoding, "backslashreplace").decode(stream.encoding)
    room, kept = columns - len(status), ""
    for character in reversed(name):
        width = 2 if unicodedata.east_asian_width(character) in "WF" else 1
        if width > room:
            break
        room, kept = room - width, character + kept
    stream.write(f"\r{status[:columns]}{kept}{' ' * room}\r")
    stream.flush()
