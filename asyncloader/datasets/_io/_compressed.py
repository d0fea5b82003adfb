"""gzip, bzip2 and xz files, told by their content and unpacked a bounded piece at a time."""

import bz2
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from typing import IO, Any, Literal

Codec = Literal["gzip", "bzip2", "xz"]

_PIECE = 1 << 18  # large enough that threads seldom meet at the GIL
_MAGIC: dict[Codec, re.Pattern[bytes]] = {
    "gzip": re.compile(rb"\x1f\x8b\x08"),
    "bzip2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
    "xz": re.compile(rb"\xfd7zXZ\0"),
}


class Damaged(Exception):
    """The compressed data is cut short or wrong. The caller knows where, and says so."""


def codec_of(start: bytes) -> Codec | None:
    """How a file that begins with `start` is compressed, if it is."""
    return next((codec for codec, magic in _MAGIC.items() if magic.match(start)), None)


def pieces(stream: IO[bytes], codec: Codec) -> Iterator[bytes]:
    """The content of each stream in the file. A stream's checksum is checked at its end."""
    data = b""
    while data or (data := stream.read(_PIECE)):
        if not (data := data.lstrip(b"\0")):  # padding between streams
            continue
        decoder = _decoder(codec)
        while not decoder.eof:
            try:
                piece = decoder.decompress(data, _PIECE)
            except (zlib.error, lzma.LZMAError, OSError) as error:
                raise Damaged(f"its {codec} data is damaged ({error})") from None
            data = decoder.unconsumed_tail if codec == "gzip" else b""  # the others keep it
            if piece:
                yield piece
            elif not (decoder.eof or data or (data := stream.read(_PIECE))):
                raise Damaged(f"its {codec} data is cut short")
        data = decoder.unused_data


def _decoder(codec: Codec) -> Any:
    if codec == "gzip":
        return zlib.decompressobj(16 + zlib.MAX_WBITS)
    return bz2.BZ2Decompressor() if codec == "bzip2" else lzma.LZMADecompressor(lzma.FORMAT_XZ)


def unpacked(stream: IO[bytes], codec: Codec) -> IO[bytes]:
    """The content as a file that can seek forwards."""
    return io.BufferedReader(_Forward(pieces(stream, codec)), _PIECE)


class _Forward(io.RawIOBase):
    def __init__(self, source: Iterator[bytes]) -> None:
        self._source = source
        self._piece = memoryview(b"")
        self._piece_start = self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        position = offset + (self._position if whence == io.SEEK_CUR else 0)
        if whence == io.SEEK_END or position < self._piece_start:
            raise io.UnsupportedOperation("Compressed data is read forwards only.")
        self._position = position
        return position

    def readinto(self, buffer: Any, /) -> int:
        while self._position >= self._piece_start + len(self._piece):
            self._piece_start += len(self._piece)
            self._piece = memoryview(next(self._source, b""))
            if not self._piece:
                return 0
        part = self._piece[self._position - self._piece_start :][: len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)
