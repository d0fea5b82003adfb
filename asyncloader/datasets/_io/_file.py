"""What a reader of a format may ask of a file, wherever it lies."""

import io
from abc import ABC, abstractmethod
from collections.abc import Iterable

from asyncloader.errors import DataError

Bytes = bytes | bytearray | memoryview


class File(ABC):
    """A file as it was when the dataset was made. It is thread-safe, not empty, and pickles."""

    path: str  # for messages: an absolute path, or a URL without its secrets
    size: int
    remote: bool
    version: str  # differs once the file has changed: its modification time, or its ETag

    @abstractmethod
    def stream(self) -> io.BufferedReader:
        """A seekable binary file of the caller's own, to be closed by the caller."""

    @abstractmethod
    def read_ranges(self, starts: Iterable[int], lengths: Iterable[int]) -> list[Bytes]:
        """The bytes of each range, which may come in any order and overlap. It blocks.

        Give all ranges in one call: remote ones are then merged and fetched concurrently.
        A `DataError` says that the file has changed, or that a range lies outside it.
        """

    @abstractmethod
    def release(self) -> None:
        """Let go of descriptors and connections without blocking. Later reads open them again."""

    def _ranges(self, starts: Iterable[int], lengths: Iterable[int]) -> list[tuple[int, int]]:
        """Each (start, end), checked against the size."""
        ranges = [(int(s), int(s) + int(n)) for s, n in zip(starts, lengths, strict=True)]
        for start, end in ranges:
            if not 0 <= start <= end <= self.size:
                raise DataError(
                    f"{self.path!r} is truncated or damaged: it has {self.size} bytes, "
                    f"but bytes {start} to {end} are needed."
                )
        return ranges
