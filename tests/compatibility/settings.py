"""The objects that end up pickled in checkpoints, and what each of them does.

`pickles_v1` holds what commit 531a0ea made of them, after one use of each.
"""

import functools
import io
import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import asyncloader as al

PIXELS = (np.arange(2 * 3 * 8 * 8) % 251).astype(np.uint8).reshape(2, 3, 8, 8)
RAGGED = [{"ids": np.arange(n)} for n in (1, 3, 2)]


def png():
    file = io.BytesIO()
    Image.fromarray(PIXELS[0].transpose(1, 2, 0)).save(file, "PNG")
    return file.getvalue()


def batcher_stats():
    return al.Batcher(len).stats()


def skipped():
    with al.DataLoader([1, 0], 2, transform=(1).__floordiv__, on_error=al.Skip()) as loader:
        list(loader)
        return loader.stats().skipped


def contract_error():
    try:
        al.testing.check_dataset([])
    except AssertionError as raised:
        return raised


def error():
    try:
        al.Shard(2, 1)
    except al.LoaderError as raised:
        return raised


def order(sampler):
    sampler.set_epoch(3)
    return [np.asarray(entry).tolist() for entry in sampler], sampler.state_dict()


def fields(batch):
    values = batch.values() if isinstance(batch, dict) else batch
    return [(np.asarray(value).dtype.name, np.asarray(value).tolist()) for value in values]


def block_shuffle():
    with tempfile.NamedTemporaryFile(suffix=".parquet") as file:
        pq.write_table(pa.table({"x": np.arange(30)}), file.name, row_group_size=4)
        return al.samplers.BlockShuffle(al.datasets.ParquetDataset(file.name), window=2, seed=4)


def pairs():
    return al.datasets.ArrayDataset(np.arange(6), np.arange(6) / 2)


def views():
    return al.datasets.Enumerate(al.datasets.Subset(pairs(), [4, 1]) + pairs()[::2]).map(tuple)


def batches(dataset):
    with al.DataLoader(dataset, 4, shuffle=True) as loader:
        return repr(list(loader))


# name: (makes one, uses it)
SETTINGS = {
    "Normalize": (
        lambda: al.transforms.Normalize([0.4, 0.5, 0.6], 0.25, dtype="bfloat16"),
        lambda f: fields(f((PIXELS,))),
    ),
    "OneHot": (lambda: al.transforms.OneHot(4), lambda f: fields(f((PIXELS, np.array([3, 0]))))),
    "DecodeImage": (
        lambda: al.transforms.DecodeImage((4, 4), "center"),
        lambda f: fields(f((png(), 1))),
    ),
    "RandomFlip": (lambda: al.transforms.RandomFlip(1), lambda f: fields(f((PIXELS[0], 1)))),
    "Pad": (lambda: al.collate.Pad(-1, side="left", mask=True), lambda f: fields(f(RAGGED))),
    "pack_fields": (
        lambda: functools.partial(al.collate.pack_fields, matrices={"ids": np.zeros((3, 1))}),
        lambda f: fields(f(RAGGED[1:2])),
    ),
    "rng": (lambda: al.rng, lambda f: f is al.rng),
    "Shard": (lambda: al.Shard(1, 3, uneven="exact"), lambda shard: shard),
    "Skip": (lambda: al.Skip(5, replace=True), lambda skip: skip),
    "Skipped": (skipped, lambda listed: listed),
    "BatcherStats": (batcher_stats, str),
    "RayExecutor": (lambda: al.RayExecutor(2, retries=1), lambda executor: executor),
    "Device": (lambda: al.memory.Device("cuda", 1), lambda device: device),
    "schema": (lambda: al.datasets.ArrayDataset(PIXELS).schema, lambda schema: schema),
    "error": (error, lambda raised: (type(raised), raised.args)),
    "ContractError": (contract_error, lambda raised: (type(raised), raised.args)),
    "Sequential": (lambda: al.samplers.Sequential(7), order),
    "Random": (lambda: al.samplers.Random(20, seed=3), order),
    "Random-replacement": (lambda: al.samplers.Random(20, replacement=True, seed=3), order),
    "Weighted": (lambda: al.samplers.Weighted([1, 2, 0, 5], 12, seed=1), order),
    "ByLength": (lambda: al.samplers.ByLength([5, 1, 9, 3, 3, 7], 2, seed=2), order),
    "BlockShuffle": (block_shuffle, order),
    "ArrayDataset": (pairs, batches),
    "ArrayDataset-named": (lambda: al.datasets.ArrayDataset(x=[1, 2], t=["a", "b"]), batches),
    "TextDataset": (lambda: al.datasets.TextDataset("abcabcabc", 3), batches),
    "views": (views, batches),
    "Mix": (lambda: al.datasets.Mix([pairs(), pairs()[:2]], [1, 2]), batches),
}
