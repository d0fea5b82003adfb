"""Data that is stored in blocks which must be decoded whole, and a bounded cache of them."""

import functools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from asyncloader._util import forks
from asyncloader._util.dtypes import Array
from asyncloader._util.layout import Field
from asyncloader.datasets._blocks._finder import BlockFinder
from asyncloader.datasets._blocks._packing import PackedScalars
from asyncloader.datasets._blocks._ring import RingBuffer

CACHE_BYTES = 128 << 20  # A cache holds this much unless more is reserved.
_CLAIM_BYTES = 2 << 20  # A thread decodes this much at a time, and leaves the rest to others.
_MARKS_PER_ROW = 256  # Scanning this many flags takes as long as sorting takes for one row.
_OBJECT_BYTES = 1024  # An object counts as this size when the dataset gives no estimate.

Load = Callable[[list[int], list[list[Array]]], None]


@dataclass(frozen=True, eq=False)
class Blocks:
    """Which samples are stored together."""

    bounds: Array  # Block k holds the places `bounds[k]:bounds[k + 1]`, which may be none.
    nbytes: int  # This is the rough decoded size of all blocks, or 0 if they need no decoding.
    reserve: Callable[[int], None]  # It makes the cache hold this many blocks at once.
    samples: Array | None = None  # If set, it holds the index of the sample at each place.
    caches: int = 1  # The blocks are spread over this many caches.
    release: Callable[[], None] = lambda: None  # It empties the cache.

    def rereads(self, batch_size: int) -> float:
        """Roughly how often an epoch of a full shuffle decodes each block."""
        sizes = np.diff(self.bounds)
        count, rows = int(np.count_nonzero(sizes)), int(self.bounds[-1])
        if self.nbytes == 0 or count == 0:
            return 0.0
        held = self.caches * (CACHE_BYTES / self.nbytes + int(sizes.max()) / rows)
        needed = 1 - (1 - 1 / count) ** batch_size  # A batch touches a block with this chance.
        return max(1.0, rows / batch_size * needed * (1 - held))


