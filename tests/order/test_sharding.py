"""How ranks share an epoch."""

import collections

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import asyncloader as al
from tests.loader import kinds
from tests.loader.support import Front, Log, chunks, flat, with_draw

UNEVEN = ["pad", "drop", "exact"]


def ranks(front, make, world_size, uneven, *args, **options):
    return [
        front.loader(make(), *args, shard=al.Shard(rank, world_size, uneven), **options)
        for rank in range(world_size)
    ]


def check_shares(shares, samples, uneven):
    """The promises of each mode, for the batches of all ranks."""
    counts, steps = collections.Counter(flat(flat(shares))), {len(share) for share in shares}
    surplus = counts.total() - len(samples)
    assert all(flat(shares))
    if uneven == "pad":
        assert set(counts) == set(samples)
        assert 0 <= surplus < len(shares)
    else:
        assert set(counts) <= set(samples)
        assert set(counts.values()) <= {1}
        assert surplus == 0 if uneven == "exact" else 0 <= -surplus < len(shares)
    assert max(steps) - min(steps) <= (uneven == "exact")
    if uneven != "exact":
        assert len({tuple(map(len, share)) for share in shares}) == 1


layouts = given(st.integers(0, 40), st.integers(1, 5), st.integers(1, 5), st.sampled_from(UNEVEN))


@settings(max_examples=80)
@layouts
@example(5, 2, 2, "pad")
@example(5, 2, 2, "drop")
def test_each_step_deals_out_the_next_slices_of_one_order(length, batch_size, world_size, uneven):
    with Front("plain") as front:
        options = {"shuffle": True, "num_workers": 0, "transform": with_draw}
        order = flat(front.take(front.loader(range(length), 7, **options)))
        loaders = ranks(front, lambda: range(length), world_size, uneven, batch_size, **options)
        lengths = [len(loader) for loader in loaders]
        shares = [front.take(loader) for loader in loaders]
    assert lengths == [len(share) for share in shares]
    assert {loader.position for loader in loaders} == {(1, 0)}
    indices = [[[index for index, _ in batch] for batch in share] for share in shares]
    check_shares(indices, range(length), uneven)
    dealt = [s for step in range(max(lengths)) for share in shares for s in flat(share[step:][:1])]
    assert dealt[:length] == order[: len(dealt)]
    whole = length // (batch_size * world_size)
    assert all(len(batch) == batch_size for share in shares for batch in share[:whole])


@settings(max_examples=40)
@layouts
def test_drop_last_gives_only_full_batches(length, batch_size, world_size, uneven):
    with Front("plain") as front:
        options = {"drop_last": True, "num_workers": 0}
        loaders = ranks(front, lambda: range(length), world_size, uneven, batch_size, **options)
        shares = [front.take(loader) for loader in loaders]
    assert [len(loader) for loader in loaders] == [len(share) for share in shares]
    assert all(len(batch) == batch_size for batch in flat(shares))
    assert len(set(flat(flat(shares)))) > length - batch_size * world_size
    assert uneven == "exact" or len({len(share) for share in shares}) == 1


@settings(max_examples=40)
@layouts
def test_a_custom_sampler_is_dealt_out_like_our_own(length, batch_size, world_size, uneven):
    class InTurn:
        def __iter__(self):
            return iter(range(length))

    def shares(**options):
        options |= {"num_workers": 0, "transform": with_draw}
        loaders = ranks(front, lambda: range(length), world_size, uneven, batch_size, **options)
        return [front.take(loader) for loader in loaders]

    with Front("plain") as front:
        custom, own = shares(sampler=InTurn()), shares()
    check_shares([[[i for i, _ in b] for b in share] for share in custom], range(length), uneven)
    if uneven != "pad" or length % world_size == 0:
        assert custom == own


@pytest.mark.parametrize("kind", kinds.STREAMS)
@settings(max_examples=30)
@layouts
def test_a_stream_is_dealt_out_sample_by_sample(kind, length, batch_size, world_size, uneven):
    with Front("async") as front:
        loaders = ranks(front, lambda: kind(length), world_size, uneven, batch_size)
        shares = [front.take(loader) for loader in loaders]
    check_shares(shares, range(length), uneven)
    whole = length // world_size
    for rank, share in enumerate(shares):
        assert flat(share)[:whole] == list(range(rank, length, world_size))[:whole]


@pytest.mark.parametrize("uneven", UNEVEN)
@pytest.mark.parametrize("count", [0, 1, 6, 7])
def test_a_batch_sampler_is_dealt_out_in_whole_batches(sync, uneven, count):
    batches = chunks(range(2 * count), 2)
    loaders = ranks(sync, lambda: range(14), 3, uneven, batch_sampler=batches)
    shares = [sync.take(loader) for loader in loaders]
    assert [len(loader) for loader in loaders] == [len(share) for share in shares]
    assert all(batch in batches for batch in flat(shares))
    check_shares([[batch[:1] for batch in s] for s in shares], range(0, 2 * count, 2), uneven)
    assert shares[1][: count // 3] == batches[1::3][: count // 3]


@pytest.mark.parametrize("kind", kinds.INDEXED)
@pytest.mark.parametrize("world_size", [2, 4])
def test_an_exact_shard_reads_and_gives_each_sample_once(sync, kind, world_size):
    reads = Log()
    loaders = ranks(sync, lambda: kind(21, reads), world_size, "exact", 4)
    assert sorted(flat(flat(map(sync.take, loaders)))) == sorted(reads) == list(range(21))


def test_epochs_advance_alike_on_all_ranks(front):
    loaders = ranks(front, lambda: range(24), 2, "pad", 3, shuffle=True)
    front.take(loaders[0], 1), front.take(loaders[1], 2), front.run(loaders[1].peek())
    epochs = [flat(flat(map(front.take, loaders))) for _ in range(3)]
    assert len(set(map(tuple, epochs))) == 3
    assert all(sorted(epoch) == list(range(24)) for epoch in epochs)


@pytest.mark.parametrize("kind", kinds.STREAMS)
def test_ranks_with_several_workers_share_a_stream(front, kind):
    loaders = ranks(front, lambda: kind(31), 2, "exact", 4, num_workers=3, transform=with_draw)
    whole = flat(front.take(front.loader(kind(31), 4, transform=with_draw)))
    assert sorted(flat(flat(map(front.take, loaders)))) == whole


@pytest.mark.parametrize("in_place", [False, True])
def test_a_stream_that_can_shard_itself_is_asked_to_once(sync, in_place):
    class Files:
        def __init__(self, names):
            self.names = names

        def __iter__(self):
            return iter(self.names)

        def shard(self, rank, world_size):
            share = chunks(self.names, len(self.names) // world_size)[rank]
            if not in_place:
                return Files(share)
            self.names = share
            return None

    loaders = ranks(sync, lambda: Files(list(range(8))), 2, "exact", 4, transform=with_draw)
    for _ in range(2):
        samples = flat(flat(map(sync.take, loaders)))
        assert [index for index, _ in samples] == list(range(8))
        assert len({draw for _, draw in samples}) == 8


def test_under_a_launcher_an_unsharded_loader_warns(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.warns(UserWarning, match="same data") as caught:
        al.DataLoader(range(8))
    assert caught[0].filename == __file__
    assert len(al.DataLoader(range(8), shard=al.Shard.from_env())) == 4
    assert len(al.DataLoader(range(8), sampler=[1, 3])) == 2
    assert len(al.DataLoader(range(8), batch_sampler=[[1, 3]])) == 1
