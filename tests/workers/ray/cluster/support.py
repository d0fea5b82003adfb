"""Datasets that report, wait and die through files, since an actor shares no memory with us."""

import os
import signal
import time
from pathlib import Path

import numpy as np

import asyncloader as al

PATIENCE = 90  # seconds; only a failing test waits this long


class Rows:
    """Gives `(index, draw)`. `read(index)` is called first, and may raise, wait or die."""

    def __init__(self, length, read=int):
        self.length = length
        self.read = read

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.read(index)
        return index, al.rng().integers(2**62)


class ReadLog:
    """A `read` that notes the index and the process."""

    def __init__(self, folder):
        self.path = Path(folder, "log")
        self.path.touch()

    def __call__(self, index):
        with self.path.open("a") as file:
            file.write(f"{index} {os.getpid()}\n")

    def column(self, number):
        return [int(line.split()[number]) for line in self.path.read_text().splitlines()]

    @property
    def indices(self):
        return self.column(0)

    @property
    def pids(self):
        return set(self.column(1))


class KillsItself(ReadLog):
    """Kills its own process at one index, the first few `times`."""

    def __init__(self, folder, index, times):
        super().__init__(folder)
        self.index = index
        self.times = times

    def __call__(self, index):
        super().__call__(index)
        if index == self.index and self.indices.count(index) <= self.times:
            os.kill(os.getpid(), signal.SIGKILL)


class Stuck(ReadLog):
    """Never returns from the first read of one index."""

    def __init__(self, folder, index):
        super().__init__(folder)
        self.index = index

    def __call__(self, index):
        super().__call__(index)
        if index == self.index and self.indices.count(index) == 1:
            time.sleep(10 * PATIENCE)


def image(index):
    """Large enough to travel through the object store."""
    return np.full((256, 256), index, np.int32)


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
