"""Resuming other libraries' streams and samplers, and streams that keep an epoch of their own."""

import copy
import itertools
import random

import pytest

import asyncloader as al
from tests.loader import kinds
from tests.loader.support import Gate, failing, flat, saved


@pytest.fixture
def hf(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    return pytest.importorskip("datasets")


@pytest.fixture
def stateful():
    return pytest.importorskip("torchdata.stateful_dataloader.sampler")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def rows(hf, first=0, count=24, shards=4):
    table = hf.Dataset.from_dict({"id": list(range(first, first + count))})
    return table.to_iterable_dataset(num_shards=shards)


def ids(samples):
    return [sample["id"] for sample in samples]


def check_every_place(front, make, *, short=None):
    """A new loader goes on from each state of two epochs as the unbroken one does."""

    def loop(loader):
        return (batch for _, batch in loader.epoch(short))

    loader, batches, states = make(), [], []
    for epoch in range(3):
        batches.append([])
        states.append((epoch, 0, copy.deepcopy(loader.state_dict())))
        for batch in loop(loader):
            batches[-1].append(list(batch))
            states.append((*loader.position, copy.deepcopy(loader.state_dict())))
    for epoch, count, state in states:
        if epoch < 2:
            (resumed := make()).load_state_dict(state)
            rest = front.take(loop(resumed))
            if not rest:  # the last batch was not known to be the last
                assert count == len(batches[epoch])
            assert rest == batches[epoch][count:], (epoch, count)
            assert front.take(loop(resumed)) == batches[epoch + 1], (epoch, count)
    return batches


@pytest.mark.parametrize("shard", [None, al.Shard(1, 2)], ids=["whole", "sharded"])
@pytest.mark.parametrize("form", ["plain", "mapped", "interleaved"])
def test_a_hugging_face_stream_resumes_from_every_batch(sync, hf, shard, form):
    def make():
        stream = rows(hf, shards=12)
        if form == "mapped":
            stream = stream.map(lambda row: {"id": -row["id"]}).filter(lambda row: row["id"] % 5)
        elif form == "interleaved":
            stream = hf.interleave_datasets([stream, rows(hf, 100)], [0.7, 0.3], seed=1)
        return sync.loader(stream, 4, shard=shard, collate_fn=ids)

    first, second, _ = check_every_place(sync, make)
    assert first != second  # set_epoch reorders its shards


@pytest.mark.parametrize("shards", [1, 2, 3, 4, 6])
def test_ranks_share_a_hugging_face_stream_however_few_its_shards(sync, hf, shards):
    def part(rank):
        return sync.loader(rows(hf, shards=shards), 4, shard=al.Shard(rank, 3), collate_fn=ids)

    parts = [sync.take(part(rank)) for rank in range(3)]
    assert sorted(flat(flat(parts))) == list(range(24))
    assert [len(batches) for batches in parts] == [2, 2, 2]


def test_between_epochs_a_hugging_face_stream_resumes_on_other_ranks(sync, hf):
    def make(shard):
        return sync.loader(rows(hf), 4, shard=shard, collate_fn=ids)

    sync.take(loader := make(al.Shard(0, 2)))
    (resumed := make(al.Shard(3, 4))).load_state_dict(saved(loader))
    assert resumed.position == (1, 0)
    assert flat(sync.take(resumed)) == list(range(18, 24))


def test_a_resumed_hugging_face_stream_can_go_back_to_the_epochs_start(sync, hf):
    whole = sync.take(sync.loader(rows(hf), 4, collate_fn=ids))
    sync.take(loader := sync.loader(rows(hf), 4, collate_fn=ids), 2)
    loader.load_state_dict(saved(loader))
    assert sync.take(loader, 1) == whole[2:3]
    loader.reset()
    assert sync.take(loader) == whole


def test_a_look_at_a_hugging_face_stream_is_not_part_of_the_state(sync, hf):
    next(iter(stream := rows(hf)))
    state = saved(sync.loader(stream, 4))
    (resumed := sync.loader(rows(hf), 4, collate_fn=ids)).load_state_dict(state)
    assert flat(sync.take(resumed)) == list(range(24))


@pytest.mark.parametrize("short", [None, 2])
@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("name", ["distributed", "stateful distributed", "stateful random"])
def test_torchs_samplers_resume_from_every_batch(sync, torch, stateful, name, batched, short):
    def make():
        data, generator = range(22), torch.Generator().manual_seed(1)
        sampler = {
            "distributed": torch.utils.data.DistributedSampler(data, 2, 1),
            "stateful distributed": stateful.StatefulDistributedSampler(data, 2, 1),
            "stateful random": stateful.RandomSampler(data, num_samples=11, generator=generator),
        }[name]
        if batched:
            return sync.loader(data, batch_sampler=stateful.BatchSampler(sampler, 3, False))
        return sync.loader(data, 3, sampler=sampler)

    first, second, _ = check_every_place(sync, make, short=short)
    assert first != second


@pytest.mark.parametrize("name", ["DistributedSampler", "StatefulDistributedSampler"])
def test_a_distributed_samplers_state_serves_its_other_ranks_only(sync, torch, stateful, name):
    kind = getattr(torch.utils.data, name, None) or getattr(stateful, name)

    def make(rank, ranks, state=None):
        loader = sync.loader(range(24), 2, sampler=kind(range(24), ranks, rank))
        if state:
            loader.load_state_dict(state)
        return loader

    sync.take(loader := make(0, 3), 2)
    assert sync.take(make(1, 3, saved(loader))) == sync.take(make(1, 3))[2:]
    with pytest.raises(ValueError, match="num_replicas is 3 there and 2 here"):
        make(0, 2, saved(loader))

    sync.take(loader := make(0, 3))
    (expected := make(0, 2)).set_epoch(1)
    assert sync.take(make(0, 2, saved(loader))) == sync.take(expected)


@pytest.mark.parametrize("batched", [False, True])
def test_the_habit_of_calling_a_distributed_samplers_set_epoch_works(sync, torch, batched):
    data = torch.utils.data
    sampler, same = (data.DistributedSampler(range(24), 2, 0) for _ in range(2))
    batches = {"batch_sampler": data.BatchSampler(sampler, 4, False)}
    options = batches if batched else {"batch_size": 4, "sampler": sampler}
    loader = sync.loader(range(24), **options)
    for epoch in (5, 6, 2):
        sampler.set_epoch(epoch)
        same.set_epoch(epoch)
        assert sync.take(loader) == list(data.BatchSampler(same, 4, False))
    assert sync.loader(range(24), **options).position == (0, 0)

    first, state = sync.take(loader, 1), saved(loader)
    sampler.set_epoch(0)
    loader.load_state_dict(state)
    sampler.set_epoch(3)
    same.set_epoch(3)
    assert first + sync.take(loader) == list(data.BatchSampler(same, 4, False))


def test_a_batch_sampler_that_only_counts_is_still_checked(sync, stateful):
    def make(order):
        return sync.loader(range(12), batch_sampler=stateful.BatchSampler(order, 3, False))

    sync.take(loader := make(range(12)), 2)
    (other := make(range(11, -1, -1))).load_state_dict(saved(loader))
    with pytest.raises(ValueError, match="another order"):
        sync.take(other)


class Counter(kinds.ResumableStream):
    """An iterator with a state, as torchdata's protocol allows."""

    def __iter__(self):
        return self

    def __next__(self):
        if self.at == self.length:
            raise StopIteration
        self.at += 1
        return self.at


class Counted:
    def __iter__(self):
        return Counter(9)


def test_a_stream_resumes_through_the_state_of_its_iterator(sync):
    check_every_place(sync, lambda: sync.loader(Counted(), 3))
    sync.take(loader := sync.loader(Counted(), 3), 1)
    (other := sync.loader(kinds.Stream(9), 3)).load_state_dict(saved(loader))
    with pytest.raises(ValueError, match="iterator"):
        sync.take(other)


class CountsEpochs:
    """Counts its own epochs, and has no set_epoch."""

    at = 0

    def __iter__(self):
        for sample in range(self.at, self.at - self.at % 6 + 6):
            self.at = sample + 1
            yield sample

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


@pytest.mark.parametrize(("batches", "place"), [(None, 6), (1, 4)], ids=["whole", "short"])
def test_a_state_from_before_a_later_epochs_first_batch_keeps_the_place(sync, batches, place):
    loader = sync.loader(CountsEpochs(), 4, transform=failing(place + 1, KeyError))
    sync.take(loader.epoch(batches))
    assert sync.until_error(loader, KeyError)[0] == []
    (resumed := sync.loader(CountsEpochs(), 4)).load_state_dict(saved(loader))
    assert flat(sync.take(resumed)) == list(range(place, 12 if place == 6 else 6))


@pytest.mark.parametrize("epoch", [0, 1])
def test_out_of_order_a_stream_resumes_while_its_first_batch_is_still_out(sync, epoch):
    options = {"in_order": False, "num_workers": 2}
    with Gate(6 * epoch) as gate:
        loader = sync.loader(CountsEpochs(), 2, transform=gate, **options)
        for _ in range(epoch):
            sync.take(loader)
        seen, state = sync.take(loader, 1), saved(loader)
    (resumed := sync.loader(CountsEpochs(), 2, **options)).load_state_dict(state)
    assert sorted(flat(seen + sync.take(resumed))) == list(range(6 * epoch, 6 * epoch + 6))


def test_out_of_order_another_order_is_noticed_while_the_first_batch_is_still_out(sync):
    def make(seed, read=kinds.same):
        order = [0, *random.Random(seed).sample(range(1, 20), 19)]
        return sync.loader(kinds.Indexed(20, read), 4, sampler=order, in_order=False, num_workers=2)

    with Gate(0) as gate:
        seen, state = sync.take(loader := make(0, gate), 1), saved(loader)
    (same := make(0)).load_state_dict(state)
    assert sorted(itertools.chain(*seen, *sync.take(same))) == list(range(20))
    (other := make(1)).load_state_dict(state)
    with pytest.raises(ValueError, match="another order"):
        sync.take(other)
