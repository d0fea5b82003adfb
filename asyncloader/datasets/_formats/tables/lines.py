"""Text files as UTF-8 that can be read again from any offset."""

import codecs
import contextlib
import zipfile
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

from asyncloader._util.progress import Progress
from asyncloader.datasets._formats import headers, zips
from asyncloader.datasets._formats.spool import Spool, check_unchanged
from asyncloader.datasets._io.file import File
from asyncloader.errors import DataError, OptionError

BLOCK_BYTES = 1 << 20
MAX_ROW_BYTES = 16 << 20
_BINARY = (b"PAR1\x15", b"\xd0\xcf\x11\xe0", *headers.ZIP)


class Span(NamedTuple):
    """Whole rows of one file."""

    file: int
    start: int  # This is an offset in the file's UTF-8 text.
    length: int
    line: int  # This is the number of its first line, counted from 1.


def count_lines(data: bytes) -> int:
    """The line ends of all three kinds."""
    returns = data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0
    return data.count(b"\n") + returns


def whole_lines(data: bytes) -> int:
    """How many bytes the complete lines take."""
    return max(data.rfind(b"\n"), data.rfind(b"\r")) + 1


class TextFiles:
    """Plain UTF-8 files are read in place. Others are converted once, into a nameless file."""

    def __init__(self, files: list[File], encoding: str) -> None:
        try:
            "a".encode(encoding)
        except (LookupError, TypeError, ValueError):
            raise OptionError(f"encoding must name a text encoding, not {encoding!r}.") from None
        self._encoding, is_utf8 = encoding, codecs.lookup(encoding).name == "utf-8"
        self.files = files
        self._spool = Spool()
        self._in_place = [_is_plain_text(file) and is_utf8 for file in self.files]

    def where(self, file: int, line: int) -> str:
        return f"line {line} of {self.files[file].path!r}"

    def progress(self) -> Progress:
        """A bar for reading every file through with `blocks`."""
        return Progress("Opening", sum(file.size for file in self.files))

    def blocks(
        self, file: int, cut: Callable[[bytes, int], int], bar: Progress
    ) -> Iterator[tuple[Span, bytes]]:
        """Read a file through. `cut(text, line)` is how many bytes its complete rows take.

        Only the thread that makes the dataset calls this.
        """
        pending, start, line, retry_at = b"", 0, 1, 0
        pieces, stored = self._decoded(file), self.files[file]
        if not self._in_place[file]:
            pieces = self._spool.write(stored, pieces)
        while True:
            piece = next(pieces, None)
            pending += piece or b""
            if start == 0 and pending.startswith(codecs.BOM_UTF8):
                pending, start = pending[3:], 3
            if piece is not None and len(pending) < retry_at:
                continue
            # A final return may be half of a line end, and the last line may have none.
            size = cut(pending + b"\n" if piece is None else pending.removesuffix(b"\r"), line)
            data, pending = pending[:size], pending[size:]
            if len(pending) > MAX_ROW_BYTES or len(data) > MAX_ROW_BYTES + BLOCK_BYTES:
                raise DataError(
                    f"The row that starts in {self.where(file, line)} is longer than "
                    f"{MAX_ROW_BYTES >> 20} MiB. Is a line end or a closing quote missing?"
                )
            if data:
                yield Span(file, start, len(data), line), data
            bar.advance(stored.path, len(data) * self._in_place[file])
            start, line = start + len(data), line + count_lines(data)
            retry_at = 0 if data else min(2 * len(pending), MAX_ROW_BYTES)
            if piece is None:
                break
        if b'"' in pending:
            raise DataError(
                f"The row that starts in {self.where(file, line)} has a quote that is never "
                "closed. If quotes are ordinary characters in this file, pass quoted=False."
            )
        bar.advance(stored.path, stored.size * (not self._in_place[file]))
        check_unchanged(stored)
        stored.release()

    def read(self, span: Span) -> bytes:
        """A block's text again. Thread-safe."""
        file = self.files[span.file]
        if self._in_place[span.file]:
            return bytes(file.read_ranges([span.start], [span.length])[0])
        check_unchanged(file)
        return self._spool.read(file, span.start, span.length, lambda: self._decoded(span.file))

    def _decoded(self, file: int) -> Iterator[bytes]:
        decoder, line = codecs.getincrementaldecoder(self._encoding)(), 1
        with _content(self.files[file]) as stream:
            data, text = b"start", b""
            while data:
                data, split_end = stream.read(BLOCK_BYTES), text.endswith(b"\r")
                try:
                    text = decoder.decode(data, not data).encode()
                except UnicodeError as error:
                    if isinstance(error, UnicodeDecodeError):
                        before = error.object[: error.start].decode(error.encoding, "replace")
                        line += count_lines(before.encode(errors="replace"))
                    raise DataError(
                        f"The text in {self.where(file, line)} is not {self._encoding}. Pass the "
                        "file's encoding=, such as 'utf-16' or 'cp1252' for one saved on Windows."
                    ) from None
                line += count_lines(text) - (split_end and text.startswith(b"\n"))
                yield text


@contextlib.contextmanager
def _content(file: File) -> Iterator[IO[bytes]]:
    """The decompressed file or, as in pandas, the only file in a zip archive."""
    with file.open(decompress=True) as stream:
        if file._codec or not stream.peek().startswith(headers.ZIP):  # type: ignore[attr-defined]
            yield stream
            return
        with zips.reporting_damage(file, "zip archive"), zipfile.ZipFile(stream) as archive:
            names = [name for name in archive.namelist() if zips.is_data(name)]
            if len(names) != 1:
                raise DataError(
                    f"{file.path!r} is not plain or compressed text: it is a zip archive of "
                    f"{len(names)} files. Unpack it, or save a workbook as CSV."
                )
            with archive.open(names[0]) as member:
                yield member


def _is_plain_text(file: File) -> bool:
    """Whether it is not compressed. A file that is clearly no table of text is refused."""
    try:
        with _content(file) as stream:
            start = stream.read(32)
    finally:
        file.release()
    if start.startswith((headers.LFS_POINTER, *headers.WEB_PAGE)):
        raise headers.wrong_format(repr(file.path), "a table", start)
    if start.startswith(_BINARY):
        raise DataError(
            f"{file.path!r} is not plain or compressed text: it starts with {start[:4]!r}. Unpack "
            "an archive, save a workbook as CSV, and read Parquet with ParquetDataset."
        )
    return file._codec is None and not isinstance(stream, zipfile.ZipExtFile)
