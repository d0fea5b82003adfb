"""Fitting documents into rows and writing those rows, with the C extension or without it."""

import bisect

import numpy as np

from asyncloader._kernels import gather
from asyncloader._kernels.gather import Array

IGNORED = -100  # A loss leaves out the tokens that have this label.
IDS, LABELS, POSITIONS = range(3)


def best_fit(sizes: Array, capacity: int) -> Array:
    """The bin of each int64 size from 1 to `capacity`, when they are placed in the order given.

    Each goes where it leaves the least room, and among equals to the bin that was used last.
    """
    bins = np.empty(len(sizes), np.int64)
    if gather.native:
        gather.native.best_fit(np.ascontiguousarray(sizes), capacity, bins)
        return bins
    rooms: list[int] = []  # in rising order
    owners: list[int] = []
    opened = 0
    for item, size in enumerate(sizes.tolist()):
        at = bisect.bisect_left(rooms, size)
        if at == len(rooms):
            room, owner, opened = capacity, opened, opened + 1
        else:
            room, owner = rooms.pop(at), owners.pop(at)
        bins[item] = owner
        if room > size:
            at = bisect.bisect_left(rooms, room - size)
            rooms.insert(at, room - size)
            owners.insert(at, owner)
    return bins


def write_rows(
    field: int, values: Array, segments: Array, eos_id: int, pad_id: int, out: Array
) -> None:
    """Fill `out`, which is contiguous int64, with one field of packed rows.

    Each row of the int64 `segments` says how many of `values` come next, whether `eos_id` follows
    them, and how much padding follows that.
    """
    fill = IGNORED if field == LABELS else pad_id
    if gather.native:
        if (pair := gather.pair_of(values.dtype, out.dtype)) is None:
            values, pair = values.astype(np.int64, copy=False), 0
        values = np.ascontiguousarray(values)
        gather.native.write_rows(field, pair, values, segments, eos_id, fill, out)
        return
    flat, place, taken = out.reshape(-1), 0, 0
    for count, has_eos, padding in segments.tolist():
        end = place + count + has_eos
        if field == POSITIONS:
            flat[place:end] = np.arange(end - place)
            flat[end : end + padding] = np.arange(padding)
        else:
            flat[place : place + count] = values[taken : taken + count]
            flat[place + count : end] = eos_id
            flat[end : end + padding] = fill
            if field == LABELS:
                flat[place] = IGNORED
        place, taken = end + padding, taken + count
