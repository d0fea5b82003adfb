"""The order of a `Mix`. The constants and every step here are part of the stored order."""

from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from typing import Any

import numpy as np

from asyncloader._util.permutation import MIXED, Indices, KeyedHash, Permutation
from asyncloader.datasets import _weights
from asyncloader.datasets._mixture import MAX_RUN, PERIOD, Mixture
from asyncloader.samplers._base import IndexSampler, Take
from asyncloader.samplers._block_shuffle import BlockShuffle
from asyncloader.samplers._shard import part_of
from asyncloader.samplers._substitutes import SameSource, Substitutes, Uniform

_SHORT_LAP = 1024  # the laps of a source up to this size are shuffled many at a time
_INSTANT_SOURCES = 32  # decides between inline and a thread, and never changes the order


class _SourceShuffle(BlockShuffle):
    _remedy = "A Mix has no setting for the window, so store smaller blocks or unsorted rows."


class Mixed(IndexSampler):
    """Yields indices into the concatenated sources.

    The epochs are consecutive parts of one endless sequence, which passes over each source again
    and again. One such pass is a lap, and has each sample of the source once.
    """

    def __init__(self, mixture: Mixture, length: int, shuffle: bool | str) -> None:
        super().__init__(None)
        self._mixture, self._length, self._size = mixture, length, mixture.size
        self._shuffle = bool(shuffle)
        self._blocked: dict[int, BlockShuffle] = {}
        for number in sorted(mixture.used()) if shuffle == "blocks" else ():
            if (blocks := _SourceShuffle(mixture.datasets[number]))._window is not None:
                self._blocked[number] = blocks
        self._instant = not self._blocked and len(mixture.sizes) <= _INSTANT_SOURCES

    def __len__(self) -> int:
        return self._length

    def _identity(self) -> dict[str, Any]:
        identity: dict[str, Any] = {
            "kind": "mix",
            "sizes": list(self._mixture.sizes),
            "weights": _weights.stored(self._mixture),
            "shuffle": "blocks" if self._blocked else self._shuffle,
        }
        if self._blocked:
            identity["blocks"] = [[k, b._window, b._digest] for k, b in self._blocked.items()]
        return identity

    def _identity_until(
        self, identity: Mapping[str, Any], epoch: int, position: int
    ) -> Mapping[str, Any]:
        """Check an identity's weights before that place, and return what is left to compare."""
        if identity.get("kind") != "mix":
            return identity
        reached = max(1, epoch * self._length + min(position, self._length))
        _weights.check_agreement(self._mixture, identity.get("weights"), reached)
        rest = {key: value for key, value in identity.items() if key != "weights"}
        if isinstance(blocks := identity.get("blocks"), list):
            used = [[number] for number in self._mixture.used(reached)]
            rest["blocks"] = [b for b in blocks if not isinstance(b, list) or b[:1] in used]
        return rest

    def _weight_changes(self, epoch: int) -> list[int]:
        first = self._cycled(epoch) * self._length
        return [at - first for at, _ in self._mixture.stages if first < at < first + self._length]

    def _cycled(self, epoch: int) -> int:
        return epoch % max(1, PERIOD // self._length)

    def _substitutes(self) -> Substitutes:
        parts = [
            self._blocked[number]._substitutes() if number in self._blocked else Uniform(size)
            for number, size in enumerate(self._mixture.sizes)
        ]
        return SameSource(self._mixture.starts, parts)

    def _order(self, seed: int, epoch: int) -> Take:
        return self._of_rank(seed, epoch, 0, 1)

    def _of_rank(self, seed: int, epoch: int, rank: int, ranks: int) -> Take:
        """The epoch of a rank that mixes its own part of each lap of each source."""
        length = max(1, (self._length - rank + ranks - 1) // ranks)

        def draw_at(position: int) -> int:
            epochs, rest = divmod(position, self._length)
            return epochs * length + (rest - rank + ranks - 1) // ranks

        mixture = self._mixture.renumbered(draw_at) if ranks > 1 else self._mixture
        earlier = self._cycled(epoch) * length

        @cache
        def order(number: int) -> Take:
            size = mixture.sizes[number]
            if not self._shuffle:
                return lambda start, stop: np.arange(start, stop, dtype=np.int64) % size
            own_seed = int(KeyedHash(size, seed, number, MIXED).words(0, 1)[0])
            if (blocks := self._blocked.get(number)) is not None:
                return _laps(size, rank, ranks, lambda *part: blocks._part(own_seed, *part))
            if size <= _SHORT_LAP and ranks == 1:
                return _short_laps(size, own_seed)
            return _laps(size, rank, ranks, lambda *part: _shuffled(size, own_seed, *part))

        def take(start: int, stop: int) -> Indices:
            indices = np.empty(max(0, min(stop, length) - start), np.int64)
            for at in range(0, len(indices), MAX_RUN):
                run = indices[at : at + MAX_RUN]
                for number, first, places in mixture.run(earlier + start + at, len(run)):
                    run[places] = order(number)(first, first + len(places)) + mixture.starts[number]
            return indices

        return take


def _shuffled(size: int, seed: int, lap: int, begin: int, end: int) -> Take:
    take = Permutation(size, seed, lap).take
    return lambda start, stop: take(begin + start, min(begin + stop, end))


def _short_laps(size: int, seed: int) -> Take:
    words = KeyedHash(size, seed, 0, MIXED).words

    def take(start: int, stop: int) -> Indices:
        first = start - start % size
        laps = words(first, stop + -stop % size).reshape(-1, size).argsort(axis=1)
        return laps.ravel()[start - first : stop - first]

    return take


def _laps(size: int, rank: int, ranks: int, part: Callable[[int, int, int], Take]) -> Take:
    """A rank's draws from a source. `part(lap, begin, end)` orders a range of one lap.

    The source's draws go to the ranks in turn, and those that a rank gets in one lap form a range.
    """

    @lru_cache(maxsize=1)
    def run(lap: int, number: int) -> Take:
        return part(lap, *part_of(size, number, ranks))

    def take(start: int, stop: int) -> Indices:
        pieces = []
        while start < stop:
            lap, offset = divmod(start * ranks + rank, size)
            first, number = divmod(offset, ranks)
            pieces.append(run(lap, number)(first, first + stop - start))
            start += len(pieces[-1])
        return np.concatenate(pieces)

    return take
