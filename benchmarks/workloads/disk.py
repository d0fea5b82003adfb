"""Shuffled rows of a large `.npy` file, from the disk and from the page cache."""

import json
import os
import shutil
import subprocess
from functools import cache
from statistics import median

import numpy as np

import asyncloader as al

from .. import data, peers
from ..harness.case import BOUND, OURS, Case, Contestant, Target, faster

ROWS = 65_536
WIDTH = 4096
BATCH = 128
BATCHES_AHEAD = 4


class Rows:
    """The dataset that a user writes: rows of a memory map."""

    def __init__(self, path):
        self.path = path
        mapped = np.load(path, mmap_mode="r")
        self.offset = mapped.offset
        self.rows = np.asarray(mapped)  # indexing the memmap subclass is slower

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index].copy()

    def gather(self, indices):
        return self.rows.take(indices, axis=0)


def reference(dataset):
    with open(dataset.path, "rb") as file:
        file.seek(dataset.offset)
        while content := file.read(BATCH * WIDTH * 4):
            yield np.frombuffer(content, np.float32).reshape(-1, WIDTH)


def ours(dataset):
    return al.DataLoader(al.datasets.NpyDataset(dataset.path), BATCH, shuffle=True)


def bare_gather(dataset):
    batches = peers.IndexBatches(len(dataset), BATCH)
    out = np.empty((BATCH, WIDTH), np.float32)

    def epoch():
        for indices in batches:
            # The default mode copies through a buffer when given `out`.
            yield dataset.rows.take(indices, axis=0, out=out[: len(indices)], mode="clip")

    return peers.Epochs(epoch)


def bare_sequential(dataset):
    out = np.empty((BATCH, WIDTH), np.float32)

    def epoch():
        with open(dataset.path, "rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_SEQUENTIAL)
            file.seek(dataset.offset)
            while count := file.readinto(out):
                yield out[: count // out[0].nbytes]

    return peers.Epochs(epoch)


def bare_read_ahead(dataset):
    batches = peers.IndexBatches(len(dataset), BATCH)
    out = np.empty((BATCH, WIDTH), np.float32)
    row_bytes = out[0].nbytes

    def epoch():
        offsets = [(dataset.offset + indices * row_bytes).tolist() for indices in batches]
        with open(dataset.path, "rb", buffering=0) as file:
            fd = file.fileno()
            for number in range(-BATCHES_AHEAD, len(offsets)):
                if number + BATCHES_AHEAD < len(offsets):
                    for offset in offsets[number + BATCHES_AHEAD]:
                        os.posix_fadvise(fd, offset, row_bytes, os.POSIX_FADV_WILLNEED)
                if number >= 0:
                    for row, offset in zip(out, offsets[number], strict=False):
                        os.preadv(fd, [row], offset)
                    yield out[: len(offsets[number])]

    return peers.Epochs(epoch)


@cache
def fio_rate(path):
    """Rows a second in a random order, with the settings that suited `fio` best."""
    command = "fio --name=rows --readonly --rw=randread --ioengine=io_uring --direct=1 --iodepth=64"
    command = [*command.split(), f"--bs={WIDTH * 4}", f"--filename={path}", "--output-format=json"]
    runs = (subprocess.run(command, capture_output=True, check=True).stdout for _ in range(3))
    return median(json.loads(run)["jobs"][0]["read"]["iops"] for run in runs)


def _fill(array):
    rng = np.random.default_rng(0)
    for start in range(0, len(array), 1024):
        rng.random(out=array[start : start + 1024], dtype=np.float32)


def _peers(size, threads):
    def best(name, build, workers):
        return Contestant(name, lambda d: build(d.gather, len(d), BATCH, workers))

    few = size // 32
    return [
        Contestant("torch usual", lambda d: peers.torch_samples(d, BATCH)),
        Contestant("torch usual, 2 workers", lambda d: peers.torch_samples(d, BATCH, workers=2)),
        Contestant("torchdata usual", lambda d: peers.nodes_samples(d, BATCH, 2), samples=few),
        Contestant("SPDL usual", lambda d: peers.spdl_samples(d, BATCH, 2), samples=few),
        Contestant("Grain usual", lambda d: peers.grain_samples(d, BATCH), samples=few),
        best("torch best", peers.torch_batches, 0),
        best("torchdata best", peers.nodes_batches, threads),
        best("SPDL best", peers.spdl_batches, threads or 1),
        best("Grain best", peers.grain_batches, threads),
    ]


def cases(settings):
    size = settings.size(ROWS)
    what = f"{size:,} rows of 16 KiB in a `.npy` file, shuffled, batch {BATCH}"

    def path(rows):
        return data.cached_array(settings, "rows", (rows, WIDTH), np.float32, _fill)

    def load(rows):
        return Rows(path(rows))

    us = Contestant(OURS, ours, asynchronous=True)
    cold_peers = _peers(size, threads=8)
    return [
        Case(
            "disk, cold",
            f"{what}, dropped from the page cache before each epoch. Peers read a memory map. "
            "The bound reads the file from start to end; the shuffled one is a bare loop that "
            "tells the kernel which rows come next.",
            size,
            load,
            reference,
            [
                Contestant(BOUND, bare_sequential, shuffled=False),
                Contestant(f"{BOUND}, shuffled", bare_read_ahead),
                us,
                *cold_peers,
            ],
            [
                faster(
                    "at least 3 times usual torch", 3, ["torch usual", "torch usual, 2 workers"]
                ),
                faster("at least 3 times torch at its best", 3, ["torch best"]),
                Target(
                    "at least 0.85 of `fio` on the same reads",
                    [OURS],
                    lambda ours: ours.rate / fio_rate(path(size)) if shutil.which("fio") else None,
                    0.85,
                ),
            ],
            chill=lambda rows: data.drop_from_page_cache(path(rows)),
        ),
        Case(
            "disk, warm",
            f"{what}, in the page cache. The bound is a bare gather from a memory map into one "
            "reused buffer.",
            size,
            load,
            reference,
            [Contestant(BOUND, bare_gather), us, *_peers(size, threads=0)],
            [faster("at least 1.2 times the bound", 1.2, [BOUND])],
        ),
    ]
