"""How a CSV file is laid out: its separator, its header, and where its rows end."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from asyncloader.datasets._formats.tables.lines import count_lines, whole_lines
from asyncloader.errors import DataError, OptionError

Where = Callable[[int], str]  # It describes a line's place, for messages.

_SEPARATORS = ",;\t|"
_SAMPLE_ROWS = 50
_SAMPLE_CHARACTERS = 100_000  # This is under the csv module's limit on a field.
_DECLARATION = re.compile(rb'"?sep=([,;\t|: ])"?[,;\t]*\s*', re.IGNORECASE)
_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n|\Z)")
_QUOTED = r'"(?>[^"]*(?:""[^"]*)*)"'
NUMBER = re.compile(r"[-+]?[0-9]+([.,][0-9]+)?([eE][-+]?[0-9]+)?")


@dataclass(frozen=True)
class Layout:
    """The user's options for finding rows and cells."""

    separator: str | None
    quoted: bool | None  # None is True, unless the quotes look like ordinary characters.
    skip_lines: int
    names: list[str] | None

    def __post_init__(self) -> None:
        given = self.separator
        if given is not None and not (
            isinstance(given, str)
            and len(given) == 1
            and given.isascii()
            and given not in '"\r\n\0'
        ):
            raise OptionError(f"separator must be one ASCII character, such as ';', not {given!r}.")


class Cells(NamedTuple):
    """The columns of a block, as text."""

    trimmed: list[Any]  # These lack the spaces around a cell, but not those inside its quotes.
    written: list[Any]  # These keep the spaces of a cell that has no quotes.
    is_padded: bool  # If not, the two are the same.


class Syntax:
    """Finds rows and cells, given the separator."""

    def __init__(self, separator: str, quoted: bool) -> None:
        self.separator, self.quoted = separator, quoted
        mark, space = re.escape(separator), "(?!)" if separator == " " else " "
        pad, plain = f"(?>(?:{space})*)", rf"(?>[^{mark}\r\n]*)"
        cell = f'{pad}(?:{_QUOTED}{pad}|(?!"){plain})' if quoted else plain
        row = rf"{cell}(?>(?:{mark}{cell})*)(?:\r\n?|\n)"
        self._row = re.compile(row.encode())
        self._rows = re.compile(f"(?>(?:{row})*)".encode())
        self._open_row = re.compile(f'(?>(?:{cell}{mark})*){pad}"(?>[^"]*(?:""[^"]*)*)\\Z'.encode())
        self._cell = re.compile(rf"({cell})(?:{mark}|\r\n?|\n)".encode())
        kept = f"{pad}({_QUOTED}){pad}" if quoted else "((?!))"
        self._padding = re.compile(
            rf"(?<![^{mark}\r\n])(?:{kept}| +)|(?<! )(?> +)(?![^{mark}\r\n])".encode()
        )
        self._outer_padding = re.compile(
            rf"(?<![^{mark}\r\n]){kept}|(?<![^\r\n])(?> +)(?![^\r\n])".encode()
        )
        edges = [separator.encode(), b"\r", b"\n"]
        self._signs = [b" " + edge for edge in edges] + [edge + b" " for edge in edges]

    def cut(self, data: bytes, line: int, where: Where) -> int:
        """How many bytes the complete rows take."""
        end = whole_lines(data)
        if not self.quoted or b'"' not in data:
            return end
        size = _end(self._rows, data, 0, end)
        if size < end and not self._open_row.match(data, size, end):
            raise DataError(
                f"In the row that starts in {where(line + count_lines(data[:size]))}, text follows "
                "a closing quote. Double the quotes inside a quoted cell or, if quotes are "
                "ordinary characters in this file, pass quoted=False."
            )
        return size

    def is_padded(self, data: bytes) -> bool:
        """Whether a cell may have spaces around it."""
        if self.separator == " " or b" " not in data:
            return False
        return data[:1] == b" " or data[-1:] == b" " or any(s in data for s in self._signs)

    def rows(self, data: bytes, line: int) -> Iterator[tuple[int, int, list[str]]]:
        """The line, the end and the cells of each row that holds anything. This is slow."""
        data, start = data + b"\n", 0
        while (end := _end(self._row, data, start, len(data))) > start:
            cells = [self._text(cell) for cell in self._cell.findall(data, start, end)]
            if any(cells):
                yield line, end, cells
            start, line = end, line + count_lines(data[start:end])

    def _text(self, cell: bytes) -> str:
        text = cell.decode().strip(" ")
        return text[1:-1].replace('""', '"') if self.quoted and text.startswith('"') else text

    def parse(self, data: bytes, width: int, is_padded: bool) -> Cells:
        """The cells, without empty rows."""
        if is_padded and not (self.quoted and b'"' in data):
            written = self._table(data, width)
            trimmed = pa.table(list(map(_trimmed, written)), written.column_names)
        else:
            # Neither pattern touches what is inside quotes, and both empty the lines of spaces.
            bare = self._padding.sub(rb"\1", data) if is_padded else data
            trimmed = written = self._table(bare, width)
            if is_padded := len(bare) < len(data):
                written = self._table(self._outer_padding.sub(rb"\1", data), width)
        filled = pc.not_equal(trimmed[0], "")
        for column in trimmed.columns[1:]:
            if pc.all(filled).as_py():
                break
            filled = pc.or_(filled, pc.not_equal(column, ""))
        if not pc.all(filled).as_py():
            trimmed, written = trimmed.filter(filled), written.filter(filled)
        return Cells(trimmed.columns, written.columns, is_padded)

    def _table(self, data: bytes, width: int) -> Any:
        names = list(map(str, range(width)))
        return pyarrow.csv.read_csv(
            pa.BufferReader(b"\n" + data + b"\n"),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(data) + 3, column_names=names
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.separator,
                quote_char='"' if self.quoted else False,
                newlines_in_values=True,
                invalid_row_handler=self._on_other_width,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )

    def _on_other_width(self, row: Any) -> str:
        return "error" if any(self.rows(row.text.encode(), 1)) else "skip"


