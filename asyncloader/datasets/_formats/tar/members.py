"""The headers of a ustar, GNU or pax archive.

`tarfile` takes a damaged or missing header for the end of the archive, and spends most of its time
on owners and dates. This reads names and positions only, and accounts for every block.
"""

import zlib
from collections.abc import Iterator
from typing import IO

from asyncloader.datasets._formats import headers
from asyncloader.errors import DataError

BLOCK = 512
FILE, HARD_LINK, SYMLINK = b"012"
Member = tuple[bytes, int, int, int, bytes]  # It is (name, kind, offset, size, link target).

_MAX_EXTENSION = 1 << 20  # A pax header or a long name may have this many bytes.
_MAX_PADDING = 1 << 20  # By default, tar pads to 10 KiB.
_END = bytes(BLOCK)
_FILES = b"0\x007"
_WITHOUT_DATA = b"123456"
_EXTENSIONS = b"xXLK"
_SPARSE = ord("S")
_ADLER_MODULUS = 65521


class _Damaged(Exception):
    """What is wrong with the archive. `members` adds where."""


def text(name: bytes | bytearray) -> str:
    """A name as `tarfile` gives it, whatever the locale."""
    return name.decode("utf-8", "surrogateescape")


def is_header(block: bytes) -> bool:
    """Whether the block has the checksum that it states: its sum, with spaces in that place."""
    try:
        stated = _number(block[148:156])
    except ValueError:
        return False
    # The low half of Adler-32 is one more than the sum of the bytes, and far faster than `sum`.
    total = (zlib.adler32(block) & 0xFFFF) - 1 - sum(block[148:156]) + 8 * ord(" ")
    return len(block) == BLOCK and (total - stated) % _ADLER_MODULUS == 0


def members(stream: IO[bytes], path: str, limit: int | None) -> Iterator[Member]:
    """The files and links in stored order. With a `limit`, no more bytes than that are passed."""
    name: bytes | None = None
    extended: dict[bytes, bytes] = {}
    position = 0
    try:
        while (header := _read(stream, BLOCK)) != _END:
            if not is_header(header):
                if position == 0:
                    raise headers.wrong_format(repr(path), "a tar file", header)
                if len(header) < BLOCK:
                    raise _Damaged("it ends before tar's end marker")
                raise _Damaged(f"the header at byte {position} has the wrong checksum")
            kind, offset = header[156], position + BLOCK
            size = _size(header, extended, position)
            if kind not in _EXTENSIONS:
                name = extended.get(b"path") or _name(header)
            position = offset + size + -size % BLOCK
            if limit is not None and position > limit:
                raise DataError(
                    f"{path!r} unpacks to more than {limit} bytes{_near(name)}, and a compressed "
                    "shard is held in memory. Decompress or split it, or raise max_unpacked_bytes."
                )
            if kind in _EXTENSIONS:
                extended.update(_extension(stream, kind, size))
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
            stream.seek(position)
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
    if field.startswith(b"\x80"):  # GNU writes 8 GiB and more in this form.
        return int.from_bytes(field[1:])
    return int(field.partition(b"\0")[0].strip() or b"0", 8)


def _size(header: bytes, extended: dict[bytes, bytes], position: int) -> int:
    if header[156] in _WITHOUT_DATA:
        return 0
    try:
        is_overridden = b"size" in extended and header[156] not in _EXTENSIONS
        size = int(extended[b"size"]) if is_overridden else _number(header[124:136])
    except ValueError:
        size = -1
    if not 0 <= size < 1 << 43:  # Beyond this, a file system may refuse even to seek.
        raise _Damaged(f"the header at byte {position} has an impossible size")
    return size


def _extension(stream: IO[bytes], kind: int, size: int) -> dict[bytes, bytes]:
    """What a pax header or a GNU long name says about the next member."""
    if size > _MAX_EXTENSION:
        raise _Damaged(f"an extended header has {size} bytes, and the limit is {_MAX_EXTENSION}")
    if len(data := _read(stream, size)) < size:
        raise _Damaged("it ends inside an extended header")
    if kind in b"LK":
        return {b"path" if kind == ord("L") else b"linkpath": _field(data)}
    records, start = {}, 0
    while start < size:  # Each record is b"<its own length> <key>=<value>\n".
        digits = data[start : start + 8].partition(b" ")[0]
        end = start + int(digits) if digits.isdigit() else start
        key, equals, value = data[start + len(digits) + 1 : end].partition(b"=")
        if end > size or not equals or not value.endswith(b"\n"):
            raise _Damaged("a pax header is malformed")
        if key in (b"path", b"linkpath", b"size"):
            records[key] = value[:-1]
        else:  # The value is dropped, so that a chain of headers cannot fill memory.
            records[b"sparse" if key.startswith(b"GNU.sparse.") else b"other"] = b""
        start = end
    return records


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
