"""Keyed hashes and the shuffle order.

Saved states hold a position in these orders, so every constant and step here is a stored format
(version 1, the first word of each key). Only exact integer arithmetic and SHAKE-128 are used.
"""

import hashlib
import struct
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from asyncloader._kernels import gather

Indices = NDArray[np.int64]
Words = NDArray[np.uint64]
_Round = Callable[[Indices], Words]

MAX_SIZE = 2**63 - 1

# What a key is for. Each purpose gives draws independent of the others.
SHUFFLE, REPLACEMENT, WEIGHTED, BUCKETS, BATCHES, BLOCKS, WINDOWS, MIXED = range(8)

_VERSION = 1
_SORTED_UP_TO = 4096  # a Feistel network over few values is uneven
_EIGHT_ROUNDS_UP_TO = 2**15  # then six: the wider the digits, the more each round mixes
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)

# These two change the speed, never the order.
_TABLES_UP_TO = 2**28
_BLOCK = 16384


def _keys(count: int, size: int, seed: int, epoch: int, purpose: int, lap: int = 0) -> Words:
    message = struct.pack("<6Q", _VERSION, size, seed, epoch, purpose, lap)
    return np.frombuffer(hashlib.shake_128(message).digest(8 * count), "<u8").astype(np.uint64)


def _mix(words: Words) -> Words:
    """SplitMix64's finaliser, in place: a bijection in which every bit depends on every other."""
    words ^= words >> 30
    words *= 0xBF58476D1CE4E5B9
    words ^= words >> 27
    words *= 0x94D049BB133111EB
    words ^= words >> 31
    return words


def _hashes(keys: Words, start: int, stop: int) -> Words:
    words = _mix(np.arange(start, stop, dtype=np.uint64) * _GOLDEN + keys[0])
    words ^= keys[1]
    return _mix(words)


class KeyedHash:
    """A keyed sequence of uniform 64-bit words, no two of them equal."""

    def __init__(self, size: int, seed: int, epoch: int, purpose: int) -> None:
        self._keys = _keys(2, size, seed, epoch, purpose)

    def words(self, start: int, stop: int) -> Words:
        return _hashes(self._keys, start, stop)

    def fractions(self, start: int, stop: int) -> NDArray[np.float64]:
        """The same draws as floats strictly between 0 and 1."""
        return ((self.words(start, stop) >> 12).astype(np.float64) + 0.5) * 2.0**-52


def _offsets(keys: Words | np.uint64, modulus: int, digits: Indices) -> Words:
    """The round function: a keyed number below `modulus` for each digit."""
    words = _mix(digits.view(np.uint64) * _GOLDEN + keys)
    words >>= 32
    words *= modulus
    words >>= 32
    return words


class _Feistel:
    """A bijection of `range(size)`, made from one of a range larger by about its square root.

    A value is two digits, the low one a power of two. Each in turn moves by a keyed hash of the
    other, modulo its own base, which can be undone whatever the hash is.
    """

    def __init__(self, size: int, keys: Words) -> None:
        self._size = size
        self._bits = (size - 1).bit_length() // 2
        low_base = 1 << self._bits
        high_base = -(-size // low_base)
        self._mask, self._high_base = np.uint64(low_base - 1), np.uint64(high_base)
        self._tables: Words | None = None  # a row for each pair of rounds
        if size <= _TABLES_UP_TO:
            lows, highs = np.arange(low_base, dtype=np.int64), np.arange(high_base, dtype=np.int64)
            moves = (
                _offsets(keys[0::2, None], high_base, lows),
                _offsets(keys[1::2, None], low_base, highs),
            )
            self._tables = np.concatenate(moves, axis=1)
        self._rounds: list[tuple[_Round, _Round]] = (
            [
                (partial(_offsets, high, high_base), partial(_offsets, low, low_base))
                for high, low in keys.reshape(-1, 2)
            ]
            if self._tables is None
            else [(row[:low_base].take, row[low_base:].take) for row in self._tables]
        )

    def take(self, start: int, stop: int) -> Indices:
        """The values at these positions, which lie within the size."""
        if gather.native and self._tables is not None:
            out = np.empty(stop - start, np.int64)
            gather.native.shuffle(self._tables, self._bits, self._high_base, self._size, start, out)
            return out
        positions = np.arange(start, stop, dtype=np.uint64)
        values = self._scramble(positions)
        # Cycle walking: the few values beyond the size are scrambled until they fall inside it.
        outside = (values >= self._size).nonzero()[0]
        while outside.size:
            values[outside] = moved = self._scramble(values[outside])
            outside = outside[moved >= self._size]
        return values.view(np.int64)

    def _scramble(self, values: Words) -> Words:
        low: Words = values & self._mask
        high: Words = values >> np.uint64(self._bits)
        low_digits, high_digits = low.view(np.int64), high.view(np.int64)
        for move_high, move_low in self._rounds:
            high += move_high(low_digits)
            np.minimum(high, high - self._high_base, out=high)  # unsigned: subtracts only if it can
            low += move_low(high_digits)
            low &= self._mask
        high <<= self._bits
        high |= low
        return high


class Permutation:
    """A shuffle of `range(size)` that can be read at any position, from any thread.

    Its start-up and memory are bounded whatever the size. `purpose` and `lap` select further
    independent shuffles for the same seed and epoch, such as one for each pass over the data.
    """

    def __init__(
        self, size: int, seed: int, epoch: int, *, purpose: int = SHUFFLE, lap: int = 0
    ) -> None:
        self.size = size
        keys = _keys(8 if size <= _EIGHT_ROUNDS_UP_TO else 6, size, seed, epoch, purpose, lap)
        self._order: Indices | _Feistel
        if size <= _SORTED_UP_TO:
            # The hashes are distinct, so every sorting algorithm agrees.
            self._order = np.argsort(_hashes(keys, 0, size)).astype(np.int64, copy=False)
        else:
            self._order = _Feistel(size, keys)

    def take(self, start: int, stop: int) -> Indices:
        """A new array of the values at positions `start:stop`. As in a slice, it ends at `size`."""
        start, stop, _ = slice(start, stop).indices(self.size)
        if not isinstance(self._order, _Feistel):
            return self._order[start:stop].copy()
        if stop - start > _BLOCK:
            firsts = range(start, stop, _BLOCK)
            return np.concatenate([self.take(at, min(at + _BLOCK, stop)) for at in firsts])
        return self._order.take(start, max(start, stop))