def _trimmed(cells: Any) -> Any:
    """Arrow adds a bitmap of nulls, which would count in the size that sets a shuffle's window."""
    array = pc.utf8_trim(cells.combine_chunks(), " ")
    return pa.Array.from_buffers(array.type, len(array), [None, *array.buffers()[1:]])


def _end(pattern: re.Pattern[bytes], data: bytes, start: int, stop: int) -> int:
    match = pattern.match(data, start, stop)
    return match.end() if match else start


class Header(NamedTuple):
    syntax: Syntax
    names: list[str]  # A column without a name has an empty one.
    line: int
    end: int  # The first row of data starts at this offset.


def preamble(data: bytes, layout: Layout, where: Where) -> tuple[int, Syntax]:
    """The offset after the skipped lines and any "sep=" line, and the syntax from there on."""
    start, separator = 0, layout.separator
    for _ in range(min(layout.skip_lines, len(data))):
        start = _end(_LINE, data, start, len(data))
    if declared := _DECLARATION.fullmatch(data, start, _end(_LINE, data, start, len(data))):
        start, separator = declared.end(), separator or declared[1].decode()
    place = where(1 + count_lines(data[:start]))
    if b"\0" in data[start : _end(_LINE, data, start, len(data))] and layout.names is None:
        raise DataError(
            f"There are NUL bytes in {place}. Pass the file's encoding=, such as 'utf-16-le'."
        )
    if data.startswith(b"```", start):
        raise DataError(f"There is a Markdown code fence in {place}. Remove it and its partner.")
    sample = data[start : start + _SAMPLE_CHARACTERS]
    if len(sample) == _SAMPLE_CHARACTERS:
        sample = sample[: whole_lines(sample)] or sample
    quoted = layout.quoted is not False
    separator = separator or _separator(sample.decode(errors="ignore"), quoted, place)
    return start, Syntax(separator, quoted)


def _separator(sample: str, quoted: bool, place: str) -> str:
    """The one that cuts the first rows into the same number of cells."""
    scores = {}
    for separator in _SEPARATORS:
        reader = csv.reader(
            io.StringIO(sample, newline=""),
            delimiter=separator,
            skipinitialspace=True,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        )
        widths = [len(row) for row in itertools.islice(filter(any, reader), _SAMPLE_ROWS)]
        if widths and max(widths[0], (usual := _usual(widths))) > 1:
            scores[separator] = (widths[0] > 1, widths[0] == usual, widths.count(usual), usual)
    best = sorted(scores, key=scores.__getitem__, reverse=True)
    if len(best) > 1 and scores[best[0]] == scores[best[1]]:
        raise DataError(
            f"From {place} on, cells may be separated by {best[0]!r} or by {best[1]!r}. "
            "Say which with separator=."
        )
    return best[0] if best else ","


def _usual(widths: list[int]) -> int:
    """The most common width. A tie goes to the largest."""
    return max(Counter(widths).items(), key=lambda item: item[::-1])[0]


def header(data: bytes, start: int, syntax: Syntax, layout: Layout, where: Where) -> Header:
    """The names of the columns, which must look like names. `data` has at least one row."""
    line = 1 + count_lines(data[:start])
    rows = list(itertools.islice(syntax.rows(data[start:], line), _SAMPLE_ROWS))
    if layout.names is not None:
        return Header(syntax, layout.names, line, start)
    (line, end, names), body = rows[0], [cells for *_, cells in rows[1:]]
    names = [name.strip() for name in names]
    if body and all(len(cells) == len(names) + 1 and not cells[-1] for cells in body):
        names.append("")  # Each row but the header ends with a separator.
    # The first column may lack a name, as the index of a data frame does.
    used = {i for cells in body for i, cell in enumerate(cells) if cell and i}
    unnamed = sorted(i for i in used if i >= len(names) or not names[i])
    if unnamed and (len(names) < _usual(list(map(len, body))) or unnamed[0] < len(names)):
        for later, _, cells in rows[1:-1]:
            if all(i < len(cells) and cells[i] for i in used) and not _has_number(cells):
                raise DataError(
                    f"The text in {where(line)} does not name every column, so it seems to be a "
                    f"title. If the header is line {later}, pass skip_lines={later - 1}. If "
                    f"{syntax.separator!r} does not separate the cells, pass separator=."
                )
    numbers = [name for name in names if NUMBER.fullmatch(name)]
    if 2 * len(numbers) > len(names) and numbers != list(map(str, range(len(numbers)))):
        raise DataError(
            f"The header in {where(line)} is mostly numbers, so it seems to be data. Give the "
            f"columns' names=, and also skip_lines={line} if it is a header after all."
        )
    return Header(syntax, names, line, min(start + end, len(data)))


def _has_number(cells: list[str]) -> bool:
    return any(map(NUMBER.fullmatch, cells))
