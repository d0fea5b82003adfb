"""Parquet of 20 numeric columns, shuffled by blocks, against pyarrow's read in file order."""

import numpy as np

import asyncloader as al

from .. import peers
from ..data import atomic
from ..harness.case import BOUND, OURS, Case, Contestant, faster
from .scale import scaled, with_index

BATCH = 1024
GROUP_ROWS = 16_384
GROUPS = 256  # 340 MB decoded, which is more than the block cache holds
INDEX_BYTES = 150  # for each column of a row group
NAMES = ["label", *(f"x{number}" for number in range(19))]


def group(number, rows):
    rng = np.random.default_rng(number)
    features = rng.random((len(NAMES) - 1, rows), np.float32)
    return dict(zip(NAMES, [rng.integers(10, size=rows), *features], strict=True))


def groups(count):
    for number, first in enumerate(range(0, count, GROUP_ROWS)):
        yield group(number, min(GROUP_ROWS, count - first))


def write(path, count):
    import pyarrow as pa
    import pyarrow.parquet as pq

    path.parent.mkdir(parents=True, exist_ok=True)
    schema = pa.table(group(0, 1)).schema
    with atomic(path) as partial, pq.ParquetWriter(partial, schema) as writer:
        for columns in groups(count):
            writer.write_table(pa.table(columns))


def pair(batch):
    """The consumer takes one array and its labels, so it sees the last of the columns."""
    if len(batch) != len(NAMES):
        raise ValueError(f"a batch has {len(batch)} columns")
    return batch[NAMES[-1]], batch["label"]


class Decoding:
    """Empties the dataset's cache before each epoch, so that every epoch decodes every block."""

    def __init__(self, path, kind=al.datasets.ParquetDataset):
        self.dataset = kind(path)
        self.loader = al.DataLoader(self.dataset, BATCH, shuffle="blocks")
        self.close, self.aclose = self.loader.close, self.loader.aclose

    def __iter__(self):
        self.dataset.release()
        return map(pair, self.loader)

    async def __aiter__(self):
        self.dataset.release()
        async for batch in self.loader:
            yield pair(batch)


def in_file_order(path, use_threads):
    import pyarrow.parquet as pq

    def epoch():
        with pq.ParquetFile(path) as file:
            for batch in file.iter_batches(BATCH, use_threads=use_threads):
                yield pair(dict(zip(NAMES, [c.to_numpy() for c in batch.columns], strict=True)))

    return peers.Epochs(epoch)


def cases(settings):
    size = settings.size(GROUPS * GROUP_ROWS)

    def load(count):
        path = settings.cache / f"table-{count}.parquet"
        if not path.exists():
            write(path, count)
        return path, count

    serial = f"{BOUND}, one thread"
    case = Case(
        "tables",
        f"{size:,} rows of 20 numeric columns in a cached Parquet file, row groups of "
        f'{GROUP_ROWS:,}, shuffle="blocks", batch {BATCH}. The bound is pyarrow\'s iter_batches '
        "into NumPy, which does not shuffle.",
        size,
        load,
        lambda data: map(pair, groups(data[1])),
        [
            Contestant(BOUND, lambda data: in_file_order(data[0], True), shuffled=False),
            Contestant(OURS, lambda data: Decoding(data[0]), asynchronous=True),
            Contestant(f"{OURS}, plain for", lambda data: Decoding(data[0])),
            Contestant(serial, lambda data: in_file_order(data[0], False), shuffled=False),
        ],
        [faster("as fast as pyarrow in file order", 1, [BOUND, serial])],
    )

    return [case]


def scale_cases(settings):
    """The smaller size must fill the cache, or memory would grow for that reason alone."""
    (case,) = cases(settings)
    grown = scaled(case, GROUPS * GROUP_ROWS // 2, [OURS])
    return [with_index(grown, INDEX_BYTES * len(NAMES), "a row group", GROUP_ROWS)]
