"""The sequences of Megatron's `.bin` and `.idx` pairs."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from asyncloader._util import filenames, forks
from asyncloader._util.columns import by_part
from asyncloader._util.dtypes import Array, native
from asyncloader._util.layout import Field
from asyncloader.datasets._formats.megatron.pairs import find_pairs
from asyncloader.datasets._formats.megatron.shard import Shard
from asyncloader.datasets._formats.rows import check_joinable, map_files
from asyncloader.datasets._io.file import first_remote, named
from asyncloader.datasets._protocol import RowDataset

_T = TypeVar("_T")


class MegatronDataset(RowDataset):
    """The sequences in Megatron's pairs of `.bin` and `.idx` files, each as an array of ids.

    `paths` names each pair by its prefix or by either file, or is a glob or a folder. The ids keep
    their stored dtype, or get one that holds those of all files. Files may be URLs, with
    `storage_options`, `cache` and `cache_bytes` as in `open_files`.
    """

    def __init__(
        self,
        paths: filenames.Paths,
        *,
        storage_options: Mapping[str, Any] | None = None,
        cache: filenames.PathLike | None = None,
        cache_bytes: int | None = None,
    ) -> None:
        found = find_pairs(
            paths, storage_options=storage_options, cache=cache, cache_bytes=cache_bytes
        )
        pairs = {pair.idx: pair for pair in found}
        files = [file for pair in found for file in pair if file]
        try:
            self._al_shards = shards = map_files(lambda idx: Shard(pairs[idx]), list(pairs))
        finally:
            for file in files:
                file.release()
        used = [shard for shard in shards if shard.count] or shards
        check_joinable("Ids", ((shard.path, Field((), native(shard.dtype))) for shard in used))
        self._al_dtype = native(functools.reduce(np.promote_types, (s.dtype for s in used)))
        self._al_bounds = np.cumsum([0, *(shard.count for shard in shards)], dtype=np.int64)
        self._al_reader = first_remote(files) or files[0]
        alike = all(shard.dtype == self._al_dtype for shard in used)
        self._al_reads_in_place = alike and not self._al_reader.remote
        self._al_file_starts = self._al_bounds
        super().__init__(int(self._al_bounds[-1]), Field((), object), files=files)

    @property
    def lengths(self) -> Array:
        """The number of tokens in each sequence, as read-only int32. It is read on first use."""
        lengths: Array = self._al_lengths
        return lengths

    @property
    def modes(self) -> Array | None:
        """Each sequence's int8 mode in a multimodal corpus, and otherwise None."""
        if not any(shard.has_modes and shard.count for shard in self._al_shards):
            return None
        modes: Array = self._al_modes
        return modes

    @forks.cached_property
    def _al_lengths(self) -> Array:
        lengths = np.empty(len(self), np.int32)
        parts = zip(self._al_shards, np.split(lengths, self._al_bounds[1:-1]), strict=True)
        self._al_each(lambda shard, out: shard.read_lengths(out), list(parts))
        lengths.flags.writeable = False
        return lengths

    @forks.cached_property
    def _al_modes(self) -> Array:
        modes = np.concatenate(self._al_reader._map(Shard.modes, self._al_shards))
        modes.flags.writeable = False
        return modes

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return {name: state[name] for name in state.keys() - {"_al_lengths", "_al_modes"}}

    def read_rows(self, indices: Array, out: Any) -> None:
        tokens, lengths = self._al_tokens(indices)
        bounds = itertools.pairwise([0, *lengths.cumsum().tolist()])
        out[:] = np.fromiter((tokens[a:b].copy() for a, b in bounds), object, len(out))

    def _al_span_reader(self) -> Callable[[Array, Array, Array], Array] | None:
        plain = type(self) is MegatronDataset and self._al_dtype.kind != "f"
        return self._al_spans if plain else None

    def _al_spans(self, indices: Array, starts: Array, counts: Array) -> Array:
        shards, dtype = self._al_shards, self._al_dtype
        if not self._al_reads_in_place:
            return self._al_tokens(indices, starts, counts)[0]
        ranges, ends = np.empty((len(indices), 3), np.int64), counts.cumsum()
        ranges[:, 0], ranges[:, 1], ranges[:, 2] = starts, ends - counts, counts
        ranges *= dtype.itemsize
        out = np.empty(ends[-1], dtype)
        if len(shards) == 1:
            shards[0].read_spans(indices, ranges, out)
            return out
        for number, places, rows in by_part(self._al_bounds, indices):
            shards[number].read_spans(rows, ranges[places], out)
        return out

    def _al_tokens(
        self, indices: Array, starts: Array | None = None, counts: Array | None = None
    ) -> tuple[Array, Array]:
        """These sequences joined in one read-only array, and the number of tokens from each.

        With `starts` and `counts`, which must lie within the sequences, only those are read.
        """
        shards, groups = self._al_shards, by_part(self._al_bounds, indices)
        table: Array = np.empty((4, len(indices)), np.int64)
        owners, offsets, lengths, widths = table
        entries = self._al_each(Shard.entries, [(shards[n], rows) for n, _, rows in groups])
        for (number, places, _), entry in zip(groups, entries, strict=True):
            offsets[places], lengths[places] = entry
            owners[places], widths[places] = number, shards[number].dtype.itemsize
        if starts is not None and counts is not None:
            offsets, lengths = offsets + starts * widths, counts
        used = np.flatnonzero(lengths)
        return self._al_joined(owners[used], offsets[used], (lengths * widths)[used]), lengths

    def _al_joined(self, owners: Array, offsets: Array, sizes: Array) -> Array:
        """The ids in these ranges of bytes of these shards. Neighbours are read as one."""
        if not len(owners):
            return np.empty(0, self._al_dtype)
        goes_on = (owners[1:] == owners[:-1]) & (offsets[1:] == (offsets + sizes)[:-1])
        firsts = np.flatnonzero(np.concatenate([[True], ~goes_on]))
        owners, offsets, sizes = owners[firsts], offsets[firsts], np.add.reduceat(sizes, firsts)
        order = owners.argsort(kind="stable")
        shards = [self._al_shards[number] for number in owners[order].tolist()]
        requests, at = list[Any](), 0
        for shard, ranges in itertools.groupby(shards):
            own = order[at : (at := at + len(list(ranges)))]
            requests.append((shard.bin, offsets[own].tolist(), sizes[own].tolist()))
        pieces = self._al_reader._read_together(requests)
        for n, shard in enumerate(shards):
            if shard.dtype != self._al_dtype:
                pieces[n] = np.frombuffer(pieces[n], shard.dtype).astype(self._al_dtype).data
        joined = b"".join([pieces[n] for n in order.argsort().tolist()])
        return np.frombuffer(joined, self._al_dtype)

    def _al_each(self, function: Callable[..., _T], calls: Sequence[tuple[Any, ...]]) -> list[_T]:
        return self._al_reader._map(lambda arguments: function(*arguments), calls)

    def locate(self, index: int) -> str:
        number = int(self._al_bounds.searchsorted(index, "right")) - 1
        return f"{self._al_shards[number].path}, sequence {index - self._al_bounds[number]}"

    def _al_details(self) -> list[str]:
        shards = self._al_shards
        where = named([shard.path for shard in shards], "shards")
        tokens = sum(shard.bin.size // shard.dtype.itemsize for shard in shards if shard.bin)
        return [f"{tokens} {self._al_dtype} tokens in {where}"]
