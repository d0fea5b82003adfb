"""JSON files as JSON Lines. Arrays, indented objects and data frames are converted."""

import codecs
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from asyncloader.datasets._formats.tables import json_syntax, lines
from asyncloader.datasets._formats.tables.arrow import MAX_DEPTH
from asyncloader.datasets._formats.tables.json_frames import frame_rows
from asyncloader.datasets._formats.tables.search import is_json
from asyncloader.datasets._io.file import File
from asyncloader.errors import DataError

MAX_DOCUMENT_BYTES = 256 << 20  # A file that is one object must be parsed at once.
_SPACE = re.compile(r"[ \t\r\n]*")
_DECODER = json.JSONDecoder()


class JSONFiles(lines.TextFiles):
    """Files whose text is one object a line, as stored or after a conversion."""

    def __init__(self, files: list[File], encoding: str) -> None:
        super().__init__(files, encoding)
        self.converted: set[int] = set()
        self.single_objects: set[int] = set()  # Each of these files is one object, so one row.

    def where(self, file: int, line: int) -> str:
        if file in self.converted:
            return f"object {line} of {self.files[file].path!r}"
        return super().where(file, line)

    def _decoded(self, file: int) -> Iterator[bytes]:
        path, pieces, head, start = self.files[file].path, super()._decoded(file), [], b""
        for piece in pieces:
            head.append(piece)
            start = (start + piece).removeprefix(codecs.BOM_UTF8).lstrip()
            if start[:1] == b"[" or _first_line(start)[1] or len(start) > lines.MAX_ROW_BYTES:
                break
        pieces, (first, has_more) = itertools.chain(head, pieces), _first_line(start)
        # In a .json file, even a single line may be a data frame.
        is_document = is_json(path) and first[:1] == b"{" and not (has_more and first[-1:] == b"}")
        if not (first[:1] == b"[" or first == b"{" or is_document):
            return pieces
        self.converted.add(file)
        self._in_place[file] = False
        if start[:1] == b"[":
            return _as_lines(_Reader(pieces, path, lines.MAX_ROW_BYTES).items())
        return _as_lines(self._objects(_Reader(pieces, path, MAX_DOCUMENT_BYTES), file))

    def _objects(self, reader: "_Reader", file: int) -> Iterator[str]:
        value, text = reader.value()
        if not reader.peek():
            if (rows := frame_rows(value)) is not None:
                yield from map(json.dumps, rows)
                return
            self.single_objects.add(file)
        yield text
        while reader.peek():
            yield reader.value()[1]


class _Reader:
    """Parses one value after another, and holds only the text around the current one."""

    def __init__(self, pieces: Iterator[bytes], path: str, limit: int) -> None:
        self._pieces, self._path, self._limit = pieces, path, limit
        self._text, self._at, self._line = "", 0, 1  # The text starts in this line.
        self._take("\ufeff")

    def items(self) -> Iterator[str]:
        """The objects of an array. An item that is an array has its positions as keys."""
        self._take("[")
        is_first = True
        while not self._take("]"):
            if not (is_first or self._take(",")):
                raise self._error("Expecting ',' or ']'", self._at)
            (value, text), is_first = self.value(), False
            yield json.dumps(dict(enumerate(value))) if isinstance(value, list) else text
        if self.peek():
            raise self._error("Text follows the array", self._at)

    def peek(self) -> str:
        """Skip spaces, and return the next character, or nothing at the end of the file."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _take(self, mark: str) -> bool:
        found = self.peek() == mark
        self._at += found
        return found

    def value(self) -> tuple[Any, str]:
        """The next value and its text."""
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except ValueError as error:
                # The text may only be cut short, so this is a fault once no more can come.
                fault, at = json_syntax.fault(error), getattr(error, "pos", self._at)
                if len(self._text) - self._at > self._limit:
                    fault += f", or a value is longer than {self._limit >> 20} MiB"
                elif self._read_more():
                    continue
                raise self._error(fault, at) from None
            text, self._at = self._text[self._at : end], end
            return value, text

    def _read_more(self) -> bool:
        """Drop the parsed text, and at least double the rest."""
        rest, pieces, size = self._text[self._at :], [], 0
        for piece in self._pieces:
            pieces.append(piece)
            if (size := size + len(piece)) > min(len(rest), self._limit - len(rest)):
                break
        if not size:
            return False
        self._line += self._text.count("\n", 0, self._at)
        data = b"".join([rest.encode(), *pieces])
        if json_syntax.is_deeper(data, MAX_DEPTH + 2):  # A frame adds two levels to its rows.
            raise json_syntax.depth_error(repr(self._path))
        self._text, self._at = data.decode(), 0
        return True

    def _error(self, fault: str, at: int) -> DataError:
        line = self._line + self._text.count("\n", 0, at)
        place = f"before {self._text[at : at + 40]!r}" if at < len(self._text) else "at its end"
        return DataError(
            f"The text in line {line} of {self._path!r} is not JSON {place}: {fault}. "
            "JSON has no trailing commas or comments, and a file holds one array or else objects."
        )


def _first_line(text: bytes) -> tuple[bytes, bool]:
    """The first line, and whether more than spaces follow it."""
    line = text.partition(b"\n")[0].partition(b"\r")[0]
    return line.rstrip(), len(text.rstrip()) > len(line)


def _as_lines(texts: Iterable[str]) -> Iterator[bytes]:
    rows, size = [], 0
    for text in texts:
        # Valid JSON has no raw line end inside a string.
        rows.append(text.replace("\n", "").replace("\r", "") + "\n")
        if (size := size + len(text)) >= lines.BLOCK_BYTES:
            yield "".join(rows).encode()
            rows, size = [], 0
    yield "".join(rows).encode()
