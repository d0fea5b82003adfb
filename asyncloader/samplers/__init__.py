"""Orders in which to read a dataset. Each is a pure function of its seed and the epoch."""

from asyncloader.samplers._block_shuffle import BlockShuffle
from asyncloader.samplers._by_length import ByLength
from asyncloader.samplers._random import Random
from asyncloader.samplers._sequential import Sequential
from asyncloader.samplers._weighted import Weighted

__all__ = ["BlockShuffle", "ByLength", "Random", "Sequential", "Weighted"]
