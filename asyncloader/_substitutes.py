"""Replacements for a bad sample: small objects that can be sent to a worker process."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np


class Substitutes(Protocol):
    def __call__(self, index: int, generator: np.random.Generator) -> int:
        """An index to read in place of `index`. It depends on nothing but the arguments.

        Call it again with the same generator if that sample is bad too. It gives `index` itself
        only when there is nothing else.
        """


@dataclass(frozen=True)
class Uniform:
    """Any other index below `size`."""

    size: int

    def __call__(self, index: int, generator: np.random.Generator) -> int:
        if self.size < 2:
            return index
        return (index + int(generator.integers(1, self.size))) % self.size
