"""WebDataset shards from cached files, plain and gzipped, as shuffled batches of bytes."""

import functools
import io
import itertools
import os
import tarfile
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

import asyncloader as al

from .. import peers
from ..data import atomic
from ..harness.case import BOUND, OURS, Case, Contestant, faster
from . import scale

BATCH = 64
SAMPLES = 20_000
SHARD_SAMPLES = 1000
SAMPLE_BYTES = 8192
TAIL = 16
BUFFER = 1000  # the shuffle buffer in webdataset's own examples
INDEX_BYTES = 7 + 8 + 2 * 16  # a key, its bound, and two fields


def contents(shard, count):
    """Bytes that gzip can halve, with a label each."""
    rng = np.random.default_rng(shard)
    return rng.integers(16, size=(count, SAMPLE_BYTES), dtype=np.uint8), rng.integers(
        10, size=count
    )


def write(path, shard, count):
    """As webdataset's TarWriter does, whose fractional times give each member a pax header."""
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {"mode": "w:gz", "compresslevel": 1} if path.suffix == ".gz" else {"mode": "w"}
    with atomic(path) as partial, tarfile.open(partial, **options) as archive:
        for number, (row, label) in enumerate(zip(*contents(shard, count), strict=True)):
            for field, content in [("bin", row.tobytes()), ("cls", b"%d" % label)]:
                info = tarfile.TarInfo(f"{shard * SHARD_SAMPLES + number:07}.{field}")
                info.size, info.mtime = len(content), 1.5
                archive.addfile(info, io.BytesIO(content))


def load(settings, suffix, size):
    """Each shard's path, and its number of samples."""
    shards = {}
    for shard, first in enumerate(range(0, size, SHARD_SAMPLES)):
        count = min(SHARD_SAMPLES, size - first)
        path = settings.cache / "tar" / f"{shard:04}-{count}{suffix}"
        if not path.exists():
            write(path, shard, count)
        shards[str(path.absolute())] = count
    return shards


def reference(shards):
    for shard, count in enumerate(shards.values()):
        rows, labels = contents(shard, count)
        yield rows[:, -TAIL:], labels


def summary(contents, labels):
    """What the consumer checks: the end of each member, and its label."""
    tails = np.frombuffer(b"".join([content[-TAIL:] for content in contents]), np.uint8)
    return tails.reshape(-1, TAIL), np.array([int(label) for label in labels])


class Ours:
    """Closing the loader after each epoch empties the cache, so every shard is inflated again."""

    def __init__(self, shards, shuffle):
        self.dataset, self.shuffle = al.datasets.TarDataset(list(shards)), shuffle
        self.seeds = itertools.count()

    async def __aiter__(self):
        options = {"shuffle": self.shuffle, "seed": next(self.seeds)}
        async with al.DataLoader(self.dataset, BATCH, **options) as loader:
            async for batch in loader:
                yield summary(batch["bin"], batch["cls"])


def bare(shards):
    """Read or inflate each shard in order, with no parsing; the batches are made beforehand."""
    batches = [(tails.copy(), labels) for tails, labels in reference(shards)]

    def epoch():
        for path, batch in zip(shards, batches, strict=True):
            data = Path(path).read_bytes()
            if path.endswith(".gz"):
                zlib.decompress(data, 16 + zlib.MAX_WBITS)
            yield batch

    return peers.Epochs(epoch)


def samples(shards):
    import webdataset

    return webdataset.WebDataset(list(shards), shardshuffle=len(shards), empty_check=False).shuffle(
        BUFFER
    )


def usual(shards):
    """Samples, batched by torch's loader."""
    from torch.utils.data import DataLoader

    loader = DataLoader(samples(shards).to_tuple("bin", "cls"), BATCH)
    return peers.Epochs(lambda: (summary(*batch) for batch in loader))


def summarise(batch):
    return summary([sample["bin"] for sample in batch], [sample["cls"] for sample in batch])


def best(shards):
    """A process for each core batches its own shards, and sends back only the summaries."""
    from torch.utils.data import DataLoader

    return DataLoader(
        samples(shards).batched(BATCH, collation_fn=summarise),
        batch_size=None,
        collate_fn=tuple,
        num_workers=min(len(os.sched_getaffinity(0)), len(shards)),
        persistent_workers=True,
        multiprocessing_context="fork",
    )


def case(settings, name, suffix, shuffle):
    size = settings.size(SAMPLES)
    rivals = [Contestant("webdataset usual", usual), Contestant("webdataset best", best)]
    return Case(
        name,
        f"{size:,} samples of {SAMPLE_BYTES} bytes and a label, in cached {suffix} shards of "
        f"{SHARD_SAMPLES}, batch {BATCH}, shuffle={shuffle!r}. webdataset shuffles the shards and "
        f"a buffer of {BUFFER}. Our first batch waits for the index, and no epoch keeps what an "
        "earlier one inflated. The bound reads or inflates the files in order on one thread, and "
        "parses nothing.",
        size,
        functools.partial(load, settings, suffix),
        reference,
        [
            Contestant(BOUND, bare, shuffled=False),
            Contestant(OURS, functools.partial(Ours, shuffle=shuffle), asynchronous=True),
            *rivals,
        ],
        [faster("ahead of webdataset", 1.0, [rival.name for rival in rivals])],
    )


def scaled(case):
    """Only the index may grow. Even a quick run needs enough shards to fill the cache."""
    grown = scale.scaled(case, SAMPLES, [OURS])
    time, memory = grown.targets
    limit = memory.limit + 9 * SAMPLES * INDEX_BYTES / 1e6
    text = f"peak memory within {memory.limit} MB and {INDEX_BYTES} bytes a sample"
    return replace(grown, targets=[time, replace(memory, text=text, limit=limit)])


def cases(settings):
    return [case(settings, "tar", ".tar", True), case(settings, "tar-gzip", ".tar.gz", "blocks")]


def scale_cases(settings):
    return [scaled(case) for case in cases(settings)]
