"""Orders in which to read a dataset. Each is a pure function of its seed and the epoch."""

from asyncloader.samplers._by_length import ByLength
from asyncloader.samplers._random import Random
from asyncloader.samplers._sequential import Sequential
from asyncloader.samplers._weighted import Weighted

__all__ = ["ByLength", "Random", "Sequential", "Weighted"]
