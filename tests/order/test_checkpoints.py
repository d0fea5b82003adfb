"""States in torch's checkpoints, and in JSON."""

import io
import json
import os
import random
import subprocess
import sys
import zipfile
from collections import OrderedDict
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import asyncloader as al
from asyncloader.errors import StateError
from tests import ROOT
from tests.loader import kinds
from tests.loader.support import Gate, flat, saved
from tests.order.orders import LENGTH, everything, flattened, loader_of, through_json
from tests.pipeline.support import numbers

torch = pytest.importorskip("torch")
dcp = pytest.importorskip("torch.distributed.checkpoint")
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

HERE = Path(__file__).parent
FRESH_KEYS = json.loads((HERE / "fresh_keys_v1.json").read_text())  # never regenerate it
SHARD = al.Shard(1, 2)


def through_torch(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def rest(batches):
    return sorted(numbers(list(batches)))


@pytest.mark.parametrize("name", FRESH_KEYS)
def test_every_state_has_the_keys_of_a_fresh_one_of_version_1(name):
    with everything(SHARD)[name] as source:
        states = [source.state_dict()]
        for _ in range(2):
            states += [source.state_dict() for _ in source]
            states.append(source.state_dict())
    for state in states:
        assert sorted(map(".".join, flattened(state))) == FRESH_KEYS[name].split()
    assert through_json(states) == through_torch(states) == states


@pytest.mark.parametrize("order", ["shuffled", "weighted", "by length", "blocks"])
def test_a_samplers_state_survives_every_kind_of_checkpoint(order, tmp_path):
    sampler, restored = (loader_of(order).sampler for _ in range(2))
    next(items := iter(sampler))
    assert through_torch(sampler.state_dict()) == saved(sampler) == sampler.state_dict()
    dcp.save({"sampler": sampler}, checkpoint_id=tmp_path)
    dcp.load({"sampler": restored}, checkpoint_id=tmp_path)
    assert list(restored) == list(items)


class Holding(kinds.ResumableStream):
    def __init__(self, held=None):
        super().__init__(9)
        self.held = held

    def state_dict(self):
        return {"at": self.at, "held": self.held if self.at else None}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.held = state["held"]


@pytest.mark.parametrize("front", [lambda stream: al.DataLoader(stream, 2), al.Pipeline])
@pytest.mark.parametrize(
    ("held", "trips"),
    [
        (random.Random(1).getstate(), [through_json, through_torch]),
        (np.random.RandomState(1).get_state(), [through_json, through_torch]),
        ({1: {b"\xff"}, (2,): np.float32(3), "a": {"$": [np.inf]}}, [through_json, through_torch]),
        ([torch.arange(3), OrderedDict(a=(1,))], [through_torch]),
        (range(3), []),
    ],
    ids=["random", "numpy", "odd", "tensor", "object"],
)
def test_a_streams_own_state_comes_back_with_its_types(front, held, trips, tmp_path):
    def through_dcp(state):
        dcp.save({"loader": state}, checkpoint_id=tmp_path)
        dcp.load(loaded := {"loader": front(Holding()).state_dict()}, checkpoint_id=tmp_path)
        return loaded["loader"]

    with front(Holding(held)) as source:
        first, state = next(iter(source)), source.state_dict()
    for trip in (*trips, through_dcp):
        with front(stream := Holding()) as resumed:
            resumed.load_state_dict(trip(state))
            assert numbers([first, *resumed]) == list(range(9))
        assert repr(stream.held) == repr(held)


@pytest.fixture(scope="module")
def version_1(tmp_path_factory):
    """Saved by the first release, on rank 1 of 2 after three batches. Never regenerate it."""
    folder = tmp_path_factory.mktemp("checkpoint")
    with zipfile.ZipFile(HERE / "checkpoint_v1.zip") as archive:
        archive.extractall(folder)
    return folder


@pytest.mark.parametrize(
    "name",
    [
        "shuffled",
        "mix of blocks",
        "stateful sampler",
        "stream",
        "pipeline of list",
        "pipeline of stream",
        "pipeline of stream loader",
    ],
)
def test_a_checkpoint_folder_of_version_1_still_loads(version_1, name):
    with everything(SHARD)[name] as whole, everything(SHARD)[name] as resumed:
        dcp.load({name: resumed}, checkpoint_id=version_1)
        assert numbers(list(resumed)) == numbers(list(whole)[3:])


def test_a_block_shuffle_of_version_1_has_lost_its_world_size(version_1, sync):
    whole, resumed = (loader_of("blocks", 2, sync.loader, shard=SHARD) for _ in range(2))
    with pytest.warns(UserWarning, match="lacks its layout"):
        dcp.load({"blocks": resumed}, checkpoint_id=version_1)
    assert sync.take(resumed) == sync.take(whole)[3:]
    with pytest.raises(StateError, match="lacks its layout"):
        dcp.load({"blocks": loader_of("blocks", shard=al.Shard(1, 3))}, checkpoint_id=version_1)


@pytest.mark.parametrize(
    ("name", "lost", "delivered"),
    [
        ("sampler", "mark", [0, 1, 2]),
        ("chunks", "mark", [0, 1, 2]),
        ("overtaken", "done", [1, 2, 3]),
    ],
)
def test_keys_that_version_1_lost_are_named_and_can_be_recovered(
    version_1, sync, tmp_path, name, lost, delivered
):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    order, in_order = ("sequential", False) if name == "overtaken" else (name, True)
    whole = sync.take(loader_of(order, 2, sync.loader, shard=SHARD))
    resumed = loader_of(order, 2, sync.loader, shard=SHARD, in_order=in_order)
    with pytest.raises(StateError, match=f"lacks its {lost}.*dcp_to_torch_save"):
        dcp.load({name: resumed}, checkpoint_id=version_1)
    dcp_to_torch_save(version_1, tmp_path / "whole.pt")
    resumed.load_state_dict(torch.load(tmp_path / "whole.pt", weights_only=True)[name])
    assert rest(resumed) == sorted(flat(b for n, b in enumerate(whole) if n not in delivered))


def per_rank(rank, gates=(int, int)):
    """Those whose ranks are at different places."""
    shard, late = al.Shard.from_env(), {"in_order": False, "num_workers": 2}
    torchs = {"sampler": torch.utils.data.DistributedSampler(range(LENGTH), shuffle=False)}
    return {
        "late": loader_of("sequential", shard=shard, transform=gates[0], **late),
        "late torch": al.DataLoader(range(LENGTH), 2, transform=gates[1], **late, **torchs),
        "files": loader_of("files", shard=shard),
        "filter": al.Pipeline(loader_of("sequential", shard=shard)).filter(lambda b: b[0] != 4),
        "own list": al.Pipeline(range(rank, LENGTH, 2)).filter(lambda number: number != 2),
    }


def run_rank():
    rank, folder = int(sys.argv[1]), sys.argv[2]
    torch.distributed.init_process_group("gloo", f"file://{folder}/ranks", rank=rank, world_size=2)
    shared = ["shuffled", "blocks", "sampler", "chunks", "pipeline of loader"]

    def make(*gates):
        sources = everything(al.Shard.from_env())
        return {name: sources[name] for name in shared} | per_rank(rank, *gates)

    def keyed(sources):
        return {name if name in shared else f"{name} {rank}": sources[name] for name in sources}

    whole = {name: rest(source) for name, source in make().items()}
    with Gate(3) as one, Gate(3) as other:  # in rank 1's first batch
        sources = make((one, other))
        seen = {name: list(islice(source, 3)) for name, source in sources.items()}
        states = {name: source.state_dict() for name, source in sources.items()}
    dcp.save(keyed(states), checkpoint_id=f"{folder}/own")
    dcp.save(states, checkpoint_id=f"{folder}/one")
    dcp.load(keyed(resumed := make()), checkpoint_id=f"{folder}/own")
    for name, source in resumed.items():
        assert rest([*seen[name], *source]) == whole[name], name
    refused = []
    for name, source in per_rank(rank).items():
        try:
            dcp.load({name: source}, checkpoint_id=f"{folder}/one")
        except StateError as error:
            assert "Save each under its own key" in str(error)
            refused.append(name)
        else:
            assert rest([*seen[name], *source]) == whole[name], name
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    json.dump(refused, sys.stdout)


def test_two_ranks_resume_from_their_own_states_and_refuse_each_others(tmp_path):
    command = [sys.executable, "-c", f"from {__name__} import run_rank; run_rank()"]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    ranks = [
        subprocess.Popen([*command, rank, tmp_path], stdout=subprocess.PIPE, cwd=ROOT, env=env)
        for rank in "01"
    ]
    try:
        outputs = [rank.communicate(timeout=180)[0] for rank in ranks]
    finally:
        for rank in ranks:
            with rank:
                rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0]
    refused = flat(json.loads(output.splitlines()[-1]) for output in outputs)
    assert sorted(refused) == ["files", "filter", "late", "late torch", "own list"]
    with pytest.raises(StateError, match="world_size is 2 there and 3 here"):
        loader = loader_of("blocks", shard=al.Shard(0, 3))
        dcp.load({"blocks": loader}, checkpoint_id=tmp_path / "one")
