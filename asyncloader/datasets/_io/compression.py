"""gzip, zstd, bzip2 and xz data, recognised by its first bytes and decompressed piece by piece."""

import bz2
import io
import lzma
import re
import sys
import zlib
from collections.abc import Iterator
from typing import Any, Literal

from asyncloader._util.exceptions import require
from asyncloader.errors import DataError

Codec = Literal["gzip", "zstd", "bzip2", "xz"]

_PIECE = 1 << 18  # Pieces this large seldom make threads wait for the GIL.
_MAGIC: dict[Codec, re.Pattern[bytes]] = {
    "gzip": re.compile(rb"\x1f\x8b(\x08|\Z)"),
    # The second form is a skippable frame, with which pzstd begins its files.
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
    "bzip2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
    "xz": re.compile(rb"\xfd7zXZ\0"),
}


def detect(stream: io.BufferedReader) -> Codec | None:
    """How a stream that is at its start is compressed, if it is. Its position stays."""
    start = stream.peek()
    return next((codec for codec, magic in _MAGIC.items() if magic.match(start)), None)


def decompressed(stream: io.BufferedReader, codec: Codec, path: str) -> io.BufferedReader:
    """The content, as a stream that seeks only forwards. Closing it closes `stream`."""
    return io.BufferedReader(
        _ForwardStream(stream, content_pieces(stream, codec, path), path), _PIECE
    )


def content_pieces(stream: io.BufferedReader, codec: Codec, path: str) -> Iterator[bytes]:
    """The content of each member in turn. A member's checksum is checked at its end.

    The standard library's file classes are not used, because those for bzip2 and xz take a damaged
    later member for trailing garbage, and end there without an error.
    """
    damaged = f"{path!r} is a truncated or damaged {codec} file"
    data = b""
    while data or (data := stream.read(_PIECE)):
        if not (data := data.lstrip(b"\0")):  # Zeros may pad members.
            continue
        decoder, failure = _decoder(codec)
        while not decoder.eof:
            try:
                piece = decoder.decompress(data, _PIECE)
            except failure as error:
                raise DataError(f"{damaged}: its {codec} data is damaged ({error}).") from None
            data = decoder.unconsumed_tail if codec == "gzip" else b""  # The others keep theirs.
            if piece:
                yield piece
            elif not (decoder.eof or data or (data := stream.read(_PIECE))):
                raise DataError(f"{damaged}: its {codec} data is cut short.")
        data = decoder.unused_data


def _decoder(codec: Codec) -> tuple[Any, type[Exception]]:
    """A decompressor for one member, and the error that it raises for bad data."""
    if codec == "gzip":
        return zlib.decompressobj(16 + zlib.MAX_WBITS), zlib.error
    if codec == "bzip2":
        return bz2.BZ2Decompressor(), OSError
    if codec == "xz":
        return lzma.LZMADecompressor(lzma.FORMAT_XZ), lzma.LZMAError
    module = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    zstd = require(module, purpose="Reading zstd data", install="backports.zstd")
    # `zstd --long=31` writes a window of 2 GiB. Memory is only used as the content fills it.
    options = {zstd.DecompressionParameter.window_log_max: 31}
    return zstd.ZstdDecompressor(options=options), zstd.ZstdError


class _ForwardStream(io.RawIOBase):
    def __init__(self, stored: io.BufferedReader, pieces: Iterator[bytes], path: str) -> None:
        self._stored, self._pieces, self._path = stored, pieces, path
        self._piece = memoryview(b"")
        self._piece_start = self._position = 0
        self._has_failed = False

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        position = offset + (self._position if whence == io.SEEK_CUR else 0)
        if whence == io.SEEK_END or position < self._piece_start:
            raise io.UnsupportedOperation(f"{self._path!r} decompresses forwards only.")
        self._position = position
        return position

    def readinto(self, buffer: Any, /) -> int:
        while self._position >= self._piece_start + len(self._piece):
            if self._has_failed:  # A generator that has raised would seem to have ended.
                raise DataError(f"{self._path!r} cannot be read on after an error. Open it again.")
            self._has_failed = True
            piece = next(self._pieces, b"")
            self._has_failed = False
            self._piece_start += len(self._piece)
            self._piece = memoryview(piece)
            if not piece:
                return 0
        part = self._piece[self._position - self._piece_start :][: len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)

    def readall(self) -> bytes:
        pieces, buffer = [], memoryview(bytearray(_PIECE))
        while count := self.readinto(buffer):
            pieces.append(bytes(buffer[:count]))
        return b"".join(pieces)

    def close(self) -> None:
        self._stored.close()
        super().close()
