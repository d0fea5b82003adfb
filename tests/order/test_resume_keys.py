"""The keys of a state: the manual explains each, and a stored `skipped` keeps its meaning."""

import re

import pytest

import asyncloader as al
from asyncloader._order.state_packing import unpack
from tests import ROOT
from tests.loader import kinds
from tests.loader.support import saved
from tests.order.test_resume_process import loaders

# Saved in version 1, after sample 1 was left out. Never regenerate it.
AFTER_A_SKIP = {
    "version": 1,
    "seed": 0,
    "length": 10,
    "order": {"kind": "sequential", "size": 10, "seed": 0},
    "epoch": 0,
    "position": 4,
    "batches": 2,
    "skipped": 1,
}


def read(index):
    if index in (1, 5, 8):
        raise OSError(f"sample {index} is damaged")
    return index


def test_a_stored_count_of_skipped_samples_counts_towards_the_limit(sync):
    def make():
        return sync.loader(kinds.Indexed(10, read), 2, on_error=al.Skip(max_errors=2))

    sync.take(loader := make(), 2)
    assert unpack(saved(loader))["skipped"] == 1
    (resumed := make()).load_state_dict(AFTER_A_SKIP)
    batches, error = sync.until_error(resumed, OSError)
    assert batches == [[4], [6, 7]]
    assert "sample 8" in str(error)


@pytest.mark.parametrize("count", [-1, 1.0, "1", None, 2**70])
def test_a_damaged_count_of_skipped_samples_is_refused(count):
    with pytest.raises(al.LoaderError, match="its skipped is"):
        al.DataLoader(range(10), 2).load_state_dict(AFTER_A_SKIP | {"skipped": count})


def test_the_manual_explains_every_key():
    manual = (ROOT / "docs" / "reference/stored-formats.md").read_text()
    explained = set(re.findall(r'`"?(\w+)"?`', manual.split("## The state format")[1]))
    keys = set(AFTER_A_SKIP)
    for _, loader in loaders():
        next(iter(loader))
        state = unpack(saved(loader))
        keys |= {state["order"]["kind"], *state, *state["order"]}
        keys |= {*state.get("mark", ()), *state["layout"], *state["saved_by"]}
    assert {"mix", "crc", "offset", "in_order"} <= keys
    assert keys - explained == {"kind"}  # as `order.kind`
