"""Orders in which to read a dataset.

An order depends only on the sampler's arguments, its seed and the epoch. `seed=None` means the
loader's seed, or 0 outside a loader. A `size` is an integer below 2**63, or anything with a length.
The orders are not meant for cryptography.

You can also iterate over a sampler yourself. Each new loop is the next epoch and ends the loop
before it, so keep one iterator to take an epoch in pieces. A loader keeps its own place in a
built-in sampler, so save the loader's state rather than the sampler's.
"""

from asyncloader.samplers._block_shuffle import BlockShuffle
from asyncloader.samplers._by_length import ByLength
from asyncloader.samplers._random import Random
from asyncloader.samplers._sequential import Sequential
from asyncloader.samplers._weighted import Weighted

__all__ = ["BlockShuffle", "ByLength", "Random", "Sequential", "Weighted"]
