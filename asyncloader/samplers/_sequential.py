"""The dataset's own order."""

from collections.abc import Sized
from typing import Any

import numpy as np

from asyncloader.samplers._arguments import size_of
from asyncloader.samplers._base import IndexSampler, Take


class Sequential(IndexSampler):
    """Yields the indices from 0 to `size - 1`."""

    def __init__(self, size: int | Sized) -> None:
        super().__init__(None)
        self._size = size_of(size)

    def __len__(self) -> int:
        return self._size

    def reset(self, size: int | Sized | None = None) -> None:
        """Go back to the start of the present epoch, with a new size if one is given."""
        if size is not None:
            self._size = size_of(size)
        super().reset()

    def _identity(self) -> dict[str, Any]:
        return {"kind": "sequential", "size": self._size}

    def _order(self, seed: int, epoch: int) -> Take:
        size = self._size
        return lambda start, stop: np.arange(start, min(stop, size), dtype=np.int64)
