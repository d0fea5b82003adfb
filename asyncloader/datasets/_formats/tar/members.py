"""The headers of a ustar, GNU or pax archive.

`tarfile` takes a damaged or missing header for the end of the archive, and spends most of its time
on owners and dates. This reads names and positions only, and accounts for every block.
"""

import functools
import re
import zlib
from collections.abc import Callable, Iterator
from typing import IO

from asyncloader.datasets._formats import headers
from asyncloader.errors import DataError

BLOCK = 512
REPORTED_EVERY = 64
FILE, HARD_LINK, SYMLINK = b"012"
Member = tuple[bytes, int, int, int, bytes]  # It is (name, kind, offset, size, link target).

_MAX_EXTENSION = 1 << 20  # A pax header or a long name may have this many bytes.
_MAX_PADDING = 1 << 20  # By default, tar pads to 10 KiB.
_END = bytes(BLOCK)
_FILES = frozenset(b"0\x007")
_WITHOUT_DATA = frozenset(b"123456")
_EXTENSIONS = frozenset(b"xXLK")
_LONG_NAMES = {ord("L"): b"path", ord("K"): b"linkpath"}
_SPARSE = ord("S")
_ADLER_MODULUS = 65521
# Most pax headers hold only times. A record of n bytes has n - 10 of them for its value.
_ONLY_TIMES = re.compile(
    b"(?:%b)+" % b"|".join(b"%d [acm]time=.{%d}\n" % (n, n - 10) for n in range(32, 10, -1))
)


class _Damaged(Exception):
    """What is wrong with the archive. `members` adds where."""


def text(name: bytes | bytearray) -> str:
    """A name as `tarfile` gives it, whatever the locale."""
    return name.decode("utf-8", "surrogateescape")


def is_header(block: bytes) -> bool:
    """Whether the block has the checksum that it states: its sum, with spaces in that place."""
    return len(block) == BLOCK and zlib.adler32(block) & 0xFFFF == _as_adler(block[148:156])


@functools.lru_cache(4096)
def _as_adler(checksum: bytes) -> int | None:
    """The low half of Adler-32 is one more than the sum of the bytes, and far faster than `sum`."""
    try:
        return (_number(checksum) + sum(checksum) - 8 * ord(" ") + 1) % _ADLER_MODULUS
    except ValueError:
        return None


def members(
    stream: IO[bytes], path: str, limit: int | None, report: Callable[[int], None]
) -> Iterator[Member]:
    """The files and links in stored order. With a `limit`, no more bytes than that are passed.

    `report` is told the position after every `REPORTED_EVERY` members.
    """
    name: bytes | None = None
    extended: dict[bytes, bytes] = {}
    position = count = 0
    try:
        while is_header(header := _read(stream, BLOCK)):
            kind, offset = header[156], position + BLOCK
            is_extension = kind in _EXTENSIONS
            try:
                if kind in _WITHOUT_DATA:
                    size = 0
                elif is_extension or b"size" not in extended:
                    size = _number(header[124:136])
                else:
                    size = int(extended[b"size"])
            except ValueError:
                size = -1
            if not 0 <= size < 1 << 43:  # Beyond this, a file system may refuse even to seek.
                raise _Damaged(f"the header at byte {position} has an impossible size")
            if not is_extension:
                name = extended.get(b"path") or _name(header)
            position = offset + size + -size % BLOCK
            if limit is not None and position > limit:
                raise DataError(
                    f"{path!r} unpacks to more than {limit} bytes{_near(name)}, and a compressed "
                    "shard is held in memory. Decompress or split it, or raise max_unpacked_bytes."
                )
            if is_extension:
                _extend(extended, stream, kind, size)
            elif name is not None:
                if kind == _SPARSE or b"sparse" in extended:
                    raise DataError(
                        f"In {path!r}, {text(name)!r} is a sparse file, which cannot be read in "
                        "place. Pack it again without --sparse (on macOS, with --no-read-sparse)."
                    )
                if kind in _FILES:
                    yield name, FILE, offset, size, b""
                elif kind in (HARD_LINK, SYMLINK):
                    target = extended.get(b"linkpath") or _field(header[157:257])
                    yield name, kind, offset, size, target
                extended.clear()
                if (count := count + 1) % REPORTED_EVERY == 0:
                    report(offset)
            stream.seek(position)
        if header != _END:
            if position == 0:
                raise headers.wrong_format(repr(path), "a tar file", header)
            if len(header) < BLOCK:
                raise _Damaged("it ends before tar's end marker")
            raise _Damaged(f"the header at byte {position} has the wrong checksum")
        if extended:
            raise _Damaged(f"the header at byte {position} is blank")
        _check_end(stream, position)
    except _Damaged as error:
        raise DataError(f"{path!r} is truncated or corrupt{_near(name)}: {error}.") from None


def _read(stream: IO[bytes], size: int) -> bytes:
    try:
        return stream.read(size)
    except DataError as error:  # It cannot be decompressed, or it has changed.
        raise _Damaged(str(error).rpartition(" file: ")[2].removesuffix(".")) from None


def _near(name: bytes | None) -> str:
    return "" if name is None else f" in or after the member {text(name)!r}"


def _field(padded: bytes) -> bytes:
    return padded.partition(b"\0")[0]


def _name(header: bytes) -> bytes:
    name = _field(header[:100])
    if header[345] and header[257:263] == b"ustar\0":  # GNU keeps dates where ustar has a prefix.
        return _field(header[345:500]) + b"/" + name
    return name


def _number(field: bytes) -> int:
    if field[0] == 0x80:  # GNU writes 8 GiB and more in this form.
        return int.from_bytes(field[1:])
    return int(field.partition(b"\0")[0].strip() or b"0", 8)


def _extend(extended: dict[bytes, bytes], stream: IO[bytes], kind: int, size: int) -> None:
    """Note what a pax header or a GNU long name says about the next member."""
    if size > _MAX_EXTENSION:
        raise _Damaged(f"an extended header has {size} bytes, and the limit is {_MAX_EXTENSION}")
    if len(data := _read(stream, size)) < size:
        raise _Damaged("it ends inside an extended header")
    if kind in _LONG_NAMES:
        extended[_LONG_NAMES[kind]] = _field(data)
        return
    if _ONLY_TIMES.fullmatch(data):
        extended[b"other"] = b""
        return
    start = 0
    while start < size:  # Each record is b"<its own length> <key>=<value>\n".
        digits = data[start : start + 8].partition(b" ")[0]
        end = start + int(digits) if digits.isdigit() else start
        key, equals, value = data[start + len(digits) + 1 : end].partition(b"=")
        if end > size or not equals or not value.endswith(b"\n"):
            raise _Damaged("a pax header is malformed")
        if key in (b"path", b"linkpath", b"size"):
            extended[key] = value[:-1]
        else:  # The value is dropped, so that a chain of headers cannot fill memory.
            extended[b"sparse" if key.startswith(b"GNU.sparse.") else b"other"] = b""
        start = end


def _check_end(stream: IO[bytes], position: int) -> None:
    """Reading to the end also makes a decompressor check its checksum."""
    rest = _read(stream, _MAX_PADDING)
    if rest.count(0) < len(rest):
        raise _Damaged(
            f"data follows the end marker at byte {position}. If archives were joined with `cat`, "
            "list them apart or join them with `tar --concatenate`"
        )
    if len(rest) == _MAX_PADDING:
        raise _Damaged(f"zeros go on from byte {position}, as an unfinished download leaves them")
