"""A `File` in an object store or on a web server."""

import bisect
import io
import json
import threading
import uuid
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from asyncloader.datasets._io.file import Bytes, File
from asyncloader.datasets._io.remote import objects
from asyncloader.datasets._io.remote.cache import BLOCK, Cache
from asyncloader.datasets._io.remote.failures import RangeIgnored, RangeOutside
from asyncloader.datasets._io.remote.objects import ObjectVersion
from asyncloader.datasets._io.remote.store import Store
from asyncloader.datasets._io.remote.stream import RangeStream
from asyncloader.datasets._io.remote.urls import Location
from asyncloader.errors import DownloadError, MissingFileError

_T = TypeVar("_T")
_R = TypeVar("_R")
_GAP = 1 << 17  # Up to this many unwanted bytes are fetched to save a request.
_MOST_BYTES = 1 << 23  # A longer range is split into requests that run in parallel.


class _Span(NamedTuple):
    """The bytes of one request, and each (start, end) within them that is wanted."""

    start: int
    end: int
    cuts: list[tuple[int, int]]

    def cut(self, data: memoryview) -> list[bytes]:
        return [bytes(data[start:end]) for start, end in self.cuts]


class RemoteFile(File):
    """Every answer is checked against the size and version that the object had at first."""

    remote = True

    def __init__(self, store: Store, url: str, listed: ObjectVersion | None) -> None:
        self._store, self._location = store, Location(url)
        self.path = self._location.path
        self._seen = listed or objects.current_version(store, self._location)
        self.size = self._seen.size
        # With no version, nothing that an earlier run kept can be trusted.
        self.version = self._seen.version or uuid.uuid4().hex
        self._identity = json.dumps([url, store.service(), self.size, self.version])
        self._downloading = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_downloading": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _downloading=threading.Lock())

    def _open_stored(self) -> io.BufferedReader:
        return io.BufferedReader(RangeStream(self))

    def release(self) -> None:
        self._store.release()

    def _map(self, function: Callable[[_T], _R], items: Sequence[_T]) -> list[_R]:
        return self._store.each_file(function, items)

    def _read_ranges(self, ranges: list[tuple[int, int]]) -> list[Bytes]:
        needed = sorted((start, end) for start, end in ranges if start < end)
        spans = _blocks(needed, self.size) if self._store.cache else _merged(needed)
        firsts = [span.start for span in spans]
        places = []
        for start, end in ranges:
            place, number = [], bisect.bisect_right(firsts, start) - 1
            while start < end:
                span = spans[number]
                place.append((number, len(span.cuts)))
                span.cuts.append((start - span.start, min(end, span.end) - span.start))
                start, number = span.end, number + 1
            places.append(place)
        pieces = self._read(spans)
        return [b"".join([pieces[number][cut] for number, cut in place]) for place in places]

    def _read(self, spans: Sequence[_Span]) -> list[list[bytes]]:
        found = [self._cached(span) for span in spans]
        missing = [span for span, pieces in zip(spans, found, strict=True) if pieces is None]
        try:
            fetched = iter(self._store.each_request(self._fetch, missing))
        except RangeIgnored:
            fetched = iter(self._download(missing))
        return [next(fetched) if pieces is None else pieces for pieces in found]

    def _cached(self, span: _Span) -> list[bytes] | None:
        if (cache := self._store.cache) is None:
            return None
        return cache.read(self._identity, span.start // BLOCK, span.end - span.start, span.cuts)

    def _fetch(self, span: _Span) -> list[bytes]:
        length = span.end - span.start
        options = {} if length == self.size else {"range": (span.start, span.end)}
        try:
            data = self._store.request(self._location, lambda c: self._body(c, length, **options))
        except RangeOutside:
            raise self._changed(None) from None
        except MissingFileError:
            raise self._removed() from None
        if self._store.cache:
            self._store.cache.write(self._identity, span.start // BLOCK, data)
        return span.cut(data)

    def _download(self, spans: Sequence[_Span]) -> list[list[bytes]]:
        """Read from a server that sends only whole objects, in one pass that caches every block."""
        cache = self._store.cache
        if sum(end - start for span in spans for start, end in span.cuts) >= self.size:
            data = self._store.request(self._location, lambda client: self._body(client, self.size))
            if cache:
                for at in range(0, self.size, BLOCK):
                    cache.write(self._identity, at // BLOCK, data[at : at + BLOCK])
            return [span.cut(data[span.start : span.end]) for span in spans]
        if cache is None or self.size > cache.most_bytes * 0.8:
            raise DownloadError(
                f"The server of {self.path!r} ignores Range, so each read would fetch all its "
                f"{self.size} bytes. Pass cache= a folder, and cache_bytes= well above that size."
            ) from None
        with self._downloading:
            found = [pieces for span in spans if (pieces := self._cached(span)) is not None]
            if len(found) == len(spans):
                return found
            return self._store.request(self._location, lambda c: self._copy(c, cache, spans))

    def _copy(self, client: Any, cache: Cache, spans: Sequence[_Span]) -> list[list[bytes]]:
        by_start = {span.start: span for span in spans}
        found, held, start = [], b"", 0
        for chunk in self._answer(client).stream(BLOCK):
            held += chunk
            while len(held) >= BLOCK or (held and start + len(held) == self.size):
                block, held = memoryview(held[:BLOCK]), held[BLOCK:]
                cache.write(self._identity, start // BLOCK, block)
                if start in by_start:
                    found.append(by_start[start].cut(block))
                start += len(block)
        _check_length(start + len(held), self.size)
        return found

    def _body(self, client: Any, length: int, **options: Any) -> memoryview:
        data = memoryview(self._answer(client, **options).bytes())
        _check_length(len(data), length)
        return data

    def _answer(self, client: Any, **options: Any) -> Any:
        # If-Match is not used, because some servers ignore it and a weak ETag never meets it.
        answer = client.get(self._location.key, options=options)
        now = ObjectVersion.of(answer.meta)
        if now != self._seen:
            raise self._changed(now.size)
        return answer


def read_whole(store: Store, url: str, listed: ObjectVersion | None) -> bytes:
    """Read an object, which may be empty. Unless a listing gave its version, any will do."""
    location = Location(url)

    def get(client: Any) -> bytes:
        answer = client.get(location.key)
        size, data = answer.meta["size"], bytes(answer.bytes())
        _check_length(len(data), size)
        return data

    if listed is None and store.cache is None:
        return store.request(location, get)
    file = RemoteFile(store, url, listed)
    return file._head(file.size)


def _check_length(received: int, promised: int) -> None:
    if received != promised:
        raise EOFError(f"{received} bytes came in place of {promised}")


def _merged(ranges: Sequence[tuple[int, int]]) -> list[_Span]:
    """Spans that cover sorted ranges, and the small gaps between them."""
    runs: list[list[int]] = []
    for start, end in ranges:
        if runs and start <= runs[-1][1] + _GAP:
            runs[-1][1] = max(runs[-1][1], end)
        else:
            runs.append([start, end])
    return [
        _Span(at, min(at + _MOST_BYTES, end), [])
        for start, end in runs
        for at in range(start, end, _MOST_BYTES)
    ]


def _blocks(ranges: Sequence[tuple[int, int]], size: int) -> list[_Span]:
    """The cache's blocks that the ranges touch."""
    starts = {at for start, end in ranges for at in range(start - start % BLOCK, end, BLOCK)}
    return [_Span(at, min(at + BLOCK, size), []) for at in sorted(starts)]
