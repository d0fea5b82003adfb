"""Blocks of remote objects on local disk, for any number of processes.

Format 1, under the user's folder:

    blocks-v1/used          the bytes that entries take, or more: a little-endian uint64 and its
                            CRC-32. Whoever changes the cache holds a `flock` on this file.
    blocks-v1/partial       the entry being written, which gets its name when it is complete
    blocks-v1/ab/abcd...    an entry, named by the SHA-256 of its object's identity and its number

An entry is `ALBLOCK1`, a little-endian CRC-32 for each page of the block, and the block. A page's
CRC covers the entry's name, the page's number as a little-endian uint32, and the page. So nothing
is synced: what a crash or a copy left wrong fails its check, and is fetched again.
"""

import fcntl
import hashlib
import logging
import os
import struct
import time
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from asyncloader._util import checks, filenames
from asyncloader.errors import OptionError, OptionTypeError

BLOCK = 1 << 20
_PAGE = 1 << 14  # A short read checks only the pages that it touches.
_MAGIC = b"ALBLOCK1"
_ENTRIES = "[0-9a-f]" * 2 + "/" + "[0-9a-f]" * 64
_DEFAULT_BYTES = 10 << 30
_DISK_UNIT = 4096
_LOCK_WAIT = 2.0
_TOUCH_AFTER = 60

_log = logging.getLogger("asyncloader")


class Cache:
    """A disk cache that never fails a read. A block that is absent or damaged is a miss."""

    def __init__(self, folder: filenames.PathLike, most_bytes: int | None) -> None:
        if not isinstance(folder, str | bytes | os.PathLike):
            raise OptionTypeError(f"cache must be the path of a folder, not {folder!r}.")
        path = Path(filenames.text(folder)).absolute()
        if filenames.is_url(filenames.text(folder)) or (path.exists() and not path.is_dir()):
            raise OptionError(
                f"cache must be a local folder, not {filenames.shown(str(folder))!r}."
            )
        most_bytes = _DEFAULT_BYTES if most_bytes is None else most_bytes
        self.most_bytes = checks.integer("cache_bytes", most_bytes, minimum=4 * BLOCK)
        self._folder = path / "blocks-v1"
        self._has_warned = False

    def read(
        self, identity: str, number: int, size: int, cuts: Sequence[tuple[int, int]]
    ) -> list[bytes] | None:
        """Each (start, end) of a block of `size` bytes, if all of them are here and sound."""
        name = _name(identity, number)
        try:
            with open(self._folder / name[:2] / name, "rb", buffering=0) as entry:
                pieces = _checked(entry.fileno(), name, size, cuts)
                with suppress(OSError):  # A read-only cache can still be read.
                    if os.fstat(entry.fileno()).st_mtime < time.time() - _TOUCH_AFTER:
                        os.utime(entry.fileno())
                return pieces
        except OSError:
            return None

    def write(self, identity: str, number: int, block: memoryview) -> None:
        name = _name(identity, number)
        head = _MAGIC + _sums(name, 0, block)
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            usage_fd = os.open(self._folder / "used", os.O_RDWR | os.O_CREAT, 0o666)
            try:
                if _lock(usage_fd):
                    self._reserve(usage_fd, _on_disk(len(head) + len(block)))
                    self._publish(name, head, block)
            finally:
                with suppress(OSError):  # A child forked meanwhile would keep the lock.
                    fcntl.flock(usage_fd, fcntl.LOCK_UN)
                os.close(usage_fd)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                _log.warning("Cannot write to the cache in %r: %s", str(self._folder), error)

    def _reserve(self, usage_fd: int, size: int) -> None:
        """Count an entry before it is written, so that a kill leaves the count too high."""
        record = os.pread(usage_fd, 12, 0)
        used = int.from_bytes(record[:8], "little")
        if record != _record(used) or used + size > self.most_bytes:
            used = self._trim(self.most_bytes * 9 // 10 - size)
        os.pwrite(usage_fd, _record(used + size), 0)

    def _trim(self, target: int) -> int:
        """Remove the entries that were used longest ago, and return the size of the rest."""
        entries = []
        for path in self._folder.glob(_ENTRIES):
            with suppress(FileNotFoundError):
                status = path.stat()
                entries.append((status.st_mtime_ns, _on_disk(status.st_size), str(path)))
        used = sum(size for _, size, _ in entries)
        for _, size, name in sorted(entries):
            if used <= target:
                break
            with suppress(FileNotFoundError):
                os.unlink(name)
            used -= size
        return used

    def _publish(self, name: str, head: bytes, block: memoryview) -> None:
        partial = self._folder / "partial"
        try:
            with open(partial, "wb") as entry:
                entry.writelines([head, block])
            (self._folder / name[:2]).mkdir(exist_ok=True)
            os.replace(partial, self._folder / name[:2] / name)
        except OSError:
            partial.unlink(missing_ok=True)
            raise


def _name(identity: str, number: int) -> str:
    return hashlib.sha256(f"{identity}\n{number}".encode()).hexdigest()


def _on_disk(size: int) -> int:
    return size + -size % _DISK_UNIT


def _record(used: int) -> bytes:
    return struct.pack("<QI", used, zlib.crc32(struct.pack("<Q", used)))


def _sums(name: str, first_page: int, pages: memoryview) -> bytes:
    sums = [
        zlib.crc32(pages[at : at + _PAGE], zlib.crc32(name.encode() + struct.pack("<I", page)))
        for page, at in enumerate(range(0, len(pages), _PAGE), first_page)
    ]
    return struct.pack(f"<{len(sums)}I", *sums)


def _checked(fd: int, name: str, size: int, cuts: Sequence[tuple[int, int]]) -> list[bytes] | None:
    head_size = len(_MAGIC) + 4 * -(-size // _PAGE)
    head = os.pread(fd, head_size, 0)
    if not head.startswith(_MAGIC):
        return None
    pieces = []
    low = high = 0
    pages = memoryview(b"")
    for start, end in cuts:
        if not low <= start < end <= high:
            low, high = start - start % _PAGE, min(end + -end % _PAGE, size)
            pages = memoryview(os.pread(fd, high - low, head_size + low))
            sums = _sums(name, low // _PAGE, pages)
            if len(pages) != high - low or not head.startswith(sums, 8 + low // _PAGE * 4):
                return None
        pieces.append(bytes(pages[start - low : end - low]))
    return pieces


def _lock(fd: int) -> bool:
    """`flock` has no timeout, and a holder that is suspended must not hang other processes."""
    deadline = time.monotonic() + _LOCK_WAIT
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        time.sleep(0.002)
    return False
