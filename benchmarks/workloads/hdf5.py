"""Shuffled rows of an HDF5 file: contiguous, and in gzip chunks."""

import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

import asyncloader as al

from .. import data, peers
from ..data import atomic
from ..harness.case import BOUND, OURS, Case, Contestant, faster
from .scale import scaled, with_index

ROWS = 60_000
GZIP_ROWS = 600_000  # 470 MB once decoded, which is well beyond the cache of blocks
CHUNK_ROWS = 64
INDEX_BYTES = 100  # for each chunk, with the shuffle's own
BATCH = 256
DRAWS = 8192  # of a full shuffle of gzip chunks, whose whole epoch would take minutes
IN_ORDER = f"{BOUND}, h5py in file order"
TORCH = ["torch usual", "torch usual, 2 workers"]


class Rows:
    """The dataset that a user writes: each process opens the file at its first read."""

    def __init__(self, path, size, chosen=None):
        self.path = path
        self.chosen = range(size) if chosen is None else chosen
        self.opened = {}

    def stored(self):
        import h5py

        if os.getpid() not in self.opened:
            self.opened[os.getpid()] = h5py.File(self.path)["x"]
        return self.opened[os.getpid()]

    def __len__(self):
        return len(self.chosen)

    def __getitem__(self, index):
        return self.stored()[self.chosen[index]]


def written(settings, size, compressed):
    """The path of a file that holds `size` Fashion-MNIST images, which repeat if they must."""
    import h5py

    path = settings.cache / f"fashion-{size}{'-gzip' * compressed}.h5"
    if not path.exists():
        images, _ = data.fashion_mnist(settings)(min(size, data.FASHION_MNIST_SIZE))
        chunks = (min(size, CHUNK_ROWS), *images.shape[1:])
        options = {"chunks": chunks, "compression": "gzip"} if compressed else {}
        with atomic(path) as partial, h5py.File(partial, "w") as file:
            stored = file.create_dataset("x", (size, *images.shape[1:]), "u1", **options)
            for start in range(0, size, len(images)):
                stored[start : start + len(images)] = images[: size - start]
    return path


def in_order(dataset):
    stored = dataset.stored()
    return (stored[start : start + BATCH] for start in range(0, len(stored), BATCH))


def one_by_one(dataset):
    for start in range(0, len(dataset), BATCH):
        yield np.array([dataset[n] for n in range(start, min(start + BATCH, len(dataset)))])


def bare_gather(dataset):
    stored, batches = dataset.stored(), peers.IndexBatches(len(dataset), BATCH)
    rows = np.asarray(np.memmap(dataset.path, "u1", "r", stored.id.get_offset(), stored.shape))
    return peers.Epochs(lambda: (rows.take(indices, axis=0) for indices in batches))


def bare_inflate(dataset):
    import deflate

    stored, chunks = dataset.stored(), []
    stored.id.chunk_iter(chunks.append)
    shape, nbytes = stored.shape[1:], int(np.prod(stored.chunks))
    fd, pool = os.open(dataset.path, os.O_RDONLY), ThreadPoolExecutor(len(os.sched_getaffinity(0)))

    def inflate(first):
        raw = (os.pread(fd, c.size, c.byte_offset) for c in chunks[first : first + 32])
        joined = b"".join(deflate.zlib_decompress(each, nbytes) for each in raw)
        return np.frombuffer(joined, "u1").reshape(-1, *shape)[: len(dataset) - first * CHUNK_ROWS]

    def close():
        pool.shutdown()
        os.close(fd)

    return peers.Epochs(lambda: pool.map(inflate, range(0, len(chunks), 32)), close)


def ours(shuffle):
    def open_loader(dataset):
        warnings.filterwarnings("ignore", '.*shuffle="blocks"')
        rows = al.datasets.HDF5Dataset(dataset.path, "x")
        if len(dataset) < len(rows):
            rows = al.datasets.Subset(rows, dataset.chosen)
        return al.DataLoader(rows, BATCH, shuffle=shuffle)

    return Contestant(OURS, open_loader, asynchronous=True)


def torch():
    return [
        Contestant(TORCH[0], lambda d: peers.torch_samples(d, BATCH)),
        Contestant(TORCH[1], lambda d: peers.torch_samples(d, BATCH, workers=2)),
    ]


def cases(settings):
    size = settings.size(ROWS)
    contiguous = Case(
        "hdf5",
        f"{size:,} Fashion-MNIST images in a contiguous HDF5 dataset in the page cache, shuffled, "
        f"batch {BATCH}. Torch reads rows with h5py. The bound is a gather from a memory map.",
        size,
        lambda rows: Rows(written(settings, rows, False), rows),
        in_order,
        [Contestant(BOUND, bare_gather), ours(True), *torch()],
        [faster("at least 25 times torch with h5py", 25, TORCH)],
    )
    return [contiguous]


def gzip_cases(settings):
    size, draws = GZIP_ROWS, settings.size(DRAWS)  # a quick run must outgrow the cache too
    what = f"Fashion-MNIST images in gzip chunks of {CHUNK_ROWS} rows, batch {BATCH}"

    def whole(rows):
        return Rows(written(settings, rows, True), rows)

    def some(count):
        chosen = np.sort(np.random.default_rng(0).choice(size, count, replace=False)).tolist()
        return Rows(written(settings, size, True), size, chosen)

    blocks = Case(
        "hdf5-gzip, blocks",
        f'{size:,} {what}, with `shuffle="blocks"`. The file is in the page cache, and too large '
        "for the cache of decoded blocks. The bound inflates the chunks in file order on every "
        "core; h5py reads a batch at a time, also in file order.",
        size,
        whole,
        in_order,
        [
            Contestant(BOUND, bare_inflate, shuffled=False),
            Contestant(IN_ORDER, lambda d: peers.Epochs(lambda: in_order(d)), shuffled=False),
            ours("blocks"),
        ],
        [faster("at least 3 times h5py in file order", 3, [IN_ORDER])],
    )
    full = Case(
        "hdf5-gzip, full shuffle",
        f"{draws:,} rows drawn from all over {size:,} {what}, with `shuffle=True`. Each epoch is "
        "in a new process, so it starts with nothing decoded.",
        draws,
        some,
        one_by_one,
        [ours(True), *torch()],
        [
            faster("at least 1.5 times usual torch with h5py", 1.5, TORCH[:1]),
            faster("at least 1.5 times torch with h5py and 2 workers", 1.5, TORCH[1:]),
        ],
        chill=lambda count: None,
    )
    return [blocks, full]


def scale_cases(settings):
    (contiguous,), (blocks, _) = cases(settings), gzip_cases(settings)
    # The smaller gzip file must fill the cache of blocks, or memory would rightly grow. Most of it
    # would then stay there, so each epoch is in a new process.
    cold = replace(blocks, chill=lambda rows: None)
    grown = with_index(scaled(cold, cold.samples // 3, [OURS]), INDEX_BYTES, "a chunk", CHUNK_ROWS)
    return [scaled(contiguous, contiguous.samples), grown]
