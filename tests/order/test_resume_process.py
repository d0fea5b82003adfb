"""A state that has been through a file resumes in a new process, which shares nothing else."""

import json
import os
import subprocess
import sys

import numpy as np

import asyncloader as al
from tests import ROOT
from tests.datasets.blocks.blocked import Blocked
from tests.loader import kinds
from tests.loader.support import plain, saved, with_draw


class Pages:
    def __len__(self):
        return 12

    def read_chunk(self, number):
        return list(range(10 * number, 10 * number + number % 7 + 1))


def loaders():
    mix = al.datasets.Mix([np.arange(7), np.arange(100, 200)], [1, 3], 40)
    blocked = Blocked([2] * 40, row_bytes=2 << 20)
    cases = {
        "shuffled": (range(40), {"shuffle": True}),
        "weighted": (range(40), {"sampler": al.samplers.Weighted(range(40))}),
        "sampler": (range(40), {"sampler": range(39, -1, -1)}),
        "out of order": (kinds.AsyncIndexed(40), {"shuffle": True, "in_order": False}),
        "stream": (kinds.ResumableStream(40), {}),
        "async stream": (kinds.AsyncResumableStream(40), {}),
        "chunks": (al.datasets.ChunkDataset(Pages(), window=3), {"shuffle": True}),
        "blocks": (blocked, {"shuffle": "blocks"}),
        "mix": (mix, {"shuffle": True}),
        "mix out of order": (mix, {"shuffle": True, "in_order": False, "num_workers": 2}),
    }
    for name, (dataset, options) in cases.items():
        for rank in range(2):
            common = {"seed": 5, "shard": al.Shard(rank, 2), "transform": with_draw}
            with al.DataLoader(dataset, 3, **common, **options) as loader:
                yield f"{name}, rank {rank}", loader


def epoch(loader, batches=None):
    batches = [plain(batch) for batch in batches or loader]
    return batches if loader.options.in_order else sorted(batches)


def go_on():
    states, results = json.load(sys.stdin), {}
    for name, loader in loaders():
        loader.load_state_dict(states[name])
        loader.set_epoch(1)
        results[name] = [epoch(loader), epoch(loader)]
    json.dump(results, sys.stdout)


def test_every_order_goes_on_in_a_new_process():
    states, expected = {}, {}
    for name, loader in loaders():
        epoch(loader)
        batches = iter(loader)
        for _ in range(3):
            next(batches)
        states[name] = saved(loader)
        expected[name] = [epoch(loader, batches), epoch(loader)]
        assert all(expected[name])
    child = subprocess.run(
        [sys.executable, "-c", f"from {__name__} import go_on; go_on()"],
        input=json.dumps(states),
        stdout=subprocess.PIPE,
        text=True,
        check=True,
        timeout=120,
        cwd=ROOT,
        env=os.environ | {"PYTHONHASHSEED": "1"},
    )
    assert json.loads(child.stdout) == expected
