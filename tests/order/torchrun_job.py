"""A rank of test_resume_torchrun.py. Two ranks run every case whole and then in part; three go on.

Each writes what it saw to `{leg}_{rank}.json`. The states go through torch.distributed.checkpoint.
"""

import contextlib
import json
import sys
import warnings
from itertools import islice
from pathlib import Path

import numpy as np
import torch.distributed as distributed
import torch.distributed.checkpoint as dcp

import asyncloader as al
from asyncloader.datasets import JSONLStream, Mix, Pack
from tests.datasets.blocks.blocked import Blocked
from tests.loader.support import Gate

PARTITIONS = 6
FILES = 12  # of each source
LINES = 1000  # of each file
STEP = 12  # samples, over all ranks
STEPS, STOP = 200, 120
WINDOW = 20  # documents that are packed at a time

tokenised, opened = [], []


def tokenize(row):
    """Every token is the number of its document."""
    tokenised.append(row["number"])
    return np.full(len(row["text"].split()), row["number"])


def text(folder, source="a", length=None):
    files = str(folder / f"{source}-*.jsonl.gz")
    return JSONLStream(files, partitions=PARTITIONS, length=length).map(tokenize)


def packed(documents, **options):
    return Pack(documents, 8, window=WINDOW, **options)


def documents(first):
    return [np.full(1 + number % 11, first + number) for number in range(3000)]


LENGTH = STEP * STEPS
WEIGHTS = {0: [3, 1], LENGTH * 3 // 4: [1, 3]}  # they change after the stop
BLOCKS = {"shuffle": "blocks"}
CASES = {
    "shuffled": lambda _: (np.arange(LENGTH), {"shuffle": True}),
    "out of order": lambda _: (np.arange(LENGTH), {"shuffle": True, "in_order": False}),
    "blocks": lambda _: (Blocked([20] * 120, row_bytes=2**17), BLOCKS),
    "blocks out of order": lambda _: (
        Blocked([20] * 120, row_bytes=2**17),
        {**BLOCKS, "in_order": False},
    ),
    "mix of blocks": lambda _: (
        Mix([Blocked([20] * 50), np.arange(5000, 6000)], WEIGHTS, LENGTH),
        BLOCKS,
    ),
    "indexed pack": lambda _: (packed(documents(0)), {"shuffle": True}),
    "mix of indexed packs": lambda _: (
        Mix([packed(documents(0)), packed(documents(5000))], WEIGHTS, LENGTH),
        {"shuffle": True},
    ),
    "stream": lambda folder: (text(folder, length=LENGTH), BLOCKS),
    "one pass": lambda folder: (text(folder), {}),
    "packed stream": lambda folder: (packed(text(folder), length=LENGTH), {}),
    "best fit": lambda folder: (packed(text(folder), strategy="best_fit", length=LENGTH), BLOCKS),
    "mix of streams": lambda folder: (Mix([text(folder), text(folder, "b")], WEIGHTS, LENGTH), {}),
    "mix of packed streams": lambda folder: (
        Mix([packed(text(folder)), packed(text(folder, "b"))], WEIGHTS, LENGTH),
        BLOCKS,
    ),
}


def described(sample):
    """Its tokens or its number, and then a draw."""
    values = sample["input_ids"] if isinstance(sample, dict) else sample
    return [*np.ravel(values).tolist(), int(al.rng().integers(10**9))]


def loader_of(name, folder, gate=None):
    dataset, options = CASES[name](folder)
    if "in_order" in options:
        options = {**options, "num_workers": 2}
    shard = al.Shard.from_env("exact" if name == "one pass" else "pad")
    transform = [described, gate] if gate else described
    size = STEP // shard.world_size
    return al.DataLoader(
        dataset, size, shard=shard, transform=transform, collate_fn=list, **options
    )


def taken(loader, steps=None):
    tokenised.clear()
    opened.clear()
    with loader:
        batches = list(islice(loader, steps))
    return {"batches": batches, "tokenised": list(tokenised), "opened": sorted(set(opened))}


def stopped(name, folder, rank):
    whole = taken(loader_of(name, folder))
    with contextlib.ExitStack() as stack:
        gate = None
        if "out of order" in name:  # each rank has another batch still in hand at the stop
            in_hand = whole["batches"][STOP - 10 - rank][0]
            gate = stack.enter_context(Gate(in_hand))
        loader = loader_of(name, folder, gate)
        batches = list(islice(loader, STOP))
        dcp.save({f"loader_{rank}": loader}, checkpoint_id=folder / name)
    loader.close()
    return {"whole": whole, "batches": batches}


def resumed(name, folder, _):
    loader = loader_of(name, folder)
    states = {f"loader_{rank}": loader.state_dict() for rank in range(2)}
    dcp.load(states, checkpoint_id=folder / name)
    loader.load_state_dict(list(states.values()))
    return taken(loader)


def note_file(event, arguments):
    if event == "open" and str(arguments[0]).endswith(".jsonl.gz"):
        opened.append(Path(arguments[0]).name)


if __name__ == "__main__":
    leg, folder = sys.argv[1], Path(sys.argv[2])
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    warnings.filterwarnings("error", module="__main__")
    sys.addaudithook(note_file)
    results = {name: globals()[leg](name, folder, rank) for name in CASES}
    (folder / f"{leg}_{rank}.json").write_text(json.dumps(results))
    distributed.destroy_process_group()
