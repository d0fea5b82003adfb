"""Small ways to run a loader and to look at its batches."""

import asyncio

import numpy as np

import asyncloader as al
from asyncloader._util import dtypes


def load(dataset, batch_size=1, **options):
    """Every batch of one epoch, from a loader that is closed by then."""
    with al.DataLoader(dataset, batch_size, timeout=20, **options) as loader:
        return list(loader)


def collate(samples, **options):
    """These samples as one batch."""
    (batch,) = load(samples, len(samples), **options)
    return batch


def consume(loader, front, each):
    """Call `each(batch)` through a plain or an async loop, holding a batch as such loops do."""

    async def main():
        async for batch in loader:
            each(batch)

    if front == "async":
        asyncio.run(main())
    else:
        for batch in loader:
            each(batch)


def as_numpy(array):
    return dtypes.from_tensor(array) if dtypes.is_tensor(array) else np.asarray(array)


def same(array, values, dtype):
    """Whether it has exactly this dtype, shape and content."""
    array = as_numpy(array)
    return array.dtype == dtype and np.array_equal(array, np.array(values).astype(dtype))


def identity(value):
    return value


class Batches:
    """A user's dataset that slices its arrays."""

    def __init__(self, *arrays):
        self.arrays = arrays

    def __len__(self):
        return len(self.arrays[0])

    def get_batch(self, indices):
        return tuple(array[indices] for array in self.arrays)


def _stacked(samples):
    return tuple(map(np.stack, zip(*samples, strict=True)))


# The same tuples of arrays by each way through the loader: arrays -> (dataset, options).
PATHS = {
    "read_into": lambda *a: (al.datasets.ArrayDataset(*a), {}),
    "samples": lambda *a: (list(zip(*a, strict=True)), {}),
    "get_batch": lambda *a: (Batches(*a), {}),
    "stream": lambda *a: (zip(*a, strict=True), {}),
    "transform": lambda *a: (al.datasets.ArrayDataset(*a), {"transform": identity}),
    "collate_fn": lambda *a: (list(zip(*a, strict=True)), {"collate_fn": _stacked}),
    "batch_transform": lambda *a: (al.datasets.ArrayDataset(*a), {"batch_transform": identity}),
}


def through(path, arrays, batch_size, **options):
    """A loader of the arrays' rows by one of `PATHS`."""
    dataset, own = PATHS[path](*arrays)
    return al.DataLoader(dataset, batch_size, timeout=20, **{**own, **options})


def first(path, arrays, **options):
    """The arrays as one batch."""
    with through(path, arrays, len(arrays[0]), **options) as loader:
        return next(iter(loader))
