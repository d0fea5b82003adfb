"""States saved in each version must go on giving these batches and draws. Never regenerate them."""

import json
from pathlib import Path

import pytest

import asyncloader as al
from tests import ROOT
from tests.loader import kinds
from tests.loader.support import saved

EXAMPLES = json.loads(Path(__file__).with_name("states_v1.json").read_text())
STATES_V2 = json.loads(Path(__file__).with_name("states_v2.json").read_text())


def draw():
    # The generator's raw bits: NumPy may change how its methods turn them into numbers.
    return int(al.rng().bit_generator.random_raw()) % 1000


def loader_for(front, name):
    dataset, options = {
        "shuffled": (kinds.Indexed, {"shuffle": True}),
        "sharded": (kinds.Indexed, {"shuffle": True, "shard": al.Shard(1, 2)}),
        "sampler": (kinds.Indexed, {"sampler": [9, 3, 3, 0, 7, 1, 8, 2]}),
        "stream": (kinds.ResumableStream, {}),
        "out of order": (kinds.Indexed, {"in_order": False}),
    }[name]
    return front.loader(
        dataset(10, lambda index: [index, draw()]),
        2,
        seed=7,
        transform=lambda sample: [*sample, draw()],
        collate_fn=lambda samples: [*samples, draw()],
        batch_transform=lambda batch: json.dumps([*batch, draw()]),
        **options,
    )


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_state_gives_the_batches_that_it_always_gave(sync, name, version):
    loader = loader_for(sync, name)
    loader.load_state_dict(EXAMPLES[name]["state"] if version == 1 else STATES_V2[name])
    assert saved(loader) == STATES_V2[name]
    assert sync.take(loader) == EXAMPLES[name]["rest"]


@pytest.mark.parametrize("version", [3, "4:{}", "2:", "2:[]", '2:{"mark":{"$":["object",0]}}', []])
def test_an_unknown_or_damaged_version_is_refused(sync, version):
    with pytest.raises(al.errors.StateError, match="version"):
        loader_for(sync, "shuffled").load_state_dict(STATES_V2["shuffled"] | {"version": version})


def test_the_manual_shows_a_real_state():
    manual = (ROOT / "docs" / "reference/stored-formats.md").read_text()
    shown, real = json.loads(manual.split("```json")[1].split("```")[0]), STATES_V2["shuffled"]
    assert real["version"].startswith(shown["version"].removesuffix("..."))
    assert shown | {"version": real["version"]} == real
