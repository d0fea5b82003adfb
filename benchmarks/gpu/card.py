"""The GPU that a part measures, real or simulated, and the sizes and tables that go with it."""

import ctypes
import os
import platform
import sys
from typing import NamedTuple

import numpy as np
import pytest
import torch

import asyncloader as al


class Sizes(NamedTuple):
    shape: tuple[int, int, int] = (3, 224, 224)
    batch: int = 256
    batches: int = 256  # in the cached file
    cold_batches: int = 64
    rounds: int = 3
    model_width: int = 64

    @property
    def batch_bytes(self):
        return self.batch * int(np.prod(self.shape))


QUICK = Sizes((3, 32, 32), batch=8, batches=4, cold_batches=4, rounds=1, model_width=2)
SIMULATED = Sizes(batches=32, cold_batches=16)


class Card:
    def __init__(self, options):
        self.options, self.simulated = options, options.simulate
        sizes = QUICK if options.quick else SIMULATED if self.simulated else Sizes()
        given = {"batches": options.batches, "rounds": options.rounds}
        self.sizes = sizes._replace(**{name: n for name, n in given.items() if n})
        self.torch_device = "cpu" if self.simulated else "cuda"
        if self.simulated:
            from tests.placement.cuda.timed import TimedGpu

            self._gpu, patch = TimedGpu(), pytest.MonkeyPatch()
            self._gpu.install(patch)
            self._gpu.install_in_torch(patch)
            self.cupy = self._gpu.cupy
        else:
            import cupy

            self.cupy = cupy
        self.runtime = self.cupy.cuda.runtime
        try:
            al.DataLoader([0], device="cuda", backend="torch")
        except al.LoaderError as error:
            sys.exit(str(error))

    def begin_round(self, *, timed):
        """Returns whether its batches can be checked. A timed, simulated copy moves no data."""
        if self.simulated:
            self._gpu.moves_data = not timed
        return not (self.simulated and timed)

    def pinned(self, shape):
        """Pinned bytes that are never freed, made without asyncloader."""
        nbytes = int(np.prod(shape))
        address = self.runtime.hostAlloc(nbytes, self.runtime.hostAllocPortable)
        return np.ndarray(shape, np.uint8, (ctypes.c_uint8 * nbytes).from_address(address))

    def table(self, header, rows):
        """Print a table. Each row is printed as it comes, in case a later one fails."""
        first, *others = header
        print("|", " | ".join([first + " (simulated)" * self.simulated, *others]), "|")
        print("|---|" + "--:|" * len(others))
        for row in rows:
            print("|", " | ".join(row), "|")
        print()

    def targets(self, targets, *, judged=True):
        """Print a table of `(text, value, whether it is met)`."""
        judged = judged and not self.options.quick
        self.table(
            ["target", "measured", "result"],
            [
                [text, f"{value:.2f}", ("met" if met else "MISSED") if judged else "not judged"]
                for text, value, met in targets
            ],
        )


def describe(card):
    print(f"# asyncloader on {card.runtime.getDeviceProperties(0)['name'].decode()}\n")
    if card.simulated:
        print(
            "**No GPU was used.** Copies and kernels are sleeps of about their length on an H100, "
            "and the model is a narrow one on the CPU.\n"
        )
    print(
        f"{len(os.sched_getaffinity(0))} cores; Python {platform.python_version()}, NumPy "
        f"{np.__version__}, CuPy {card.cupy.__version__}, torch {torch.__version__}; the "
        f"loader's kernel is {al.DataLoader(np.ones(1)).stats().kernel}.\n"
    )
