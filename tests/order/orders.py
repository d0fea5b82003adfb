"""A loader of every order, and pipelines over them. Each gives distinct numbers, 48 in an epoch."""

import json

import numpy as np

import asyncloader as al
from tests.datasets.blocks.blocked import Blocked
from tests.loader import kinds
from tests.loader.support import chunks

LENGTH = 48


class Pages:
    def __len__(self):
        return 8

    def read_chunk(self, number):
        return list(range(6 * number, 6 * number + 6))


class Files:
    """A stream that shards itself. Its state gains keys, and has types that JSON would change."""

    def __init__(self, files=range(12)):
        self.files, self.read, self.loaded = files, {}, {}

    def shard(self, rank, world_size):
        return Files(self.files[rank::world_size])

    def __iter__(self):
        self.read, self.loaded = self.loaded, {}
        for file in self.files:
            for line in range(self.read.get(file, (0,))[0], 4):
                self.read[file] = (np.int64(line + 1),)
                yield 4 * file + line

    def state_dict(self):
        return {"format": 1, "read": self.read}

    def load_state_dict(self, state):
        self.read = self.loaded = state["read"]


def _blocks():
    dataset = Blocked([4] * 12)
    return dataset, {"sampler": al.samplers.BlockShuffle(dataset, window=2)}


def _mix(shuffle):
    parts = [Blocked([4] * 12), np.arange(100, 148)]
    return al.datasets.Mix(parts, [1, 1], LENGTH), {"shuffle": shuffle}


def _sampled(**options):
    return range(LENGTH), options


# Each makes a dataset and options from the batch size.
ORDERS = {
    "sequential": lambda _: (np.arange(LENGTH), {}),
    "shuffled": lambda _: _sampled(shuffle=True),
    "weighted": lambda _: _sampled(sampler=al.samplers.Weighted(range(1, 49), replacement=False)),
    "by length": lambda size: _sampled(batch_sampler=al.samplers.ByLength(range(LENGTH), size)),
    "blocks": lambda _: _blocks(),
    "mix": lambda _: _mix(True),
    "mix of blocks": lambda _: _mix("blocks"),
    "sampler": lambda _: _sampled(sampler=list(range(LENGTH))[::-1]),
    "batch sampler": lambda size: _sampled(batch_sampler=chunks(range(LENGTH), size)),
    "stateful sampler": lambda _: _sampled(sampler=kinds.ResumableStream(LENGTH)),
    "chunks": lambda _: (al.datasets.ChunkDataset(Pages(), window=3), {"shuffle": True}),
    "stream": lambda _: (kinds.ResumableStream(LENGTH), {}),
    "async stream": lambda _: (kinds.AsyncResumableStream(LENGTH), {}),
    "files": lambda _: (Files(), {}),
}


def loader_of(order, batch_size=2, make=al.DataLoader, **options):
    dataset, own = ORDERS[order](batch_size)
    size = {} if "batch_sampler" in own else {"batch_size": batch_size}
    return make(dataset, seed=5, **size, **own, **options)


def everything(shard):
    """By name, a new loader of each order, also out of order, and a pipeline of each source."""
    made = {order: loader_of(order, shard=shard) for order in ORDERS}
    for order in ("shuffled", "stateful sampler", "stream"):
        made[f"{order} out of order"] = loader_of(order, shard=shard, in_order=False)
    sources = {
        "list": list(range(LENGTH)),
        "stream": kinds.ResumableStream(LENGTH),
        "files": Files(),
        "loader": loader_of("sampler", shard=shard),
        "stream loader": loader_of("stream", shard=shard),
        "pipeline": al.Pipeline(loader_of("shuffled", shard=shard)),
    }
    return made | {f"pipeline of {name}": al.Pipeline(source) for name, source in sources.items()}


def flattened(tree, path=()):
    """The leaves by their paths, as torch.distributed.checkpoint finds them."""
    if not isinstance(tree, dict):
        return {path: tree}
    return {p: leaf for key in tree for p, leaf in flattened(tree[key], (*path, key)).items()}


def through_json(state):
    return json.loads(json.dumps(state))
