"""A worker's three global random generators: Python's, NumPy's and torch's."""

import random
from array import array
from typing import Any

import numpy as np
import torch

# For each generator, its state in plain values, or None if that is as it was when last saved.
Draws = tuple[Any, Any, Any]


def seed(base_seed: int, worker: int) -> None:
    """Seed them as torch does in a worker."""
    random.seed(base_seed + worker)
    torch.manual_seed(base_seed + worker)
    entropy = [worker, base_seed & 0xFFFFFFFF, base_seed >> 32, 0]
    np.random.seed(np.random.SeedSequence(entropy).generate_state(4))


class DrawRecorder:
    """Reports only the generators that have been used, since each state is some kilobytes."""

    def __init__(self) -> None:
        self._python: Any = None
        self._numpy: Any = None
        self._torch: Any = None

    def changes(self) -> Draws:
        for_python = for_numpy = for_torch = None
        if (python := random.getstate()) != self._python:
            version, words, gauss = self._python = python
            for_python = version, array("I", words).tobytes(), gauss
        numpy: Any = np.random.get_state(legacy=False)
        for name, value in numpy["state"].items():
            if isinstance(value, np.ndarray):
                numpy["state"][name] = value.dtype.str, value.tobytes()
        if numpy != self._numpy:
            for_numpy = self._numpy = numpy
        if (state := torch.get_rng_state().numpy().tobytes()) != self._torch:
            for_torch = self._torch = state
        return for_python, for_numpy, for_torch


def restore(draws: Draws) -> None:
    (version, words, gauss), numpy, for_torch = draws
    random.setstate((version, tuple(array("I", words)), gauss))
    inner = {
        name: np.frombuffer(value[1], value[0]) if isinstance(value, tuple) else value
        for name, value in numpy["state"].items()
    }
    np.random.set_state({**numpy, "state": inner})
    torch.set_rng_state(torch.frombuffer(bytearray(for_torch), dtype=torch.uint8))
