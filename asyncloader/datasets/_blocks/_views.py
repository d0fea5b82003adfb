"""The blocks of datasets that are views of other datasets."""

from collections.abc import Sequence

import numpy as np

from asyncloader._util.dtypes import Array
from asyncloader.datasets._blocks._cache import Blocks

_MAX_RUNS = 1 << 16  # A dataset without blocks is cut into at most this many runs.


def of_subset(base: Blocks | None, chosen: range | Array) -> Blocks | None:
    """The blocks that hold the chosen samples. Each costs as much to decode as it did before."""
    if base is None or len(chosen) == 0:
        return None
    samples = None
    if isinstance(chosen, range) and chosen.step > 0 and base.samples is None:
        step = chosen.step if len(chosen) > 1 else 1
        counts = np.diff((-((chosen.start - base.bounds) // step)).clip(0, len(chosen)))
    else:
        places = np.asarray(chosen, np.int64)
        if base.samples is not None:
            inverse = np.empty_like(base.samples)
            inverse[base.samples] = np.arange(len(inverse))
            places = inverse[places]
        if (places[1:] < places[:-1]).any():
            samples = places.argsort(kind="stable").astype(np.int64, copy=False)
            places = places[samples]
        counts = np.diff(places.searchsorted(base.bounds))
    counts = counts[counts > 0]
    nbytes = -(-base.nbytes * len(counts) // _count(base))
    return Blocks(np.append(0, counts.cumsum()), nbytes, base.reserve, samples, base.caches)


def of_concat(parts: Sequence[Blocks | None], starts: Sequence[int], length: int) -> Blocks | None:
    """The blocks of each part in turn. A part that has none is cut into runs of a like size."""
    blocked = [part for part in parts if part is not None and _count(part)]
    if not blocked:
        return None
    typical = sum(int(part.bounds[-1]) for part in blocked) // sum(map(_count, blocked))
    scattered = any(part.samples is not None for part in blocked)
    samples = np.arange(length, dtype=np.int64) if scattered else None
    firsts = []
    for part, start, stop in zip(parts, starts, [*starts[1:], length], strict=True):
        if part is None:
            run = max(typical, (stop - start) // _MAX_RUNS)
            firsts.append(np.arange(start, stop, run, dtype=np.int64))
        else:
            firsts.append(part.bounds[:-1] + start)
            if samples is not None and part.samples is not None:
                samples[start:stop] = part.samples + start
    bounds = np.append(np.concatenate(firsts), length)
    shares = [(part.reserve, _count(part)) for part in blocked]
    total = int(np.count_nonzero(np.diff(bounds)))

    def reserve(count: int) -> None:
        for reserve_part, own in shares:
            # Twice a part's share of a random choice leaves room for chance.
            reserve_part(min(count, 2 * count * own // total + 4))

    nbytes, caches = sum(part.nbytes for part in blocked), sum(part.caches for part in blocked)
    return Blocks(bounds, nbytes, reserve, samples, caches)


def _count(blocks: Blocks) -> int:
    return int(np.count_nonzero(np.diff(blocks.bounds)))
