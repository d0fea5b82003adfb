"""Everything that the commands print. Control characters in users' text are escaped here."""

import contextlib
import dataclasses
import json
import logging
import math
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TextIO

from asyncloader._util.exceptions import printable
from asyncloader.errors import LoaderError


def print_lines(*lines: str) -> None:
    _write(sys.stdout, lines)


def print_error(message: str) -> None:
    with contextlib.suppress(OSError):  # stderr may be the pipe that was closed
        _write(sys.stderr, [f"asyncloader: {message}"])


def _write(stream: TextIO, lines: Sequence[str]) -> None:
    text, encoding = "".join(f"{printable(line)}\n" for line in lines), stream.encoding or "utf-8"
    stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
    stream.flush()


def print_json(document: Any) -> None:
    print(json.dumps(_plain(document), indent=2), flush=True)


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Aligned lines. None is cut or wrapped, so each can be copied and searched for."""
    from rich.cells import cell_len, set_cell_size

    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(set_cell_size, row, widths)).rstrip() for row in cells]


@contextlib.contextmanager
def progress(total: int) -> Iterator[Callable[[int], None]]:
    """A bar on stderr, if that is a terminal. Gives the function that adds samples to it."""
    from rich import progress as bars
    from rich.console import Console

    if not sys.stderr.isatty():
        yield lambda count: None
        return
    with bars.Progress(
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(),
        console=Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),  # its lines then go above the bar
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda count: bar.advance(task, count)


class _LogLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_error(f"warning: {record.getMessage()}")


@contextlib.contextmanager
def plain_warnings() -> Iterator[None]:
    """Each warning, issued or logged, as one line on stderr."""
    log, handler = logging.getLogger("asyncloader"), _LogLines(logging.WARNING)
    log.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print_error(f"warning: {message}")
            yield
    finally:
        log.removeHandler(handler)


def cause(error: BaseException) -> str:
    """Our own messages stand alone, and others need their type."""
    if isinstance(error, LoaderError):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def extent(length: int | None) -> str:
    return "samples not counted" if length is None else counted(length, "sample")


def in_units(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if nbytes < 1024 or unit == "TiB":
            break
        nbytes /= 1024
    return f"{nbytes:,.{0 if unit == 'B' else 1}f} {unit}"