class BlockCache:
    """Reads rows by decoding their blocks, and keeps the latest blocks. It is thread-safe.

    `fields` has one row's field for each column. Objects are handed out without being copied.

    The cache holds `CACHE_BYTES` or what was reserved, whichever is more, plus the largest block.
    Each row counts as `nbytes / rows` bytes. It pickles without its contents.
    """

    def __init__(
        self, bounds: Sequence[int] | Array, fields: Sequence[Field], nbytes: int | None = None
    ) -> None:
        self._bounds = np.array(bounds, np.int64)
        self._bounds.flags.writeable = False
        self._fields, self._packing = list(fields), PackedScalars(fields)
        self._rows = int(self._bounds[-1])
        if nbytes is None:
            sizes = (_OBJECT_BYTES if f.dtype == object else f.nbytes for f in fields)
            nbytes = self._rows * sum(sizes)
        self._nbytes = int(nbytes)
        own_bytes = sum(field.nbytes for field in self._packing.stored)
        row_bytes = max(1, own_bytes, self._nbytes // max(1, self._rows))
        self._sizes = np.diff(self._bounds)
        self._find = BlockFinder(self._bounds[1:])
        self._largest = int(self._sizes.max(initial=0))
        self._capacity = min(self._rows, CACHE_BYTES // row_bytes + self._largest)
        self._claim_rows = _CLAIM_BYTES // row_bytes
        self._ring: RingBuffer | None = None
        self.loads = 0  # It counts the blocks that have been decoded.
        self._start()
        forks.renew_in_child(self, BlockCache._start)

    def _start(self) -> None:
        """Set up what belongs to the threads of this process."""
        self._changed = threading.Condition(threading.Lock())
        self._loading: set[int] = set()  # A load may outlive its ring.
        if self._ring is not None and not self._ring.complete:
            self._ring = None

    def __getstate__(self) -> tuple[Any, ...]:
        return self._bounds, self._fields, self._nbytes, self._capacity

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        BlockCache.__init__(self, *state[:-1])
        self._capacity = state[-1]

    @property
    def blocks(self) -> Blocks:
        return Blocks(self._bounds, self._nbytes, self._reserve, release=self.release)

    def _reserve(self, count: int) -> None:
        sizes = np.sort(self._sizes[self._sizes > 0])[::-1]
        # Where sizes differ widely, a random choice is far smaller than the largest blocks.
        likely = 3 * count * self._rows // max(1, 2 * len(sizes)) + self._largest
        wanted = min(self._rows, min(int(sizes[:count].sum()), likely) + self._largest)
        with self._changed:
            if wanted > self._capacity:
                self._capacity, self._ring = wanted, None

    def release(self) -> None:
        """Let go of the decoded blocks. Reads in flight finish, and later ones decode again."""
        with self._changed:
            self._ring = None

    def read_into(self, indices: Array, outs: Sequence[Array], load: Load) -> None:
        """Fill one array for each column with the rows at `indices`, which are in range.

        `load(blocks, outs)` fills `outs[k][c]` with column c of block `blocks[k]`. Several threads
        call it at once, but never for the same block. Its error goes to the read that called it,
        and the next read of those blocks tries again.
        """
        if not self._packing.is_used:
            self._read(indices, outs, load)
            return
        stored = self._packing.destinations(outs)
        self._read(indices, stored, load)
        self._packing.unpack(stored, outs)

    def _read(self, indices: Array, outs: Sequence[Array], load: Load) -> None:
        with self._changed:
            if self._ring is None:
                self._ring = RingBuffer(self._bounds, self._packing.stored, self._capacity)
            ring = self._ring
        if ring.complete:
            ring.copy(indices, outs, None)
            return
        blocks = self._find(indices)
        places = None  # These rows of `outs` are still to be filled. None means all.
        while True:
            wanted = self._distinct(blocks)
            held = np.zeros(len(wanted), bool)
            try:
                if self._hold(ring, wanted, held, load):
                    ring.copy(indices + ring.shifts.take(blocks), outs, places)
                    return
                served = np.isin(blocks, wanted[held])
                chosen, left = served.nonzero()[0], (~served).nonzero()[0]
                rows = indices[chosen] + ring.shifts[blocks[chosen]]
                ring.copy(rows, outs, chosen if places is None else places[chosen])
            finally:
                with self._changed:
                    ring.pins[wanted[held]] -= 1
                    self._changed.notify_all()
            indices, blocks = indices[left], blocks[left]
            places = left if places is None else places[left]

    def _distinct(self, blocks: Array) -> Array:
        """Each of these blocks once, in rising order."""
        if len(self._sizes) > _MARKS_PER_ROW * len(blocks):
            return np.array(sorted(set(blocks.tolist())), np.int64)
        marks = np.zeros(len(self._sizes), bool)
        marks[blocks] = True
        return marks.nonzero()[0]

    def _hold(self, ring: RingBuffer, wanted: Array, held: Array, load: Load) -> bool:
        """Pin as many of the wanted blocks as there is room for, and say whether that was all.

        It pins at least one, and marks each in `held`. A thread that holds a block waits only for
        a load, which ends by itself, and never for room. So reads of any size cannot deadlock.
        """
        with self._changed:
            ready = ring.ready[wanted]
            ring.pins[wanted[ready]] += 1
            held[:] = ready
        missing = deque((~held).nonzero()[0].tolist())
        while missing:
            with self._changed:
                claimed = self._claim(ring, wanted, held, missing)
                if missing and not claimed:
                    if wanted.item(missing[0]) not in self._loading and held.any():
                        return False
                    self._changed.wait()
            if claimed:
                self._decode(ring, claimed, load)
        return True

    def _claim(
        self, ring: RingBuffer, wanted: Array, held: Array, missing: deque[int]
    ) -> list[int]:
        """Pin some `missing` places of `wanted`, and return the few blocks to decode for that.

        A block that another thread is decoding goes to the back. One without room stays in front.
        """
        claimed: list[int] = []
        rows = 0
        for _ in range(len(missing)):
            block = wanted.item(missing[0])
            if block in self._loading:
                missing.rotate(-1)
                continue
            if not ring.ready[block]:
                rows += self._sizes.item(block)
                if (claimed and rows > self._claim_rows) or not ring.place(block):
                    break
                claimed.append(block)
            ring.pins[block] += 1
            held[missing.popleft()] = True
        self._loading.update(claimed)
        return claimed

    def _decode(self, ring: RingBuffer, blocks: list[int], load: Load) -> None:
        decoded = False
        try:
            stored = list(map(ring.rows_of, blocks))
            if self._packing.is_used:
                self._packing.fill(stored, functools.partial(load, list(blocks)))
            else:
                load(list(blocks), stored)
            decoded = True
        finally:
            with self._changed:
                self._loading.difference_update(blocks)
                if decoded:
                    ring.filled(blocks)
                    self.loads += len(blocks)
                self._changed.notify_all()
