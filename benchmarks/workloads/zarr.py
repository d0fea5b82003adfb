"""Rows of a Zarr array in small compressed chunks, shuffled by blocks."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import asyncloader as al

from .. import data, peers
from ..data import atomic
from ..harness.case import BOUND, OURS, Case, Contestant, faster

ROWS = 300_000  # 235 MB once decoded, which is beyond the cache of blocks. A quick run must be too.
CHUNK_ROWS = 84  # 64 KiB
BATCH = 256
IN_ORDER = f"{BOUND}, zarr in file order"


def written(settings, size):
    """The path of an array of `size` Fashion-MNIST images, with zarr's default codec, zstd."""
    import zarr

    path = settings.cache / f"fashion-{size}.zarr"
    if not path.exists():
        images, _ = data.fashion_mnist(settings)(min(size, data.FASHION_MNIST_SIZE))
        rows = np.resize(images, (size, *images.shape[1:]))
        with atomic(path) as partial:
            zarr.create_array(partial, data=rows, chunks=(CHUNK_ROWS, *rows.shape[1:]))
    return path


def in_order(path):
    """A read takes three whole chunks, which is about a batch, so that none is decoded twice."""
    import zarr

    stored, step = zarr.open_array(path, mode="r"), BATCH // CHUNK_ROWS * CHUNK_ROWS
    return (stored[start : start + step] for start in range(0, stored.shape[0], step))


def bare_decode(path):
    import numcodecs
    import zarr

    stored, decode = zarr.open_array(path, mode="r"), numcodecs.Zstd().decode
    size, *shape = stored.shape
    names = [
        f"{path}/{stored.metadata.encode_chunk_key(at)}" for at in np.ndindex(stored.cdata_shape)
    ]
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))

    def read(first):
        own = names[first : first + 32]
        rows = np.empty((len(own), CHUNK_ROWS, *shape), stored.dtype)
        for name, out in zip(own, rows, strict=True):
            with open(name, "rb", buffering=0) as file:
                decode(file.read(), out)
        return rows.reshape(-1, *shape)[: size - first * CHUNK_ROWS]

    return peers.Epochs(lambda: pool.map(read, range(0, len(names), 32)), pool.shutdown)


def ours(path):
    return al.DataLoader(al.datasets.ZarrDataset(path), BATCH, shuffle="blocks")


def cases(settings):
    blocks = Case(
        "zarr",
        f"{ROWS:,} Fashion-MNIST images in a Zarr 3 array with zstd chunks of 64 KiB, batch "
        f'{BATCH}, with `shuffle="blocks"`. The files are in the page cache, and too large for the '
        "cache of decoded blocks. The bound decodes the chunks in file order on every core; zarr "
        "reads three whole chunks at a time, also in file order.",
        ROWS,
        lambda rows: written(settings, rows),
        in_order,
        [
            Contestant(BOUND, bare_decode, shuffled=False),
            Contestant(IN_ORDER, lambda path: peers.Epochs(lambda: in_order(path)), shuffled=False),
            Contestant(OURS, ours, asynchronous=True),
        ],
        [faster("at least 3 times zarr in file order", 3, [IN_ORDER])],
    )
    return [blocks]
