"""A shuffle that reads each storage block about once.

The constants and every step here are part of the stored order.
"""

import bisect
from functools import lru_cache
from typing import Any

import numpy as np

from asyncloader._util import checks
from asyncloader._util.exceptions import warn
from asyncloader._util.permutation import BLOCKS, MAX_SIZE, WINDOWS, Indices, Permutation
from asyncloader.datasets._blocks._finder import BlockFinder
from asyncloader.datasets._readers import readers_of, refuse_mixture
from asyncloader.samplers._arguments import digest
from asyncloader.samplers._base import IndexSampler, Take
from asyncloader.samplers._substitutes import SameBlock, Substitutes

_WINDOW_BYTES = 64 << 20
_FEW_BLOCKS, _FEW_BLOCKS_BYTES = 8, 512 << 20  # large blocks get more room, so that some mix
_MIXES_WELL = 16  # blocks in a window; a default below this gets a warning

# These two decide whether the sampler runs inline or on a thread. They never change the order.
_INSTANT_BLOCKS = 1 << 20
_INSTANT_WINDOW_ROWS = 64


class BlockShuffle(IndexSampler):
    """The order of `shuffle="blocks"`, which mixes the rows of at most `window` blocks at a time.

    The default window depends only on the decoded size of the data, never on the machine, and
    `repr()` shows it. Data of up to 128 MiB gets a full shuffle, as does data that has no blocks or
    needs no decoding. Otherwise a window has as many blocks as fit in 64 MiB. If that is fewer than
    8, it has up to 8 as long as they fit in 512 MiB, and always at least one.
    """

    _remedy = (
        "Raise the window as far as memory allows, as in sampler=al.samplers.BlockShuffle(dataset, "
        "window=64), or store smaller blocks. Any window that you set ends this warning."
    )

    def __init__(self, dataset: Any, *, window: int | None = None, seed: int | None = None) -> None:
        super().__init__(seed)
        window = checks.optional_integer("window", window, minimum=1, maximum=MAX_SIZE)
        refuse_mixture(dataset, "BlockShuffle")
        blocks = readers_of(dataset, plain=True).blocks
        self._size = len(dataset)
        self._bounds: Indices | None = None  # of the blocks that hold something
        self._samples: Indices | None = None
        self._window: int | None = None
        self._digest: str | None = None
        if blocks is None or self._size == 0:
            return
        self._bounds, self._samples = np.unique(blocks.bounds), blocks.samples
        count = len(self._bounds) - 1
        self._window = min(count, window or _default_window(count, blocks.nbytes))
        if window is None and self._window < min(count, _MIXES_WELL) and count < self._size:
            warn(
                f"This block shuffle mixes only {self._window} of {count:,} blocks at a time, "
                "because they are large. If the data is sorted, by label for example, that can "
                f"ruin training. {self._remedy}"
            )
        scattered = [] if self._samples is None else [self._samples]
        self._digest = digest(np.concatenate([self._bounds, *scattered]))
        rows = self._size * self._window // count
        self._instant = count <= _INSTANT_BLOCKS and rows >= min(self._size, _INSTANT_WINDOW_ROWS)
        # Reserve two windows: a slow read may still need one while the next is decoded.
        blocks.reserve(2 * self._window)

    def __len__(self) -> int:
        return self._size

    def _identity(self) -> dict[str, Any]:
        return {
            "kind": "blocks",
            "size": self._size,
            "window": self._window,
            "blocks": self._digest,
        }

    def _substitutes(self) -> Substitutes:
        if self._bounds is None:
            return super()._substitutes()
        return SameBlock(self._bounds, self._samples)

    def _order(self, seed: int, epoch: int) -> Take:
        return self._part(seed, epoch, 0, self._size)

    def _part(self, seed: int, epoch: int, begin: int, end: int) -> Take:
        """The order of the rows `begin:end` of the shuffled blocks, laid end to end."""
        if self._bounds is None or self._window is None:
            return Permutation(self._size, seed, epoch).take
        count, samples = len(self._bounds) - 1, self._samples
        blocks = Permutation(count, seed, epoch, purpose=BLOCKS).take(0, count)
        ends = np.diff(self._bounds)[blocks].cumsum()
        shifts = self._bounds[blocks + 1] - ends  # from a row as laid out to its place as stored
        low, high = int(ends.searchsorted(begin, "right")), int(ends.searchsorted(end)) + 1
        # Windows are alike to within one block, so that the last mixes as well as the others.
        windows = -(-(high - low) // self._window)
        cuts = low + np.arange(windows + 1) * (high - low) // windows
        edges = [begin, *ends[cuts[1:-1] - 1].tolist(), end]

        @lru_cache(maxsize=1)
        def window(number: int) -> tuple[Permutation, BlockFinder, Indices]:
            """A window's shuffle, and the blocks and shifts of its rows, counted from its start."""
            edge, own = edges[number], slice(cuts[number], cuts[number + 1])
            shuffle = Permutation(edges[number + 1] - edge, seed, epoch, purpose=WINDOWS, lap=edge)
            return shuffle, BlockFinder(ends[own] - edge), shifts[own] + edge

        def take(start: int, stop: int) -> Indices:
            start, stop = begin + start, min(begin + stop, end)
            pieces = [np.empty(0, np.int64)]
            while start < stop:
                number = bisect.bisect_right(edges, start) - 1
                shuffle, find, own_shifts = window(number)
                rows = shuffle.take(start - edges[number], stop - edges[number])
                pieces.append(rows + own_shifts.take(find(rows)))
                start += len(rows)
            places = np.concatenate(pieces)
            return places if samples is None else samples[places]

        return take


def _default_window(count: int, nbytes: int) -> int:
    if nbytes <= 2 * _WINDOW_BYTES:  # what two windows would take
        return count
    few = min(_FEW_BLOCKS, _FEW_BLOCKS_BYTES * count // nbytes)
    return max(1, few, _WINDOW_BYTES * count // nbytes)
