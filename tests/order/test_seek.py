"""`seek` gives the rest of an unbroken run, without reading what came before."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import asyncloader as al
from asyncloader.errors import OptionError, OptionTypeError, UsageError
from tests.loader import kinds
from tests.loader.support import FRONTS, Front, Log, failing, flat, plain, saved, with_draw
from tests.order.orders import ORDERS, loader_of

STREAMS = ["chunks", "stream", "async stream", "files"]
INDEXED = [order for order in ORDERS if order not in STREAMS]


def batches(loader):
    return [plain(batch) for batch in loader]


@settings(max_examples=150)
@given(
    order=st.sampled_from(INDEXED),
    front=st.sampled_from(FRONTS),
    ranks=st.sampled_from([1, 2, 5]),
    uneven=st.sampled_from(["exact", "pad", "drop"]),
    size=st.integers(2, 7),
    drop_last=st.booleans(),
    in_order=st.booleans(),
    epoch=st.integers(0, 2),
    before=st.sampled_from(["nothing", "a loop", "a seek", "a peek"]),
    after=st.sampled_from(["nothing", "set_epoch", "peek", "close", "a resume"]),
    data=st.data(),
)
def test_a_seek_gives_the_rest_of_an_unbroken_run(
    order, front, ranks, uneven, size, drop_last, in_order, epoch, before, after, data
):
    shard = al.Shard(data.draw(st.integers(0, ranks - 1)), ranks, uneven)
    options = {"shard": shard, "transform": with_draw, "drop_last": drop_last}
    if order in ("by length", "batch sampler"):
        del options["drop_last"]
    with Front(front) as front:
        unbroken = loader_of(order, size, front.loader, **options)
        *_, whole, following = [front.take(unbroken) for _ in range(epoch + 2)]
        options |= {} if in_order else {"in_order": False, "num_workers": 2}
        loader = loader_of(order, size, front.loader, **options)
        if before == "a loop":
            next(running := front.iter(loader))
        elif before == "a seek":
            loader.seek(epoch, 1)
        elif before == "a peek":
            front.run(loader.peek())
        batch = data.draw(st.integers(0, len(whole)) | st.just(len(whole)))
        loader.seek(epoch, batch)
        running = None  # noqa: F841
        if after == "set_epoch":
            loader.set_epoch(epoch)
        elif after == "peek" and batch < len(whole):
            assert plain(front.run(loader.peek())) == whole[batch]
        elif after == "close":
            front.close(loader)
        elif after == "a resume":
            state, loader = saved(loader), loader_of(order, size, front.loader, **options)
            loader.load_state_dict(state)
        assert loader.position == (epoch, batch)
        arranged = list if in_order else sorted
        assert arranged(front.take(loader)) == arranged(whole[batch:])
        assert arranged(front.take(loader)) == arranged(following)


@pytest.mark.parametrize("options", [{}, {"sampler": range(10)}])
def test_no_earlier_sample_is_read_and_the_index_goes_on(options):
    with al.DataLoader(kinds.Indexed(10, read := Log()), 2, **options) as loader:
        loader.seek(1, 3)
        assert [(i, plain(batch)) for i, batch in loader.epoch(4)] == [(3, [6, 7])]
    assert read == [6, 7]


def test_arrays_that_are_gathered_many_batches_at_a_time():
    with al.DataLoader(np.arange(5000), 3, shuffle=True) as loader:
        whole = batches(loader)
        loader.seek(0, 1001)
        assert batches(loader) == whole[1001:]


def test_a_batch_that_was_skipped_whole_counts():
    dataset = kinds.Indexed(5, failing(1, ValueError))
    with al.DataLoader(dataset, on_error=al.Skip()) as loader:
        loader.seek(0, 3)
        assert batches(loader) == [[3], [4]]


@pytest.mark.parametrize("batched", [False, True])
def test_torchs_distributed_sampler_is_given_the_epoch(batched):
    sampler = torch.utils.data.DistributedSampler(range(20), 2, 1)
    grouped = torch.utils.data.BatchSampler(sampler, 2, False)
    options = {"batch_sampler": grouped} if batched else {"sampler": sampler, "batch_size": 2}
    with al.DataLoader(range(20), **options) as loader:
        loader.seek(4, 2)
        sampler.set_epoch(4)
        assert batches(loader) == list(grouped)[2:]


def test_a_sampler_is_drawn_only_once():
    order = random.Random(0).sample(range(10), 10)
    with al.DataLoader(range(10), 2, sampler=iter(order)) as loader:
        loader.seek(0, 2)
        assert flat(batches(loader)) == order[4:]
        with pytest.raises(UsageError, match="already been read"):
            loader.seek(0, 1)


def test_a_rank_without_a_last_batch_accepts_the_count_of_the_others():
    with al.DataLoader(range(7), 3, shard=al.Shard(1, 2, "exact")) as loader:
        loader.seek(0, 2)
        assert batches(loader) == []


@pytest.mark.parametrize("order", STREAMS)
def test_a_stream_seeks_only_to_an_epochs_start_or_its_loaded_place(order):
    with loader_of(order) as loader, loader_of(order) as resumed:
        whole = batches(loader)
        loader.seek(0, 0)
        running = iter(loader)
        assert plain(next(running)) == whole[0]
        with pytest.raises(UsageError, match=r"cannot seek to batch 3.*stream"):
            loader.seek(0, 3)
        assert plain(next(running)) == whole[1]
        resumed.load_state_dict(loader.state_dict())
        resumed.seek(0, 2)
        assert batches(resumed) == whole[2:]


@pytest.mark.parametrize("order", ["shuffled", "by length", "sampler", "stateful sampler"])
@pytest.mark.parametrize(
    ("place", "error", "message"),
    [
        ((-1, 0), OptionError, "epoch must be at least 0"),
        ((2**63, 0), OptionError, "epoch must be at most"),
        ((0, -1), OptionError, "batch must be at least 0"),
        ((0, 1.0), OptionTypeError, "batch must be an integer"),
        ((0, 25), OptionError, "batch is 25, but an epoch has only 24"),
    ],
)
def test_a_bad_place_is_refused_and_moves_nothing(order, place, error, message):
    with loader_of(order) as loader:
        whole = batches(loader)
        loader.seek(0, 5)
        with pytest.raises(error, match=message):
            loader.seek(*place)
        assert batches(loader) == whole[5:]
