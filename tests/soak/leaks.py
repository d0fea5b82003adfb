"""What the soak's process holds, and whether that grows."""

import contextlib
import ctypes
import gc
import statistics

import psutil

from tests.soak.checker import Failure

_M_TRIM_THRESHOLD = -1
MINIMUM = 6  # readings
# How far the median of the last third of the readings may lie above that of the middle third.
ALLOWED = {
    "threads": 3,
    "descriptors": 6,
    "child processes": 3,
    "memory (MiB)": 16,
    "growth of resident workers (MiB)": 16,
}


def return_freed_memory():
    """Or glibc keeps ever more of it at the top of each thread's heap, beyond `malloc_trim`."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_TRIM_THRESHOLD, 128 << 10)  # the default, which once set no longer rises


class LeakCheck:
    def __init__(self):
        self._readings = []
        self._first_sizes = {}

    def read(self, workers):
        gc.collect()
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)  # what glibc keeps of freed memory comes and goes by tens of MiB
        process, growth = psutil.Process(), 0
        for pid in workers:  # each becomes known with its first batch, which may come late
            with contextlib.suppress(psutil.NoSuchProcess):
                size = _private(psutil.Process(pid))
                growth += size - self._first_sizes.setdefault(pid, size)
        counts = process.num_threads(), process.num_fds(), len(process.children(recursive=True))
        self._readings.append((*counts, _resident(process) / 2**20, growth / 2**20))

    def trends(self):
        """For each measure, its median in each third of the run. The first is the warming up."""
        third = len(self._readings) // 3
        parts = slice(-2 * third), slice(-2 * third, -third), slice(-third, None)
        return {
            name: [statistics.median(values[part]) for part in parts]
            for name, values in zip(ALLOWED, zip(*self._readings, strict=True), strict=True)
        }

    def check(self):
        grown = [
            f"{name} went from {middle:.0f} to {last:.0f}"
            for name, (_, middle, last) in self.trends().items()
            if last - middle > ALLOWED[name]
        ]
        if grown:
            raise Failure(f"leak: {'; '.join(grown)}")


def _resident(process):
    """Without Ray's object store, which has a fixed size and is touched little by little."""
    if not hasattr(process, "memory_maps"):
        return process.memory_info().rss
    return sum(part.rss for part in process.memory_maps() if "plasma" not in part.path)


def _private(process):
    """Without shared pages: the loader's own process counts those."""
    memory = process.memory_info()
    return memory.rss - getattr(memory, "shared", 0)
