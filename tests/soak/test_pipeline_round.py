"""The pipeline's round passes on the real one, and fails on planted faults."""

from random import Random

import pytest

from asyncloader._pipeline.checkpoint import Checkpoint
from asyncloader._pipeline.limit import InFlightLimit
from tests.soak.checker import Failure
from tests.soak.pipeline_round import PipelineRound


async def play(rounds, *executors):
    for seed in range(rounds):
        await PipelineRound(Random(seed), executors).play()


async def test_the_real_pipeline_passes():
    await play(4, "thread", "fork")


async def test_a_resume_that_repeats_pieces_is_found(monkeypatch):
    monkeypatch.setattr(Checkpoint, "_dump_pieces", lambda *_: [])
    with pytest.raises(Failure, match="repeated"):
        await play(20, "thread")


async def test_one_item_too_many_in_flight_is_found(monkeypatch):
    make = InFlightLimit.__init__
    monkeypatch.setattr(
        InFlightLimit, "__init__", lambda self, limit, *rest: make(self, limit + 1, *rest)
    )
    with pytest.raises(Failure, match="were in flight"):
        await play(20, "thread")
