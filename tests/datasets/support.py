"""What the tests of datasets share."""

import asyncio
import os
import struct

import numpy as np

from asyncloader._util import dtypes, trees
from asyncloader.datasets import Dataset
from asyncloader.datasets._combine import allocate
from asyncloader.datasets._readers import readers_of


class Squares(Dataset):
    def __init__(self, length=10):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return index * index


class AsyncSquares(Squares):
    async def __getitem__(self, index):
        await asyncio.sleep(0)
        return index * index


def plain(tree):
    """Arrays and tensors as nested lists, so that trees compare with ==."""

    def convert(leaf):
        leaf = dtypes.from_tensor(leaf) if dtypes.is_tensor(leaf) else leaf
        return leaf.tolist() if hasattr(leaf, "tolist") else leaf

    return trees.map_leaves(convert, tree)


def rows_of(batch, count):
    leaves, structure = trees.flatten(plain(batch))
    assert all(len(leaf) == count for leaf in leaves)
    return [structure.build(leaf[row] for leaf in leaves) for row in range(count)]


def read(dataset, indices):
    """The samples as the loader would get them, after checking that all readers agree."""
    reading, indices = readers_of(dataset), list(indices)
    array = np.array(indices, np.int64)
    array.flags.writeable = False
    finish = asyncio.run if reading.is_async else lambda result: result
    results = []
    if reading.read_into:
        out = allocate(reading.schema, len(indices))
        reading.read_into(array, out)
        results.append(rows_of(out, len(indices)))
    if reading.get_batch:
        results.append(rows_of(finish(reading.get_batch(array)), len(indices)))
    if reading.get_items:
        results.append([plain(sample) for sample in finish(reading.get_items(indices))])
    if reading.get_item:
        results.append([plain(finish(reading.get_item(index))) for index in indices])
    for thread in reading.release():
        thread.join()
    assert all(result == results[0] for result in results), results
    return results[0]


def read_all(dataset):
    return read(dataset, range(len(dataset)))


def idx_bytes(array):
    codes = {"u1": 8, "i1": 9, "i2": 11, "i4": 12, "f4": 13, "f8": 14}
    header = struct.pack(
        f">HBB{array.ndim}I", 0, codes[array.dtype.str[1:]], array.ndim, *array.shape
    )
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def open_under(folder):
    """How many of this process's descriptors are files in `folder`."""
    links = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
    return sum(link.startswith(str(folder)) for link in links)
