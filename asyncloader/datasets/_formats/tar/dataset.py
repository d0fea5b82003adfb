"""WebDataset shards: plain ones read in place, compressed ones as blocks."""

import contextlib
import itertools
from collections.abc import Generator, Mapping, Sequence
from typing import Any

import numpy as np

from asyncloader._util import checks, filenames
from asyncloader._util.cores import usable_cores
from asyncloader._util.dtypes import Array
from asyncloader._util.layout import Field
from asyncloader._util.progress import Progress
from asyncloader._util.threads import ThreadPool
from asyncloader.datasets._formats.tar.index import KEY, Index, MemberFilter, Shard, scan
from asyncloader.datasets._io.file import File, first_remote
from asyncloader.datasets._io.opening import open_files
from asyncloader.datasets._protocol import BlockDataset, RowDataset
from asyncloader.errors import OptionError, OptionTypeError

_REMOTE_THREADS = 16
_SCAN_THREADS = 4  # Headers are parsed under the GIL, so more gain nothing.
_GAP_BYTES = 4096  # Copying this much for each field costs less than another read.
_OBJECT_BYTES = 48  # A bytes object and the pointer to it add this much.


class TarDataset(RowDataset):
    """The samples of WebDataset shards, as dicts of `"__key__"` and each field's bytes.

    The constructor reads every header, and unpacks a compressed shard once to do so. Use
    `shuffle="blocks"` for compressed shards.

    Args:
        paths: A path, URL, glob or brace pattern, or a list of them.
        fields: The fields to read. By default all are read, and every sample must have the same.
            `"jpg;png"` takes the first of these that a sample has, and calls it `"jpg"`.
        skip_incomplete: Whether to leave out samples that lack one of `fields`, instead of raising.
        max_unpacked_bytes: A compressed shard that unpacks to more is refused.
        storage_options: The settings of the object store, if you give a URL.
        cache: A local folder that keeps what was fetched from URLs.
        cache_bytes: The most that this folder may hold.
    """

    _al_collates = True

    def __init__(
        self,
        paths: filenames.Paths,
        fields: str | Sequence[str] | None = None,
        *,
        skip_incomplete: bool = False,
        max_unpacked_bytes: int = 2 << 30,
        storage_options: Mapping[str, Any] | None = None,
        cache: filenames.PathLike | None = None,
        cache_bytes: int | None = None,
    ) -> None:
        wanted = MemberFilter(
            None if fields is None else _parse_fields(fields),
            checks.flag("skip_incomplete", skip_incomplete),
            checks.integer("max_unpacked_bytes", max_unpacked_bytes, minimum=1),
        )
        if skip_incomplete and fields is None:
            raise OptionError("skip_incomplete needs fields=, to say what a whole sample has.")
        files = open_files(
            paths, storage_options=storage_options, cache=cache, cache_bytes=cache_bytes
        )
        try:
            bar = Progress("Opening", sum(file.size for file in files))
            with bar, contextlib.closing(_scan_all(files, wanted, bar)) as shards:
                self._al_members = Index(files, shards)
        finally:
            for file in files:
                file.release()
        self._al_unpacked = _UnpackedShards(files, self._al_members)
        self._al_file_starts = self._al_members.bounds
        self._al_remote = first_remote(files)
        self._al_is_compressed = np.array([codec is not None for codec in self._al_members.codecs])
        sample = dict.fromkeys((KEY, *self._al_members.fields), Field((), object))
        super().__init__(
            len(self._al_unpacked), sample, files=files, blocks=self._al_unpacked.blocks
        )

    @property
    def fields(self) -> tuple[str, ...]:
        """What each sample has besides `"__key__"`."""
        return self._al_members.fields

    def read_rows(self, indices: Array, out: Any) -> None:
        index = self._al_members
        out[KEY][:] = index.keys(indices)
        columns, shards = tuple([out[name] for name in index.fields]), index.shards(indices)
        cached = self._al_is_compressed[shards]
        if cached.all():
            self._al_unpacked.read_rows(indices, columns)
            return
        if len(places := np.flatnonzero(cached)):
            unpacked = tuple(np.empty((len(columns), len(places)), object))
            self._al_unpacked.read_rows(indices[places], unpacked)
            for column, values in zip(columns, unpacked, strict=True):
                column[places] = values
        places = np.flatnonzero(~cached)
        places = places[shards[places].argsort(kind="stable")]
        members = np.array(self._al_read_in_place(indices[places], shards[places]), object)
        for number, column in enumerate(columns):
            column[places] = members[number :: len(columns)]

    def _al_read_in_place(self, indices: Array, shards: Array) -> list[bytes]:
        """Each field of each sample in turn. `shards` is sorted."""
        spans = self._al_members.spans[indices]
        starts, sizes = spans[..., 0], spans[..., 1]
        width = starts.shape[1]
        lows, highs = starts.min(1, keepdims=True), (starts + sizes).max(1, keepdims=True)
        step = width  # One read covers this many members.
        if (highs - lows > sizes.sum(1, keepdims=True) + _GAP_BYTES * width).any():
            lows, highs, step = starts, starts + sizes, 1
        firsts, lengths = lows.ravel().tolist(), (highs - lows).ravel().tolist()
        begins, ends = (starts - lows).ravel().tolist(), (starts - lows + sizes).ravel().tolist()

        cuts = [0, *(np.flatnonzero(shards[1:] != shards[:-1]) + 1).tolist(), len(shards)]
        parts = [slice(a * width // step, b * width // step) for a, b in itertools.pairwise(cuts)]
        requests = [
            (self._al_files[shards.item(cut)], firsts[part], lengths[part])
            for cut, part in zip(cuts, parts, strict=False)
        ]
        pieces = (self._al_remote or self._al_files[0])._read_together(requests)
        return [bytes(pieces[n // step][begins[n] : ends[n]]) for n in range(len(begins))]

    def locate(self, index: int) -> str:
        indices = np.array([index])
        path = self._al_files[self._al_members.shards(indices)[0]].path
        return f"{path}, key {self._al_members.keys(indices)[0]!r}"

    def _al_details(self) -> list[str]:
        codecs = self._al_members.codecs
        kinds = sorted({codec or "plain" for codec in codecs})
        shards = f"{len(codecs)} {' and '.join(kinds)} shard{'s' * (len(codecs) > 1)}"
        return [f"fields={list(self.fields)}", shards]


def _parse_fields(fields: Any) -> dict[str, tuple[str, ...]]:
    names = list(fields) if isinstance(fields, list | tuple) else [fields]
    if not all(isinstance(name, str) for name in names):
        raise OptionTypeError(f"fields must be a str or a list of them, not {fields!r}.")
    groups = [tuple(name.lower().split(";")) for name in names if name != KEY]
    parsed = {group[0]: group for group in groups}
    if not groups or len(parsed) < len(groups) or any(KEY in group for group in groups):
        raise OptionError(f"fields must name at least one extension, each once, not {fields!r}.")
    return parsed


def _scan_all(
    files: list[File], wanted: MemberFilter, bar: Progress
) -> Generator[Shard, None, None]:
    """Threads pay while they wait or decompress. On plain local files they only contend."""
    if any(file.remote for file in files):
        threads = _REMOTE_THREADS
    else:
        threads = min(_SCAN_THREADS, usable_cores()) if files[0]._codec else 1
    if threads == 1:
        yield from (scan(file, wanted, bar) for file in files)
        return
    pool = ThreadPool("tar", threads)
    try:
        yield from pool.map(scan, files, itertools.repeat(wanted), itertools.repeat(bar))
        pool.shutdown()
    finally:
        pool.dismiss()


class _UnpackedShards(BlockDataset):
    """Each shard as a block that holds its samples' fields. Only compressed ones are read so."""

    _al_copies = False  # It holds only bytes.

    def __init__(self, files: list[File], index: Index) -> None:
        self._files, self._index = files, index
        sizes = index.spans[..., 1]
        nbytes = int(sizes.sum()) + _OBJECT_BYTES * sizes.size if any(index.codecs) else 0
        fields = (Field((), object),) * len(index.fields)
        super().__init__(np.diff(index.bounds), fields, nbytes=nbytes)

    def read_block(self, block: int, out: Any) -> None:
        index, file = self._index, self._files[block]
        spans = index.spans[index.bounds[block] : index.bounds[block + 1]].reshape(-1, 2)
        # Members are read in stored order, and once however many hard links they have.
        _, firsts, members = np.unique(spans[:, 0], return_index=True, return_inverse=True)
        contents = []
        with file.open(decompress=True) as stream:
            for offset, size in spans[firsts].tolist():
                stream.seek(offset)
                contents.append(stream.read(size))
            stream.seek(1 << 62)  # The checksum is at the end.
            stream.read(1)
        rows = np.array(contents, object)[members].reshape(-1, len(out))
        for number, column in enumerate(out):
            column[:] = rows[:, number]
